"""A question in and a report out, as JSON."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from sqlite3 import Connection

from leased import structs
from leased.daemon.database import HISTORY_VALUES, history_row
from leased.daemon.reports import Question, growth, outcomes, runs, usage
from leased.daemon.schema import open_read_only
from leased.errors import BadInput
from leased.protocol import Report
from leased.units import MAX_SECONDS


def answer(database: Connection, question: Question) -> Report:
    call, end = question.call, question.asked_at
    start = end - (call.since_seconds or MAX_SECONDS)
    database.execute("PRAGMA temp_store=MEMORY")
    database.execute("BEGIN")  # one view of the history for all the queries
    _add_views(database, question)
    if call.own_growth:
        return Report(grown=growth.grown(database, start, f"job_number = {question.job_number}"))
    run_id = call.run_id.strip()
    if run_id:
        start, end = runs.choose(database, run_id)
    else:
        start = max(start, _first_moment(database) or end)
    _narrow(database, start, end)
    projects, jobs = outcomes.groups(database)
    largest, oversized, overruns = outcomes.tests(database)
    by_user, by_project, by_job = usage.accounts(database)
    report = Report(
        start=start, end=end, requests=database.execute("SELECT count(*) FROM leases WHERE is_asked").fetchone()[0],
        projects=projects, jobs=jobs, largest=largest, oversized=oversized, overruns=overruns,
        cards=usage.cards(database, question, start, end),
        user_accounts=by_user, project_accounts=by_project, job_accounts=by_job,
        runs=runs.latest(database, runs.OF_RUN if run_id else "1"),
        grown=growth.grown(database, start, runs.OF_RUN if run_id else "1"),
        run=runs.detail(database) if run_id else None,
    )  # fmt: skip
    if call.what_if:
        from leased.daemon.reports.what_if import what_if  # which loads the scheduler

        return structs.changed(report, what_if=what_if(database, question))
    return report


def _add_views(database: Connection, question: Question) -> None:
    database.execute("CREATE TEMP TABLE running AS SELECT * FROM history WHERE 0")
    database.executemany(
        f"INSERT INTO running {HISTORY_VALUES}", map(history_row, question.running)
    )
    database.execute("UPDATE running SET id = -rowid")
    asked, seen = "1", "1" if question.viewer is None else f"uid = {question.viewer}"
    if question.uid is not None:
        asked = f"uid = {question.uid}"
    if project := question.call.project.strip().rstrip("/"):
        text = database.execute("SELECT quote(lower(?))", [f"{project}/"]).fetchone()[0]
        asked += f" AND instr(lower(project) || '/', {text}) = 1 AND {seen}"

    def masked(table: str) -> str:
        shown, blanks = (
            f"({asked} AND {seen})",
            {"project": "''", "job": "''", "name": "''", "origin": "0"},
        )
        names = (row[1] for row in database.execute(f"PRAGMA table_info({table})"))
        columns = (
            f"CASE WHEN {shown} THEN {name} ELSE {blanks[name]} END AS {name}"
            if name in blanks
            else name
            for name in names
        )
        return f"""SELECT {", ".join(columns)}, project AS true_project, ({asked}) AS is_asked,
            {shown} AS is_shown FROM {table}"""

    database.execute(f"CREATE TEMP VIEW past AS {masked('history')}")
    database.execute(f"CREATE TEMP VIEW ever AS SELECT * FROM past UNION ALL {masked('running')}")
    database.execute(f"CREATE TEMP VIEW ever_kept AS {masked('stays')}")


def _first_moment(database: Connection) -> float | None:
    sql = "SELECT min(ended - seconds) FROM {}"
    firsts = (database.execute(sql.format(t)).fetchone()[0] for t in ("ever", "stays"))
    return min(filter(None, firsts), default=None)


def _narrow(database: Connection, start: float, end: float) -> None:
    began = f"max(ended - seconds, {start!r})"
    for view, table in (("leases", "ever"), ("kept", "ever_kept")):
        database.execute(
            f"""CREATE TEMP VIEW {view} AS
            SELECT *, {began} AS began, min(ended, {end!r}) - {began} AS inside FROM {table}
            WHERE ended >= {start!r} AND ended - seconds <= {end!r}"""
        )


if __name__ == "__main__":
    os.nice(10)
    asked = structs.read(Question, json.load(sys.stdin))
    try:
        with closing(open_read_only(Path(asked.path))) as opened:
            print(structs.to_json(answer(opened, asked)))
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
