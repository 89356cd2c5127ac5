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
from leased.daemon.database import HISTORY_VALUES, Database, Statement, history_row
from leased.daemon.wire import checked_record
from leased.protocol import Origin

MAX_HISTORY_ROWS = 2_000_000
PRUNED_AT_ONCE = 5000
SIZES_AT_ONCE = 500

_SIZE = "uid, project, name, peak_bytes, counts, seconds, fixture_bytes, allocator_only, weeks"
_PUT_SIZE = f"INSERT OR REPLACE INTO sizes ({_SIZE}, used_at) VALUES (?{', ?' * 9})"
_DROP_SIZE = "DELETE FROM sizes WHERE uid = ? AND project = ? AND name = ?"
# Updated in place, so that SQLite writes no page when nothing has changed.
_PUT_PROJECT = """
    INSERT INTO projects VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (uid, project) DO UPDATE
    SET context_bytes = excluded.context_bytes, largest_bytes = excluded.largest_bytes,
        worker_card = excluded.worker_card, numbers = excluded.numbers,
        ram_bytes = excluded.ram_bytes"""
ORIGIN_GRACE_SECONDS = 30 * 86400  # a job's last lease may end long after it has joined

NamedSize = tuple[str, str, Record]  # with its project and its name


class Store:
    """What a full disk has kept from being written is read as if it had been."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._expiry: Iterator[None] = iter(())
        self._expiry_began_at = self._origins_pruned_at = 0.0

    def fact(self, name: str, kind: Any) -> Any:
        for (value,) in self.database.read("SELECT value FROM facts WHERE name = ?", [name]):
            with self.database.decoding("facts", name=name):
                return structs.read(kind, json.loads(value))

    def put_fact(self, name: str, value: object) -> None:
        sql = "INSERT OR REPLACE INTO facts VALUES (?, ?)"
        self.database.write(("facts", name), sql, name, structs.to_json(value))

    def tenants(self) -> list[tuple[int, str, str]]:
        return self.database.read("SELECT id, identity, memento FROM tenants")

    def put_tenant(self, tenant: int, identity: str, saved: Saved) -> None:
        sql = "INSERT OR REPLACE INTO tenants VALUES (?, ?, ?)"
        self.database.write(("tenants", tenant), sql, tenant, identity, structs.to_json(saved))

    def drop_tenant(self, tenant: int) -> None:
        self.database.write(("tenants", tenant), "DELETE FROM tenants WHERE id = ?", tenant)

    def facts(self, uid: int, project: str) -> Facts:
        sql = "SELECT * FROM projects WHERE uid = ? AND project = ?"
        unwritten = self.database.unwritten("projects", [(uid, project)])
        for row in unwritten or self.database.read(sql, [uid, project]):
            with self.database.decoding("projects", uid=uid, project=project):
                return structs.read(Facts, list(row[2:]))
        return Facts()

    def put_learned(self, learned: Learned) -> None:
        uid, project, facts, name, record = learned
        self.database.write(("projects", (uid, project)), _PUT_PROJECT, uid, project, *facts)
        if record:
            self.database.write(
                ("sizes", (uid, project, name)), _PUT_SIZE, *_row(uid, project, name, record)
            )

    def _sizes(self, rows: Sequence[Any]) -> list[NamedSize]:
        sizes = []
        for uid, project, name, peaks, counts, seconds, fixture_bytes, only, weeks, *_ in rows:
            try:
                runs = tuple(map(int, peaks.split(","))), tuple(map(int, counts.split(",")))
                record = checked_record(
                    Record(*runs, seconds, fixture_bytes, bool(only), *_weeks(weeks))
                )
                sizes.append((project, name, record))
            except Exception:  # around each row, `decoding` would cost more than the rest
                with self.database.decoding("sizes", uid=uid, project=project, name=name):
                    raise
        return sizes

    def sizes_named(self, uid: int, project: str, names: list[str]) -> dict[str, Record | None]:
        """An upgrade may have taken a name of several words for a command line, and hidden it."""
        found = self._sizes_named(uid, project, names)
        hidden = {
            without_arguments(name): name for name in names if " " in name and not found[name]
        }
        hidden = {stored: name for stored, name in hidden.items() if stored != name}
        earlier = self._sizes_named(uid, project, list(hidden))
        return found | {name: earlier[stored] for stored, name in hidden.items()}

    def _sizes_named(self, uid: int, project: str, names: list[str]) -> dict[str, Record | None]:
        rows = []
        for start in range(0, len(names), SIZES_AT_ONCE):
            some = names[start : start + SIZES_AT_ONCE]
            where = f"uid = ? AND project = ? AND name IN (?{', ?' * (len(some) - 1)})"
            rows += self.database.read(
                f"SELECT {_SIZE} FROM sizes WHERE {where}", [uid, project, *some]
            )
        rows += self.database.unwritten("sizes", ((uid, project, name) for name in names))
        return dict.fromkeys(names) | {name: record for _, name, record in self._sizes(rows)}

    def _pages(self, columns: str, start: tuple[object, ...]) -> Iterator[list[Any]]:
        """The rows of `sizes` from this key on. Between pages, the loop can serve others."""
        sql = f"""SELECT {columns} FROM sizes WHERE (uid, project, name) >= (?, ?, ?)
            ORDER BY uid, project, name LIMIT {SIZES_AT_ONCE + 1}"""
        while start:
            rows = self.database.read(sql, start)
            start = rows.pop()[:3] if len(rows) > SIZES_AT_ONCE else ()
            yield rows

    def sizes(self, uid: int, project: str) -> Iterator[list[NamedSize]]:
        """Of one project, or of all."""

        def wanted(row: Sequence[Any]) -> bool:
            return row[0] == uid and project in ("", row[1])

        unwritten = {tuple(row[:3]): row for row in self.database.unwritten("sizes") if wanted(row)}
        for rows in self._pages(_SIZE, (uid, project, "")):
            yield self._sizes([unwritten.pop(row[:3], row) for row in rows if wanted(row)])
            if rows and not wanted(rows[-1]):
                break
        yield self._sizes(list(unwritten.values()))

    def import_sizes(self, uid: int, sizes: list[NamedSize]) -> bool:
        sql = "UPDATE projects SET largest_bytes = max(largest_bytes, ?) WHERE uid = ? AND project = ?"
        statements: list[Statement] = [(_PUT_SIZE, _row(uid, *size)) for size in sizes]
        statements += [(sql, (run.most().peak_bytes, uid, project)) for project, _, run in sizes]
        return self.database.apply(statements)

    def merged(self, uid: int, sizes: list[NamedSize]) -> list[NamedSize]:
        """Each together with what the host has under its name."""
        known = {
            project: self.sizes_named(uid, project, [n for p, n, _ in sizes if p == project])
            for project in {project for project, _, _ in sizes}
        }
        for project, name, record in sizes:
            own = known[project][name]
            known[project][name] = own.merged(record) if own else record
        return [(project, name, known[project][name] or record) for project, name, record in sizes]

    def forget_sizes(self, uid: int, sizes: list[NamedSize]) -> bool:
        return self.database.apply(
            [(_DROP_SIZE, (uid, project, name)) for project, name, _ in sizes]
        )

    def forget_projects(self, uid: int, project: str) -> bool:
        sql = "DELETE FROM projects WHERE uid = ? AND ? IN ('', project)"
        return self.database.apply([(sql, (uid, project))])

    def expire_sizes(self, keep_seconds: float) -> None:
        """A page at each call. A pass over them all begins every hour or so."""
        if next(self._expiry, True) and time.time() - self._expiry_began_at > min(
            keep_seconds / 10, 3600
        ):
            self._expiry_began_at = time.time()
            self._expiry = self._expire(time.time() - keep_seconds)

    def _expire(self, before: float) -> Iterator[None]:
        for rows in self._pages(f"uid, project, name, used_at < {before}", (0, "", "")):
            if stale := [
                (f"{_DROP_SIZE} AND used_at < ?", (*row[:3], before)) for row in rows if row[3]
            ]:
                self.database.apply(stale)
            yield

    def put_history(self, ended: Ended) -> None:
        self.database.write(None, f"INSERT INTO history {HISTORY_VALUES}", *history_row(ended))

    def put_stay(
        self, card: str, owner: Owner | None, size_bytes: int, seconds: float, ended: float
    ) -> None:
        sql = f"INSERT INTO stays VALUES (NULL{', ?' * 9})"
        self.database.write(None, sql, ended, seconds, card, size_bytes, *owner or [None] * 5)

    def put_origin(self, number: int, origin: Origin) -> None:
        self.database.write(
            ("origins", number), "INSERT OR REPLACE INTO origins VALUES (?, ?, ?, ?, ?, ?, ?)",
            number, time.time(), origin.run_id, origin.commit, origin.branch, origin.pull_request,
            origin.link,
        )  # fmt: skip

    def prune_history(self, keep_seconds: float) -> None:
        """A little at a time, so that no grant waits for it."""
        before = time.time() - keep_seconds
        for table in ("history", "stays"):
            expired = f"(ended < ? OR id <= (SELECT max(id) FROM {table}) - {MAX_HISTORY_ROWS})"
            oldest = f"(SELECT min(id) FROM {table})"
            if self.database.read(
                f"SELECT 1 FROM {table} WHERE id = {oldest} AND {expired}", [before]
            ):
                sql = f"DELETE FROM {table} WHERE id < {oldest} + {PRUNED_AT_ONCE} AND {expired}"
                self.database.apply([(sql, [before])])
        if time.time() - self._origins_pruned_at > 3600:
            self._origins_pruned_at = time.time()
            sql = "DELETE FROM origins WHERE joined < ?"
            self.database.write(("origins", None), sql, before - ORIGIN_GRACE_SECONDS)


def _row(uid: int, project: str, name: str, record: Record) -> tuple[object, ...]:
    peaks, counts = (",".join(map(str, runs)) for runs in record[:2])
    weeks = record.week, *record.this_week, *record.week_before, record.needs, record.needs_since
    rest = *record[2:5], ",".join(map(str, weeks))
    return uid, project, name, peaks, counts, *rest, int(time.time())


def _weeks(text: str) -> tuple[Any, ...]:
    """The rest of a record, as `_row` has written it. Empty in a row of format 1."""
    if not text:
        return ()
    week, *most, needs, since = map(int, text.split(","))
    return (
        week,
        Most._make(most[: len(Most._fields)]),
        Most._make(most[len(Most._fields) :]),
        needs,
        since,
    )
