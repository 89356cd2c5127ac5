"""The one pass over the history from which a report is made."""

import inspect
import io
import json
import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest

from leased.client.plugin.report.grown import GrownTests
from leased.core.events import CardFound, Ended, Owner, Rules
from leased.daemon.database import history_row, insertion
from leased.daemon.reports import Question, replay, timeline, what_if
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


def of_job(ended, number, origin=0):
    owner = ended.owner._replace(job=f"job{number}", job_number=number, origin=origin)
    return ended._replace(owner=owner)


def add_runs(database, *origins):
    sql = "INSERT INTO origins VALUES (?, 0, ?, '', '', '', '')"
    with database:
        database.executemany(sql, [(origin, f"run{origin}") for origin in origins])


def test_each_list_of_a_report_is_bounded(database):
    add_runs(database, *range(1, 203))
    for ago, gib, first_run in ((500, 1, 0), (50, 2, 101)):
        ended = (of_job(lease(ago, gib, name=f"t{n}"), n, first_run + n) for n in range(1, 102))
        store(database, list(ended))
    found = report(database)
    lists = found.jobs, found.job_accounts, found.grown, found.runs, found.largest
    assert list(map(len, lists)) == [100, 100, 50, 20, 15]


def test_each_list_of_one_run_is_bounded(database):
    add_runs(database, 1)
    leases = (lease(n / 100)._replace(waited_seconds=5) for n in range(101))
    store(database, [of_job(ended, n, origin=1) for n, ended in enumerate(leases, 1)])
    store(database, [of_job(lease(10), n) for n in range(200, 220)])
    run = report(database, run_id="run1").run
    assert list(map(len, (run.jobs, run.longest_waits, run.holders))) == [100, 15, 15]


@pytest.mark.parametrize(
    ("waited", "holders", "listed"), [(0.09, 1, (0, 0)), (0.12, 2, (1, 2)), (0.12, 3, (1, 0))]
)
def test_a_run_lists_waits_from_100_ms_and_holders_from_50(database, waited, holders, listed):
    add_runs(database, 1)
    store(database, [of_job(lease(0)._replace(waited_seconds=waited), 1, origin=1)])
    store(database, [of_job(lease(10), 2 + n) for n in range(holders)])
    run = report(database, run_id="run1").run
    assert (len(run.longest_waits), len(run.holders)) == listed


@pytest.mark.parametrize(
    ("peak", "declared", "is_listed"),
    [(4, 7.9, False), (4, 8, True), (0.25, 1.2, False), (0.25, 1.25, True)],
)
def test_a_declaration_is_oversized_at_twice_the_peak_and_1_gib_above_it(
    database, peak, declared, is_listed
):
    sizes = {"peak_bytes": int(peak * GIB), "memory_bytes": int(declared * GIB)}
    store(database, [lease(0)._replace(declared=True, **sizes)])
    assert bool(report(database).oversized) == is_listed


def test_a_timeline_of_eight_cards_has_1000_blocks_for_each_and_600_columns(database):
    store(database, [lease(0), *[lease(1190)] * 1000])
    *drawn, merged = report(database, timeline=True).cards[0].blocks
    assert (len(drawn), merged.merged, merged.seconds) == (1000, 1, 2)


def test_a_report_maps_the_history_instead_of_copying_it(database, tmp_path):
    store(database, [lease(0)])
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    report(database)
    assert f"{tmp_path.resolve()}/leased.db\n" in Path("/proc/self/maps").read_text()


def test_a_reports_process_gives_way_before_it_does_anything(monkeypatch):
    steps = []
    monkeypatch.setattr("os.nice", steps.append)
    monkeypatch.setattr("sys.stdin", io.StringIO("no question"))
    with pytest.raises(json.JSONDecodeError):
        runpy.run_path(inspect.getfile(answer), run_name="__main__")
    assert steps == [10]


@pytest.fixture
def replays(monkeypatch):
    """Stand in for the replays of `--what-if`, and note the cards of each."""

    def run(jobs):
        return [replay.Result() for _ in jobs]

    monkeypatch.setattr(what_if, "Replay", Mock(return_value=Mock(run=run)))
    return what_if.Replay


def test_an_imagined_card_loses_2_percent_to_its_driver_and_512_mib_at_most(database, replays):
    report(database, what_if="12.5GiB,80GiB")
    _, cards = replays.call_args.args
    assert [card.capacity_bytes / GIB for card in cards] == [12.25, 79.5]


def test_only_the_latest_30_000_leases_are_replayed(database, replays, monkeypatch):
    monkeypatch.setattr(what_if, "MOST_LEASES", what_if.MOST_LEASES // 1000)  # to keep this quick
    store(database, map(lease, range(31)))
    found = report(database, what_if="24GiB").what_if
    assert (found.leases, found.left_out) == (30, 1)


@pytest.mark.parametrize(("days", "count"), [(6.9, "1 test"), (7.1, "0 tests")])
def test_pytests_summary_has_the_growth_of_the_last_week(database, days, count):
    store(database, [lease(10 * 86400, gib=1), lease(days * 86400, gib=3), lease(0, gib=3)])
    tenant, terminal = Mock(), Mock()
    tenant.link.ask = lambda call, kind: report(database, since_seconds=call.since_seconds)
    GrownTests(tenant).pytest_terminal_summary(terminal)
    terminal.section.assert_called_once_with(f"leased: GPU memory has grown in {count}")
