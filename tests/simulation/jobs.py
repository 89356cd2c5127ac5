"""Jobs that behave as the plugin does over PyTorch: capped, with contexts and module fixtures."""

from dataclasses import dataclass, field

from leased import protocol
from leased.core import events
from leased.core.needs import Test
from leased.core.records import Most, Record
from leased.protocol import AcquireCall, Activity, Demand, Fixture, Grant, Held, Refusal, Usage
from leased.structs import changed
from leased.terms import QUICK_SECONDS, Shed
from leased.units import MIB
from simulation.world import Mailbox

NEVER = 1e8
HEADROOM = 256 * MIB


@dataclass
class Case:
    name: str
    memory: int  # with its fixture
    count: int
    seconds: float
    declared: bool
    fixture: str = ""
    fixture_memory: int = 0
    in_child: bool = False  # so nothing caps or counts it
    leak: int = 0
    too_big: bool = False

    def as_test(self, index):
        size = self.memory if self.declared else None
        demand = Demand(memory_bytes=size, count=self.count, uncappable=self.in_child)
        return Test(self.name, demand, frozenset([self.fixture] if self.fixture else []), index)

    def as_call(self):
        _, demand, fixtures, *_ = self.as_test(None)
        return AcquireCall(name=self.name, demand=demand, fixtures=list(fixtures))


COLLECTION = Case("", 0, 0, 0, declared=False)


def with_leftovers(cases):
    """Each case that can run, and what its process then holds if they run in order."""
    leaked = 0
    for case in (case for case in cases if not case.too_big):
        yield case, leaked + case.memory
        leaked += case.leak


def as_learned(cases):
    for case, total in with_leftovers(cases):
        most = Most(total_bytes=total, leaves_bytes=case.leak)
        habits = case.seconds, case.fixture_memory, not case.in_child
        yield case.name, Record((case.memory,), (case.count,), *habits, 0, most)


@dataclass
class Job:
    name: str
    project: str
    cases: list
    dispatched: bool
    priority: int
    conftest_starts_cuda: bool
    timeout: float
    is_old: bool = False  # as the first release's plugin, it neither keeps nor confirms a lease
    turns: list = field(default_factory=list)  # when each of its tests began
    starved: list = field(default_factory=list)  # tests that ran out of memory twice
    taken: set = field(default_factory=set)
    collecting: set = field(default_factory=set)  # xdist runs nothing until these are done


class Worker:
    supervises = False

    def __init__(self, job, daemon, context, refusals):
        self.job, self.daemon, self.context, self.refusals = job, daemon, context, refusals
        self.mailbox, self.id = Mailbox(), 0
        self.order, self.contexts, self.fixture, self.leaked = [], [], None, 0
        self.sequence, self.planned_with = 0, None
        self.hangs = False  # in its test, until it is killed
        self.is_waiting = False
        self.kept = None  # a grant that lists more tests, and the machine that made it
        self.recalled = 0
        self.steps = self._live()
        job.collecting.add(self)

    def hello(self):
        job = self.job
        return protocol.HelloCall(
            project=job.project, job_id=job.name, priority=job.priority, supervisor=self.supervises
        )

    def entitle(self, lease):
        self.begun = lease
        case = next(case for case in [COLLECTION, *self.job.cases] if case.name == lease.name)
        for at, uuid in enumerate(lease.cards):
            card = self.daemon.cards[uuid]
            size = self._resident(at, without=case.fixture) + lease.memory_bytes
            if not lease.exclusive and size <= card.capacity - HEADROOM:
                card.entitle(self.id, size, lease.granted_at)
            else:  # all that is left, which is nobody else's
                others = [self.daemon.clients[id_] for id_ in card.entitled.keys() - {self.id}]
                assert all(o in o.job.collecting for o in others), "an exclusive lease is shared"
                card.entitled[self.id] = card.capacity

    def _resident(self, ordinal, without=None):
        if ordinal:
            return self.context
        kept = self.fixture and self.fixture.fixture != without
        return self.context + self.leaked + (self.fixture.fixture_memory if kept else 0)

    def _hold(self, extra=0, count=0, in_child=False):
        for at, uuid in enumerate(self.contexts):
            own, child = (0, extra) if in_child else (extra, 0)
            self.daemon.cards[uuid].set_held(
                self.id, self._resident(at) + own * (at < count), child * (at < count)
            )
            self.daemon.sample(uuid)

    def _held(self, peak=0, count=0):
        return [
            Held(
                card=uuid,
                context=True,
                allocator_bytes=self._resident(at) - self.context,
                peak_bytes=peak * (at < count),
            )
            for at, uuid in enumerate(self.contexts)
        ]

    def die(self, linger_seconds=0.0):
        self.steps.close()
        self._exit(linger_seconds)

    def _exit(self, linger_seconds):
        self.job.collecting.discard(self)
        for card in self.daemon.cards.values():
            card.entitled.pop(self.id, None)
            size = card.held.pop(self.id, 0) + card.children.pop(self.id, 0)
            card.lingering += size
            self.daemon.clock.later(
                linger_seconds, lambda c=card, s=size: setattr(c, "lingering", c.lingering - s)
            )
        self.daemon.leave(self)

    def _call(self, make_event, answers):
        unasked = protocol.Recall if answers is protocol.Done else protocol.Recall | protocol.Done
        while True:
            self.daemon.feed(make_event())
            while isinstance(reply := (yield self.mailbox), unasked):
                self.recalled = getattr(reply, "lease", self.recalled)
            if reply != "restarted":
                assert isinstance(reply, answers), "an answer was left behind"
                return reply
            yield self.daemon.random.uniform(0, 0.05)

    def _send_plan(self):
        self.planned_with = self.daemon.machine
        left = [case.as_test(n) for n, case in enumerate(self.job.cases) if n not in self.job.taken]
        call = protocol.PlanCall(first=True, last=True, dispatch=self.job.dispatched)
        self.daemon.feed(events.Planned(self.id, left, call))

    def _acquire(self, call):
        self.sequence += 1
        clock, shed = self.daemon.clock, Shed.NOTHING
        began_at = clock.now

        def request():
            if self.planned_with is not self.daemon.machine and self not in self.job.collecting:
                self._send_plan()
            case = self.fixture
            live = (
                [
                    Fixture(
                        name=case.fixture, bytes={self.order[0]: case.fixture_memory}, costly=True
                    )
                ]
                if case
                else []
            )
            return events.Requested(self.id, next(self.daemon.ids), changed(
                call, sequence=self.sequence, waited_seconds=clock.now - began_at,
                timeout_seconds=NEVER if call.startup else self.job.timeout,
                pinned_order=self.order if self.contexts else (),
                held=self._held(), live=live, capped=True, sheds=True, shed=shed,
                keeps=not self.job.is_old, confirms=not self.job.is_old,
            ))  # fmt: skip

        self.is_waiting = True
        while True:
            reply = yield from self._call(request, Grant | Refusal | protocol.Shed)
            if isinstance(reply, protocol.Shed):
                if (shed := reply.level) == Shed.PROCESS:
                    return None
                if shed == Shed.FIXTURES:  # a teardown can outlast a time limit
                    yield self.daemon.random.choice([0.01, 0.01, 8])
                    self.fixture = None
                    self._hold()
            elif isinstance(reply, Refusal) or (yield from self._confirm(reply)):
                break
        self.is_waiting = False
        self.kept = (reply, self.daemon.machine) if isinstance(reply, Grant) else None
        if isinstance(reply, Refusal) and reply.cause == "timeout":
            assert clock.now - began_at >= self.job.timeout, "an answer was left behind"
        return reply

    def _confirm(self, grant):
        if not grant.unconfirmed:
            return True
        confirmed = events.Confirmed(self.id, grant.lease)
        return (yield from self._call(lambda: confirmed, protocol.Done)).count

    def _ending(self, outcome, peak=0, count=0, children=False):
        fixture = self.fixture.fixture_memory if self.fixture and peak else 0
        activity = Activity(
            held=self._held(peak, count), children=children, allocator=True, fixture_bytes=fixture
        )
        return protocol.ReleaseCall(outcome=outcome, activity=activity)

    def _go_on(self, ending):
        """The next test and its grant, if the lease may be kept for one."""
        (grant, granter), job = self.kept, self.job
        is_recalled = self.mailbox.has_news or self.recalled == grant.lease
        if granter is not self.daemon.machine or is_recalled:
            return None
        free = (test for test in grant.following if test.index not in job.taken)
        test = next((t for t in free if job.dispatched or t.index == len(job.taken)), None)
        if not test or job.cases[test.index].fixture != (self.fixture or COLLECTION).fixture:
            return None
        job.taken.add(test.index)
        call = protocol.GoOnCall(previous=changed(ending, lease=grant.lease), name=test.name)
        self.daemon.feed(events.WentOn(self.id, call))
        self.daemon.leases += 1
        size = self._resident(0, without=job.cases[test.index].fixture) + test.memory_bytes
        begun = self.begun = object()

        def run_long():  # so no larger test will follow it
            for card in self.daemon.cards.values():
                if self.begun is begun and self.id in card.entitled:
                    card.entitled[self.id] = min(card.entitled[self.id], size)

        self.daemon.clock.later(2 * QUICK_SECONDS, run_long)
        return job.cases[test.index], changed(grant, memory_bytes=test.memory_bytes)

    def _release(self, outcome, children=False):
        yield from self._send_release(self._ending(outcome, children=children))

    def _send_release(self, call):
        for card in self.daemon.cards.values():
            card.entitled.pop(self.id, None)
        yield from self._call(lambda: events.Released(self.id, call), Usage)

    def _collect(self, outcome):
        """A conftest's context is made only under a lease."""
        while not self.daemon.machine:
            yield 0.05
        self.order = self.daemon.join(self)
        reply = yield from self._acquire(AcquireCall(startup=True))
        if isinstance(reply, Refusal):
            self.refusals.append((reply, COLLECTION, self.job))
        else:
            self.order = list(reply.order)
            yield self.daemon.random.uniform(0, 0.5)
            self.contexts = list(reply.cards[: self.job.conftest_starts_cuda])
            self._hold()
            yield from self._release(outcome)
        self.job.collecting.remove(self)

    def _live(self):
        job = self.job
        yield from self._collect("passed")
        while job.collecting and not job.taken:
            yield 0.25
        while len(job.taken) < len(job.cases):
            index = len(job.taken)
            call = AcquireCall(from_plan=True) if job.dispatched else job.cases[index].as_call()
            reply = yield from self._acquire(call)
            if reply is None:
                break
            index = reply.index if job.dispatched else index
            if index is None:
                self._send_plan()
            elif index not in job.taken:
                job.taken.add(index)
                turn = job.cases[index], reply
                while turn:
                    turn = yield from self._run(*turn)
            elif isinstance(reply, Grant):
                yield from self._release("unused")
        self._exit(0)

    def _run(self, case, grant, again=False):
        """Returns the next test and its grant, if the lease is kept for one."""
        if isinstance(grant, Refusal):
            return self.refusals.append((grant, case, self.job))
        assert not case.too_big, "a test that is too big was granted"
        self.job.turns.append(began_at := self.daemon.clock.now)
        found = self.fixture and self.fixture.fixture, self.leaked, list(self.contexts)
        self.order = list(grant.order) if not self.contexts else self.order
        leased = self.order[: max(len(grant.cards), case.count)]
        assert list(grant.cards) == leased, "the cards are not cuda:0, cuda:1, ..."
        if self.fixture and self.fixture.fixture != case.fixture:
            self.fixture = None
            if not grant.exclusive:
                self.daemon.cards[leased[0]].entitled[self.id] = (
                    self._resident(0) + grant.memory_bytes
                )
            self._hold()
            yield 0.01
        yield self.daemon.random.uniform(0, case.seconds / 2)  # a grant may lie unused
        cards = [self.daemon.cards[uuid] for uuid in leased]
        room = (
            min(c.capacity - c.used + c.held[self.id] - self.context for c in cards) - self.leaked
        )
        is_whole = grant.exclusive or any(c.entitled.get(self.id) == c.capacity for c in cards)
        if case.memory > (room if is_whole else grant.memory_bytes):
            is_all_there_is = is_whole or grant.source == "default"
            assert not case.in_child or is_all_there_is, "a size was learned too low"
            yield from self._release("retried", children=case.in_child)
            if not again:
                demand = Demand(
                    memory_bytes=case.memory, count=case.count, exclusive=True, or_rest=True
                )
                grant = yield from self._acquire(changed(case.as_call(), demand=demand))
                return (yield from self._run(case, grant, again=True))
            return self.job.starved.append(case)
        self.contexts = self.order[: max(case.count, len(self.contexts))]
        self.fixture = case if case.fixture else None
        self._hold(case.memory - case.fixture_memory, case.count, case.in_child)
        yield case.seconds / 2
        while self.hangs:
            yield 1
        self.leaked += case.leak
        self._hold()
        counted = case.fixture_memory if case.in_child else case.memory
        ending = self._ending("passed", counted, case.count, case.in_child)
        is_as_found = found == (self.fixture and self.fixture.fixture, self.leaked, self.contexts)
        is_quick = self.daemon.clock.now - began_at < QUICK_SECONDS
        if is_as_found and is_quick and not case.in_child and (turn := self._go_on(ending)):
            return turn
        return (yield from self._send_release(ending))


class Controller(Worker):
    """xdist's: it loads the conftests, starts the workers, and stays until they have gone."""

    supervises = True

    def __init__(self, start_workers, *arguments):
        super().__init__(*arguments)
        self.start_workers = start_workers

    def _live(self):
        yield from self._collect("unused")
        self.start_workers()
        while len(self.job.taken) < len(self.job.cases) or any(
            client.job is self.job and client is not self for client in self.daemon.clients.values()
        ):
            yield 0.25
        self._exit(0)
