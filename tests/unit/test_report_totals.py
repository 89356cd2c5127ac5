"""The one pass over the history from which a report is made."""

import pytest

from leased.core.events import CardFound, Ended, Owner, Rules
from leased.daemon.database import history_row, insertion
from leased.daemon.reports import Question, timeline
from leased.daemon.reports.__main__ import answer
from leased.daemon.schema import open_for_use
from leased.protocol import ReportCall
from leased.units import GIB

NOW = 1.8e9
CARDS = [CardFound(f"card{n}", n, "", 24 * GIB) for n in range(8)]


def lease(ago, gib=1, card=0, name="t"):
    return Ended(
        owner=Owner(uid=0, project="lib", job="pr", origin=0, job_number=1),
        tenant=1,
        priority=0,
        name=name,
        outcome="passed",
        ended_at=NOW - ago,
        waited_seconds=0,
        wanted_cards=1,
        memory_bytes=gib * GIB,
        cards=[f"card{card}"],
        seconds=10,
        peak_bytes=gib * GIB,
    )


@pytest.fixture
def database(tmp_path):
    opened = open_for_use(tmp_path / "leased.db")
    yield opened
    opened.close()


def store(database, leases):
    with database:
        for lease in leases:
            database.execute(*insertion("history", history_row(lease)))


def report(database, running=(), **call):
    question = Question(
        path="",
        call=ReportCall(**call),
        cards=CARDS,
        rules=Rules(),
        asked_at=NOW,
        running=running,
        job_number=0,
    )
    return answer(database, question)


def test_a_report_costs_sqlite_little_more_than_reading_the_history(database):
    store(database, [lease(2000 - n, 1 + n % 7, n % 8, f"t{n % 50}") for n in range(2000)])
    work = []
    database.set_progress_handler(lambda: work.append(1), 100)
    database.execute("SELECT * FROM history").fetchall()
    one_read = len(work)
    assert report(database, timeline=True).requests == 2000
    assert len(work) - one_read < 3 * one_read


def test_a_timeline_draws_the_largest_leases_and_merges_all_the_rest(database, monkeypatch):
    monkeypatch.setattr(timeline, "BLOCKS_IN_ALL", 3 * len(CARDS))
    store(database, [lease(100 - 10 * n, gib) for n, gib in enumerate([2, 7, 1, 9, 3, 8, 4])])
    blocks = report(database, timeline=True).cards[0].blocks
    assert [block.memory_bytes / GIB for block in blocks if not block.merged] == [9, 8, 7]
    assert sum(block.merged for block in blocks) == 4
    assert sum(block.memory_bytes * block.seconds for block in blocks) == pytest.approx(340 * GIB)


def test_growth_counts_from_before_the_period_but_not_from_a_lease_that_is_ending(database):
    store(database, [lease(5000, gib=1), lease(50, gib=3)])
    found = report(database, running=[lease(0, gib=9)], since_seconds=100)
    assert [(test.before_bytes, test.after_bytes) for test in found.grown] == [(GIB, 3 * GIB)]
    assert found.requests == 2
