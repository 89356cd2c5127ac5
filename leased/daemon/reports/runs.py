"""CI runs: the latest, and for one of them, where its time went."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from sqlite3 import Connection

from leased.daemon.reports.totals import Group
from leased.daemon.reports.usage import GIB_HOUR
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

RUNS_LISTED, ROWS_LISTED, JOBS_LISTED = 20, 15, 100
LEAST_WAIT_SECONDS = 0.1  # less is the round trip
OF_RUN = "(uid, project, origin) IN chosen"
_ASKED = "ended - seconds - waited"
# Equal ids are one run only for one user, and with one link. Without a link, only in one project.
_RUN = "uid, run_id COLLATE NOCASE, CASE link WHEN '' THEN project ELSE link END"

_Holder = tuple[str, int | None, str, str, str]  # its kind, user, project, job and run


def choose(database: Connection, run_id: str) -> tuple[float, float]:
    """Make `OF_RUN` stand for this run. Returns its period."""
    of_id = "FROM ever JOIN origins ON origins.id = origin WHERE run_id = ? COLLATE NOCASE"
    sql = f"SELECT uid, min(project), min({_ASKED}), max(ended) {of_id} GROUP BY {_RUN}"
    if not (found := database.execute(sql, [run_id]).fetchall()):
        raise BadInput(
            f"this host has no lease of run {run_id!r} that you may see: `leasectl report` lists the latest"
        )
    if found[1:]:
        owners = ", ".join(
            f"{project} ({user_name(uid)})" for uid, project, _, _ in found[:ROWS_LISTED]
        )
        raise BadInput(f"run {run_id!r} is there for {owners}: add --project or --user")
    database.execute(
        f"CREATE TEMP TABLE chosen AS SELECT DISTINCT uid, project, origin {of_id}", [run_id]
    )
    _, _, start, end = found[0]
    return start, end


def latest(database: Connection, groups: Iterable[Group], condition: str) -> list[ReportRun]:
    """The runs that ended last, of those that meet an SQL condition."""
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
        SELECT uid, min(project), run_id, max(commit_id), max(branch), max(pull_request), max(link),
            min(asked), max(ended) AS last, sum(requests), total(waited), total(area)
        FROM parts JOIN origins ON origins.id = origin
        WHERE {condition} AND run_id != '' GROUP BY {_RUN} ORDER BY last DESC LIMIT {RUNS_LISTED}"""
    return [
        ReportRun(
            origin=Origin(run_id=id_, commit=commit, branch=branch, pull_request=pull, link=link),
            start=start, end=end, requests=requests, waited_seconds=waited,
            leased_gib_hours=area / GIB_HOUR, user=user_name(uid), project=project,
        )
        for uid, project, id_, commit, branch, pull, link, start, end, requests, waited, area
        in database.execute(sql)
    ]  # fmt: skip


def detail(database: Connection) -> ReportRunDetail:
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
        LIMIT {JOBS_LISTED}"""
    for name, seconds, processes, waited, leased in database.execute(sql):
        yield ReportRunJob(
            name=name, seconds=seconds, processes=processes, waited_seconds=waited,
            leased_seconds=leased, other_seconds=max(seconds * processes - waited - leased, 0),
        )  # fmt: skip


class _Waits:
    """A run's waits for one card. Each has a weight, since it may have been for several."""

    def __init__(self, waits: list[tuple[float, float, float]]) -> None:
        steps = sorted(s for a, b, weight in waits for s in ((a, weight), (b, -weight)))
        self._times = [at for at, _ in steps]
        self._waiting = list(itertools.accumulate(change for _, change in steps))
        spans = zip(itertools.pairwise(self._times), self._waiting, strict=False)
        self._so_far = [0.0, *itertools.accumulate((b - a) * count for (a, b), count in spans)]
        self.seconds = self._so_far[-1]

    def until(self, moment: float) -> float:
        at = bisect.bisect(self._times, moment) - 1
        return self._so_far[at] + self._waiting[at] * (moment - self._times[at]) if at >= 0 else 0


def _waits_by_card(database: Connection) -> dict[str, _Waits]:
    """A wait counts on the cards that it ended with, and a refused one on all that were in use."""
    sql = "SELECT cards FROM leases UNION SELECT cards FROM kept"
    in_use = {uuid for (cards,) in database.execute(sql) if cards for uuid in cards.split(",")}
    waits = defaultdict(list)
    sql = f"""SELECT {_ASKED}, ended - seconds, cards FROM leases
        WHERE {OF_RUN} AND waited >= {LEAST_WAIT_SECONDS}"""
    for asked, granted, cards in database.execute(sql):
        for uuid in (own := cards.split(",") if cards else in_use):
            waits[uuid].append((asked, granted, 1 / len(own)))
    return {uuid: _Waits(found) for uuid, found in waits.items()}


def _holders(database: Connection) -> list[ReportRunHolder]:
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
    for kind, uid, project, job, run, name, cards, size, began, seconds in database.execute(sql):
        for uuid in waits.keys() & cards.split(","):
            overlap = waits[uuid].until(began + seconds) - waits[uuid].until(began)
            areas[uuid][(kind, uid, project, job, run), name] += size * overlap
    blame: dict[_Holder, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for uuid, on_card in areas.items():
        whole = sum(on_card.values()) or 1
        for (holder, name), area in on_card.items():
            blame[holder][name] += waits[uuid].seconds * area / whole
    holders = (
        ReportRunHolder(
            kind=kind, user="" if uid is None else user_name(uid), project=project, job=job, run_id=run,
            name=max(names, key=names.__getitem__), waited_seconds=sum(names.values()),
        )
        for (kind, uid, project, job, run), names in blame.items()
    )  # fmt: skip
    largest = sorted(holders, key=lambda holder: -holder.waited_seconds)[:ROWS_LISTED]
    return [holder for holder in largest if holder.waited_seconds >= LEAST_WAIT_SECONDS / 2]
