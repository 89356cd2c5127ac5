"""The report's process: it reads a question as JSON, and prints the report as JSON."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from sqlite3 import Connection

from leased import structs
from leased.daemon.reports import Question, growth, outcomes, runs, timeline, usage, views
from leased.daemon.reports.totals import Totals
from leased.daemon.schema import open_read_only
from leased.errors import BadInput
from leased.protocol import Report
from leased.units import GIB, MAX_SECONDS

MAPPED_BYTES = GIB  # more than the longest history. Mapping it spares a copy of each page
NICENESS = 10  # tests and the daemon go first


def answer(database: Connection, question: Question) -> Report:
    """Make the report. The connection serves only once, since it is left with temporary tables."""
    call, end = question.call, question.asked_at
    start = end - (call.since_seconds or MAX_SECONDS)
    database.execute("PRAGMA temp_store=MEMORY")
    database.execute(f"PRAGMA mmap_size={MAPPED_BYTES}")
    database.execute("BEGIN")  # one view of the history for all the queries
    scope = views.create(database, question)
    if call.own_growth:
        own = growth.select_tests(database, scope, f"job_number = {question.job_number}")
        return Report(grown=growth.grown(database, own, start))
    totals = Totals(database, scope)
    if run_id := call.run_id.strip():
        start, end = runs.select_run(database, run_id)
    elif (first := _first_moment(database) or end) >= start:
        start = first
    else:
        totals.add_passes(f"ended < {start!r}")  # the sizes from which tests may have grown
    views.create_period(database, start, end)
    cards = usage.cards_had(database, question)
    drawn = {
        card.place: timeline.Timeline(start, end, timeline.BLOCKS_IN_ALL // len(cards))
        for card in cards
        if call.timeline
    }
    totals.add_leases("history", start, end, drawn)
    totals.add_leases("running", start, end, drawn)
    groups, tests = totals.groups, totals.tests()
    accounts = usage.Accounts(database, groups)
    may_have_grown = growth.select_tests(database, scope, runs.OF_RUN) if run_id else tests
    report = Report(
        start=start,
        end=end,
        requests=sum(len(group.waits) for group in groups if group.is_asked),
        projects=outcomes.waits(groups, lambda group: group.project),
        jobs=outcomes.waits(groups, lambda group: group.job),
        largest=outcomes.largest(tests),
        oversized=outcomes.oversized(tests),
        overruns=outcomes.overruns(tests),
        cards=[usage.card_use(database, c, groups, start, end, drawn.get(c.place)) for c in cards],
        user_accounts=accounts.by("user"),
        project_accounts=accounts.by("project"),
        job_accounts=accounts.by("job"),
        runs=runs.latest(database, groups, runs.OF_RUN if run_id else "1"),
        grown=growth.grown(database, may_have_grown, start),
        run=runs.detail(database) if run_id else None,
    )
    if call.what_if:
        from leased.daemon.reports.what_if import what_if  # which loads the scheduler

        return structs.changed(report, what_if=what_if(database, question))
    return report


def _first_moment(database: Connection) -> float | None:
    """Find when the history begins."""
    sql = "SELECT min(ended - seconds) FROM {}"
    tables = "history", "running", "stays"
    firsts = (database.execute(sql.format(table)).fetchone()[0] for table in tables)
    return min(filter(None, firsts), default=None)


if __name__ == "__main__":
    os.nice(NICENESS)
    asked = structs.read(Question, json.load(sys.stdin))
    try:
        with closing(open_read_only(Path(asked.path))) as opened:
            print(structs.to_json(answer(opened, asked)))
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
