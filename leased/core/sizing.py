"""The one place that sizes a test: as declared, as learned, or as estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from leased.core.kin import Circle, Family, circles_of, family_of
from leased.core.needs import NO_CARD, UNDECLARED, Need, Source, Test
from leased.core.records import NEEDS, Facts, Record
from leased.protocol import Demand

ESTIMATE_MARGIN = 1.25


@dataclass(slots=True, eq=False)
class Project:
    """One user's project. It has only the sizes that its jobs have asked for."""

    uid: int
    name: str
    facts: Facts
    assumed_context_bytes: int
    records: dict[str, Record | None] = field(default_factory=dict)  # with the seeds
    seeds: dict[object, dict[str, Record]] = field(default_factory=dict)  # what each job brought
    version: int = 0
    _unseeded: dict[str, Record | None] = field(default_factory=dict)
    _families: dict[str, Family] = field(default_factory=dict)  # each made when first needed
    _members: dict[str, list[str]] = field(default_factory=dict)
    _circles: dict[str, Circle] | None = None  # likewise

    @property
    def context_bytes(self) -> int:
        return self.facts.context_bytes or self.assumed_context_bytes

    def learned(self, name: str) -> Record | None:
        """On this host."""
        return self._unseeded.get(name, self.records.get(name))

    def seed(self, job: object, records: Mapping[str, Record]) -> None:
        self.seeds.setdefault(job, {}).update(records)
        self.keep({name: self.learned(name) for name in records})

    def unseed(self, job: object) -> None:
        self.keep({name: self.learned(name) for name in self.seeds.pop(job, ())})

    def _seeded(self, name: str, learned: Record | None) -> Record | None:
        record = self._unseeded[name] = learned
        for seed in filter(None, (seeds.get(name) for seeds in self.seeds.values())):
            record = record.merged(seed) if record else seed
        if record is learned:
            del self._unseeded[name]
        return record

    def keep(self, learned: Mapping[str, Record | None]) -> None:
        for name, record in learned.items():
            if self.seeds or self._unseeded:
                record = self._seeded(name, record)
            earlier, family = self.records.get(name), family_of(name)
            self.records[name] = record
            self.version += record != earlier
            if family and record and not earlier:
                self._members.setdefault(family, []).append(name)
            if record and family in self._families:
                self._families[family].add(name, record)
            elif earlier:
                self._families.pop(family, None)
            if record and self._circles is not None:
                _add_to_circles(self._circles, name, record, is_new=not earlier)
            elif earlier:
                self._circles = None

    def need(self, test: Test, default: Demand | None, cards: int, capped: bool) -> Need:
        """Complete the test's demand, for a tenant that may use so many `cards`.

        An estimate is only what relatives suggest: `queue/options.py` fits it to the host.
        """
        if test.demand.count == 0:
            return NO_CARD
        record = self.records.get(test.name)
        need = self._sized(test, record, default, cards, capped)
        if record and record.needs:
            alone = need.alone or NEEDS[record.needs] == "alone"
            return need._replace(count=need.count or 1, exclusive=True, alone=alone, or_rest=False)
        return need

    def _sized(
        self, test: Test, record: Record | None, default: Demand | None, cards: int, capped: bool
    ) -> Need:
        demand = test.demand
        source: Source = "learned"
        seen_cards, is_new, capped = 0, record is None, capped and not demand.uncappable
        if record is None or not record.is_trusted():
            seen_cards = record.most().cards if record else 0
            source, record = "sibling", self._guess(test.name, record) if capped else None
        known = record.need() if record else NO_CARD
        if demand is UNDECLARED and record and source == "learned" and known.count <= cards:
            return known
        declared = cards if demand.all_cards else demand.count or 0
        # Its own word counts for more than its siblings' habits.
        used_cards = seen_cards if declared and source == "sibling" else known.count
        count = max(declared, min(used_cards, cards))
        known = known._replace(count=count, seconds=known.seconds if source == "learned" else None)
        if _has_size(demand) or demand.exclusive or demand.alone:
            return Need(
                *_size(demand), count or 1, "declared", known.seconds, known.fixture_bytes,
                demand.exclusive or demand.alone, demand.alone,
                total_bytes=known.total_bytes, leaves_bytes=known.leaves_bytes,
                or_rest=demand.or_rest,
            )  # fmt: skip
        if record:  # a guess may still start CUDA
            is_guess = source == "sibling"
            return known._replace(count=count or int(is_guess), source=source, or_rest=is_guess)
        if not test.kind.is_work:
            return Need(count=1, source="default", optional=True)
        if default is None:
            count = max(count, min(seen_cards, cards), 1)
            is_first = is_new and family_of(test.name) not in self._families
            may_estimate = capped and is_first and count == 1
            if may_estimate and (size := self._estimate(test.name)) is not None:
                return Need(size, count=1, source="estimate")
            return Need(count=count, source="default", exclusive=True, or_rest=True)
        if default.count == 0 and not count:
            return NO_CARD
        count = cards if default.all_cards and not count else max(count, min(seen_cards, cards), 1)
        return Need(*_size(default), count, "default", exclusive=not _has_size(default))

    def _guess(self, name: str, unfinished: Record | None) -> Record | None:
        family = family_of(name)
        if family not in self._families:
            for member in self._members.get(family, ()):
                if record := self.records[member]:
                    self._families.setdefault(family, Family()).add(member, record)
        guess = self._families[family].guess() if family in self._families else unfinished
        return guess if guess and guess.allocator_only else None

    def _estimate(self, name: str) -> int | None:
        """From the closest relatives that have used a GPU. None unless the cap held them all."""
        if self._circles is None:
            self._circles = {}
            for other, record in self.records.items():
                if record:
                    _add_to_circles(self._circles, other, record, is_new=True)
        circles = [self._circles[key] for key in circles_of(name) if key in self._circles]
        closest = next((c for c in circles if c.peaks or c.unguessable), None)
        if closest is None:
            return 0 if circles else None
        return None if closest.unguessable else int(closest.usual_bytes * ESTIMATE_MARGIN)


def _add_to_circles(circles: dict[str, Circle], name: str, record: Record, is_new: bool) -> None:
    for key in circles_of(name):
        if key not in circles:
            circles[key] = Circle()
        circles[key].add(name, record, is_new)


def _has_size(demand: Demand) -> bool:
    return demand.memory_bytes is not None or demand.memory_fraction is not None


def _size(demand: Demand) -> tuple[int, float]:
    return demand.memory_bytes or 0, demand.memory_fraction or 0.0
