"""Other users' own daemons, as the core and the reader of their files see them."""

import json
import os

import pytest
from fake_clock import FakeClock
from simulation.bench import Bench

from leased.core import events
from leased.core.figures import Claim, GpuProcess, Sample
from leased.daemon import claims
from leased.processes import read_process
from leased.protocol import GrowCall, Held, Refusal
from leased.units import GIB, MAX_BYTES


def test_a_claim_counts_once_whether_it_is_in_use_or_not():
    bench = Bench()
    bench.feed(events.Claimed("c0", Claim(14 * GIB, leases=1, pids=[5])))
    bench.sample = lambda: bench.feed(
        Sample("c0", bench.now, 9 * GIB, [GpuProcess(5, "", 9 * GIB)])
    )
    bench.ask("too large", 10, 1)
    bench.ask("fits", 8, 1)
    bench.run(5)
    assert list(bench.started) == ["fits"]


@pytest.mark.parametrize(("since", "gives_way"), [(1, True), (3, False), (None, False)])
def test_of_two_daemons_that_wait_for_each_other_the_later_gives_way(since, gives_way):
    bench = Bench()
    tenant = bench.ask("grows", 10, 1e9, metered=True)
    bench.run(2)
    bench.feed(events.Claimed("c0", Claim(11 * GIB, leases=1, stuck_since=since)))
    held = Held(card="c0", context=True, counted_bytes=10 * GIB)
    call = GrowCall(epoch=1, held=held, wanted_bytes=20 * GIB, timeout_ms=10**6, repeats=True)
    bench.feed(events.GrowthAsked(tenant, 50, call))
    bench.run(3)
    assert [refusal.cause for refusal in bench.told(tenant, Refusal)] == ["deadlock"] * gives_way
    assert bench.machine.view.claims()["c0"].stuck_since == (None if gives_way else 2)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """One user's two daemons, which count each other as two users' do."""
    monkeypatch.setattr(claims, "FOLDER", tmp_path)
    return claims.Claims(tmp_path / "state"), claims.Claims(tmp_path / "state" / "cards-1")


def test_while_one_has_its_turn_the_other_grants_nothing(pair):
    one, other = pair
    with one.turn(["c"]):
        one.publish([], {"c": Claim(GIB)})
        with other.turn(["c"]) as found:
            assert found["c"].charged_bytes == MAX_BYTES
    with other.turn(["c"]) as found:
        assert found["c"].charged_bytes == GIB
    assert one.read(["c"]) == {"c": Claim()}


def test_a_turn_that_never_ends_is_passed_and_a_removed_file_comes_back(
    pair, monkeypatch, tmp_path
):
    one, other = pair
    monkeypatch.setattr(claims, "STOPPED_SECONDS", 0)
    for _ in range(2):
        for path in tmp_path.glob("leased-claims-*"):
            path.unlink()
        one.publish([], {"c": Claim(GIB)})
    with one.turn(["c"]):
        for expected in (MAX_BYTES, GIB):
            with other.turn(["c"]) as found:
                assert found["c"].charged_bytes == expected


def test_the_lock_is_awaited_once_for_20_ms_and_passed_after_two_seconds(pair, monkeypatch):
    one, other = pair
    clock = FakeClock(monkeypatch, claims)

    def claimed_at(now):
        clock.now = now
        with other.turn(["c"]) as found:
            return found["c"].charged_bytes, round(clock.now - now, 2)

    with one.turn(["c"]):
        assert list(map(claimed_at, (1, 2.9, 3.1))) == [(MAX_BYTES, 0.02), (MAX_BYTES, 0), (0, 0)]


def test_files_that_are_no_claims_or_whose_processes_have_ended_count_for_nothing(pair, tmp_path):
    one, other = pair
    one.publish([], {"c": Claim(-GIB, -3)})
    [published] = tmp_path.glob("leased-claims-*")
    family, own = json.loads(published.read_text())[0], read_process(os.getpid())
    stale = json.dumps([family, [[own.pid, own.start_ticks + 1], [2**70, 1]], {"c": [GIB]}])
    for number, text in enumerate([stale, "", "[" * 10**5, '{"a": 1}', f'["{family}", [[1]], 7]']):
        (tmp_path / f"leased-claims-{number}").write_text(text)
    os.mkfifo(tmp_path / "leased-claims-pipe")
    (tmp_path / "leased-claims-folder").mkdir()
    assert other.read(["c"]) == {"c": Claim()}


@pytest.mark.parametrize(("size", "charged"), [(2**20, GIB), (2**20 + 1, 0)])
def test_only_a_files_first_mib_is_read(pair, tmp_path, size, charged):
    one, other = pair
    one.publish([], {"c": Claim(GIB)})
    [published] = tmp_path.glob("leased-claims-*")
    published.write_text(published.read_text().strip().rjust(size))
    assert other.read(["c"])["c"].charged_bytes == charged
