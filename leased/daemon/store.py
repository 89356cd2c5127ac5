"""What is kept in the database: sizes, live tenants, history and a few facts."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from leased import structs
from leased.commands import without_arguments
from leased.core.events import Ended, Learned, Owner
from leased.core.records import Facts, Most, Record
from leased.core.saved import Saved
from leased.daemon.database import Database, Statement, history_row
from leased.daemon.wire import NamedSize, checked_record
from leased.protocol import Origin
from leased.units import DAY_SECONDS

MAX_HISTORY_ROWS = 2_000_000  # bounds the file's size, and a report's time
# The loop waits for each statement, so these bound how long a grant can be held up.
PRUNED_AT_ONCE = 5000
SIZES_AT_ONCE = 500
SWEEP_SECONDS = 3600  # between two searches of a whole table for expired rows
EXPIRY_DELAY_SHARE = 0.1  # of a short `keep_sizes`: sizes are searched at least this often
ORIGIN_GRACE_SECONDS = 30 * DAY_SECONDS  # a job's last lease may end long after it has joined

_SIZE = "uid, project, name, peak_bytes, counts, seconds, fixture_bytes, allocator_only, weeks"
_PUT_SIZE = f"INSERT OR REPLACE INTO sizes ({_SIZE}, used_at) VALUES (?{', ?' * 9})"
_DROP_SIZE = "DELETE FROM sizes WHERE uid = ? AND project = ? AND name = ?"
# Updated in place, so that SQLite writes no page when nothing has changed.
_PUT_PROJECT = """
    INSERT INTO projects VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (uid, project) DO UPDATE
    SET context_bytes = excluded.context_bytes, largest_bytes = excluded.largest_bytes,
        worker_card = excluded.worker_card, numbers = excluded.numbers,
        ram_bytes = excluded.ram_bytes"""


class Store:
    """Reads and writes the tables. Sizes that a full disk has refused are read as if written."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._expiry: Iterator[None] = iter(())
        self._expiry_began_at = self._origins_pruned_at = 0.0

    def fact(self, name: str, kind: Any) -> Any:
        """Return one of the daemon's own stored values, as a `kind`, or None."""
        for (value,) in self.database.read("SELECT value FROM facts WHERE name = ?", [name]):
            with self.database.decoding("facts", name=name):
                return structs.read(kind, json.loads(value))

    def put_fact(self, name: str, value: object) -> None:
        sql = "INSERT OR REPLACE INTO facts VALUES (?, ?)"
        self.database.write("facts", name, sql, name, structs.to_json(value))

    def tenants(self) -> list[tuple[int, str, str]]:
        """Return each stored tenant's id, with its `Identity` and its `Saved` as JSON."""
        return self.database.read("SELECT id, identity, memento FROM tenants")

    def put_tenant(self, tenant: int, identity: str, saved: Saved) -> None:
        sql = "INSERT OR REPLACE INTO tenants VALUES (?, ?, ?)"
        self.database.write("tenants", tenant, sql, tenant, identity, structs.to_json(saved))

    def drop_tenant(self, tenant: int) -> None:
        self.database.write("tenants", tenant, "DELETE FROM tenants WHERE id = ?", tenant)

    def facts(self, uid: int, project: str) -> Facts:
        """Return what a project has shown on this host."""
        sql = "SELECT * FROM projects WHERE uid = ? AND project = ?"
        unwritten = self.database.unwritten("projects", [(uid, project)])
        for _uid, _project, *facts in unwritten or self.database.read(sql, [uid, project]):
            with self.database.decoding("projects", uid=uid, project=project):
                return structs.read(Facts, facts)
        return Facts()

    def put_learned(self, learned: Learned) -> None:
        uid, project, facts, name, record = learned
        self.database.write("projects", (uid, project), _PUT_PROJECT, uid, project, *facts)
        if record:
            row = _size_row(uid, project, name, record)
            self.database.write("sizes", (uid, project, name), _PUT_SIZE, *row)

    def _decode_sizes(self, rows: Sequence[Any]) -> list[NamedSize]:
        """Decode rows of `sizes`, and drop any that is damaged."""
        sizes = []
        for row in rows:
            try:
                sizes.append(_named_size(row))
            except Exception:  # around each row, `decoding` would cost more than the rest
                uid, project, name = _key(row)
                with self.database.decoding("sizes", uid=uid, project=project, name=name):
                    raise
        return sizes

    def sizes_named(self, uid: int, project: str, names: list[str]) -> dict[str, Record | None]:
        """Return each name's record, or None.

        An upgrade may have taken a name of several words for a command line, and hidden its
        arguments. So such a name is looked up in that form too.
        """
        found = self._look_up(uid, project, names)
        unfound = [name for name in names if " " in name and not found[name]]
        hidden = {without_arguments(name): name for name in unfound}
        hidden = {stored: name for stored, name in hidden.items() if stored != name}
        earlier = self._look_up(uid, project, list(hidden))
        return found | {name: earlier[stored] for stored, name in hidden.items()}

    def _look_up(self, uid: int, project: str, names: list[str]) -> dict[str, Record | None]:
        rows = []
        for start in range(0, len(names), SIZES_AT_ONCE):
            some = names[start : start + SIZES_AT_ONCE]
            where = f"uid = ? AND project = ? AND name IN (?{', ?' * (len(some) - 1)})"
            sql = f"SELECT {_SIZE} FROM sizes WHERE {where}"
            rows += self.database.read(sql, [uid, project, *some])
        rows += self.database.unwritten("sizes", ((uid, project, name) for name in names))
        return dict.fromkeys(names) | {size.name: size.record for size in self._decode_sizes(rows)}

    def _pages(self, columns: str, start: tuple[object, ...]) -> Iterator[list[Any]]:
        """Yield the rows of `sizes` from this key on. Between pages, the loop can serve others."""
        sql = f"""SELECT {columns} FROM sizes WHERE (uid, project, name) >= (?, ?, ?)
            ORDER BY uid, project, name LIMIT {SIZES_AT_ONCE + 1}"""
        while start:
            rows = self.database.read(sql, start)
            start = _key(rows.pop()) if len(rows) > SIZES_AT_ONCE else ()
            yield rows

    def sizes(self, uid: int, project: str) -> Iterator[list[NamedSize]]:
        """Yield a user's sizes in pages: those of one project, or of all if `project` is empty."""

        def is_wanted(row: Sequence[Any]) -> bool:
            row_uid, row_project, _ = _key(row)
            return row_uid == uid and project in ("", row_project)

        unwritten = {_key(row): row for row in self.database.unwritten("sizes") if is_wanted(row)}
        for rows in self._pages(_SIZE, (uid, project, "")):
            yield self._decode_sizes([unwritten.pop(_key(r), r) for r in rows if is_wanted(r)])
            if rows and not is_wanted(rows[-1]):
                break
        yield self._decode_sizes(list(unwritten.values()))

    def import_sizes(self, uid: int, sizes: list[NamedSize]) -> bool:
        """Write these sizes at once, and return whether that worked."""
        sql = "UPDATE projects SET largest_bytes = max(largest_bytes, ?) WHERE uid = ? AND project = ?"
        statements: list[Statement] = [(_PUT_SIZE, _size_row(uid, *size)) for size in sizes]
        statements += [(sql, (run.most().peak_bytes, uid, project)) for project, _, run in sizes]
        return self.database.apply(statements)

    def merged(self, uid: int, sizes: list[NamedSize]) -> list[NamedSize]:
        """Return these sizes, each merged with what the host has under its name."""
        known = {
            project: self.sizes_named(uid, project, [s.name for s in sizes if s.project == project])
            for project in {size.project for size in sizes}
        }
        for project, name, record in sizes:
            own = known[project][name]
            known[project][name] = own.merged(record) if own else record
        return [s._replace(record=known[s.project][s.name] or s.record) for s in sizes]

    def forget_sizes(self, uid: int, sizes: list[NamedSize]) -> bool:
        return self.database.apply([(_DROP_SIZE, (uid, s.project, s.name)) for s in sizes])

    def forget_projects(self, uid: int, project: str) -> bool:
        sql = "DELETE FROM projects WHERE uid = ? AND ? IN ('', project)"
        return self.database.apply([(sql, (uid, project))])

    def expire_sizes(self, keep_seconds: float) -> None:
        """Delete the sizes that have not been used for so long. Each call searches one page."""
        is_pass_over = next(self._expiry, True)
        pause_seconds = min(keep_seconds * EXPIRY_DELAY_SHARE, SWEEP_SECONDS)
        if is_pass_over and time.time() - self._expiry_began_at > pause_seconds:
            self._expiry_began_at = time.time()
            self._expiry = self._expire(time.time() - keep_seconds)

    def _expire(self, before: float) -> Iterator[None]:
        sql = f"{_DROP_SIZE} AND used_at < ?"
        for rows in self._pages(f"uid, project, name, used_at < {before}", (0, "", "")):
            if stale := [(sql, (*key, before)) for *key, is_stale in rows if is_stale]:
                self.database.apply(stale)
            yield

    def put_history(self, ended: Ended) -> None:
        self.database.append_history("history", history_row(ended))

    def put_interval(
        self, card: str, owner: Owner | None, size_bytes: int, seconds: float, ended: float
    ) -> None:
        row = {"ended": ended, "seconds": seconds, "cards": card, "memory_bytes": size_bytes}
        self.database.append_history("stays", row | (owner._asdict() if owner else {}))

    def put_origin(self, number: int, origin: Origin) -> None:
        sql = "INSERT OR REPLACE INTO origins VALUES (?, ?, ?, ?, ?, ?, ?)"
        run = origin.run_id, origin.commit, origin.branch, origin.pull_request, origin.link
        self.database.write("origins", number, sql, number, time.time(), *run)

    def prune_history(self, keep_seconds: float) -> None:
        """Delete old history, a little at each call so that no grant waits."""
        before = time.time() - keep_seconds
        for table in ("history", "stays"):
            expired = f"(ended < ? OR id <= (SELECT max(id) FROM {table}) - {MAX_HISTORY_ROWS})"
            oldest = f"(SELECT min(id) FROM {table})"
            has_expired = f"SELECT 1 FROM {table} WHERE id = {oldest} AND {expired}"
            if self.database.read(has_expired, [before]):
                sql = f"DELETE FROM {table} WHERE id < {oldest} + {PRUNED_AT_ONCE} AND {expired}"
                self.database.apply([(sql, [before])])
        if time.time() - self._origins_pruned_at > SWEEP_SECONDS:
            self._origins_pruned_at = time.time()
            sql = "DELETE FROM origins WHERE joined < ?"
            self.database.write("origins", None, sql, before - ORIGIN_GRACE_SECONDS)


def _key(row: Sequence[Any]) -> tuple[int, str, str]:
    uid, project, name, *_ = row
    return uid, project, name


def _size_row(uid: int, project: str, name: str, record: Record) -> tuple[object, ...]:
    """Encode a record as the values for `_PUT_SIZE`."""
    peaks, counts = _join(record.peak_bytes), _join(record.counts)
    runs = peaks, counts, record.seconds, record.fixture_bytes, record.is_counted
    weeks = record.week, *record.this_week, *record.week_before, record.needs, record.needs_since
    return uid, project, name, *runs, _join(weeks), int(time.time())


def _named_size(row: Sequence[Any]) -> NamedSize:
    """Decode and check a row that `_size_row` has made."""
    _, project, name, peaks, counts, seconds, fixture_bytes, is_counted, weeks, *_ = row
    record = Record(_split(peaks), _split(counts), seconds, fixture_bytes, bool(is_counted))
    if weeks:  # empty in a row of format 1
        week, *both_weeks, needs, needs_since = _split(weeks)
        length = len(Most._fields)
        record = record._replace(
            week=week,
            this_week=Most._make(both_weeks[:length]),
            week_before=Most._make(both_weeks[length:]),
            needs=needs,
            needs_since=needs_since,
        )
    return NamedSize(project, name, checked_record(record))


def _join(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def _split(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))
