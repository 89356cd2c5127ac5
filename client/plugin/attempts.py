"""One test through all its runs: which of its reports stand, and what is said of it."""

from collections import Counter

import pytest

from leased.client.compat.pytest import skip_at_the_test
from leased.client.demand import has_size
from leased.client.plugin import rerun
from leased.client.plugin.declarations import UNDECLARED, Declaration
from leased.client.plugin.options import Options
from leased.client.plugin.run import Run
from leased.client.plugin.summary import Large, Summary, marker_for, warn
from leased.protocol import Usage
from leased.units import format_size


class Attempts:
    def __init__(self, item: pytest.Item, options: Options, summary: Summary) -> None:
        self.item, self.declared = item, UNDECLARED
        self._options, self._summary = options, summary
        self.run: Run | None = None  # the latest, unless that was refused
        self.in_body = False  # a report that is made meanwhile is a subtest's
        self.reported: Counter[str] = Counter()
        self._runs: list[Run] = []
        self._refusal = ""
        self._too_big = False
        self._mute: rerun.Mute | None = None
        self._discarded_failure = ""
        self._as_found = rerun.AsFound(item)

    def declare(self, declaration: Declaration) -> None:
        self.declared, self._refusal = declaration.demand, declaration.error

    def granted(self, run: Run) -> None:
        self.run = run
        self._runs.append(run)
        self._summary.counts["leases"] += bool(run.grant.cards)

    def refused(self, message: str, cause: str = "") -> None:
        self._too_big = cause == "too_big" and not (self._runs or self._options.strict)
        if self._runs:
            opening = "the test seemed to lack GPU memory, and cannot run again."
            message = f"{opening}\n{self._discarded_failure}\n\n{message}"
        if cause == "timeout":
            message += "\nRaise --leased-timeout, or see `leasectl status`."
        self._refusal = message

    def raise_refusal(self) -> None:
        if self._too_big:
            self._summary.counts["too_big"] += 1
            raise skip_at_the_test(f"leased: {self._refusal}")
        if self._refusal:
            pytest.fail(f"leased: {self._refusal}", pytrace=False)

    def judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        run = self.run
        if run is None:
            if self._refusal and not self._too_big and hasattr(report, "wasxfail"):
                report.outcome = "failed"  # a refusal is not the failure that xfail expects
                del report.wasxfail
            return
        last = report.when == "teardown"
        if not report.passed and (not last or run.outcome == "passed"):
            self._consider_another_run(run, report, call)
        elif report.when == "call" and not self.in_body and (breach := run.breach(self._options)):
            report.outcome, report.longrepr = "failed", breach
            vars(report).pop("wasxfail", None)
        if last and getattr(self.item.config.option, "xmlpath", None) and not run.next_demand:
            report.user_properties += _properties(run)
        run.note(report)

    def _consider_another_run(
        self, run: Run, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> None:
        config = self.item.config
        held_to_its_word = self._options.strict and run.is_declared and run.is_capped
        if not (run.next_demand or held_to_its_word or config.getoption("usepdb", False)):
            run.next_demand = run.after_shortage(report, call, len(self._runs))
        if run.next_demand:
            self._discarded_failure = self._discarded_failure or report.longreprtext
            report.wasxfail = ""  # so that pytest-rerunfailures does not try it under this cap
            self._mute = self._mute or rerun.Mute(config, self.reported)
            self._mute.discarding = True
        elif note := run.cap_note():
            report.sections.append(("leased", note))
        elif self._discarded_failure:  # that run may have changed a parameter or a global
            report.sections.append(
                ("leased: an earlier run lacked memory", self._discarded_failure)
            )

    def misleads(self) -> bool:
        """Whether the latest run says nothing of the test's size."""
        config = self.item.config
        if config.getoption("usepdb", False) or config.getoption("setuponly", False):
            return True
        # It may have tripped over what the first run left, before it took any memory.
        return len(self._runs) > 1 and self._runs[-1].outcome != "passed"

    def discard_run(self) -> Run | None:
        """Returns it, if there was one. What is reported from here on is heard again."""
        discarded, self.run = self.run, None
        if self._mute:
            self._mute.resume()
        return discarded

    def reset_item(self) -> None:
        self._as_found.restore()

    def conclude(self, usage: Usage) -> None:
        """`usage` is that of the last run."""
        first, last, summary = self._runs[0], self._runs[-1], self._summary
        marker = marker_for(usage)
        remedy = f" Declare {marker}" if has_size(self.declared) and usage.peak_bytes else ""
        if first is not last:
            summary.counts["reruns"] += 1
            had = f"{format_size(first.grant.memory_bytes)} ({first.grant.source})"
            had = f"its lease of {had}" if first.grant.cards else "no lease"
            warn(self.item, f"the test lacked GPU memory with {had}, and was run again.{remedy}")
        elif usage.overrun:
            warn(self.item, f"the test {usage.overrun}.{remedy}")
        if self._options.report:
            figure = last.figure(usage)
            summary.counts["unmeasured"] += figure is None
            if last.exceeds(figure, self._options.report):
                summary.large.append(
                    Large(figure or 0, last.waited_seconds, self.item.nodeid, marker)
                )

    def close(self) -> None:
        if self._mute:
            self._mute.end()


def _properties(run: Run) -> list[tuple[str, object]]:
    peak = run.figure(run.measure())
    return [
        ("leased_size_bytes", run.grant.memory_bytes),
        ("leased_peak_bytes", "unknown" if peak is None else peak),
        ("leased_wait_seconds", round(run.waited_seconds, 3)),
    ]
