"""A suite's time limits, filters and markers work as they do without leased."""

from harness import until


def test_a_teardown_that_hangs_between_two_tests_is_timed_out(host):
    host.write(
        test_it="""
        import threading

        @pytest.fixture(scope="module", params=["hangs", "ends"])
        def server(request):
            with raw(1):
                yield
                if request.param == "hangs": threading.Event().wait()

        def test_it(server): pass
    """
    )
    assert "Timeout" in host.pytest("-p", "pytest_timeout", "--timeout=1").ends(1).output


def test_a_lost_exception_fails_a_teardown_after_a_workers_last_test(host):
    host.write(
        **{"pytest.ini": "[pytest]\nfilterwarnings = error\n"},
        conftest="""
        def pytest_runtest_logfinish(nodeid):
            if "PYTEST_XDIST_WORKER" in os.environ and "first" in nodeid: say("ended"); hear("last")
        """,
        test_it="""
        import threading

        @pytest.fixture(scope="session")
        def server():
            yield
            thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()

        def test_first(server): pass
        def test_second(): hear("ended")
        def test_last(): say("last")
    """,
    )
    assert "ZeroDivisionError" in host.pytest("-n2").has(passed=3, error=1).output


def test_pytest_timeouts_clock_stops_inside_a_command_too(host):
    host.write(test_it="def test_it(): use(14)")
    host.holding("neighbour", "12GiB", holds=12)
    command = ["leasectl", "run", "--memory=2GiB", "--"]
    job = host.pytest("-p", "pytest_timeout", "--timeout=4", wrapper=command)
    until(lambda: any(w["waited_seconds"] > 4.5 for w in host.status()["waiting"]))
    host.release("neighbour")
    assert "1 passed" in job.ends(0).output


def test_a_count_that_is_only_inferred_adds_no_marker_that_could_drop_the_test(host):
    host.write(
        test_inferred="""
        @pytest.mark.skipif(False, reason="requires at least 2 GPUs")
        def test_ddp(request): say("marked", "multi_gpu" in request.keywords)
        """,
        test_gpu_2="@pytest.mark.gpu_2\ndef test_two(): pass",
    )
    host.pytest("test_inferred.py", "-k", "not multi").has(passed=1)
    host.pytest("test_gpu_2.py", "-m", "multi_gpu").has(passed=1)
    assert host.said("marked") == ["False"]
