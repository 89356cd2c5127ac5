"""Jobs that behave as the plugin does over PyTorch: capped, with contexts and module fixtures."""

from dataclasses import dataclass, field

from leased.core import events
from leased.core.model import Fixture, Held
from leased.core.needs import Demand, Test
from leased.terms import Shed
from leased.units import MIB, Size
from simulation.world import Mailbox

NEVER = 1e9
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

    def as_test(self, index=None):
        demand = Demand(Size(self.memory) if self.declared else None, self.count)
        return Test(self.name, demand, frozenset([self.fixture] if self.fixture else []), index)


@dataclass
class Job:
    name: str
    project: str
    cases: list
    dispatched: bool
    priority: int
    taken: set = field(default_factory=set)


class Worker:
    def __init__(self, job, daemon, context, refusals):
        self.job, self.daemon, self.context, self.refusals = job, daemon, context, refusals
        self.mailbox, self.id = Mailbox(), 0
        self.order, self.contexts, self.fixture = [], [], None
        self.sequence, self.planned_with = 0, None
        self.steps = self._live()

    def hello(self, project):
        return events.Joined(self.id, project, job_id=self.job.name, priority=self.job.priority)

    def entitle(self, lease):
        case = next(case for case in self.job.cases if case.name == lease.name)
        for at, uuid in enumerate(lease.cards):
            card = self.daemon.cards[uuid]
            size = self._resident(at, without=case.fixture) + lease.memory_bytes
            if not lease.exclusive and size <= card.capacity - HEADROOM:
                card.entitle(self.id, size, lease.granted_at)
            else:  # all that is left, which is nobody else's
                assert not card.entitled.keys() - {self.id}, "an exclusive lease is shared"
                card.entitled[self.id] = card.capacity

    def _resident(self, ordinal, without=None):
        fixture = (
            self.fixture
            if ordinal == 0 and self.fixture and self.fixture.fixture != without
            else None
        )
        return self.context + (fixture.fixture_memory if fixture else 0)

    def _hold(self, extra=0, count=0):
        for at, uuid in enumerate(self.contexts):
            self.daemon.cards[uuid].set_held(self.id, self._resident(at) + extra * (at < count))
            self.daemon.sample(uuid)

    def _held(self, peak=0, count=0):
        return {
            uuid: Held(True, self._resident(at) - self.context, 0, peak * (at < count))
            for at, uuid in enumerate(self.contexts)
        }

    def die(self, linger_seconds=0.0):
        self.steps.close()
        self._exit(linger_seconds)

    def _exit(self, linger_seconds):
        for card in self.daemon.cards.values():
            card.entitled.pop(self.id, None)
            size = card.held.pop(self.id, 0)
            card.lingering += size
            self.daemon.clock.later(
                linger_seconds, lambda c=card, s=size: setattr(c, "lingering", c.lingering - s)
            )
        self.daemon.leave(self)

    def _call(self, make_event):
        while True:
            self.daemon.feed(make_event())
            reply = yield self.mailbox
            if reply != "restarted":
                return reply
            yield self.daemon.random.uniform(0, 0.05)

    def _send_plan(self):
        self.planned_with = self.daemon.scheduler
        left = [case.as_test(n) for n, case in enumerate(self.job.cases) if n not in self.job.taken]
        self.daemon.feed(events.Planned(self.id, left, dispatch=self.job.dispatched))

    def _acquire(self, test):
        self.sequence += 1
        began_at, shed = self.daemon.clock.now, Shed.NOTHING

        def request():
            if self.planned_with is not self.daemon.scheduler:
                self._send_plan()
            case = self.fixture
            return events.Requested(
                self.id, test, self.sequence, NEVER, self.daemon.clock.now - began_at,
                pinned_order=tuple(self.order) if self.contexts else (),
                held=self._held(),
                fixtures=(Fixture(case.fixture, {self.order[0]: case.fixture_memory}, True),) if case else (),
                capped=True, sheds=True, shed=shed,
            )  # fmt: skip

        while isinstance(reply := (yield from self._call(request)), events.AskToShed):
            shed = reply.level
            if shed is Shed.PROCESS:
                return None
            if shed is Shed.FIXTURES:
                self.fixture = None
                self._hold()
        return reply

    def _release(self, outcome, peak=0, count=0):
        for card in self.daemon.cards.values():
            card.entitled.pop(self.id, None)
        fixture = self.fixture.fixture_memory if self.fixture and peak else 0
        activity = events.Activity(self._held(peak, count), False, False, True, fixture)
        yield from self._call(lambda: events.Released(self.id, outcome, activity))

    def _live(self):
        while not self.daemon.scheduler:
            yield 0.05
        self.order = self.daemon.join(self)
        job = self.job
        while len(job.taken) < len(job.cases):
            index = len(job.taken)
            reply = yield from self._acquire(None if job.dispatched else job.cases[index].as_test())
            if reply is None:
                break
            granted = isinstance(reply, events.Grant)
            if job.dispatched:
                index = reply.lease.index if granted else reply.test and reply.test.index
            if index is None:
                self._send_plan()
            elif index not in job.taken:
                job.taken.add(index)
                yield from self._run(job.cases[index], reply)
            elif granted:
                yield from self._release("unused")
        self._exit(0)

    def _run(self, case, reply, again=False):
        if isinstance(reply, events.Refuse):
            return self.refusals.append((reply.cause, case, reply.message))
        lease = reply.lease
        self.order = list(lease.tenant.order) if not self.contexts else self.order
        assert lease.cards == self.order[: max(len(lease.cards), case.count)], (
            "the cards are not cuda:0, cuda:1, ..."
        )
        if self.fixture and self.fixture.fixture != case.fixture:
            if not lease.exclusive:
                self.daemon.cards[lease.cards[0]].entitled[self.id] = (
                    self.context + lease.memory_bytes
                )
            self.fixture = None
            self._hold()
        yield self.daemon.random.uniform(0, case.seconds / 2)  # a grant may lie unused
        cards = [self.daemon.cards[uuid] for uuid in lease.cards]
        room = min(card.capacity - card.used + card.held[self.id] - self.context for card in cards)
        if case.memory > (room if lease.exclusive else lease.memory_bytes):
            yield from self._release("retried")
            if not again:
                test = case.as_test()
                test.demand = Demand(Size(case.memory), case.count, exclusive=True)
                yield from self._run(case, (yield from self._acquire(test)), again=True)
            return None
        self.contexts = self.order[: max(case.count, len(self.contexts))]
        self.fixture = case if case.fixture else None
        self._hold(case.memory - case.fixture_memory, case.count)
        yield case.seconds / 2
        self._hold()
        yield from self._release("passed", case.memory, case.count)
