"""Finds a deadlock that `admission.py` could not avoid, and picks the mildest step that breaks it."""

from collections.abc import Iterable
from enum import IntEnum, auto

from leased.core import ledger, placement
from leased.core.needs import Need, Test
from leased.core.queue.admission import BytesByCard
from leased.core.state import Blocked, Card, Holding, Request, State, Tenant
from leased.terms import Shed


class _Loss(IntEnum):
    """What a refusal costs, least first."""

    TIME = auto()  # a growth whose test can run again
    A_TEST = auto()  # that has not begun
    A_RUNNING_TEST = auto()


def stuck(state: State, requests: list[Request], outside: BytesByCard | None) -> list[Request]:
    """Find the waiters that could not start even if all the other tenants left, youngest first.

    Without `outside`, only memory that is certainly a tenant's counts, which is sure enough to fail
    a test for.
    """
    waiting = {request for request in requests if request.growth or request.tenant.holds_memory()}
    while True:
        blockers = _blockers(waiting)
        hopeful = {r for r in waiting if _fits_beside(state, r, blockers, outside)}
        if not hopeful:
            return sorted(waiting, key=_seniority, reverse=True)
        waiting -= hopeful


def _blockers(waiting: Iterable[Request]) -> set[Tenant]:
    """The tenants whose memory stays for as long as these requests wait."""
    return {t for request in waiting for t in (request.tenant, *request.tenant.job.supervisors)}


def to_refuse(state: State, stuck: list[Request]) -> Request:
    """Pick the stuck request whose refusal costs least, and among those the youngest that helps."""

    def cost(request: Request) -> tuple[_Loss, bool]:
        if not request.growth:
            return _Loss.A_TEST, not request.tenant.has_residents()
        others = [other for other in stuck if other.tenant is not request.tenant]
        helps = any(_fits_beside(state, other, _blockers(others), None) for other in others)
        return _Loss.TIME if request.growth.call.repeats else _Loss.A_RUNNING_TEST, not helps

    return min(stuck, key=cost)


def _seniority(request: Request) -> tuple[int, float, int]:
    lease = request.tenant.lease  # a growth is as old as its test
    return -request.tenant.priority, lease.granted_at if lease else request.arrived_at, request.id


def _fits_beside(
    state: State, request: Request, blockers: Iterable[Tenant], outside: BytesByCard | None
) -> bool:
    """Whether any of a request's candidates would fit if only the `blockers` stayed."""
    tenant = request.tenant
    others = set(blockers) - {tenant}

    def fits(card: Card, test: Test, need: Need) -> bool:
        holdings = [h for h in card.occupants() if h.tenant in others]
        growing = [holding for holding in holdings if holding.tenant.growths]
        if ledger.is_barred(state, tenant, card, need.exclusive, holdings, busy=growing):
            return False
        if need.alone and any(h.tenant not in tenant.job.supervisors for h in holdings):
            return False
        wanted = ledger.wanted_bytes(state, tenant, card, test, need)
        if outside is None:
            taken = sum(map(_certain_bytes, holdings))
        else:
            taken = outside.get(card, 0) + sum(holding.charged_bytes for holding in holdings)
        # Between two users' daemons, the one whose wait began later gives way.
        if (since := card.claim.stuck_since) is not None and since < request.arrived_at:
            if need.exclusive and card.claim.leases:
                return False
            taken += 0 if outside and card in outside else card.claim.charged_bytes
        own = tenant.holdings.get(card.uuid) if request.growth else None
        leases = sum(holding.has_work for holding in [*growing, own] if holding)
        return wanted + taken <= card.size_bytes - ledger.headroom_bytes(state, leases)

    return any(
        sum(fits(card, test, need) for card in placement.possible_cards(tenant, need)) >= need.count
        for test, need in request.candidates
    )


def _certain_bytes(holding: Holding) -> int:
    """What a waiter surely keeps. One that waits to grow keeps its lease on its other cards."""
    leased = holding.promised_bytes if holding.tenant.growths else 0
    return max(leased, holding.floor_bytes or holding.use.least_bytes)


def shedding_may_help(state: State, request: Request, outside: BytesByCard) -> bool:
    return _has_unnamed(request.tenant) or _fits_beside(state, request, [], outside)


def _has_unnamed(tenant: Tenant) -> bool:
    """Whether the tenant may hold more than anybody knows of: it has no meter, and no name in NVML."""
    return not tenant.is_metered and any(h.use.guessed_bytes for h in tenant.holdings.values())


def can_shed(request: Request, level: Shed) -> bool:
    tenant = request.tenant
    done = request.growth or request.call.shed >= level or request.blocked is Blocked.SHEDDING
    if done or not (tenant.can_shed and tenant.has_residents()):
        return False
    if level is Shed.FIXTURES:
        return any(_has_unnamed(tenant) or any(f.bytes.values()) for f in tenant.footprint.fixtures)
    is_spare = request.test is None and bool(tenant.other_workers()) and not tenant.serves
    return level is Shed.CACHES or is_spare


def next_to_shed(requests: list[Request], failing: list[Request]) -> tuple[Request, Shed] | None:
    """Pick who is to free memory, and how much. Only those otherwise `failing` lose fixtures."""
    levels = (Shed.CACHES, requests), (Shed.FIXTURES, failing), (Shed.PROCESS, requests)
    return next(((r, level) for level, among in levels for r in among if can_shed(r, level)), None)
