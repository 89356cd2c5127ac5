"""What a job accumulates beside its fixtures: caches, leaks, pools and servers.

Nothing shows which tests use a library's pool or a child's memory. So each is taken to need those
that it found, and must build them where it comes first.
"""

from leased.core.lease import Lease
from leased.core.metering.figures import NOISE_BYTES, Residents
from leased.core.needs import Need
from leased.core.state import Holding, Tenant
from leased.terms import TOLERANCE_BYTES

MARGIN = 1.01


def leftover_bytes(holding: Holding) -> int:
    share, uuid = holding.share, holding.card.uuid
    fixtures = sum(fixture.bytes.get(uuid, 0) for fixture in holding.tenant.fixtures)
    return max(share.data_bytes - share.held.cache_bytes - fixtures, 0)


def pool_bytes(holding: Holding) -> int:
    share = holding.share
    return min(leftover_bytes(holding), share.data_bytes - share.held.allocator_bytes)


def served_bytes(tenant: Tenant) -> int:
    """The most that another worker of the job keeps in its children, from test to test."""
    job = tenant.job
    holdings = (
        h
        for other in (*job.workers, *job.leavers)
        if other is not tenant
        for h in other.holdings.values()
    )
    kept = (
        min(h.share.child_bytes, h.watch.children_at_start_bytes)
        if h.tenant.lease
        else h.share.child_bytes
        for h in holdings
    )
    return max(kept, default=0)


def present_bytes(tenant: Tenant) -> tuple[int, int]:
    """The pools that a test would find now: its process's own, and another worker's."""
    return max(map(pool_bytes, tenant.holdings.values()), default=0), served_bytes(tenant)


def with_missing_pools(need: Need, tenant: Tenant) -> Need:
    if not (need.pooled_bytes or need.served_bytes):
        return need
    own, others = present_bytes(tenant)
    missing = max(need.pooled_bytes - own, need.served_bytes - max(own, others))
    if missing <= need.bytes + TOLERANCE_BYTES:
        return need
    leaves = need.leaves_bytes + missing - need.bytes
    return need._replace(bytes=int(missing * MARGIN), count=need.count or 1, leaves_bytes=leaves)


def of_run(tenant: Tenant, lease: Lease, peak_bytes: int, pool_at_least: int) -> Residents:
    before = lease.before.values()
    leftover = max((found.leftover_bytes for found in before), default=0)
    pool = max((found.pool_bytes for found in before), default=0)
    leaves = [
        h.share.data_bytes - h.share.held.cache_bytes - lease.kept_bytes(uuid)
        for uuid, h in tenant.holdings.items()
    ]
    left = max(leaves, default=0) - lease.activity.fixture_bytes
    return Residents(
        max((peak_bytes + pool) * (pool > TOLERANCE_BYTES), pool_at_least),
        (peak_bytes + lease.served_bytes) * (lease.served_bytes > NOISE_BYTES >= pool),
        (peak_bytes + leftover) * (leftover > TOLERANCE_BYTES),
        left * (left > TOLERANCE_BYTES),
    )
