"""Cards on which nothing will happen, although no deadlock holds them: only caution does."""

from dataclasses import replace

from leased.core import accounting, placement
from leased.core.model import Blocked, Card, Request, State
from leased.core.policy import Caution, Choice, Round
from leased.units import MIB, Size

UNSURE = (Blocked.SAMPLE, Blocked.DRIVER, Blocked.SHEDDING, Blocked.PLAN)
OUTSIDE_PATIENCE_SECONDS = 3.0
SMALLEST_CONTEXT_BYTES = 250 * MIB


def way_on(round_: Round) -> tuple[Request, Choice] | None:
    still = _still_cards(round_.state, round_.now)
    queue = [r for r in round_.state.queue() if still and _waits_only_for(r, still)]
    incumbents = [request for request in queue if request.tenant.is_incumbent()]
    for request in queue:
        if choice := round_.choose(request, Caution.ONLY_TENANTS) or _all_there_is(round_, request):
            return request, choice
    # A new context is a last resort only where it cannot get in a waiting incumbent's way.
    for request in incumbents or queue:
        if choice := round_.choose(request, Caution.NONE):
            return request, choice
    return None


def _still_cards(state: State, now: float) -> set[str]:
    """Those where no lease runs, and no holder can go on."""
    still = {uuid for uuid, card in state.cards.items() if now >= card.lingering_until}

    def moves(card: Card) -> bool:
        for holding in card.holdings.values():
            tenant = holding.tenant
            if tenant.request:
                waits = _waits_only_for(tenant.request, still)
            else:
                waits = tenant.supervisor or tenant.is_dormant(now)
            if holding.lease or (holding.resident_bytes and not waits):
                return True
        return False

    while moving := {uuid for uuid in still if moves(state.cards[uuid])}:
        still -= moving
    return still


def _waits_only_for(request: Request, cards: set[str]) -> bool:
    if request.blocked in UNSURE:
        return False
    tenant, count = request.tenant, max(need.count for _, need in request.options)
    return cards.issuperset(tenant.order[:count] if tenant.pinned else tenant.order)


def _all_there_is(round_: Round, request: Request) -> Choice | None:
    """Beside a display, say, a card never has the margins that a nearly whole one is given."""
    tenant, (test, need) = request.tenant, request.options[0]
    waited = round_.now - request.arrived_at
    if request.blocked is not Blocked.OUTSIDE or waited < OUTSIDE_PATIENCE_SECONDS:
        return None
    declared = need.memory.bytes if need.source == "declared" else 0

    def is_enough(card: Card) -> bool:
        room = round_.rooms[card.uuid]
        others = card.used_bytes - accounting.charged_bytes(tenant, card)
        fits = declared + SMALLEST_CONTEXT_BYTES <= card.capacity_bytes - others
        return fits and not card.drained_by and accounting.is_alone(tenant, room, round_.now)

    possible = placement.candidates(round_.state, tenant, need)
    cards = placement.choose(tenant, need, possible, list(filter(is_enough, possible)))
    return Choice(test, replace(need, memory=Size(), exclusive=True), cards) if cards else None
