"""When a worker waits for better cards, although something of its job's could start now.

It does so only where the wait can be foreseen, and is short.
"""

from leased.core.needs import Need
from leased.core.queue import placement
from leased.core.queue.reservations import Reservations
from leased.core.queue.widths import WIDE_CARDS
from leased.core.state import Blocked, Card, Request, State, Tenant

HOME_SHARE = 0.25  # of the time that a worker has ahead of it
_COMING = Blocked.MEMORY, Blocked.TURN


def awaited_homes(state: State, reservations: Reservations, request: Request) -> list[Card]:
    """A worker's first lease may tie it to a card for life, so a moment's load must not choose."""
    tenant, job, (_, need) = request.tenant, request.tenant.job, request.options[0]
    if tenant.pinned or tenant.has_had_turn or not job.plan or len(job.workers) == 1:
        return []
    seconds = job.plan.seconds / len(job.workers) * HOME_SHARE
    if len(tenant.order) == 1 or not reservations.comes_soon(request, [], seconds):
        return []
    possible = placement.candidates(tenant, need)
    homes = placement.least_settled(state, tenant, possible)
    groups = (placement.nearest(home, possible, need.count) for home in homes)
    return homes if any(reservations.comes_soon(request, g, seconds) for g in groups) else []


def leaves_to_colleague(tenant: Tenant, need: Need, now: float) -> bool:
    """A wide test, if one that has the contexts which this worker lacks is as ready for it."""
    if need.count < WIDE_CARDS or len(tenant.holdings) >= need.count:
        return False
    return any(
        other.request.blocked in (Blocked.SAMPLE, *_COMING)
        if other.request
        else other.is_returning(now) or bool(other.lease and not other.lease.is_running)
        for other in tenant.colleagues()
        if len(other.holdings) >= need.count
        and (not tenant.pinned or {*other.order[: need.count]} == {*tenant.order[: need.count]})
    )


def holds_out(reservations: Reservations, request: Request, obstacles: list[Blocked]) -> bool:
    """For its best option, if that is wide, rather than start a narrower test."""
    _, need = request.options[0]
    if need.count < WIDE_CARDS or {*obstacles} - {*_COMING}:
        return False
    cards = placement.candidates(request.tenant, need)[: need.count]
    return reservations.comes_soon(request, cards)
