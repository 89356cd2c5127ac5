"""However a suite catches a refusal, it gets the verdict that it would get alone."""

import pytest
from harness import until

# `fits` is true alone. Beside the rival, it is refused once, to break a deadlock.
SUITE = """
    import fcntl, functools, threading, unittest
    pytestmark = pytest.mark.gpu(memory="10GiB")

    def fits():
        with raw(10):
            say("holding")
            try: use(5)
            except MemoryError: return False
        return True

    def wait_for_a_lock():
        def unlock():
            until(lambda: "test_it" not in str(status()["cards"]))
            fcntl.flock(held, fcntl.LOCK_UN)

        with open("lock", "w") as held, open("lock") as other:
            fcntl.flock(held, fcntl.LOCK_EX)
            threading.Thread(target=unlock).start()
            fcntl.flock(other, fcntl.LOCK_EX)
"""
SERVER = """
    keep(9); print("up", flush=True)
    for line in sys.stdin: say("holding"); use(6); print("done", flush=True)
"""
BUGS = {
    "subtest": """
    def test_it(subtests):
        with subtests.test(): assert not fits(), "a real bug"
    """,
    "session fixture": """
    @pytest.fixture(scope="session")
    def device(): return "cuda" if fits() else "cpu"

    def test_it(device): assert device == "cpu", "a real bug"
    """,
    "teardown": """
    @pytest.fixture
    def compared():
        yield
        assert not fits(), "a real bug"

    def test_it(compared): pass
    """,
    "lock": """
    def test_it():
        is_full_batch = fits()
        wait_for_a_lock()
        assert not is_full_batch, "a real bug"
    """,
}


@pytest.fixture
def contested(host):
    host.python(
        """
        import leased.client
        with leased.client.lease("10GiB"), raw(10):
            say("rival"); hear("holding"); use(5)
        """
    )
    host.hears("rival")
    return host


@pytest.mark.parametrize("where", BUGS)
def test_a_bug_that_the_refused_run_missed_is_found(contested, where):
    contested.write(test_it=SUITE + BUGS[where])
    output = contested.pytest().ends(1).output
    assert "AssertionError: a real bug" in output and "1 run again" in output


@pytest.mark.parametrize("skips", ["pytest.skip()", "pytest.xfail()", "raise unittest.SkipTest"])
def test_a_second_run_that_skips_on_a_remembered_refusal_fails(contested, skips):
    remembers = f"""
    has_room = functools.cache(fits)
    def test_it():
        if not has_room(): {skips}
    """
    contested.write(test_it=SUITE + remembers)
    assert "skipped itself without trying again" in contested.pytest().has(failed=1).output


def test_the_discarded_runs_further_errors_are_dropped_too(contested):
    three_errors = """
    class TestIt(unittest.TestCase):
        def setUp(self): self.addCleanup(lambda: self.model.clear())
        def tearDown(self): self.model.append(1)
        def test_it(self):
            assert fits()
            self.model = []
    """
    contested.write(test_it=SUITE + three_errors)
    contested.pytest().has(passed=1)


def test_a_fixtures_server_that_has_died_of_a_refusal_is_started_again(contested):
    asks = """
    @pytest.fixture(scope="module")
    def server():
        with subprocess.Popen([sys.executable, "server.py"], stdin=-1, stdout=-1, bufsize=0) as child:
            child.stdout.readline(); yield child
        assert child.returncode == 0

    @pytest.mark.parametrize("n", range(2))
    def test_it(server, n):
        server.stdin.write(b"go\\n")
        assert server.stdout.readline() or not server.wait()
    """
    contested.write(test_it=SUITE + asks, server=SERVER)
    contested.pytest().has(passed=2)


def test_a_teardown_between_tests_that_catches_a_refusal_is_an_error(contested):
    changes = """
    @pytest.fixture(scope="module", params=["a", "b"])
    def model(request):
        with raw(0.1):
            yield
            assert request.param == "b" or not fits(), "a real bug"

    def test_it(model): pass
    """
    contested.write(test_it=SUITE + changes)
    assert "teardown was refused memory" in contested.pytest().has(passed=2, error=1).output


def test_the_closing_check_of_a_dead_server_counts_if_earlier_tests_have_used_it(contested):
    asks = """
    @pytest.fixture(scope="module")
    def server():
        with subprocess.Popen([sys.executable, "server.py"], stdin=-1, stdout=-1, bufsize=0) as child:
            child.stdout.readline(); child.faults = []; yield child
        assert not child.faults

    def test_first(server): server.faults.append("a real bug")
    def test_it(server):
        server.stdin.write(b"go\\n")
        assert server.stdout.readline() or not server.wait()
    """
    contested.write(test_it=SUITE + asks, server=SERVER)
    assert "a real bug" in contested.pytest().has(passed=2, error=1).output


def test_a_skips_condition_that_is_refused_memory_skips_nothing(host):
    probes = """
    @pytest.mark.skipif("not fits()")
    def test_it(): assert False, "a real bug"
    """
    host.write(test_it=SUITE + probes)
    host.holding("neighbour", "10GiB", holds=10)
    assert "refused memory" in host.pytest("--leased-timeout=1s").has(error=1).output


def test_a_refusal_during_collection_stops_the_run(host):
    probes = """
    @pytest.mark.skipif(not fits(), reason="too little memory")
    def test_it(): pass
    """
    host.write(test_it=SUITE + probes)
    host.holding("neighbour", "10GiB", holds=10)
    job = host.pytest()
    host.hears("holding")
    [growth] = until(lambda: host.status()["waiting"])
    host.ctl("cancel", growth["id"])
    assert "was refused memory as it was collected" in job.ends(4).output


def test_after_a_lock_a_test_does_not_wait_for_what_it_holds_already(host):
    holds = """
    def test_it():
        with raw(9.5): wait_for_a_lock(); use(0.25)
    """
    host.write(test_it=SUITE + holds)
    host.holding("neighbour", "8GiB", holds=8)
    assert "warning" not in host.pytest().has(passed=1).output


def test_a_lock_does_not_bring_back_the_cap_in_a_modules_teardown(host):
    ends = """
    @pytest.fixture(scope="module")
    def model():
        yield
        wait_for_a_lock(); use(12)

    def test_it(model): use(1)
    """
    host.write(test_it=SUITE + ends)
    host.pytest("--leased-strict").has(passed=1)
