"""Residents must never wedge a card. All on one of 24 GiB."""

import pytest
from harness import until

SMALL_THEN_LARGE = """
    @pytest.mark.parametrize("n", range(4))
    @pytest.mark.gpu(memory="1GiB")
    def test_small(n):
        with raw(1):
            say("small")
            # Give every process that leased would admit the time to get its context.
            until(lambda: len(said("small")) + len(status()["waiting"]) >= 4)

    @pytest.mark.gpu(memory="22GiB")
    def test_large(): use(22)
"""
MODEL = """
    @pytest.fixture(scope="module")
    def model():
        say("built")
        with raw(10):
            yield

    @pytest.mark.gpu(memory="10GiB")
    def test_loads(model):
        if not said("met"):
            meet("loaded", 2)
            say("met")

    @pytest.mark.gpu(memory="16GiB")
    def test_trains(model): use(6)
"""


def test_idle_contexts_of_several_jobs_leave_room_for_each_ones_large_test(host):
    host.write(test_it=SMALL_THEN_LARGE.replace("range(4)", "[0]"))
    for job in [host.pytest() for _ in range(4)]:
        job.has(passed=2)
    assert host.refused() == 0


def test_without_the_plugin_they_do_not(host):
    host.write(
        test_it="def test_it(): use(1); meet('small', 4); use(22)\ndef test_stay(): meet('end', 4)"
    )
    for job in [host.pytest(plugin=False) for _ in range(4)]:
        job.has(failed=1, passed=1)


@pytest.mark.variants
@pytest.mark.parametrize("dist", ["load", "loadfile", "worksteal"])
def test_idle_contexts_of_one_jobs_workers_leave_room_too(host, dist):
    suite = SMALL_THEN_LARGE.replace("range(4)", "[0]").replace(">= 4", ">= 1")
    host.write(**{f"test_{n}": suite for n in range(4)})
    host.pytest("-n4", f"--dist={dist}").has(passed=8)
    assert host.refused() == 0


def test_workers_whose_conftest_made_contexts_step_aside(host):
    host.write(conftest="use(0.01)", test_it=SMALL_THEN_LARGE.replace(">= 4", ">= 1"))
    host.pytest("-n4").has(passed=5)
    assert "to free its process" in host.daemon.output
    assert host.refused() == 0


def test_jobs_whose_conftest_makes_a_context_take_turns_once_known(host):
    host.write(conftest="use(0.01)", test_it=SMALL_THEN_LARGE.replace(">= 4", ">= 1"))
    host.pytest().has(passed=5)
    for job in [host.pytest() for _ in range(4)]:
        job.has(passed=5)
    assert host.refused() == 0


def test_two_jobs_with_large_fixtures_shed_one(host):
    host.write(
        test_model=MODEL,
        conftest='@pytest.fixture(scope="module", autouse=True)\ndef innocent(): say("innocent")',
    )
    for job in [host.pytest(), host.pytest()]:
        job.has(passed=2)
    assert (len(host.said("built")), len(host.said("innocent"))) == (3, 2)
    assert host.refused() == 0


def test_they_do_so_too_where_nobody_can_tell_whose_the_memory_is(make_host):
    host = make_host("24GiB", "--pids", "hidden")
    # Both leases are granted before either is used, and so counted twice.
    host.write(test_model=MODEL.replace('say("built")', 'meet("built", 2)'))
    for job in [host.pytest(), host.pytest()]:
        job.has(passed=2)
    assert "to free its fixtures" in host.daemon.output
    assert host.refused() == 0


def test_once_the_fixture_is_known_the_jobs_take_turns_and_nothing_is_rebuilt(host):
    host.write(test_model=MODEL)
    host.say("met")
    host.pytest().has(passed=2)
    for job in [host.pytest(), host.pytest()]:
        job.has(passed=2)
    assert len(host.said("built")) == 3
    assert "asking" not in host.daemon.output


def test_with_no_way_out_one_test_fails_at_once_and_names_the_holders(host):
    host.write(
        test_leak="""
        LEAK = raw(10)

        @pytest.mark.gpu(memory="10GiB")
        def test_leaks():
            LEAK.__enter__()
            meet("leaked", 2)

        @pytest.mark.gpu(memory="6GiB")
        def test_needs_more(): use(6)
    """
    )
    jobs = [host.pytest(env={"LEASED_JOB_NAME": name}) for name in ("first", "second")]
    loser, winner = sorted(jobs, key=lambda job: -job.ends(None).status)
    winner.has(passed=2)
    output = loser.has(passed=1, error=1).output
    assert "the jobs that hold the memory wait too" in output
    assert "kept by first (" in output
    assert "kept by second (" in output
    assert host.refused() == 0


def test_a_large_test_is_not_starved_by_a_stream_of_small_ones(make_host):
    host = make_host("2x24GiB")
    small = """
        import leased.client
        while not said("large"):
            with leased.client.lease("8GiB"), raw(8):
                say("small")
    """
    streams = [host.python(small) for _ in range(5)]
    host.hears("small", 20)
    host.holding("large", "20GiB", holds=20, count=2)
    host.release("large")
    for stream in streams:
        stream.ends()
    assert host.refused() == 0


@pytest.mark.parametrize("too_big", ['memory="90GiB"', 'memory="1GiB", count=3'])
def test_a_test_too_big_for_the_host_does_not_hide_the_largest_that_fits(host, too_big):
    suite = SMALL_THEN_LARGE.replace("range(4)", "[0]")
    host.write(test_it=f"{suite}\n    @pytest.mark.gpu({too_big})\n    def test_huge(): pass")
    for job in [host.pytest() for _ in range(4)]:
        job.has(passed=2, skipped=1)
    assert host.refused() == 0


def test_a_wait_that_runs_out_during_a_teardown_leaves_no_answer_behind(host):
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
    jobs = [host.pytest("--leased-timeout=4s") for _ in range(2)]
    until(lambda: host.daemon.output.count("refused (timeout)") == 2)
    assert "to free its fixtures" in host.daemon.output
    host.say("ran out")
    for job in jobs:
        assert "ERROR test_it.py::test_waits" in job.has(passed=3, error=1).output
