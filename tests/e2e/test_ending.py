"""`cancel`, `max_hold`, `max_leftover` and `drain` end exactly what they must."""

import signal

import pytest
from harness import GIB, until
from test_processes import SERVER

from leased.processes import read_process

HANGS = """
    @pytest.fixture(scope="session")
    def server():
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            yield process

    def test_fails(): assert False

    @pytest.mark.xfail
    @pytest.mark.gpu(memory="20GiB")
    def test_hangs(server):
        child = subprocess.Popen([sys.executable, "-c", "from suitekit import *; keep(19); say('in'); hear('never')"])
        try: hear("never")
        except BaseException: child.wait()

    @pytest.mark.no_gpu
    def test_later(server): hear("later"); assert server.poll() is None
"""


@pytest.mark.parametrize(
    ("by", "workers"), [("cancel", "-n0"), ("max_hold", "-n0"), ("cancel", "-n1 --dist=loadfile")]
)
def test_a_test_that_can_be_interrupted_fails_and_the_run_goes_on(make_host, by, workers):
    host = make_host(config='max_hold = "1s"' * (by == "max_hold") + "\n")
    host.write(test_it=HANGS)
    job = host.pytest(*workers.split(), "--junitxml=out.xml")
    host.hears("in")
    if by == "cancel":
        assert "goes on" in host.ctl("cancel", host.holders()[0]["id"]), job.output
        assert host.status()["cards"][0]["used_bytes"] < GIB
    host.holding("next", "20GiB", holds=20)
    host.say("later")
    job.has(failed=2, passed=1)
    assert ("cancelled by" if by == "cancel" else "max_hold") in (
        host.suite / "out.xml"
    ).read_text()


def test_a_process_that_lets_go_on_sigterm_is_not_killed_later(host):
    code = """
        import signal
        from leased.client import lease
        signal.signal(signal.SIGTERM, lambda *_: say("told"))
        with lease("9GiB"): say("in"); hear("told")
        with lease("9GiB"): say("next"); hear("go")
    """
    job = host.python(code)
    host.hears("in")
    brief = "import leased.ending as e, leased.client.cli.main as m; e.GRACE_SECONDS = 3; m.main()"
    host.start("python", "-c", brief, "cancel", host.holders()[0]["id"]).ends()
    host.say("go")
    job.ends()


@pytest.mark.variants
@pytest.mark.parametrize("by", ["cancel", "max_leftover"])
@pytest.mark.parametrize("restarts", [False, True])
def test_what_a_finished_job_has_left_can_be_ended(make_host, by, restarts):
    host = make_host(config='max_leftover = "1s"' * (by != "cancel") + "\n")
    host.write(test_it=f"def test_it():{SERVER}    hear('grown')")
    host.say("grow")
    try:
        host.pytest().has(passed=1)
        if restarts:
            host.kill_daemon()
            host.start_daemon()
        [left] = until(lambda: [h for h in host.holders() if h["state"] == "survivor" and h["id"]])
        host.holding("fits", "2GiB")
        assert f"{left['id']}  " in host.ctl("status") and left["job"] == "suite"
        if by == "cancel":
            host.ctl("cancel", left["id"])
        host.holding("needs it", "18GiB", holds=18)
    finally:
        host.say("end")


def test_a_drained_card_lets_its_job_finish_and_says_when_it_is_empty(host):
    host.write(
        test_it="def test_one(): use(1); say('in'); hear('drained')\ndef test_two(): use(14)"
    )
    job = host.pytest("--leased-timeout=5s")
    host.hears("in")
    drain = host.start("leasectl", "drain", "0", "--wait")
    drain.prints("1 job still running")
    newcomer = host.queued("newcomer", "1GiB")
    assert "with 1 job still to finish" in host.ctl("status") and drain.popen.poll() is None
    host.say("drained")
    job.has(passed=2), drain.ends()
    assert "and empty" in host.ctl("status") and not host.said("newcomer")
    newcomer.signal(signal.SIGTERM)


def test_a_test_that_catches_the_interrupt_gets_another_and_its_teardown_none(host):
    host.write(
        test_it="""
        import time

        @pytest.fixture
        def slow():
            yield
            time.sleep(1.5); say("cleaned up")

        def test_hangs(subtests, slow):
            use(1)
            with subtests.test(): say("in"); hear("never")
            hear("never")

        def test_next(): hear("cancelled"); say("next")
    """
    )
    job = host.pytest()
    host.hears("in")
    assert "goes on" in host.ctl("cancel", host.holders()[0]["id"])
    host.say("cancelled")
    job.ends(1)
    assert host.said("cleaned up") and host.said("next")


def test_cancel_ends_the_detached_master_that_would_restart_a_worker(host):
    host.write(worker="keep(19); say('in', os.getppid()); hear('never')")
    master = "setsid -f sh -c 'while [ -d $KIT_SIGNALS ]; do python worker.py; done'; sleep 600"
    host.start("leasectl", "run", "--memory=20GiB", "--", "sh", "-c", master)
    host.hears("in")
    host.ctl("cancel", host.holders()[0]["id"])
    assert not read_process(int(host.said("in")[0]))


def test_a_job_that_holds_nothing_at_a_restart_still_finishes_on_its_drained_card(host):
    host.write(
        child="use(1)",
        test_it="""
        def test_before(): subprocess.run([sys.executable, "child.py"], check=True)
        @pytest.mark.no_gpu
        def test_between(): say("in"); hear("go")
        def test_after(): test_before()
    """,
    )
    job = host.pytest()
    host.hears("in")
    host.ctl("drain", "0")
    host.kill_daemon()
    host.start_daemon()
    host.say("go")
    job.has(passed=3)


def test_max_hold_ends_a_test_whose_port_another_waits_for(make_host):
    host = make_host(config='max_hold = "1s"')
    host.write(test_it="def test_it(): use(1); say('in'); hear(os.environ['UNTIL'])")
    (host.suite / "sizes").write_text("test_it.py::test_it = 1GiB, needs port")
    hung = host.pytest("--leased-sizes=sizes", env={"UNTIL": "never"})
    host.hears("in")
    host.pytest("--leased-sizes=sizes", env={"UNTIL": "in"}).has(passed=1)
    assert "max_hold" in hung.has(failed=1).output
