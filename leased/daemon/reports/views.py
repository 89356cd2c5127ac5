"""The SQL views through which a report reads the history, with the names that its caller may see.

`past` has the history, `ever` the running leases too, and `ever_kept` the memory that was held
without a lease. `leases` and `kept` have the period's part of the last two: `began` is when a row's
time in the period began, and `inside` is how long it lasted.
"""

from sqlite3 import Connection, Cursor, Row
from typing import NamedTuple

from leased.daemon.database import history_row, insertion
from leased.daemon.reports import Question

HAS_PASSED = "outcome = 'passed' AND peak_bytes IS NOT NULL"
_BLANKS = {"project": "''", "job": "''", "name": "''", "origin": "0"}


class Scope(NamedTuple):
    """SQL conditions on a row's `uid` and `project`."""

    is_asked: str  # it is of the user and project that the caller asked for
    is_shown: str  # and the caller may see its names. Those of other rows are blank


def create(database: Connection, question: Question) -> Scope:
    """Create the table `running`, and the views `past`, `ever` and `ever_kept`."""
    database.execute("CREATE TEMP TABLE running AS SELECT * FROM history WHERE 0")
    for ended in question.running:
        database.execute(*insertion("running", history_row(ended)))
    scope = _scope(database, question)

    def masked(table: str) -> str:
        names = (name for _, name, *_ in database.execute(f"PRAGMA table_info({table})"))
        columns = (
            f"CASE WHEN {scope.is_shown} THEN {name} ELSE {_BLANKS[name]} END AS {name}"
            if name in _BLANKS
            else name
            for name in names
        )
        return f"""SELECT {", ".join(columns)}, project AS true_project,
            {scope.is_asked} AS is_asked, {scope.is_shown} AS is_shown FROM {table}"""

    database.execute(f"CREATE TEMP VIEW past AS {masked('history')}")
    database.execute(f"CREATE TEMP VIEW ever AS SELECT * FROM past UNION ALL {masked('running')}")
    database.execute(f"CREATE TEMP VIEW ever_kept AS {masked('stays')}")
    return scope


def _scope(database: Connection, question: Question) -> Scope:
    is_visible = "1" if question.viewer is None else f"uid = {question.viewer}"
    is_asked = "1" if question.uid is None else f"uid = {question.uid}"
    if project := question.call.project.strip().rstrip("/"):
        [prefix] = database.execute("SELECT quote(lower(?))", [f"{project}/"]).fetchone()
        is_asked += f" AND instr(lower(project) || '/', {prefix}) = 1 AND {is_visible}"
    return Scope(is_asked=f"({is_asked})", is_shown=f"({is_asked} AND {is_visible})")


def create_period(database: Connection, start: float, end: float) -> None:
    """Create the views `leases` and `kept`."""
    began = f"max(ended - seconds, {start!r})"
    for view, table in (("leases", "ever"), ("kept", "ever_kept")):
        database.execute(
            f"""CREATE TEMP VIEW {view} AS
            SELECT *, {began} AS began, min(ended, {end!r}) - {began} AS inside FROM {table}
            WHERE {in_period(start, end)}"""
        )


def named_rows(database: Connection, sql: str) -> Cursor:
    """Run a query whose rows are read by column name."""
    cursor = database.cursor()
    cursor.row_factory = Row
    return cursor.execute(sql)


def in_period(start: float, end: float) -> str:
    return f"ended >= {start!r} AND ended - seconds <= {end!r}"
