"""A lease that is too small grows, whatever takes the memory, and nobody is hurt."""

import json
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import GIB, TESTS, free_port, until

IN_CHILD = "subprocess.run([sys.executable, '-c', 'from suitekit import *; use({})'], check=True)"
SMALL = '@pytest.mark.gpu(memory="2GiB")'


def grows(host, name=""):
    """Until a request with this in its name waits to grow."""

    def found():
        waiting = host.status()["waiting"]
        return [
            w for w in waiting if w["grows"] and name in w["name"] and "fresh" not in w["reason"]
        ]

    return until(found, f"{name} waiting to grow")[0]


def neighbour(host, gib=12, **options):
    """It has its lease, and takes its memory only when it hears "take"."""
    process = host.python(
        f"""
        import leased.client
        with leased.client.lease("{gib}GiB", name="neighbour"):
            say("neighbour"); hear("take"); use({gib})
        """,
        **options,
    )
    host.hears("neighbour")
    return process


def passes_after(host, other, job, name="", **outcomes):
    """`job` waits to grow until the neighbour has had all of its lease, and has ended."""
    grows(host, name)
    host.say("take")
    other.ends()
    output = (job.has(**outcomes) if outcomes else job.ends()).output
    assert host.refused() == 0 and "run again" not in output
    return output


@pytest.mark.variants
@pytest.mark.parametrize(
    "takes",
    [
        "use(16)",
        IN_CHILD.format(16),
        "tensor(16)",
        "os.fork() or (use(16), os._exit(0)); os.wait()",
    ],
    ids=["library", "child", "pytorch", "fork"],
)
def test_a_test_far_over_its_declared_size_waits_and_is_warned(either_host, takes):
    host = either_host
    host.write(test_it=f"{SMALL}\ndef test_it(): say('ran'); {takes}")
    other = neighbour(host)
    output = passes_after(host, other, host.pytest(), "test_it", passed=1)
    assert "the test used 16" in output and "under a lease of 2 GiB. Declare" in output
    assert len(host.said("ran")) == 1
    assert 16 <= host.peaks()["test_it"] < 16.6


def test_a_command_and_a_block_of_python_wait_too(host):
    host.start("cc", TESTS / "kit" / "kernel.c", "-ldl", "-o", "kernel").ends()
    other = neighbour(host)
    command = host.start("leasectl", "run", "--memory=2GiB", "--", "sh", "-c", "./kernel 16 true")
    command.prints("for room to grow to 16.6 GiB")
    block = host.lease("block", "2GiB", holds=16)
    host.release("block")
    grows(host, "block")
    assert "block (growing)" in host.ctl("status")
    assert "the command used 16" in passes_after(host, other, command)
    assert "block used 16 GiB under a lease of 2 GiB" in block.ends().output
    assert host.refused() == 0


def test_a_lease_grows_at_once_where_there_is_room(host):
    host.holding("neighbour", "8GiB", holds=8)
    host.write(test_it="def test_it():\n with raw(12): say('in'); hear('seen')")
    job = host.pytest()
    host.hears("in")
    [own] = [holder for holder in host.holders() if "test_it" in holder["name"]]
    assert 12 * GIB <= own["memory_bytes"] < 12.2 * GIB and own["metered"] and not own["overrun"]
    host.say("seen")
    assert "warning" not in job.has(passed=1).output


@pytest.mark.parametrize("steps", [1, 28])
def test_three_tests_that_have_grown_each_run_once(host, steps):
    host.write(
        test_it=f"""
        import contextlib

        def test_it():
            say("ran")
            if gib := int(os.environ.get("GIB", 0)): meet("all", 3)
            with contextlib.ExitStack() as held:
                for _ in range({steps}): held.enter_context(raw((gib or 2) / {steps}))
    """
    )
    host.pytest().has(passed=1)
    for job in [host.pytest(env={"GIB": 14}) for _ in range(3)]:
        job.has(passed=1)
    assert (len(host.said("ran")), host.refused()) == (4, 0)


def test_a_test_that_was_learned_to_use_no_gpu_waits_at_its_first_use(either_host):
    host = either_host
    host.write(test_it="def test_cpu(): pass\ndef test_it(): 'GIB' in os.environ and use(14)")
    host.pytest().has(passed=2)
    passes_after(host, neighbour(host), host.pytest(env={"GIB": 1}), "test_it", passed=2)
    assert host.peaks()["test_it"] == 14


def test_a_command_after_a_dry_run_waits_at_its_first_use(host):
    run = "leasectl", "run", "--name=job", "--", sys.executable, "-c"
    host.start(*run, "pass").ends()
    passes_after(host, neighbour(host), host.start(*run, "from suitekit import *; use(14)"), "job")


def test_a_new_test_that_starts_a_child_from_a_base_class_hurts_nobody(host):
    host.write(
        base=f"class Base:\n def serve(self): {IN_CHILD.format(16)}",
        test_it="""
        def test_known(): use(1)

        class TestNew(__import__("base").Base):
            def test_new(self): self.serve()
    """,
    )
    host.pytest("-k", "known").has(passed=1, deselected=1)
    other = neighbour(host)
    passes_after(host, other, host.pytest("-k", "new"), "test_new", passed=1, deselected=1)


def test_what_a_quick_test_leaves_under_a_kept_lease_is_charged(either_host):
    host = either_host
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="1GiB")
        @pytest.mark.parametrize("n", range(41))
        def test_it(n, gpu_lease):
            use(0.1); say("ports", gpu_lease.port)
            if n == 30: keep(7)
            if n == 40: say("last"); hear("finish")
    """
    )
    other, job = neighbour(host, 18), host.pytest()
    grows(host, "test_it")
    assert len(set(host.said("ports"))) < 15
    host.say("take")
    other.ends()
    host.hears("last")
    host.queued("next", "17GiB", holds=17)
    host.say("finish")
    job.has(passed=41)
    host.hears("next")
    assert host.refused() == 0


def test_a_test_that_first_frees_what_the_last_one_left_has_its_real_peak(host):
    host.write(
        test_it="""
        import torch
        KEPT = []

        @pytest.mark.parametrize("gib", [9, 8, 7])
        def test_it(gib):
            KEPT.clear(); torch.cuda.empty_cache()
            KEPT.append(tensor(gib))
    """
    )
    sizes = "--leased-sizes=sizes.txt", "--leased-sizes-update"
    assert "3 tests over 1 GiB" in host.pytest("--leased-report=1GiB", *sizes).has(passed=3).output
    assert list(host.peaks().values()) == pytest.approx([7, 8, 9], abs=0.01)
    assert "no GPU" not in (host.suite / "sizes.txt").read_text()


def test_a_command_that_holds_its_memory_for_an_instant_has_its_real_peak(host):
    host.ctl("run", "--name=blink", "--", sys.executable, "-c", "from suitekit import *; use(5)")
    assert 5.4 < host.peaks()["blink"] < 5.6


def test_children_that_run_one_after_another_do_not_add_up(host):
    host.write(test_it=f"def test_it():\n for _ in range(3): {IN_CHILD.format(3)}\n use(2)")
    host.pytest().has(passed=1)
    assert 3.4 < host.peaks()["test_it"] < 3.6


def test_cpu_tests_never_wait_once_learned_whatever_came_before(host):
    host.write(
        **{"pytest.ini": "[pytest]\nmarkers = serial"},
        test_it="""
        def test_large(): use(16)
        def test_after(): say("after"); hear("go")
        def test_cpu(): pass

        @pytest.mark.serial
        def test_serial(): say("serial")

        @pytest.mark.serial
        def test_serial_gpu(): use(1)
    """,
    )
    host.say("go")
    host.pytest().has(passed=5)
    (host.signals / "go").unlink()
    job = host.pytest()
    host.hears("after", 2)
    host.holding("neighbour", "20GiB")
    host.say("go")
    assert host.waits("test_serial_gpu")["exclusive"]
    assert len(host.said("serial")) == 2
    host.release("neighbour")
    job.has(passed=5)


def test_a_fixture_outside_pytorch_is_not_taken_for_a_context(host):
    host.write(
        test_a="""
        @pytest.fixture(scope="module")
        def table():
            with raw(1.3): yield

        def test_a(table): tensor(0.1)
    """,
        test_b="@pytest.mark.gpu(memory='10.5GiB')\ndef test_b():\n with raw(10.5): meet('both', 2)",
    )
    host.pytest("test_a.py").has(passed=1)
    for job in [host.pytest("test_b.py") for _ in range(2)]:
        job.has(passed=1)


@pytest.mark.variants
@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:512"])
def test_pytorchs_cache_does_not_grow_a_lease(host, settings):
    host.write(
        test_it="""
        def test_it():
            for step in range(9): tensor(1 + step / 4)
            import torch
            found = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
            assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] in found
    """
    )
    if not settings:  # it was first learned to need no GPU
        size = {"project": "suite", "name": "test_it.py::test_it", "seconds": 1}
        with host.connect() as line:
            line.ask(import_sizes={"sizes": [{**size, "peak_bytes": [0], "counts": [0]}]})
    for _ in range(1 if settings else 2):
        host.pytest(env={"PYTORCH_CUDA_ALLOC_CONF": settings}).has(passed=1)
        assert 3 <= host.peaks()["test_it"] < 5


def test_a_lease_grows_onto_a_further_card(make_host):
    host = make_host("2x24GiB")
    host.write(test_it="def test_it(): say('ran'); use(1); use(14, 1)")
    other = neighbour(host, env={"CUDA_VISIBLE_DEVICES": 1})
    passes_after(host, other, host.pytest(), "test_it", passed=1)
    assert host.sizes()["test_it.py::test_it"]["counts"] == [2] and len(host.said("ran")) == 1


def test_ranks_grow_on_all_their_cards_at_once(make_host):
    host = make_host("2x24GiB")
    host.write(test_it=f"{SMALL}\ndef test_it(): say('ran'); use(14, int(os.environ['RANK']))")
    other, port = neighbour(host, env={"CUDA_VISIBLE_DEVICES": 1}), free_port()
    ranks = [host.pytest(env={"RANK": n, "WORLD_SIZE": 2, "MASTER_PORT": port}) for n in range(2)]
    assert grows(host)["count"] == 2
    assert all(card["used_bytes"] < GIB for card in host.status()["cards"])
    passes_after(host, other, ranks[0], passed=1)
    ranks[1].has(passed=1)
    assert len(host.said("ran")) == 2


STANDOFF = """
    with raw(10):
        meet("holding", 2)
        try: use(5)
        except MemoryError: say("denied", NAME); {refused}
"""


def in_standoff(name, refused="raise"):
    """A test that holds 10 GiB beside another, and then needs 5 more."""
    body = STANDOFF.format(refused=refused).replace("NAME", repr(name))
    return f"@pytest.mark.gpu(memory='10GiB')\ndef test_{name}():{body}"


@pytest.mark.parametrize(
    "refused", ["raise RuntimeError('INTERNAL ASSERT FAILED')", "pytest.skip('no room')", "pass"]
)
def test_a_deadlock_is_broken_by_a_second_run_whatever_the_test_makes_of_it(host, refused):
    host.write(test_it=in_standoff("it", refused))
    outputs = [job.has(passed=1).output for job in [host.pytest() for _ in range(2)]]
    assert sum("was run again" in output for output in outputs) == len(host.said("denied")) == 1
    assert (len(host.said("holding")), host.refused()) == (3, 0)


@pytest.mark.parametrize("take", ["held.enter_context(raw(1))", "held.callback(id, tensor(1))"])
def test_a_test_that_backs_off_to_a_smaller_batch_runs_again(host, take):
    host.write(
        test_it=f"""
        import contextlib

        def batch(gib):
            with contextlib.ExitStack() as held:
                for layer in range(gib):
                    if layer == 10: meet("holding", 2)
                    {take}
            say("batch", gib)

        @pytest.mark.gpu(memory="10GiB")
        def test_it():
            try: return batch(15)
            except (MemoryError, RuntimeError): pass
            batch(7)
    """
    )
    for job in [host.pytest() for _ in range(2)]:
        job.has(passed=1)
    assert sorted(host.said("batch")) == ["15", "15", "7"]


def test_a_skip_after_a_wait_to_grow_does_not_stand(host):
    host.write(
        test_it=f"{SMALL}\ndef test_it():\n say('ran'); use(16)\n if len(said('ran')) < 2: pytest.skip()"
    )
    other, job = neighbour(host), host.pytest()
    until(lambda: grows(host)["waited_seconds"] > 1.2)
    host.say("take")
    other.ends()
    job.has(passed=1)


def test_threads_that_grow_together_all_get_through(host):
    host.write(
        test_it="""
        from concurrent.futures import ThreadPoolExecutor

        def test_it():
            say("in"); hear("stopped")
            with ThreadPoolExecutor(16) as pool: list(pool.map(keep, [0.1] * 160))
    """
    )
    job = host.pytest()
    host.hears("in")
    host.daemon.signal(signal.SIGSTOP)  # until some have run out of patience, and ask out of turn
    host.say("stopped")
    until(lambda: Path("/proc/net/unix").read_text().count(f"{host.socket}\n") >= 6)
    host.daemon.signal(signal.SIGCONT)
    job.has(passed=1)
    assert host.peaks()["test_it"] == pytest.approx(16, abs=0.3)


def test_a_controllers_server_grows_beside_its_own_tests_and_gives_it_back(host):
    host.write(
        server="""
        keep(2); say("up")
        for n, gib in enumerate([12, 0.25]): hear(f"ask {n}"); use(gib); say(f"done {n}")
        hear("never")
    """,
        conftest="""
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                config.add_cleanup(subprocess.Popen([sys.executable, "server.py"]).kill); hear("up")
    """,
        test_it="""
        def test_spike(): say("ask 0"); hear("done 0")

        @pytest.mark.gpu(memory="12GiB")
        def test_large(): use(12)

        @pytest.mark.gpu(exclusive=True)
        def test_exclusive(): say("ask 1"); hear("done 1")
    """,
    )
    host.pytest("-n1", "--dist=loadfile").has(passed=3)


def test_what_is_told_as_free_leaves_out_what_the_jobs_other_workers_keep(host):
    host.write(
        conftest="if 'PYTEST_XDIST_WORKER' in os.environ: keep(3)",
        test_it="""
        import ctypes, rawcuda

        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            rawcuda._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            use(free.value * 0.9 / 2**30)
    """,
    )
    host.pytest("-n2", "--dist=loadfile").has(passed=2)


@pytest.mark.parametrize("route", ["-Wl,-z,now", "-Wl,-z,lazy", "path"])
def test_a_library_that_has_bound_the_driver_or_names_its_path_is_metered_too(host, route):
    driver = f"{host.env['LD_LIBRARY_PATH'].split(':')[0]}/libcuda.so.1"
    source = """
        int cuMemAlloc_v2(void **, unsigned long);
        int grab(void **address, unsigned long bytes) { return cuMemAlloc_v2(address, bytes); }
    """
    host.write(**{"own.c": source})
    before, inside = "grab = ctypes.CDLL('./own.so').grab", ""
    if route == "path":
        before, inside = "", f"grab = ctypes.CDLL({driver!r}).cuMemAlloc_v2"
    else:
        host.start("cc", "-shared", "-fPIC", route, "own.c", driver, "-o", "own.so").ends()
    other = neighbour(host)
    block = host.python(
        f"""
        import ctypes, leased.client
        {before}
        with leased.client.lease("2GiB", name="block"), raw(0.01):
            {inside}
            assert grab(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(16 << 30)) == 0
        """
    )
    passes_after(host, other, block, "block")


def test_what_cannot_run_again_is_refused_last(host):
    host.write(test_it=in_standoff("it"), program=in_standoff("command") + "test_command()")
    job = host.pytest()
    host.hears("holding")
    host.ctl("run", "--memory=11GiB", "--", sys.executable, "program.py")
    job.has(passed=1)
    assert host.said("denied") == ["it"]


def test_a_refusal_with_no_second_run_is_never_green(host):
    host.write(test_it=in_standoff("it", "pass"))
    jobs = [host.pytest("--leased-reruns=off") for _ in range(2)]
    [failed] = [job for job in jobs if job.outcomes() != {"passed": 1}]
    assert "the test was refused memory" in failed.has(failed=1).output


def test_a_growth_waits_no_longer_than_a_lease(host):
    host.write(test_it=f"{SMALL}\ndef test_it(): say('ran'); use(16)")
    neighbour(host)
    output = host.pytest("--leased-timeout=300ms").has(failed=1).output
    assert "for room to grow to 16" in output and "neighbour" in output
    assert "Raise --leased-timeout" in output and len(host.said("ran")) == 1


def test_under_strict_a_declared_size_is_a_hard_cap(host):
    host.write(
        test_it=f"""
        {SMALL}
        def test_within(): use(2.03)

        {SMALL}
        def test_child(): say("ran"); {IN_CHILD.format(3)}

        {SMALL}
        def test_catches():
            with pytest.raises(MemoryError): use(3)

        @pytest.mark.no_gpu
        def test_none(): use(1)

        def test_undeclared(): use(2.5)
    """
    )
    output = host.pytest("--leased-strict").has(passed=2, failed=3).output
    assert "met the cap of its lease, 2 GiB (declared)" in output and "kept off card 0" in output
    assert len(host.said("ran")) == 1 and host.counters()[0]["peak"] < 3.2 * GIB


@pytest.mark.variants
@pytest.mark.parametrize("method", ["signal", "thread"])
@pytest.mark.parametrize("takes", ["use(16)", IN_CHILD.format(16)], ids=["own", "child"])
def test_pytest_timeouts_clock_stops_while_a_test_waits_to_grow(host, method, takes):
    host.write(test_it=f"{SMALL}\ndef test_it(): say('ran'); {takes}")
    other = neighbour(host)
    job = host.pytest("-p", "pytest_timeout", "--timeout=4", f"--timeout-method={method}")
    until(lambda: grows(host)["waited_seconds"] > 4.5)
    passes_after(host, other, job, passed=1)
    assert len(host.said("ran")) == 1


def test_pytest_timeout_still_ends_a_test_that_hangs(host):
    host.write(test_it=f"{SMALL}\ndef test_it(): use(3); hear('never')")
    assert "Timeout" in host.pytest("-p", "pytest_timeout", "--timeout=1").has(failed=1).output


def test_a_growth_gives_up_before_a_timer_that_cannot_be_stopped(host):
    host.write(test_it=f"{SMALL}\ndef test_it(): use(16)")
    other = neighbour(host)
    job = host.pytest("-o", "faulthandler_timeout=6", "-o", "faulthandler_exit_on_timeout=true")
    until(lambda: any(waiter["exclusive"] for waiter in host.status()["waiting"]))
    host.say("take")
    other.ends()
    assert "was run again" in job.has(passed=1).output


def test_ctrl_c_ends_a_wait_to_grow(host):
    host.write(test_it=f"import torch\n{SMALL}\ndef test_it(): tensor(16)")
    neighbour(host)
    job = host.pytest(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    grows(host)
    job.signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.ends(2).output
    assert not host.status()["waiting"]


def test_a_growth_can_be_cancelled(host):
    host.write(test_it=f"{SMALL}\ndef test_it(): use(16)")
    neighbour(host)
    job = host.pytest()
    host.ctl("cancel", grows(host)["id"], "--reason=enough")
    assert "while it waited: enough" in job.has(failed=1).output


def test_a_growth_outlasts_the_daemon_and_what_has_grown_stays_charged(host):
    host.write(test_it=f"{SMALL}\ndef test_it():\n use(16); say('grown'); hear('again'); use(16)")
    other, job = neighbour(host), host.pytest()
    grows(host)
    host.kill_daemon()
    host.start_daemon()
    grows(host)
    host.say("take")
    other.ends()
    host.hears("grown")
    host.kill_daemon()
    host.start_daemon()
    host.queued("next", "12GiB")
    host.say("again")
    assert "run again" not in job.has(passed=1).output
    host.hears("next")


def test_without_a_daemon_the_limit_is_never_lifted(host):
    block = host.python(
        """
        import leased.client
        with leased.client.lease("2GiB"): say("in"); hear("gone"); use(16)
        """,
        env={"LEASED_RESTART_WAIT": "100ms"},
    )
    host.hears("in")
    host.kill_daemon()
    host.say("gone")
    assert "MemoryError" in block.ends(1).output
    assert host.counters()[0]["peak"] < GIB


@pytest.mark.parametrize("victim", ["job", "child"])
def test_a_kill_during_a_growth_leaks_nothing_and_hangs_nobody(host, victim):
    code = "import os; from suitekit import *; say('child', os.getpid()); use(16)"
    host.write(test_it=f"{SMALL}\ndef test_it(): subprocess.run([sys.executable, '-c', {code!r}])")
    neighbour(host)
    job = host.pytest()
    grows(host)
    host.start("kill", "-9", job.pid if victim == "job" else host.said("child")[0]).ends()
    job.ends(None)
    until(lambda: len(host.holders()) == 1 and not host.status()["waiting"])
    host.holding("next", "9GiB", holds=9)
    assert host.refused() == 0


def test_a_child_goes_on_without_growing_once_its_sibling_has_freed_enough(host):
    host.write(
        child="with raw(8): say('in'); hear('free')",
        test_it=f"""
        {SMALL}
        def test_it():
            first = subprocess.Popen([sys.executable, "child.py"])
            hear("in")
            {IN_CHILD.format(7)}
            assert first.wait() == 0
    """,
    )
    neighbour(host)
    job = host.pytest()
    grows(host)
    host.say("free")
    job.has(passed=1)


def test_two_new_jobs_that_each_cache_a_model_both_pass(host):
    host.write(
        test_it="""
        def test_starts(): meet("both", 2)
        def test_loads(): keep(10)
        def test_uses(): use(6)
    """
    )
    for job in [host.pytest(f"--leased-project=p{n}") for n in range(2)]:
        assert "run again" not in job.has(passed=3).output
    assert host.refused() == 0


def test_a_test_may_have_all_that_it_would_have_alone(host):
    host.write(
        test_it="""
        import ctypes, rawcuda

        def test_it():
            use(0.01)
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            rawcuda._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            assert free.value > 22.9 * 2**30
            use((total.value >> 20) / 1024 - 452 / 1024)
    """
    )
    other = host.holding("neighbour", "8GiB", holds=8)
    job = host.pytest()
    grows(host)
    host.release("neighbour")
    other.ends()
    assert "run again" not in job.has(passed=1).output


def test_a_fixture_that_allocates_between_tests_waits_too(host):
    host.write(
        conftest="def pytest_sessionfinish(): use(16)", test_it=f"{SMALL}\ndef test_it(): use(1)"
    )
    passes_after(host, neighbour(host), host.pytest(), "between tests", passed=1)


def test_where_the_driver_names_no_process_a_growth_does_not_wait_for_itself(make_host):
    host = make_host("24GiB", "--pids", "hidden")
    host.holding("neighbour", "2GiB")
    host.write(test_it="def test_it():\n with raw(12): status(); use(5)")
    host.pytest().has(passed=1)
    assert host.peaks()["test_it"] == 17


@pytest.mark.variants
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_driver_that_was_loaded_before_the_plugin_is_metered_too(host, workers):
    host.write(early="import torch, rawcuda", test_it=f"{SMALL}\ndef test_it(): tensor(16)")
    other = neighbour(host)
    job = host.pytest("-p", "early", workers, env={"PYTHONPATH": f".:{host.env['PYTHONPATH']}"})
    passes_after(host, other, job, "test_it", passed=1)


def test_a_wait_to_grow_counts_as_waiting(host):
    host.write(test_it=f"{SMALL}\ndef test_it(): use(16)")
    other, job = neighbour(host), host.pytest("--junitxml=j.xml")
    until(lambda: grows(host)["waited_seconds"] > 1)
    passes_after(host, other, job, passed=1)
    waited = ElementTree.parse(host.suite / "j.xml").find(
        ".//property[@name='leased_wait_seconds']"
    )
    assert float(waited.get("value")) > 1
    projects = json.loads(host.ctl("report", "--json"))["projects"]
    assert max(project["wait_p95_seconds"] for project in projects) > 0.9
