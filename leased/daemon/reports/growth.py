"""Find the tests whose peak has risen, and stayed there."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from leased.daemon.reports.totals import TestTotals, Totals
from leased.daemon.reports.views import HAS_PASSED, Scope
from leased.daemon.users import user_name
from leased.protocol import ReportGrowth
from leased.units import MIB

# A rise must pass both, or it may be only the allocator's rounding.
LEAST_RATIO, LEAST_BYTES = 1.1, 64 * MIB
LISTED = 50  # one change can grow every test of a suite
SETTLED_COMMITS = 3  # at one size, after which an earlier, larger one no longer counts
TRUNKS = "main", "master"


class Source(NamedTuple):
    """The code that a run tested. Whatever CI did not say is empty."""

    commit: str = ""
    pull_request: str = ""
    branch: str = ""
    run_id: str = ""


class Rise(NamedTuple):
    before_bytes: int
    after_bytes: int
    first_run: int  # the number of the first run that was well above `before_bytes`


def select_tests(database: Connection, scope: Scope, condition: str) -> list[TestTotals]:
    """Read each test's passes up to its last that meets an SQL condition, if it has one."""
    database.execute(
        "CREATE TEMP TABLE last_runs (uid, project, name, id, PRIMARY KEY (name, project, uid))"
    )
    database.execute(
        f"""INSERT INTO last_runs SELECT uid, project, name, max(id) FROM past
        WHERE {condition} AND {HAS_PASSED} AND is_shown
        GROUP BY name, project, uid"""
    )
    totals = Totals(database, scope)
    totals.add_passes(  # without each +, SQLite would not use the primary key
        """id <= (SELECT id FROM last_runs
        WHERE (name, project, uid) = (+history.name, +history.project, +history.uid))"""
    )
    return totals.tests()


def grown(database: Connection, tests: Iterable[TestTotals], start: float) -> list[ReportGrowth]:
    """List the tests that have grown most since `start`."""
    sources: dict[int, Source] = defaultdict(Source)
    sql = "SELECT id, commit_id, pull_request, branch, run_id FROM origins"
    for origin, commit, *others in database.execute(sql):
        sources[origin] = Source("" if commit == "HEAD" else commit, *others)
    found = []
    for test in sorted(tests, key=lambda test: (test.uid, test.project, test.name)):
        if not test.packed_passes:
            continue
        times, peaks, origins = zip(*test.passes(), strict=True)
        if max(peaks) - min(peaks) <= LEAST_BYTES:  # as with most tests
            continue
        if rise := rise_in(peaks, times, [sources[origin] for origin in origins], start):
            growth = ReportGrowth(
                user=user_name(test.uid),
                project=test.project,
                name=test.name,
                before_bytes=rise.before_bytes,
                after_bytes=rise.after_bytes,
                commit=sources[origins[rise.first_run]].commit,
                at=times[rise.first_run],
            )
            found.append(growth)
    return sorted(found, key=lambda test: test.before_bytes - test.after_bytes)[:LISTED]


def rise_in(
    run_peaks: Sequence[int], times: Sequence[float], sources: Sequence[Source], start: float
) -> Rise | None:
    """Find a test's first lasting rise since `start`, given the peak, time and source of each run.

    Every commit since the first that is well above the earlier size must be well above it too, so
    that a noisy test stays out.
    """
    # The legs of a matrix share a commit or a CI run, and the largest counts.
    by_commit: dict[str | int, int] = {}
    first_runs = []
    for run in _runs_leading_to_last(sources):
        commit = sources[run].commit or sources[run].run_id or run
        if commit not in by_commit:
            by_commit[commit] = run_peaks[run]
            first_runs.append(run)
        elif run_peaks[run] > by_commit[commit]:
            by_commit[commit] = run_peaks[run]
    peaks = list(by_commit.values())
    for split, lowest_after in _steps_up(peaks):
        is_settled = SETTLED_COMMITS <= split <= len(peaks) - SETTLED_COMMITS
        before = max(peaks[split - SETTLED_COMMITS : split] if is_settled else peaks[:split])
        threshold = max(before * LEAST_RATIO, before + LEAST_BYTES)
        if times[first_runs[split]] >= start and lowest_after > before and peaks[-1] > threshold:
            first = next(n for n in range(split, len(peaks)) if peaks[n] > threshold)
            if min(peaks[first:]) > threshold:
                return Rise(before, peaks[-1], first_runs[first])
    return None


def _steps_up(peaks: Sequence[int]) -> list[tuple[int, int]]:
    """List each index from which all peaks are above the one before it, with the lowest of those."""
    steps, lowest = [], peaks[-1]
    for index in range(len(peaks) - 1, 0, -1):
        if peaks[index - 1] < lowest:
            steps.append((index, lowest))
            lowest = peaks[index - 1]
    return steps[::-1]


def _runs_leading_to_last(sources: Sequence[Source]) -> list[int]:
    """Pick the trunk's runs, and then those of the last run's branch or pull request, by number."""
    last = sources[-1]
    pushed: dict[str, list[int]] = defaultdict(list)  # by branch
    for run, source in enumerate(sources):
        if not source.pull_request:
            pushed[source.branch].append(run)
    trunk = max(
        pushed,
        key=lambda branch: (branch.removeprefix("origin/") in TRUNKS, len(pushed[branch])),
        default="",
    )
    if last.pull_request:  # which is tested together with the latest trunk
        pulls = list(enumerate(source.pull_request for source in sources))
        base = pushed[trunk] or [run for run, pull in pulls if pull != last.pull_request]
        return base + [run for run, pull in pulls if pull == last.pull_request]
    own = pushed[last.branch]
    return own if last.branch == trunk else [run for run in pushed[trunk] if run < own[0]] + own
