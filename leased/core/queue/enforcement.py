"""Applies the host's limits: whom `max_memory` holds back, and whom the time limits end."""

import math
from collections.abc import Iterator

from leased.core import ledger, placement
from leased.core.queue import growth, ports
from leased.core.state import Blocked, Card, Holding, Request, State
from leased.terms import PortTurn

# Running leases end in their own time, so holding a user back for these waiters cannot deadlock.
_FOR_LEASES = (Blocked.MEMORY, Blocked.TURN, Blocked.CARD_LIMIT, Blocked.OVERDUE)
# Ending a holder may help a request that waits for one of these.
_FOR_HOLDERS = (
    Blocked.MEMORY, Blocked.OVERDUE, Blocked.CARD_LIMIT, Blocked.RESIDENTS, Blocked.ADMISSION,
    Blocked.OUTSIDE, Blocked.ONE_PROCESS, Blocked.PORT, Blocked.FIRST_RUN,
)  # fmt: skip
LEAST_WAIT_SECONDS = 1.0  # nobody is ended for a waiter that the next samples may let in
EVICTION_SECONDS = 30.0  # for a process to die, and its memory to come back


def is_over_max_memory(state: State, request: Request, card: Card, extra: int, now: float) -> bool:
    """Whether `extra` would put the user over `max_memory` while another user waits for this card."""
    user = request.tenant.job.user
    if user.limits.max_bytes == math.inf:
        return False
    tenants = (tenant for job in user.jobs for tenant in job.tenants)
    holdings = [holding for tenant in tenants for holding in tenant.holdings.values()]
    if sum(holding.charged_bytes for holding in holdings) + extra <= user.limits.max_bytes:
        return False
    has_lease = any(holding.has_work for holding in holdings)
    if not has_lease and now > request.urgent_at:
        return False  # on a host that is never quiet, a test over the limit would never run
    return any(
        other.tenant.job.user is not user
        and other.blocked in _FOR_LEASES
        and card in placement.wanted_cards(other)
        for other in state.requests.values()
    )


def to_end(state: State, now: float) -> Iterator[tuple[Holding, Request]]:
    """Yield each holder to end, with its waiter. One at a time for each, since one may be enough."""
    if not state.rules.limits.ends_processes:
        return
    for request in state.queue(now):
        if request.blocked not in _FOR_HOLDERS or now - request.arrived_at < LEAST_WAIT_SECONDS:
            continue
        need, cards = request.need, placement.wanted_cards(request)
        holders = (holding.tenant for card in cards for holding in card.holdings.values())
        if any(now - holder.evicted_at < EVICTION_SECONDS for holder in holders):
            continue
        if request.blocked in (Blocked.PORT, Blocked.FIRST_RUN):
            yield from ((holding, request) for holding in _taking_turns(state, request, now)[:1])
            continue
        ways = [
            way for card in cards if (way := _in_the_way(state, request, card, now)) is not None
        ]
        mildest = sorted(ways, key=len)[: need.count]
        if len(mildest) == need.count and (holdings := [h for way in mildest for h in way]):
            yield holdings[0], request


def _may_be_ended(state: State, holding: Holding, request: Request, now: float) -> bool:
    tenant, lease, rules = holding.tenant, holding.lease, state.rules.limits
    if tenant is request.tenant or tenant.growths:  # it does not hang, but waits
        return False
    if lease:
        is_old = lease.is_running and now - lease.granted_at > rules.max_hold_seconds
        return is_old and tenant.evicted_at < lease.granted_at
    waited = now - max(request.arrived_at, tenant.idle_since)
    return waited > rules.max_leftover_seconds and tenant.is_leftover


def _taking_turns(state: State, request: Request, now: float) -> list[Holding]:
    """The holders with which the waiter takes turns, at a port or a first run, if all may be ended."""
    test, need = request.candidates[0]
    others = growth.could_cross_with(state, request.tenant, need)
    if need.port_turn:
        others += ports.possible_users(state, request, test, need, now)
    holdings = [h for other in others for h in other.holdings.values() if h.lease]
    holdings = [holding for holding in holdings if _may_be_ended(state, holding, request, now)]
    waits_for_jobs = need.port_turn >= PortTurn.AFTER_JOBS  # which outlast their tests
    return holdings if {h.tenant for h in holdings} == set(others) and not waits_for_jobs else []


def _in_the_way(state: State, request: Request, card: Card, now: float) -> list[Holding] | None:
    """Find the fewest holders that may be ended, and whose end would let the waiter start here.

    None if ending them all would not do. Others' leases then end first, in their own time.
    """
    tenant, (test, need) = request.tenant, request.candidates[0]
    if not tenant.may_start_on(card, need.count):
        return None
    if need.or_rest and tenant.is_metered:  # it wants a whole card only as a precaution
        need = need.sharing(need.bytes)
    room = ledger.without_own_lease(ledger.room_on(state, card), tenant)
    wanted = ledger.wanted_bytes(state, tenant, card, test, need)
    is_exclusive = ledger.is_exclusive(state, card, need, wanted)
    others = [holding for holding in card.occupants() if holding.tenant is not tenant]

    def starts_without(ended: list[Holding]) -> bool:
        left = [holding for holding in others if holding not in ended]
        # Where the driver names no processes, what looks like outside memory may be theirs.
        freed = sum(h.charged_bytes + min(h.charged_bytes, card.use.unnamed_bytes) for h in ended)
        return (
            wanted - ledger.charged_bytes(tenant, card) <= room.free_bytes + freed
            and not ledger.is_barred(state, tenant, card, is_exclusive, left, busy=left)
            and not (request.blocked is Blocked.ADMISSION and any(map(_has_tests_ahead, left)))
        )

    ended = [holding for holding in others if _may_be_ended(state, holding, request, now)]
    if not starts_without(ended):
        return None
    for holding in sorted(ended, key=lambda h: h.charged_bytes):
        if starts_without(rest := [other for other in ended if other is not holding]):
            ended = rest
    return sorted(ended, key=lambda holding: -holding.charged_bytes)


def _has_tests_ahead(holding: Holding) -> bool:
    """Whether admission keeps room for this holder. One with no lease will finish by itself."""
    return bool(holding.lease and holding.tenant.job.needs_ahead())
