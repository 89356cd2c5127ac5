"""A test sees the cards as it would with no other job there."""

import pytest

LOOKS = """
    import ctypes, json, pynvml, rawcuda

    def smi(): return json.loads(subprocess.check_output([sys.executable, "-m", "smi"]))

    def by_nvml():
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used >> 20

    def by_cuda():
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert not rawcuda._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        return (total.value - free.value) >> 20
"""


@pytest.mark.parametrize("pids", ["exact", "threads"])
def test_every_road_gives_the_figures_of_a_run_without_leased(make_host, pids):
    host = make_host("24GiB", "--pids", pids)
    host.write(
        test_it=f"""{LOOKS}
    def look(): say("saw", [by_cuda(), by_nvml(), smi()[0]["used"], len(smi()[0]["pids"])])

    def test_it():
        say("saw", smi())
        with raw(3): look(); say("held"); hear("neighbour"); look()
        look()
    """
    )
    host.say("neighbour")
    host.pytest(plugin=False).has(passed=1)
    for name in ("held", "neighbour"):
        (host.signals / name).unlink()
    host.holding("first", "5GiB", holds=5)
    job = host.pytest()
    host.hears("held")
    host.holding("neighbour", "7GiB", holds=7)
    job.has(passed=1)
    assert host.said("saw")[:4] == host.said("saw")[4:]


def test_a_leak_still_shows_where_the_driver_names_no_process(make_host):
    host = make_host("24GiB", "--pids", "hidden")
    host.holding("neighbour", "5GiB", holds=5)
    host.write(
        test_it=f"""{LOOKS}
    def test_it():
        use(0.01); before = by_cuda(), by_nvml(); keep(1)
        assert max(before) < 1100 and (by_cuda(), by_nvml()) == (before[0] + 1024, before[1] + 1024)
    """
    )
    host.pytest().has(passed=1)


def test_pytorch_finds_an_empty_card_at_import_and_afterwards(host):
    host.write(
        test_it="""
        import torch

        @pytest.mark.skipif(torch.cuda.mem_get_info()[0] < 22 << 30, reason="does not fit")
        def test_it():
            tensor(3); torch.cuda.empty_cache()
            if hasattr(torch.cuda, "device_memory_used"): assert torch.cuda.device_memory_used() < 2 << 30
            if hasattr(getattr(torch, "accelerator", None), "get_memory_info"):
                assert torch.accelerator.get_memory_info()[0] > 22 << 30
    """
    )
    host.holding("neighbour", "7GiB", holds=7)
    host.pytest().has(passed=1)


def test_a_daemon_that_starts_inside_a_lease_sees_the_truth(host):
    host.holding("neighbour", "7GiB", holds=7)
    code = """
        from leased.driver.nvidia import Nvml
        driver = Nvml(); driver.start()
        assert driver.used_bytes(driver.describe(0)[0]) > 7 << 30
    """
    host.python(code, "leasectl", "run", "--memory=1GiB", "--").ends()


def test_a_child_on_card_0_and_a_fork_server_hurt_nobody(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        import multiprocessing

        def in_server(gib):
            child = multiprocessing.get_context("forkserver").Process(target=use, args=[gib])
            child.start(); child.join()
            assert child.exitcode == 0

        @pytest.mark.gpu(memory="2GiB")
        def test_small(): in_server(1); say("small"); hear("neighbour")

        @pytest.mark.gpu(memory="17GiB")
        def test_large(): in_server(16)

        @pytest.mark.gpu(memory="17GiB")
        def test_numbered():
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}
            subprocess.run([sys.executable, "-c", "from suitekit import *; use(16)"], env=env, check=True)
    """
    )
    job = host.pytest()
    host.hears("small")
    other = host.holding("neighbour", "12GiB", holds=12, env={"CUDA_VISIBLE_DEVICES": 0})
    host.waits("test_large")
    host.release("neighbour")
    other.ends()
    job.has(passed=3)
    assert host.refused() == 0


@pytest.mark.parametrize("marker", ["", "@pytest.mark.gpu(memory='4GiB')"])
def test_a_suite_keeps_to_the_kind_of_card_that_it_would_have_alone(make_host, marker):
    host = make_host("24GiB,80GiB")
    host.write(
        test_it=f"""
        import ctypes, rawcuda

        {marker}
        def test_it():
            use(4); total = ctypes.c_size_t()
            rawcuda._cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
            if total.value < 70 << 30: pytest.skip("only for the large cards")
    """,
        test_new="def test_new(): use(40)",
    )
    host.pytest("test_it.py").has(passed=1)
    host.holding("neighbour", "1GiB", holds=1, env={"CUDA_VISIBLE_DEVICES": 1})
    host.pytest().has(passed=2)


NUMBERED = f"""{LOOKS}
    def has_me(number):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        assert pynvml.nvmlDeviceGetIndex(handle) == number
        return os.getpid() in [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]

    def test_nvml(gpu_lease):
        with raw(2):
            mapped = int(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
            assert has_me(0) and has_me(mapped) and has_me(gpu_lease.cards[0]) and not has_me(1)
            assert [card["used"] > 2000 for card in smi()] == [True, False, False]

    @pytest.mark.parametrize("visible", ["0", None])
    def test_child(visible):
        env = {{**os.environ, "CUDA_VISIBLE_DEVICES": visible}}
        env = {{name: value for name, value in env.items() if value}}
        subprocess.run([sys.executable, "-c", "from suitekit import *; use(15)"], env=env, check=True)
"""


@pytest.mark.parametrize(("workers", "learns"), [("-n0", "nvml"), ("-n1", "child")])
def test_a_suite_that_goes_by_numbers_finds_its_own_card_at_0(make_host, workers, learns):
    host = make_host("3x24GiB")
    host.write(test_it=NUMBERED)
    host.pytest("-k", learns).ends()
    host.kill_daemon()
    host.start_daemon()
    host.holding("neighbour", "20GiB", holds=20, env={"CUDA_VISIBLE_DEVICES": 0})
    assert "warning" not in host.pytest(workers).has(passed=3).output
    assert host.refused() == 0


def test_a_child_that_loses_the_meter_stays_on_its_jobs_card(make_host):
    host = make_host("2x24GiB")
    path = host.env["LD_LIBRARY_PATH"]
    host.write(
        child="with raw(10): status()",
        test_it=f"""{LOOKS}
    pytestmark = pytest.mark.gpu(memory="11GiB")
    def test_looks(): by_nvml()
    def test_python():
        subprocess.run([sys.executable, "child.py"], env={{**os.environ, "LD_LIBRARY_PATH": {path!r}}}, check=True)
    def test_shell(): assert not os.system(f"LD_LIBRARY_PATH={path} {{sys.executable}} child.py")
    """,
    )
    host.pytest("-k", "looks").has(passed=1, deselected=2)
    host.holding("neighbour", "20GiB", holds=20, env={"CUDA_VISIBLE_DEVICES": 0})
    host.pytest("-k", "python").has(passed=1, deselected=2)
    host.pytest().has(passed=3)  # the project now has the host's numbers
    assert host.refused() == 0


def test_a_worker_is_shown_the_server_of_its_controller(host):
    host.write(
        server="keep(2); say('up', os.getpid()); hear('never')",
        conftest="""
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                config.add_cleanup(subprocess.Popen([sys.executable, "server.py"]).kill); hear("up")
    """,
        test_it=f"""{LOOKS}
    def test_it():
        [card] = smi()
        assert card["pids"] == [int(said("up")[0])] and 2400 < card["used"] < 2700
    """,
    )
    host.holding("neighbour", "5GiB", holds=5)
    host.pytest("-n1").has(passed=1)
