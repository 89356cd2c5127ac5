"""The SQLite file. Leasing goes on while it cannot be written, and `status` says so.

A file that cannot be read is never taken for empty: that would forget grants, and write over sizes.
"""

import logging
import sqlite3
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from leased.core.events import Ended
from leased.daemon import schema
from leased.errors import CannotStart

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0  # after a failed write. Trying at each event would slow every grant
MAX_UNWRITTEN_HISTORY = 100_000  # rows kept in memory while the disk is full
_LIVE_TABLES = "facts", "tenants"  # written again when a damaged file is replaced


Statement = tuple[str, Sequence[Any]]


class Database:
    """Queues writes until `commit`, keeps those that fail, and replaces a damaged file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage = ""  # for `status`: what has been lost
        self.failure = ""  # for `status`: why the file cannot be written
        self._replacements = 0
        self._connection: sqlite3.Connection | None = None
        self._unwritten: dict[str, dict[Hashable, Statement]] = {}  # by table and key
        self._live: dict[tuple[str, Hashable], Statement] = {}  # the rows of `_LIVE_TABLES`
        self._retry_at = 0.0
        self._in_memory: sqlite3.Connection | None = None  # a copy, while the file cannot be opened
        self._open_for_reading()

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._open_for_reading().execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            self._failed(error)
            self._disconnect()
        try:
            return self._open_for_reading().execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._unreadable(error) from None

    def _open_for_reading(self) -> sqlite3.Connection:
        """Return a connection to the file, or else to a copy of it in memory."""
        for _ in range(2):  # the first try may find the file damaged, and set it aside
            if not (self._connection or self._in_memory):
                try:
                    self._connect()
                except (sqlite3.Error, OSError) as error:
                    self._failed(error)
        try:
            if not (self._connection or self._in_memory):
                self._in_memory = schema.copy_to_memory(self.path)
        except (sqlite3.Error, OSError) as error:
            raise self._unreadable(error) from None
        connection = self._connection or self._in_memory
        assert connection
        return connection

    def _unreadable(self, error: Exception) -> CannotStart:
        return CannotStart(
            f"cannot read {self.path} ({error}), so what has been granted is unknown. Check the "
            "disk and the folder's permissions, or move the file away to start afresh."
        )

    @contextmanager
    def decoding(self, table: str, **key: object) -> Iterator[None]:
        """Drop the row if the block fails to decode it. SQLite's own check misses such damage."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            self.damage = f"A row of {table} in the database was damaged, and has been dropped."
            log.error("%s It was %a: %a", self.damage, key, error)
            where = " AND ".join(f"{column} = ?" for column in key)
            sql = f"DELETE FROM {table} WHERE {where}"
            self.write(table, tuple(key.items()), sql, *key.values())

    def write(self, table: str, key: Hashable, sql: str, *parameters: Any) -> None:
        """Queue a change to one row for the next `commit`, in place of any earlier change to it."""
        self._unwritten.setdefault(table, {})[key] = sql, parameters
        if table in _LIVE_TABLES and sql.startswith("DELETE"):
            self._live.pop((table, key), None)
        elif table in _LIVE_TABLES:
            self._live[table, key] = sql, parameters

    def append_history(self, table: str, row: Mapping[str, object]) -> None:
        """Queue a new row of `history` or `stays` for the next `commit`, unless too many are queued."""
        statements = self._unwritten.setdefault("history", {})
        if len(statements) < MAX_UNWRITTEN_HISTORY:
            statements[len(statements)] = insertion(table, row)

    def unwritten(self, table: str, keys: Iterable[Hashable] | None = None) -> list[Sequence[Any]]:
        """Return the table's queued rows, or only those with these keys."""
        statements = self._unwritten.get(table, {})
        found = map(statements.get, statements if keys is None else keys) if statements else ()
        return [row for sql, row in filter(None, found) if not sql.startswith("DELETE")]

    def commit(self) -> None:
        """Write what is queued. If that fails, it stays queued for a later call."""
        if (self._unwritten or self.failure) and time.monotonic() >= self._retry_at:
            self.apply([])

    def apply(self, statements: Iterable[Statement]) -> bool:
        """Write what is queued and then these, in one transaction. Return whether that worked."""
        earlier = [statement for table in self._unwritten.values() for statement in table.values()]
        try:
            with self._connect() as connection:
                for sql, parameters in [*earlier, *statements]:
                    connection.execute(sql, parameters)
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return False
        self.failure = ""
        self._unwritten = {}
        return True

    def close(self) -> None:
        self._retry_at = 0
        self.commit()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            self._connection = schema.open_for_use(self.path)
            self._in_memory = None
        return self._connection

    def _failed(self, error: Exception) -> None:
        # SQLite reports corruption with the base class, and all else with a subclass.
        if type(error) is sqlite3.DatabaseError:
            with suppress(OSError):
                return self._set_aside(error)
        if not self.failure:
            log.error("cannot use %s: %s", self.path, error)
        self.failure = (
            f"Cannot write {self.path} ({error}). Leasing goes on, but a restart now would forget "
            "running leases and new sizes. Free some disk space, or check the folder's permissions."
        )
        self._retry_at = time.monotonic() + RETRY_SECONDS

    def _set_aside(self, error: Exception) -> None:
        """Rename a damaged file, and queue the live rows for its replacement."""
        self._disconnect()
        self._in_memory = None
        kept = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{self._replacements}"
        for suffix in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(kept + suffix)
        self.path.rename(kept)
        self._replacements += 1
        for (table, key), (sql, parameters) in list(self._live.items()):
            self.write(table, key, sql, *parameters)
        self.damage = (
            f"The database was damaged ({error}), and is kept as {kept}. Sizes are being learned "
            "again; `leasectl sizes import` restores an export."
        )
        log.error("%s", self.damage)


def insertion(table: str, row: Mapping[str, object]) -> Statement:
    places = ", ".join("?" * len(row))
    return f"INSERT INTO {table} ({', '.join(row)}) VALUES ({places})", tuple(row.values())


def history_row(ended: Ended) -> dict[str, object]:
    """Return a row of `history`, by column. `ended_at` must be Unix time."""
    return {
        **ended.owner._asdict(),
        "ended": ended.ended_at,
        "seconds": ended.seconds,
        "waited": ended.waited_seconds,
        "name": ended.name,
        "cards": ",".join(ended.cards),
        "count": ended.wanted_cards,
        "memory_bytes": ended.memory_bytes,
        "peak_bytes": ended.peak_bytes,
        "declared": ended.declared,
        "overrun": ended.overrun,
        "outcome": ended.outcome,
        "tenant": ended.tenant,
        "priority": ended.priority,
        "exclusive": ended.exclusive,
        "workers": ended.workers,
    }
