"""Which outcomes stand, and which get a run with more room."""

import pytest
from harness import GIB, until

# Free memory, as an engine without PyTorch would ask for it.
ENGINE = """
    def crowded(): return status()["cards"][0]["used_bytes"] > 5 * 2**30
    small = pytest.mark.gpu(memory="2GiB")
"""
IN_CHILD = "subprocess.run([sys.executable, '-c', 'from suitekit import *; use(0.5)'], check=True)"


def beside_a_neighbour(host, name, *options, **arguments):
    """Runs a job until it waits for the neighbour, who then leaves."""
    (host.signals / "neighbour").unlink(missing_ok=True)
    (host.signals / "neighbour.release").unlink(missing_ok=True)
    neighbour = host.holding("neighbour", "8GiB", holds=8)
    job = host.pytest(*options, **arguments)
    assert host.waits(name)["exclusive"]
    host.release("neighbour")
    neighbour.ends()
    return job


def test_a_failure_stands_where_the_test_was_alone_whatever_it_says(host):
    host.write(
        test_it=f"""
        pytestmark = pytest.mark.gpu(memory="2GiB")

        def test_child():
            {IN_CHILD}
            say("child")
            assert len(said("child")) > 1

        def test_words(): use(1); say("words"); raise RuntimeError("CUDA error: out of memory")
    """
    )
    host.pytest("-s").has(failed=2)
    assert len(host.said("child")) == len(host.said("words")) == 1


def test_refusals_at_pytorchs_cap_count_whatever_the_suite_makes_of_them(unmetered):
    host = unmetered
    host.write(
        test_it="""
        import torch
        GIB = int(os.environ["GIB"])

        def largest(gib):
            try:
                return len(torch.empty(gib << 30, dtype=torch.uint8, device="cuda")) >> 30
            except torch.OutOfMemoryError:
                return largest(gib // 2) if gib > 1 else 0

        def test_backs_off(): say("backs off", largest(GIB))

        def test_tunes():
            if largest(GIB) < GIB: raise RuntimeError("no configuration works")

        @pytest.mark.gpu(memory="3GiB")
        def test_declared(): say("declared", largest(GIB))
    """
    )
    host.pytest(env={"GIB": 1}).has(passed=3)
    assert "2 run again" in host.pytest(env={"GIB": 16}).has(passed=3).output
    assert host.said("backs off") == ["1", "1", "16"]
    assert host.said("declared") == ["1", "2"]
    assert host.peaks()["test_backs_off"] == pytest.approx(16, abs=0.01)


def test_a_test_that_runs_out_on_purpose_runs_once_and_stays_small(host):
    host.write(
        test_it="""
        import torch

        def test_it():
            say("ran"); tensor(1)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(100 << 30, dtype=torch.uint8, device="cuda")
    """
    )
    host.holding("neighbour", "8GiB", holds=8)
    assert "warning" not in host.pytest().has(passed=1).output
    assert (len(host.said("ran")), host.peaks()["test_it"]) == (1, 1)


def test_beside_others_an_assertion_stands_and_a_test_need_not_back_off(host):
    host.write(
        test_it="""
        import torch

        @pytest.mark.gpu(memory="2GiB")
        def test_flaky(): tensor(1); say("flaky"); assert len(said("flaky")) > 1

        def test_backs_off():
            try: tensor(20); say("had", 20)
            except torch.OutOfMemoryError: tensor(10); say("had", 10)
    """
    )
    outsider = host.python("with raw(8): say('outside'); hear('leave')")
    host.hears("outside")
    job = host.pytest()
    host.waits("test_backs_off")
    host.say("leave")
    outsider.ends()
    job.has(failed=1, passed=1)
    assert (len(host.said("flaky")), host.said("had")) == (1, ["20"])
    assert host.peaks()["test_backs_off"] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(
    "failure",
    [
        "raise TypeError('on a first call')",
        "raise RuntimeError('CUDA out of memory')",
        "raise ValueError('not enough GPU memory')",
        f"{IN_CHILD}; assert False, 'the server has exited: see its log'",
    ],
    ids=["error", "ran out", "too little", "server"],
)
def test_a_failure_beside_others_stands_where_nothing_was_denied(host, failure):
    host.write(test_it=f"{ENGINE}\n    @small\n    def test_it(): say('ran'); use(1); {failure}")
    host.holding("neighbour", "8GiB", holds=8)
    assert "run again" not in host.pytest().has(failed=1).output
    assert len(host.said("ran")) == 1


def test_a_test_that_finds_too_little_free_gets_a_card_and_is_remembered(unmetered):
    host = unmetered
    host.write(
        test_it=f"""{ENGINE}
    @small
    def test_it():
        say("ran"); use(1)
        if crowded(): raise ValueError("Free memory on device (9/24 GiB) is less than desired")
    """
    )
    output = beside_a_neighbour(host, "test_it").has(passed=1).output
    assert "did not pass beside others" in output and "The first error was" in output
    host.kill_daemon()
    host.start_daemon()
    assert "run again" not in beside_a_neighbour(host, "test_it").has(passed=1).output
    assert len(host.said("ran")) == 3
    assert "Overruns: none" in host.ctl("report")


def test_a_projects_own_wording_counts_even_in_an_assertion(host):
    host.write(
        **{"pytest.ini": '[pytest]\nleased_wordings =\n  "Too  little * ROOM"\n'},
        test_it=f"{ENGINE}\n    @small\n    def test_it(): assert not crowded(), 'too little [VRAM] room'",
    )
    beside_a_neighbour(host, "test_it").has(passed=1)


def test_a_neighbours_victim_is_not_blamed_and_shares_again(host):
    host.write(
        test_it='@pytest.mark.gpu(memory="10GiB")\ndef test_it(): say("in"); hear("go"); use(10)'
    )
    job = host.pytest()
    host.hears("in")
    greedy = host.holding("greedy", "2GiB", holds=18, env={"LEASED_METER": "off"})
    host.say("go")
    host.waits("test_it")
    host.release("greedy")
    greedy.ends()
    output = job.has(passed=1).output
    assert "beside others" in output and "Declare" not in output and "lacked" not in output
    assert [
        line for line in host.daemon.output.splitlines() if "overrun" in line and "test_it" in line
    ] == []
    assert not any(size["needs"] for size in host.sizes().values())


def test_a_broken_commit_keeps_its_failures_and_its_fixtures(host):
    host.write(
        test_it="""
        @pytest.fixture(scope="module", autouse=True)
        def wide(): yield; say("ended")

        @pytest.mark.gpu(memory="2GiB")
        @pytest.mark.parametrize("n", range(5))
        def test_it(n): say("ran"); raise KeyError("broken")
    """
    )
    host.holding("neighbour", "8GiB", holds=8)
    output = host.pytest("--junitxml=j.xml").has(failed=5).output
    assert "KeyError: 'broken'" in output and "warning" not in output
    assert (len(host.said("ran")), len(host.said("ended"))) == (5, 1)
    assert (host.suite / "j.xml").read_text().count("<failure") == 5


def test_second_runs_can_be_limited_and_no_new_test_then_fails(unmetered):
    host = unmetered
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="1GiB")
        @pytest.mark.parametrize("name", ["first", "second"])
        def test_declared(name): say("ran", name); tensor(2)

        def test_new(): say("ran", "new"); tensor(4)
    """
    )
    host.pytest("--leased-reruns", " 1 ").has(passed=2, failed=1)
    assert host.said("ran") == ["first", "first", "second", "new"]
    assert "is not one of off, any" in host.pytest("--leased-reruns=-1").ends(4).output


def test_exitfirst_stops_a_worker_that_waits_to_run_a_test_again(unmetered):
    host = unmetered
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="2GiB")
        def test_waits(): raise MemoryError("CUDA error: out of memory")

        @pytest.mark.no_gpu
        def test_fails(): hear("waiting"); assert False
    """
    )
    host.holding("neighbour", "8GiB", holds=8)
    job = host.pytest("-n2", "-x")
    until(lambda: host.waits("test_waits")["exclusive"])
    host.say("waiting")
    assert "1 failed, 1 skipped" in job.ends(2).output
    assert [holder["memory_bytes"] for holder in host.holders()] == [8 * GIB]
