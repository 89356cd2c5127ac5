"""The client's time limits and bounds, on a fake clock and with no daemon."""

import contextlib
import os
import socket
import subprocess
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from fake_clock import taking

from leased.client import cards, discovery, link, tenant
from leased.client.connection import ConnectionLost
from leased.client.environment import Environment
from leased.client.leasing import Leasing, WhileWaiting
from leased.client.meter import check, install, probe
from leased.client.meter.page import Refuser
from leased.client.ranks import group, launch
from leased.errors import NoDriver, Unreachable
from leased.protocol import AcquireCall, Refusal, Welcome


class Clock:
    now = 1000.0

    def sleep(self, seconds):
        assert 0 < seconds < 0.5
        self.now += seconds


@pytest.fixture
def clock(monkeypatch, tmp_path):
    clock = Clock()
    for module in (discovery, link, group):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    for module in (discovery, group):
        monkeypatch.setattr(module, "sleep", clock.sleep)
    monkeypatch.setenv("LEASED_SOCKET", str(tmp_path / "absent"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("LEASED_RESTART_WAIT", raising=False)
    return clock


@pytest.mark.parametrize(("is_hurried", "seconds"), [(False, 30), (True, 3)])
def test_an_absent_daemon_is_awaited_briefly_once_the_work_is_done(clock, is_hurried, seconds):
    daemon = discovery.Daemon(limit_seconds=3600)
    daemon.hurry(is_hurried)
    with pytest.raises(Unreachable):
        daemon.connect(since=1000.0)
    assert clock.now - 1000 == pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize(("wait", "silence"), [("", 3600), ("1s", 5), ("8s", 8)])
def test_a_silent_daemon_is_awaited_for_at_least_five_seconds(clock, monkeypatch, wait, silence):
    monkeypatch.setenv("LEASED_RESTART_WAIT", wait)
    assert discovery.Daemon(limit_seconds=3600).silence_seconds == silence


@pytest.mark.parametrize(("size", "left"), [(10 * 2**20, 10 * 2**20), (10 * 2**20 + 1, 0)])
def test_a_users_own_daemon_has_an_idle_limit_and_a_bounded_log(clock, monkeypatch, size, left):
    monkeypatch.setattr(discovery.subprocess, "call", start := Mock(return_value=0))
    daemon = discovery.Daemon()
    log = daemon._state_dir / "daemon.log"
    log.parent.mkdir(parents=True)
    log.touch()
    os.truncate(log, size)
    daemon._start()
    assert log.stat().st_size == left
    assert "--on-demand 5m" in " ".join(start.call_args.args[0])


@pytest.mark.parametrize(("lasts_seconds", "survives"), [(0.9, False), (1.1, True)])
def test_restarts_add_up_unless_the_daemon_works_in_between(clock, lasts_seconds, survives):
    daemon = discovery.Daemon()
    daemon.connect = lambda since: Mock(greet=lambda hello: Welcome())

    def exchange(connection):
        clock.now += lasts_seconds
        if clock.now < 1100:
            raise ConnectionLost("it crashed")

    own = link.Link(daemon)
    try:
        own.converse(exchange)
    except Unreachable:
        assert not survives
    else:
        assert survives
    finally:
        own.close()


@pytest.mark.parametrize(("limit", "sent"), [(0, 0.001), (2, 2)])
def test_a_time_limit_of_zero_is_not_sent_as_the_default_of_an_hour(limit, sent):
    connection = Mock(receive=Refusal)
    own = Mock(connection=connection, converse=lambda exchange: exchange(connection))
    Leasing(own).acquire(AcquireCall(), limit, WhileWaiting())
    assert connection.send.call_args.args[0].timeout_seconds == sent


@pytest.mark.parametrize(("may_have_others", "seconds"), [(True, 30), (False, 1)])
def test_a_rank_waits_long_only_while_others_may_come(clock, monkeypatch, may_have_others, seconds):
    monkeypatch.setattr(group.Group, "_connect_to_leader", Mock(side_effect=OSError))
    place = SimpleNamespace(rank=1, name="run", may_have_others=lambda: may_have_others)
    assert not group.Group(place).peers
    assert clock.now - 1000 == pytest.approx(seconds, abs=0.1)


@pytest.mark.parametrize(("digits", "is_read"), [(7, True), (8, False)])
def test_an_absurd_number_of_ranks_is_ignored(digits, is_read):
    assert bool(launch.find({"LOCAL_RANK": "0", "LOCAL_SIZE": "9" * digits})) == is_read


@pytest.mark.parametrize(("digits", "number"), [(18, 10**18 - 1), (19, 0)])
def test_a_tenants_number_that_may_not_fit_the_protocol_is_ignored(monkeypatch, digits, number):
    monkeypatch.setenv("LEASED_TENANT", "9" * digits)
    assert tenant._enclosing_tenant() == number


def test_a_uuids_prefix_alone_names_no_card(monkeypatch):
    monkeypatch.delenv(cards.VISIBLE, raising=False)
    own = cards.Cards(cards.Local(["GPU-aa", "GPU-bb"]), [], Environment(), Mock())
    assert own.named("GPU-b") == ["GPU-bb"]
    assert own.named("GPU-") == []


@pytest.mark.parametrize(("minutes", "stays"), [(59, True), (61, False)])
def test_a_page_that_nobody_maps_is_removed_after_an_hour(tmp_path, monkeypatch, minutes, stays):
    monkeypatch.setattr(install, "PAGES", tmp_path)
    page = tmp_path / f"{install.PREFIX}x"
    page.touch()
    os.utime(page, (0, time.time() - 60 * minutes))
    install._remove_abandoned(tmp_path / "folders")
    assert page.exists() == stays


def test_a_path_that_would_overwrite_the_library_is_refused():
    library = b"".join(
        mark.ljust(1000, b"_") for mark in (b"DRIVER-NEEDED@", b"@DRIVER-PATH@", b"@PAGE-PATH@")
    )
    assert len(install._with_paths(library, "x" * 999, "page")) == 3000
    with pytest.raises(install.Unmetered, match="over 1000 bytes"):
        install._with_paths(library, "x" * 1000, "page")


def test_the_meter_has_a_folder_though_its_usual_name_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(install.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / f"leased-meter-{os.getuid()}").symlink_to(tmp_path)
    assert install._base_folder() == tmp_path / "cache" / "leased"


@pytest.mark.parametrize(("seconds", "hangs"), [(59, False), (61, True)])
def test_a_child_has_a_minute_to_list_the_cards(monkeypatch, seconds, hangs):
    done, late = Mock(returncode=0, stdout=""), subprocess.TimeoutExpired("", 0)
    monkeypatch.setattr(subprocess, "run", taking(seconds, done, late))
    with pytest.raises(NoDriver, match="CUDA hangs") if hangs else contextlib.nullcontext():
        cards.probe()


@pytest.mark.parametrize(("seconds", "problem"), [(59, ""), (61, "the check hangs")])
def test_the_meters_check_has_a_minute(monkeypatch, seconds, problem):
    done, late = Mock(returncode=0, stdout=""), subprocess.TimeoutExpired("", 0)
    monkeypatch.setattr(subprocess, "run", taking(seconds, done, late))
    assert check._run_probes("driver", "", []) == (problem, False)


def test_the_meters_check_tries_twenty_minor_versions_of_each_cuda_from_11_3():
    asked, newest = set(), 13000
    driver = SimpleNamespace(
        cuDriverGetVersion=lambda found: setattr(found._obj, "value", newest),
        cuGetProcAddress_v2=lambda name, entry, version, *others: asked.add(version),
    )
    probe.check_entries(driver, "meter")
    assert sorted(asked) == [*range(11030, 11200, 10), *range(12000, 12200, 10), 13000]
    newest = 11080
    with pytest.raises(SystemExit, match="the meter needs 12"):
        probe.check_entries(driver, "meter")


@pytest.mark.parametrize(("free_mib", "status"), [(16, None), (15, 75)])
def test_the_meters_check_is_inconclusive_unless_16_mib_are_free(free_mib, status):
    card = SimpleNamespace(data_bytes=0, refused_by=Refuser.DRIVER, limit=0)
    page = Mock(read=lambda: {"c": card})
    page.allow = lambda allowed: setattr(card, "limit", min(allowed[0].limit_bytes, free_mib << 20))
    page.cap = lambda uuid, size: setattr(card, "limit", size)

    def allocate(pointer, size):
        if card.data_bytes + size.value > card.limit:
            return 2
        card.data_bytes += size.value
        return 0

    with pytest.raises(SystemExit, match=str(status)) if status else contextlib.nullcontext():
        probe._check_memory(page, "c", allocate, lambda at: setattr(card, "data_bytes", 0), "")


@pytest.mark.parametrize(("seconds", "is_sent"), [(0.9, True), (1.1, False)])
def test_a_daemon_has_a_second_to_take_the_jobs_log(clock, monkeypatch, seconds, is_sent):
    sent = []

    def send_fds(sender, *message):
        sent.append(taking(seconds, error=TimeoutError())(timeout=sender.gettimeout()))

    monkeypatch.setattr(socket.socket, "connect", Mock())
    monkeypatch.setattr(socket, "send_fds", send_fds)
    daemon = discovery.Daemon()
    daemon.connect = lambda since: Mock(greet=lambda hello: Welcome(tenant=1))
    with contextlib.closing(link.Link(daemon)) as own:
        own.connect()
    assert bool(sent) == is_sent


def test_rank_0_looks_four_times_a_second_whether_the_others_may_still_come(clock, monkeypatch):
    looks = []

    def accept(listener):
        clock.sleep(listener.gettimeout())
        raise TimeoutError

    def may_have_others():
        looks.append(clock.now - 1000)
        return clock.now < 1001.6

    for name, stand_in in (("bind", Mock()), ("listen", Mock()), ("accept", accept)):
        monkeypatch.setattr(socket.socket, name, stand_in)
    group.Group(SimpleNamespace(rank=0, size=2, name="run", may_have_others=may_have_others))
    assert looks[:4] == [1, 1.25, 1.5, 1.75]
