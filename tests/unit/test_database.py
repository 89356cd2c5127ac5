import asyncio
import sqlite3
import time
from contextlib import closing
from unittest import mock

import pytest
from fake_clock import FakeClock
from harness import TESTS

from leased.core.events import CardFound, Joined, Learned, Rules
from leased.core.records import Facts, Most, Record
from leased.daemon import database, schema, store
from leased.daemon.database import Database
from leased.daemon.host import Connection, Host
from leased.daemon.store import Store
from leased.daemon.wire import NamedSize
from leased.errors import CannotStart
from leased.protocol import HelloCall, Origin
from leased.settings import Settings

RECORD = Record((5, 7), (1, 2), 1.5, 3, True)


def with_one_size(path):
    with closing(Database(path)) as opened:
        Store(opened).put_learned(Learned(0, "p", Facts(), "t", RECORD))


def records(opened):
    return {name: record for page in Store(opened).sizes(0, "p") for _, name, record in page}


def test_a_database_is_copied_before_it_is_migrated(tmp_path, monkeypatch):
    with_one_size(tmp_path / "db")
    version = len(schema.MIGRATIONS)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE added (x)"])
    with closing(Database(tmp_path / "db")) as opened:
        assert records(opened) == {"t": RECORD}
        assert opened.read("SELECT count(*) FROM added") == [(0,)]
    with closing(sqlite3.connect(tmp_path / f"db.v{version}")) as copy:
        assert copy.execute("PRAGMA user_version").fetchone() == (version,)
        assert copy.execute("SELECT name FROM sizes").fetchall() == [("t",)]


def test_a_damaged_copy_from_an_earlier_upgrade_harms_nothing(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript((TESTS / "formats" / "state-1.sql").read_text())
    (tmp_path / "db.v1").write_bytes(b"not a database" * 1000)
    with closing(Database(tmp_path / "db")) as opened:
        assert opened.read("SELECT count(*) FROM sizes") == [(3,)] and not opened.damage
    with closing(sqlite3.connect(tmp_path / "db.v1")) as copy:
        assert copy.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_database_that_cannot_be_read_is_not_taken_for_empty(tmp_path):
    (tmp_path / "db").mkdir()
    with pytest.raises(CannotStart, match="what has been granted is unknown"):
        Database(tmp_path / "db")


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
        Store(opened).put_learned(Learned(0, "p", Facts(), "t" * 50_000, RECORD))
        opened.commit()
        assert "disk is full" in opened.failure
        opened.read("PRAGMA max_page_count=1000")
    with closing(Database(tmp_path / "db")) as opened:
        assert list(records(opened).values()) == [RECORD]


def test_a_failed_write_is_tried_again_after_two_seconds(tmp_path, monkeypatch):
    clock = FakeClock(monkeypatch, database)
    with closing(Database(tmp_path / "db")) as opened:
        opened.read("PRAGMA max_page_count=1")
        Store(opened).put_fact("long", "x" * 50_000)
        opened.commit()
        opened.read("PRAGMA max_page_count=1000")
        for clock.now, is_failing in ((1.9, True), (2.1, False)):
            opened.commit()
            assert bool(opened.failure) == is_failing


def test_at_most_100_000_rows_of_history_wait_for_the_disk(tmp_path):
    opened = Database(tmp_path / "no such folder" / "db")
    for _ in range(100_001):
        opened.append_history("history", {"name": "t"})
    assert len(opened.unwritten("history")) == 100_000


def test_history_is_pruned_5000_rows_at_a_time(tmp_path):
    with closing(Database(tmp_path / "db")) as opened:
        for _ in range(5003):
            Store(opened).put_interval("c", None, 1, seconds=1, ended=0)
        opened.commit()
        Store(opened).prune_history(100)
        assert opened.read("SELECT count(*) FROM stays") == [(3,)]


def test_an_origin_outlasts_the_history_by_30_days_and_is_looked_for_hourly(tmp_path, monkeypatch):
    clock, expires_at = FakeClock(monkeypatch, store), 31 * 86400
    with closing(Database(tmp_path / "db")) as opened:
        kept = Store(opened)
        kept.put_origin(1, Origin(run_id="7"))
        for seconds, left in ((-10, 1), (3580, 1), (3600, 0)):
            clock.now = expires_at + seconds
            kept.prune_history(86400)
            opened.commit()
            assert opened.read("SELECT count(*) FROM origins") == [(left,)]


def test_a_record_reads_back_with_its_weeks(tmp_path):
    weeks = {"week": 9, "this_week": Most(1, 2, 3, 4, 5, 6), "week_before": Most(7, 8, 9, 1, 2, 3)}
    record = RECORD._replace(**weeks, needs=2, needs_since=8)
    with closing(Database(tmp_path / "db")) as opened:
        Store(opened).import_sizes(0, [NamedSize("p", "t", record)])
        assert records(opened) == {"t": record}


def test_history_is_bounded_by_age_and_by_length(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_HISTORY_ROWS", 5)
    with closing(Database(tmp_path / "db")) as opened:
        values = "NULL, ?, 1, 0, 0, '', '', '', '', 1, 1, 1, 0, 0, '', 0, 0, 0, 0, 0, 0"
        sql = f"INSERT INTO history VALUES ({values})"
        opened.apply((sql, [time.time() - age * 100]) for age in reversed(range(10)))
        for keep_seconds, left in ((10_000, 5), (250, 3)):
            Store(opened).prune_history(keep_seconds)
            assert opened.read("SELECT count(*) FROM history") == [(left,)]


def test_sizes_expire_by_their_last_run_and_those_of_format_1_from_the_upgrade(
    tmp_path, monkeypatch
):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript((TESTS / "formats" / "state-1.sql").read_text())
    with closing(Database(tmp_path / "db")) as opened:
        kept, today = Store(opened), time.time()

        def names_after(days):
            monkeypatch.setattr(time, "time", lambda: today + days * 86400)
            for _ in range(4):
                kept.expire_sizes(90 * 86400)
            return [name for page in kept.sizes(0, "") for _, name, _ in page]

        assert len(names_after(89)) == 3
        kept.put_learned(Learned(0, "lib", Facts(), "test_it.py::test_one", RECORD))
        assert names_after(91) == ["test_it.py::test_one"]
        assert names_after(180) == []


def test_a_job_reads_only_the_sizes_of_its_tests(tmp_path):
    async def read():
        host = Host(Rules(), Store(opened), mock.Mock())
        host.add_card(CardFound("c", 0, "card", 2**34))
        host.connections[1] = Connection()
        host.feed(Joined(1, HelloCall(project="p")))
        host.read_sizes(1, ["a::t[7]", "a::t[new]", "b::t"])
        return host._machine._state.tenants[1].project.records

    with closing(Database(tmp_path / "db")) as opened:
        stale = [("p", f"{file}::t[{n}]", RECORD) for file in "ac" for n in range(5000)]
        Store(opened).import_sizes(0, stale)
        found = asyncio.run(read())
    assert {name: record for name, record in found.items() if record} == {"a::t[7]": RECORD}


def test_sizes_are_read_500_at_a_time(tmp_path):
    names, statements = [f"t{n}" for n in range(501)], []
    with closing(Database(tmp_path / "db")) as opened:
        kept = Store(opened)
        kept.import_sizes(0, [NamedSize("p", name, RECORD) for name in names])
        assert [len(page) for page in kept.sizes(0, "p") if page] == [500, 1]
        read = opened.read
        opened.read = lambda sql, values: statements.append(read(sql, values)) or statements[-1]
        kept.sizes_named(0, "p", names)
        assert list(map(len, statements)) == [500, 1]


def test_the_history_has_two_million_rows_at_most(tmp_path):
    with closing(Database(tmp_path / "db")) as opened:
        sql = "INSERT INTO stays (id, ended, seconds, cards, memory_bytes) VALUES (?, ?, 1, 'c', 1)"
        opened.apply((sql, [number, time.time()]) for number in (1, 2, 2_000_001))
        Store(opened).prune_history(86400)
        assert opened.read("SELECT id FROM stays") == [(2,), (2_000_001,)]


@pytest.mark.parametrize(
    ("days", "rows", "sizes"), [(29, 1, 1), (31, 0, 1), (89, 0, 1), (91, 0, 0)]
)
def test_by_default_history_lasts_30_days_and_a_size_90(tmp_path, monkeypatch, days, rows, sizes):
    clock = FakeClock(monkeypatch, store)
    with closing(Database(tmp_path / "db")) as opened:
        kept = Store(opened)
        kept.import_sizes(0, [NamedSize("p", "t", RECORD)])
        kept.put_interval("c", None, 1, seconds=1, ended=clock.time())
        opened.commit()
        clock.now = days * 86400
        for _ in range(2):
            kept.prune_history(Settings().history_seconds)
            kept.expire_sizes(Settings().keep_sizes_seconds)
        assert (len(opened.read("SELECT 1 FROM stays")), len(records(opened))) == (rows, sizes)


def test_a_size_outlasts_a_short_keep_sizes_by_a_tenth_at_most(tmp_path, monkeypatch):
    clock = FakeClock(monkeypatch, store)
    with closing(Database(tmp_path / "db")) as opened:
        kept = Store(opened)
        kept.import_sizes(0, [NamedSize("p", "t", RECORD)])
        for clock.now, left in ((99, 1), (108, 1), (110, 0)):
            for _ in range(3):
                kept.expire_sizes(100)
            assert len(records(opened)) == left


def test_the_log_is_moved_into_the_file_only_once_it_has_4000_pages(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as empty:
        empty.executescript("PRAGMA page_size=512; VACUUM")  # so that this writes little
    with closing(schema.open_for_use(tmp_path / "db")) as opened:
        before = (tmp_path / "db").stat().st_size
        for pages, is_moved in ((3500, False), (600, True)):
            with opened:
                opened.execute("INSERT INTO facts VALUES (?, zeroblob(?))", [pages, pages * 512])
            assert ((tmp_path / "db").stat().st_size > before) == is_moved


def test_the_loop_waits_50_ms_for_anothers_lock_on_the_file(tmp_path):
    with closing(Database(tmp_path / "db")) as opened:  # SQLite's clock has no stand-in
        assert opened.read("PRAGMA busy_timeout") == [(50,)]


def test_a_copy_to_memory_waits_a_second_for_anothers_lock(tmp_path, monkeypatch):
    with_one_size(tmp_path / "db")
    monkeypatch.setattr(sqlite3, "connect", connect := mock.Mock(wraps=sqlite3.connect))
    schema.copy_to_memory(tmp_path / "db").close()
    assert connect.call_args.kwargs["timeout"] == 1
