"""The hooks around each test: wait for its lease, run it, and run it again if it must."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import pytest

from leased.client import compat
from leased.client.footprint import Footprint
from leased.client.leasing import WhileWaiting
from leased.client.plugin import bugs
from leased.client.plugin.declare.declarations import NO_GPU, Declarations, name_of
from leased.client.plugin.judge.attempts import Attempts
from leased.client.plugin.judge.rerun import kind_of
from leased.client.plugin.options import Options
from leased.client.plugin.queue import locks
from leased.client.plugin.queue.queueing import Answer, Queueing, StopWaiting
from leased.client.plugin.queue.timers import Timers
from leased.client.plugin.report.summary import Summary
from leased.client.plugin.run.fixtures import SharedFixtures
from leased.client.plugin.run.single_run import ANY_TEST, Run
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.errors import LeasedError, Unreachable
from leased.protocol import AcquireCall, Activity, Demand, Grant, Refusal, Usage

__tracebackhide__ = True
# A growth waits for this share of faulthandler's timeout at most. The rest is left for the test.
FAULTHANDLER_SHARE = 0.5


class HeldLease(NamedTuple):
    """A lease, with the request that would get it again."""

    call: AcquireCall
    grant: Grant


@bugs.caught_in_hooks
class Runner:
    """Takes each test through declare, queue, run, judge and report. Start at `pytest_lease`."""

    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        declarations: Declarations,
        tenant: Tenant,
        send_file_sizes: Callable[[], None],
    ) -> None:
        self._config, self._options, self._declarations = config, options, declarations
        self.tenant, self.leasing = tenant, tenant.leasing
        self.footprint = Footprint(tenant)
        self.fixtures = SharedFixtures(self.footprint, self._sampled_bytes)
        self.timers = Timers()
        self.summary = Summary(options.report, tenant.leasing.notices)
        self.queueing = Queueing(
            config,
            tenant,
            footprint=self.footprint,
            fixtures=self.fixtures,
            timers=self.timers,
            timeout_seconds=options.timeout,
            send_file_sizes=send_file_sizes,
        )
        # Without the meter, nothing would hold a test whose lease was not granted again.
        if tenant.page and not tenant.leasing.has_ranks:
            config.add_cleanup(locks.watch(self._without_lease))
        self.collection_lease: HeldLease | None = None
        self.is_dispatched = False  # the daemon chooses this xdist worker's tests
        self.started: set[pytest.Item] = set()
        self._attempts: Attempts | None = None  # the current test's
        self._forks_tests = False  # a plugin has been seen to run a test in a forked child
        self._last_fixtures = frozenset[str]()  # the shared fixtures of the last test
        self._prepared: tuple[Answer, Demand | None] | None = None

    @property
    def run(self) -> Run | None:
        return self._attempts.run if self._attempts else None

    def prepare(self, item: pytest.Item, answer: Answer, planned: Demand | None) -> None:
        """Take the answer that came with a dispatched test. It serves only the demand `planned`."""
        self._prepared = answer, planned
        self._last_fixtures = self.fixtures.used_by(item)

    def interrupt(self) -> None:
        """Fail the running test, if its lease has been cancelled. A signal's handler calls this."""
        attempts = self._attempts
        if not (attempts and attempts.run and attempts.phase):
            return
        is_cleaning_up = attempts.was_interrupted and attempts.phase == "teardown"
        if is_cleaning_up or self.tenant.link.is_busy or self.tenant.is_forked:
            return
        denial = self.leasing.measure(attempts.run.activity()).denial
        if denial and denial.cause == "cancelled":
            attempts.cancellation, attempts.was_interrupted = denial.message, True
            pytest.fail(f"leased: {denial.message}")

    def _run_is_stopping(self) -> bool:
        """Whether the xdist controller has had too many failures, as under -x."""
        flag = getattr(self._config, "workerinput", {}).get("leased_stop", "")
        return os.path.exists(flag) and os.path.getsize(flag) > 0

    def can_repeat(self, item: pytest.Item | None = None) -> bool:
        """Whether this test could be run again. Without one, whether any could."""
        option = vars(self._config.option).get
        is_forked = self._forks_tests or option("forked")
        if is_forked or option("usepdb") or (item and item.get_closest_marker("forked")):
            return False
        is_possible = self.leasing.can_repeat and compat.works(compat.Feature.SECOND_RUNS)
        return is_possible and self.summary.counts["reruns"] < self._options.reruns

    def pytest_sessionstart(self) -> None:
        """Have a growth give up before faulthandler ends the process. Its timer cannot be stopped."""
        with contextlib.suppress(ValueError):  # that plugin is off, or too old to exit
            seconds = float(self._config.getini("faulthandler_timeout") or 0)
            if seconds > 0 and self._config.getini("faulthandler_exit_on_timeout"):
                self.queueing.growth_seconds = seconds * FAULTHANDLER_SHARE

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    @bugs.catches_its_own
    def pytest_lease(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Run a test under its lease, and again for as long as a run is discarded.

        This is the outermost wrapper, so the wait is outside pytest-timeout's clock. Each step
        catches its own bugs, so that the test still runs.
        """
        if self._attempts or self.tenant.is_forked:  # our own second run, or a test's child
            return (yield)
        self.started.add(item)
        is_hurried = self.queueing.growth_seconds < self._options.timeout
        attempts = Attempts(item, self._options, self.summary, self.tenant, is_hurried)
        self._attempts = attempts
        try:
            self._begin(attempts)
            try:
                result = yield
            finally:
                usage = self._end(attempts, nextitem)
            while attempts.run and attempts.run.rerun:
                self._begin(attempts)
                try:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                finally:
                    usage = self._end(attempts, nextitem)
            if usage:
                with bugs.caught():
                    attempts.conclude(usage)
            return result
        finally:
            attempts.close()
            self.timers.end_test()
            self._attempts = None

    def _begin(self, attempts: Attempts) -> None:
        """Get the lease for the test's next run, or note why there is none."""
        discarded = attempts.discard_run()
        try:
            if not bugs.noted:
                if discarded:
                    return self._begin_again(attempts, discarded)
                return self._begin_first(attempts)
        except LeasedError as error:
            return self._cannot_begin(attempts, error)
        except Exception as error:
            bugs.note(error)
        try:
            self._begin_after_bug(attempts)
        except Exception as error:
            self._cannot_begin(attempts, error)

    def _cannot_begin(self, attempts: Attempts, error: Exception) -> None:
        attempts.note_refusal(str(error) if isinstance(error, LeasedError) else bugs.note(error))
        _stop_if_unguarded(attempts.item, error)

    def _begin_first(self, attempts: Attempts) -> None:
        answer, planned = self._prepared or (None, None)
        self._prepared = None
        item = attempts.item
        declaration = self._declarations.of(item)
        attempts.declare(declaration)
        demand = self._declarations.demand_for(item, declaration)
        if not demand and self.footprint.was_denied():  # a skip's condition may have caught that
            demand = self._declarations.demand_for(item, declaration._replace(may_skip=False))
        if demand and self.tenant.visible.cards and self.tenant.visible.cards.fixed() == []:
            demand = NO_GPU  # the suite has hidden every card
        if self.leasing.has_ranks:  # the other ranks may not skip the test
            demand = demand or NO_GPU
        if demand and self.fixtures.end_outdated(item):
            self.queueing.note_fixtures_ended()
            planned = None
        waited = 0.0
        if answer and (demand is None or demand != planned):
            self.give_back(answer)
            waited = answer.waited_seconds
            answer = None
            self.summary.note_wait(item.nodeid, waited)
        if demand:
            self._take_lease(attempts, demand, answer, waited)
        else:  # the test will not run
            self.send_release()

    def _begin_again(self, attempts: Attempts, discarded: Run) -> None:
        if self.fixtures.end_failed(attempts.item):
            self.queueing.note_fixtures_ended()
        attempts.restore_item()
        assert discarded.rerun
        demand = discarded.rerun.demand
        try:
            self.timers.give_back(monotonic() - discarded.began_at)
            answer = self._wait(attempts.item, demand, self._run_is_stopping)
        except StopWaiting:
            message = "the run stopped while this test waited to run again."
            return attempts.note_refusal(message, "stopped")
        self._take_lease(attempts, demand, answer, discarded.waited_seconds)

    def _wait(
        self, item: pytest.Item, demand: Demand, should_stop: Callable[[], bool] = lambda: False
    ) -> Answer:
        """Reuse the last test's lease if that is allowed, or else ask the daemon for one."""
        name, fixtures = name_of(item), self.fixtures.used_by(item)
        self.queueing.item = item
        has_same_fixtures = fixtures == self._last_fixtures
        self._last_fixtures = fixtures
        repeats = self.can_repeat(item)
        if has_same_fixtures and (grant := self.leasing.reuse_lease(name, demand, repeats)):
            return Answer(grant, 0.0)
        call = AcquireCall(name=name, demand=demand, fixtures=list(fixtures), repeats=repeats)
        return self.queueing.wait(call, should_stop)

    def _take_lease(
        self, attempts: Attempts, demand: Demand, answer: Answer | None, waited: float
    ) -> None:
        """Start a run with `answer`, or wait for one. `waited` is the test's earlier waits."""
        item = self.queueing.item = attempts.item
        self.fixtures.begin_run()
        reply, seconds = answer or self._wait(item, demand)
        self.summary.note_wait(item.nodeid, seconds)
        attempts.events += self.fixtures.take_new_losses()
        if isinstance(reply, Refusal):
            return attempts.note_refusal(reply.message, reply.cause)
        run = Run(
            item,
            reply,
            declared=attempts.declared,
            waited_seconds=waited + seconds,
            can_repeat=self.can_repeat(item),
            is_strict=self._options.strict,
            tenant=self.tenant,
            footprint=self.footprint,
            fixtures=self.fixtures,
        )
        attempts.note_grant(run, demand)

    def _begin_after_bug(self, attempts: Attempts) -> None:
        """Lease whole cards, with nothing capped, measured or learned."""
        item, count = attempts.item, None
        with bugs.caught():
            self.footprint.lift_cap()
        with bugs.caught():
            demand = self._declarations.demand_for(item, self._declarations.of(item))
            count = demand.count if demand else 0
        call = AcquireCall(
            name=name_of(item),
            demand=Demand(exclusive=True, count=count),
            pinned_order=self.tenant.pinned_order(),
        )
        reply = self.leasing.acquire(call, self._options.timeout, WhileWaiting())
        if isinstance(reply, Refusal):
            return attempts.note_refusal(reply.message, reply.cause)
        self.tenant.enter(reply)
        self.tenant.release_later(reply, "unused", None)

    def _end(self, attempts: Attempts, nextitem: pytest.Item | None) -> Usage | None:
        """End the test's lease. Returns the run's usage, if there was a run."""
        run = attempts.run
        try:
            if run and not self.tenant.is_forked:
                return self._finish(attempts, run, nextitem)
        except LeasedError as error:
            if nextitem or (run and run.rerun):  # or the session is over anyway
                _stop_if_unguarded(attempts.item, error)
        except Exception as error:
            bugs.catch(error)
        self.send_release()
        return None

    def _finish(self, attempts: Attempts, run: Run, nextitem: pytest.Item | None) -> Usage:
        # A worker may have to wait for its next test, and must not do so under a lease. An update
        # of the file of sizes needs the answer to each release.
        is_worker = hasattr(self._config, "workerinput")
        asks_at_once = nextitem is not None and not (is_worker or self._options.sizes_update)
        next_name = None
        if nextitem and self.leasing.next_tests:
            next_name = ANY_TEST if self.is_dispatched else name_of(nextitem)
        usage = run.finish(attempts.is_size_unreliable(), next_name, asks_at_once)
        if attempts.denial or run.grant.cards:
            self.queueing.count_timeouts(attempts.denial)
        self.summary.note_wait(run.item.nodeid, run.growth_wait_seconds)
        self.summary.note_fault(run.item.nodeid, self.footprint.fault)
        return usage

    def _held_lease(self) -> HeldLease | None:
        if not (self._attempts and (run := self.run)):
            return self.collection_lease
        call = AcquireCall(
            name=name_of(run.item),
            demand=self._attempts.asked,
            fixtures=list(self.fixtures.used_by(run.item)),
            repeats=not run.is_final,
        )
        return HeldLease(call, run.grant)

    @contextlib.contextmanager
    def _without_lease(self) -> Iterator[None]:
        """Give up the lease while the suite waits for a lock of its own, and then take it again."""
        held = None if self.tenant.is_forked else self._held_lease()
        if not (held and held.grant.cards):
            yield
            return
        with contextlib.suppress(LeasedError):  # the next request reports it
            self.tenant.release(held.grant, "unused", self.footprint.activity({}), forget=True)
        try:
            yield
        finally:
            with contextlib.suppress(LeasedError):
                self._lease_again(held.call)

    def _lease_again(self, call: AcquireCall) -> None:
        reply, seconds = self.queueing.wait_within_test(call)
        if isinstance(reply, Grant):  # or else the meter has the next allocation wait
            self.tenant.enter(reply)
            if self.run:
                self.run.resume(reply, seconds)
            else:
                self.collection_lease = HeldLease(call, reply)

    def send_release(self) -> None:
        """Send a release that was put off. If the daemon is gone, the next request reports that."""
        if not self.tenant.is_forked:
            with bugs.caught(), contextlib.suppress(LeasedError):
                self.leasing.send_release()

    def give_back(self, answer: Answer) -> None:
        """Release a lease under which no test will run."""
        if isinstance(answer.reply, Grant):
            activity = Activity(held=self.footprint.held(), idle=True)
            self.tenant.release(answer.reply, "unused", activity)

    def pytest_runtest_setup(self) -> None:
        if self._attempts:
            self._attempts.raise_refusal()

    def _phase(self, when: str) -> Generator[None, object, object]:
        """Wrap a test's setup, body or teardown, and tell its `Attempts` how that ended."""
        if not (attempts := self._attempts):
            return (yield)
        attempts.phase = when
        error = None
        try:
            return (yield)
        except BaseException as raised:
            error = raised
            raise
        finally:
            attempts.phase = ""
            if not isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
                attempts.end_phase(when, error)
            del error  # or its traceback would keep the test's tensors in a cycle

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_around_setup(self) -> Generator[None, object, object]:
        return (yield from self._phase("setup"))

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_call")
    def pytest_around_call(self) -> Generator[None, object, object]:
        return (yield from self._phase("call"))

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_teardown")
    def pytest_around_teardown(self) -> Generator[None, object, object]:
        return (yield from self._phase("teardown"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if run := self.run:
            if nextitem is None:
                self.tenant.link.hurry()
            if self.fixtures.any_ends_between(item, nextitem):
                run.make_final()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._attempts and item is self._attempts.item:
            self._attempts.judge(report, call)
            if report.failed and (note := self.fixtures.all_losses()):
                report.sections.append(("leased", note))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (attempts := self._attempts):
            return
        if report.nodeid == attempts.item.nodeid and attempts.judge_forked(report):
            self._forks_tests = True
        # A retry plugin's own kind of report stands for no outcome.
        if report.passed or report.failed or report.skipped:
            attempts.logged[kind_of(report)] += 1

    def _sampled_bytes(self) -> Counter[str]:
        return self.run.sampled_bytes() if self.run else Counter()


def _stop_if_unguarded(item: pytest.Item, error: Exception) -> None:
    """Stop the session if the daemon is gone, since no later test could get a lease."""
    if isinstance(error, Unreachable):
        item.session.shouldfail = f"leased: {error}"
