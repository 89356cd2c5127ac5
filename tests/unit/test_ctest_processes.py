"""The processes beside ctest: when a test's tenant gives up, and how a TIMEOUT is enforced."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from fake_clock import FakeClock
from harness import REPOSITORY

from leased.client.ctest import running, sockets, supervisor, tenant
from leased.processes import read_process

ALIVE = read_process(os.getpid())
ENDED = ALIVE._replace(start_ticks=ALIVE.start_ticks + 1)


@pytest.fixture
def listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with sockets.listen_at(Path("s")) as opened:
        yield opened


@pytest.mark.timeout(5)
def test_a_tenant_leaves_if_its_test_is_killed_between_its_two_calls(listener):
    test = Mock(is_detached=False, lives=Mock(side_effect=[True, False]))
    assert not tenant.await_caller(test, listener, SimpleNamespace(ctest=ALIVE))
    test.enforce_timeout.assert_called_once()  # the supervisor has stopped doing that


@pytest.mark.timeout(5)
def test_a_detached_process_that_never_calls_is_awaited_only_until_ctest_ends(listener):
    test = running.RunningTest(ALIVE, {}, is_detached=True)
    assert not tenant.await_caller(test, listener, SimpleNamespace(ctest=ENDED))


def test_a_caller_is_known_by_its_pid_and_a_silent_one_is_given_up_on(listener):
    with socket.socket(socket.AF_UNIX) as own:
        own.connect("s")
        own.sendall(b"=1,0\n")
        assert tenant.await_caller(running.RunningTest(ALIVE, {}), listener, None)
        caller = sockets.Caller(listener)
        assert (caller.pid, caller.visible) == (os.getpid(), "1,0")
        assert caller.connection.gettimeout() == 5
        caller.answer("page", 7)
        assert own.recv(100) == b"page\n7\n"


def test_a_process_with_no_tests_name_costs_no_scan_of_all_processes(monkeypatch):
    monkeypatch.setattr(supervisor, "all_pids", Mock(side_effect=AssertionError))
    monkeypatch.setattr(supervisor, "environment_of", lambda pid: {})
    assert supervisor._Supervisor(ALIVE, ready=-1)._test_named_by(os.getpid()) is None


def test_ctest_has_two_seconds_to_time_a_test_out_and_then_the_test_is_killed(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(running, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(running, "seconds_since_start", lambda process: clock.now)
    test = running.RunningTest(ENDED, {running.TIMEOUT: "10"})
    test._say = Mock(return_value=True)
    monkeypatch.setattr(running, "kill_all", Mock())
    for clock.now, said, killed in [(14.9, 0, 0), (15.1, 1, 0), (17.0, 1, 0), (17.2, 1, 1)]:
        test.enforce_timeout(waited_seconds=5)
        assert (test._say.call_count, running.kill_all.call_count) == (said, killed)


@pytest.mark.skipif(not shutil.which("ctest"), reason="it needs CMake")
def test_ctests_own_limit_allows_for_an_hours_wait_and_a_minute_to_spare(tmp_path):
    (tmp_path / "leasectl").write_text("#!/bin/sh\necho 'set(LEASED_WAY metered)'\n")
    (tmp_path / "leasectl").chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(lib NONE)\nenable_testing()\n"
        "add_test(NAME t COMMAND true)\nset_tests_properties(t PROPERTIES TIMEOUT 10)\n"
    )
    recipe = f"-DCMAKE_PROJECT_INCLUDE={REPOSITORY}/examples/leased.cmake"
    subprocess.run(["cmake", "-B", "build", recipe], cwd=tmp_path, check=True)
    shown = subprocess.check_output(
        ["ctest", "--show-only=json-v1"],
        cwd=tmp_path / "build",
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    [test] = json.loads(shown)["tests"]
    assert {"name": "TIMEOUT", "value": 3670} in test["properties"]


def test_a_tests_timeout_is_looked_at_every_50_ms(monkeypatch):
    clock, looks = FakeClock(monkeypatch), []
    monkeypatch.setattr(tenant, "select", Mock(select=lambda *given: [clock.sleep(given[3])]))
    test = Mock(is_detached=False, lives=lambda: clock.now < 0.12)
    test.enforce_timeout = lambda: looks.append(clock.now)
    assert not tenant.await_caller(test, None, None)
    assert looks == [0.05, 0.1]
