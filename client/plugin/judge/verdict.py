"""Did sharing the host deny a run anything? Only then does the test run again, with more."""

from enum import Enum, auto
from typing import NamedTuple

from leased.protocol import Demand, Grant, Usage
from leased.structs import changed
from leased.terms import PortTurn

MAX_RUNS = 3  # under its lease; with a card to itself; and, rarely, with no other job on the card


class Cause(Enum):
    REFUSED = auto()  # by leased: a growth, or without the meter, at PyTorch's cap
    WAITED = (
        auto()
    )  # it did not pass after a long wait for growth, which may have run out its own timer
    RAN_OUT = auto()  # the driver refused it memory
    TOO_LITTLE = auto()  # its error says that too little was free
    PORT = auto()  # its error says that a port was in use


class Shortage(NamedTuple):
    cause: Cause
    least_bytes: int = 0  # what the test is known to need
    cards: int = 0
    is_hearsay: bool = False  # only its error says so, and the meter has seen no refusal


class Again(NamedTuple):
    demand: Demand
    cause: Cause


def another_run(
    shortage: Shortage, asked: Demand, grant: Grant, usage: Usage, number: int
) -> Again | None:
    """What to ask for after the test's run with this `number`. None if that run stands."""
    if shortage.cause is Cause.PORT:
        turn = PortTurn.AFTER_TESTS if number == 1 else PortTurn.AFTER_JOBS
        may_help = usage.other_jobs and number < MAX_RUNS
        return Again(changed(asked, port_turn=turn.value), Cause.PORT) if may_help else None
    is_ours = shortage.cause in (Cause.REFUSED, Cause.WAITED)
    was_alone = grant.alone if usage.alone is None else usage.alone
    if number >= MAX_RUNS or (was_alone and not is_ours):
        return None
    if shortage.is_hearsay and not usage.was_full:
        return None
    is_last = number == MAX_RUNS - 1
    has_had_room = grant.exclusive and shortage.least_bytes <= grant.memory_bytes
    alone = not is_ours and (has_had_room or is_last)
    demand = Demand(
        exclusive=True,
        memory_bytes=shortage.least_bytes,
        count=max(shortage.cards, usage.count, len(grant.cards), 1),
        alone=alone,
        or_rest=not (is_last or alone or shortage.cause is Cause.TOO_LITTLE),
    )
    return Again(demand, shortage.cause)
