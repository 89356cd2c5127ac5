"""Whether a card that answers also works. The driver may say so, and otherwise its contexts show it."""

from leased.core.state import Card, State

REMEDY = (
    "Reset it with `nvidia-smi -r`, or reboot. It returns when it is well, or on `leasectl resume`"
)


def trouble(state: State, card: Card) -> str:
    """Why it must not be granted, with the remedy. Empty if it may be."""
    if card.health.is_prohibited:
        return "its compute mode is prohibited. To allow CUDA there: nvidia-smi -c DEFAULT"
    if card.health.sickness and card.health.sickness != card.excused:
        return f"{card.health.sickness}. {REMEDY}"
    if card.context_error and any(_works(other, card) for other in state.cards.values()):
        return f"contexts fail there with CUDA error {card.context_error}, and open elsewhere. {REMEDY}"
    return ""


def _works(other: Card, suspect: Card) -> bool:
    """Without such a card, the fault may as well be the job's or the driver's."""
    return other is not suspect and other.has_worked and not other.context_error
