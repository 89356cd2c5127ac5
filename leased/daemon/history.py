"""The Report message, from the history table. Run as a process of its own: JSON in, JSON out."""

import heapq
import json
import math
import os
import sqlite3
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

from leased.daemon.database import open_read_only
from leased.protocol import Report, ReportBlock, ReportCardUse, ReportGroup, ReportTest
from leased.structs import to_json
from leased.units import GIB

GROUPS_LISTED = 100
TESTS_LISTED = 15
BLOCKS_IN_ALL = 8000
MERGED_COLUMNS = 600
OVERSIZED_RATIO = 2
OVERSIZED_BYTES = GIB
_REFUSED = ("timeout", "deadlock", "card_lost", "cancelled")  # too_big is a skip


def report(path: str, since_seconds: float, timeline: bool, cards: list[Any]) -> Report:
    end = time.time()
    with closing(open_read_only(Path(path))) as database:
        database.execute("BEGIN")  # one view of the history for all the queries
        after = end - since_seconds
        sql = "SELECT min(ended - seconds), count(*) FROM history WHERE ended >= ?"
        first, requests = database.execute(sql, [after]).fetchone()
        start = max(after, first or end)
        projects, jobs = _groups(database, after)
        largest, oversized, overruns = _tests(database, after)
        return Report(
            start=start, end=end, requests=requests, projects=projects, jobs=jobs,
            cards=_cards(database, cards, start, end, timeline),
            largest=largest, oversized=oversized, overruns=overruns,
        )  # fmt: skip


def _groups(database: sqlite3.Connection, after: float) -> list[list[ReportGroup]]:
    waits: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    sql = "SELECT project, job, count > 1, outcome, waited FROM history WHERE ended >= ?"
    for row in database.execute(sql, [after]):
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
            wait_median_seconds=_percentile(seconds, 0.5),
            wait_p95_seconds=_percentile(seconds, 0.95),
        ))  # fmt: skip
    return rows


def _percentile(ordered: list[float], share: float) -> float:
    return ordered[math.ceil(len(ordered) * share) - 1]


def _tests(database: sqlite3.Connection, after: float) -> list[list[ReportTest]]:
    sql = """
        SELECT project, name, max(memory_bytes), max(peak_bytes), count(*),
            max(memory_bytes * (declared AND outcome = 'passed')), sum(overrun),
            max(memory_bytes * overrun)
        FROM history WHERE ended >= ? AND peak_bytes IS NOT NULL GROUP BY name, project"""
    rows = database.execute(sql, [after]).fetchall()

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


def _cards(
    database: sqlite3.Connection, cards: list[Any], start: float, end: float, timeline: bool
) -> list[ReportCardUse]:
    sql = """
        SELECT cards, total(memory_bytes * min(seconds, ended - :start)),
            sum(peak_bytes * min(seconds, ended - :start))
        FROM history WHERE ended >= :start GROUP BY cards"""
    areas = database.execute(sql, {"start": start}).fetchall()
    rows = []
    for uuid, index, name, capacity, *_ in cards:
        whole = capacity * (end - start) or math.inf
        own = [(leased, used) for names, leased, used in areas if uuid in names.split(",")]
        measured = [used for _, used in own if used is not None]
        most = BLOCKS_IN_ALL // len(cards)
        rows.append(ReportCardUse(
            index=index, name=name, capacity_bytes=capacity,
            leased_share=sum(leased for leased, _ in own) / whole,
            used_share=sum(measured) / whole if capacity and (measured or not own) else None,
            blocks=_blocks(database, uuid, start, end, most) if timeline and own else [],
        ))  # fmt: skip
    return rows


def _blocks(
    database: sqlite3.Connection, uuid: str, start: float, end: float, most: int
) -> list[ReportBlock]:
    """The largest leases one by one, and the rest merged into columns of their mean size."""
    where = "FROM history WHERE ended >= :start AND instr(cards || ',', :card)"
    width = (end - start) / MERGED_COLUMNS
    values = {"start": start, "card": f"{uuid},", "most": most, "width": width}
    largest = database.execute(
        f"""SELECT max(ended - seconds, :start), min(seconds, ended - :start), memory_bytes, name,
                job, outcome, seconds * memory_bytes AS area, id
            {where} ORDER BY area DESC, id DESC LIMIT :most""",
        values,
    ).fetchall()
    fields = ("start", "seconds", "memory_bytes", "name", "job", "outcome")
    blocks = [ReportBlock(**dict(zip(fields, row[:6], strict=True))) for row in largest]
    if len(largest) == most:
        columns = database.execute(
            f"""SELECT CAST((ended - seconds / 2 - :start) / :width AS INTEGER) AS place,
                    total(seconds * memory_bytes), count(*)
                {where} AND (seconds * memory_bytes, id) < (:area, :id) GROUP BY place""",
            {**values, "area": largest[-1][6], "id": largest[-1][7]},
        )
        blocks += [
            ReportBlock(
                start=start + place * width,
                seconds=width,
                memory_bytes=int(area / width),
                merged=count,
            )
            for place, area, count in columns
        ]
    return blocks


if __name__ == "__main__":
    os.nice(10)
    print(to_json(report(*json.load(sys.stdin))))
