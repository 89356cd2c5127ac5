"""The one place that sizes a test: as declared, as learned, or as estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from leased.core.needs import NO_CARD, UNDECLARED, Need, Source, Test
from leased.core.records import NEEDS, Facts, Record
from leased.protocol import Demand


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
        most = record.most()
        self.peak_bytes, self.count = (
            max(self.peak_bytes, most.peak_bytes),
            max(self.count, most.cards),
        )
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
        if test.demand.count == 0:
            return NO_CARD
        record = self.records.get(test.name)
        need = self._sized(test, record, default, cards, capped)
        if record and record.needs:
            alone = need.alone or NEEDS[record.needs] == "alone"
            return need._replace(count=need.count or 1, exclusive=True, alone=alone)
        return need

    def _sized(
        self, test: Test, record: Record | None, default: Demand, cards: int, capped: bool
    ) -> Need:
        demand = test.demand
        source: Source = "learned"
        seen_cards = 0
        if record is None or not record.is_trusted():
            seen_cards = record.most().cards if record else 0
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
                total_bytes=known.total_bytes, leaves_bytes=known.leaves_bytes,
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
