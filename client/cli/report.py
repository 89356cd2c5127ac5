"""Lay out `leasectl report` as tables, for the terminal and for the page."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from leased.client.cli import output
from leased.protocol import (
    Origin,
    Report,
    ReportAccount,
    ReportForecast,
    ReportGroup,
    ReportGrowth,
    ReportRun,
    ReportRunDetail,
    ReportRunHolder,
    ReportTest,
    ReportWhatIf,
)
from leased.structs import to_json
from leased.text import COMMIT_DIGITS, card_label, plural
from leased.units import format_duration, format_size

HIDDEN = "(not shown)"
Row = TypeVar(
    "Row",
    ReportAccount,
    ReportForecast,
    ReportGroup,
    ReportGrowth,
    ReportRun,
    ReportRunHolder,
    ReportTest,
)


class Owner(NamedTuple):
    """A name in the report, and whose it is."""

    name: str
    project: str
    user: str


class Section(NamedTuple):
    """One table."""

    title: str
    heading: str  # as `output.table` takes it
    rows: list[list[str]]
    links: Sequence[str] = ()  # for each row's last cell


def period(report: Report) -> str:
    start, end = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) for at in (report.start, report.end)
    )
    return f"{plural(report.requests, 'request')} from {start} to {end}"


def sections(report: Report) -> list[Section]:
    """Choose the tables to show. `--run` and `--what-if` get only their own; the JSON has all."""
    asked = _what_if(report.what_if) if report.what_if else []
    if report.run:
        return [_runs("Run", report.runs), *_run(report.run), _grown(report), *asked]
    return asked or _overview(report)


def _overview(report: Report) -> list[Section]:
    groups = ">REQUESTS,>PASSED,>MEDIAN WAIT,>P95 WAIT,GPUS,"
    hours = ">TOTAL,>LEASED,>RESIDENT,"
    cards = [
        [
            card_label(card.index, card.slice),
            _percent(card.leased_share),
            _percent(card.used_share),
            _percent(card.resident_share),
            _percent(card.outside_share),
            card.name,
        ]
        for card in report.cards
    ]
    return [
        Section(
            "Cards: share of memory and time", ">CARD,>LEASED,>USED,>RESIDENT,>OUTSIDE,NAME", cards
        ),
        Section("GiB-hours by user", hours + "USER", _accounts(report.user_accounts)),
        Section("GiB-hours by project", hours + "PROJECT", _accounts(report.project_accounts)),
        Section("GiB-hours by CI job", hours + "JOB", _accounts(report.job_accounts)),
        Section("Waits by project", groups + "PROJECT", _groups(report.projects)),
        Section("Waits by CI job", groups + "JOB", _groups(report.jobs)),
        _runs("Latest CI runs", report.runs),
        _grown(report),
        Section("Largest tests", ">PEAK,>LEASE,>RUNS,TEST", _tests(report.largest)),
        Section(
            "Declared far above real use", ">PEAK,>DECLARED,>RUNS,TEST", _tests(report.oversized)
        ),
        Section("Overruns", ">PEAK,>LEASE,>TIMES,TEST", _tests(report.overruns)),
    ]


def show(report: Report) -> None:
    console = output.console()
    console.print(output.line(period(report)))
    for title, heading, rows, links in sections(report):
        console.print()
        console.print(output.line(title if rows else f"{title}: none", "bold"))
        for line in output.table(heading, rows, console.width, links) if rows else ():
            console.print(line, soft_wrap=True)


def as_json(report: Report) -> str:
    fields = json.loads(to_json(report))
    for card in fields["cards"]:
        del card["blocks"], card["columns"]
    return json.dumps(fields, indent=2)


def labels(owners: Iterable[Owner]) -> dict[Owner, str]:
    """Label each owner by its name, adding the project or user where that tells equal names apart."""
    alike: dict[str, set[Owner]] = defaultdict(set)
    for owner in owners:
        alike[owner.name].add(owner)
    found = {}
    for name, equals in alike.items():
        differing = [f for f in ("project", "user") if len({getattr(o, f) for o in equals}) > 1]
        for owner in equals:
            notes = ", ".join(getattr(owner, field) for field in differing)
            found[owner] = f"{name} ({notes})" if notes else name
    return found


def _labelled(
    rows: Sequence[Row], name: Callable[[Any], str] = lambda row: row.name
) -> list[tuple[Row, str]]:
    owners = [Owner(name(row), row.project, row.user) for row in rows]
    found = labels(owners)
    return [(row, found[owner]) for row, owner in zip(rows, owners, strict=True)]


def _accounts(accounts: Sequence[ReportAccount]) -> list[list[str]]:
    return [
        [*map(_hours, (a.gib_hours, a.leased_gib_hours, a.resident_gib_hours)), label]
        for a, label in _labelled(accounts)
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.{1 if hours >= 1 else 3}f}"


def _runs(title: str, runs: Sequence[ReportRun]) -> Section:
    rows, links = [], []
    for run, label in _labelled(runs, lambda run: run.origin.run_id):
        origin = run.origin or Origin()
        branch = f"{origin.branch} #{origin.pull_request}" if origin.pull_request else origin.branch
        took, waited = format_duration(run.end - run.start), format_duration(run.waited_seconds)
        rows.append(
            [
                took,
                waited,
                _hours(run.leased_gib_hours),
                origin.commit[:COMMIT_DIGITS],
                branch,
                label,
            ]
        )
        links.append(origin.link)
    return Section(title, ">TOOK,>WAITED,>GIB-HOURS,COMMIT,BRANCH,RUN", rows, links)


def _run(run: ReportRunDetail) -> list[Section]:
    jobs = [
        [
            format_duration(job.seconds),
            str(job.processes),
            *map(format_duration, (job.waited_seconds, job.leased_seconds, job.other_seconds)),
            job.name,
        ]
        for job in run.jobs
    ]
    what = {"resident": "kept between tests", "outside": "processes outside leased"}
    holders = [
        [
            format_duration(h.waited_seconds),
            h.user,
            h.run_id,
            label,
            what.get(h.kind, h.name or HIDDEN),
        ]
        for h, label in _labelled(run.holders, lambda holder: holder.job)
    ]
    waits = [[format_duration(w.waited_seconds), w.job, w.name] for w in run.longest_waits]
    return [
        Section(
            "Where its processes' time went", ">TOOK,>PROCESSES,>WAITING,>LEASED,>OTHER,JOB", jobs
        ),
        Section("Who held the memory while it waited", ">WAIT,USER,RUN,JOB,MOSTLY FOR", holders),
        Section("Longest waits", ">WAIT,JOB,TEST", waits),
    ]


def _grown(report: Report) -> Section:
    rows = [
        [
            format_size(test.before_bytes),
            format_size(test.after_bytes),
            test.commit[:COMMIT_DIGITS] or time.strftime("%Y-%m-%d", time.localtime(test.at)),
            label,
        ]
        for test, label in _labelled(report.grown, _with_project)
    ]
    return Section("Grown", ">BEFORE,>AFTER,SINCE,TEST", rows)


def _what_if(found: ReportWhatIf) -> list[Section]:
    def rows(forecast: ReportForecast) -> list[list[str]]:
        timings = {
            "as it ran": forecast.recorded,
            "replay: this host": forecast.replayed,
            f"replay: {found.cards}": forecast.forecast,
        }
        return [
            [
                "-" if t.job_seconds is None else format_duration(t.job_seconds),
                format_duration(t.wait_median_seconds),
                format_duration(t.wait_p95_seconds),
                format_duration(t.waited_seconds),
                f"{t.refused:,}",
                f"{label}: those would not run" if t.job_seconds is None else label,
            ]
            for label, t in timings.items()
            if t and forecast.runs
        ]

    heading = ">JOB TIME,>MEDIAN WAIT,>P95 WAIT,>ALL WAITS,>REFUSED,HOW"
    title = f"What if: {plural(found.leases, 'lease')}"
    if found.left_out:
        title += f", and {found.left_out:,} refused or older ones left out"
    each = found.jobs if len(found.jobs) > 1 else ()
    return [
        Section(title, heading, rows(found.overall or ReportForecast())),
        *(
            Section(f"{label}, {plural(job.runs, 'run')}", heading, rows(job))
            for job, label in _labelled(each)
        ),
    ]


def _groups(groups: Sequence[ReportGroup]) -> list[list[str]]:
    return [
        [
            f"{group.requests:,}",
            _percent(group.success_rate),
            format_duration(group.wait_median_seconds),
            format_duration(group.wait_p95_seconds),
            "multi" if group.multi_gpu else "single",
            label,
        ]
        for group, label in _labelled(groups)
    ]


def _tests(tests: Sequence[ReportTest]) -> list[list[str]]:
    return [
        [format_size(test.peak_bytes), format_size(test.memory_bytes), f"{test.runs:,}", label]
        for test, label in _labelled(tests, _with_project)
    ]


def _with_project(test: ReportTest | ReportGrowth) -> str:
    return f"{test.name} ({test.project})"


def _percent(share: float | None) -> str:
    if share is None:
        return "?"
    return "99.9%" if 0.999 < share < 1 else f"{share:.1%}"  # 100.0% would hide a failure
