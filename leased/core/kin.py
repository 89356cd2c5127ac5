"""What a test's relatives say of it: those of its function, class, file and project."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

from leased.core.records import Record

USUAL_QUANTILE = 0.8


def family_of(name: str) -> str:
    """How the node ids of a parametrised function begin. Empty for any other name."""
    function, bracket, _ = name.partition("[")
    return function + bracket if bracket and "::" in function else ""


def circles_of(name: str) -> Iterator[str]:
    """Its classes, its file, and "" for its project. None if it is no node id."""
    circle, found, _ = name.partition("[")[0].rpartition("::")
    while found:
        yield circle
        circle, found, _ = circle.rpartition("::")
        if not found:
            yield ""


@dataclass(slots=True)
class Family:
    """The most that any parameter of one test function has shown."""

    peak_bytes: int = 0
    count: int = 0
    fixture_bytes: int = 0
    unguessable: set[str] = field(default_factory=set)  # those whose use the cap may not contain

    def add(self, name: str, record: Record) -> None:
        most = record.most()
        self.peak_bytes = max(self.peak_bytes, most.peak_bytes)
        self.count = max(self.count, most.cards)
        self.fixture_bytes = max(self.fixture_bytes, record.fixture_bytes)
        (self.unguessable.discard if record.allocator_only else self.unguessable.add)(name)

    def guess(self) -> Record:
        runs = (self.peak_bytes,), (self.count,)
        return Record(*runs, None, self.fixture_bytes, not self.unguessable)


@dataclass(slots=True)
class Circle:
    """The tests of one class, file or project that have used a GPU."""

    peaks: list[int] = field(default_factory=list)  # sorted
    unguessable: set[str] = field(default_factory=set)

    def add(self, name: str, record: Record, is_new: bool) -> None:
        most = record.most()
        if most.cards and not record.allocator_only:
            self.unguessable.add(name)
        elif most.cards and (is_new or name in self.unguessable):
            self.unguessable.discard(name)
            bisect.insort(self.peaks, most.peak_bytes)

    @property
    def usual_bytes(self) -> int:
        """Not the largest, or one outlier would have every new test run alone."""
        return self.peaks[int(USUAL_QUANTILE * (len(self.peaks) - 1))] if self.peaks else 0
