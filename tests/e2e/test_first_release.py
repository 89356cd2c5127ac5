"""Against the real code of the first release, as git has it."""

import subprocess
import sys

import pytest
from harness import GIB, REPOSITORY, until

RELEASE = "4d8a000"
SUITE = """
    @pytest.fixture(scope="module")
    def model():
        with raw(2): yield

    @pytest.mark.parametrize("n", range(3))
    @pytest.mark.gpu(memory="14GiB")
    def test_declared(model, n): use(12)

    def test_learned(): use(3)

    @pytest.mark.gpu(memory="90GiB")
    def test_too_big(): pass
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    script = f"git archive {RELEASE} leased client systemd | tar -xC {folder}"
    subprocess.run(["bash", "-o", "pipefail", "-c", script], cwd=REPOSITORY, check=True)
    return folder


@pytest.fixture
def old(release, bare_host):
    """The environment in which a process is of that release."""
    env = {"PYTHONPATH": f"{release}:{bare_host.env['PYTHONPATH']}"}
    code = "import leased.client.plugin.trial, leased.core.scheduler as s; print(s.__file__)"
    assert str(release) in bare_host.start(sys.executable, "-c", code, env=env).ends().output
    return env


@pytest.fixture
def bare_host(make_host):
    return make_host(daemon=False)


@pytest.mark.parametrize("older", ["client", "daemon"])
def test_either_end_may_be_the_old_one(bare_host, old, older):
    host, client = bare_host, old if older == "client" else None
    host.start_daemon(env=old if older == "daemon" else None)
    host.write(test_it=SUITE)
    for job in [host.pytest(n, env=client) for n in ("-n0", "-n2")]:
        job.has(passed=4, skipped=1)
    host.holding("block", "9GiB", holds=9, env=client)
    assert "block" in host.ctl("status", env=client)
    assert "block" in host.ctl(
        "run", "--memory=20GiB", "--timeout=0.3s", "true", env=client, status=75
    )
    assert "test_learned" in host.ctl("report", env=client)
    host.ctl("sizes", "export", "sizes.json", env=client)
    assert "Forgot 4 sizes" in host.ctl("sizes", "forget", "*", env=client)
    assert "Imported 4 sizes" in host.ctl("sizes", "import", "sizes.json", env=client)
    assert host.sizes()["test_it.py::test_learned"]["peak_bytes"][-1] == 3 * GIB
    assert host.refused() == 0


def test_an_upgrade_keeps_running_leases_waiters_and_sizes(bare_host, old):
    host = bare_host
    host.start_daemon(env=old)
    host.write(
        conftest="if os.environ.get('SLOW'): say('collecting'); hear('upgraded')",
        test_it="""
        def test_first(): use(1)

        @pytest.mark.gpu(memory="15GiB")
        def test_runs():
            say("running")
            hear("upgraded")
            use(15)
    """,
    )
    running = host.pytest(env=old)
    host.hears("running")
    collecting = host.pytest("-k", "first", env={**old, "SLOW": 1})
    host.hears("collecting")
    waiter = host.queued("waiter", "15GiB", holds=15, env=old)
    before = {(h["id"], h["name"], h["memory_bytes"]) for h in host.holders()}
    host.kill_daemon()
    host.start_daemon()
    assert {(h["id"], h["name"], h["memory_bytes"]) for h in host.holders()} == before
    host.waits("waiter")
    host.say("upgraded")
    host.release("waiter")
    running.has(passed=2), collecting.has(passed=1, deselected=1), waiter.ends()
    until(lambda: not host.holders())
    assert "(collection)" not in host.ctl("report")
    assert host.sizes()["test_it.py::test_first"]["peak_bytes"][0] == GIB
    assert host.refused() == 0


@pytest.mark.parametrize("older", ["client", "daemon", "neither"])
def test_a_wait_that_runs_out_during_a_teardown_leaves_no_answer_behind(bare_host, old, older):
    host = bare_host
    host.start_daemon(env=old if older == "daemon" else None)
    host.write(
        test_it="""
        @pytest.fixture(scope="module")
        def model():
            with raw(10):
                yield
                hear("ran out")

        @pytest.mark.gpu(memory="10GiB")
        def test_builds(model): meet("built", 2)

        @pytest.mark.gpu(memory="16GiB")
        def test_waits(model): pass

        @pytest.mark.gpu(memory="2GiB")
        def test_next(gpu_lease): assert gpu_lease.memory_bytes == 2 << 30

        @pytest.mark.gpu(memory="3GiB")
        def test_last(gpu_lease): assert gpu_lease.memory_bytes == 3 << 30
    """
    )
    env = old if older == "client" else None
    jobs = [host.pytest("--leased-timeout=4s", env=env) for _ in range(2)]
    until(lambda: host.daemon.output.count("refused (timeout)") == 2)
    assert "to free its fixtures" in host.daemon.output
    host.say("ran out")
    for job in jobs:
        assert "ERROR test_it.py::test_waits" in job.has(passed=3, error=1).output
