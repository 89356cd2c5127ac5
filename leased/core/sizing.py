"""The one place that sizes a test: as declared, as learned, or as estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from leased.core.lease import Lease
from leased.core.metering.figures import Known, Measurement
from leased.core.needs import NO_CARD, UNDECLARED, Need, Source, Test
from leased.protocol import Demand

RUNS_KEPT = 5
LEAST_MARGIN = 0.01
MOST_MARGIN = 0.10


class Facts(NamedTuple):
    """What a project has shown on this host."""

    context_bytes: int = 0
    largest_bytes: int | None = None

    def raised(self, context: int = 0, largest: int | None = None) -> "Facts":
        largest = self.largest_bytes if largest is None else max(self.largest_bytes or 0, largest)
        return Facts(max(self.context_bytes, context), largest)


class Record(NamedTuple):
    """The last few runs of one name."""

    peak_bytes: tuple[int, ...]
    counts: tuple[int, ...]
    seconds: float | None = None  # None until a run has passed
    fixture_bytes: int = 0
    allocator_only: bool = False

    def need(self) -> Need:
        largest = max(self.peak_bytes)
        spread = largest - min(self.peak_bytes)
        size = largest + int(min(max(spread, largest * LEAST_MARGIN), largest * MOST_MARGIN))
        return Need(size, 0.0, max(self.counts), "learned", self.seconds, self.fixture_bytes)

    def is_trusted(self) -> bool:
        """A test that never passes must not empty a card on every run, if it never uses one."""
        return self.seconds is not None or (len(self.counts) > 1 and not any(self.counts))

    def covers(self, run: "Record") -> bool:
        return run.peak_bytes[0] <= max(self.peak_bytes) and run.counts[0] <= max(self.counts)

    def followed_by(self, run: "Record") -> "Record":
        seconds = run.seconds
        if self.seconds is not None:
            if seconds is None and self.covers(run):  # it may have stopped short
                return self
            seconds = self.seconds if seconds is None else (self.seconds + seconds) / 2
        peaks, counts = self.peak_bytes + run.peak_bytes, self.counts + run.counts
        return Record(peaks[-RUNS_KEPT:], counts[-RUNS_KEPT:], seconds, *run[3:])


def record_after(known: Record | None, lease: Lease, used: Measurement) -> Record | None:
    whole = lease.outcome == "passed" and used.known is not Known.AT_LEAST
    seconds = lease.told_at - lease.granted_at if whole else None
    fixture_bytes = lease.activity.fixture_bytes
    count = max(used.cards, lease.outcome == "retried")
    run = Record((used.peak_bytes,), (int(count),), seconds, fixture_bytes, used.allocator_only)
    strayed = used.cards > len(lease.cards)
    if (
        lease.outcome == "retried"
        and lease.need.source != "declared"
        and (strayed or not lease.exclusive)
    ):
        # It ran out under a lease that leased chose. Its second run usually gives the right one,
        # but some tests cannot run twice, and they must not meet the same cap in every job.
        known = known and known._replace(seconds=None)
        run = run._replace(allocator_only=False)
    elif used.known is Known.AT_LEAST and (known is None or known.covers(run)):
        return known
    return known.followed_by(run) if known else run


def family_of(name: str) -> str:
    """How the node ids of a parametrised function begin. Empty for any other name."""
    function, bracket, _ = name.partition("[")
    return function + bracket if bracket and "::" in function else ""


@dataclass(slots=True)
class _Family:
    """The most that any parameter of one test function has shown."""

    peak_bytes: int = 0
    count: int = 0
    fixture_bytes: int = 0
    unguessable: set[str] = field(default_factory=set)  # those whose use the cap may not contain

    def add(self, name: str, record: Record) -> None:
        self.peak_bytes = max(self.peak_bytes, *record.peak_bytes)
        self.count = max(self.count, *record.counts)
        self.fixture_bytes = max(self.fixture_bytes, record.fixture_bytes)
        (self.unguessable.discard if record.allocator_only else self.unguessable.add)(name)

    def guess(self) -> Record:
        runs = (self.peak_bytes,), (self.count,)
        return Record(*runs, None, self.fixture_bytes, not self.unguessable)


@dataclass(slots=True, eq=False)
class Project:
    """One user's project. It has only the sizes that its jobs have asked for."""

    uid: int
    name: str
    facts: Facts
    assumed_context_bytes: int
    records: dict[str, Record | None] = field(default_factory=dict)
    version: int = 0
    _families: dict[str, _Family] = field(default_factory=dict)  # each made when first needed
    _members: dict[str, list[str]] = field(default_factory=dict)

    @property
    def context_bytes(self) -> int:
        return self.facts.context_bytes or self.assumed_context_bytes

    def keep(self, records: Mapping[str, Record | None]) -> None:
        for name, record in records.items():
            earlier, family = self.records.get(name), family_of(name)
            self.records[name] = record
            self.version += record != earlier
            if family and record and not earlier:
                self._members.setdefault(family, []).append(name)
            if record and family in self._families:
                self._families[family].add(name, record)
            elif earlier:
                self._families.pop(family, None)

    def need(self, test: Test, default: Demand, cards: int, capped: bool) -> Need:
        """Complete the test's demand, for a tenant that may use so many `cards`."""
        demand = test.demand
        if demand.count == 0:
            return NO_CARD
        source: Source = "learned"
        record = self.records.get(test.name)
        seen_cards = max(record.counts) if record else 0
        if record is None or not record.is_trusted():
            source, record = "sibling", self._guess(test.name, record) if capped else None
        known = record.need() if record else NO_CARD
        if demand is UNDECLARED and record and source == "learned" and known.count <= cards:
            return known
        count = max(cards if demand.all_cards else demand.count or 0, min(known.count, cards))
        known = known._replace(count=count, seconds=known.seconds if source == "learned" else None)
        if _has_size(demand) or demand.exclusive or demand.alone:
            return Need(
                *_size(demand), count or 1, "declared", known.seconds, known.fixture_bytes,
                demand.exclusive or demand.alone, demand.alone,
            )  # fmt: skip
        if record:  # a guess may still start CUDA
            return known._replace(count=count or int(source == "sibling"), source=source)
        if not test.kind.is_work:
            return Need(count=1, source="default", optional=True)
        if default.count == 0 and not count:
            return NO_CARD
        count = cards if default.all_cards and not count else max(count, min(seen_cards, cards), 1)
        return Need(*_size(default), count, "default", exclusive=not _has_size(default))

    def _guess(self, name: str, unfinished: Record | None) -> Record | None:
        family = family_of(name)
        if family not in self._families:
            for member in self._members.get(family, ()):
                if record := self.records[member]:
                    self._families.setdefault(family, _Family()).add(member, record)
        guess = self._families[family].guess() if family in self._families else unfinished
        return guess if guess and guess.allocator_only else None


def _has_size(demand: Demand) -> bool:
    return demand.memory_bytes is not None or demand.memory_fraction is not None


def _size(demand: Demand) -> tuple[int, float]:
    return demand.memory_bytes or 0, demand.memory_fraction or 0.0
