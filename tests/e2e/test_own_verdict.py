"""A run is never greener than it would be alone, and leased leaves no marks on it."""

import os
import signal
from xml.etree import ElementTree

import pytest
from harness import free_port, until

SMALL = '@pytest.mark.gpu(memory="1GiB")'


def events(path):
    found = ElementTree.parse(path).findall(".//property[@name='leased_event']")
    return "\n".join(event.get("value") for event in found)


def test_a_run_that_loses_its_waiting_worker_does_not_pass(host):
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="15GiB")
        @pytest.mark.parametrize("n", range(20))
        def test_it(n): say("in"); hear("killed")
    """
    )
    job = host.pytest("-n2", "--max-worker-restart=0")
    host.hears("in")
    os.kill(host.waits("test_it")["pid"], signal.SIGKILL)
    job.prints("node down")
    host.say("killed")
    assert "selected tests never ran" in job.ends(1).output


def test_a_skip_at_pytorchs_cap_that_cannot_be_repeated_fails(unmetered):
    unmetered.write(
        test_it=f"{SMALL}\ndef test_it():\n try: tensor(2)\n except RuntimeError: pytest.skip()"
    )
    assert "leased: " in unmetered.pytest("--leased-reruns=off").has(failed=1).output


def test_only_an_explicit_size_or_count_skips_a_test(host):
    host.write(
        **{"pytest.ini": "[pytest]\nmarkers =\n gpu_4\n profiled_vram_gib\n distributed"},
        test_it="""
        @pytest.mark.gpu(memory="24GB")
        def test_advertised(gpu_lease): use(22)

        @pytest.mark.parametrize("n", [
            pytest.param(0, marks=pytest.mark.multi_gpu),
            pytest.param(1, marks=pytest.mark.multi_gpu(gpu_num=2)),
            pytest.param(2, marks=pytest.mark.gpu_4),
            pytest.param(3, marks=pytest.mark.profiled_vram_gib(70)),
            pytest.param(4, marks=pytest.mark.distributed(num_gpus=2)),
        ])
        def test_inferred(n, gpu_lease): assert len(gpu_lease.cards) == 1

        @pytest.mark.gpu(memory="24.1GB")
        def test_too_large(): assert False

        @pytest.mark.gpu(count=2)
        def test_too_many(): assert False
    """,
    )
    host.pytest().has(passed=6, skipped=2)
    host.pytest("-m", "multi_gpu").has(passed=4, skipped=1, deselected=3)


def test_a_card_that_has_yet_to_answer_skips_no_test(make_host):
    host = make_host("2x24GiB", daemon=False, stall_seconds=0)
    host.rig("stall", 1000, "--card", 1)
    host.start_daemon()
    host.write(
        test_it="""
        import rawcuda

        @pytest.mark.gpu(count=2)
        def test_declared(): pass

        @pytest.mark.skipif(rawcuda.device_count() < 2, reason="too few")
        def test_own_check(): use(1, 1)
    """
    )
    assert "has yet to answer" in host.pytest().has(passed=1, error=1).output
    host.rig("heal", 1)


def test_other_plugins_see_one_run(unmetered):
    unmetered.write(
        conftest="""
        import functools

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(call):
            report = yield
            if call.when == "call": say("reports", report.outcome)
            return report

        def pytest_collection_modifyitems(items):
            for item in items:
                def wrapped(test=item.obj): say("wrapped"); test()
                item.obj = functools.wraps(item.obj)(wrapped)
    """,
        test_it=f"""
        import unittest

        class Body:
            {SMALL}
            def test_it(self):
                assert not hasattr(self, "dirty"); self.dirty = True
                tensor(2)

        class TestPlain(Body): pass
        class TestCase(Body, unittest.TestCase): pass
    """,
    )
    assert "2 run again" in unmetered.pytest("--junitxml=j.xml").has(passed=2).output
    assert (unmetered.said("reports"), len(unmetered.said("wrapped"))) == (["passed"] * 2, 4)
    assert "run again, since it lacked memory. OutOfMemoryError" in events(
        unmetered.suite / "j.xml"
    )


def test_a_fixture_that_reads_its_tests_report_still_cleans_up(unmetered):
    unmetered.write(
        conftest="""
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            setattr(item, "rep_" + report.when, report)
            return report

        @pytest.fixture
        def folder(request):
            os.mkdir("work"); yield
            say("failed", request.node.rep_call.failed); os.rmdir("work")
    """,
        test_it=f"{SMALL}\ndef test_it(folder): tensor(2)",
    )
    assert "1 run again" in unmetered.pytest().has(passed=1).output
    assert unmetered.said("failed") == ["False", "False"]


def test_a_fixtures_error_shows_no_frame_of_leased(host):
    host.write(
        conftest="@pytest.fixture(scope='module')\ndef broken(): raise KeyError",
        test_it="def test_it(broken): pass",
    )
    assert "client/" not in host.pytest().has(error=1).output


WATCHDOG = """
    import signal, threading

    def pytest_runtest_logstart():
        global timer
        timer = threading.Timer(3, os._exit, [99]); timer.start()

    def pytest_runtest_logfinish(): timer.cancel()

    @pytest.fixture(autouse=True)
    def alarm():
        if "HANDLER" in os.environ: signal.signal(signal.SIGALRM, lambda *_: os._exit(98))
        signal.alarm(3)
        yield
        signal.alarm(0)
"""


@pytest.mark.variants
@pytest.mark.parametrize("handler", [1, None], ids=["handled", "fatal"])
@pytest.mark.parametrize("meter", ["on", "off"], ids=["growth", "second run"])
def test_a_watchdog_stands_still_while_its_test_waits(host, meter, handler):
    host.write(conftest=WATCHDOG, test_it=f"{SMALL}\ndef test_it(): use(16)")
    other = host.holding("neighbour", "12GiB", holds=12)
    job = host.pytest("--junitxml=j.xml", env={"LEASED_METER": meter, "HANDLER": handler})
    until(lambda: host.waits("test_it")["waited_seconds"] > 3.5)
    host.release("neighbour")
    other.ends()
    job.has(passed=1)
    expected = "asked to grow beyond its lease of 1 GiB" if meter == "on" else "run again"
    assert expected in events(host.suite / "j.xml")


def test_junit_records_a_refusal(host):
    host.write(
        test_it=f"""
        {SMALL}
        def test_grows(): use(16)

        @pytest.mark.gpu(memory="16GiB")
        def test_waits(): pass
    """
    )
    host.holding("neighbour", "12GiB")
    host.pytest("--junitxml=j.xml", "--leased-timeout=200ms").has(failed=1, error=1)
    recorded = events(host.suite / "j.xml")
    assert "refused a growth: " in recorded and "refused a lease: " in recorded


def test_a_fixture_that_is_lost_to_a_deadlock_is_told_of_and_not_lost_again(host):
    host.write(
        test_it="""
        @pytest.fixture(scope="session")
        def notes():
            with raw(10): yield []

        @pytest.mark.gpu(memory="10GiB")
        def test_1(notes):
            notes.append(1)
            if "MEET" in os.environ: meet("built", 2)

        @pytest.mark.gpu(memory="8GiB")
        def test_2(): use(8)

        @pytest.mark.gpu(memory="10GiB")
        def test_3(notes): assert notes
    """
    )
    jobs = [host.pytest(f"--junitxml={n}.xml", env={"MEET": 1}) for n in range(2)]
    [loser] = [n for n, job in enumerate(jobs) if job.ends(None).status]
    assert jobs[loser].has(passed=2, failed=1).output.count("tore down notes") >= 2
    assert "tore down notes" in events(host.suite / f"{loser}.xml")
    blocker = host.holding("blocker", "21GiB")
    jobs = [host.pytest() for _ in range(2)]
    until(lambda: len(host.status()["waiting"]) == 2)
    host.release("blocker")
    blocker.ends()
    for job in jobs:
        job.has(passed=3)


BLOCKS = "fcntl.lockf(LOCK, fcntl.LOCK_EX)"
POLLS = """
        while True:
            try: return fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError: time.sleep(0.05)"""


@pytest.mark.parametrize(
    ("takes", "at_import"),
    [(BLOCKS, False), (POLLS, False), (BLOCKS, True)],
    ids=["blocks", "polls", "at import"],
)
def test_suites_with_a_lock_of_their_own_take_turns(host, takes, at_import):
    host.write(
        test_it=f"""
    import fcntl, time
    LOCK = open("card.lock", "w")

    def claim(): {takes}

    say("collecting")
    if {at_import}: claim()

    @pytest.mark.gpu(memory="{23 if at_import else 13}GiB")
    @pytest.mark.parametrize("stage", range(3))
    def test_it(stage):
        claim(); until(lambda: len(said("collecting")) == 2)
        if stage == 0 and not {at_import} and len(said("order")) == 0: hear("both")
        use(12); say("order", os.getpid())
    """
    )
    jobs = [host.pytest() for _ in range(2)]
    if not at_import:
        host.waits("test_it")
        host.say("both")
    for job in jobs:
        job.has(passed=3)
    assert len(set(host.said("order")[:3])) == 1


def test_a_test_that_gives_up_on_a_lock_still_has_its_lease(host):
    host.write(
        test_it="""
        import fcntl, time

        @pytest.mark.gpu(memory="9GiB")
        def test_it():
            with open("lock", "w") as held, open("lock") as other:
                fcntl.flock(held, fcntl.LOCK_EX)
                for _ in range(8):
                    with pytest.raises(BlockingIOError): fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    time.sleep(0.1)
            assert [h["memory_bytes"] >> 30 for h in status()["cards"][0]["holders"]] == [9]
    """
    )
    host.pytest().has(passed=1)


@pytest.mark.parametrize("scope", ["function", "module"])
def test_two_jobs_that_bind_one_port_both_pass(make_host, scope):
    host = make_host("2x24GiB")
    host.write(
        test_it=f"""
        import socket

        @pytest.fixture(scope={scope!r})
        def server():
            say("tried")
            with socket.create_server(("127.0.0.1", {free_port()})): yield

        def test_it(server): say("bound"); hear("go")
        def test_later(): hear("end")
    """
    )
    jobs = [host.pytest() for _ in range(2)]
    host.hears("bound")
    assert "fixed port" in host.waits("test_it")["reason"]
    host.say("go")
    if scope == "module":
        host.hears("tried", 3)
    host.say("end")
    assert sum("1 run again" in job.has(passed=2).output for job in jobs) == 1
    assert host.sizes()["test_it.py::test_it"]["needs"] == "port"
    (host.signals / "go").unlink()
    jobs = [host.pytest("-k", "test_it and not later") for _ in range(2)]
    host.waits("test_it")
    host.say("go")
    assert not any("run again" in job.has(passed=1, deselected=1).output for job in jobs)


def test_a_port_that_is_in_use_with_no_other_job_is_the_tests_own_failure(host):
    host.write(test_it="def test_it(): say('ran'); raise OSError(98, 'Address already in use')")
    host.pytest().has(failed=1)
    assert len(host.said("ran")) == 1


def test_a_port_that_the_suite_itself_has_left_open_is_its_own_failure(host):
    host.write(
        test_it=f"""
        import socket
        def bind(): say("ran"); return socket.create_server(("127.0.0.1", {free_port()}))
        def test_leaks(): cycle = [bind()]; cycle.append(cycle)
        def test_binds(): bind()
    """
    )
    host.holding("neighbour", "1GiB")
    host.pytest().has(passed=1, failed=1)
    assert len(host.said("ran")) == 2


def test_a_test_that_must_be_alone_waits_for_other_jobs_servers(host):
    host.write(
        test_server="""
        @pytest.fixture(scope="module")
        def server():
            with raw(1): yield

        def test_builds(server): pass

        @pytest.mark.no_gpu
        def test_keeps(): say("kept"); hear("finish")
    """,
        test_it="""
        @pytest.mark.gpu(exclusive=True)
        def test_exclusive(): say("exclusive")

        @pytest.mark.gpu(alone=True)
        def test_alone(): assert said("finish")
    """,
    )
    other = host.pytest("test_server.py")
    host.hears("kept")
    job = host.pytest("test_it.py")
    host.waits("test_alone")
    assert host.said("exclusive")
    host.say("finish")
    other.has(passed=2)
    job.has(passed=2)


def test_a_worker_stays_while_its_server_lives(host):
    host.write(
        conftest="def pytest_testnodedown(): say('down')",
        test_it="""
        import atexit

        @pytest.mark.no_gpu
        def test_starts():
            atexit.register(subprocess.Popen([sys.executable, "server.py"]).kill)
            hear("other")

        @pytest.mark.no_gpu
        def test_uses(): say("other"); hear("down"); say("ask"); hear("answer")
    """,
        server="hear('ask'); use(1); say('answer')",
    )
    host.pytest("-n2").has(passed=2)


def test_xdists_ramp_is_kept(host):
    host.write(
        conftest="""
        import time
        sleep = time.sleep
        time.sleep = lambda seconds: say("slept", seconds) if seconds > 100 else sleep(seconds)
    """,
        test_it="def test_a(): meet('both', 2)\ndef test_b(): meet('both', 2)",
    )
    host.pytest("-n2", "--ramp=10m").has(passed=2)
    assert host.said("slept") == ["300.0"]
