"""The one place that sizes a test: as declared, as learned, or as estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from leased.core.needs import NO_CARD, UNDECLARED, Need, Test
from leased.core.records import NEEDS, Facts, Record
from leased.protocol import Demand
from leased.terms import PortTurn

# A test never seen starts with this much of a card. It is small, since growing costs little.
STARTING_SHARE = 1 / 16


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
            self.version += record != self.records.get(name)
            self.records[name] = record

    def need(self, test: Test, default: Demand | None, cards: int, may_grow: bool) -> Need:
        """Complete the test's demand, for a tenant that may use so many `cards`.

        With `may_grow`, a size that is too small costs at worst a second run.
        """
        record, turn = self.records.get(test.name), test.demand.port_turn
        needs = NEEDS[record.needs] if record else ""
        need = NO_CARD if test.demand.count == 0 else _sized(test, record, default, cards, may_grow)
        if turn or needs == "port":
            return need._replace(port_turn=max(turn, PortTurn.AFTER_ALIKE.value))
        if needs and test.demand.count != 0:
            alone = need.alone or needs == "alone"
            return need._replace(count=need.count or 1, exclusive=True, alone=alone, or_rest=False)
        return need


def _sized(
    test: Test, record: Record | None, default: Demand | None, cards: int, may_grow: bool
) -> Need:
    demand, seen = test.demand, record.need() if record else NO_CARD
    is_learned = bool(record and record.is_trusted())
    is_all_said = demand is UNDECLARED or (demand.if_used and not (seen.count or demand.count))
    if is_learned and is_all_said and seen.count <= cards:
        return seen
    count = max(cards if demand.all_cards else demand.count or 0, min(seen.count, cards))
    if _has_size(demand) or demand.exclusive or demand.alone:
        return (seen if is_learned else NO_CARD)._replace(
            bytes=demand.memory_bytes or 0,
            fraction=demand.memory_fraction or 0.0,
            count=count or 1,
            source="declared",
            exclusive=demand.exclusive or demand.alone,
            alone=demand.alone,
            or_rest=demand.or_rest,
        )
    if is_learned:
        return seen._replace(count=count)
    if not test.kind.is_work:
        return Need(count=1, source="default", optional=True)
    if default is None and may_grow:
        return Need(seen.bytes, STARTING_SHARE, count or 1, "estimate")
    if default is None:
        return Need(count=count or 1, source="default", exclusive=True, or_rest=True)
    if default.count == 0 and not count:
        return NO_CARD
    count = cards if default.all_cards and not demand.count else count or 1
    size = default.memory_bytes or 0, default.memory_fraction or 0.0
    return Need(*size, count, "default", exclusive=not _has_size(default))


def _has_size(demand: Demand) -> bool:
    return demand.memory_bytes is not None or demand.memory_fraction is not None
