"""A test, what it declares, and what it is judged to need."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from leased.protocol import AcquireCall, Demand
from leased.units import Size

Source = Literal["declared", "learned", "estimate", "default"]
UNDECLARED = Demand()


class Kind(Enum):
    """What a lease is for."""

    TEST = auto()  # or a command, or a block of Python
    COLLECTION = auto()  # room for a context, which a conftest may create

    @property
    def is_work(self) -> bool:
        """Whether it is a test. Only those occupy a card, are held to a size, and are reported."""
        return self is Kind.TEST


class Test(NamedTuple):
    name: str
    demand: Demand = UNDECLARED
    fixtures: frozenset[str] = frozenset()
    index: int | None = None  # type: ignore[assignment]  # its place in the job's plan
    kind: Kind = Kind.TEST


COLLECTION = Test("", kind=Kind.COLLECTION)


def asked_for(call: AcquireCall) -> Test | None:
    """The test that a call asks for. None if any test of the job's plan will do."""
    if call.from_plan:
        return None
    if call.startup:
        return COLLECTION._replace(name=call.name, demand=call.demand or UNDECLARED)
    return Test(call.name or "unnamed", call.demand or UNDECLARED, frozenset(call.fixtures))


class Need(NamedTuple):
    """A demand with its gaps filled. If it is exclusive, its size is the least that will do."""

    bytes: int = 0
    fraction: float = 0.0
    count: int = 0  # type: ignore[assignment]
    source: Source = "declared"
    seconds: float | None = None
    fixture_bytes: int = 0  # expected to stay on the card afterwards
    exclusive: bool = False
    alone: bool = False
    optional: bool = False  # it goes on without a card unless one is free at once
    # What its job accumulates, as in `LearnedSize`:
    total_bytes: int = 0
    leaves_bytes: int = 0
    or_rest: bool = False  # as in `Demand`
    # Only for a growth: the cards to grow on. Its size is then all that the meter would count.
    grows_on: Sequence[str] = ()
    port_turn: int = 0  # as in `Demand`

    @property
    def size(self) -> Size:
        return Size(self.bytes, 0.0 if self.bytes else self.fraction)

    def on(self, capacity_bytes: int) -> int:
        """The size in bytes on a card of this capacity."""
        return self.bytes or int(self.fraction * capacity_bytes)

    @property
    def is_estimate(self) -> bool:
        """Whether the test may do with less, since leased or a second run chose the size."""
        return self.source != "declared" or self.alone or self.or_rest

    def whatever_is_left(self) -> "Need":
        """This need, for a tenant that takes a card whole with whatever it has free."""
        return self._replace(bytes=0, fraction=0.0, exclusive=True, alone=False, or_rest=False)

    def sharing(self, size_bytes: int) -> "Need":
        """This need, for a tenant that starts beside others with so much, and grows from there."""
        shared = self.whatever_is_left()._replace(exclusive=False)
        return shared._replace(bytes=size_bytes, source="estimate")


NO_CARD = Need(source="default")
Candidate = tuple[Test, Need]  # a test that a request could be granted, with its size


def title(test_name: str) -> str:
    """A test's name as every user may see it. A command's digest would let them guess its arguments."""
    return re.sub(r" #[0-9a-f]{12}$", " ...", test_name) or "(collection)"
