"""What is said of one test: its warnings, its JUnit properties, and its line in `--leased-report`."""

import warnings

import pytest

from leased.client.plugin.judge.verdict import Cause
from leased.client.plugin.report.summary import LargeTest, Summary, marker_for
from leased.client.plugin.run.single_run import Run
from leased.protocol import Usage


def conclude(summary: Summary, runs: list[Run], usage: Usage, first_error: str) -> None:
    """Warn of a finished test's second run or overrun, and count it. `usage` is its last run's."""
    first, last = runs[0], runs[-1]
    item = last.item
    if first is not last and first.rerun:
        summary.counts["reruns"] += 1
        if first.rerun.cause is Cause.REFUSED:
            text = f"the test lacked GPU memory with {first.lease_text()}, and was run again."
            warn(item, text + _remedy(last, usage))
        elif last.outcome == "passed":
            text = "the test did not pass beside others, and was run again."
            if first_error:
                text += f" The first error was {first_error}."
            if first.was_outgrown(usage):
                text += _remedy(last, usage)
            warn(item, text)
    elif usage.overrun:
        warn(item, f"the test {usage.overrun}.{_remedy(last, usage)}")
    if last.is_unchecked:
        warn(item, "the test could not be measured, so its size was not checked.")
    if summary.threshold:
        peak = last.reported_peak(usage)
        if peak is None:
            summary.counts["unmeasured"] += 1
        elif last.exceeds(peak, summary.threshold):
            large = LargeTest(peak, last.waited_seconds, item.nodeid, marker_for(usage))
            summary.large.append(large)


def _remedy(run: Run, usage: Usage) -> str:
    return f" Declare {marker_for(usage)}" if run.declares_size and usage.peak_bytes else ""


def junit_properties(run: Run) -> list[tuple[str, object]]:
    """Measure a run whose teardown has ended, for JUnit XML."""
    peak = run.reported_peak(run.measure(is_over=True))
    return [
        ("leased_size_bytes", run.grant.memory_bytes),
        ("leased_peak_bytes", "unknown" if peak is None else peak),
        ("leased_wait_seconds", round(run.waited_seconds, 3)),
    ]


def warn(item: pytest.Item, text: str) -> None:
    """Add to pytest's summary of warnings. Nothing is raised, so `-W error` changes no outcome."""
    path, line, _ = item.location
    category = pytest.PytestWarning
    message = warnings.WarningMessage(category(f"leased: {text}"), category, path, (line or 0) + 1)
    details = {
        "warning_message": message,
        "when": "runtest",
        "nodeid": item.nodeid,
        "location": None,
    }
    item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
