"""The one place that sizes a test: as declared, as learned, or as estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from leased.core.needs import NO_CARD, UNDECLARED, Need, Test
from leased.core.records import Facts, Record
from leased.protocol import Demand
from leased.terms import NEEDS, STARTING_SHARE, PortTurn


@dataclass(slots=True, eq=False)
class Project:
    """One user's project. It holds only the records that its jobs have asked for."""

    uid: int
    name: str
    facts: Facts
    assumed_context_bytes: int
    records: dict[str, Record | None] = field(default_factory=dict)
    version: int = 0  # rises with each change to the records

    @property
    def context_bytes(self) -> int:
        return self.facts.context_bytes or self.assumed_context_bytes

    def remember(self, learned: Mapping[str, Record | None]) -> None:
        if any(record != self.records.get(name) for name, record in learned.items()):
            self.version += 1
        self.records.update(learned)


class Asker(NamedTuple):
    """The traits of a tenant on which the size of its test depends."""

    default: Demand | None  # for a test never seen
    cards: int  # the most that it can use
    is_metered: bool
    can_repeat: bool


def need(test: Test, record: Record | None, asker: Asker) -> Need:
    """Complete the test's demand with what is known of it."""
    needs, turn = NEEDS[record.needs] if record else "", test.demand.port_turn
    sized = NO_CARD if test.demand.count == 0 else _sized(test, record, asker)
    if turn or needs == "port":
        sized = sized._replace(port_turn=max(turn, PortTurn.AFTER_ALIKE.value))
    if needs in ("card", "alone") and test.demand.count != 0:
        alone = sized.alone or needs == "alone"
        return sized._replace(count=sized.count or 1, exclusive=True, alone=alone, or_rest=False)
    return sized


def _sized(test: Test, record: Record | None, asker: Asker) -> Need:
    """Choose the size and the cards: as declared, or else as learned, or else by default."""
    demand, default, cards = test.demand, asker.default, asker.cards
    seen = record.need(asker.is_metered, asker.can_repeat) if record else NO_CARD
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
    if default is None and asker.is_metered and asker.can_repeat:
        return Need(bytes=seen.bytes, fraction=STARTING_SHARE, count=count or 1, source="estimate")
    if default is None:
        return Need(count=count or 1, source="default", exclusive=True, or_rest=True)
    if default.count == 0 and not count:
        return NO_CARD
    return Need(
        bytes=default.memory_bytes or 0,
        fraction=default.memory_fraction or 0.0,
        count=cards if default.all_cards and not demand.count else count or 1,
        source="default",
        exclusive=not _has_size(default),
    )


def _has_size(demand: Demand) -> bool:
    return demand.memory_bytes is not None or demand.memory_fraction is not None
