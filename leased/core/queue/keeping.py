"""One lease for many short tests, as with an NFS delegation.

A grant lists the next tests that fit it. The tenant runs them without waiting for an answer, and
says which one it has begun. The lease is recalled when a waiter's turn has come, when it grows, or
when the samples show more than the meter has counted.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from leased.core import ledger, placement
from leased.core.figures import Measurement
from leased.core.lease import Lease
from leased.core.needs import Need, Option, Test
from leased.core.queue import options
from leased.core.state import Blocked, Holding, Request, State, Tenant
from leased.terms import QUICK_SECONDS, TOLERANCE_BYTES

MOST_FOLLOWING = 256
FIRST_WITHOUT_CARD = 8
# A test of unknown length follows only if it leaves little of the lease unused.
SIMILAR_SHARE = 0.8
RECALL_SECONDS = 2.0  # by then, the tenant has heard
_FOR_ROOM = (
    Blocked.MEMORY, Blocked.TURN, Blocked.OVERDUE, Blocked.RESIDENTS, Blocked.OUTSIDE,
    Blocked.CARD_LIMIT, Blocked.USER_LIMIT,
)  # fmt: skip


def following(request: Request, test: Test, need: Need, memory_bytes: int) -> Iterator[Option]:
    """More each time, for as long as the tenant's tests prove short."""
    tenant, plan = request.tenant, request.tenant.job.plan
    most = min(4 * tenant.reuse.streak + FIRST_WITHOUT_CARD * (not need.count), MOST_FOLLOWING)
    if not (plan and request.call.keeps and tenant in tenant.job.workers and need.count <= 1):
        return
    if need.count and (need.exclusive or not _needs_no_samples(tenant, test, need)):
        return
    workers = tenant.job.workers
    for other in islice(plan.after(test, workers.index(tenant), len(workers)), most):
        wanted = options.need_of(tenant, other, request.call.repeats)
        if not _may_follow(tenant, other, wanted, need.count, memory_bytes):
            return
        yield other, wanted


def _may_follow(tenant: Tenant, test: Test, need: Need, cards: int, memory_bytes: int) -> bool:
    if need.port_turn:
        return False
    if not (need.count or cards):
        return need.source == "learned" or test.demand.count == 0
    if need.count > cards or need.exclusive or need.leaves_bytes:
        return False
    size, record = need.on(tenant.order[0].capacity_bytes), tenant.record(test.name)
    is_quick = bool(record and record.seconds is not None and record.seconds < QUICK_SECONDS)
    if not need.count:  # a child of its might ask for a lease, and wait for this one
        return is_quick and options.is_counted(tenant, test.name)
    fits = size <= memory_bytes and (is_quick or size >= memory_bytes * SIMILAR_SHARE)
    return fits and _needs_no_samples(tenant, test, need)


def _needs_no_samples(tenant: Tenant, test: Test, need: Need) -> bool:
    record = tenant.record(test.name)
    if record is None:
        return tenant.is_metered and need.source in ("declared", "estimate")
    return record.is_trusted() and options.is_counted(tenant, test.name)


def could_have_gone_on(lease: Lease, used: Measurement) -> bool:
    is_plain = lease.kind.is_work and used.is_counted and not lease.activity.children
    is_quick = lease.activity.idle or lease.told_at - lease.granted_at < QUICK_SECONDS
    return is_plain and is_quick and lease.outcome in ("passed", "skipped")


def shows_too_much(tenant: Tenant, lease: Lease) -> bool:
    """Whether the samples have shown more than the meter would have let the tenant take."""
    return any(
        h.sampled_bytes
        > max(lease.resident_bytes(uuid), h.promised_bytes, h.floor_bytes) + TOLERANCE_BYTES
        for uuid, h in tenant.holdings.items()
    )


def recalled(state: State, waiting: Iterable[Request], now: float) -> Iterator[Tenant]:
    """Those whose next request would not come before a waiter that wants their card, or is far off."""
    keepers = {
        tenant: state.cards[lease.cards[0]]
        for lease in state.leases.values()
        if lease.cards and (tenant := state.tenants[lease.tenant]).reuse.may_go_on
    }
    wanting = [request for request in waiting if request.blocked in _FOR_ROOM] if keepers else []
    for tenant, card in keepers.items():
        rank = now + tenant.handicap_seconds(now)
        is_slow = tenant.lease and now - tenant.lease.granted_at > RECALL_SECONDS
        if (
            (is_slow and wanting)
            or card.drained_by
            or card.lost
            or any(
                request.rank(now) <= rank
                and card in placement.candidates(request.tenant, request.options[0][1])
                for request in wanting
            )
        ):
            yield tenant


def oversized(state: State, now: float) -> Iterator[tuple[Holding, int]]:
    """Recalled leases that were sized for a larger test than their last, each with what will do.

    The tenant has lowered its meter's limit to that test's size already.
    """
    for lease in state.leases.values():
        tenant = state.tenants[lease.tenant]
        is_last = not tenant.reuse.may_go_on and now - tenant.reuse.recalled_at > RECALL_SECONDS
        if lease.is_kept and lease.is_running and is_last and tenant.reuse.following is not None:
            for holding in (tenant.holdings[uuid] for uuid in lease.cards):
                base = ledger.grown_context_bytes(tenant, holding.card) + lease.kept_bytes(
                    holding.card.uuid
                )
                if base + lease.size_bytes < holding.promised_bytes - TOLERANCE_BYTES:
                    yield holding, base + lease.size_bytes
