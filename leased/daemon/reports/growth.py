"""The tests whose peak has risen, and stayed there."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from leased.daemon.users import user_name
from leased.protocol import ReportGrowth
from leased.units import MIB

LEAST_RATIO, LEAST_BYTES = 1.1, 64 * MIB
LISTED = 50
SETTLED_COMMITS = 3  # at one size, after which an earlier, larger one no longer counts
TRUNKS = "main", "master"


class Run(NamedTuple):
    at: float
    peak_bytes: int
    commit: str
    pull_request: str
    branch: str
    is_wanted: bool


def grown(database: Connection, start: float, wanted: str) -> list[ReportGrowth]:
    """Since `start`, and up to each test's last run for which the SQL `wanted` holds."""
    passed = "outcome = 'passed' AND peak_bytes IS NOT NULL AND is_shown"
    sql = f"""
        SELECT uid, project, name, ended, peak_bytes, coalesce(nullif(commit_id, 'HEAD'), ''),
            coalesce(pull_request, ''), coalesce(branch, ''), {wanted}
        FROM past LEFT JOIN origins ON origins.id = origin
        WHERE {passed} AND (uid, project, name) IN (
            SELECT uid, project, name FROM past WHERE {passed} GROUP BY uid, project, name
            HAVING max({wanted}) AND max(peak_bytes) - min(peak_bytes) > {LEAST_BYTES})
        ORDER BY uid, project, name, past.id"""
    found = []
    for (uid, project, name), rows in itertools.groupby(database.execute(sql), lambda r: r[:3]):
        if rise := rise_in(line_of([Run(*row[3:]) for row in rows]), start):
            before, first, after = rise
            found.append(ReportGrowth(
                project=project, name=name, before_bytes=before, after_bytes=after,
                commit=first.commit, at=first.at, user=user_name(uid),
            ))  # fmt: skip
    return sorted(found, key=lambda test: test.before_bytes - test.after_bytes)[:LISTED]


def line_of(runs: list[Run]) -> list[Run]:
    """The runs that led to the last one wanted: the trunk's, then its branch's or pull request's."""
    while not runs[-1].is_wanted:
        runs.pop()
    pull, branch = runs[-1].pull_request, runs[-1].branch
    pushed = [run for run in runs if not run.pull_request]
    uses = Counter(run.branch for run in pushed)
    trunk = max(
        uses, key=lambda name: (name.removeprefix("origin/") in TRUNKS, uses[name]), default=""
    )
    base = [run for run in pushed if run.branch == trunk]
    if pull:  # which is tested together with the latest trunk
        base = base or [run for run in runs if run.pull_request != pull]
        return base + [run for run in runs if run.pull_request == pull]
    own = [run for run in pushed if run.branch == branch]
    return [run for run in base if run.at < own[0].at] + own


def _by_commit(runs: Sequence[Run]) -> Iterator[Run]:
    """The legs of a matrix share a commit, and the largest counts."""
    commits: dict[object, Run] = {}
    for number, run in enumerate(runs):
        first = commits.setdefault(run.commit or number, run)
        commits[run.commit or number] = first._replace(
            peak_bytes=max(first.peak_bytes, run.peak_bytes)
        )
    return iter(commits.values())


def rise_in(runs: Sequence[Run], start: float) -> tuple[int, Run, int] | None:
    """The size before, the first run well above that, and the size now.

    Every run since that first one must be well above it too, so that a noisy test stays out.
    """
    series = list(_by_commit(runs))
    peaks = [run.peak_bytes for run in series]
    highest = list(itertools.accumulate(peaks, max))
    lowest_from = list(itertools.accumulate(reversed(peaks), min))[::-1]
    for split in range(1, len(series)):
        before = highest[split - 1]
        if SETTLED_COMMITS <= split <= len(peaks) - SETTLED_COMMITS:
            before = max(peaks[split - SETTLED_COMMITS : split])
        threshold = max(before * LEAST_RATIO, before + LEAST_BYTES)
        if series[split].at >= start and lowest_from[split] > before and peaks[-1] > threshold:
            first = next(at for at in range(split, len(peaks)) if peaks[at] > threshold)
            if lowest_from[first] > threshold:
                return before, series[first], peaks[-1]
    return None
