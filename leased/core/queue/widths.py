"""Which of a job's workers run its tests of several cards.

A worker pays for a context on each card that it touches: in time once, while its lease holds all
those cards, and in memory until it exits. So such tests go to as few workers as can get through
them before the job's other tests run out.
"""

from leased.core.needs import Option
from leased.core.state import Tenant

# A test of so many cards seldom finds them free by chance. Left to that, it runs last and alone.
WIDE_CARDS = 3
WAITS_MARGIN = 1.5  # more workers than the tests' lengths ask for, since these tests wait longest


def shared_out(tenant: Tenant, options: list[Option]) -> tuple[list[Option], int]:
    """The options that are this worker's, and the most cards of any that falls to it."""
    plan, counts = tenant.job.plan, {need.count for _, need in options if need.count > 1}
    if not (plan and counts):
        return options, 0
    place = sum(_fitness(other) > _fitness(tenant) for other in tenant.colleagues())
    workers = len(tenant.job.workers) * WAITS_MARGIN
    own = max((n for n in counts if place < workers * plan.share_with(n)), default=0)
    most = max(own, _cards_touched(tenant))
    return [option for option in options if option[1].count <= most] or options, own


def _cards_touched(tenant: Tenant) -> int:
    return max(len(tenant.holdings), 1)


def _fitness(tenant: Tenant) -> tuple[int, int]:
    return _cards_touched(tenant), -tenant.id
