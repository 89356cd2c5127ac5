"""What a test declares, and what it is judged to need."""

from dataclasses import dataclass
from typing import Literal

from leased.units import Size

Source = Literal["declared", "learned", "sibling", "default"]
STARTUP = ""  # the name under which a suite's collection is leased and learned


@dataclass(frozen=True, slots=True)
class Demand:
    """As declared. Whatever is absent is learned."""

    memory: Size | None = None
    count: int | None = None
    exclusive: bool = False
    all_cards: bool = False
    alone: bool = False


UNDECLARED = Demand()
WHOLE_CARD = Demand(exclusive=True)


@dataclass(slots=True)
class Need:
    """A demand with its gaps filled. If it is exclusive, `memory` is the least that will do."""

    memory: Size
    count: int
    source: Source
    exclusive: bool = False
    alone: bool = False
    seconds: float | None = None
    fixture_bytes: int = 0  # expected to stay on the card afterwards


NO_CARD = Need(Size(), 0, "default")


@dataclass(slots=True, eq=False)
class Test:
    name: str
    demand: Demand
    fixtures: frozenset[str] = frozenset()
    index: int | None = None  # its place in the job's plan
    taken: bool = False


Option = tuple[Test, Need]
