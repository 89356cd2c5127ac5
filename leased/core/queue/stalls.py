"""Cards on which nothing will happen, although no deadlock holds them: only caution does."""

from leased.core import ledger, placement
from leased.core.queue.fit import Caution, Choice, Round
from leased.core.state import Blocked, Card, Request
from leased.terms import SMALLEST_CONTEXT_BYTES

UNSURE = (
    Blocked.SAMPLE,
    Blocked.DRIVER,
    Blocked.SHEDDING,
    Blocked.PLAN,
    Blocked.PORT,
    Blocked.FIRST_RUN,
)
OUTSIDE_PATIENCE_SECONDS = 3.0


def way_on(round_: Round) -> tuple[Request, Choice] | None:
    still = _still_cards(round_)
    queue = [r for r in round_.state.queue(round_.now) if still and _waits_only_for(r, still)]
    incumbents = [r for r in queue if r.growth or r.tenant.is_incumbent()]
    for request in queue:
        found = round_.choose(request, Caution.ONLY_TENANTS)
        if choice := found if isinstance(found, Choice) else _all_there_is(round_, request):
            return request, choice
    # A new context is a last resort only where it cannot get in a waiting incumbent's way.
    for request in incumbents or queue:
        if isinstance(found := round_.choose(request, Caution.NONE), Choice):
            return request, found
    return None


def _still_cards(round_: Round) -> set[Card]:
    """Those where no lease runs on, no holder can go on, and no waiter's other cards are emptying."""
    state, now = round_.state, round_.now
    still = {card for card in state.cards.values() if now >= card.use.lingering_until}

    def moves(card: Card) -> bool:
        for holding in card.holdings.values():
            tenant = holding.tenant
            if requests := tenant.growths or list(filter(None, [tenant.request])):
                waits = all(_waits_only_for(request, still) for request in requests)
            else:
                waits = tenant in tenant.job.supervisors or tenant.is_dormant(now)
            if (holding.lease and not tenant.growths) or (holding.charged_bytes and not waits):
                return True
        return not still.issuperset(round_.reservations.awaited_with(card))

    while moving := set(filter(moves, still)):
        still -= moving
    return still


def _waits_only_for(request: Request, cards: set[Card]) -> bool:
    if request.blocked in UNSURE:
        return False
    if request.growth:
        return cards.issuperset(placement.candidates(request.tenant, request.options[0][1]))
    tenant, count = request.tenant, max(need.count for _, need in request.options)
    return cards.issuperset(tenant.order[:count] if tenant.placement.pinned else tenant.order)


def _all_there_is(round_: Round, request: Request) -> Choice | None:
    """Beside a display, say, a card never has the margins that a nearly whole one is given."""
    tenant, (test, need) = request.tenant, request.options[0]
    waited = round_.now - request.arrived_at
    if (
        request.growth
        or request.blocked is not Blocked.OUTSIDE
        or waited < OUTSIDE_PATIENCE_SECONDS
    ):
        return None
    declared = need.bytes if need.source == "declared" else 0

    def is_enough(card: Card) -> bool:
        room = round_.rooms[card]
        others = card.use.used_bytes - ledger.charged_bytes(tenant, card)
        fits = declared + SMALLEST_CONTEXT_BYTES <= card.capacity_bytes - others
        return fits and not card.drained_by and ledger.is_alone(tenant, room, round_.now)

    possible = placement.candidates(tenant, need)
    cards = placement.choose(tenant, need, possible, list(filter(is_enough, possible)))
    return Choice(test, need.whatever_is_left(), cards) if cards else None
