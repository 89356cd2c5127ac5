"""`--leased-grown`: this job's tests whose size has grown, in its summary and in GitHub's."""

import os
from collections.abc import Sequence
from html import escape
from typing import Any

from leased.client.plugin import bugs
from leased.client.tenant import Tenant
from leased.errors import LeasedError
from leased.protocol import Report, ReportCall, ReportGrowth
from leased.text import COMMIT_DIGITS, plural, printable
from leased.units import format_size

SINCE_SECONDS = 7 * 86400  # growth counts as news for a week


@bugs.caught_in_hooks
class GrownTests:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        try:
            call = ReportCall(since_seconds=SINCE_SECONDS, own_growth=True)
            report = self._tenant.link.ask(call, Report)
            terminalreporter.section(f"leased: {_title(report.grown)}")
            for before, after, commit, name in map(_cells, report.grown):
                terminalreporter.write_line(
                    printable(f"{before:>9} -> {after:<9} {commit:<12} {name}")
                )
            if report.grown and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
                with open(path, "a", encoding="utf-8") as summary:
                    summary.write(_as_html(report.grown))
        except (LeasedError, OSError) as error:
            terminalreporter.write_line(printable(f"leased: --leased-grown: {error}"), yellow=True)


def _title(grown: Sequence[ReportGrowth]) -> str:
    return f"GPU memory has grown in {plural(len(grown), 'test')}"


def _cells(test: ReportGrowth) -> tuple[str, str, str, str]:
    """A row's size before, size after, first commit and test."""
    return (
        format_size(test.before_bytes),
        format_size(test.after_bytes),
        test.commit[:COMMIT_DIGITS],
        test.name,
    )


def _as_html(grown: Sequence[ReportGrowth]) -> str:
    """Make GitHub's table. Markdown is not read inside a block of HTML, so names stay text."""
    rows = ["<tr><th>Before</th><th>After</th><th>First commit</th><th>Test</th></tr>"]
    for test in grown:
        cells = (f"<td><code>{escape(printable(cell))}</code></td>" for cell in _cells(test))
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join(["", f"### {_title(grown)}", "", "<table>", *rows, "</table>", "", ""])
