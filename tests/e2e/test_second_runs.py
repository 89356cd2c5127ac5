"""A run that is discarded must leave no trace on the suite.

Without the meter, PyTorch's cap makes a second run easy to bring about. test_growth.py has the meter's.
"""

from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.usefixtures("unmetered")

OUTGROWS = '@pytest.mark.gpu(memory="1GiB")'


def test_wide_fixtures_outlive_a_discarded_run(host):
    host.write(
        test_a_check=f"""
        @pytest.fixture(scope="module", autouse=True)
        def problems():
            found = []
            yield found
            assert not found

        def test_finds_one(problems): problems.append("NaN")

        {OUTGROWS}
        def test_last(): tensor(2)
    """,
        test_b_class="""
        import unittest

        @pytest.mark.gpu(memory="14GiB")
        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.model = tensor(13)
            def test_first(self): pass
            def test_last(self): tensor(3)
    """,
    )
    output = host.pytest().has(passed=4, error=1).output
    assert "assert not ['NaN']" in output
    assert "2 run again" in output


def test_only_the_fixture_that_ran_short_is_built_again(host):
    host.write(
        test_it=f"""
        @pytest.fixture(scope="session", autouse=True)
        def once(): say("session")

        @pytest.fixture(scope="module", autouse=True)
        def also_once(): say("module")

        @pytest.fixture
        def batch(): return tensor(2)

        @pytest.fixture(scope="module")
        def model(): return tensor(2)

        {OUTGROWS}
        def test_batch(batch): pass

        {OUTGROWS}
        def test_model(model): pass
    """,
        **{
            "package/__init__.py": "from suitekit import *\ndef setup_module(): tensor(2)",
            "package/test_in": f"{OUTGROWS}\ndef test_in(): pass",
        },
    )
    assert "3 run again" in host.pytest("test_it.py", "package").has(passed=3).output
    assert (len(host.said("session")), len(host.said("module"))) == (1, 1)


def test_a_shortage_in_teardown_fails_no_test(host):
    host.write(
        test_it=f"""
        @pytest.fixture
        def check(): yield; tensor(2)

        @pytest.fixture(scope="module")
        def saved(): say("built"); yield; tensor(3)

        {OUTGROWS}
        def test_contained(check, saved): say("ran")

        @pytest.mark.no_gpu
        def test_ends_the_module(): pass
    """
    )
    output = host.pytest("--junitxml=junit.xml").has(passed=2).output
    assert "1 run again" in output
    assert "used 3 GiB on card 0, which it had not leased" in output
    assert (len(host.said("ran")), len(host.said("built"))) == (2, 1)
    assert len(ElementTree.parse(host.suite / "junit.xml").findall(".//testcase")) == 2


def test_a_second_run_spends_no_rerun_and_finds_a_doctest_as_it_was(host):
    host.write(
        **{"pytest.ini": "[pytest]\nleased_rules = * 1GiB"},
        test_it='''
        def documented():
            """
            >>> len(tensor(2)) >> 30
            2
            """

        @pytest.fixture(scope="module", autouse=True)
        def wide(): say("built"); yield; say("ended")

        def test_outgrows(): say("outgrows"); tensor(2)

        def test_flaky(): say("flaky"); assert len(said("flaky")) == 2
    ''',
    )
    reruns = "-p", "pytest_rerunfailures", "--reruns=2", "--max-suite-reruns=1"
    doctests = "--doctest-modules", "--doctest-continue-on-failure"
    host.pytest(*reruns, *doctests).has(passed=3, rerun=1)
    assert len(host.said("outgrows")) == 2
    assert len(host.said("built")) == len(host.said("ended")) > 0


def test_a_second_run_that_fails_shows_why_there_was_a_first(host):
    host.write(
        test_it=f"""
        {OUTGROWS}
        @pytest.mark.parametrize("config", [{{"gib": 2}}])
        def test_it(config): tensor(config.pop("gib"))
    """
    )
    output = host.pytest().has(failed=1).output
    assert "KeyError" in output
    assert "OutOfMemoryError" in output.partition("an earlier run lacked memory")[2]


ONLY_ONCE = """
    started = []

    @pytest.mark.parametrize("gib", [1, 3])
    def test_it(gib):
        assert gib not in started, "as a process group that a failure left open"
        started.append(gib)
        tensor(gib * int(os.environ["SCALE"]))
"""


def test_a_test_that_cannot_run_twice_passes_in_the_next_job(host):
    host.write(test_it=ONLY_ONCE)
    host.pytest(env={"SCALE": 1}).has(passed=2)
    host.pytest(env={"SCALE": 2}).has(failed=2)
    host.kill_daemon()
    host.start_daemon()
    host.pytest(env={"SCALE": 2}).has(passed=2)
    assert [max(size["peak_bytes"]) >> 30 for size in host.sizes().values()] == [2, 6]


def test_a_hypothesis_method_can_run_again(host):
    host.write(
        test_it=f"""
        import unittest
        from hypothesis import given, settings, strategies

        few = settings(max_examples=2, deadline=None, derandomize=True, suppress_health_check=[])

        class TestPlain:
            {OUTGROWS}
            @few
            @given(strategies.booleans())
            def test_it(self, flag): tensor(2)

        class TestCase(unittest.TestCase):
            {OUTGROWS}
            @few
            @given(strategies.booleans())
            def test_it(self, flag): tensor(2)
    """
    )
    assert "2 run again" in host.pytest().has(passed=2).output


def test_a_second_run_is_reported_beside_pytest_retry(host):
    host.write(
        test_it=f"""
        {OUTGROWS}
        def test_outgrows(): tensor(2)

        def test_flaky(): say("flaky"); assert len(said("flaky")) == 2
    """
    )
    job = host.pytest("-p", "pytest_retry.retry_plugin", "--retries=1", "--junitxml=j.xml")
    assert job.outcomes() == {"passed": 2, "retried": 1}, job.output
    assert len(ElementTree.parse(host.suite / "j.xml").findall(".//testcase")) == 2
