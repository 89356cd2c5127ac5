"""Decides when one lease is reused for many short tests.

A grant lists the next tests that fit it. The tenant runs them without waiting for an answer, and
says which one it has begun. `to_recall` says when waiters end that. So does a growth, and a sample
that `shows_too_much`.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from leased.core import ledger, placement
from leased.core.figures import Measurement
from leased.core.lease import Lease
from leased.core.needs import Candidate, Need, Test
from leased.core.queue import candidates
from leased.core.state import Blocked, Holding, Request, State, Tenant
from leased.terms import QUICK_SECONDS, TOLERANCE_BYTES

# Each listed test must be sized, which is wasted if the list goes unused. So it starts short.
FOLLOWING_PER_QUICK_TEST = 4
FIRST_WITHOUT_CARD = 8  # tests that use no card hold nobody up, so they need no quick one first
MOST_FOLLOWING = 256  # beyond this, the round trip costs each test next to nothing
# A test of unknown length follows only if it leaves little of the lease unused.
SIMILAR_SHARE = 0.8
RECALL_SECONDS = 2.0  # a test this long may hang, so its lease is recalled if anyone waits
HEARD_SECONDS = 2.0  # after a recall, the tenant has begun its last test by then
_FOR_ROOM = (
    Blocked.MEMORY, Blocked.TURN, Blocked.OVERDUE, Blocked.RESIDENTS, Blocked.OUTSIDE,
    Blocked.CARD_LIMIT, Blocked.USER_LIMIT,
)  # fmt: skip


def following(request: Request, test: Test, need: Need, memory_bytes: int) -> Iterator[Candidate]:
    """Yield the tests that may follow this one under its lease: more, the more have been quick."""
    tenant, plan = request.tenant, request.tenant.job.plan
    first = 0 if need.count else FIRST_WITHOUT_CARD
    most = min(first + FOLLOWING_PER_QUICK_TEST * tenant.reuse.quick_tests, MOST_FOLLOWING)
    if not (plan and request.call.keeps and tenant in tenant.job.workers and need.count <= 1):
        return
    if need.count and (need.exclusive or not _needs_no_samples(tenant, test, need)):
        return
    workers = tenant.job.workers
    for other in islice(plan.after(test, workers.index(tenant), len(workers)), most):
        wanted = candidates.need_of(tenant, other, request.call.repeats)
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
        return is_quick and tenant.is_counted(test.name)
    fits = size <= memory_bytes and (is_quick or size >= memory_bytes * SIMILAR_SHARE)
    return fits and _needs_no_samples(tenant, test, need)


def _needs_no_samples(tenant: Tenant, test: Test, need: Need) -> bool:
    """Whether the meter's count alone is expected to measure this test."""
    record = tenant.record(test.name)
    if record is None:
        return tenant.is_metered and need.source in ("declared", "estimate")
    return record.is_trusted() and tenant.is_counted(test.name)


def was_quick_and_plain(lease: Lease, used: Measurement) -> bool:
    """Whether a run was of the kind after which a lease can be reused."""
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


def to_recall(state: State, waiting: Iterable[Request], now: float) -> Iterator[Tenant]:
    """Yield each tenant that must stop reusing its lease.

    That is so if a waiter for its card now ranks ahead of it, if its test has been slow while
    anyone waits, or if its card is out of service.
    """
    reusers = {
        tenant: state.cards[lease.cards[0]]
        for lease in state.leases.values()
        if lease.cards and (tenant := state.tenants[lease.tenant]).reuse.is_allowed
    }
    wanting = [request for request in waiting if request.blocked in _FOR_ROOM] if reusers else []
    for tenant, card in reusers.items():
        rank = now + tenant.penalty_seconds(now)
        is_slow = tenant.lease and now - tenant.lease.granted_at > RECALL_SECONDS
        ahead = (request for request in wanting if request.rank(now) <= rank)
        is_outranked = any(card in placement.wanted_cards(request) for request in ahead)
        if is_outranked or (is_slow and wanting) or card.drained_by or card.lost:
            yield tenant


def oversized(state: State, now: float) -> Iterator[tuple[Holding, int]]:
    """Yield each recalled lease that was sized for a larger test than its last, with what will do.

    The tenant has lowered its meter's limit to that test's size already.
    """
    for lease in state.leases.values():
        tenant = state.tenants[lease.tenant]
        runs_last_test = (
            not tenant.reuse.is_allowed and now - tenant.reuse.recalled_at > HEARD_SECONDS
        )
        if (
            lease.is_kept
            and lease.is_running
            and runs_last_test
            and tenant.reuse.following is not None
        ):
            for uuid in lease.cards:
                holding = tenant.holdings[uuid]
                base = ledger.grown_context_bytes(tenant, holding.card) + lease.kept_bytes(uuid)
                if base + lease.size_bytes < holding.promised_bytes - TOLERANCE_BYTES:
                    yield holding, base + lease.size_bytes
