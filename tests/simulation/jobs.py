"""Processes that behave as the plugin does, with the meter or with only PyTorch's cap."""

import math

from leased import protocol
from leased.client.plugin.judge.verdict import Cause, Shortage, another_run
from leased.core import events
from leased.protocol import AcquireCall, Activity, Fixture, Grant, Grown, Refusal, Usage
from leased.structs import changed
from leased.terms import QUICK_SECONDS, Shed
from simulation.meter import Memory
from simulation.suites import COLLECTION, NEVER
from simulation.world import Mailbox


class Worker:
    """One test process. Its methods are generators that the clock runs."""

    supervises = False

    def __init__(self, job, daemon, context):
        self.job, self.daemon, self.clock = job, daemon, daemon.clock
        self.memory, self.mailbox, self.id = Memory(daemon.cards, context), Mailbox(), 0
        self.order, self.fixture, self.leaked = [], None, 0
        self.hangs = False  # in its test, until it is killed
        # What it does, for the checks:
        self.case = None  # the test that it runs, or waits for by name
        self.waits_since = self.runs_since = None
        self.grows = None  # the card and the size that it waits to grow to
        self.is_exclusive = self.is_again = self.is_releasing = False
        self._sequence, self._planned_with, self._recalled = 0, None, 0
        self._last_grant = None  # a grant that may list more tests, and the machine that made it
        self._has_asked = self._has_given_up = self._has_freed = False
        self.steps = self._live()
        job.collecting.add(self)

    def hello(self):
        job = self.job
        return protocol.HelloCall(
            project=job.project,
            job_id=job.name,
            priority=job.priority,
            supervisor=self.supervises,
            metered=job.is_metered,
        )

    def resident(self, uuid, without=None):
        """The data that it keeps there from test to test."""
        is_kept = self.fixture and self.fixture.fixture != without
        kept = self.leaked + (self.fixture.fixture_memory if is_kept else 0)
        return kept if uuid == self.order[0] else 0

    def _free(self):
        for uuid in self.memory.contexts:
            self.memory.hold(uuid, self.resident(uuid))
            self.daemon.sample(uuid)

    def _held(self):
        return [self.memory.held(uuid, self.job.is_metered) for uuid in self.memory.contexts]

    def _settle(self):
        epoch = self.memory.lower(self.daemon.cards)
        return epoch if self.job.is_metered else 0

    def die(self, linger_seconds=0.0):
        self.steps.close()
        self._exit(linger_seconds)

    def _exit(self, linger_seconds):
        self.job.collecting.discard(self)
        for card in self.daemon.cards.values():
            card.entitled.pop(self.id, None)
            size = card.held.pop(self.id, 0) + card.children.pop(self.id, 0)
            card.lingering += size
            self.clock.later(
                linger_seconds, lambda c=card, s=size: setattr(c, "lingering", c.lingering - s)
            )
        self.daemon.leave(self)

    # Calls

    def _call(self, make_event, answers):
        unasked = protocol.Recall if answers is protocol.Done else protocol.Recall | protocol.Done
        while True:
            self.daemon.feed(make_event())
            while isinstance(reply := (yield self.mailbox), unasked):
                self._recalled = getattr(reply, "lease", self._recalled)
            if reply != "restarted":
                assert isinstance(reply, answers), "an answer was left behind"
                return reply
            yield self.daemon.random.uniform(0, 0.05)

    def _send_plan(self):
        self._planned_with = self.daemon.machine
        left = [case.as_test(n) for n, case in enumerate(self.job.cases) if n not in self.job.taken]
        call = protocol.PlanCall(first=True, last=True, dispatch=self.job.dispatched)
        self.daemon.feed(events.Planned(self.id, left, call))

    def _request(self, call):
        if self._planned_with is not self.daemon.machine and self not in self.job.collecting:
            self._send_plan()
        case = self.fixture
        sizes = {self.order[0]: case.fixture_memory} if case else {}
        whole = changed(
            call,
            sequence=self._sequence,
            waited_seconds=self.clock.now - self.waits_since,
            timeout_seconds=NEVER if call.startup else self.job.timeout,
            pinned_order=self.order if self.memory.contexts else (),
            held=self._held(),
            epoch=self._settle(),
            live=[Fixture(name=case.fixture, bytes=sizes, costly=True)] if case else [],
            repeats=self.job.repeats and not call.startup,
            sheds=True,
            keeps=True,
            confirms=True,
        )
        return events.Requested(self.id, next(self.daemon.ids), whole)

    def _acquire(self, call):
        self._sequence, self.waits_since = self._sequence + 1, self.clock.now
        if self._has_freed:  # the daemon must look again at what it holds
            call, self._has_freed = changed(call, shed=Shed.CACHES), False
        while True:
            answers = Grant | Refusal | protocol.Shed
            reply = yield from self._call(lambda call=call: self._request(call), answers)
            if isinstance(reply, protocol.Shed):
                call = changed(call, shed=reply.level)
                if reply.level == Shed.PROCESS:
                    return None
                if reply.level == Shed.FIXTURES:  # a teardown can outlast a time limit
                    yield self.daemon.random.choice([0.01, 0.01, 8])
                    self.fixture = None
                    self._free()
            elif isinstance(reply, Refusal) or (yield from self._confirm(reply)):
                break
        if isinstance(reply, Refusal) and reply.cause == "timeout":
            assert self.clock.now - self.waits_since >= self.job.timeout, (
                "an answer was left behind"
            )
        self.waits_since = None
        if isinstance(reply, Grant):
            self.order = self.order if self.memory.contexts else list(reply.order)
            self._last_grant, self._granted_at = (
                (reply, self.daemon.machine),
                self.daemon.granted_at[reply.lease],
            )
            self._enter(reply, reply.allowances)
        return reply

    def _confirm(self, grant):
        if not grant.unconfirmed:
            return True
        confirmed = events.Confirmed(self.id, grant.lease)
        return (yield from self._call(lambda: confirmed, protocol.Done)).count

    def _enter(self, grant, allowances):
        self._has_asked = self._has_given_up = False
        self.is_exclusive = grant.exclusive
        for a in allowances:
            self.memory.allow(a.card, a.epoch, a.limit_bytes, self._granted_at, a.context_bytes)

    def _grow(self, uuid, wanted):
        """Ask for more, and wait. Return the refusal, if there is one."""
        self._has_asked, self.grows, began_at = True, (uuid, wanted), self.clock.now
        call = protocol.GrowCall(
            epoch=self.memory.lower([uuid]),
            held=self.memory.held(uuid, True),
            wanted_bytes=wanted,
            timeout_ms=0 if self._has_given_up else int(self.job.timeout * 1000),
            repeats=self.job.repeats,
        )
        reply, mailbox = None, Mailbox()
        while not isinstance(reply, Grown | Refusal):
            yield 0.05 if reply else 0
            waited_ms = int((self.clock.now - began_at) * 1000)
            reply = yield self.daemon.grow(self, changed(call, waited_ms=waited_ms), mailbox)
        self.grows = None
        if self.runs_since is not None:
            self.runs_since += self.clock.now - began_at
        if isinstance(reply, Grown):
            return self.memory.allow(uuid, reply.epoch, reply.limit_bytes, mailbox.sent_at)
        self._has_given_up = True
        return reply

    def _take(self, uuid, own, child=0):
        """Allocate up to this much. Return what has prevented that, if anything has."""
        while self.job.is_metered:
            if (wanted := self.memory.counted(uuid, own, child)) <= self.memory.limit(uuid):
                break
            if refusal := (yield from self._grow(uuid, wanted)):
                return refusal
        if self.job.context_seconds and uuid not in self.memory.contexts:
            yield self.job.context_seconds
        if not self.memory.hold(uuid, own, child):
            self.daemon.judge.card_refused(self, self.daemon.cards[uuid])
            return Cause.RAN_OUT
        return self.daemon.sample(uuid)

    def _ending(self, outcome, case=COLLECTION, used=0):
        peak = used if self.job.is_metered or not case.in_child else min(used, case.fixture_memory)
        held = []
        for entry in self._held():
            is_used = entry.card in self.order[: case.count]
            child = self.memory.estimate(entry.card) if case.in_child and self.job.is_metered else 0
            figures = {"peak_bytes": peak + child, "estimated_bytes": child} if is_used else {}
            held.append(changed(entry, **figures))
        fixture = self.fixture.fixture_memory if self.fixture and used else 0
        activity = Activity(held=held, children=case.in_child, fixture_bytes=fixture)
        return protocol.ReleaseCall(outcome=outcome, activity=activity)

    def _release(self, call):
        self.runs_since, self.is_exclusive = None, False
        call = changed(call, activity=changed(call.activity, epoch=self._settle()))
        self.is_releasing = True
        usage = yield from self._call(lambda: events.Released(self.id, call), Usage)
        self.is_releasing = False
        return usage

    # Its life

    def _collect(self, outcome):
        """Join and collect. Without the meter, a conftest's context is made only under a lease."""
        while not self.daemon.machine:
            yield 0.05
        self.order = self.daemon.join(self)
        self.memory.tenant, self.case = self.id, COLLECTION
        reply = yield from self._acquire(AcquireCall(startup=True))
        if isinstance(reply, Grant):
            yield self.daemon.random.uniform(0, 0.5)
            if self.job.conftest_starts_cuda and (reply.cards or self.job.is_metered):
                yield from self._take(self.order[0], 0)
            yield from self._release(self._ending(outcome))
        self.job.collecting.remove(self)

    def _live(self):
        job = self.job
        yield from self._collect("passed")
        while job.collecting and not job.taken:
            yield 0.25
        while len(job.taken) < len(job.cases):
            index = len(job.taken)
            self.case = None if job.dispatched else job.cases[index]
            if self.case:
                self._end_fixture_before(self.case)
            call = self.case.as_call() if self.case else AcquireCall(from_plan=True)
            reply = yield from self._acquire(call)
            if reply is None:
                break
            index = reply.index if job.dispatched else index
            if index is None:
                self._send_plan()
            elif index not in job.taken:
                job.taken.add(index)
                self.case = job.cases[index]
                if isinstance(reply, Grant) and self._end_fixture_before(self.case):
                    # That lease was sized around the fixture, so the plugin gives it back.
                    yield from self._release(self._ending("unused"))
                    reply = yield from self._acquire(self.case.as_call())
                turn = self.case, reply
                while turn:
                    turn = yield from self._test(*turn)
            elif isinstance(reply, Grant):
                yield from self._release(self._ending("unused"))
        self._exit(0)

    def _end_fixture_before(self, case):
        """End a fixture that this test does not use, and return whether there was one.

        The plugin does so before the test's lease. Within it, the fall would hide the test's size.
        """
        if not self.fixture or self.fixture.fixture == case.fixture:
            return False
        self.fixture, self._has_freed = None, True
        self._free()
        return True

    def _test(self, case, grant):
        """Run a test, again if need be. Return the next test and its grant, if the lease is reused."""
        self.case, self.is_again, number = case, False, 1
        while isinstance(grant, Grant):
            assert not case.too_big, "a test that is too big was granted"
            found = self.fixture and self.fixture.fixture, self.leaked, list(self.memory.contexts)
            self.job.turns.append(began_at := self.clock.now)
            self.runs_since = began_at
            lack, used = yield from self._run(case, grant)
            self._free()
            if not lack:
                self.job.passed[case.name], ending = (
                    self.clock.now,
                    self._ending("passed", case, used),
                )
                now = self.fixture and self.fixture.fixture, self.leaked, self.memory.contexts
                is_plain = found == now and not (case.in_child or self._has_asked)
                is_quick = self.clock.now - began_at < QUICK_SECONDS
                if is_plain and is_quick and (turn := self._reuse_lease(ending)):
                    return turn
                yield from self._release(ending)
                return None
            ending = self._ending("retried", case, used)
            if lack is Cause.RAN_OUT:
                ending = changed(ending, activity=changed(ending.activity, crowded_out=True))
            usage = yield from self._release(ending)
            shortage = Shortage(
                lack if isinstance(lack, Cause) else Cause.REFUSED, used, case.count
            )
            is_over = not self.job.repeats or getattr(lack, "cause", "") in ("timeout", "card_lost")
            if not (
                again := not is_over
                and another_run(shortage, protocol.Demand(), grant, usage, number)
            ):
                return self.daemon.judge.failed(self, lack)
            self.is_again, number = True, number + 1
            grant = yield from self._acquire(changed(case.as_call(), demand=again.demand))
        return None

    def _run(self, case, grant):
        """Run a test once. Return what it lacked, if anything, and the most it had or tried to have."""
        leased = self.order[: len(grant.cards)]
        assert list(grant.cards) == leased, "the cards are not cuda:0, cuda:1, ..."
        if not self.job.is_metered:
            self._entitle(case, grant)
        unused = case.seconds / 2  # for so long, or less, the grant lies unused
        yield unused if self.job.is_steady else self.daemon.random.uniform(0, unused)
        for step in range(1, case.steps + 1):
            more = (case.memory - case.fixture_memory) * step // case.steps
            used, is_capped = case.fixture_memory + more, not (self.job.is_metered or case.in_child)
            if is_capped and not grant.exclusive and used > grant.memory_bytes:
                return Cause.REFUSED, grant.memory_bytes
            for uuid in self.order[: case.count]:
                own = self.resident(uuid, without=case.fixture) + case.fixture_memory
                sizes = (own, more) if case.in_child else (own + more, 0)
                if lack := (yield from self._take(uuid, *sizes)):
                    return lack, used
            self.fixture = case if case.fixture else None
            yield 0.002
        yield case.seconds / 2
        while self.hangs:
            yield 1
        self.leaked += case.leak
        return None, case.memory

    def _entitle(self, case, grant):
        """Let a worker without the meter take what its grant says."""
        for uuid in grant.cards:
            size = self.memory.context + self.resident(uuid, case.fixture) + grant.memory_bytes
            card = self.daemon.cards[uuid]
            is_whole = grant.exclusive or size > card.capacity
            card.entitle(self.id, math.inf if is_whole else size, self._granted_at)

    def _reuse_lease(self, ending):
        """Begin the next test under the same lease, if allowed. Return it with its grant."""
        (grant, granter), job = self._last_grant, self.job
        is_recalled = self.mailbox.has_news or self._recalled == grant.lease
        if granter is not self.daemon.machine or is_recalled:
            return None
        free = (test for test in grant.following if test.index not in job.taken)
        test = next((t for t in free if job.dispatched or t.index == len(job.taken)), None)
        if not test or job.cases[test.index].fixture != (self.fixture or COLLECTION).fixture:
            return None
        job.taken.add(test.index)
        call = protocol.GoOnCall(previous=changed(ending, lease=grant.lease), name=test.name)
        self.daemon.feed(events.NextTestBegun(self.id, call))
        self.daemon.leases += 1
        spare = grant.memory_bytes - test.memory_bytes
        leased = (allowed for allowed in grant.allowances if allowed.card in grant.cards)
        self._enter(grant, [changed(a, limit_bytes=a.limit_bytes - spare) for a in leased])
        return job.cases[test.index], changed(grant, memory_bytes=test.memory_bytes)


class Controller(Worker):
    """xdist's controller: it loads the conftests, starts the workers, and stays until they have gone."""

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
            yield 1
        self._exit(0)
