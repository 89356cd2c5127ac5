"""A lease covers all its processes: ranks, detached servers, and what a wrapper starts."""

import signal
import sys

import pytest
from harness import GIB, until
from test_ranks import launch

RANK_1_WORKS_ON = """
    @pytest.mark.gpu(memory="19GiB")
    def test_it():
        if os.environ["RANK"] == "0":
            hear("rank 1")
            {ends}
        with raw(1, 1):
            say("rank 1")
            hear("more")
            with raw(18, 1): say("has more"); hear("done")

    def test_next(): pass
"""
SHORT_PATIENCE = (
    "from leased.client.plugin.judge import attempts; attempts.AFTER_FAILURE_SECONDS = 0.01\n"
)
# It has left its parent, and shows no variable of leased's, so only the meter knows whose it is.
SERVER = """
    if not os.fork():
        os.setsid()
        os.fork() and os._exit(0)
        del os.environ["LEASED_TENANT"]
        code = "from suitekit import *; keep(1); say('up'); hear('grow'); keep(18); say('grown'); hear('end')"
        os.execv(sys.executable, [sys.executable, "-c", code])
    hear("up")
"""


@pytest.fixture
def host(host):
    yield host
    host.say("grow")  # so that no server outlives a failure
    host.say("end")


@pytest.mark.variants
@pytest.mark.parametrize("ends", ["os._exit(9)", "assert False"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_lease_lasts_until_the_last_rank_is_done(make_host, ends, restarts):
    host = make_host("2x24GiB")
    host.write(test_it=RANK_1_WORKS_ON.format(ends=ends), conftest=SHORT_PATIENCE)
    _, (first, second) = launch(host)
    first.ends(9 if "exit" in ends else 1)
    if restarts:
        host.kill_daemon()
        host.start_daemon()
    host.queued("next", "19GiB", holds=19, count=2)
    host.say("more")
    host.hears("has more")
    assert not host.said("next")
    host.say("done")
    second.has(passed=2)
    host.hears("next")
    assert not host.refused()


def test_cancel_ends_every_rank(make_host):
    host = make_host("2x24GiB", "--linger-ms=1000")
    host.write(
        test_it="def test_it():\n keep(19, int(os.environ['RANK'])); say('in'); hear('never')"
    )
    _, ranks = launch(host)
    host.hears("in", 2)
    host.ctl("cancel", host.holders()[0]["id"])
    assert [card["used_bytes"] < GIB for card in host.status()["cards"]] == [True, True]
    for rank in ranks:
        rank.ends(-signal.SIGTERM)


@pytest.mark.parametrize("by", ["cancel", "max_hold"])
def test_a_detached_server_is_ended_with_its_lease_after_a_restart(make_host, by):
    host = make_host(config='max_hold = "1s"' * (by == "max_hold") + "\n")
    host.say("grow")
    job = host.python(SERVER + "    hear('end')", "leasectl", "run", "--memory=20GiB", "--")
    try:
        host.hears("grown")
        host.kill_daemon()
        host.start_daemon()
        if by == "cancel":
            host.ctl("cancel", host.holders()[0]["id"])
            assert host.status()["cards"][0]["used_bytes"] < GIB
        host.holding("next", "20GiB", holds=20)
        job.ends(-signal.SIGTERM)
    finally:
        host.say("end")


def test_a_server_that_outlives_its_command_stays_metered(host):
    host.python(SERVER, "leasectl", "run", "--").ends()
    host.holding("neighbour", "15GiB", holds=15)
    host.say("grow")
    assert host.waits("between tests")["grows"]
    host.release("neighbour")
    host.hears("grown")
    host.say("end")
    until(lambda: not host.holders())
    assert not host.refused()


@pytest.mark.parametrize("by", ["cancel", "max_hold", "refusal"])
def test_a_command_that_leased_has_harmed_does_not_exit_with_0(make_host, by):
    host = make_host(config='max_hold = "1s"' * (by == "max_hold") + "\n")
    code = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        keep(9); say("in"); hear("grow")
        try: use(9)
        except MemoryError: pass
    """
    job = host.python(code, "leasectl", "run", "--name=x", "--memory=10GiB", "--timeout=2s", "--")
    host.hears("in")
    if by == "cancel":
        host.ctl("cancel", host.holders()[0]["id"])
    else:
        host.holding("next", "20GiB" if by == "max_hold" else "10GiB")
        host.say("grow")
    assert "status of 0 does not count" in job.ends(75).output
    assert by == "refusal" or "x" not in host.sizes()


@pytest.mark.parametrize("inner", ["pytest", "pytest, without the meter", "any program"])
def test_a_wrapper_that_drops_the_variables_leaves_each_run_its_card(make_host, inner):
    host = make_host("2x24GiB")
    host.write(
        test_it="def test_it():\n with raw(14): meet('in', 2)\n assert 'leased-meter' in os.environ['LD_LIBRARY_PATH']"
    )
    tox = ["env", "-u", "CUDA_VISIBLE_DEVICES", "-u", "CUDA_DEVICE_ORDER", "-u", "LEASED_TENANT"]
    if "without" in inner:
        tox.append(f"LD_LIBRARY_PATH={host.env['LD_LIBRARY_PATH']}")
    command = ["-m", "pytest", "-p", "leased.client"]
    if inner == "any program":
        command = ["-c", "import test_it; test_it.test_it()"]
    wrapper = "leasectl", "run", "--memory=15GiB", "--", *tox, sys.executable
    for job in [host.start(*wrapper, *command) for _ in range(2)]:
        job.ends()
    assert [card["peak"] > 14 * GIB for card in host.counters()] == [True, True]
    assert not host.refused()
