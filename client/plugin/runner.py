"""The hooks around each test: wait for its lease, run it, and run it again if it must."""

import contextlib
from collections import Counter
from collections.abc import Generator

import pytest

from leased.client.connection import Message
from leased.client.meter import Meter
from leased.client.plugin import rerun
from leased.client.plugin.declarations import NO_GPU, Declarations, will_not_run
from leased.client.plugin.fixtures import WideFixtures
from leased.client.plugin.options import Options
from leased.client.plugin.plan import demand_for
from leased.client.plugin.queueing import Answer, Queueing
from leased.client.plugin.run import Run
from leased.client.plugin.summary import Summary
from leased.client.plugin.trial import Trial
from leased.client.tenant import Tenant
from leased.errors import LeasedError, Unreachable
from leased.text import wire_name


class Runner:
    def __init__(
        self, config: pytest.Config, options: Options, declarations: Declarations, tenant: Tenant
    ) -> None:
        self._config, self._options, self._declarations = config, options, declarations
        self.tenant, self.meter = tenant, Meter(tenant.cuda)
        self.fixtures = WideFixtures(self.meter, self._measure_other)
        self.queueing = Queueing(config, tenant, self.meter, self.fixtures, options.timeout)
        self.summary = Summary(options.report)
        # From a worker that was given its test with an answer: that, and the demand that it met.
        self.prepared: tuple[Answer, Message | None] | None = None
        self.started: set[pytest.Item] = set()
        self._trial: Trial | None = None

    @property
    def run(self) -> Run | None:
        return self._trial.run if self._trial else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside pytest-timeout's clock
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if self._trial or self.tenant.is_forked:  # our own second run, or a test's child
            return (yield)
        self.started.add(item)
        declaration = self._declarations.of(item)
        trial = self._trial = Trial(item, declaration, self._options, self.summary)
        try:
            skipped = will_not_run(item, declaration)
            self._begin_first(trial, None if skipped else demand_for(item, declaration))
            try:
                result = yield
            finally:
                usage = self._end(nextitem)
            while (discarded := trial.run) and discarded.next_demand:
                trial.discard_run()
                if self.fixtures.end_failed(item):
                    self.queueing.fixtures_have_ended()
                trial.reset_item()
                self._begin(trial, discarded.next_demand, None, discarded.waited_seconds)
                try:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                finally:
                    usage = self._end(nextitem)
            if usage:
                trial.conclude(usage)
            return result
        finally:
            trial.close()
            self._trial = None

    def _begin_first(self, trial: Trial, demand: Message | None) -> None:
        """Without a demand, the test will not run, and takes no lease."""
        (answer, planned), self.prepared = self.prepared or (None, None), None
        if demand is not None and self.tenant.cards and self.tenant.cards.pinned() == []:
            demand = NO_GPU  # the suite has hidden every card
        if demand is not None and self.fixtures.end_outdated(trial.item):
            self.queueing.fixtures_have_ended()
            planned = None
        waited = 0.0
        if answer and (demand is None or demand != planned):
            self.give_back(answer)
            waited, answer = answer.waited_seconds, None
            self.summary.note_wait(trial.item.nodeid, waited)
        if demand is None:
            self.send_release()
        else:
            self._begin(trial, demand, answer, waited)

    def _begin(self, trial: Trial, demand: Message, answer: Answer | None, waited: float) -> None:
        item = self.queueing.blamed = trial.item
        self.fixtures.failed.clear()
        name, fixtures = wire_name(item.nodeid), list(self.fixtures.used_by(item))
        try:
            answer = answer or self.queueing.wait(
                {"name": name, "demand": demand, "fixtures": fixtures}
            )
        except LeasedError as error:
            trial.refused(str(error))
            return _stop_if_unguarded(item, error)
        self.summary.note_wait(name, answer.waited_seconds)
        if answer.kind == "refusal":
            return trial.refused(answer.reply["message"], answer.reply["cause"])
        waited += answer.waited_seconds
        trial.granted(
            Run(item, trial.declared, answer.reply, waited, self.tenant, self.meter, self.fixtures)
        )

    def _end(self, nextitem: pytest.Item | None) -> Message | None:
        """Returns the run's usage, if there was a run."""
        trial = self._trial
        if trial is None or trial.run is None or self.tenant.is_forked:
            return None
        # A worker may have to wait for its next test, and must not do so under a lease.
        follows = nextitem is not None and not hasattr(self._config, "workerinput")
        try:
            return trial.run.finish(trial.misleads(), follows)
        except LeasedError as error:
            _stop_if_unguarded(trial.item, error)
            return None

    def send_release(self) -> None:
        with contextlib.suppress(LeasedError):  # the next request will report it
            self.tenant.send_release()

    def give_back(self, answer: Answer) -> None:
        if answer.kind == "grant":
            activity = {"held": self.meter.held(), "idle": True}
            self.tenant.release(answer.reply, "unused", activity=activity)

    def pytest_runtest_setup(self) -> None:
        if self._trial:
            self._trial.raise_refusal()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        if not (trial := self._trial):
            return (yield)
        trial.in_body = True
        try:
            return (yield)
        finally:
            trial.in_body = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if self.run and self.fixtures.end_before(item, nextitem):
            self.run.make_final()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._trial and item is self._trial.item:
            self._trial.judge(report, call)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._trial:
            self._trial.reported[rerun.kind_of(report)] += 1

    def _measure_other(self) -> Counter[str]:
        return Counter(self.run.measure()["other_bytes"] if self.run else {})


def _stop_if_unguarded(item: pytest.Item, error: LeasedError) -> None:
    if isinstance(error, Unreachable):
        item.session.shouldfail = f"leased: {error}"
