"""Whom the host's limits hold back, and whose lease they end."""

import math
from collections.abc import Iterator

from leased.core import ledger
from leased.core.lease import Lease
from leased.core.queue import placement
from leased.core.state import Blocked, Card, Holding, Request, State

# Running leases end in their own time, so holding a user back for these waiters cannot deadlock.
_FOR_LEASES = (Blocked.MEMORY, Blocked.TURN, Blocked.CARD_LIMIT)
_FOR_HOLDERS = (
    Blocked.MEMORY, Blocked.OVERDUE, Blocked.CARD_LIMIT, Blocked.RESIDENTS, Blocked.ADMISSION
)  # fmt: skip
LEAST_WAIT_SECONDS = 1.0
EVICTION_SECONDS = 30.0  # for a process to die, and its memory to come back


def is_over_max_memory(state: State, request: Request, card: Card, extra: int, now: float) -> bool:
    user = request.tenant.job.user
    if user.limits.max_bytes == math.inf:
        return False
    tenants = (tenant for job in user.jobs for tenant in (*job.workers, *job.supervisors))
    holdings = [holding for tenant in tenants for holding in tenant.holdings.values()]
    if sum(holding.charged_bytes for holding in holdings) + extra <= user.limits.max_bytes:
        return False
    has_lease = any(holding.lease and holding.lease.kind.is_work for holding in holdings)
    if not has_lease and now > (request.arrived_at + request.deadline) / 2:
        return False  # on a host that is never quiet, a test over the limit would never run
    return any(
        other.tenant.job.user is not user
        and other.blocked in _FOR_LEASES
        and card in placement.candidates(other.tenant, other.options[0][1])
        for other in state.requests.values()
    )


def over_max_hold(state: State, now: float) -> Iterator[tuple[Lease, Request]]:
    """Each is to end for a waiter. One at a time on a waiter's cards, since one may be enough."""
    since = now - state.rules.limits.max_hold_seconds
    if not any(lease.granted_at < since for lease in state.leases.values()):
        return
    for request in state.queue(now):
        if request.blocked not in _FOR_HOLDERS or now - request.arrived_at < LEAST_WAIT_SECONDS:
            continue
        cards = placement.candidates(request.tenant, request.options[0][1])
        holders = (holding.tenant for card in cards for holding in card.holdings.values())
        if any(now - holder.evicted_at < EVICTION_SECONDS for holder in holders):
            continue
        found = (x for card in cards for x in _in_the_way(state, request, card, since))
        if lease := max(found, key=lambda x: (x.size_bytes, -x.granted_at), default=None):
            yield lease, request


def _in_the_way(state: State, request: Request, card: Card, since: float) -> list[Lease]:
    """The leases from before `since` without which the waiter would start now, or at all."""
    tenant, (test, need), room = request.tenant, request.options[0], ledger.room_on(state, card)
    room = ledger.without_own_lease(room, tenant)
    old: list[tuple[Lease, Holding]] = []
    coming = 0
    for holding in card.holdings.values():
        lease = holding.lease
        if holding.tenant is tenant or holding.tenant.growths:  # it does not hang, but waits
            continue
        if lease and lease.is_running and lease.granted_at < since:
            old += [(lease, holding)] * (holding.tenant.evicted_at < lease.granted_at)
        elif lease:
            coming += max(holding.charged_bytes - ledger.staying_bytes(holding), 0)
    wanted = ledger.wanted_bytes(state, tenant, card, test, need)
    lacking = wanted - ledger.charged_bytes(tenant, card) - room.free_bytes
    # Where the driver names no processes, what looks like outside memory may be these leases'.
    freed = sum(holding.charged_bytes for _, holding in old) + card.use.unnamed_bytes
    if card.drained_by or lacking > coming + freed:
        return []
    if lacking > coming or ledger.is_exclusive(state, card, need, wanted):
        return [lease for lease, _ in old]
    is_full = room.exclusive or room.leases >= state.rules.limits.max_leases
    wants_room = lacking > 0 or is_full or request.blocked is Blocked.ADMISSION
    return [lease for lease, holding in old if wants_room and holding.charged_bytes >= lacking]
