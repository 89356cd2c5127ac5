"""Add up the period's leases, in one pass for all parts of the report.

A GROUP BY for each part would be shorter, but SQLite sorts the rows for each, which takes one or two
seconds for a million. The loop in `Totals.add_leases` is most of a report's time, so it compares
where it might call `min` and `max`, and leaves all that it can until it meets a new group.
"""

import json
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from sqlite3 import Connection

from leased.daemon.reports import views
from leased.daemon.reports.timeline import Timeline

# A run that passed: when it ended, its peak and its origin. Tuples would take six times the memory.
_PASS = struct.Struct("dqq")


@dataclass(slots=True)
class TestTotals:
    """What the runs of one test add up to. The sizes are the largest."""

    uid: int
    project: str
    name: str
    runs: int = 0
    peak_bytes: int = 0
    memory_bytes: int = 0
    declared_bytes: int = 0  # of the runs that passed
    overruns: int = 0
    overrun_bytes: int = 0  # the lease that it overran
    packed_passes: bytearray = field(default_factory=bytearray)

    def passes(self) -> Iterator[tuple[float, int, int]]:
        """The end, peak and origin of each run that passed, oldest first."""
        return _PASS.iter_unpack(self.packed_passes)


@dataclass(slots=True, kw_only=True)
class Group:
    """The requests that are alike in owner, origin, cards and outcome, and what they add up to."""

    uid: int
    project: str  # blank, like `job` and `origin`, unless `is_shown`
    job: str
    origin: int
    is_asked: bool
    is_shown: bool
    cards: list[str]
    card_count: int  # that each asked for
    outcome: str
    is_declared: bool
    is_overrun: bool
    tests: dict[str, TestTotals]  # of its project, by name
    timelines: list[Timeline]  # of its cards
    waits: MutableSequence[float] = field(default_factory=lambda: array("d"))
    first_asked_at: float = math.inf
    last_ended_at: float = -math.inf
    # Bytes on each card, times seconds in the period:
    leased_area: float = 0.0
    used_area: float = 0.0
    is_measured: bool = False  # some lease has a peak


class Totals:
    """The totals of each group and of each test."""

    def __init__(self, database: Connection, scope: views.Scope) -> None:
        self._database, self._scope = database, scope
        self._projects: dict[tuple[int, str], dict[str, TestTotals]] = defaultdict(dict)
        self.groups: list[Group] = []

    def tests(self) -> list[TestTotals]:
        return [test for tests in self._projects.values() for test in tests.values()]

    def add_passes(self, condition: str) -> None:
        """Note the runs that passed and meet an SQL condition. They count only toward growth."""
        sql = f"""SELECT uid, project, name, ended, peak_bytes, origin FROM history
            WHERE {condition} AND {views.HAS_PASSED} AND {self._scope.is_shown} ORDER BY id"""
        for uid, project, name, ended, peak, origin in self._database.execute(sql):
            tests = self._projects[uid, project]
            if not (test := tests.get(name)):
                test = tests[name] = TestTotals(uid, project, name)
            test.packed_passes += _PASS.pack(ended, peak, origin)

    def add_leases(
        self, table: str, start: float, end: float, timelines: dict[str, Timeline]
    ) -> None:
        """Add the period's rows of `history` or `running`, and draw them on their cards."""
        # One column of JSON is fetched and looked up in half the time of nine.
        sql = f"""SELECT json_array(uid, project, job, origin, cards, count, outcome, declared, overrun),
            name, waited, ended, seconds, memory_bytes, peak_bytes
            FROM {table} WHERE {views.in_period(start, end)} ORDER BY id"""
        groups: dict[str, Group] = {}
        is_final = table == "history"  # until then, a lease's peak is only an estimate
        for key, name, waited, ended, seconds, size, peak in self._database.execute(sql):
            if not (group := groups.get(key)):
                group = groups[key] = self._new_group(key, timelines)
            began = ended - seconds
            inside = (ended if ended < end else end) - (began if began > start else start)
            group.waits.append(waited)
            group.leased_area += size * inside
            if began - waited < group.first_asked_at:
                group.first_asked_at = began - waited
            if ended > group.last_ended_at:
                group.last_ended_at = ended
            for timeline in group.timelines:
                timeline.add(ended, seconds, size, name, group)
            if peak is None:
                continue
            group.used_area += peak * inside
            group.is_measured = True
            if group.outcome == "running" or not group.is_shown:
                continue
            if not (test := group.tests.get(name)):
                test = group.tests[name] = TestTotals(group.uid, group.project, name)
            test.runs += 1
            if peak > test.peak_bytes:
                test.peak_bytes = peak
            if size > test.memory_bytes:
                test.memory_bytes = size
            if group.is_overrun:
                test.overruns += 1
                test.overrun_bytes = max(test.overrun_bytes, size)
            if group.outcome == "passed":
                if group.is_declared and size > test.declared_bytes:
                    test.declared_bytes = size
                if is_final:
                    test.packed_passes += _PASS.pack(ended, peak, group.origin)
        self.groups += groups.values()

    def _new_group(self, key: str, timelines: dict[str, Timeline]) -> Group:
        uid, project, job, origin, cards, count, outcome, declared, overrun = json.loads(key)
        sql = f"""SELECT {self._scope.is_asked}, {self._scope.is_shown}
            FROM (SELECT ? AS uid, ? AS project)"""
        is_asked, is_shown = self._database.execute(sql, [uid, project]).fetchone()
        places = cards.split(",")
        return Group(
            uid=uid,
            project=project if is_shown else "",
            job=job if is_shown else "",
            origin=origin if is_shown else 0,
            is_asked=bool(is_asked),
            is_shown=bool(is_shown),
            cards=places,
            card_count=count,
            outcome=outcome,
            is_declared=bool(declared),
            is_overrun=bool(overrun),
            tests=self._projects[uid, project],
            timelines=[timelines[place] for place in places if place in timelines],
        )
