"""One test through all its runs: which of its reports stand, and what is said of it."""

from collections import Counter

import pytest

from leased.client.compat.pytest import held_error, skip_at_the_test
from leased.client.demand import has_size
from leased.client.plugin.declare.declarations import UNDECLARED, Declaration
from leased.client.plugin.judge import rerun
from leased.client.plugin.judge.verdict import Again, Cause, another_run
from leased.client.plugin.options import Options
from leased.client.plugin.report.summary import Large, Summary, marker_for, warn
from leased.client.plugin.run.run import Run
from leased.client.tenant import Tenant
from leased.protocol import Demand, Refusal, Usage
from leased.terms import TOLERANCE_BYTES
from leased.units import format_duration, format_size

# A rank that has failed may have left the others in a collective, which only its going on can end.
AFTER_FAILURE_SECONDS = 30.0
_DISCARDED, _FORKED = "leased runs it again", "leased_forked"


class Attempts:
    def __init__(
        self,
        item: pytest.Item,
        options: Options,
        summary: Summary,
        tenant: Tenant,
        is_hurried: bool,
    ) -> None:
        """If it `is_hurried`, a growth gives up early, before a timer that cannot be stopped."""
        self.item, self.declared, self.asked = item, UNDECLARED, UNDECLARED
        self.events: list[str] = []  # what leased has done to the test, for JUnit XML
        self._options, self._summary = options, summary
        self._tenant, self._is_hurried = tenant, is_hurried
        self.run: Run | None = None  # the latest, unless that was refused
        self.in_body = False  # a report that is made meanwhile is a subtest's
        self.in_phase = False  # its setup, body or teardown is running
        self.cancellation = ""  # who has interrupted it, and why
        self.reported: Counter[str] = Counter()
        self._runs: list[Run] = []
        self._refusal = ""
        self._skips = False
        self.denial: Refusal | None = None  # of a growth, with no other run to make up for it
        self._has_voted = False
        self._has_raised = False  # in the phase that has just ended
        self._judged: list[pytest.TestReport] = []
        self._mute: rerun.Mute | None = None
        self._discarded_failure = self._first_error = ""
        self._as_found = rerun.AsFound(item)

    def declare(self, declaration: Declaration) -> None:
        self.declared, self._refusal = declaration.demand, declaration.error

    def granted(self, run: Run, demand: Demand) -> None:
        self.run, self._has_voted = run, False
        self.asked = self.asked if self._runs else demand
        self._runs.append(run)
        self._summary.counts["leases"] += bool(run.grant.cards)

    def refused(self, message: str, cause: str = "") -> None:
        again = self._runs[-1].again if self._runs else None
        cards = self._tenant.visible.cards
        if cause == "too_big" and cards and cards.unmanaged:
            cause, message = "", f"{message}\nA card has yet to answer: see `leasectl doctor`."
        self._skips = cause == "stopped" or (
            cause == "too_big" and not (again or self._options.strict)
        )
        self._summary.counts["too_big"] += self._skips and cause == "too_big"
        if again and not self._skips:
            opening = f"the test lacked {_lacked(again)}, and cannot run again."
            message = f"{opening}\n{self._discarded_failure}\n\n{message}"
        self._refusal = _with_remedy(Refusal(cause=cause, message=message))
        self.events.append(f"refused a lease: {message}")

    def raise_refusal(self) -> None:
        if self._skips:
            raise skip_at_the_test(f"leased: {self._refusal}")
        if self._refusal:
            pytest.fail(f"leased: {self._refusal}", pytrace=False)

    def foresee(self, when: str, error: BaseException | None) -> None:
        """A phase has ended. Decide on another run now, before any plugin sees its report."""
        error = held_error(self.item) if error is None else error
        self._has_raised = error is not None
        if self.run and self._is_telling(self.run, when, has_passed=error is None):
            self._decide(self.run, error)

    def _is_telling(self, run: Run, when: str | None, has_passed: bool) -> bool:
        if when == "call" and not self.in_body:
            return True
        return not has_passed and (when != "teardown" or run.outcome == "passed")

    def judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        run, error = self.run, call.excinfo.value if call.excinfo else None
        self._judged.append(report)
        if run is None and self._refusal and not self._skips and hasattr(report, "wasxfail"):
            report.outcome = "failed"  # a refusal is not the failure that xfail expects
            del report.wasxfail
        if run and self._is_telling(run, report.when, report.passed):
            if self.in_body or (report.failed and not self._has_raised):  # as a plugin sees it
                self._decide(run, error or AssertionError(report.longreprtext))
            self._amend(run, report)
        if self.cancellation and not self.in_body:  # it may have caught the error, or expected one
            self.events.append(f"ended: {self.cancellation}")
            if self.cancellation not in report.longreprtext or not report.failed:
                _fail(report, f"leased: {self.cancellation}")
            self.cancellation = ""
        if run and report.when == "call" and report.passed and not (self.in_body or run.again):
            self._check_size(run, report)
            if self._tenant.is_forked:  # the report is all that reaches the parent
                vars(report)[_FORKED] = run.measure().peak_bytes is not None
            elif len(self._runs) > 1:
                run.needs = self._lesson(run)
        if run:
            run.note(report)
        if report.when == "teardown" and getattr(self.item.config.option, "xmlpath", None):
            if run and not run.again:
                report.user_properties += _properties(run)
                self._note_growth(run)
            report.user_properties += [("leased_event", event) for event in self.events]

    def _note_growth(self, run: Run) -> None:
        if run.has_grown:
            waited = format_duration(run.grown_seconds)
            self.events.append(
                f"asked to grow beyond {_size_of(run)}, and waited {waited} for that"
            )

    def judge_forked(self, report: pytest.TestReport) -> bool:
        """A forked child's report arrives only as it is logged. Returns whether it surely is one."""
        is_forked = _FORKED in vars(report)
        if self.run and not any(report is judged for judged in self._judged):
            is_checked = vars(report).pop(_FORKED, False)
            if rerun.kind_of(report) == "call" and report.passed and not is_checked:
                self._check_size(self.run, report)
            self.run.note(report)
        return is_forked

    def _check_size(self, run: Run, report: pytest.TestReport) -> None:
        if breach := run.breach(self._options):
            _fail(report, breach)

    def _decide(self, run: Run, error: BaseException | None) -> None:
        leasing = self._tenant.leasing
        # Ranks must all ask at one point of a run, and once.
        if not (run.again or (leasing.has_ranks and (self._has_voted or self.in_body))):
            self._has_voted = True
            has_failed = error is not None and not isinstance(error, pytest.skip.Exception)
            leasing.meet(AFTER_FAILURE_SECONDS if has_failed else None)
            run.again = leasing.agree(self._wish(run, error))
            if run.again:
                self._mute = self._mute or rerun.Mute(self.item.config, self.reported)
                self._mute.discard()
                first = "" if error is None else f"{error!r:.200}"
                self._first_error = self._first_error or first
                self._note_growth(run)
                self.events.append(
                    f"run again, since it lacked {_lacked(run.again)}. {first}".strip()
                )

    def _amend(self, run: Run, report: pytest.TestReport) -> None:
        """Make the report tell what leased has done to the run."""
        if run.again:
            if not (self._discarded_failure or report.passed):
                self._discarded_failure = report.longreprtext
            vars(report).setdefault("wasxfail", _DISCARDED)  # or pytest-rerunfailures would try it
        elif self.denial:  # leased has harmed this run, so it must not count as a pass or a skip
            _fail(report, f"leased: the test was refused memory. {_with_remedy(self.denial)}")
        elif note := run.cap_note():
            if self._tenant.page or not report.passed:
                _fail(report, f"leased: {note}")
        elif report.passed:
            return
        elif self._discarded_failure:  # that run may have changed a parameter or a global
            title = f"leased: an earlier run lacked {_lacked(self._runs[0].again)}"
            report.sections.append((title, self._discarded_failure))

    def _wish(self, run: Run, error: BaseException | None) -> Again | None:
        leasing = self._tenant.leasing
        shortage = run.shortage(error, self._options.wordings)
        in_doubt = bool(shortage) and not self._tenant.is_forked
        usage = leasing.weigh(run.activity, in_doubt)
        if self.cancellation or not shortage:
            return None
        denial = usage.denial if shortage.cause is Cause.REFUSED else None
        has_waited_out = denial and denial.cause == "timeout" and not self._is_hurried
        is_over = has_waited_out or (denial and denial.cause == "cancelled")
        may_repeat = in_doubt and leasing.can_repeat and not (run.is_final or is_over)
        if denial:
            self.events.append(f"refused a growth: {denial.message}")
        again = another_run(shortage, self.asked, run.grant, usage, len(self._runs))
        if may_repeat and again:
            return again
        if shortage.cause is Cause.REFUSED and self._tenant.page:
            self.denial = denial or Refusal(message="See its log for the cause.")
        elif again and isinstance(error, pytest.skip.Exception):
            self.denial = Refusal(message="It skipped itself, and could not be run again.")
        return None

    def _lesson(self, run: Run) -> str:
        """What a test that has passed with more must have from now on, if a size will not do."""
        first, again = self._runs[0], self._runs[-2].again
        if again and again.cause is Cause.PORT:
            return "port"
        if (
            not again
            or again.cause in (Cause.REFUSED, Cause.WAITED)
            or (first.grant.exclusive and not again.demand.alone)
        ):
            return ""
        outgrew = (run.measure().peak_bytes or 0) > first.grant.memory_bytes + TOLERANCE_BYTES
        if outgrew:  # which is learned. Without the meter, a declared size would stay too small
            return "card" if first.is_declared and not self._tenant.page else ""
        if again.cause is Cause.RAN_OUT:  # within its lease, so a neighbour took the memory
            return ""
        return "alone" if again.demand.alone else "card"

    def misleads(self) -> bool:
        """Whether the latest run says nothing of the test's size."""
        option = vars(self.item.config.option).get
        if option("usepdb") or option("setuponly"):
            return True
        last = self._runs[-1]
        if last.has_stepped_aside or (last.again and last.again.cause is Cause.PORT):
            return True
        # It may have tripped over what the first run left, before it took any memory.
        return len(self._runs) > 1 and last.outcome != "passed"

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
        if first is not last and first.again:
            summary.counts["reruns"] += 1
            had = _size_of(first)
            outgrew = (usage.peak_bytes or 0) > first.grant.memory_bytes + TOLERANCE_BYTES
            if first.again.cause is Cause.REFUSED:
                warn(
                    self.item, f"the test lacked GPU memory with {had}, and was run again.{remedy}"
                )
            elif last.outcome == "passed":
                error = f" The first error was {self._first_error}." if self._first_error else ""
                text = "the test did not pass beside others, and was run again."
                warn(self.item, text + error + remedy * outgrew)
        elif usage.overrun:
            warn(self.item, f"the test {usage.overrun}.{remedy}")
        if last.is_unchecked:
            warn(self.item, "the test could not be measured, so its size was not checked.")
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


def _lacked(again: Again | None) -> str:
    return "a port" if again and again.cause is Cause.PORT else "memory"


def _size_of(run: Run) -> str:
    size = f"{format_size(run.grant.memory_bytes)} ({run.grant.source})"
    return f"its lease of {size}" if run.grant.cards else "no lease"


def _with_remedy(refusal: Refusal) -> str:
    remedy = "\nRaise --leased-timeout, or see `leasectl status`."
    return refusal.message + (remedy if refusal.cause == "timeout" else "")


def _fail(report: pytest.TestReport, why: str) -> None:
    """Make the report a failure if it is none, and say why in any case."""
    if report.failed:
        report.sections.append(("leased", why))
    else:
        report.outcome, report.longrepr = "failed", why
        vars(report).pop("wasxfail", None)


def _properties(run: Run) -> list[tuple[str, object]]:
    peak = run.figure(run.measure(is_over=True))
    return [
        ("leased_size_bytes", run.grant.memory_bytes),
        ("leased_peak_bytes", "unknown" if peak is None else peak),
        ("leased_wait_seconds", round(run.waited_seconds, 3)),
    ]
