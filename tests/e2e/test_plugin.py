"""Markers, options, and living with other plugins."""

import re
import signal
import subprocess

import pytest
from harness import GIB, REPOSITORY, until

ONE_TEST = '@pytest.mark.gpu(memory="20GiB")\ndef test_big(): use(20)'


def test_sizes_mean_the_same_however_they_are_spelled(host):
    host.write(
        test_sizes="""
        @pytest.mark.parametrize("", [
            pytest.param(marks=pytest.mark.gpu(memory=text), id=text)
            for text in ["2GiB", " 2 gb ", "2G", "2048Mi", "2.0 GIB"]
        ])
        def test_size(gpu_lease):
            assert gpu_lease.memory_bytes == 2 << 30

        @pytest.mark.gpu(memory="50%")
        def test_share(gpu_lease):
            assert gpu_lease.memory_bytes == (24576 - 400 << 20) // 2

        @pytest.mark.gpu(memory="100%")
        def test_all(): use(23)

        @pytest.mark.gpu(memory="23GiB")
        def test_only_just_fits(): use(23)
    """
    )
    host.pytest("--strict-markers", "-W", "error").has(passed=8)


def test_a_malformed_marker_fails_its_own_test_only(host):
    host.write(
        test_bad="""
        @pytest.mark.xfail
        @pytest.mark.gpu(memory=10)
        def test_bare(): pass

        @pytest.mark.gpu(memory="1,5GiB")
        def test_comma(): pass

        @pytest.mark.gpu(count=-1)
        def test_count(): pass

        @pytest.mark.gpu(memroy="1GiB")
        def test_typo(): pass
    """
    )
    output = host.pytest("-W", "error").has(error=3, passed=1).output
    assert "add a unit, as in 10GiB" in output
    assert "without a comma" in output
    assert "count=-1 is not a number of cards" in output
    assert "the gpu marker ignores memroy" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("arguments", "ini", "complaint"),
    [
        (["--leased-timeout", "60"], "", "--leased-timeout: '60' is not a duration: add a unit"),
        (["--leased-mode", "on"], "", "'on' is not one of auto, require, off"),
        ([], "leased_default = lots", "pytest.ini: 'lots' is not one of auto, card, host, none"),
        ([], 'leased_timeout = "60"  # a minute', "'60' is not a duration: add a unit"),
        ([], "leased_strict = maybe", "leased_strict in"),
        ([], "leased_rules =\n a 1GiB\n b 12", "rule 2 of leased_rules"),
        ([], "leased_rules = only_a_pattern", "write a pattern and then a size"),
    ],
)
def test_a_wrong_option_stops_the_run_with_its_place_and_cause(
    make_host, arguments, ini, complaint
):
    host = make_host(None, daemon=False)
    host.write(**{"pytest.ini": f"[pytest]\n{ini}\n"})
    output = host.pytest(*arguments).ends(4).output
    assert complaint in output
    assert "Traceback" not in output


def test_too_big_for_the_host_is_a_skip_or_with_strict_an_error(host):
    host.write(
        test_huge="""
        @pytest.mark.gpu(memory="80GiB")
        def test_huge(): assert False

        @pytest.mark.multi_gpu(2)
        def test_two(): assert False
    """
    )
    for workers in ("-n0", "-n2"):
        output = host.pytest("-rs", workers).has(skipped=2).output
        assert "2 tests skipped as too big for this host" in output
        assert "needs 1 card with 80 GiB, and this job can use 1 card (23.6 GiB)" in output
    host.pytest("--leased-strict").has(error=2)


def test_skipped_and_no_gpu_tests_never_queue(host):
    host.holding("all", None, exclusive=True)
    host.write(
        test_skips="""
        import unittest
        pytestmark = pytest.mark.gpu(memory="1GiB")

        @pytest.mark.skip
        def test_skip(): pass

        @pytest.mark.skipif("1 + 1 == 2")
        def test_skipif(): pass

        @pytest.mark.xfail(run=False)
        def test_not_run(): pass

        class TestCase(unittest.TestCase):
            @unittest.skip("no")
            def test_unittest(self): pass

        @pytest.mark.no_gpu
        def test_cpu(gpu_lease): assert gpu_lease.cards == ()
    """
    )
    for workers in ("-n0", "-n2"):
        host.pytest(workers).has(skipped=3, xfailed=1, passed=1)


def test_a_wait_that_runs_out_errors_and_names_the_holder(host):
    host.holding("test_70b", "20GiB", env={"LEASED_JOB_NAME": "nightly"})
    host.write(test_waits="@pytest.mark.xfail\n" + ONE_TEST)
    output = host.pytest("--leased-timeout", "300ms").has(error=1).output
    assert "test_waits.py::test_big waited" in output
    assert "for 1 card with 20 GiB" in output
    assert "by nightly (" in output
    assert "test_70b" in output
    assert "Raise --leased-timeout" in output


def test_a_long_wait_says_why_and_does_not_count_against_pytest_timeout(host):
    host.holding("hog", "20GiB")
    host.write(test_waits=ONE_TEST)
    jobs = [host.pytest("-p", "pytest_timeout", "--timeout=4", n) for n in ("-n0", "-n1")]
    for job in jobs:
        job.prints("test_waits.py::test_big has waited")  # after five seconds
        job.prints("hog")
    host.release("hog")
    for job in jobs:
        assert "(longest: " in job.has(passed=1).output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_waiting_leaves_the_queue(host, number):
    host.holding("hog", "20GiB")
    host.write(test_waits=ONE_TEST)
    job = host.pytest()
    host.waits("test_big")
    job.signal(number)
    job.ends(2 if number == signal.SIGINT else -number)
    assert not host.status()["waiting"]


def test_unittest_classes_and_doctests_are_leased(host):
    host.write(
        test_case='''
        import unittest

        def helper():
            """
            >>> [holder["name"] for holder in status()["cards"][0]["holders"]]
            ['test_case.py::test_case.helper']
            """

        @pytest.mark.gpu(memory="3GiB")
        class TestModel(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.lease = status()["cards"][0]["holders"][0]

            def test_one(self):
                self.assertEqual(self.lease["memory_bytes"], 3 << 30)
    '''
    )
    host.pytest("--doctest-modules").has(passed=2)


def test_under_pdb_the_lease_and_frames_last_and_nothing_is_learned(host):
    host.write(
        test_debug="""
        @pytest.mark.gpu(memory="2GiB")
        def test_debug():
            with raw(2):
                answer = 6 * 7
            assert False
    """
    )
    job = host.pytest("--pdb", stdin=subprocess.PIPE)
    job.prints("(Pdb)")
    assert [holder["state"] for holder in host.holders()] == ["running"]
    job.popen.stdin.write(b"p answer * 100\nc\n")
    job.popen.stdin.flush()
    assert "4200" in job.has(failed=1).output
    assert not host.sizes()


def test_reruns_by_another_plugin_happen_under_one_lease(host):
    host.write(
        test_flaky="""
        def test_flaky():
            say("lease", status()["cards"][0]["holders"][0]["id"])
            assert len(said("lease")) == 3
    """
    )
    host.pytest("-p", "pytest_rerunfailures", "--reruns=2").has(passed=1, rerun=2)
    assert len(set(host.said("lease"))) == 1


def test_multi_gpu_selects_by_declared_count_even_when_off(make_host):
    host = make_host(None, daemon=False)
    host.write(
        test_select="""
        @pytest.mark.gpu(count=2)
        def test_two(): pass

        @pytest.mark.gpu(memory="1GiB")
        def test_one(gpu_lease): assert gpu_lease.port
    """
    )
    env = {"LEASED_MODE": " OFF "}
    assert (
        "test_two PASSED"
        in host.pytest("-vm", "multi_gpu", env=env).has(passed=1, deselected=1).output
    )
    assert (
        "test_one PASSED"
        in host.pytest("-vm", "not multi_gpu", env=env).has(passed=1, deselected=1).output
    )


def test_the_default_lease_is_an_option(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_new="""
        def test_new():
            holders = [holder for card in status()["cards"] for holder in card["holders"]]
            say("held", [(h["exclusive"], h["memory_bytes"] >> 30) for h in holders])
    """
    )
    for default in ("card", "host", "none", "3GiB"):
        host.pytest("--leased-default", default, "--leased-project", default).has(passed=1)
    assert host.said("held") == ["[(True, 22)]", "[(True, 22), (True, 22)]", "[]", "[(False, 3)]"]


def test_the_test_process_gets_no_thread_library_or_cuda(host):
    host.write(
        test_clean="""
        import ctypes, threading

        def test_clean():
            assert threading.active_count() == len(os.listdir("/proc/self/task")) == 1
            assert not {"torch", "grpc", "google.protobuf", "rich", "click", "pynvml"} & sys.modules.keys()
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
            assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "mine"
    """
    )
    host.pytest(env={"TF_FORCE_GPU_ALLOW_GROWTH": "mine"}).has(passed=1)


def test_priority_goes_before_age(host):
    host.holding("hog", "20GiB")
    host.write(
        test_order='@pytest.mark.gpu(memory="20GiB")\ndef test_it(): say("order", os.environ["WHO"])'
    )
    jobs = []
    for count, priority in enumerate(("low", "normal", "HIGH"), 1):
        jobs.append(host.pytest("--leased-priority", priority, env={"WHO": priority}))
        until(lambda n=count: sum("test_it" in w["name"] for w in host.status()["waiting"]) == n)
    host.release("hog")
    assert host.hears("order", 3) == ["HIGH", "normal", "low"]


def test_precedence_is_marker_hook_rule_foreign_marker(make_host):
    host = make_host("4x24GiB")
    host.write(
        conftest="""
            def pytest_leased_request(item):
                if item.name in ("test_marker", "test_hook"):
                    return {"memory": "2GiB"}
        """,
        test_ways="""
            @pytest.fixture(autouse=True)
            def tell(request, gpu_lease):
                say(request.node.originalname, (gpu_lease.memory_bytes / 2**30, len(gpu_lease.cards)))

            pytestmark = pytest.mark.profiled_vram_gib(4.5)

            @pytest.mark.gpu(memory="1GiB")
            def test_marker(): pass
            def test_hook(): pass
            @pytest.mark.parametrize("kind", ["a b"])
            def test_rule(kind): pass
            def test_dynamo(): pass
            @pytest.mark.gpu_3
            def test_dynamo_count(): pass
            @pytest.mark.distributed(num_gpus=4)
            def test_vllm(): pass
            @pytest.mark.multi_gpu
            def test_two(): pass
            @pytest.mark.multi_gpu
            @pytest.mark.skipif(False, reason="Test requires at least 3 GPUs")
            def test_bionemo(): pass
            @pytest.mark.skipif(False, reason="4 GPUs required")
            def test_cupy(): pass
            @pytest.mark.skipif(False, reason="test requires multiple CUDA GPUs")
            def test_multiple(): pass
            @pytest.mark.skipif(False, reason="needs fewer than 3 GPUs")
            def test_no_count(): pass
            @pytest.mark.gpu_0
            def test_cpu(): pass
        """,
        **{
            "pytest.ini": """
            [pytest]
            leased_rules =
                # sized by hand
                *::test_marker 9GiB
                test_ways.py::test_hook = 9GiB

                test_ways.py::test_rule[a b]   2 x 3 GB  # two cards
        """
        },
    )
    host.pytest().has(passed=12)
    expected = {
        "marker": (1.0, 1), "hook": (2.0, 1), "rule": (3.0, 2), "dynamo": (4.5, 1),
        "dynamo_count": (4.5, 3), "vllm": (4.5, 4), "two": (4.5, 2), "bionemo": (4.5, 3),
        "cupy": (4.5, 4), "multiple": (4.5, 2), "no_count": (4.5, 1), "cpu": (0.0, 0),
    }  # fmt: skip
    assert {name: host.said(f"test_{name}") for name in expected} == {
        name: [str(value)] for name, value in expected.items()
    }


def test_a_suite_may_clear_the_environment_and_check_for_leftovers(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_habits="""
        @pytest.fixture(scope="module")
        def whole_module():
            before = {**os.environ, "PYTEST_CURRENT_TEST": ""}
            yield
            assert {**os.environ, "PYTEST_CURRENT_TEST": ""} == before

        class TestLeftovers:
            @pytest.mark.gpu(memory="1GiB", count=2)
            def test_two(self): assert "MASTER_PORT" in os.environ

            @pytest.mark.gpu(memory="1GiB")
            def test_one(self): assert not {"MASTER_PORT", "MASTER_ADDR"} & os.environ.keys()

        def test_clears():
            rig = {k: v for k, v in os.environ.items() if k.startswith(("GPURIG", "LD_"))}
            os.environ.clear()
            os.environ.update(rig, PYTEST_CURRENT_TEST="")

        @pytest.mark.parametrize("n", range(2))
        @pytest.mark.gpu(memory="1GiB")
        def test_after(n, gpu_lease, whole_module):
            assert os.environ["CUDA_VISIBLE_DEVICES"].startswith(str(gpu_lease.cards[0]))
            use(1)
    """
    )
    host.pytest().has(passed=5)


def test_a_run_inside_a_lease_shares_it(host):
    host.write(
        inner="""
            @pytest.mark.gpu(memory="20GiB")
            def test_inner(gpu_lease):
                assert gpu_lease.cards == (0,)
                use(20)
        """,
        test_outer="""
            import leased.client

            @pytest.mark.gpu(exclusive=True)
            def test_outer():
                subprocess.run([sys.executable, "-m", "pytest", "-p", "leased.client", "inner.py"], check=True)
                subprocess.run(["leasectl", "run", "--memory", "20GiB", "--", "true"], check=True)
                with leased.client.lease("20GiB") as lease:
                    assert lease.cards == (0,)
                assert pytest.main(["-p", "leased.client", "inner.py"]) == 0
        """,
    )
    host.pytest().has(passed=1)
    assert host.sizes()["test_outer.py::test_outer"]["peak_bytes"][0] >= 20 * GIB


def test_the_manuals_hook_works_with_and_without_the_plugin(host):
    manual = (REPOSITORY / "docs" / "suites.md").read_text()
    host.write(
        conftest=re.search(r"`conftest.py`:\n *```python\n(.*?)```", manual, re.S)[1],
        test_it="def test_70b(): pass",
    )
    host.pytest(plugin=False).has(passed=1)
    assert "2 cards with 40 GiB each" in host.pytest("-rs").has(skipped=1).output


def test_naming_the_package_for_the_plugin_is_an_error(host):
    host.write(test_it="def test_it(): pass")
    assert "-p leased.client" in host.pytest("-p", "leased", plugin=False).ends(4).output


def test_a_test_that_says_it_uses_a_gpu_gets_a_card_whatever_the_default(host):
    host.write(
        conftest="def pytest_leased_request(item): return {} if 'hooked' in item.name else None",
        test_it="""
        def cards(): return [holder["exclusive"] for holder in status()["cards"][0]["holders"]]

        @pytest.mark.gpu
        def test_bare(): assert cards() == [True]

        @pytest.mark.gpu(exclusive=False)
        def test_no_figure(): assert cards() == [True]

        def test_hooked(): assert cards() == [True]
        def test_unmarked(): assert cards() == []
    """,
    )
    for workers in ("-n0", "-n1"):
        host.pytest(workers, "--leased-default=none", f"--leased-project={workers}").has(passed=4)
