"""Habits that pass without the plugin, and so must pass with it."""

import pytest
from harness import GIB


def test_a_parametrised_wide_fixture_counts_for_each_of_its_tests(host):
    host.write(
        test_models="""
        @pytest.fixture(scope="module")
        def model(request):
            with raw(request.param): yield

        @pytest.mark.parametrize("model", [8, 7], indirect=True)
        def test_large(model): use(2)

        @pytest.mark.parametrize("model", [1], indirect=True)
        def test_small(model): use(2)
    """
    )
    for workers in ("-n0", "-n1"):
        host.pytest(workers, "--leased-project", workers[1:]).has(passed=3)
        found = {
            name.split("_")[-1]: size["peak_bytes"][-1] / GIB for name, size in host.sizes().items()
        }
        assert found == pytest.approx({"large[8]": 10, "large[7]": 9, "small[1]": 3}, abs=0.2)


def test_second_runs_with_subtests_and_fixtures_asked_for_by_name(unmetered):
    host = unmetered
    host.write(
        test_again="""
        pytestmark = pytest.mark.gpu(memory="0.2GiB")

        def test_subtests(subtests):
            for gib in (0.1, 0.5, 0.1):
                with subtests.test(gib=gib):
                    tensor(gib)

        @pytest.fixture(scope="module")
        def model(): return tensor(0.5)

        def test_by_name(request): request.getfixturevalue("model")
        def test_after(): pass
    """
    )
    output = host.pytest("-v", "-p", "no:debugging").has(passed=3, subtest=3).output
    assert "2 run again" in output


def test_a_child_that_outgrows_its_test_waits_even_when_its_output_is_not_captured(host):
    host.holding("neighbour", "15GiB", holds=15)
    host.write(
        test_child="""
        @pytest.mark.gpu(memory="1GiB")
        def test_child():
            say("tried")
            subprocess.run([sys.executable, "-c", "from suitekit import *; use(0.1); use(15)"], check=True)
    """
    )
    job = host.pytest("-s")
    host.hears("tried")
    host.waits("test_child")
    host.release("neighbour")
    job.has(passed=1)


def test_the_first_failure_is_shown_if_the_second_run_is_refused(host):
    host.holding("neighbour", "8GiB", holds=8)
    host.write(test_it='@pytest.mark.gpu(memory="1GiB")\ndef test_it(): use(20)')
    output = host.pytest("--leased-timeout=0.3s", env={"LEASED_METER": "off"}).has(error=1).output
    assert "MemoryError: CUDA error: out of memory" in output
    assert "neighbour" in output


def test_tests_that_never_pass_and_never_use_a_gpu_stop_waiting(host):
    host.write(
        test_it='def test_skips(): pytest.importorskip("absent")\ndef test_fails(): assert 0'
    )
    for _ in range(2):
        host.pytest().has(skipped=1, failed=1)
    host.holding("all", None, exclusive=True)
    host.pytest().has(skipped=1, failed=1)


def test_a_crash_while_a_fixture_ends_between_tests_is_blamed_on_its_test(host):
    host.write(
        test_a="""
            @pytest.fixture(scope="module", autouse=True)
            def crashes_once():
                yield
                if not said("crashed"):
                    say("crashed")
                    os._exit(1)

            @pytest.mark.gpu(memory="8GiB")
            def test_large(): pass

            @pytest.mark.gpu(memory="1GiB")
            def test_small(): pass
        """,
        test_b='@pytest.mark.gpu(memory="4GiB")\ndef test_middle(): say("middle")',
    )
    assert "crashed while running 'test_a.py::" in host.pytest("-n1").ends(1).output
    assert len(host.said("middle")) == 1


def test_a_suite_keeps_its_own_port_and_its_mocks(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def habits():
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29511")
            with mock.patch("time.monotonic", side_effect=[]), mock.patch("os.getpid"):
                yield

        @pytest.mark.multi_gpu
        def test_first(): pass

        @pytest.mark.gpu(memory="20GiB")
        def test_second(gpu_lease):
            assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("127.0.0.1", "29511")
            assert len(gpu_lease.cards) == 1
    """
    )
    host.pytest().has(passed=2)


def test_the_closest_marker_wins_and_a_false_skipif_never_skips(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        pytestmark = pytest.mark.no_gpu

        @pytest.mark.gpu(memory="1GiB")
        @pytest.mark.parametrize("gib", [1, pytest.param(8, marks=pytest.mark.gpu(memory="8GiB"))])
        def test_parameter(gib, gpu_lease): assert gpu_lease.memory_bytes == gib << 30

        @pytest.mark.gpu(memory="1GiB")
        class Base:
            def test_subclass(self, gpu_lease): assert gpu_lease.memory_bytes == 8 << 30

        @pytest.mark.gpu(memory="8GiB")
        class TestLarge(Base): pass

        @pytest.mark.multi_gpu
        def test_two(gpu_lease): assert len(gpu_lease.cards) == 2

        @pytest.mark.gpu
        @pytest.mark.skipif(False, reason="requires 4 GPUs or a CPU with gloo")
        def test_runs(): pass
    """
    )
    host.pytest().has(passed=5)


def test_a_faulty_hook_fails_only_its_test_however_the_plugin_was_loaded(host):
    host.write(
        conftest="""
            pytest_plugins = ["leased.client"]
            def pytest_leased_request(item): return {"memory": item.callspec.params["size"]}
        """,
        test_it='@pytest.mark.parametrize("size", ["1GiB"])\ndef test_it(size): pass\ndef test_plain(): pass',
    )
    assert "it raised AttributeError" in host.pytest(plugin=False).has(passed=1, error=1).output
    assert "not a duration" in host.pytest("--leased-timeout=junk", plugin=False).ends(4).output


def test_the_limit_fails_a_test_with_subtests_once(host):
    host.write(
        test_it="def test_it(subtests):\n for n in range(2):\n  with subtests.test(): use(2)"
    )
    assert host.pytest("--leased-limit=1GiB").outcomes()["failed"] == 1
