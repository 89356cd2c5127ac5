"""One test through all its runs: whether it runs again, and which of its reports stand."""

from collections import Counter

import pytest

from leased.client.compat.pytest import held_error, is_skip, skip_at_the_test
from leased.client.plugin import bugs
from leased.client.plugin.declare.declarations import UNDECLARED, Declaration
from leased.client.plugin.judge import shortage, size_checks
from leased.client.plugin.judge.rerun import ReportFilter, SavedItem, kind_of
from leased.client.plugin.judge.verdict import Cause, Rerun, another_run
from leased.client.plugin.options import Options
from leased.client.plugin.report import per_test
from leased.client.plugin.report.summary import Summary
from leased.client.plugin.run.single_run import Run
from leased.client.tenant import Tenant
from leased.protocol import Demand, Refusal, Usage
from leased.terms import TOLERANCE_BYTES
from leased.units import format_duration

# A rank whose test has failed waits only this long for the others. They may be stuck in a
# collective, which will not end until this rank moves on.
AFTER_FAILURE_SECONDS = 30.0
_DISCARDED = "leased runs it again"  # a discarded report's `wasxfail`
_FORKED = "leased_forked"  # set on a forked child's report: whether its size could be checked


class Attempts:
    """A test's runs, of which there is nearly always one, and the judging of their reports."""

    def __init__(
        self,
        item: pytest.Item,
        options: Options,
        summary: Summary,
        tenant: Tenant,
        is_hurried: bool,
    ) -> None:
        """With `is_hurried`, a growth gives up early, before a timer that cannot be stopped."""
        self.item = item
        self._options, self._summary, self._tenant = options, summary, tenant
        self._is_hurried = is_hurried
        self._saved_item = SavedItem(item)
        self.declared = UNDECLARED
        self.asked = UNDECLARED  # the demand that its first run was granted
        self.run: Run | None = None  # the latest, unless that was refused its lease
        self._runs: list[Run] = []
        # "setup", "call" or "teardown" while that runs. A report made in "call" is a subtest's.
        self.phase = ""
        self._has_raised = False  # in the phase that has just ended
        self._has_voted = False  # on a rerun of the latest run

        self._refusal = ""  # why the test gets no lease
        self._refusal_skips = False
        self.denial: Refusal | None = None  # of a growth, with no other run to make up for it
        self.cancellation = ""  # who has interrupted the test, and why, until that is reported
        self.was_interrupted = False
        self.events: list[str] = []  # what leased has done to the test, for JUnit XML

        self.logged: Counter[str] = Counter()  # the reports that plugins have seen, by kind
        self._judged: list[pytest.TestReport] = []
        self._filter: ReportFilter | None = None
        self._discarded_failure = ""  # the whole report of the first failure that was discarded
        self._first_error = ""  # and its exception, in short

    def declare(self, declaration: Declaration) -> None:
        self.declared = declaration.demand
        self._refusal = declaration.error

    def note_grant(self, run: Run, demand: Demand) -> None:
        self.run = run
        self._has_voted = False
        if not self._runs:
            self.asked = demand
        self._runs.append(run)
        if run.grant.cards:
            self._summary.counts["leases"] += 1

    def note_refusal(self, message: str, cause: str = "") -> None:
        """Record that the test gets no lease, for `raise_refusal` to skip or fail it."""
        rerun = self._runs[-1].rerun if self._runs else None
        cards = self._tenant.visible.cards
        if cause == "too_big" and cards and cards.unmanaged:
            cause = ""
            message += "\nA card has yet to answer: see `leasectl doctor`."
        skips_as_too_big = cause == "too_big" and not (rerun or self._options.strict)
        if skips_as_too_big:
            self._summary.counts["too_big"] += 1
        self._refusal_skips = skips_as_too_big or cause == "stopped"
        if rerun and not self._refusal_skips:
            opening = f"the test lacked {rerun.lacked}, and cannot run again."
            message = f"{opening}\n{self._discarded_failure}\n\n{message}"
        self._refusal = _with_remedy(Refusal(cause=cause, message=message))
        self.events.append(f"refused a lease: {message}")

    def raise_refusal(self) -> None:
        if self._refusal_skips:
            raise skip_at_the_test(f"leased: {self._refusal}")
        if self._refusal:
            pytest.fail(f"leased: {self._refusal}", pytrace=False)

    def end_phase(self, when: str, error: BaseException | None) -> None:
        """Decide on another run as soon as a phase has ended, before any plugin sees its report."""
        error = held_error(self.item) if error is None else error
        self._has_raised = error is not None
        if self.run and self._is_decisive(self.run, when, has_passed=error is None):
            self._decide(self.run, error)

    def _is_decisive(self, run: Run, when: str | None, has_passed: bool) -> bool:
        """Whether a result bears on the verdict: the body's does, and any that is not a pass.

        A teardown's counts only if the run had passed until then. It may have caught a refusal.
        """
        if when == "call" and self.phase != "call":
            return True
        if when != "teardown":
            return not has_passed
        return run.outcome == "passed" and (not has_passed or run.was_refused())

    def judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Amend a report that has just been made, by what leased has done to the test."""
        run = self.run
        is_subtest = self.phase == "call"
        self._judged.append(report)
        if not run and self._refusal and not self._refusal_skips and hasattr(report, "wasxfail"):
            report.outcome = "failed"  # a refusal is not the failure that xfail expects
            del report.wasxfail
        if run and self._is_decisive(run, report.when, report.passed):
            # `end_phase` has not seen a subtest's failure, nor one that a plugin has made.
            if is_subtest or (report.failed and not self._has_raised):
                error = call.excinfo.value if call.excinfo else None
                self._decide(run, error or AssertionError(report.longreprtext))
            self._amend(run, report)
        if self.cancellation and not is_subtest:
            self._fail_as_cancelled(report)
        if run and report.when == "call" and report.passed and not (is_subtest or run.rerun):
            self._check_size(run, report)
            if self._tenant.is_forked:  # the report is all that reaches the parent
                vars(report)[_FORKED] = run.measure().peak_bytes is not None
            elif len(self._runs) > 1:
                run.needs = self._needs_from_now_on(run)
        if run:
            run.note(report)
        if report.when == "teardown" and getattr(self.item.config.option, "xmlpath", None):
            if run and not run.rerun:
                report.user_properties += per_test.junit_properties(run)
                self._note_growth(run)
            report.user_properties += [("leased_event", event) for event in self.events]

    def _fail_as_cancelled(self, report: pytest.TestReport) -> None:
        """Fail the report, even if the test caught the cancellation's error or expected one."""
        self.events.append(f"ended: {self.cancellation}")
        if self.cancellation not in report.longreprtext or not report.failed:
            _fail(report, f"leased: {self.cancellation}")
        self.cancellation = ""

    def _note_growth(self, run: Run) -> None:
        if run.has_grown:
            waited = format_duration(run.growth_wait_seconds)
            self.events.append(
                f"asked to grow beyond {run.lease_text()}, and waited {waited} for that"
            )

    def judge_forked(self, report: pytest.TestReport) -> bool:
        """Judge a report that `judge` never saw: a forked child's arrives only as it is logged.

        Returns whether the report is known to be such a child's.
        """
        is_forked = _FORKED in vars(report)
        if self.run and not any(report is judged for judged in self._judged):
            is_checked = vars(report).pop(_FORKED, False)
            if kind_of(report) == "call" and report.passed and not is_checked:
                self._check_size(self.run, report)
            self.run.note(report)
        return is_forked

    def _check_size(self, run: Run, report: pytest.TestReport) -> None:
        if failure := size_checks.check(run, self._options.limit):
            _fail(report, failure)

    def _decide(self, run: Run, error: BaseException | None) -> None:
        """Settle whether the run is discarded, together with the other ranks if there are any."""
        leasing = self._tenant.leasing
        # Ranks must all vote at one point of a run, and once.
        if run.rerun or (leasing.has_ranks and (self._has_voted or self.phase == "call")):
            return
        self._has_voted = True
        has_failed = error is not None and not is_skip(error)
        leasing.meet(AFTER_FAILURE_SECONDS if has_failed else None)
        run.rerun = leasing.agree(self._request_rerun(run, error))
        if run.rerun:
            self._filter = self._filter or ReportFilter(self.item.config, self.logged)
            self._filter.start_discarding()
            quoted = "" if error is None else bugs.quote(error)
            self._first_error = self._first_error or quoted
            self._note_growth(run)
            self.events.append(f"run again, since it lacked {run.rerun.lacked}. {quoted}".strip())

    def _request_rerun(self, run: Run, error: BaseException | None) -> Rerun | None:
        """Return the rerun that this process wants. If one is due but impossible, set `denial`."""
        leasing = self._tenant.leasing
        lack = shortage.find(run, error, self._options.wordings)
        in_doubt = bool(lack) and not self._tenant.is_forked
        # Ranks all take this step, in doubt or not.
        usage = leasing.measure_if_in_doubt(run.activity, in_doubt)
        if is_skip(error) and not lack and self._stopped_short(run):
            self.denial = Refusal(message="Its second run skipped itself without trying again.")
        if self.cancellation or not lack:
            return None
        denial = usage.denial if lack.cause is Cause.REFUSED else None
        has_waited_out = denial and denial.cause == "timeout" and not self._is_hurried
        is_over = has_waited_out or (denial and denial.cause == "cancelled")
        may_repeat = in_doubt and leasing.can_repeat and not (run.is_final or is_over)
        if denial:
            self.events.append(f"refused a growth: {denial.message}")
        rerun = another_run(lack, self.asked, run.grant, usage, len(self._runs))
        if may_repeat and rerun:
            return rerun
        if lack.cause is Cause.REFUSED and self._tenant.page:
            self.denial = denial or Refusal(message="See its log for the cause.")
        elif rerun and is_skip(error):
            self.denial = Refusal(message="It skipped itself, and could not be run again.")
        return None

    def _stopped_short(self, run: Run) -> bool:
        """Whether a second run never came to what the first was refused. A cached probe does that."""
        first = self._runs[0].rerun
        if not (first and first.cause is Cause.REFUSED and self._tenant.page):
            return False
        peak_bytes = max((held.peak_bytes for held in run.activity().held), default=0)
        has_tried = peak_bytes + TOLERANCE_BYTES >= (first.demand.memory_bytes or 0)
        return not (has_tried or run.refusers())

    def _amend(self, run: Run, report: pytest.TestReport) -> None:
        """Make the report tell what leased has done to the run."""
        if run.rerun:
            if not (self._discarded_failure or report.passed):
                self._discarded_failure = report.longreprtext
            vars(report).setdefault("wasxfail", _DISCARDED)  # or pytest-rerunfailures would try it
        elif self.denial:  # leased has harmed this run, so it must not count as a pass or a skip
            _fail(report, f"leased: the test was refused memory. {_with_remedy(self.denial)}")
        elif note := size_checks.cap_note(run):
            if self._tenant.page or not report.passed:
                _fail(report, f"leased: {note}")
        elif self._discarded_failure and not report.passed:
            # The discarded run may have changed a parameter or a global, and so have caused this.
            rerun = self._runs[0].rerun
            title = f"leased: an earlier run lacked {rerun.lacked if rerun else 'memory'}"
            report.sections.append((title, self._discarded_failure))

    def _needs_from_now_on(self, run: Run) -> str:
        """After a rerun has passed, say what the test needs besides a size: one of `terms.NEEDS`."""
        first, rerun = self._runs[0], self._runs[-2].rerun
        if not rerun or rerun.cause in (Cause.REFUSED, Cause.WAITED):
            return ""
        if rerun.cause is Cause.PORT:
            return "port"
        if first.grant.exclusive and not rerun.demand.alone:  # it had a whole card already
            return ""
        if first.was_outgrown(run.measure()):
            # The larger size is learned. But without the meter, a declared one would stay too small.
            return "card" if first.is_declared and not self._tenant.page else ""
        if rerun.cause is Cause.RAN_OUT:  # within its lease, so a neighbour took the memory
            return ""
        return "alone" if rerun.demand.alone else "card"

    def is_size_unreliable(self) -> bool:
        """Whether the latest run says nothing of the test's size."""
        option = vars(self.item.config.option).get
        if option("usepdb") or option("setuponly"):
            return True
        last = self._runs[-1]
        if last.has_waited_for_lock or (last.rerun and last.rerun.cause is Cause.PORT):
            return True
        # A rerun may have tripped over what the first run left, before it took any memory.
        return len(self._runs) > 1 and last.outcome != "passed"

    def discard_run(self) -> Run | None:
        """Drop the latest run, if any, and return it. Plugins see reports again from here on."""
        discarded, self.run = self.run, None
        if self._filter:
            self._filter.stop_discarding()
        return discarded

    def restore_item(self) -> None:
        self._saved_item.restore()

    def conclude(self, usage: Usage) -> None:
        per_test.conclude(self._summary, self._runs, usage, self._first_error)

    def close(self) -> None:
        if self._filter:
            self._filter.remove()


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
