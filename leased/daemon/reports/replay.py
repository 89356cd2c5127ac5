"""Recorded jobs, run through the real scheduler in simulated time."""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from leased import protocol
from leased.core import events
from leased.core.machine import Machine
from leased.core.metering.figures import Sample
from leased.core.needs import Test
from leased.core.records import Facts, Record
from leased.protocol import AcquireCall, Activity, Demand, Grant, Held, HelloCall, Refusal
from leased.terms import Shed
from leased.units import MAX_SECONDS

TICK_SECONDS, LONGEST_TICK_SECONDS = 0.1, 10.0


class Step(NamedTuple):
    """One lease."""

    process: int
    asked_at: float
    seconds: float
    pause_seconds: float  # until its process asked again
    memory_bytes: int
    least_bytes: int  # if it was a whole card, or an estimate, it could have done with this
    cards: int
    exclusive: bool


class Job(NamedTuple):
    name: str
    uid: int
    user: str
    priority: int
    context_bytes: int
    workers: int  # if any of them could have had any step
    steps: Sequence[Step]


@dataclass
class Result:
    waits: list[float] = field(default_factory=list)
    seconds: float = 0.0
    refused: int = 0


@dataclass
class _Process:
    id: int
    job: Job
    result: Result
    own: deque[int] | None  # the indexes of its steps, unless the scheduler hands them out
    order: Sequence[str] = ()
    contexts: int = 0
    asked_at: float = 0.0

    def held(self) -> list[Held]:
        return [Held(card=uuid, context=True) for uuid in self.order[: self.contexts]]


class Replay:
    def __init__(self, rules: events.Rules, cards: Sequence[events.CardFound]) -> None:
        limits = rules.limits._replace(max_hold_seconds=math.inf)
        self._machine = Machine(rules._replace(simulated=True, limits=limits))
        self._largest_bytes = max(card.capacity_bytes or math.inf for card in cards)
        self._now, self._tick_at, self._ids = 0.0, math.inf, itertools.count(1)
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._processes: dict[int, _Process] = {}
        for card in cards:
            self._feed(card)
            self._feed(Sample(card.uuid, math.inf))  # never stale: tenants tell all that they hold

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        results = [Result() for _ in jobs]
        for job, result in zip(jobs, results, strict=True):
            self._at(job.steps[0].asked_at, functools.partial(self._start, job, result))
        quiet_seconds = TICK_SECONDS
        while self._due or self._machine.view.waiter_count():
            if self._due and self._due[0][0] <= self._tick_at:
                self._now, _, action = heapq.heappop(self._due)
                action()
                quiet_seconds = TICK_SECONDS
            else:
                self._now, self._tick_at = self._tick_at, math.inf
                self._feed(events.Tick())
                quiet_seconds = min(quiet_seconds * 2, LONGEST_TICK_SECONDS)
            if self._machine.view.waiter_count():
                self._tick_at = min(self._tick_at, self._now + quiet_seconds)
        return results

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (moment, next(self._ids), action))

    def _feed(self, event: events.Event) -> None:
        for action in self._machine.handle(event, self._now):
            if isinstance(action, events.Tell) and isinstance(
                action.reply, Grant | Refusal | protocol.Shed
            ):
                self._at(
                    self._now,
                    functools.partial(self._hear, self._processes[action.tenant], action.reply),
                )

    def _demand(self, step: Step) -> Demand:
        exclusive = step.exclusive or step.memory_bytes > self._largest_bytes
        size = step.least_bytes if exclusive else step.memory_bytes
        return Demand(memory_bytes=size, count=step.cards, exclusive=exclusive)

    def _start(self, job: Job, result: Result) -> None:
        name, lanes = str(next(self._ids)), dict[int, deque[int]]()
        for index, step in enumerate(job.steps):
            lanes.setdefault(step.process, deque()).append(index)
        owns: list[deque[int] | None] = [None] * job.workers if job.workers else [*lanes.values()]
        starts = [job.steps[lane[0]].asked_at for lane in lanes.values()]
        for number, own in enumerate(owns):
            process = _Process(next(self._ids), job, result, own)
            self._processes[process.id] = process
            hello = HelloCall(
                project=name,
                job_id=name,
                priority=job.priority,
                worker=number if job.workers else None,
            )
            self._feed(
                events.Joined(process.id, hello, Facts(job.context_bytes), job.uid, job.user)
            )
            self._at(starts[min(number, len(starts) - 1)], functools.partial(self._ask, process))
        steps = list(enumerate(job.steps))
        known = {str(n): Record((0,), (step.cards,), step.seconds) for n, step in steps}
        self._feed(events.SizesRead(job.uid, name, known))
        tests = [Test(str(n), self._demand(step), index=n) for n, step in steps]
        plan = protocol.PlanCall(first=True, last=True, dispatch=bool(job.workers))
        self._feed(events.Planned(process.id, tests, plan))

    def _ask(self, process: _Process, shed: int = 0) -> None:
        own = process.own
        if own is not None and not own:
            return self._leave(process)
        if not shed:
            process.asked_at = self._now
        call = AcquireCall(
            from_plan=own is None, name=str(own[0]) if own else "",
            demand=self._demand(process.job.steps[own[0]]) if own else None,
            timeout_seconds=MAX_SECONDS, held=process.held(), sheds=True, shed=shed,
            pinned_order=process.order if process.contexts else (),
        )  # fmt: skip
        return self._feed(events.Requested(process.id, next(self._ids), call))

    def _hear(self, process: _Process, reply: Grant | Refusal | protocol.Shed) -> None:
        if isinstance(reply, protocol.Shed):
            return (
                self._leave(process)
                if reply.level == Shed.PROCESS
                else self._ask(process, reply.level)
            )
        index = process.own.popleft() if process.own else reply.index
        if index is None:
            return self._leave(process)
        if isinstance(reply, Refusal):
            process.result.refused += 1
            return self._ask(process)
        step = process.job.steps[index]
        process.result.waits.append(self._now - process.asked_at)
        process.order, process.contexts = reply.order, max(process.contexts, len(reply.cards))
        return self._at(self._now + step.seconds, functools.partial(self._release, process, step))

    def _release(self, process: _Process, step: Step) -> None:
        process.result.seconds = self._now - process.job.steps[0].asked_at
        call = protocol.ReleaseCall(activity=Activity(held=process.held()))
        self._feed(events.Released(process.id, call))
        self._at(self._now + step.pause_seconds, functools.partial(self._ask, process))

    def _leave(self, process: _Process) -> None:
        self._feed(events.Left(self._processes.pop(process.id).id))
