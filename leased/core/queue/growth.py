"""The rules in which a growth differs from a request for a lease. In all else they are alike."""

from collections.abc import Sequence

from leased.core import ledger, placement
from leased.core.needs import Need
from leased.core.state import Blocked, Card, Request, State, Tenant

CLIMB_SECONDS = 2.0  # a lease that has grown this recently is probably not done
TIGHT_SHARE = 0.5  # of a card. With more free, two tests that grow at once can hardly fill it
_HAS_RESERVED = (Blocked.MEMORY, Blocked.RESIDENTS, Blocked.TURN, Blocked.CARD_LIMIT)


def in_order(queue: list[Request]) -> list[Request]:
    """Put each growth before the requests for leases, except one that has reserved its card.

    Without that exception, small leases could pass a large waiter, grow, and starve it.
    """
    growths = [request for request in queue if request.growth]
    if not growths:
        return queue
    others = [request for request in queue if not request.growth]
    places: dict[Request, float] = {request: place for place, request in enumerate(others)}
    for growth in growths:
        reservers = (places[other] for other in others if _has_reserved(other, growth))
        places[growth] = next(reservers, -1) + 0.5  # just behind that one, or ahead of all
    return sorted(queue, key=places.__getitem__)


def _has_reserved(waiter: Request, growth: Request) -> bool:
    if waiter.blocked not in _HAS_RESERVED or waiter.arrived_at > growth.arrived_at:
        return False
    return any(card.uuid in growth.need.grows_on for card in placement.wanted_cards(waiter))


def has_card_to_itself(tenant: Tenant, room: ledger.Room, now: float) -> bool:
    """Whether no wait would give the tenant more. It may then take what there is, margins and all."""
    is_clear = not (room.leases or room.exclusive or now < room.card.use.lingering_until)
    return is_clear and ledger.is_alone(tenant, room, now)


def serves_own_workers(tenant: Tenant, card: Card, wanted_bytes: int, usable_bytes: int) -> bool:
    """Whether this is a controller's server, beside no lease but its own workers'.

    Their tests may be waiting for its answer. They share the card with it as they would alone.
    """
    others = [h for h in card.holdings.values() if h.tenant.job is not tenant.job]
    has_room = wanted_bytes + sum(holding.charged_bytes for holding in others) <= usable_bytes
    is_shared = any(holding.lease or holding.has_grown for holding in others)
    is_shared |= bool(card.claim.charged_bytes)
    return tenant.is_supervisor and not tenant.lease and has_room and not is_shared


def yields_to_larger(tenant: Tenant, room: ledger.Room, extra_bytes: int, now: float) -> bool:
    """Whether a test that grows step by step should let a larger one finish doing so.

    Nobody knows where either will stop. Side by side they could fill the card, and deadlock.
    """
    own = tenant.lease
    is_tight = room.free_bytes - extra_bytes < room.card.size_bytes * TIGHT_SHARE
    if not (own and own.grown_bytes and is_tight):
        return False
    return any(
        (h.lease.grown_bytes, h.lease.id) > (own.grown_bytes, own.id)
        for h in room.card.holdings.values()
        if h.lease and h.lease.is_running and now - h.lease.grown_at < CLIMB_SECONDS
    )


def is_beside_overdue(cards: Sequence[Card], now: float) -> bool:
    """Whether another test there may be hung. No room is then kept for what its job may need."""
    holdings = (h for card in cards for h in card.holdings.values())
    return any(h.lease.is_overdue(now) for h in holdings if h.lease and not h.tenant.growths)


def could_cross_with(state: State, tenant: Tenant, need: Need) -> list[Tenant]:
    """The first runs that have a whole card, and could grow onto this one's while it grows onto theirs.

    Neither could run again, so a deadlock would fail one.
    """

    def is_open_ended(owner: Tenant, wanted: Need) -> bool:
        is_new = wanted.source == "default" and wanted.exclusive
        return owner.joined.hello.may_use_any and is_new and len(owner.order) > 1

    return [
        state.tenants[lease.tenant]
        for lease in (state.leases.values() if is_open_ended(tenant, need) else ())
        if lease.is_running and is_open_ended(state.tenants[lease.tenant], lease.need)
        if set(lease.cards) & {card.uuid for card in tenant.order}
    ]
