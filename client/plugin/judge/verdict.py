"""The rule for second runs: a test runs again, with more, only if sharing denied it something."""

from enum import Enum, auto
from typing import NamedTuple

from leased.protocol import Demand, Grant, Usage
from leased.structs import changed
from leased.terms import PortTurn

MAX_RUNS = 3  # under its lease; with a card to itself; and, rarely, with no other job on the card


class Cause(Enum):
    """How a run came to lack memory or a port."""

    REFUSED = auto()  # by leased: a growth, or without the meter, at PyTorch's cap
    WAITED = auto()  # it did not pass after a long wait to grow, in which its timer may have rung
    RAN_OUT = auto()  # the driver refused it memory
    TOO_LITTLE = auto()  # its error says that too little was free
    PORT = auto()  # its error says that a port was in use


class Shortage(NamedTuple):
    """What a run has lacked. It might have lacked that alone on the host too."""

    cause: Cause
    least_bytes: int = 0  # what the test is known to need
    cards: int = 0
    is_unconfirmed: bool = False  # only its error says so, and the meter has seen no refusal


class Rerun(NamedTuple):
    """A request to run a test again: what to ask the daemon for, and why."""

    demand: Demand
    cause: Cause

    @property
    def lacked(self) -> str:
        return "a port" if self.cause is Cause.PORT else "memory"


def another_run(
    shortage: Shortage, asked: Demand, grant: Grant, usage: Usage, number: int
) -> Rerun | None:
    """What to ask for after the test's run with this `number`, from 1. None if that run stands."""
    if number >= MAX_RUNS:
        return None
    if shortage.cause is Cause.PORT:
        turn = PortTurn.AFTER_TESTS if number == 1 else PortTurn.AFTER_JOBS
        return Rerun(changed(asked, port_turn=turn.value), Cause.PORT) if usage.other_jobs else None
    caused_by_leased = shortage.cause in (Cause.REFUSED, Cause.WAITED)
    was_alone = grant.alone if usage.alone is None else usage.alone
    if was_alone and not caused_by_leased:
        return None
    if shortage.is_unconfirmed and not usage.was_full:
        return None
    is_last = number == MAX_RUNS - 1
    has_had_room = grant.exclusive and shortage.least_bytes <= grant.memory_bytes
    alone = not caused_by_leased and (has_had_room or is_last)
    demand = Demand(
        exclusive=True,
        memory_bytes=shortage.least_bytes,
        count=max(shortage.cards, usage.count, len(grant.cards), 1),
        alone=alone,
        or_rest=not (is_last or alone or shortage.cause is Cause.TOO_LITTLE),
    )
    return Rerun(demand, shortage.cause)
