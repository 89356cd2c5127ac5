"""Waits and success rates, and the tests whose sizes stand out."""

import heapq
import math
from collections import Counter, defaultdict
from sqlite3 import Connection
from typing import Any

from leased.protocol import ReportGroup, ReportTest
from leased.units import GIB

GROUPS_LISTED = 100
TESTS_LISTED = 15
OVERSIZED_RATIO = 2
OVERSIZED_BYTES = GIB
_REFUSED = ("timeout", "deadlock", "card_lost", "cancelled")  # too_big is a skip


def groups(database: Connection) -> list[list[ReportGroup]]:
    waits: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    for row in database.execute("SELECT project, job, count > 1, outcome, waited FROM leases"):
        waits[row[:4]].append(row[4])
    return [_grouped_by(column, waits) for column in (0, 1)]


def _grouped_by(column: int, waits: dict[tuple[Any, ...], list[float]]) -> list[ReportGroup]:
    merged: dict[tuple[str, bool], list[float]] = defaultdict(list)
    outcomes: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    for key, seconds in waits.items():
        group = key[column], bool(key[2])
        merged[group] += seconds
        outcomes[group][key[3]] += len(seconds)
    rows = []
    for group in sorted(heapq.nlargest(GROUPS_LISTED, merged, key=lambda g: len(merged[g]))):
        seconds, counts = sorted(merged[group]), outcomes[group]
        passed, failed = counts["passed"], counts["failed"] + counts["died"]
        refused = sum(counts[cause] for cause in _REFUSED)
        judged = passed + failed + refused
        rows.append(ReportGroup(
            name=group[0], multi_gpu=group[1], requests=len(seconds),
            passed=passed, failed=failed, refused=refused,
            success_rate=passed / judged if judged else None,
            wait_median_seconds=percentile(seconds, 0.5),
            wait_p95_seconds=percentile(seconds, 0.95),
        ))  # fmt: skip
    return rows


def percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1] if ordered else 0.0


def tests(database: Connection) -> list[list[ReportTest]]:
    sql = """
        SELECT project, name, max(memory_bytes), max(peak_bytes), count(*),
            max(memory_bytes * (declared AND outcome = 'passed')), sum(overrun),
            max(memory_bytes * overrun)
        FROM leases WHERE outcome != 'running' AND peak_bytes IS NOT NULL GROUP BY name, project"""
    rows = database.execute(sql).fetchall()

    def top(candidates: Any, key: Any) -> list[ReportTest]:
        return [
            ReportTest(project=project, name=name, memory_bytes=size, peak_bytes=peak, runs=runs)
            for project, name, size, peak, runs in heapq.nlargest(TESTS_LISTED, candidates, key)
        ]

    oversized = (
        (project, name, declared, peak, runs)
        for project, name, _, peak, runs, declared, _, _ in rows
        if declared >= max(peak * OVERSIZED_RATIO, peak + OVERSIZED_BYTES)
    )
    overruns = (
        (project, name, size, peak, times)
        for project, name, _, peak, _, _, times, size in rows
        if times
    )
    return [
        top((row[:5] for row in rows if row[3]), lambda row: row[3]),
        top(oversized, lambda row: row[2] - row[3]),
        top(overruns, lambda row: (row[4], row[3])),
    ]
