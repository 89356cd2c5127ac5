"""Waits and success rates, and the tests whose sizes stand out."""

import heapq
import math
from collections import Counter, defaultdict
from sqlite3 import Connection
from typing import Any

from leased.daemon.users import user_name
from leased.protocol import ReportGroup, ReportTest
from leased.units import GIB

GROUPS_LISTED = 100
TESTS_LISTED = 15
OVERSIZED_RATIO = 2
OVERSIZED_BYTES = GIB
_REFUSED = ("timeout", "deadlock", "card_lost", "cancelled")  # too_big is a skip


def groups(database: Connection) -> list[list[ReportGroup]]:
    waits: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    sql = "SELECT uid, project, job, count > 1, outcome, waited FROM leases WHERE is_shown"
    for uid, project, job, is_multi, outcome, waited in database.execute(sql):
        waits[uid, project, job, is_multi, outcome].append(waited)
    return [_grouped(waits, by_job=False), _grouped(waits, by_job=True)]


def _grouped(waits: dict[tuple[Any, ...], list[float]], by_job: bool) -> list[ReportGroup]:
    merged: dict[tuple[str, str, int, bool], list[float]] = defaultdict(list)
    outcomes: dict[tuple[str, str, int, bool], Counter[str]] = defaultdict(Counter)
    for (uid, project, job, is_multi, outcome), seconds in waits.items():
        group = job if by_job else project, project, uid, bool(is_multi)
        merged[group] += seconds
        outcomes[group][outcome] += len(seconds)
    rows = []
    for group in sorted(heapq.nlargest(GROUPS_LISTED, merged, key=lambda g: len(merged[g]))):
        name, project, uid, is_multi = group
        seconds, counts = sorted(merged[group]), outcomes[group]
        passed, failed = counts["passed"], counts["failed"] + counts["died"]
        refused = sum(counts[cause] for cause in _REFUSED)
        judged = passed + failed + refused
        rows.append(ReportGroup(
            name=name, project=project, user=user_name(uid), multi_gpu=is_multi, requests=len(seconds),
            passed=passed, failed=failed, refused=refused,
            success_rate=passed / judged if judged else None,
            wait_median_seconds=percentile(seconds, 0.5),
            wait_p95_seconds=percentile(seconds, 0.95),
        ))  # fmt: skip
    return rows


def percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1] if ordered else 0.0


def tests(database: Connection) -> list[list[ReportTest]]:
    """The largest, those that are declared far too large, and those that have overrun."""

    def top(size: str, runs: str, having: str, order: str) -> list[ReportTest]:
        sql = f"""SELECT uid, project, name, {size}, peak, {runs} FROM tests WHERE {having}
            ORDER BY {order} LIMIT {TESTS_LISTED}"""
        return [
            ReportTest(
                user=user_name(uid),
                project=project,
                name=name,
                memory_bytes=size,
                peak_bytes=peak,
                runs=runs,
            )
            for uid, project, name, size, peak, runs in database.execute(sql)
        ]

    database.execute("""
        CREATE TEMP TABLE tests AS
        SELECT uid, project, name, max(memory_bytes) AS size, max(peak_bytes) AS peak, count(*) AS runs,
            max(memory_bytes * (declared AND outcome = 'passed')) AS declared, sum(overrun) AS overruns,
            max(memory_bytes * overrun) AS overrun_size
        FROM leases WHERE outcome != 'running' AND peak_bytes IS NOT NULL AND is_shown
        GROUP BY name, project, uid""")
    is_oversized = f"declared >= max(peak * {OVERSIZED_RATIO}, peak + {OVERSIZED_BYTES})"
    return [
        top("size", "runs", having="peak", order="peak DESC"),
        top("declared", "runs", having=is_oversized, order="declared - peak DESC"),
        top("overrun_size", "overruns", having="overruns", order="overruns DESC, peak DESC"),
    ]
