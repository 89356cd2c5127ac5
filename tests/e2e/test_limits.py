"""The host's limits and `cancel --reason`, as a job's own log shows them."""

import re
import signal
import sys

import pytest
from harness import until

from leased.errors import BadInput
from leased.settings import load_settings

STUCK_IN_C = """
    import ctypes, signal

    @pytest.mark.gpu(memory="15GiB")
    def test_stuck():
        subprocess.Popen([sys.executable, "-c", "import rawcuda, suitekit\\nwith rawcuda.hold(9): suitekit.hear('x')"])
        with raw(5):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
            say("stuck")
            ctypes.PyDLL(None).sleep(3600)  # which keeps the interpreter's lock
"""


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_max_hold_ends_a_test_that_is_stuck_in_c_once_somebody_waits(make_host, workers):
    host = make_host(config='max_hold = "1s"')
    host.write(test_it=STUCK_IN_C)
    job = host.pytest(*workers)
    host.hears("stuck")
    until(lambda: max(holder["held_seconds"] for holder in host.holders() if holder["id"]) > 2.5)
    assert job.popen.poll() is None
    host.holding("waiter", "20GiB", holds=19)
    job.ends(1 if workers else -signal.SIGTERM)
    assert "test_it.py::test_stuck has held its lease for" in job.output
    assert "max_hold of 1s" in job.output
    assert not host.refused()


def test_a_cancelled_jobs_log_says_who_ended_it_and_why(host):
    host.write(test_it="def test_stuck(): keep(5); say('stuck'); hear('never')")
    job = host.pytest()
    host.hears("stuck")
    waiter = host.queued("waiter", "20GiB")
    host.ctl("cancel", host.waits("waiter")["id"], "--reason", " not today ")
    user = host.holders()[0]["user"]
    assert f"cancelled by {user} while it waited: not today" in waiter.ends(1).output
    host.ctl("cancel", host.holders()[0]["id"], "--reason", "it \x1b[2Jhangs\nleased: forged")
    expected = f"test_stuck was cancelled by {user} as it ran: it \\x1b[2Jhangs\\nleased: forged\n"
    assert expected in job.ends(1).output


def test_a_job_that_has_ended_leaves_its_log_closed(host):
    host.write(test_it="def test_it(): pass")
    script = f"{sys.executable} -m pytest -p leased.client 2>&1 | cat"
    assert "1 passed" in host.start("sh", "-c", script).ends().output


def test_a_job_reads_which_limits_it_has_met(make_host):
    host = make_host(
        config="""
        Max-Leases-Per-Card = 1
        default = " 3 gb "
        [users."*"]
        max_priority = "Normal"
        [users.no-such-user]
        weight = 2
        """
    )
    host.write(test_it='def test_new(gpu_lease): say("size", gpu_lease.memory_bytes >> 30)')
    host.holding("holder", "1GiB")
    job = host.pytest("-q", "-n1", "--leased-priority=high")
    assert "max_leases_per_card" in host.waits("test_new")["reason"]
    host.release("holder")
    output = job.has(passed=1).output
    for words in ("max_leases_per_card is 1", "max_priority for", "default: 1 card with 3 GiB"):
        assert words in output
    host.ctl("sizes", "forget", "*")
    assert "default" not in host.pytest("--leased-default=5GiB").has(passed=1).output
    assert host.said("size") == ["3", "5"]
    assert "max_priority" in host.ctl("run", "--priority=high", "true")
    assert "limits for no-such-user" in host.ctl("status")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("max_hold = 2", "max_hold: 2 is not a duration"),
        ('max_hold = "0s"', "max_hold: write at least 1s"),
        ("max_leases_per_card = 0", "not a number from 1 to 1000"),
        ("max_leases_per_card = 2.5", "not a whole number"),
        ("max_leases_per_card = true", "not a number"),
        ('default = "lots"', "default: 'lots' is not one of auto, card"),
        ("weight = 2", "it belongs under a line such as [users.alice]"),
        ("[users]\nweight = 2", "write a table for each"),
        ("[users.ci]\nweight = nan", "'ci': weight: nan is not a number"),
        ('[users.ci]\nmax_memory = "50%"', "write a size above 0"),
        ('[users.ci]\nmax_priority = "top"', "not one of low, normal, high"),
        ('[users.ci]\nmax_hold = "2h"', "move it above"),
        ("[users.a.b]\nweight = 2", 'needs quotes, as in [users."a.b"]'),
        ("[multi_gpu_environment]\nweight = 2", "it belongs under a line such as"),
        ("[users.ci]\n[users.CI]", "'CI' is there twice"),
    ],
)
def test_a_bad_limit_is_named(tmp_path, config, complaint):
    (tmp_path / "config.toml").write_text(config)
    with pytest.raises(BadInput, match=re.escape(complaint)):
        load_settings(tmp_path / "config.toml")
