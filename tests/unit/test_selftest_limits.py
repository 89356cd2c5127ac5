"""The selftest's sizes, tries and time limits, on a card that is only a number."""

import contextlib
import queue
import subprocess
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from fake_clock import FakeClock, taking

from leased.client.cli import selftest
from leased.client.cli.selftest import checks, child
from leased.core.events import CardFound
from leased.driver import ReadFailed
from leased.errors import NoDriver
from leased.protocol import Card, Holder, Status
from leased.units import GIB, MIB


class Bench:
    """Stands in for the driver, the daemon and the child. `asked` has the child's commands."""

    def __init__(self, monkeypatch):
        self.clock = FakeClock(monkeypatch, checks)
        self.asked, self.leases, self.held = [], [], 0
        self.driver = SimpleNamespace(used_bytes=lambda card: self.held)
        self.card = Card(free_bytes=20 * GIB)
        self.block = Mock(peak_bytes=0, grant=Mock(lease=1))
        self.child = MagicMock(ask=self.ask)
        self.child.__enter__.return_value = self.child
        monkeypatch.setattr(checks, "Child", lambda: self.child)
        monkeypatch.setattr(checks, "holding", self.holding)
        monkeypatch.setattr(checks, "hello_for", Mock())
        status = Status(cards=[self.card] * 2, context_bytes=600 * MIB, listing_share=0.04)
        self.checks = checks.Checks(self.driver, CardFound("c", 0, "", 24 * GIB), status, 60)
        self.checks._as_daemon_sees = lambda: self.card

    def holding(self, name, demand, *others, **options):
        self.leases.append(demand.memory_bytes)
        return contextlib.nullcontext(self.block)

    def ask(self, *call, extra_seconds=0):
        self.asked.append(call)
        assert len(self.asked) < 100
        if call[0] in ("allocate", "free"):
            self.held = call[1] if call[1:] else 0
        return 0


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


@pytest.mark.parametrize(("spoiled", "verdict"), [(9, "ok"), (10, "FAIL")])
def test_one_clean_try_in_ten_shows_that_the_total_counts(bench, spoiled, verdict):
    def used_bytes(card):
        return bench.held if bench.asked.count(("free",)) >= spoiled else 0

    bench.driver.used_bytes = used_bytes
    assert bench.checks._total()[0] == verdict


def test_half_a_gib_is_measured_under_a_lease_with_room_for_a_context_of_two(bench):
    assert bench.checks._total()[:2] == ("ok", "512 MiB showed as 512 MiB")
    assert bench.leases == [2560 * MIB]


def test_the_lease_that_must_grow_is_a_quarter_of_what_is_held(bench, monkeypatch):
    monkeypatch.setattr(checks, "check", Mock())
    monkeypatch.setattr(checks, "cards", Mock())
    bench.card = Card(holders=[Holder(id=1, memory_bytes=GIB)])
    bench.block.peak_bytes = GIB
    assert bench.checks._meter()[0] == "ok"
    assert (bench.leases[-1], bench.asked[-1]) == (128 * MIB, ("hold", 512 * MIB, 0))


@pytest.mark.parametrize(
    ("cost", "verdict", "seconds"),
    [(0.029, "ok", 1.595), (0.031, "differs", 1.705), (2, "differs", 15)],
)
def test_listings_are_timed_five_times_with_pauses_and_each_card_needs_one_in_1500_ms(
    bench, cost, verdict, seconds
):
    bench.driver.processes = lambda card, used: bench.clock.sleep(cost)
    assert bench.checks._listing()[0] == verdict
    assert bench.clock.now == pytest.approx(seconds)


@pytest.mark.parametrize(("mib", "advised"), [(700, 700), (701, 750)])
def test_the_context_that_is_advised_is_rounded_up_to_50_mib(bench, mib, advised):
    bench.checks._try_pytorch = lambda: mib * MIB
    assert f'context = "{advised}MiB"' in bench.checks._context()[2]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (0.011, ("ok", "free after 12 ms")),
        (0.999, ("ok", "free after 1.0 s")),
        (9, ("differs", "free after 9.0 s")),
        (11, ("differs", "still held after 10.0 s")),
    ],
)
def test_a_killed_processes_memory_is_timed_to_2_ms_for_ten_seconds(bench, seconds, expected):
    bench.driver.used_bytes = lambda card: bench.held if bench.clock.now < seconds else 0
    assert bench.checks._linger()[:2] == expected


def test_a_spike_of_50_ms_is_tried_five_times(bench):
    bench.checks._is_named = True
    assert bench.checks._spike()[0] == "differs"
    assert [call[2] for call in bench.asked if call[0] == "hold"] == [0.05] * 5


def test_two_of_three_jobs_fit_at_once_and_each_holds_its_memory_twice(bench):
    assert bench.checks._jobs()[0] == "ok"
    assert bench.asked == [("compete", 8 * GIB, 8 * GIB, 0.5, 60)] * 6


@pytest.mark.parametrize(("seconds", "hangs"), [(119, False), (121, True)])
def test_the_child_has_two_minutes_for_a_command(monkeypatch, seconds, hangs):
    monkeypatch.setattr(subprocess, "Popen", start := Mock())
    start().stdout.readline.return_value = '["", 1]'
    monkeypatch.setattr(child, "select", Mock(select=lambda *given: [seconds < given[3]]))
    with pytest.raises(NoDriver, match="CUDA hangs") if hangs else contextlib.nullcontext():
        child.Child().ask("load_pytorch")


@pytest.mark.parametrize(("seconds", "hangs"), [(29, False), (31, True)])
def test_a_card_has_30_s_to_describe_itself(monkeypatch, seconds, hangs):
    found = Mock(get=taking(seconds, error=queue.Empty()))
    monkeypatch.setattr(selftest, "queue", Mock(Queue=lambda: found, Empty=queue.Empty))
    with pytest.raises(ReadFailed, match="does not answer") if hangs else contextlib.nullcontext():
        selftest._describe(Mock(start=lambda: 0), Card())
