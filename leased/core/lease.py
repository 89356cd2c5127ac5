"""One lease's whole life. Each step gives a new, frozen `Lease`.

RUNNING <--- measure, answer ---> MEASURING
RUNNING --- grow ---> RUNNING, with more memory or cards
RUNNING --- go_on ---> RUNNING, for another test
RUNNING --- release ---> ENDING --- answer ---> ENDED

An ending or ended lease stays charged until a sample shows what it left, which closes it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from leased.core.needs import Kind, Need, Test
from leased.protocol import Activity, Refusal
from leased.terms import PORTS_PER_LEASE

PORTS = range(12000, 32000, PORTS_PER_LEASE)  # below Linux's ephemeral ports
PYTORCH_DEFAULT_PORT = 29500
LONG_SECONDS = 30.0  # nobody waits for a card to empty of a lease this old, if there is another way
UNTOLD = Activity(children=True)  # of a tenant that says nothing of its run


class Phase(Enum):
    RUNNING = auto()
    MEASURING = auto()  # the tenant waits to hear its use so far
    ENDING = auto()  # released, and the tenant waits to hear its use
    ENDED = auto()  # the tenant has gone on, or gone


class Before(NamedTuple):
    """What the tenant had on a card when the lease began."""

    kept_bytes: int = 0  # beside the context, and not this test's
    resident_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Lease:
    id: int
    sequence: int
    name: str
    index: int | None
    need: Need
    cards: Sequence[str]
    memory_bytes: int
    exclusive: bool
    alone: bool
    port: int
    granted_at: float
    waited_seconds: float
    before: Mapping[str, Before]
    tenant: int = 0
    kind: Kind = Kind.TEST
    phase: Phase = Phase.RUNNING
    is_kept: bool = False  # other tests may follow under it
    is_unconfirmed: bool = False
    grown_bytes: int = 0  # its size, once it has grown. `memory_bytes` stays as it was granted
    grown_at: float = 0.0
    denial: Refusal | None = None  # the first growth that it was refused
    was_crowded: bool = False  # it has not had its cards as on an idle host
    was_full: bool = False  # nearly, so what the meter does not count may have been refused
    was_unseen: bool = False  # for a time, there were no samples
    # From the tenant's last measure or release:
    told_at: float = 0.0
    activity: Activity = UNTOLD
    outcome: str = ""
    teaches: bool = False

    @property
    def size_bytes(self) -> int:
        return max(self.memory_bytes, self.grown_bytes)

    @property
    def is_running(self) -> bool:
        return self.phase is Phase.RUNNING or self.phase is Phase.MEASURING

    @property
    def owes_answer(self) -> bool:
        return self.phase is Phase.MEASURING or self.phase is Phase.ENDING

    @property
    def expected_end(self) -> float:
        if not self.is_running:
            return self.told_at
        return math.inf if self.need.seconds is None else self.granted_at + self.need.seconds

    def is_long(self, now: float) -> bool:
        return self.is_running and now - self.granted_at > LONG_SECONDS

    def is_overdue(self, now: float) -> bool:
        return self.is_long(now) and now - self.granted_at > 1.25 * (self.need.seconds or 0) + 5

    def kept_bytes(self, card: str) -> int:
        return self.before.get(card, Before()).kept_bytes

    def resident_bytes(self, card: str) -> int:
        return self.before.get(card, Before()).resident_bytes

    def measure(self, activity: Activity, now: float) -> "Lease":
        assert self.is_running
        return replace(self, phase=Phase.MEASURING, activity=activity, told_at=now)

    def release(self, outcome: str, activity: Activity, teaches: bool, now: float) -> "Lease":
        assert self.is_running
        return replace(
            self,
            phase=Phase.ENDING,
            activity=activity,
            told_at=now,
            outcome=outcome,
            teaches=teaches,
        )

    def confirm(self) -> "Lease":
        return replace(self, is_unconfirmed=False)

    def go_on(self, test: Test, need: Need, memory_bytes: int, now: float) -> "Lease":
        assert self.is_running and self.is_kept
        tested = replace(self, name=test.name, index=test.index, need=need)
        return replace(tested, memory_bytes=memory_bytes, granted_at=now, waited_seconds=0.0)

    def grow(self, cards: Sequence[str], size_bytes: int, now: float) -> "Lease":
        cards = tuple(dict.fromkeys([*self.cards, *cards]))
        size_bytes = max(size_bytes, self.size_bytes, 1)
        return replace(self, cards=cards, grown_bytes=size_bytes, grown_at=now)

    def after_wait(self, since: float, now: float) -> "Lease":
        """A wait for growth counts as waiting, and not toward the test's length or `max_hold`."""
        seconds = now - max(since, self.granted_at)
        waited = self.waited_seconds + seconds
        return replace(self, granted_at=self.granted_at + seconds, waited_seconds=waited)

    def answer(self) -> "Lease":
        """The tenant has its answer, or no longer wants one."""
        return replace(self, phase=Phase.RUNNING if self.is_running else Phase.ENDED)

    def give_up(self) -> "Lease":
        """The driver is silent, so the tenant goes on without hearing its use."""
        return replace(self.answer(), was_unseen=True)

    def adopt(self, tenant: int, cards: Sequence[str]) -> "Lease":
        """By a new daemon. A tenant that awaited an answer will ask again."""
        return replace(
            self.confirm(), tenant=tenant, cards=tuple(cards), phase=Phase.RUNNING, was_unseen=True
        )


def free_port(lease_id: int, taken: set[int]) -> int:
    """In rotation, so that a port has time to leave TIME_WAIT."""
    ports = (PORTS[(lease_id + step) % len(PORTS)] for step in range(len(PORTS)))
    return next(port for port in ports if port not in taken and port != PYTORCH_DEFAULT_PORT)
