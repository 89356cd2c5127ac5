"""List waits and success rates, and the tests whose sizes stand out."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from leased.daemon.reports import GROUPS_LISTED, ROWS_LISTED
from leased.daemon.reports.totals import Group, TestTotals
from leased.daemon.users import user_name
from leased.protocol import ReportGroup, ReportTest
from leased.units import GIB

# A declaration is worth correcting if it is both this many times the peak, and this far above it.
OVERSIZED_RATIO = 2
OVERSIZED_BYTES = GIB
_FAILED = ("failed", "died")
_REFUSED = ("timeout", "deadlock", "card_lost", "cancelled")  # too_big is a skip


def waits(groups: Iterable[Group], name_of: Callable[[Group], str]) -> list[ReportGroup]:
    """Sum up waits and outcomes under each of the busiest names, with multi-GPU requests apart."""
    seconds: dict[tuple[str, str, int, bool], list[float]] = defaultdict(list)
    outcomes: dict[tuple[str, str, int, bool], Counter[str]] = defaultdict(Counter)
    for group in groups:
        if group.is_shown:
            key = name_of(group), group.project, group.uid, group.card_count > 1
            seconds[key] += group.waits
            outcomes[key][group.outcome] += len(group.waits)
    rows = []
    for key in sorted(heapq.nlargest(GROUPS_LISTED, seconds, key=lambda key: len(seconds[key]))):
        name, project, uid, is_multi_gpu = key
        ordered, counts = sorted(seconds[key]), outcomes[key]
        failed = sum(counts[outcome] for outcome in _FAILED)
        refused = sum(counts[outcome] for outcome in _REFUSED)
        judged = counts["passed"] + failed + refused
        row = ReportGroup(
            name=name,
            project=project,
            user=user_name(uid),
            multi_gpu=is_multi_gpu,
            requests=len(ordered),
            passed=counts["passed"],
            failed=failed,
            refused=refused,
            success_rate=counts["passed"] / judged if judged else None,
            wait_median_seconds=percentile(ordered, 0.5),
            wait_p95_seconds=percentile(ordered, 0.95),
        )
        rows.append(row)
    return rows


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1] if ordered else 0.0


def largest(tests: Iterable[TestTotals]) -> list[ReportTest]:
    found = _top((test for test in tests if test.peak_bytes), lambda test: [-test.peak_bytes])
    return [_row(test, test.memory_bytes, test.runs) for test in found]


def oversized(tests: Iterable[TestTotals]) -> list[ReportTest]:
    """List the tests that are declared furthest above their peak."""

    def is_oversized(test: TestTotals) -> bool:
        peak = test.peak_bytes
        return test.declared_bytes >= max(peak * OVERSIZED_RATIO, peak + OVERSIZED_BYTES)

    found = _top(filter(is_oversized, tests), lambda test: [test.peak_bytes - test.declared_bytes])
    return [_row(test, test.declared_bytes, test.runs) for test in found]


def overruns(tests: Iterable[TestTotals]) -> list[ReportTest]:
    """List the tests that have outgrown their lease most often."""
    overran = (test for test in tests if test.overruns)
    found = _top(overran, lambda test: [-test.overruns, -test.peak_bytes])
    return [_row(test, test.overrun_bytes, test.overruns) for test in found]


def _top(tests: Iterable[TestTotals], rank: Callable[[TestTotals], list[int]]) -> list[TestTotals]:
    return heapq.nsmallest(
        ROWS_LISTED, tests, key=lambda test: (rank(test), test.name, test.project, test.uid)
    )


def _row(test: TestTotals, memory_bytes: int, runs: int) -> ReportTest:
    return ReportTest(
        user=user_name(test.uid),
        project=test.project,
        name=test.name,
        memory_bytes=memory_bytes,
        peak_bytes=test.peak_bytes,
        runs=runs,
    )
