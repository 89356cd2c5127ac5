"""Ends a stall: cards on which nothing will happen, with no deadlock, because checks hold all back."""

from leased.core import ledger, placement
from leased.core.queue.fit import Checks, Choice, Round
from leased.core.state import Blocked, Card, Request
from leased.terms import SMALLEST_CONTEXT_BYTES

# A request that waits for one of these may not lack memory at all.
UNSURE = (
    Blocked.SAMPLE,
    Blocked.DRIVER,
    Blocked.SHEDDING,
    Blocked.PLAN,
    Blocked.PORT,
    Blocked.FIRST_RUN,
)
OUTSIDE_PATIENCE_SECONDS = 3.0  # the memory may be a short-lived process's, and not a display's


def find_start(round_: Round) -> tuple[Request, Choice] | None:
    """Find a stalled request that can start with fewer checks, leaving out as few as will do."""
    still = _still_cards(round_)
    queue = [r for r in round_.state.queue(round_.now) if still and _waits_only_for(r, still)]
    holders = [r for r in queue if r.growth or r.tenant.holds_memory()]
    for request in queue:
        found = round_.choose(request, Checks.DEADLOCK_ONLY)
        choice = found if isinstance(found, Choice) else _without_margins(round_, request)
        if choice:
            return request, choice
    # A new context is a last resort only where it cannot get in a waiting holder's way.
    for request in holders or queue:
        if isinstance(found := round_.choose(request, Checks.NONE), Choice):
            return request, found
    return None


def _still_cards(round_: Round) -> set[Card]:
    """The cards where no lease runs, no holder can go on, and no waiter's other cards are emptying."""
    state, now = round_.state, round_.now
    still = {card for card in state.cards.values() if now >= card.use.lingering_until}

    def moves(card: Card) -> bool:
        for holding in card.holdings.values():
            tenant = holding.tenant
            if requests := tenant.growths or tenant.requests:
                waits = all(_waits_only_for(request, still) for request in requests)
            else:
                waits = tenant.is_supervisor or tenant.is_long_idle(now)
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
        return cards.issuperset(placement.wanted_cards(request))
    tenant, count = request.tenant, max(need.count for _, need in request.candidates)
    return cards.issuperset(tenant.order[:count] if tenant.placement.pinned else tenant.order)


def _without_margins(round_: Round, request: Request) -> Choice | None:
    """Give a request all that is left, if it lacks only its margins beside a display or the like."""
    tenant, (test, need) = request.tenant, request.candidates[0]
    has_waited = round_.now - request.arrived_at >= OUTSIDE_PATIENCE_SECONDS
    if request.growth or request.blocked is not Blocked.OUTSIDE or not has_waited:
        return None
    declared = need.bytes if need.source == "declared" else 0

    def is_enough(card: Card) -> bool:
        room = round_.rooms[card]
        others = card.use.used_bytes - ledger.charged_bytes(tenant, card)
        fits = declared + SMALLEST_CONTEXT_BYTES <= card.capacity_bytes - others
        return fits and not card.drained_by and ledger.is_alone(tenant, room, round_.now)

    possible = placement.possible_cards(tenant, need)
    cards = placement.choose(tenant, need, possible, list(filter(is_enough, possible)))
    return Choice(test, need.whatever_is_left(), cards) if cards else None
