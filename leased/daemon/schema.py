"""The database's formats, and how a file of an earlier one is opened, copied and brought up to date."""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from leased.commands import without_arguments
from leased.errors import CannotStart

log = logging.getLogger(__name__)

_NOT_WIPED = (
    "commands' arguments may still be in %s or its copies (%s). "
    "Free some disk space, and restart the daemon."
)
_HIDE_ARGUMENTS = """
    UPDATE OR REPLACE sizes SET name = as_hidden(CAST(name AS BLOB)) WHERE name LIKE '% %';
    UPDATE history SET name = as_hidden(CAST(name AS BLOB)) WHERE name LIKE '% %';
    UPDATE tenants SET memento = json_set(memento, '$.lease.name',
        as_hidden(CAST(json_extract(memento, '$.lease.name') AS BLOB)))
        WHERE CASE WHEN json_valid(memento) THEN json_extract(memento, '$.lease.name') END LIKE '% %';
"""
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
    ALTER TABLE projects ADD COLUMN ram_bytes INTEGER NOT NULL DEFAULT 0;
    UPDATE tenants SET memento = replace(replace(memento,
        '"doubts": [Infinity', '"doubts": [0'), ', Infinity, ', ', 0, ');
    UPDATE tenants SET memento = replace(
        json_remove(memento, '$.needs_ahead', '$.lease.need[9]', '$.lease.need[9]'),
        ',"sibling",', ',"estimate",') WHERE json_valid(memento);
    """
    + _HIDE_ARGUMENTS,
]
_FIRST_WITHOUT_ARGUMENTS = 4
_LARGE_TABLES = "history", "stays"
_LOCK_WAIT_SECONDS = 0.05  # for the file in use, since the whole loop waits too
_COPY_LOCK_WAIT_SECONDS = 1.0  # for the rare work on copies
_CHECKPOINT_PAGES = 4000  # four times SQLite's default, since each checkpoint is an fsync


def open_for_use(path: Path) -> sqlite3.Connection:
    """Open the file and migrate it. Raise plain `sqlite3.DatabaseError` if it is damaged."""
    version = 0
    if path.exists():
        with closing(open_read_only(path)) as connection:
            version = _checked_version(connection, path)
    connection = _connect(path, timeout=_LOCK_WAIT_SECONDS)
    try:
        # A commit survives kill -9 without an fsync, and a power cut voids the leases anyway.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint={_CHECKPOINT_PAGES}")
        if 0 < version < len(MIGRATIONS):
            _keep_copy(connection, path, version)
        to_wipe = Path(f"{path}.to-wipe")  # so that a wipe which is cut short is not forgotten
        if 0 < version < _FIRST_WITHOUT_ARGUMENTS:
            to_wipe.touch()
        _migrate(connection, version)
        if to_wipe.exists():
            try:
                _wipe_arguments(connection, path)
                to_wipe.unlink()
            except sqlite3.OperationalError as error:
                log.error(_NOT_WIPED, path, error)
    except BaseException:
        connection.close()
        raise
    return connection


def copy_to_memory(path: Path) -> sqlite3.Connection:
    """Copy all but the history into memory, and migrate it there. This needs no room on the disk."""
    copy = _connect(":memory:")
    version = 0
    if path.exists():
        log = Path(f"{path}-wal")
        # Either way, SQLite does without the file through which processes share its log.
        mode = "mode=rw" if log.exists() and log.stat().st_size else "immutable=1"
        with closing(_connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as stored:
            stored.execute("PRAGMA locking_mode=EXCLUSIVE")
            version = _checked_version(stored, path)
            for table, sql in stored.execute(
                "SELECT name, sql FROM sqlite_master WHERE type = 'table'"
            ):
                copy.execute(sql)
                if table not in _LARGE_TABLES:
                    rows = stored.execute(f'SELECT * FROM "{table}"')
                    places = ", ".join("?" * len(rows.description))
                    copy.executemany(f'INSERT INTO "{table}" VALUES ({places})', rows)
    _migrate(copy, version)
    return copy


def open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)


def _connect(
    name: Path | str, timeout: float = _COPY_LOCK_WAIT_SECONDS, uri: bool = False
) -> sqlite3.Connection:
    connection = sqlite3.connect(name, timeout=timeout, uri=uri)
    connection.text_factory = lambda text: text.decode(errors="replace")  # or one row spoils all
    connection.create_function("as_hidden", 1, _as_hidden)
    return connection


def _as_hidden(name: bytes) -> str:
    return without_arguments(name.decode(errors="replace"))


def _checked_version(connection: sqlite3.Connection, path: Path) -> int:
    """Return the file's format. Raise if the file is newer, damaged or another program's."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise CannotStart(
            f"{path} was written by a newer leased (format {version}; this one reads "
            f"up to {len(MIGRATIONS)}). Upgrade leased, or choose another --state-dir."
        )
    if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise sqlite3.DatabaseError("it fails SQLite's check")
    if not version and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise sqlite3.DatabaseError("it holds another program's tables")
    return version


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")


def _keep_copy(connection: sqlite3.Connection, path: Path, version: int) -> None:
    """Copy the file before an upgrade, for going back. Only a whole copy replaces an earlier one."""
    draft = Path(f"{path}.copying")
    draft.unlink(missing_ok=True)
    if shutil.disk_usage(path).free < path.stat().st_size:
        raise OSError("the disk has no room for the copy that an upgrade makes")
    try:
        with closing(sqlite3.connect(draft)) as copy:
            connection.backup(copy)
        for ending in ("-wal", "-shm"):
            Path(f"{path}.v{version}{ending}").unlink(missing_ok=True)
        os.replace(draft, f"{path}.v{version}")
    finally:
        draft.unlink(missing_ok=True)


def _wipe_arguments(connection: sqlite3.Connection, path: Path) -> None:
    """Erase commands' arguments from the pages that SQLite has marked as free, and from copies."""
    wipe = "VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"
    connection.executescript(wipe)
    for copy_path in path.parent.glob(f"{path.name}.v?"):
        try:
            with closing(_connect(copy_path)) as copy:
                copy.executescript(_HIDE_ARGUMENTS + wipe)
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):  # or else the copy is damaged for good
                raise
