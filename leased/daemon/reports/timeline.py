"""What the page draws of one card: its leases, and the memory that was held without one."""

import heapq
import itertools
from array import array
from collections import defaultdict
from sqlite3 import Connection
from typing import Protocol

from leased.daemon.users import user_name
from leased.protocol import ReportBlock, ReportColumn
from leased.units import MIB

BLOCKS_IN_ALL = 8000  # keeps the page near a megabyte, which a browser draws at once
COLUMNS = 600  # each is then under two pixels wide


class Owner(Protocol):
    """Whose a lease was, and how it ended."""

    uid: int
    project: str
    job: str
    outcome: str
    is_shown: bool


class Timeline:
    """One card's largest leases, each as a block, and the rest merged into columns."""

    def __init__(self, start: float, end: float, most_blocks: int) -> None:
        self._start, self._end, self._width = start, end, _width(start, end)
        self._most_blocks = most_blocks
        self._largest: list[tuple[float, int, float, float, int, str, Owner]] = []  # a heap
        self._least_area = 0.0  # that earns a place in it
        self._numbers = itertools.count()  # of equal leases, the later one is drawn
        self._merged: dict[int, array[float]] = defaultdict(lambda: array("d"))  # areas, by column

    def add(self, ended: float, seconds: float, size: int, name: str, owner: Owner) -> None:
        area = seconds * size
        if area >= self._least_area:
            lease = area, next(self._numbers), ended, seconds, size, name, owner
            if len(self._largest) < self._most_blocks:
                heapq.heappush(self._largest, lease)
                return
            area, _, ended, seconds, _, _, _ = heapq.heappushpop(self._largest, lease)
            self._least_area = area
        self._merged[int((ended - seconds / 2 - self._start) / self._width)].append(area)

    def blocks(self) -> list[ReportBlock]:
        largest = [
            ReportBlock(
                start=max(ended - seconds, self._start),
                seconds=min(ended, self._end) - max(ended - seconds, self._start),
                memory_bytes=size,
                name=name if owner.is_shown else "",
                job=owner.job,
                outcome=owner.outcome,
                user=user_name(owner.uid),
                project=owner.project,
            )
            for _, _, ended, seconds, size, name, owner in sorted(self._largest, reverse=True)
        ]
        merged = [
            ReportBlock(
                start=self._start + column * self._width,
                seconds=self._width,
                memory_bytes=int(sum(areas) / self._width),
                merged=len(areas),
            )
            for column, areas in sorted(self._merged.items())
        ]
        return largest + merged


def _width(start: float, end: float) -> float:
    return (end - start) / COLUMNS or 1


def columns(database: Connection, uuid: str, start: float, end: float) -> list[ReportColumn]:
    """Average the resident and outside memory over each column. Equal neighbours become one."""
    width = _width(start, end)
    resident, outside = [0.0] * COLUMNS, [0.0] * COLUMNS
    sql = "SELECT began - ?, inside, memory_bytes, uid FROM kept WHERE cards = ?"
    for began, seconds, size, uid in database.execute(sql, [start, uuid]):
        means = outside if uid is None else resident
        left, right = began / width, (began + seconds) / width
        for column in range(int(left), min(int(right) + 1, COLUMNS)):
            means[column] += size * (min(right, column + 1) - max(left, column))
    found = []
    for (resident_mib, outside_mib), alike in itertools.groupby(
        range(COLUMNS), lambda n: (round(resident[n] / MIB), round(outside[n] / MIB))
    ):
        if resident_mib or outside_mib:
            numbers = list(alike)
            found.append(
                ReportColumn(
                    start=start + numbers[0] * width,
                    seconds=len(numbers) * width,
                    resident_bytes=resident_mib * MIB,
                    outside_bytes=outside_mib * MIB,
                )
            )
    return found
