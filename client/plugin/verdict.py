"""Did a run have all that it would have had alone? If not, it runs again with more."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from leased.protocol import Demand, Grant, Usage

MAX_RUNS = 3  # under its lease; with a card to itself; and, rarely, with no other job on the card
# Others' data below this share of a card explains no failure that shows no sign of memory.
SHARED_SHARE, EXCLUSIVE_SHARE = 0.05, 0.1
# After this many failures that were real, a broken commit must not empty a card for each test.
MAX_CONFIRMED = 3


class Cause(Enum):
    LEASE = auto()  # the cap refused it something, or it wanted another card
    RAN_OUT = auto()  # the card refused it something, beside others
    TOO_LITTLE = auto()  # it looked at the free memory, beside others
    UNSURE = auto()  # it failed beside others, and only a run alone can tell why


class Evidence(NamedTuple):
    outcome: Literal["passed", "failed", "skipped"]
    met_cap: bool = False
    ran_out: bool = False
    looked: bool = False
    asserted: bool = False  # the error is a failed assertion
    children: bool = False
    least_bytes: int = 0  # what it is known to need
    cards: int = 0  # how many PyTorch tried to use


class Again(NamedTuple):
    demand: Demand
    cause: Cause
    # It is no failure for lack of memory, so the run stands if there is no room for another.
    is_optional: bool


class SecondRuns:
    """What a process may still run again."""

    def __init__(self, limit: float) -> None:
        self.left = limit
        self.confirmed = 0

    def wanted(
        self, run: Evidence, grant: Grant, usage: Usage, number: int, capacity_bytes: int
    ) -> Again | None:
        leased = max(len(grant.cards), 1)
        cards = max(run.cards, usage.count, leased)
        is_last = number == MAX_RUNS - 1
        cause = self._cause(run, grant, usage, capacity_bytes)
        if cause is None and _found_no_context_elsewhere(run, usage, capacity_bytes):
            cause, cards = Cause.LEASE, cards + 1
        if cause is None or number >= MAX_RUNS:
            return None
        if cards > leased:  # most such tests want two, and need not wait for a whole host to empty
            cause, alone = Cause.LEASE, False
        else:
            has_had_room = grant.exclusive and run.least_bytes <= grant.memory_bytes
            alone = cause is not Cause.LEASE and (has_had_room or is_last)
        demand = Demand(
            exclusive=True,
            memory_bytes=min(run.least_bytes, capacity_bytes),
            count=cards,
            all_cards=is_last and cards > leased,
            alone=alone,
            or_rest=not (is_last or alone) and cause in (Cause.LEASE, Cause.RAN_OUT),
        )
        return Again(demand, cause, cause is Cause.UNSURE or run.outcome != "failed")

    def _cause(self, run: Evidence, grant: Grant, usage: Usage, capacity: int) -> Cause | None:
        if run.met_cap:
            return Cause.LEASE
        if grant.alone if usage.alone is None else usage.alone:
            return None
        share = EXCLUSIVE_SHARE if grant.exclusive else SHARED_SHARE
        is_crowded = usage.others_bytes > capacity * share
        if run.outcome == "passed":  # it may have backed off
            return Cause.RAN_OUT if run.ran_out and is_crowded else None
        if run.ran_out:
            return Cause.RAN_OUT
        if self.confirmed >= MAX_CONFIRMED:
            return None
        if run.looked:
            return Cause.TOO_LITTLE
        if not (is_crowded and (grant.cards or usage.count)):
            return None
        if run.outcome == "skipped":
            return Cause.UNSURE if grant.has_passed else None
        only_its_pytorch = not run.children and (usage.allocator_only or not usage.count)
        return None if run.asserted and only_its_pytorch else Cause.UNSURE


def _found_no_context_elsewhere(run: Evidence, usage: Usage, capacity: int) -> bool:
    """It ran out with its own card nearly empty, and another that it can see is full."""
    is_unexplained = run.outcome != "passed" and run.ran_out and not run.least_bytes
    return is_unexplained and usage.others_elsewhere and (usage.peak_bytes or 0) < capacity / 2
