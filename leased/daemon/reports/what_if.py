"""Say whether other cards would help, by comparing the period's jobs with replays of them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from sqlite3 import Connection, Row
from typing import NamedTuple

from leased.core.events import CardFound
from leased.daemon.reports import GROUPS_LISTED, Question, views
from leased.daemon.reports.outcomes import percentile
from leased.daemon.reports.replay import RecordedJob, RecordedLease, Replay, Result
from leased.daemon.users import user_name
from leased.protocol import ReportForecast, ReportTiming, ReportWhatIf
from leased.structs import changed
from leased.units import MIB, parse_cards

MOST_LEASES = 30_000  # the latest. Each takes a few milliseconds to replay
RESERVED_BYTES, RESERVED_SHARE = 512 * MIB, 0.02  # the driver reserves the lesser of these


class _Name(NamedTuple):
    """What the runs of one CI job have in common."""

    job: str
    project: str  # blank if the caller may not see it
    uid: int


class _Results(NamedTuple):
    """How one run of a job fared."""

    recorded: Result
    on_own_cards: Result
    on_other_cards: Result


def what_if(database: Connection, question: Question) -> ReportWhatIf:
    recorded = list(_recorded(database))
    jobs = [job for _, job, _ in recorded]
    on_own = Replay(question.rules, question.cards).run(jobs)
    on_other = Replay(question.rules, _other_cards(question)).run(jobs)
    by_name = defaultdict(list)
    for (name, _, result), own, other in zip(recorded, on_own, on_other, strict=True):
        by_name[name].append(_Results(result, own, other))
    # Refused requests never ran, so nothing says how long they would take in a replay.
    sql = "SELECT job, project, uid, count(*) FROM leases WHERE cards = '' GROUP BY 1, 2, 3"
    refused = {_Name(*name): count for *name, count in database.execute(sql)}
    replayed = sum(len(job.steps) for job in jobs)
    [requests] = database.execute("SELECT count(*) FROM leases").fetchone()
    shown = (name for name in by_name if name.project)
    commonest = sorted(shown, key=lambda name: -len(by_name[name]))[:GROUPS_LISTED]
    return ReportWhatIf(
        cards=question.call.what_if.strip(),
        leases=replayed,
        left_out=requests - replayed,
        overall=_forecast([*itertools.chain(*by_name.values())], sum(refused.values())),
        jobs=[
            changed(
                _forecast(by_name[name], refused.get(name, 0)),
                name=name.job,
                project=name.project,
                user=user_name(name.uid),
            )
            for name in sorted(commonest)
        ],
    )


def _other_cards(question: Question) -> list[CardFound]:
    """Make the cards that the caller named. A process costs as much on them as on the host's own."""
    model = max(question.cards, key=lambda card: (card.workspace_bytes, card.least_context_bytes))
    return [
        CardFound(
            uuid=str(number),
            number=number,
            name="",
            capacity_bytes=size - min(RESERVED_BYTES, int(size * RESERVED_SHARE)),
            workspace_bytes=model.workspace_bytes,
            least_context_bytes=model.least_context_bytes,
        )
        for number, size in enumerate(parse_cards(question.call.what_if))
    ]


def _forecast(runs: Sequence[_Results], refused: int) -> ReportForecast:
    recorded = changed(_timing([run.recorded for run in runs]), refused=refused)
    replayed = _timing([run.on_own_cards for run in runs])
    forecast = _timing([run.on_other_cards for run in runs])
    if forecast.refused:  # a refusal takes no time, so jobs would seem quicker
        forecast = changed(forecast, job_seconds=None)
    return ReportForecast(runs=len(runs), recorded=recorded, replayed=replayed, forecast=forecast)


def _timing(results: Sequence[Result]) -> ReportTiming:
    waits = sorted(wait for result in results for wait in result.waits)
    return ReportTiming(
        wait_median_seconds=percentile(waits, 0.5),
        wait_p95_seconds=percentile(waits, 0.95),
        waited_seconds=sum(waits),
        job_seconds=sum(result.seconds for result in results) / max(len(results), 1),
        refused=sum(result.refused for result in results),
    )


def _recorded(database: Connection) -> Iterator[tuple[_Name, RecordedJob, Result]]:
    """Yield each job of the latest leases, with how it really fared."""
    sql = f"""
        SELECT latest.*, context_bytes, ended - seconds - waited AS asked_at FROM (
            SELECT * FROM leases WHERE job_number AND cards != '' ORDER BY ended DESC LIMIT {MOST_LEASES}
        ) AS latest LEFT JOIN projects ON (projects.uid, projects.project) = (latest.uid, true_project)
        ORDER BY job_number, asked_at"""
    for _, group in itertools.groupby(views.named_rows(database, sql), lambda r: r["job_number"]):
        rows = list(group)
        first = rows[0]
        job = RecordedJob(
            uid=first["uid"],
            user=user_name(first["uid"]),
            priority=first["priority"],
            context_bytes=first["context_bytes"] or 0,
            workers=max(row["workers"] for row in rows),
            steps=_steps(rows),
        )
        seconds = max(row["ended"] for row in rows) - first["asked_at"]
        result = Result(waits=[row["waited"] for row in rows], seconds=seconds)
        yield _Name(first["job"], first["project"], first["uid"]), job, result


def _steps(rows: Sequence[Row]) -> list[RecordedLease]:
    steps = []
    asks_next_at: dict[int, float] = {}  # by tenant
    for row in reversed(rows):
        step = RecordedLease(
            process=row["tenant"],
            asked_at=row["asked_at"],
            seconds=row["seconds"],
            pause_seconds=max(asks_next_at.get(row["tenant"], 0) - row["ended"], 0),
            memory_bytes=row["memory_bytes"],
            least_bytes=row["memory_bytes"] if row["declared"] else row["peak_bytes"] or 0,
            cards=row["count"],
            exclusive=bool(row["exclusive"]),
        )
        steps.append(step)
        asks_next_at[step.process] = step.asked_at
    return steps[::-1]
