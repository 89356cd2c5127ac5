"""Jobs that behave as the plugin does over PyTorch: capped, with contexts and module fixtures."""

from dataclasses import dataclass, field

from leased.core import events
from leased.core.model import Fixture, Held
from leased.core.needs import STARTUP, Demand, Test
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


COLLECTION = Case(STARTUP, 0, None, 0, declared=False)


@dataclass
class Job:
    name: str
    project: str
    cases: list
    dispatched: bool
    priority: int
    conftest_starts_cuda: bool
    taken: set = field(default_factory=set)
    collecting: set = field(default_factory=set)  # xdist runs nothing until these are done


class Worker:
    supervises = False

    def __init__(self, job, daemon, context, refusals):
        self.job, self.daemon, self.context, self.refusals = job, daemon, context, refusals
        self.mailbox, self.id = Mailbox(), 0
        self.order, self.contexts, self.fixture = [], [], None
        self.sequence, self.planned_with = 0, None
        self.steps = self._live()
        job.collecting.add(self)

    def hello(self, project):
        job = self.job
        return events.Joined(
            self.id, project, job_id=job.name, priority=job.priority, supervisor=self.supervises
        )

    def entitle(self, lease):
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
        self.job.collecting.discard(self)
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
            if self.planned_with is not self.daemon.scheduler and self not in self.job.collecting:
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

    def _collect(self, outcome):
        """A conftest's context is made only under a lease."""
        while not self.daemon.scheduler:
            yield 0.05
        self.order = self.daemon.join(self)
        reply = yield from self._acquire(COLLECTION.as_test())
        if isinstance(reply, events.Refuse):
            self.refusals.append((reply.cause, COLLECTION, reply.message))
        else:
            self.order = list(reply.lease.tenant.order)
            yield self.daemon.random.uniform(0, 0.5)
            self.contexts = reply.lease.cards[: self.job.conftest_starts_cuda]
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
