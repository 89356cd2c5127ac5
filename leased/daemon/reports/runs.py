"""List the latest CI runs, and say where one run's time went."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

from leased.daemon.reports import GROUPS_LISTED, ROWS_LISTED, usage, views
from leased.daemon.reports.totals import Group
from leased.daemon.users import user_name
from leased.errors import BadInput
from leased.protocol import (
    Origin,
    ReportRun,
    ReportRunDetail,
    ReportRunHolder,
    ReportRunJob,
    ReportRunWait,
)

RUNS_LISTED = 20  # the latest, which fill a screen. `--run` finds any other
LEAST_WAIT_SECONDS = 0.1  # a shorter wait is only the round trip to the daemon
LEAST_SHARE_SECONDS = 0.05  # a smaller share of a wait would be shown as 0s
OF_RUN = "(uid, project, origin) IN chosen"
_ASKED = "ended - seconds - waited"
# Equal ids are one run only for one user, and with one link. Without a link, only in one project.
_RUN = "uid, run_id COLLATE NOCASE, CASE link WHEN '' THEN project ELSE link END"


def select_run(database: Connection, run_id: str) -> tuple[float, float]:
    """Make the condition `OF_RUN` stand for this run, and return the run's start and end."""
    of_id = "FROM ever JOIN origins ON origins.id = origin WHERE run_id = ? COLLATE NOCASE"
    sql = f"SELECT uid, min(project), min({_ASKED}), max(ended) {of_id} GROUP BY {_RUN}"
    if not (found := database.execute(sql, [run_id]).fetchall()):
        raise BadInput(
            f"this host has no lease of run {run_id!r} that you may see: `leasectl report` lists the latest"
        )
    if len(found) > 1:
        owners = ", ".join(
            f"{project} ({user_name(uid)})" for uid, project, _, _ in found[:ROWS_LISTED]
        )
        raise BadInput(f"run {run_id!r} is there for {owners}: add --project or --user")
    database.execute(
        f"CREATE TEMP TABLE chosen AS SELECT DISTINCT uid, project, origin {of_id}", [run_id]
    )
    [(_, _, start, end)] = found
    return start, end


def latest(database: Connection, groups: Iterable[Group], condition: str) -> list[ReportRun]:
    """List the runs that ended last, of those that meet an SQL condition."""
    database.execute(
        "CREATE TEMP TABLE parts (uid, project, origin, asked, ended, requests, waited, area)"
    )
    database.executemany(
        "INSERT INTO parts VALUES (:uid, :project, :origin, :asked, :ended, :requests, :waited, :area)",
        (
            {
                "uid": group.uid,
                "project": group.project,
                "origin": group.origin,
                "asked": group.first_asked_at,
                "ended": group.last_ended_at,
                "requests": len(group.waits),
                "waited": sum(group.waits),
                "area": group.leased_area * group.card_count,
            }
            for group in groups
            if group.origin
        ),
    )
    sql = f"""
        SELECT uid, min(project) AS project, run_id, max(commit_id) AS commit_id,
            max(branch) AS branch, max(pull_request) AS pull_request, max(link) AS link,
            min(asked) AS first, max(ended) AS last, sum(requests) AS requests,
            total(waited) AS waited, total(area) AS area
        FROM parts JOIN origins ON origins.id = origin
        WHERE {condition} AND run_id != '' GROUP BY {_RUN} ORDER BY last DESC LIMIT {RUNS_LISTED}"""
    return [
        ReportRun(
            origin=Origin(
                run_id=row["run_id"],
                commit=row["commit_id"],
                branch=row["branch"],
                pull_request=row["pull_request"],
                link=row["link"],
            ),
            start=row["first"],
            end=row["last"],
            requests=row["requests"],
            waited_seconds=row["waited"],
            leased_gib_hours=row["area"] / usage.GIB_HOUR,
            user=user_name(row["uid"]),
            project=row["project"],
        )
        for row in views.named_rows(database, sql)
    ]


def detail(database: Connection) -> ReportRunDetail:
    """Say where the selected run's time went."""
    sql = f"""
        SELECT job, name, waited FROM leases WHERE {OF_RUN} AND waited >= {LEAST_WAIT_SECONDS}
        ORDER BY waited DESC LIMIT {ROWS_LISTED}"""
    waits = [
        ReportRunWait(job=job, name=name, waited_seconds=waited)
        for job, name, waited in database.execute(sql)
    ]
    return ReportRunDetail(
        jobs=list(_jobs(database)), longest_waits=waits, holders=_holders(database)
    )


def _jobs(database: Connection) -> Iterable[ReportRunJob]:
    sql = f"""
        SELECT job, max(ended) - min({_ASKED}), max(max(workers), count(DISTINCT tenant)),
            total(waited), total(seconds)
        FROM leases WHERE {OF_RUN} GROUP BY job_number ORDER BY min({_ASKED})
        LIMIT {GROUPS_LISTED}"""
    for name, seconds, processes, waited, leased in database.execute(sql):
        yield ReportRunJob(
            name=name,
            seconds=seconds,
            processes=processes,
            waited_seconds=waited,
            leased_seconds=leased,
            other_seconds=max(seconds * processes - waited - leased, 0),
        )


class _Waits:
    """A run's waits for one card. A wait for several cards counts in equal parts on each."""

    def __init__(self, changes: list[tuple[float, float]]) -> None:
        """Each change is a moment, and how many more waited from then on."""
        changes = sorted(changes)
        self._times = [at for at, _ in changes]
        self._waiting = list(itertools.accumulate(change for _, change in changes))
        spans = zip(itertools.pairwise(self._times), self._waiting, strict=False)
        self._so_far = [0.0, *itertools.accumulate((b - a) * count for (a, b), count in spans)]
        self.seconds = self._so_far[-1]

    def seconds_until(self, moment: float) -> float:
        at = bisect.bisect(self._times, moment) - 1
        return self._so_far[at] + self._waiting[at] * (moment - self._times[at]) if at >= 0 else 0


def _waits_by_card(database: Connection) -> dict[str, _Waits]:
    """Put each wait on the cards that it was granted, and a refused one on all that were in use."""
    sql = "SELECT cards FROM leases UNION SELECT cards FROM kept"
    in_use = {uuid for (cards,) in database.execute(sql) if cards for uuid in cards.split(",")}
    changes: dict[str, list[tuple[float, float]]] = defaultdict(list)
    sql = f"""SELECT {_ASKED}, ended - seconds, cards FROM leases
        WHERE {OF_RUN} AND waited >= {LEAST_WAIT_SECONDS}"""
    for asked, granted, cards in database.execute(sql):
        own = cards.split(",") if cards else in_use
        for uuid in own:
            changes[uuid] += [(asked, 1 / len(own)), (granted, -1 / len(own))]
    return {uuid: _Waits(found) for uuid, found in changes.items()}


class _Holder(NamedTuple):
    kind: str  # lease, resident or outside
    uid: int | None
    project: str
    job: str
    run_id: str


def _holders(database: Connection) -> list[ReportRunHolder]:
    """Share out each card's waits among those who had memory on it meanwhile, by how much."""
    waits = _waits_by_card(database)
    sql = """
        SELECT kind, uid, project, job, coalesce(run_id, ''), name, cards, memory_bytes, began, inside
        FROM (
            SELECT 'lease' AS kind, uid, project, job, origin, name, cards, memory_bytes, began, inside FROM leases
            UNION ALL SELECT CASE WHEN uid IS NULL THEN 'outside' ELSE 'resident' END, uid,
                coalesce(project, ''), coalesce(job, ''), origin, '', cards, memory_bytes, began, inside FROM kept
        ) LEFT JOIN origins ON origins.id = origin"""
    areas: dict[str, dict[tuple[_Holder, str], float]] = {
        uuid: defaultdict(float) for uuid in waits
    }
    for *holder, name, cards, size, began, seconds in database.execute(sql):
        for uuid in waits.keys() & cards.split(","):
            overlap = waits[uuid].seconds_until(began + seconds) - waits[uuid].seconds_until(began)
            areas[uuid][_Holder(*holder), name] += size * overlap
    shares: dict[_Holder, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for uuid, on_card in areas.items():
        whole = sum(on_card.values()) or 1
        for (who, name), area in on_card.items():
            shares[who][name] += waits[uuid].seconds * area / whole
    holders = (
        ReportRunHolder(
            kind=who.kind,
            user="" if who.uid is None else user_name(who.uid),
            project=who.project,
            job=who.job,
            run_id=who.run_id,
            name=max(by_test, key=by_test.__getitem__),
            waited_seconds=sum(by_test.values()),
        )
        for who, by_test in shares.items()
    )
    largest = sorted(holders, key=lambda holder: -holder.waited_seconds)[:ROWS_LISTED]
    return [holder for holder in largest if holder.waited_seconds >= LEAST_SHARE_SECONDS]
