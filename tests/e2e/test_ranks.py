"""One pytest for each rank."""

import sys

import pytest
from harness import GIB, free_port, needs, until

SUITE = """
    import rawcuda
    RANK = int(os.environ["MY_RANK"])
    JOB = os.environ.get("JOB", "")
    DEVICE = RANK % rawcuda.device_count()

    @pytest.mark.parametrize("step", range(2))
    def test_step(step, gpu_lease):
        say("port", os.environ.get("MASTER_PORT"))
        with raw(14, DEVICE): meet(f"{JOB} step {step}", 2)
"""
LAUNCHERS = {
    "mpirun": lambda rank, run: {
        "OMPI_COMM_WORLD_LOCAL_RANK": rank, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "PMIX_NAMESPACE": run,
    },
    "srun, with a card for each task": lambda rank, run: {
        "SLURM_LOCALID": rank, "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_JOB_ID": run,
        "SLURM_STEP_ID": 0, "CUDA_VISIBLE_DEVICES": 1 - rank,
    },
    "DeepSpeed on two hosts, in a Slurm step of one task": lambda rank, run: {
        "LOCAL_RANK": rank, "LOCAL_SIZE": 2, "RANK": 2 + rank, "WORLD_SIZE": 4, "MASTER_PORT": run,
        "SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    },
    "torchrun --virtual-local-rank": lambda rank, run: {
        "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2, "RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": run,
        "CUDA_VISIBLE_DEVICES": rank,
    },
    "variables": lambda rank, run: {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": run},
}  # fmt: skip


def launch(host, *options, launcher="variables", each=((), ())):
    run = free_port()
    return run, [
        host.pytest(
            *options, *own, env={**LAUNCHERS[launcher](rank, run), "MY_RANK": rank, "JOB": run}
        )
        for rank, own in enumerate(each)
    ]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_rank_has_a_card_and_two_jobs_take_turns(make_host, launcher):
    host = make_host("2x24GiB")
    host.write(test_it=SUITE)
    runs = [launch(host, launcher=launcher) for _ in range(2)]
    for job in (job for _, ranks in runs for job in ranks):
        job.has(passed=2)
    assert host.refused() == 0
    assert {
        (size["counts"][-1], size["peak_bytes"][-1] >> 30) for size in host.sizes().values()
    } == {(2, 14)}
    ports = (
        {str(run) for run, _ in runs} if "MASTER_PORT" in LAUNCHERS[launcher](0, 0) else {"None"}
    )
    assert set(host.said("port")) == ports
    until(lambda: not host.holders())


def test_torchrun_with_a_process_group(make_host):
    host = make_host("3x24GiB")
    host.write(
        test_it="""
        import torch, torch.distributed as dist

        @pytest.fixture(scope="session", autouse=True)
        def group():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("gloo")
            yield
            dist.destroy_process_group()

        def test_new(): weights = tensor(14, torch.cuda.current_device()); dist.barrier()

        @pytest.mark.gpu(memory="1GiB")
        def test_one_rank_outgrows():
            tensor(1 + 2 * dist.get_rank(), torch.cuda.current_device()); dist.barrier()
    """
    )
    command = "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    job = host.start(*command, "--nproc-per-node=2", "-m", "pytest", "-p", "leased.client")
    assert job.ends().output.count("2 passed") == 2
    assert host.peaks() == pytest.approx({"test_new": 14, "test_one_rank_outgrows": 3}, abs=0.01)
    assert [card["contexts"] for card in host.counters()] == [1, 1, 0]


def test_ranks_agree_on_a_second_run_and_on_a_test_that_one_skips(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        RANK = int(os.environ["RANK"])

        @pytest.mark.skipif(RANK == 0, reason="not here")
        def test_rank_1(gpu_lease): assert len(gpu_lease.cards) == 2

        @pytest.mark.gpu(memory="18GiB")
        def test_it(): say("ran", RANK); hear("outside"); use(1 + 17 * RANK, RANK)
    """
    )
    _, ranks = launch(host)
    host.hears("ran", 2)
    host.python("import rawcuda\nwith raw(8, 0), raw(8, 1): say('outside'); hear('leave')")
    host.waits("test_it")
    host.say("leave")
    ranks[0].has(passed=1, skipped=1)
    ranks[1].has(passed=2)
    assert host.said("ran").count("0") == host.said("ran").count("1") > 1


@pytest.mark.parametrize("tests", [("a", "b or c"), ("a", "a or b"), ("a or b", "a")])
def test_ranks_with_different_tests_finish_under_a_lease(make_host, tests):
    host = make_host("2x24GiB")
    host.write(
        test_x="""
        @pytest.mark.parametrize("n", ["_a", "_b", "_c"])
        def test_it(n):
            with raw(14, int(os.environ["RANK"])):
                assert all(any(h["id"] for h in card["holders"]) for card in status()["cards"])
    """
    )
    each = [("-k", " or ".join(f"_{name}" for name in own.split(" or "))) for own in tests]
    for job, own in zip(launch(host, each=each)[1], tests, strict=True):
        count = len(own.split(" or "))
        job.has(passed=count, deselected=3 - count)
    until(lambda: not host.holders())


def test_ranks_do_not_wait_for_one_that_has_died(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it='def test_dies():\n if os.environ["RANK"] == os.environ["DIES"]: os._exit(9)\ndef test_next(): pass'
    )
    host.env["DIES"] = "1"
    launch(host)[1][0].has(passed=2)
    host.env["DIES"] = "0"
    launch(host)[1][1].has(passed=2)


def test_a_rank_whose_first_has_left_without_a_lease_does_not_run_unguarded(make_host):
    host = make_host("2x24GiB")
    host.write(test_it="def test_fails(): assert os.environ['RANK'] == '1'\ndef test_next(): pass")
    _, ranks = launch(host, each=(["-x"], []))
    assert "local rank 0 has left" in ranks[1].has(passed=1, error=1).output


def test_a_rank_goes_on_where_the_others_never_come(host):
    host.write(test_it="def test_it(): use(1)")
    code = "from leased.client.ranks import group; group.MEETING_SECONDS = 0.1\n"
    code += "import pytest; pytest.main(['-p', 'leased.client'])"
    job = host.start(sys.executable, "-c", code, env=LAUNCHERS["variables"](1, free_port()))
    assert "so this one leases by itself" in job.has(passed=1).output


MPI = {
    "MPICH": ("mpiexec.mpich", "MPI_LOCALRANKID"),
    "Open MPI": (
        "mpiexec.openmpi --allow-run-as-root --oversubscribe",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
}


@needs("mpiexec.mpich", "mpiexec.openmpi")
@pytest.mark.parametrize("kind", MPI)
@pytest.mark.parametrize("each", ["pytest", "leasectl run"])
def test_real_mpi_launchers_with_a_wrapper(make_host, kind, each):
    host, (launcher, variable) = make_host("2x24GiB"), MPI[kind]
    host.write(
        test_it=f"def test_it():\n with raw(14, int(os.environ['{variable}'])): meet(os.environ['JOB'], 2)"
    )
    command = [sys.executable, "-m", "pytest", "-p", "leased.client"]
    if each == "leasectl run":
        command = ["leasectl", "run", sys.executable, "-c", "import test_it; test_it.test_it()"]
    command = [*launcher.split(), "-n", "2", "timeout", "600", *command]
    for job in [host.start(*command, env={"JOB": job}) for job in "ab"]:
        assert "by itself" not in job.ends().output
    [size] = host.sizes().values()
    assert (size["counts"][-1], size["peak_bytes"][-1] // GIB, host.refused()) == (2, 14, 0)


def test_a_command_that_fails_does_not_wait_for_the_other_ranks(make_host):
    host, run = make_host("2x24GiB"), free_port()
    code = (
        "if os.environ['RANK'] == '0': hear('in'); sys.exit(3)\nsay('in'); hear('go'); use(14, 1)"
    )
    wrapper = "leasectl", "run", "--memory=2GiB", "--"
    ranks = [host.python(code, *wrapper, env=LAUNCHERS["variables"](n, run)) for n in (0, 1)]
    ranks[0].ends(3)
    host.holding("neighbour", "15GiB", holds=15, env={"CUDA_VISIBLE_DEVICES": 1})
    host.say("go")
    assert host.waits("python")["grows"]
    host.release("neighbour")
    ranks[1].ends()
    assert not host.refused()


def test_a_shell_in_a_slurm_step_is_no_rank(host):
    host.write(test_it="def test_it(): use(1)")
    code = "from leased.client.ranks import group; group.MEETING_SECONDS = 9999\n"
    code += "import pytest; pytest.main(['-p', 'leased.client'])"
    step = {"SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": 4, "SLURM_JOB_ID": free_port()}
    host.start("sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code, env=step).has(passed=1)


def test_a_command_does_not_wait_for_ranks_that_its_shell_only_names(host):
    code = "from leased.client.ranks import group; group.MEETING_SECONDS = 9999\n"
    code += "from leased.client.cli.main import main; main()"
    host.start(
        "python", "-c", code, "run", "true", env=LAUNCHERS["variables"](0, free_port())
    ).ends()


def commands(host, *each, options=()):
    """Start each of these lines of Python as a rank, under a `leasectl run` of its own."""
    run, wrapper = free_port(), ("leasectl", "run", *options, "--")
    return [
        host.python(code, *wrapper, env=LAUNCHERS["variables"](rank, run))
        for rank, code in enumerate(each)
    ]


def test_ranks_whose_commands_differ_keep_their_size(make_host):
    host = make_host("2x24GiB")
    host.holding("neighbour", "2GiB", count=2)
    for rank in commands(host, "use(1)", "use(1, 1)", options=["--memory=1GiB"]):
        rank.ends()


def test_a_finished_rank_leaves_and_one_that_is_then_cancelled_does_not_pass(make_host):
    host = make_host("2x24GiB")
    polite = "import signal; signal.signal(15, lambda *_: os._exit(0)); say('in'); hear('never')"
    first, second = commands(host, "hear('in')", polite, options=["--timeout=2s"])
    first.ends()
    host.ctl("cancel", host.holders()[0]["id"])
    assert "was cancelled" in second.ends(75).output


@needs("mpiexec.mpich")
def test_a_wrapper_that_copies_mpis_variables_is_no_launcher(make_host):
    host = make_host("2x24GiB")
    copies = 'export {MY_,LOCAL_,}RANK=$PMI_RANK WORLD_SIZE=$PMI_SIZE; "$@"; exit $?'
    host.write(test_it=SUITE)
    job = host.pytest(wrapper=["mpiexec.mpich", "-n", 2, "bash", "-c", copies, "bash"])
    assert "by itself" not in job.ends().output and not host.refused()
