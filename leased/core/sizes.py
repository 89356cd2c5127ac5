"""Learned sizes, and how they complete a demand."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from leased.core.needs import NO_CARD, STARTUP, UNDECLARED, Demand, Need, Source
from leased.units import MIB, Size

RUNS_KEPT = 5
DEFAULT_CONTEXT_BYTES = 600 * MIB
LEAST_MARGIN = 0.01
MOST_MARGIN = 0.10


@dataclass(slots=True)
class Record:
    """The last few runs of one name."""

    peak_bytes: tuple[int, ...]
    counts: tuple[int, ...]
    seconds: float | None = None  # None until a run has passed
    fixture_bytes: int = 0
    allocator_only: bool = False
    # Worked out as sizes are read, beside collection, so that a large plan only looks it up.
    need: Need = field(init=False, compare=False)

    def __post_init__(self) -> None:
        largest = max(self.peak_bytes)
        spread = largest - min(self.peak_bytes)
        size = Size(largest + int(min(max(spread, largest * LEAST_MARGIN), largest * MOST_MARGIN)))
        count = max(self.counts)
        self.need = Need(size, count, "learned", False, False, self.seconds, self.fixture_bytes)

    def is_trusted(self) -> bool:
        """A test that never passes must not empty a card on every run, if it never uses one."""
        return self.seconds is not None or (len(self.counts) > 1 and not any(self.counts))

    def followed_by(self, run: "Record") -> "Record":
        if run.seconds is None and self.seconds is not None:  # it may have stopped short
            if run.peak_bytes[0] <= max(self.peak_bytes) and run.counts[0] <= max(self.counts):
                return self
            run = replace(run, seconds=self.seconds)
        elif run.seconds is not None and self.seconds is not None:
            run = replace(run, seconds=(self.seconds + run.seconds) / 2)
        return replace(
            run,
            peak_bytes=(self.peak_bytes + run.peak_bytes)[-RUNS_KEPT:],
            counts=(self.counts + run.counts)[-RUNS_KEPT:],
        )


@dataclass(slots=True)
class _Family:
    """The most that any parameter of one test function has shown."""

    peak_bytes: int = 0
    count: int = 0
    fixture_bytes: int = 0
    unguessable: set[str] = field(default_factory=set)  # those whose use the cap may not contain

    def add(self, name: str, record: Record) -> None:
        self.peak_bytes = max(self.peak_bytes, *record.peak_bytes)
        self.count = max(self.count, record.need.count)
        self.fixture_bytes = max(self.fixture_bytes, record.fixture_bytes)
        if record.allocator_only:
            self.unguessable.discard(name)
        else:
            self.unguessable.add(name)

    def guess(self) -> Record:
        runs = (self.peak_bytes,), (self.count,)
        return Record(*runs, None, self.fixture_bytes, not self.unguessable)


@dataclass(slots=True, eq=False)
class Project:
    """What one user's project has shown on this host."""

    uid: int
    name: str
    shown_context_bytes: int = 0
    largest_bytes: int | None = None
    records: dict[str, Record] = field(default_factory=dict)
    version: int = 0
    _families: dict[str, _Family] = field(default_factory=lambda: defaultdict(_Family))

    @property
    def context_bytes(self) -> int:
        return self.shown_context_bytes or DEFAULT_CONTEXT_BYTES

    def forget(self, shown_context_bytes: int, largest_bytes: int | None) -> None:
        self.shown_context_bytes, self.largest_bytes = shown_context_bytes, largest_bytes
        self.records.clear()
        self._families.clear()

    def recall(self, records: Iterable[tuple[str, Record]]) -> None:
        self.version += 1
        for name, record in records:
            self._keep(name, record)

    def learn(self, name: str, run: Record) -> Record:
        known = self.records.get(name)
        record = known.followed_by(run) if known else run
        self._keep(name, record)
        self.version += 1
        return record

    def distrust(self, name: str, run: Record) -> Record:
        """The test ran out under a size that leased chose, so it gets the default again.

        Its second run usually settles the size at once. But some tests cannot run twice in one
        process, and they must not meet the same cap in every job.
        """
        if known := self.records.get(name):
            self.records[name] = replace(known, seconds=None)
        counts = (max(*run.counts, 1),)
        return self.learn(name, replace(run, counts=counts, seconds=None, allocator_only=False))

    def _keep(self, name: str, record: Record) -> None:
        self.records[name] = record
        if function := _function(name):
            self._families[function].add(name, record)

    def need(self, name: str, demand: Demand, default: Demand, cards: int, capped: bool) -> Need:
        """Complete `demand` for a tenant that may use so many `cards`."""
        if demand.count == 0:
            return NO_CARD
        source: Source = "learned"
        record = self.records.get(name)
        if record is None or not record.is_trusted():
            source, record = "sibling", self._guess(name, record) if capped else None
        elif demand is UNDECLARED and record.need.count <= cards:
            return record.need
        count = cards if demand.all_cards else demand.count or 0
        if record:
            count = max(count, min(record.need.count, cards))
        seconds = record.seconds if record and source == "learned" else None
        fixture_bytes = record.fixture_bytes if record else 0
        if demand.memory is not None or demand.exclusive or demand.alone:
            exclusive = demand.exclusive or demand.alone
            memory, count = demand.memory or Size(), count or 1
            return Need(memory, count, "declared", exclusive, demand.alone, seconds, fixture_bytes)
        if record:
            count = count or int(source == "sibling")  # a guess may still start CUDA
            return Need(record.need.memory, count, source, False, False, seconds, fixture_bytes)
        if name == STARTUP:
            return Need(Size(), 1, "default")
        if default.count == 0 and not count:
            return NO_CARD
        count = count or (cards if default.all_cards else 1)
        return Need(default.memory or Size(), count, "default", default.memory is None)

    def _guess(self, name: str, unfinished: Record | None) -> Record | None:
        family = self._families.get(_function(name))
        guess = family.guess() if family else unfinished
        return guess if guess and guess.allocator_only else None


def _function(name: str) -> str:
    """The test function of a parametrised node id."""
    function, bracket, _ = name.partition("[")
    return function if bracket and "::" in function else ""
