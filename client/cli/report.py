"""`leasectl report` as tables, for the terminal and for the page."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from leased.client.cli import output
from leased.protocol import Report, ReportGroup, ReportTest
from leased.structs import to_json
from leased.text import plural
from leased.units import format_duration, format_size


class Section(NamedTuple):
    title: str
    heading: str  # as `output.table` takes it
    rows: list[list[str]]


def period(report: Report) -> str:
    start, end = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) for at in (report.start, report.end)
    )
    return f"{plural(report.requests, 'request')} from {start} to {end}"


def sections(report: Report) -> list[Section]:
    groups = ">REQUESTS,>PASSED,>MEDIAN WAIT,>P95 WAIT,GPUS,"
    cards = [
        [
            str(card.index),
            _percent(card.leased_share),
            _percent(card.used_share),
            card.name,
        ]
        for card in report.cards
    ]
    return [
        Section("Cards: share of memory and time", ">CARD,>LEASED,>USED,NAME", cards),
        Section("By project", groups + "PROJECT", _groups(report.projects)),
        Section("By CI job", groups + "JOB", _groups(report.jobs)),
        Section("Largest tests", ">PEAK,>LEASE,>RUNS,TEST", _tests(report.largest)),
        Section(
            "Declared far above real use", ">PEAK,>DECLARED,>RUNS,TEST", _tests(report.oversized)
        ),
        Section("Overruns", ">PEAK,>LEASE,>TIMES,TEST", _tests(report.overruns)),
    ]


def show(report: Report) -> None:
    console = output.console()
    console.print(output.line(period(report)))
    for title, heading, rows in sections(report):
        console.print()
        console.print(output.line(title if rows else f"{title}: none", "bold"))
        for line in output.table(heading, rows, console.width) if rows else ():
            console.print(line, soft_wrap=True)


def as_json(report: Report) -> str:
    fields = json.loads(to_json(report))
    for card in fields["cards"]:
        card.pop("blocks")
    return json.dumps(fields, indent=2)


def _groups(groups: Sequence[ReportGroup]) -> list[list[str]]:
    return [
        [
            f"{group.requests:,}",
            _percent(group.success_rate),
            format_duration(group.wait_median_seconds),
            format_duration(group.wait_p95_seconds),
            "multi" if group.multi_gpu else "single",
            group.name,
        ]
        for group in groups
    ]


def _tests(tests: Sequence[ReportTest]) -> list[list[str]]:
    return [
        [
            format_size(test.peak_bytes),
            format_size(test.memory_bytes),
            f"{test.runs:,}",
            f"{test.name} ({test.project})",
        ]
        for test in tests
    ]


def _percent(share: float | None) -> str:
    if share is None:
        return "?"
    return "99.9%" if 0.999 < share < 1 else f"{share:.1%}"  # one failure must show
