"""Would other cards help? The period's load, as it ran and as it is replayed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from sqlite3 import Connection, Row

from leased.core.events import CardFound
from leased.daemon.reports import Question
from leased.daemon.reports.outcomes import GROUPS_LISTED, percentile
from leased.daemon.reports.replay import Job, Replay, Result, Step
from leased.daemon.users import user_name
from leased.protocol import ReportForecast, ReportTiming, ReportWhatIf
from leased.structs import changed
from leased.units import MIB, parse_cards

MOST_LEASES = 30_000  # the latest
RESERVED_BYTES, RESERVED_SHARE = 512 * MIB, 0.02  # by the driver: the lesser of these

_Key = tuple[str, str, int]  # a job's name, project and user


def what_if(database: Connection, question: Question) -> ReportWhatIf:
    recorded = list(_recorded(database))
    jobs = [job for job, _, _ in recorded]
    kind = max((card.workspace_bytes, card.least_context_bytes) for card in question.cards)
    others = [
        CardFound(str(n), n, "", size - min(RESERVED_BYTES, int(size * RESERVED_SHARE)), "", *kind)
        for n, size in enumerate(parse_cards(question.call.what_if))
    ]
    results = [[result for _, result, _ in recorded]]
    results += [Replay(question.rules, cards).run(jobs) for cards in (question.cards, others)]
    by_key = defaultdict(list)
    for number, (_, _, key) in enumerate(recorded):
        by_key[key].append(number)

    # These never ran, so nothing says how long they would take.
    sql = "SELECT job, project, uid, count(*) FROM leases WHERE cards = '' GROUP BY 1, 2, 3"
    refused = {(job, project, uid): count for job, project, uid, count in database.execute(sql)}

    def forecast(key: _Key | None, numbers: Sequence[int]) -> ReportForecast:
        was, again, then = (_timing([each[n] for n in numbers]) for each in results)
        was = changed(was, refused=refused.get(key, 0) if key else sum(refused.values()))
        if then.refused > again.refused:  # which takes no time, so the job would seem quicker
            then = changed(then, job_seconds=None)
        found = ReportForecast(runs=len(numbers), recorded=was, replayed=again, forecast=then)
        return changed(found, name=key[0], project=key[1], user=user_name(key[2])) if key else found

    count = sum(len(job.steps) for job in jobs)
    requests = database.execute("SELECT count(*) FROM leases").fetchone()[0]
    shown = (key for key in by_key if key[1])
    commonest = sorted(shown, key=lambda key: -len(by_key[key]))[:GROUPS_LISTED]
    return ReportWhatIf(
        cards=question.call.what_if.strip(),
        leases=count,
        left_out=requests - count,
        overall=forecast(None, range(len(jobs))),
        jobs=[forecast(key, by_key[key]) for key in sorted(commonest)],
    )


def _timing(results: Sequence[Result]) -> ReportTiming:
    waits = sorted(wait for result in results for wait in result.waits)
    return ReportTiming(
        wait_median_seconds=percentile(waits, 0.5),
        wait_p95_seconds=percentile(waits, 0.95),
        waited_seconds=sum(waits),
        job_seconds=sum(result.seconds for result in results) / max(len(results), 1),
        refused=sum(result.refused for result in results),
    )


def _recorded(database: Connection) -> Iterator[tuple[Job, Result, _Key]]:
    cursor = database.cursor()
    cursor.row_factory = Row
    cursor.execute(f"""
        SELECT latest.*, context_bytes, ended - seconds - waited AS asked_at FROM (
            SELECT * FROM leases WHERE job_number AND cards != '' ORDER BY ended DESC LIMIT {MOST_LEASES}
        ) AS latest LEFT JOIN projects ON (projects.uid, projects.project) = (latest.uid, true_project)
        ORDER BY job_number, asked_at""")
    for _, group in itertools.groupby(cursor, lambda row: row["job_number"]):
        rows = list(group)
        first, workers = rows[0], max(row["workers"] for row in rows)
        job = Job(
            first["uid"], user_name(first["uid"]), first["priority"],
            first["context_bytes"] or 0, workers, _steps(rows),
        )  # fmt: skip
        seconds = max(row["ended"] for row in rows) - first["asked_at"]
        yield (
            job,
            Result([row["waited"] for row in rows], seconds),
            (first["job"], first["project"], first["uid"]),
        )


def _steps(rows: Sequence[Row]) -> list[Step]:
    steps, next_at = [], dict[int, float]()
    for row in reversed(rows):
        pause = max(next_at.get(row["tenant"], 0) - row["ended"], 0)
        next_at[row["tenant"]] = row["asked_at"]
        least = row["memory_bytes"] if row["declared"] else row["peak_bytes"] or 0
        steps.append(Step(
            row["tenant"], row["asked_at"], row["seconds"], pause, row["memory_bytes"], least,
            row["count"], bool(row["exclusive"]),
        ))  # fmt: skip
    return steps[::-1]
