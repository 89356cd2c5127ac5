"""Learned sizes, and how they complete a demand."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from leased.core.needs import NO_CARD, STARTUP, Demand, Need, Source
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

    def size_bytes(self) -> int:
        largest = max(self.peak_bytes)
        spread = largest - min(self.peak_bytes)
        return largest + int(min(max(spread, largest * LEAST_MARGIN), largest * MOST_MARGIN))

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


@dataclass(slots=True, eq=False)
class Project:
    """What one user's project has shown on this host."""

    uid: int
    name: str
    shown_context_bytes: int = 0
    largest_bytes: int | None = None
    records: dict[str, Record] = field(default_factory=dict)
    version: int = 0
    _families: dict[str, Record] = field(default_factory=dict)

    @property
    def context_bytes(self) -> int:
        return self.shown_context_bytes or DEFAULT_CONTEXT_BYTES

    def forget(self, shown_context_bytes: int, largest_bytes: int | None) -> None:
        self.shown_context_bytes, self.largest_bytes = shown_context_bytes, largest_bytes
        self.records, self._families = {}, {}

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

    def _keep(self, name: str, record: Record) -> None:
        self.records[name] = record
        family = _family(name)
        if family:
            eldest = self._families.get(family)
            self._families[family] = _larger(eldest, record) if eldest else record

    def need(self, name: str, demand: Demand, default: Demand, cards: int, capped: bool) -> Need:
        """Complete `demand` for a tenant that may use so many `cards`."""
        if demand.count == 0:
            return NO_CARD
        source: Source = "learned"
        record = self.records.get(name)
        if record is None or not record.is_trusted():
            source, record = "sibling", self._guess(name, record) if capped else None
        count = cards if demand.all_cards else demand.count or 0
        if record:
            count = max(count, min(max(record.counts), cards))
        seconds = record.seconds if record and source == "learned" else None
        fixture_bytes = record.fixture_bytes if record else 0
        if demand.memory is not None or demand.exclusive or demand.alone:
            exclusive = demand.exclusive or demand.alone
            memory, count = demand.memory or Size(), count or 1
            return Need(memory, count, "declared", exclusive, demand.alone, seconds, fixture_bytes)
        if record:
            count = count or int(source == "sibling")  # a guess may still start CUDA
            return Need(
                Size(record.size_bytes()), count, source, False, False, seconds, fixture_bytes
            )
        if name == STARTUP:
            return Need(Size(), 1, "default")
        if default.count == 0 and not count:
            return NO_CARD
        count = count or (cards if default.all_cards else 1)
        return Need(default.memory or Size(), count, "default", default.memory is None)

    def _guess(self, name: str, unfinished: Record | None) -> Record | None:
        guess = self._families.get(_family(name), unfinished)
        return guess if guess and guess.allocator_only else None


def _family(name: str) -> str:
    """The test function of a parametrised node id."""
    function, bracket, _ = name.partition("[")
    return function if bracket and "::" in function else ""


def _larger(one: Record, other: Record) -> Record:
    if (
        max(other.peak_bytes) <= max(one.peak_bytes)
        and max(other.counts) <= max(one.counts)
        and other.allocator_only >= one.allocator_only
    ):
        return one
    return Record(
        (max(one.peak_bytes + other.peak_bytes),),
        (max(one.counts + other.counts),),
        fixture_bytes=max(one.fixture_bytes, other.fixture_bytes),
        allocator_only=one.allocator_only and other.allocator_only,
    )
