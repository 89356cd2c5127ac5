"""Kept leases, first runs, and jobs that stop or give up."""

import json
import signal

import pytest
from harness import until

SHORT = """
    @pytest.mark.gpu(memory="15GiB")
    @pytest.mark.parametrize("n", range({count}))
    def test_it(n, gpu_lease, request):
        tensor(0.01)
        say("ports", gpu_lease.port)
        {then}
"""
UNTIL_TOLD = 'request.session.shouldstop = bool(said("enough")) and "enough"'


@pytest.mark.variants
@pytest.mark.parametrize(("workers", "takes"), [([], "tensor"), (["-n2"], "use")])
def test_short_tests_share_a_lease_and_are_each_learned_and_reported(host, workers, takes):
    suite = SHORT.format(count=200, then="").replace("15GiB", "5GiB").replace("tensor", takes)
    host.write(test_it=suite)
    for _ in range(2):
        (host.signals / "ports").write_text("")
        host.pytest(*workers).has(passed=200)
    assert len(set(host.said("ports"))) < 100
    assert len(host.peaks()) == 200 and all(0.009 < peak < 0.05 for peak in host.peaks().values())
    assert json.loads(host.ctl("report", "--json"))["requests"] == 400


def keeping(host):
    """A job that has kept its lease, and will run until it hears "enough"."""
    host.write(test_it=SHORT.format(count=20_000, then=UNTIL_TOLD).replace("tensor(0.01)", ""))
    job = host.pytest()
    until(lambda: len(ports := host.said("ports")[-5:]) == 5 and len(set(ports)) == 1)
    return job


def test_a_kept_lease_is_recalled_for_a_waiter(host):
    job = keeping(host)
    host.holding("waiter", "15GiB", holds=14)
    host.waits("test_it")
    host.say("enough")
    host.release("waiter")
    assert set(job.outcomes()) == {"passed"}


def test_a_kept_lease_survives_a_restart(host):
    job = keeping(host)
    host.kill_daemon()
    host.start_daemon()
    host.hears("ports", len(host.said("ports")) + 300)
    host.say("enough")
    assert job.outcomes() == {"passed": len(host.said("ports"))}
    assert not host.holders()


@pytest.mark.parametrize(
    ("default", "meter", "exclusive"),
    [("auto", "on", False), ("card", "on", True), ("auto", "off", True)],
)
def test_a_new_test_shares_its_card_only_if_the_meter_will_hold_it(host, default, meter, exclusive):
    host.write(test_it="def test_it(): say('in'); hear('seen')")
    job = host.pytest(f"--leased-default={default}", env={"LEASED_METER": meter})
    host.hears("in")
    assert [holder["exclusive"] for holder in host.holders()] == [exclusive]
    host.say("seen")
    job.has(passed=1)


def test_a_new_test_gets_no_estimate_where_it_could_not_run_again(host):
    host.write(test_it="def test_small(): use(1)\ndef test_large(): use(18)")
    host.pytest("test_it.py::test_small").has(passed=1)
    host.holding("neighbour", "1GiB")
    job = host.pytest("--pdb")
    assert host.waits("test_large")["exclusive"]
    host.release("neighbour")
    job.has(passed=2)


def test_a_new_test_far_above_its_estimate_hurts_nobody_and_passes(host):
    host.write(test_it="def test_small(): use(1)\ndef test_large(): use(18)")
    host.pytest("test_it.py::test_small").has(passed=1)
    host.holding("neighbour", "8GiB", holds=7)
    job = host.pytest()
    until(lambda: any(waiter["grows"] for waiter in host.status()["waiting"]))
    host.release("neighbour")
    assert "run again" not in job.has(passed=2).output
    assert host.peaks()["test_large"] == 18
    assert not host.refused()


def test_a_grant_to_a_stopped_job_lapses_and_the_job_goes_on_when_resumed(host):
    host.write(test_it='@pytest.mark.gpu(memory="15GiB")\ndef test_it(): say("ran"); use(15)')
    host.holding("first", "15GiB")
    job = host.pytest()
    until(lambda: host.waits("test_it")["waited_seconds"] > 0.2)
    job.signal(signal.SIGSTOP)
    host.queued("next", "15GiB", holds=14)
    host.release("first")
    host.hears("next")
    job.signal(signal.SIGCONT)
    host.waits("test_it")
    assert not host.said("ran")
    host.release("next")
    job.has(passed=1)
    assert not host.refused()


def test_the_time_that_a_job_was_stopped_is_no_part_of_its_wait(host):
    host.write(test_it='@pytest.mark.gpu(memory="15GiB")\ndef test_it(): pass')
    host.holding("first", "15GiB")
    job = host.pytest("--leased-timeout=8s")
    until(lambda: host.waits("test_it")["waited_seconds"] > 0.2)
    job.signal(signal.SIGSTOP)
    host.release("first")
    host.holding("next", "15GiB")
    host.queued("clock", "15GiB")
    until(lambda: host.waits("clock")["waited_seconds"] > 6)
    job.signal(signal.SIGCONT)
    until(lambda: job.popen.poll() is not None or len(host.status()["waiting"]) == 2)
    assert job.popen.poll() is None, job.output
    host.release("next")
    host.release("clock")
    job.has(passed=1)


def test_a_suite_recovers_with_the_host(host):
    host.write(
        test_it="""
        pytestmark = pytest.mark.gpu(memory="15GiB")

        @pytest.mark.parametrize("n", range(3))
        def test_blocked(n): pass

        @pytest.mark.no_gpu
        def test_pause(): say("paused"); hear("go")

        def test_later(): pass
    """
    )
    host.holding("hung", "15GiB")
    job = host.pytest("--leased-timeout=4s")
    host.hears("paused")
    host.release("hung")
    host.holding("busy", "15GiB")
    host.say("go")
    until(lambda: host.waits("test_later")["waited_seconds"] > 1.3)
    host.release("busy")
    job.has(passed=2, error=3)


def test_a_test_of_two_cards_does_not_move_its_workers_later_tests(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="2GiB", count=2)
        def test_pair(): use(1, 0); use(1, 1)

        @pytest.mark.gpu(memory="2GiB")
        def test_single(): use(1, 0)
    """
    )
    assert "had not leased" not in host.pytest("-n2", "--dist=each").has(passed=4).output
