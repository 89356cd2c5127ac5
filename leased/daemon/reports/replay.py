"""Run recorded jobs through the real scheduler, in simulated time.

On too few cards the queue grows for as long as the history lasts, and the scheduler looks at every
waiter after each event. So processes that hold nothing yet stay in a `_Line`, and only its first few
are in the scheduler's queue. Their waits count from when they first asked.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from leased import protocol
from leased.core import events
from leased.core.figures import Sample
from leased.core.machine import Machine
from leased.core.needs import Test
from leased.core.records import Facts, Record
from leased.protocol import AcquireCall, Activity, Demand, Grant, Held, HelloCall, Refusal
from leased.terms import Shed
from leased.units import MAX_SECONDS

# Ticks end waits that no event would end. While no lease runs, the first comes as soon as the
# daemon's would. Otherwise there is seldom such a wait, and ticks would be half of a replay's time.
IDLE_TICK_SECONDS, BUSY_TICK_SECONDS = 0.1, 1.0
# In a quiet spell each tick comes twice as late, up to this, so that a long test costs few.
LONGEST_TICK_SECONDS = 10.0
# How many of a line's processes are in the scheduler's queue. With fewer, small tests that would
# have passed the others are held up.
NEWCOMERS_PER_CARD = 8


class RecordedLease(NamedTuple):
    """One recorded lease."""

    process: int
    asked_at: float
    seconds: float
    pause_seconds: float  # until its process asked again
    memory_bytes: int
    least_bytes: int  # if it was a whole card, or an estimate, it could have done with this
    cards: int
    exclusive: bool


class RecordedJob(NamedTuple):
    """One recorded job, with its leases in the order in which it asked for them."""

    uid: int
    user: str
    priority: int
    context_bytes: int
    workers: int  # if any of them could have run any step, and otherwise 0
    steps: Sequence[RecordedLease]


@dataclass
class Result:
    """How one job fared."""

    waits: list[float] = field(default_factory=list)
    seconds: float = 0.0
    refused: int = 0


@dataclass
class _Line:
    """The jobs of one user and priority that have processes outside the scheduler's queue.

    Users and priorities have a line each, so that the scheduler still chooses between them.
    """

    runs: deque["_Run"] = field(default_factory=deque)
    newcomers: set[int] = field(default_factory=set)  # in the queue, and never granted a lease


@dataclass
class _Run:
    """A job as it is replayed."""

    job: RecordedJob
    line: _Line
    result: Result = field(default_factory=Result)
    processes: list["_Process"] = field(default_factory=list)
    outside: deque["_Process"] = field(default_factory=deque)  # those that wait in the line
    has_joined: bool = False
    has_had_turn: bool = False  # since it last went to the back of the line


@dataclass
class _Process:
    id: int
    run: _Run
    own_steps: deque[int] | None  # their indexes, unless the scheduler hands them out
    card_order: Sequence[str] = ()
    contexts: int = 0
    asked_at: float = 0.0

    def held(self) -> list[Held]:
        return [Held(card=uuid, context=True) for uuid in self.card_order[: self.contexts]]


class Replay:
    """A scheduler with imaginary cards, and the processes that call it."""

    def __init__(self, rules: events.Rules, cards: Sequence[events.CardFound]) -> None:
        limits = rules.limits._replace(max_hold_seconds=math.inf)
        self._machine = Machine(rules._replace(simulated=True, limits=limits))
        self._largest_bytes = max(card.capacity_bytes or math.inf for card in cards)
        self._most_newcomers = NEWCOMERS_PER_CARD * len(cards)
        self._now = 0.0
        self._running = 0  # leases
        self._ids = itertools.count(1)
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._processes: dict[int, _Process] = {}
        for card in cards:
            self._feed(card)
            self._feed(Sample(card.uuid, math.inf))  # never stale: tenants tell all that they hold

    def run(self, jobs: Sequence[RecordedJob]) -> list[Result]:
        lines: dict[tuple[int, int], _Line] = defaultdict(_Line)
        runs = [_Run(job, lines[job.uid, job.priority]) for job in jobs]
        for run in runs:
            self._add_processes(run)
        quiet_seconds, tick_at = IDLE_TICK_SECONDS, math.inf
        while self._due or self._machine.view.waiter_count():
            if self._due and self._due[0][0] <= tick_at:
                self._now = self._due[0][0]
                while self._due and self._due[0][0] <= self._now:
                    _, _, action = heapq.heappop(self._due)
                    action()
                    for line in lines.values():
                        self._let_in(line)
                quiet_seconds = BUSY_TICK_SECONDS if self._running else IDLE_TICK_SECONDS
            else:
                self._now, tick_at = tick_at, math.inf
                self._feed(events.Tick())
                quiet_seconds = min(quiet_seconds * 2, LONGEST_TICK_SECONDS)
            if self._machine.view.waiter_count():
                tick_at = min(tick_at, self._now + quiet_seconds)
        return [run.result for run in runs]

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (moment, next(self._ids), action))

    def _feed(self, event: events.Event) -> None:
        for action in self._machine.handle(event, self._now):
            match action:
                case events.Tell(tenant, Grant() | Refusal() | protocol.Shed() as reply):
                    self._at(self._now, partial(self._hear, self._processes[tenant], reply))

    def _demand(self, step: RecordedLease) -> Demand:
        exclusive = step.exclusive or step.memory_bytes > self._largest_bytes
        size = step.least_bytes if exclusive else step.memory_bytes
        return Demand(memory_bytes=size, count=step.cards, exclusive=exclusive)

    def _add_processes(self, run: _Run) -> None:
        """Make the job's processes. Each will enter the line at the time of its first request."""
        job = run.job
        by_process: dict[int, deque[int]] = defaultdict(deque)
        for index, step in enumerate(job.steps):
            by_process[step.process].append(index)
        starts = [job.steps[indexes[0]].asked_at for indexes in by_process.values()]
        starts += [starts[-1]] * (job.workers - len(starts))  # workers that never had a lease
        own_steps = [None] * job.workers if job.workers else list(by_process.values())
        for own, start in zip(own_steps, starts, strict=False):
            process = _Process(next(self._ids), run, own, asked_at=start)
            run.processes.append(process)
            self._at(start, partial(self._enter_line, process))

    def _enter_line(self, process: _Process) -> None:
        run = process.run
        if not run.outside:
            run.line.runs.append(run)
        run.outside.append(process)

    def _let_in(self, line: _Line) -> None:
        """Fill the line's places in the queue. As there, a job that has had a turn goes to the back."""
        while line.runs and len(line.newcomers) < self._most_newcomers:
            run = line.runs.popleft()
            if not run.has_joined:
                self._join(run)
            if run.outside and not run.has_had_turn:
                process = run.outside.popleft()
                self._ask(process, process.asked_at)
            run.has_had_turn = False
            if run.outside:
                line.runs.append(run)

    def _join(self, run: _Run) -> None:
        """Tell the scheduler of the job's processes, and of its tests."""
        job, name = run.job, str(next(self._ids))
        run.has_joined = True
        for number, process in enumerate(run.processes):
            self._processes[process.id] = process
            worker = number if job.workers else None
            hello = HelloCall(project=name, job_id=name, priority=job.priority, worker=worker)
            facts = Facts(job.context_bytes)
            self._feed(events.Joined(process.id, hello, facts, job.uid, job.user))
        steps = list(enumerate(job.steps))
        known = {
            str(index): Record(peak_bytes=(0,), counts=(step.cards,), seconds=step.seconds)
            for index, step in steps
        }
        self._feed(events.SizesRead(job.uid, name, known))
        tests = [Test(str(index), self._demand(step), index=index) for index, step in steps]
        plan = protocol.PlanCall(first=True, last=True, dispatch=bool(job.workers))
        self._feed(events.Planned(run.processes[-1].id, tests, plan))

    def _ask(self, process: _Process, asked_at: float, shed: int = 0) -> None:
        """Request the process's next step, for which it has waited since `asked_at`."""
        own = process.own_steps
        if own is not None and not own:
            return self._leave(process)
        process.asked_at = asked_at
        if not process.contexts:
            process.run.line.newcomers.add(process.id)
        call = AcquireCall(
            from_plan=own is None,
            name=str(own[0]) if own else "",
            demand=self._demand(process.run.job.steps[own[0]]) if own else None,
            timeout_seconds=MAX_SECONDS,
            waited_seconds=self._now - asked_at,
            held=process.held(),
            sheds=True,
            shed=shed,
            pinned_order=process.card_order if process.contexts else (),
        )
        return self._feed(events.Requested(process.id, next(self._ids), call))

    def _hear(self, process: _Process, reply: Grant | Refusal | protocol.Shed) -> None:
        """Do what a real process would on this reply."""
        process.run.line.newcomers.discard(process.id)
        if isinstance(reply, protocol.Shed):
            if reply.level == Shed.PROCESS:
                return self._leave(process)
            return self._ask(process, process.asked_at, reply.level)
        index = process.own_steps.popleft() if process.own_steps else reply.index
        if index is None:  # the job has no test left
            while process.run.outside:
                self._leave(process.run.outside.pop())
            return self._leave(process)
        if isinstance(reply, Refusal):
            process.run.result.refused += 1
            return self._ask(process, self._now)
        step = process.run.job.steps[index]
        process.run.result.waits.append(self._now - process.asked_at)
        self._running += 1
        process.run.has_had_turn = True
        process.card_order = reply.order
        process.contexts = max(process.contexts, len(reply.cards))
        return self._at(self._now + step.seconds, partial(self._release, process, step))

    def _release(self, process: _Process, step: RecordedLease) -> None:
        self._running -= 1
        process.run.result.seconds = self._now - process.run.job.steps[0].asked_at
        call = protocol.ReleaseCall(activity=Activity(held=process.held()))
        self._feed(events.Released(process.id, call))
        next_at = self._now + step.pause_seconds
        self._at(next_at, partial(self._ask, process, next_at))

    def _leave(self, process: _Process) -> None:
        del self._processes[process.id]
        self._feed(events.Left(process.id))
