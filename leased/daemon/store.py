"""What is kept in the database: sizes, live tenants, history and a few facts."""

import json
import time
from collections.abc import Iterator
from typing import Any

from leased.core.events import Finished, Refuse
from leased.core.model import Tenant
from leased.core.sizes import Project, Record
from leased.daemon.database import Database, Statement

MAX_HISTORY_ROWS = 2_000_000
PRUNED_AT_ONCE = 5000
SIZES_AT_ONCE = 500

_RECORD = "peak_bytes, counts, seconds, fixture_bytes, allocator_only"
# Updated in place, so that SQLite writes no page when nothing has changed.
_PUT_PROJECT = """
    INSERT INTO projects VALUES (?, ?, ?, ?) ON CONFLICT (uid, project) DO UPDATE
    SET context_bytes = excluded.context_bytes, largest_bytes = excluded.largest_bytes"""
_PUT_SIZE = "INSERT OR REPLACE INTO sizes VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def fact(self, name: str, default: Any) -> Any:
        rows = self.database.read("SELECT value FROM facts WHERE name = ?", [name])
        with self.database.decoding():
            return json.loads(rows[0][0]) if rows else default
        return default

    def put_fact(self, name: str, value: object) -> None:
        self.database.write("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    def tenants(self) -> list[tuple[int, str, str]]:
        return self.database.read("SELECT id, identity, memento FROM tenants")

    def put_tenant(self, tenant: int, identity: str, memento: object) -> None:
        sql = "INSERT OR REPLACE INTO tenants VALUES (?, ?, ?)"
        self.database.write(sql, tenant, identity, json.dumps(memento))

    def drop_tenant(self, tenant: int) -> None:
        self.database.write("DELETE FROM tenants WHERE id = ?", tenant)

    def project_facts(self, project: Project) -> tuple[int, int | None]:
        sql = "SELECT context_bytes, largest_bytes FROM projects WHERE uid = ? AND project = ?"
        rows = self.database.read(sql, [project.uid, project.name])
        return tuple(rows[0]) if rows else (0, None)

    def put_learned(self, project: Project, name: str, record: Record | None) -> None:
        key = project.uid, project.name
        facts = project.shown_context_bytes, project.largest_bytes
        self.database.write(_PUT_PROJECT, *key, *facts)
        if record:
            self.database.write(_PUT_SIZE, *key, name, *_columns(record))

    def sizes(self, uid: int, project: str) -> Iterator[list[tuple[str, str, Record]]]:
        """Of one project, or of all. In pages, between which the loop can serve others."""
        following = "project = ? AND name >= ?" if project else "(project, name) >= (?, ?)"
        sql = f"""
            SELECT project, name, {_RECORD} FROM sizes WHERE uid = ? AND {following}
            ORDER BY project, name LIMIT {SIZES_AT_ONCE + 1}"""
        start: tuple[str, ...] = project, ""
        while start:
            rows = self.database.read(sql, [uid, *start])
            start = rows.pop()[:2] if len(rows) > SIZES_AT_ONCE else ()
            page = []
            with self.database.decoding():
                page = [(row[0], row[1], _record(*row[2:])) for row in rows]
            yield page

    def import_sizes(self, uid: int, sizes: list[tuple[str, str, Record]]) -> bool:
        largest: dict[str, int] = {}
        for project, _, record in sizes:
            largest[project] = max(largest.get(project, 0), *record.peak_bytes)
        raise_largest = "UPDATE projects SET largest_bytes = max(largest_bytes, ?) WHERE uid = ? AND project = ?"
        statements: list[Statement] = [
            *((_PUT_SIZE, (uid, project, name, *_columns(run))) for project, name, run in sizes),
            *((raise_largest, (size, uid, project)) for project, size in largest.items()),
        ]
        return self.database.apply(statements)

    def forget_sizes(self, uid: int, project: str, pattern: str) -> int | None:
        """How many were forgotten, or None if the database could not be written."""
        scope, within = "uid = ? AND (? OR project = ?)", [uid, not project, project]
        # Brackets are literal, as they are in node ids. A test stands for its parameters too.
        glob = pattern.replace("[", "[[]")
        where = f"{scope} AND (name GLOB ? OR name GLOB ? OR name GLOB ?)"
        matching = [*within, glob, f"{glob}[[]*", f"{glob}::*"]
        rows = self.database.read(
            f"SELECT count(*) FROM sizes WHERE {where} AND name != ''", matching
        )
        statements: list[Statement] = [(f"DELETE FROM sizes WHERE {where}", matching)]
        if pattern == "*":
            statements.append((f"DELETE FROM projects WHERE {scope}", within))
        return int(rows[0][0]) if rows and self.database.apply(statements) else None

    def put_finished(self, finished: Finished, now: float, measured: bool) -> None:
        lease, usage = finished.lease, finished.usage
        self._put_history(
            lease.tenant,
            name=lease.name,
            ended=time.time() - (now - (lease.ended_at or now)),
            seconds=(lease.ended_at or now) - lease.granted_at,
            waited=lease.waited_seconds,
            cards=",".join(lease.cards),
            count=len(lease.cards),
            memory_bytes=lease.memory_bytes,
            peak_bytes=usage.peak_bytes if measured else None,
            declared=lease.need.source == "declared" and not lease.exclusive,
            overrun=bool(usage.overrun),
            outcome=finished.outcome,
        )

    def put_refused(self, refuse: Refuse, now: float) -> None:
        self._put_history(
            refuse.request.tenant,
            name=refuse.test.name if refuse.test else "",
            ended=time.time(),
            seconds=0,
            waited=now - refuse.request.arrived_at,
            cards="",
            count=refuse.need.count if refuse.need else 1,
            memory_bytes=refuse.need.memory.bytes if refuse.need else 0,
            declared=False,
            overrun=False,
            outcome=refuse.cause,
        )

    def _put_history(self, tenant: Tenant, **row: object) -> None:
        row.update(uid=tenant.project.uid, project=tenant.project.name, job=tenant.job.name)
        sql = f"INSERT INTO history ({', '.join(row)}) VALUES (?{', ?' * (len(row) - 1)})"
        self.database.write(sql, *row.values())

    def prune_history(self, keep_seconds: float) -> None:
        """A little at a time, so that no grant waits for it."""
        expired = "(ended < ? OR id <= (SELECT max(id) FROM history) - ?)"
        limits = [time.time() - keep_seconds, MAX_HISTORY_ROWS]
        oldest = "(SELECT min(id) FROM history)"
        if self.database.read(f"SELECT 1 FROM history WHERE id = {oldest} AND {expired}", limits):
            sql = f"DELETE FROM history WHERE id < {oldest} + {PRUNED_AT_ONCE} AND {expired}"
            self.database.apply([(sql, limits)])


def _columns(record: Record) -> tuple[object, ...]:
    peaks, counts = (",".join(map(str, runs)) for runs in (record.peak_bytes, record.counts))
    return peaks, counts, record.seconds, record.fixture_bytes, record.allocator_only


def _record(peaks: str, counts: str, seconds: float | None, fixture: int, only: int) -> Record:
    runs = tuple(map(int, peaks.split(","))), tuple(map(int, counts.split(",")))
    return Record(*runs, seconds, fixture, bool(only))
