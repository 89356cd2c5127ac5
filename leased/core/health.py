"""Judges whether a card that answers also works, by the driver's report or by failed contexts."""

from leased.core.state import Card, State

REMEDY = (
    "Reset it with `nvidia-smi -r`, or reboot. It returns when it is well, or on `leasectl resume`"
)


def trouble(state: State, card: Card) -> str:
    """Say why a card must not be granted, with the remedy. Empty if it may be."""
    if card.health.is_prohibited:
        return "its compute mode is prohibited. To allow CUDA there: nvidia-smi -c DEFAULT"
    if card.health.sickness and card.health.sickness != card.excused:
        return f"{card.health.sickness}. {REMEDY}"
    if card.context_error and any(_works(other, card) for other in state.cards.values()):
        return f"contexts fail there with CUDA error {card.context_error}, and open elsewhere. {REMEDY}"
    return ""


def _works(other: Card, suspect: Card) -> bool:
    """Whether contexts open on another card. If none do, the job or the driver may be at fault."""
    return other is not suspect and other.has_worked and not other.context_error
