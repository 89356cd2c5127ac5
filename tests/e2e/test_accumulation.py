"""What a job accumulates is part of its size."""

import pytest
from harness import until

SERVER = """
    def start_server():
        code = "from suitekit import *\\nwith raw(9): say('up', os.getpid()); sys.stdin.read()"
        server = subprocess.Popen([sys.executable, "-c", "import sys\\n" + code], stdin=subprocess.PIPE)
        until(lambda: str(server.pid) in said("up"))
        return server
"""


def all_pass(host, jobs, *options, **outcomes):
    for job in [host.pytest(*options) for _ in range(jobs)]:
        assert "run again" not in job.has(**outcomes).output
    assert host.refused() == 0


@pytest.mark.parametrize(("tests", "gib"), [(3, 5), (30, 0.5)], ids=["cache", "leak"])
def test_jobs_whose_leftovers_fill_a_card_take_turns(host, tests, gib):
    host.write(
        test_it=f"""
        KEPT = []

        @pytest.mark.parametrize("n", range({tests}))
        def test_it(n):
            KEPT.append(raw({gib})); KEPT[-1].__enter__()
    """
    )
    host.pytest().has(passed=tests)
    blocker = host.holding("blocker", "21GiB")
    jobs = [host.pytest() for _ in range(3)]
    until(lambda: len(host.status()["waiting"]) == 3)
    host.release("blocker")
    blocker.ends()
    for job in jobs:
        job.has(passed=tests)
    assert host.refused() == 0


def test_jobs_with_a_librarys_pool_run_side_by_side_and_any_test_may_build_it(host):
    host.write(
        test_it="""
        POOL = []

        @pytest.mark.parametrize("name", ["first", "later"])
        def test_it(name, gpu_lease):
            if not POOL:
                say("leased", gpu_lease.memory_bytes >> 30)
                POOL.append(raw(6.5)); POOL[0].__enter__()
            if name == "later" and os.environ.get("JOBS"): meet("all", 3)
    """
    )
    host.pytest().has(passed=2)
    for job in [host.pytest(env={"JOBS": 3}) for _ in range(3)]:
        job.has(passed=2)
    host.pytest("-k", "later").has(passed=1, deselected=1)
    assert host.said("leased")[1:] == ["6", "6", "6", "0"]  # the last one grows
    assert host.refused() == 0


@pytest.mark.variants
@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_process_pool_that_outlives_its_test_is_leased_by_whichever_comes_first(host, workers):
    host.write(
        test_it="""
        import multiprocessing
        CACHE = []

        def work():
            if not CACHE: CACHE.append(raw(9)); CACHE[0].__enter__()

        @pytest.fixture(scope="session")
        def pool():
            with multiprocessing.get_context("fork").Pool(1) as workers: yield workers

        @pytest.mark.parametrize("name", ["first", "second", "later1", "later2"])
        def test_it(pool, name): pool.apply(work)
    """
    )
    host.pytest(workers).has(passed=4)
    all_pass(
        host, 3, workers, "test_it.py::test_it[later1]", "test_it.py::test_it[later2]", passed=2
    )


@pytest.mark.variants
@pytest.mark.parametrize("hook", ["configure(config)", "sessionstart(session)"])
def test_a_server_that_the_controller_starts_is_leased(host, hook):
    host.write(
        conftest=f"""{SERVER}
    def pytest_{hook}:
        global server
        if "PYTEST_XDIST_WORKER" not in os.environ: server = start_server()
    """,
        test_it="def test_one(): use(1)\ndef test_two(): pass",
    )
    host.pytest("-n1").has(passed=2)
    assert 9 < host.peaks()["(xdist controller)"] < 10
    all_pass(host, 3, "-n1", passed=2)


def test_a_server_that_one_worker_starts_for_all_is_leased_by_whichever_comes_first(host):
    host.write(
        test_it=f"""{SERVER}
    @pytest.fixture(scope="session")
    def server(tmp_path_factory):
        try:
            os.mkdir(tmp_path_factory.getbasetemp().parent / "server")
        except FileExistsError:
            return
        global kept
        kept = start_server()

    class TestFirst:
        def test_starts_it(self, server): pass

        @pytest.mark.no_gpu
        def test_keeps_the_worker(self): say("kept"); hear("followed")

    class TestOther:
        @pytest.mark.no_gpu
        def test_comes_late(self): hear("kept")

        def test_later(self, server): say("followed")
    """,
    )
    host.pytest("-n2", "--dist=loadscope", "--no-loadscope-reorder").has(passed=4)
    all_pass(host, 3, "-n1", "-k", "test_later", passed=1)


@pytest.mark.variants
@pytest.mark.parametrize("model", [0, 13], ids=["contexts", "fixtures"])
def test_eight_new_projects_that_queue_together_all_pass(host, model):
    host.write(
        test_it=f"""
        @pytest.fixture(scope="module")
        def model():
            with raw({model} or 0.01): yield

        def test_small(model): use(1)
        def test_large(model): use({21 - model})
    """
    )
    blocker = host.holding("blocker", "21GiB")
    jobs = [host.pytest(f"--leased-project=p{n}") for n in range(8)]
    until(lambda: sum("small" in waiter["name"] for waiter in host.status()["waiting"]) == 8)
    host.release("blocker")
    blocker.ends()
    for job in jobs:
        job.has(passed=2)
