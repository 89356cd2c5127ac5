"""The hooks around each test: wait for its lease, run it, and run it again if it must."""

import contextlib
from collections import Counter
from collections.abc import Generator

import pytest

from leased.client.connection import Message
from leased.client.demand import has_size
from leased.client.meter import Meter
from leased.client.plugin import rerun
from leased.client.plugin.declarations import NO_GPU, Declarations, will_not_run
from leased.client.plugin.fixtures import WideFixtures, tear_down
from leased.client.plugin.options import Options
from leased.client.plugin.plan import demand_for
from leased.client.plugin.queueing import Answer, Queueing
from leased.client.plugin.run import Run
from leased.client.plugin.summary import Summary, marker_for, warn
from leased.client.tenant import Tenant
from leased.client.unmocked import getpid
from leased.errors import LeasedError, Unreachable
from leased.text import wire_name
from leased.units import format_size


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
        self.run: Run | None = None
        self._item: pytest.Item | None = None
        self._run_number = 0
        self._refusal = ""
        self._too_big = False
        self._in_body = False  # a report that is made meanwhile is a subtest's
        self._mute: rerun.Mute | None = None
        self._reported: Counter[str] = Counter()
        self._discarded_failure = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside pytest-timeout's clock
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if self._item or getpid() != self.tenant.pid:  # our own second run, or a forked child
            return (yield)
        self._item, self._run_number = item, 0
        self._reported.clear()
        self.started.add(item)
        properties = len(item.user_properties)
        try:
            declared = self._begin_first(item)
            first = self.run
            try:
                result = yield
            finally:
                usage = self._end(nextitem)
            while self.run and self.run.next_demand and self._mute:
                demand = self.run.next_demand
                self._mute.resume()
                if self.run.failed_in_setup or self.fixtures.has_failed:
                    tear_down(item, None)
                    self.queueing.fixtures_have_ended()
                rerun.reset(item, properties)
                self._begin(item, declared, demand, None, self.run.waited_seconds)
                try:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                finally:
                    usage = self._end(nextitem)
            if first and self.run and usage:
                self._conclude(first, self.run, usage)
            return result
        finally:
            if self._mute:
                self._mute.end()
            self._item = self.run = self._mute = None

    def _begin_first(self, item: pytest.Item) -> Message:
        declaration = self._declarations.of(item)
        (answer, planned), self.prepared = self.prepared or (None, None), None
        self._refusal, self._too_big = declaration.error, False
        demand = None if will_not_run(item, declaration) else demand_for(item, declaration)
        if demand is not None and self.tenant.cards and self.tenant.cards.pinned() == []:
            demand = NO_GPU  # the suite has hidden every card
        if demand is not None and self.fixtures.end_outdated(item):
            self.queueing.fixtures_have_ended()
            planned = None
        waited = 0.0
        if answer and (demand is None or demand != planned):
            self.give_back(answer)
            waited, answer = answer.waited_seconds, None
            self.summary.note_wait(item.nodeid, waited)
        if demand is not None:
            self._begin(item, declaration.demand, demand, answer, waited)
        else:
            self.send_release()
        return declaration.demand

    def send_release(self) -> None:
        with contextlib.suppress(LeasedError):  # the next request will report it
            self.tenant.send_release()

    def give_back(self, answer: Answer) -> None:
        if answer.kind == "grant":
            self.tenant.release(
                answer.reply, "unused", activity={"held": self.meter.held(), "idle": True}
            )

    def _begin(
        self,
        item: pytest.Item,
        declared: Message,
        demand: Message,
        answer: Answer | None,
        waited: float,
    ) -> None:
        self.run = None
        self._run_number += 1
        self.fixtures.has_failed = False
        self.queueing.blamed = item
        name = wire_name(item.nodeid)
        try:
            if answer is None:
                call = {
                    "name": name,
                    "demand": demand,
                    "fixtures": list(self.fixtures.used_by(item)),
                }
                answer = self.queueing.wait(call)
        except LeasedError as error:
            self._refusal = str(error)
            self._stop_if_alone(item, error)
            return
        if answer.kind == "grant":
            waited += answer.waited_seconds
            self.run = Run(
                item, declared, answer.reply, waited, self.tenant, self.meter, self.fixtures
            )
            self.summary.counts["leases"] += bool(answer.reply["cards"])
        else:
            cause = answer.reply["cause"]
            self._refusal = answer.reply["message"]
            self._too_big = (
                cause == "too_big" and self._run_number == 1 and not self._options.strict
            )
            if self._run_number > 1:
                opening = "the test seemed to lack GPU memory, and cannot run again."
                self._refusal = f"{opening}\n{self._discarded_failure}\n\n{self._refusal}"
            if cause == "timeout":
                self._refusal += "\nRaise --leased-timeout, or see `leasectl status`."
        self.summary.note_wait(name, answer.waited_seconds)

    def _end(self, nextitem: pytest.Item | None) -> Message | None:
        if self.run is None or getpid() != self.tenant.pid:
            return None
        try:
            # A worker may have to wait for its next test, and must not do so under a lease.
            follows = nextitem is not None and not hasattr(self._config, "workerinput")
            return self.run.finish(self._config.getoption("usepdb", False), follows)
        except LeasedError as error:
            self._stop_if_alone(self.run.item, error)
            return None

    def _stop_if_alone(self, item: pytest.Item, error: LeasedError) -> None:
        if isinstance(error, Unreachable):  # nothing runs unguarded
            item.session.shouldfail = f"leased: {error}"

    def _conclude(self, first: Run, last: Run, usage: Message) -> None:
        marker = marker_for(usage["peak_bytes"] or 0, usage["count"])
        remedy = f"Declare {marker}" if has_size(last.declared) and usage["peak_bytes"] else ""
        if first is not last:
            self.summary.counts["reruns"] += 1
            had = f"{format_size(first.grant['memory_bytes'])} ({first.grant['source']})"
            had = f"its lease of {had}" if first.grant["cards"] else "no lease"
            warn(
                last.item,
                f"the test lacked GPU memory with {had}, and was run again. {remedy}".strip(),
            )
        elif usage["overrun"]:
            warn(last.item, f"the test {usage['overrun']}. {remedy}".strip())
        if self._options.report:
            figure = last.figure(usage)
            self.summary.counts["unmeasured"] += figure is None
            if last.exceeds(figure, self._options.report):
                self.summary.large.append([figure, last.waited_seconds, last.item.nodeid, marker])

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._too_big:
            self.summary.counts["too_big"] += 1
            raise pytest.skip.Exception(f"leased: {self._refusal}", _use_item_location=True)
        if self._refusal:
            pytest.fail(f"leased: {self._refusal}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._in_body = True
        try:
            return (yield)
        finally:
            self._in_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        run = self.run
        if run is None or item is not run.item:
            if self._refusal and not self._too_big and hasattr(report, "wasxfail"):
                report.outcome = "failed"  # a refusal is not the failure that xfail expects
                del report.wasxfail
            return report
        if report.when == "teardown":
            if getattr(self._config.option, "xmlpath", None) and not run.next_demand:
                report.user_properties += _properties(run)
        elif not report.passed:
            self._consider_another_run(run, report, call)
        elif report.when == "call" and not self._in_body and (breach := run.breach(self._options)):
            report.outcome, report.longrepr = "failed", breach
            vars(report).pop("wasxfail", None)
        run.note(report)
        return report

    def _consider_another_run(
        self, run: Run, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> None:
        declared = has_size(run.declared) or run.declared.get("count") == 0
        final = self._config.getoption("usepdb", False) or (
            self._options.strict and declared and run.is_capped
        )
        if (
            not (final or run.next_demand or self.tenant.welcome["simulated"])
            and getpid() == self.tenant.pid
        ):
            run.next_demand = run.after_shortage(report, call, self._run_number)
            self._discarded_failure = report.longreprtext
            run.failed_in_setup = report.when == "setup"
        if run.next_demand:
            self._mute = self._mute or rerun.Mute(self._config, self._reported)
            self._mute.discarding = True
        elif note := run.cap_note():
            report.sections.append(("leased", note))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reported[rerun.kind_of(report)] += 1

    def _measure_other(self) -> Counter[str]:
        return Counter(self.run.measure()["other_bytes"] if self.run else {})


def _properties(run: Run) -> list[tuple[str, object]]:
    peak = run.figure(run.measure())
    return [
        ("leased_size_bytes", run.grant["memory_bytes"]),
        ("leased_peak_bytes", "unknown" if peak is None else peak),
        ("leased_wait_seconds", round(run.waited_seconds, 3)),
    ]
