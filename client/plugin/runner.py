"""The hooks around each test: wait for its lease, run it, and run it again if it must."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator

import pytest

from leased.client import compat
from leased.client.footprint import Footprint
from leased.client.leasing import Waiter
from leased.client.plugin import shield
from leased.client.plugin.declare.declarations import NO_GPU, Declarations, name_of
from leased.client.plugin.judge import rerun
from leased.client.plugin.judge.attempts import Attempts
from leased.client.plugin.options import Options
from leased.client.plugin.queue import locks
from leased.client.plugin.queue.queueing import Answer, Queueing, Retire
from leased.client.plugin.queue.timers import Timers
from leased.client.plugin.report.summary import Summary
from leased.client.plugin.run.fixtures import WideFixtures
from leased.client.plugin.run.run import Run
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.errors import LeasedError, Unreachable
from leased.protocol import AcquireCall, Activity, Demand, Grant, Refusal, Usage
from leased.structs import changed

__tracebackhide__ = True


@shield.shielded
class Runner:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        declarations: Declarations,
        tenant: Tenant,
        send_seeds: Callable[[], None],
    ) -> None:
        self._config, self._options, self._declarations = config, options, declarations
        self.tenant, self.leasing, self.footprint = tenant, tenant.leasing, Footprint(tenant)
        self.fixtures = WideFixtures(self.footprint, self._sampled_bytes)
        self.timers = Timers(tenant.page)
        parts = self.footprint, self.fixtures, self.timers
        self.queueing = Queueing(config, tenant, *parts, options.timeout, send_seeds)
        # Without the meter, nothing would hold a test whose lease was not granted again.
        if tenant.page and not tenant.leasing.has_ranks:
            config.add_cleanup(locks.watch(self._aside))
        self.startup: tuple[AcquireCall, Grant] | None = None  # the lease for its collection
        self.is_dispatched = self._forks_tests = False
        self.summary = Summary(options.report, tenant.leasing.notices)
        # From a worker that was given its test with an answer: that, and the demand that it met.
        self.prepared: tuple[Answer, Demand | None] | None = None
        self.started: set[pytest.Item] = set()
        self._attempts: Attempts | None = None
        self.last_fixtures = frozenset[str]()

    @property
    def run(self) -> Run | None:
        return self._attempts.run if self._attempts else None

    def interrupt(self) -> None:
        """From a signal's handler: fail the running test, if its lease has been cancelled."""
        attempts, link = self._attempts, self.tenant.link
        if (
            attempts
            and attempts.run
            and attempts.in_phase
            and not (link.is_busy or self.tenant.is_forked)
        ):
            denial = self.leasing.measure(attempts.run.activity()).denial
            if denial and denial.cause == "cancelled":
                attempts.cancellation = denial.message
                pytest.fail(f"leased: {denial.message}")

    def _run_is_stopping(self) -> bool:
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
        """faulthandler's timer cannot be stopped, and may end the process. A growth gives up first."""
        with contextlib.suppress(ValueError):  # that plugin is off, or too old to exit
            seconds = float(self._config.getini("faulthandler_timeout") or 0)
            if seconds > 0 and self._config.getini("faulthandler_exit_on_timeout"):
                self.queueing.growth_seconds = seconds / 2

    # Outside pytest-timeout's clock. Each step is shielded by itself, so that the test still runs.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    @shield.exempt
    def pytest_lease(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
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
            while attempts.run and attempts.run.again:
                self._begin(attempts)
                try:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                finally:
                    usage = self._end(attempts, nextitem)
            if usage:
                with shield.contained():
                    attempts.conclude(usage)
            return result
        finally:
            attempts.close()
            self.timers.end_test()
            self._attempts = None

    def _begin(self, attempts: Attempts) -> None:
        discarded = attempts.discard_run()
        try:
            if not shield.bugs:
                return (
                    self._begin_again(attempts, discarded)
                    if discarded
                    else self._begin_first(attempts)
                )
        except LeasedError as error:
            return self._cannot_begin(attempts, error)
        except Exception as error:
            shield.note(error)
        try:
            self._begin_plainly(attempts)
        except Exception as error:
            self._cannot_begin(attempts, error)

    def _cannot_begin(self, attempts: Attempts, error: Exception) -> None:
        attempts.refused(str(error) if isinstance(error, LeasedError) else shield.note(error))
        _stop_if_unguarded(attempts.item, error)

    def _begin_first(self, attempts: Attempts) -> None:
        (answer, planned), self.prepared = self.prepared or (None, None), None
        item, declaration = attempts.item, self._declarations.of(attempts.item)
        attempts.declare(declaration)
        demand = self._declarations.demand_for(item, declaration)
        if demand and self.tenant.visible.cards and self.tenant.visible.cards.fixed() == []:
            demand = NO_GPU  # the suite has hidden every card
        if self.leasing.has_ranks:  # the others may not skip it
            demand = demand or NO_GPU
        if demand and self.fixtures.end_outdated(item):
            self.queueing.fixtures_have_ended()
            planned = None
        waited = 0.0
        if answer and (demand is None or demand != planned):
            self.give_back(answer)
            waited, answer = answer.waited_seconds, None
            self.summary.note_wait(item.nodeid, waited)
        if demand:
            self._take_lease(attempts, demand, answer, waited)
        else:  # it will not run
            self.send_release()

    def _begin_again(self, attempts: Attempts, discarded: Run) -> None:
        if self.fixtures.end_failed(attempts.item):
            self.queueing.fixtures_have_ended()
        attempts.reset_item()
        assert discarded.again
        demand = discarded.again.demand
        try:
            self.timers.give_back(monotonic() - discarded.began_at)
            answer = self._wait(attempts.item, demand, self._run_is_stopping)
        except Retire:
            return attempts.refused(
                "the run stopped while this test waited to run again.", "stopped"
            )
        self._take_lease(attempts, demand, answer, discarded.waited_seconds)

    def _wait(
        self, item: pytest.Item, demand: Demand, should_stop: Callable[[], bool] = lambda: False
    ) -> Answer:
        name, fixtures = name_of(item), self.fixtures.used_by(item)
        self.queueing.blamed, is_alike = item, fixtures == self.last_fixtures
        self.last_fixtures, repeats = fixtures, self.can_repeat(item)
        if is_alike and (grant := self.leasing.go_on(name, demand, repeats)):
            return Answer(grant, 0.0)
        call = AcquireCall(name=name, demand=demand, fixtures=list(fixtures), repeats=repeats)
        return self.queueing.wait(call, should_stop)

    def _take_lease(
        self, attempts: Attempts, demand: Demand, answer: Answer | None, waited: float
    ) -> None:
        item = self.queueing.blamed = attempts.item
        self.fixtures.failed.clear()
        reply, seconds = answer or self._wait(item, demand)
        self.summary.note_wait(item.nodeid, seconds)
        attempts.events += self.fixtures.take_news()
        if isinstance(reply, Refusal):
            return attempts.refused(reply.message, reply.cause)
        parts = (
            self.tenant,
            self.footprint,
            self.fixtures,
            self.can_repeat(item),
            self._options.strict,
        )
        attempts.granted(Run(item, attempts.declared, reply, waited + seconds, *parts), demand)

    def _begin_plainly(self, attempts: Attempts) -> None:
        """After a bug: whole cards, with nothing capped, measured or learned."""
        count = None
        with shield.contained():
            self.footprint.lift_cap()
        with shield.contained():
            demand = self._declarations.demand_for(
                attempts.item, self._declarations.of(attempts.item)
            )
            count = demand.count if demand else 0
        call = AcquireCall(name=name_of(attempts.item), demand=Demand(exclusive=True, count=count))
        call = changed(call, pinned_order=self.tenant.pinned_order())
        reply = self.leasing.acquire(call, self._options.timeout, Waiter())
        if isinstance(reply, Refusal):
            return attempts.refused(reply.message, reply.cause)
        self.tenant.enter(reply)
        self.tenant.release_later(reply, "unused", None)

    def _end(self, attempts: Attempts, nextitem: pytest.Item | None) -> Usage | None:
        """Returns the run's usage, if there was a run."""
        # A worker may have to wait for its next test, and must not do so under a lease.
        follows = nextitem is not None and not hasattr(self._config, "workerinput")
        follows &= not self._options.sizes_update  # which needs the answer to each release
        with shield.contained():
            try:
                if attempts.run and not self.tenant.is_forked:
                    next_name = None
                    if nextitem and self.leasing.following:
                        next_name = "" if self.is_dispatched else name_of(nextitem)
                    usage = attempts.run.finish(attempts.misleads(), next_name, follows)
                    if attempts.denial or attempts.run.grant.cards:
                        self.queueing.note_end(attempts.denial)
                    self.summary.note_wait(attempts.item.nodeid, attempts.run.grown_seconds)
                    self.summary.note_fault(attempts.item.nodeid, self.footprint.fault)
                    return usage
            except LeasedError as error:
                if nextitem or (attempts.run and attempts.run.again):  # or the run is over anyway
                    _stop_if_unguarded(attempts.item, error)
        self.send_release()
        return None

    def _current_lease(self) -> tuple[AcquireCall, Grant] | None:
        if not (self._attempts and (run := self.run)):
            return self.startup
        fixtures, demand = list(self.fixtures.used_by(run.item)), self._attempts.asked
        call = AcquireCall(name=name_of(run.item), demand=demand, fixtures=fixtures)
        return changed(call, repeats=not run.is_final), run.grant

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Give up the lease while the suite waits for a lock of its own, and then take it again."""
        current = None if self.tenant.is_forked else self._current_lease()
        if not (current and current[1].cards):
            yield
            return
        call, grant = current
        with contextlib.suppress(LeasedError):  # the next request reports it
            self.tenant.release(grant, "unused", self.footprint.activity({}), forget=True)
        try:
            yield
        finally:
            with contextlib.suppress(LeasedError):
                self._come_back(call)

    def _come_back(self, call: AcquireCall) -> None:
        reply, seconds = self.queueing.wait_within_test(call)
        if isinstance(reply, Grant):  # or else the meter has its next allocation wait
            self.tenant.enter(reply)
            if self.run:
                self.run.resume(reply, seconds)
            else:
                self.startup = call, reply

    def send_release(self) -> None:
        if not self.tenant.is_forked:
            with (
                shield.contained(),
                contextlib.suppress(LeasedError),
            ):  # the next request reports it
                self.leasing.send_release()

    def give_back(self, answer: Answer) -> None:
        if isinstance(answer.reply, Grant):
            self.tenant.release(
                answer.reply, "unused", Activity(held=self.footprint.held(), idle=True)
            )

    def pytest_runtest_setup(self) -> None:
        if self._attempts:
            self._attempts.raise_refusal()

    def _phase(self, when: str) -> Generator[None, object, object]:
        if not (attempts := self._attempts):
            return (yield)
        attempts.in_body, attempts.in_phase, error = when == "call", True, None
        try:
            return (yield)
        except BaseException as raised:
            error = raised
            raise
        finally:
            attempts.in_body = attempts.in_phase = False
            if not isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
                attempts.foresee(when, error)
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
        if self.run and nextitem is None:
            self.tenant.link.hurry()
        if self.run and self.fixtures.end_before(item, nextitem):
            self.run.make_final()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._attempts and item is self._attempts.item:
            self._attempts.judge(report, call)
            if report.failed and (note := self.fixtures.note_on_losses()):
                report.sections.append(("leased", note))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._attempts and report.nodeid == self._attempts.item.nodeid:
            self._forks_tests |= self._attempts.judge_forked(report)
        # A retry plugin's own kind of report stands for no outcome.
        if self._attempts and (report.passed or report.failed or report.skipped):
            self._attempts.reported[rerun.kind_of(report)] += 1

    def _sampled_bytes(self) -> Counter[str]:
        return self.run.sampled_bytes() if self.run else Counter()


def _stop_if_unguarded(item: pytest.Item, error: Exception) -> None:
    if isinstance(error, Unreachable):
        item.session.shouldfail = f"leased: {error}"
