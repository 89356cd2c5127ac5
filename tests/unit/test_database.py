import sqlite3
import time
from contextlib import closing

import pytest

from leased.core.sizes import Project, Record
from leased.daemon import database, store
from leased.daemon.database import Database
from leased.daemon.store import Store
from leased.errors import CannotStart

RECORD = Record((5, 7), (1, 2), 1.5, 3, True)


def with_one_size(path):
    with closing(Database(path)) as opened:
        Store(opened).put_learned(Project(0, "p"), "t", RECORD)


def records(opened):
    return {name: record for page in Store(opened).sizes(0, "p") for _, name, record in page}


def test_a_database_is_copied_before_it_is_migrated(tmp_path, monkeypatch):
    with_one_size(tmp_path / "db")
    version = len(database.MIGRATIONS)
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "CREATE TABLE added (x)"])
    with closing(Database(tmp_path / "db")) as opened:
        assert records(opened) == {"t": RECORD}
        assert opened.read("SELECT count(*) FROM added") == [(0,)]
    with closing(sqlite3.connect(tmp_path / f"db.v{version}")) as copy:
        assert copy.execute("PRAGMA user_version").fetchone() == (version,)
        assert copy.execute("SELECT name FROM sizes").fetchall() == [("t",)]


def test_a_newer_database_is_refused_untouched(tmp_path):
    with_one_size(tmp_path / "db")
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.execute("PRAGMA user_version=999")
    before = (tmp_path / "db").read_bytes()
    with pytest.raises(CannotStart, match="written by a newer leased"):
        Database(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == before


@pytest.mark.parametrize("offset", [0, 4096, 20480])
def test_a_damaged_database_is_kept_and_replaced(tmp_path, offset):
    with_one_size(tmp_path / "db")
    with (tmp_path / "db").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4096)
    damaged = (tmp_path / "db").read_bytes()
    with closing(Database(tmp_path / "db")) as opened:
        assert "damaged" in opened.damage
        assert Store(opened).import_sizes(0, [("p", "new", RECORD)])
    assert damaged in [path.read_bytes() for path in tmp_path.glob("db.damaged-*")]


def test_what_a_full_disk_refused_is_written_later(tmp_path):
    with closing(Database(tmp_path / "db")) as opened:
        opened.read("PRAGMA max_page_count=1")
        Store(opened).put_learned(Project(0, "p"), "t" * 50_000, RECORD)
        opened.commit()
        assert "disk is full" in opened.failure
        opened.read("PRAGMA max_page_count=1000")
    with closing(Database(tmp_path / "db")) as opened:
        assert list(records(opened).values()) == [RECORD]


def test_history_is_bounded_by_age_and_by_length(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_HISTORY_ROWS", 5)
    with closing(Database(tmp_path / "db")) as opened:
        sql = "INSERT INTO history VALUES (NULL, ?, 1, 0, 0, '', '', '', '', 1, 1, 1, 0, 0, '')"
        opened.apply((sql, [time.time() - age * 100]) for age in reversed(range(10)))
        for keep_seconds, left in ((10_000, 5), (250, 3)):
            Store(opened).prune_history(keep_seconds)
            assert opened.read("SELECT count(*) FROM history") == [(left,)]
