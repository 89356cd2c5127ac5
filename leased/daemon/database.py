"""The SQLite file. Leasing goes on without it: a failure becomes a line in `status`."""

import logging
import sqlite3
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from leased.core.events import Ended
from leased.errors import CannotStart

log = logging.getLogger(__name__)

# Only ever append to this. A file's user_version is the number that it has had applied.
MIGRATIONS = [
    """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE tenants (id INTEGER PRIMARY KEY, identity TEXT NOT NULL, memento TEXT NOT NULL);
    CREATE TABLE projects (
        uid INTEGER, project TEXT, context_bytes INTEGER NOT NULL, largest_bytes INTEGER,
        PRIMARY KEY (uid, project));
    CREATE TABLE sizes (
        uid INTEGER, project TEXT, name TEXT, peak_bytes TEXT NOT NULL, counts TEXT NOT NULL,
        seconds REAL, fixture_bytes INTEGER NOT NULL, allocator_only INTEGER NOT NULL,
        PRIMARY KEY (uid, project, name)) WITHOUT ROWID;
    CREATE TABLE history (
        id INTEGER PRIMARY KEY, ended REAL NOT NULL, seconds REAL NOT NULL, waited REAL NOT NULL,
        uid INTEGER NOT NULL, project TEXT NOT NULL, job TEXT NOT NULL, name TEXT NOT NULL,
        cards TEXT NOT NULL, count INTEGER NOT NULL, memory_bytes INTEGER NOT NULL,
        peak_bytes INTEGER, declared INTEGER NOT NULL, overrun INTEGER NOT NULL,
        outcome TEXT NOT NULL);
    """,
    """
    ALTER TABLE sizes ADD COLUMN used_at INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sizes ADD COLUMN weeks TEXT NOT NULL DEFAULT '';
    ALTER TABLE projects ADD COLUMN worker_card TEXT NOT NULL DEFAULT 'unknown';
    UPDATE sizes SET used_at = strftime('%s', 'now');
    UPDATE tenants SET memento = replace(replace(replace(memento,
        '"claims":', '"needs_ahead":'), '"watches":', '"before":'),
        '"name": "",', '"name": "", "kind": "COLLECTION",');
    """,
    """
    ALTER TABLE history ADD COLUMN origin INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE history ADD COLUMN job_number INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE history ADD COLUMN tenant INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE history ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE history ADD COLUMN exclusive INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE history ADD COLUMN workers INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE origins (
        id INTEGER PRIMARY KEY, joined REAL NOT NULL, run_id TEXT NOT NULL, commit_id TEXT NOT NULL,
        branch TEXT NOT NULL, pull_request TEXT NOT NULL, link TEXT NOT NULL);
    CREATE TABLE stays (
        id INTEGER PRIMARY KEY, ended REAL NOT NULL, seconds REAL NOT NULL, cards TEXT NOT NULL,
        memory_bytes INTEGER NOT NULL, uid INTEGER, project TEXT, job TEXT, origin INTEGER,
        job_number INTEGER);
    """,
    """
    ALTER TABLE projects ADD COLUMN numbers TEXT NOT NULL DEFAULT 'unknown';
    UPDATE tenants SET memento = replace(replace(memento,
        '"doubts": [Infinity', '"doubts": [0'), ', Infinity, ', ', 0, ');
    UPDATE tenants SET memento = replace(
        json_remove(memento, '$.needs_ahead', '$.lease.need[9]', '$.lease.need[9]'),
        ',"sibling",', ',"estimate",') WHERE json_valid(memento);
    """,
]
RETRY_SECONDS = 2.0
MAX_UNWRITTEN_HISTORY = 100_000
_LIVE_TABLES = "facts", "tenants"  # a new file must be told these again

HISTORY_VALUES = f"VALUES (NULL{', ?' * 20})"

Statement = tuple[str, Sequence[Any]]


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage = ""
        self.failure = ""
        self._replacements = 0
        self._connection: sqlite3.Connection | None = None
        self._unwritten: dict[str, dict[Hashable, Statement]] = {}  # by table and key
        self._live: dict[tuple[str, Hashable], Statement] = {}
        self._retry_at = 0.0
        try:
            self._connect()
        except (sqlite3.Error, OSError) as error:
            self._failed(error)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            return self._connect().execute(sql, parameters).fetchall()
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return []

    @contextmanager
    def decoding(self, table: str, **key: object) -> Iterator[None]:
        """Around making sense of a row, whose damage SQLite's own check cannot see."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            self.damage = f"A row of {table} in the database was damaged, and has been dropped."
            log.error("%s It was %a: %a", self.damage, key, error)
            where = " AND ".join(f"{column} = ?" for column in key)
            self.write(
                (table, tuple(key.items())), f"DELETE FROM {table} WHERE {where}", *key.values()
            )

    def write(self, row: tuple[str, Hashable] | None, sql: str, *parameters: Any) -> None:
        """Takes effect at the next `commit`. `row` is a table and a key, or None for a line of the history."""
        statements = self._unwritten.setdefault(row[0] if row else "history", {})
        if row or len(statements) < MAX_UNWRITTEN_HISTORY:
            statements[row[1] if row else len(statements)] = sql, parameters
        if row and row[0] in _LIVE_TABLES:
            self._live[row] = sql, parameters
            if sql.startswith("DELETE"):
                del self._live[row]

    def unwritten(self, table: str, keys: Iterable[Hashable] | None = None) -> list[Sequence[Any]]:
        """The rows that are still to be inserted."""
        statements = self._unwritten.get(table, {})
        found = map(statements.get, statements if keys is None else keys) if statements else ()
        return [row for sql, row in filter(None, found) if not sql.startswith("DELETE")]

    def commit(self) -> None:
        """What cannot be written now is kept, and tried again."""
        if self._unwritten and time.monotonic() >= self._retry_at:
            self.apply([])

    def apply(self, statements: Iterable[Statement]) -> bool:
        """All of them now, after what is unwritten, or none."""
        earlier = [statement for table in self._unwritten.values() for statement in table.values()]
        try:
            with self._connect() as connection:
                for sql, parameters in [*earlier, *statements]:
                    connection.execute(sql, parameters)
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return False
        self.failure, self._unwritten = "", {}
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
        if self._connection:
            return self._connection
        version = self._inspect() if self.path.exists() else 0
        connection = sqlite3.connect(self.path, timeout=0.05)
        connection.text_factory = lambda text: text.decode(
            errors="replace"
        )  # or one row spoils all
        try:
            # A commit survives kill -9 without an fsync, and a power cut voids the leases anyway.
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            connection.execute("PRAGMA wal_autocheckpoint=4000")  # each one is an fsync
            if 0 < version < len(MIGRATIONS):
                with closing(sqlite3.connect(f"{self.path}.v{version}")) as copy:
                    connection.backup(copy)
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                connection.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _inspect(self) -> int:
        with closing(open_read_only(self.path)) as connection:
            version: int = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > len(MIGRATIONS):
                raise CannotStart(
                    f"{self.path} was written by a newer leased (format {version}; this one reads "
                    f"up to {len(MIGRATIONS)}). Upgrade leased, or choose another --state-dir."
                )
            if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                raise sqlite3.DatabaseError("it fails SQLite's check")
            if not version and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise sqlite3.DatabaseError("it holds another program's tables")
        return version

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
        self._disconnect()
        kept = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{self._replacements}"
        for suffix in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(kept + suffix)
        self.path.rename(kept)
        self._replacements += 1
        for row, (sql, parameters) in list(self._live.items()):
            self.write(row, sql, *parameters)
        self.damage = (
            f"The database was damaged ({error}), and is kept as {kept}. Sizes are being learned "
            "again; `leasectl sizes import` restores an export."
        )
        log.error("%s", self.damage)


def history_row(ended: Ended) -> tuple[object, ...]:
    """Without its id. `ended_at` must be Unix time."""
    owner = ended.owner
    return (
        ended.ended_at, ended.seconds, ended.waited_seconds, owner.uid, owner.project, owner.job,
        ended.name, ",".join(ended.cards), ended.wanted_cards, ended.memory_bytes, ended.peak_bytes,
        ended.declared, ended.overrun, ended.outcome, owner.origin, owner.job_number, ended.tenant,
        ended.priority, ended.exclusive, ended.workers,
    )  # fmt: skip


def open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
