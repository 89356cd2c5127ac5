"""One lease's whole life. Each step gives a new, frozen `Lease`.

RUNNING <--- measure, answer ---> MEASURING
RUNNING --- grow ---> RUNNING, with more memory or cards
RUNNING --- for_next_test ---> RUNNING, for another test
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
LONG_SECONDS = 30.0  # no lease is overdue before this, however short its test has been
# A test on a shared card runs slower than it was learned, so it is overdue only well after that.
OVERDUE_FACTOR = 1.25
OVERDUE_GRACE_SECONDS = 5.0
NO_REPORT = Activity(children=True)  # assumed of a tenant that says nothing of its run


class Phase(Enum):
    RUNNING = auto()
    MEASURING = auto()  # the tenant waits to hear its use so far
    ENDING = auto()  # released, and the tenant waits to hear its use
    ENDED = auto()  # the tenant has its answer, or has died


class Before(NamedTuple):
    """What the tenant had on a card when the lease began."""

    kept_bytes: int = 0  # beside the context, and not this test's
    resident_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Lease:
    """Cards and memory that one tenant has been granted. Its fields' names are stored keys."""

    id: int
    sequence: int  # of the tenant's request, so that a repeated one gets the same grant
    name: str
    index: int | None  # the test's place in its job's plan
    need: Need
    cards: Sequence[str]
    memory_bytes: int
    exclusive: bool  # no other lease may share its cards
    alone: bool  # its cards are also as empty as on an idle host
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
    activity: Activity = NO_REPORT
    outcome: str = ""
    teaches: bool = False  # the run updates the test's learned size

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

    def is_overdue(self, now: float) -> bool:
        """Whether it has run so long, and so far beyond its learned length, that it may be hung."""
        allowed = OVERDUE_FACTOR * (self.need.seconds or 0) + OVERDUE_GRACE_SECONDS
        return self.is_running and now - self.granted_at > max(LONG_SECONDS, allowed)

    def met_cap(self, is_counted: bool) -> bool:
        """Whether the run was stopped by a cap at its size, with no meter to let it grow."""
        return self.outcome == "retried" and not (is_counted or self.activity.crowded_out)

    def kept_bytes(self, card: str) -> int:
        return self.before.get(card, Before()).kept_bytes

    def resident_bytes(self, card: str) -> int:
        return self.before.get(card, Before()).resident_bytes

    def measure(self, activity: Activity, now: float) -> "Lease":
        assert self.is_running
        return replace(self, phase=Phase.MEASURING, activity=activity, told_at=now)

    def release(self, outcome: str, activity: Activity, updates_size: bool, now: float) -> "Lease":
        reported = self.measure(activity, now)
        return replace(reported, phase=Phase.ENDING, outcome=outcome, teaches=updates_size)

    def confirm(self) -> "Lease":
        return replace(self, is_unconfirmed=False)

    def for_next_test(self, test: Test, need: Need, memory_bytes: int, now: float) -> "Lease":
        assert self.is_running and self.is_kept
        tested = replace(self, name=test.name, index=test.index, need=need)
        return replace(tested, memory_bytes=memory_bytes, granted_at=now, waited_seconds=0.0)

    def grow(self, cards: Sequence[str], size_bytes: int, now: float) -> "Lease":
        cards = tuple(dict.fromkeys([*self.cards, *cards]))
        size_bytes = max(size_bytes, self.size_bytes, 1)
        return replace(self, cards=cards, grown_bytes=size_bytes, grown_at=now)

    def after_wait(self, since: float, now: float) -> "Lease":
        """Count a wait for growth as waiting, and not toward the test's length or `max_hold`."""
        seconds = now - max(since, self.granted_at)
        waited = self.waited_seconds + seconds
        return replace(self, granted_at=self.granted_at + seconds, waited_seconds=waited)

    def answer(self) -> "Lease":
        """Move on once the tenant has heard its use, or no longer wants to."""
        return replace(self, phase=Phase.RUNNING if self.is_running else Phase.ENDED)

    def give_up(self) -> "Lease":
        """Move on without a measurement, since the driver is silent."""
        return replace(self.answer(), was_unseen=True)

    def adopt(self, tenant: int, cards: Sequence[str]) -> "Lease":
        """Restore the lease in a new daemon. A tenant that awaited an answer will ask again."""
        return replace(
            self.confirm(), tenant=tenant, cards=tuple(cards), phase=Phase.RUNNING, was_unseen=True
        )


def free_port(lease_id: int, taken: set[int]) -> int:
    """Pick a lease's first port. They go in rotation, so that each has time to leave TIME_WAIT."""
    ports = (PORTS[(lease_id + step) % len(PORTS)] for step in range(len(PORTS)))
    return next(port for port in ports if port not in taken and port != PYTORCH_DEFAULT_PORT)
