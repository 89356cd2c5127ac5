"""What was not seen is never learned as if it had been."""

import signal

import pytest
from harness import GIB, until

from leased.daemon.sampler import IDLE_SECONDS

# It never asks for a status, so only the daemon's own polling can see it.
UNANNOUNCED = """
    import rawcuda, time

    def test_it():
        with rawcuda.hold(float(os.environ["SEEN"])) if os.environ["SEEN"] != "0" else open(os.devnull):
            status()
        say("started")
        hear("go")
        {large}
        say("done")
        hear("finish")
"""
IN_PROCESS = "with rawcuda.hold(15): time.sleep(0.6)"
IN_CHILD = (
    f"subprocess.run([sys.executable, '-c', 'import rawcuda, time\\n{IN_PROCESS}'], check=True)"
)


def run_unseen(host, blinding, seen):
    for path in host.signals.iterdir():
        path.unlink()
    job = host.pytest(env={"SEEN": seen})
    host.hears("started")
    if blinding == "hang":
        host.rig("stall", 1000)
    else:
        host.daemon.signal(signal.SIGSTOP)
    host.say("go")
    host.hears("done")
    host.rig("heal")
    host.daemon.signal(signal.SIGCONT)
    host.say("finish")
    job.has(passed=1)


@pytest.mark.variants
@pytest.mark.parametrize("blinding", ["hang", "pause"])
@pytest.mark.parametrize(("large", "seen"), [(IN_PROCESS, 1), (IN_CHILD, 0)], ids=["own", "child"])
def test_without_the_meter_a_gap_sets_no_first_size_and_lowers_none(
    make_host, blinding, large, seen
):
    host = make_host(stall_seconds=0)
    host.env["LEASED_METER"] = "off"
    host.write(test_it=UNANNOUNCED.format(large=large))
    run_unseen(host, blinding, seen)
    assert host.sizes() == {}
    size = {"project": "suite", "name": "test_it.py::test_it", "counts": [1], "seconds": 1}
    with host.connect() as line:
        line.ask(import_sizes={"sizes": [{**size, "peak_bytes": [16 * GIB]}]})
    run_unseen(host, blinding, seen)
    assert host.sizes()[size["name"]]["peak_bytes"] == [16 * GIB]


@pytest.mark.parametrize("blinding", ["hang", "pause"])
@pytest.mark.parametrize("large", [IN_PROCESS, IN_CHILD], ids=["own", "child"])
def test_the_meters_count_teaches_across_a_gap(make_host, blinding, large):
    host = make_host(stall_seconds=0)
    declared = 'pytestmark = pytest.mark.gpu(memory="17GiB")'
    host.write(test_it=f"{UNANNOUNCED.format(large=large)}\n    {declared}")
    run_unseen(host, blinding, 0)
    assert 15 <= host.peaks()["test_it"] < 15.6


def test_the_daemons_own_polling_sees_what_nobody_announces(make_host):
    host = make_host(stall_seconds=0.95 * IDLE_SECONDS)  # so an idle card's polls are still too few
    host.env["LEASED_METER"] = "off"
    host.write(
        test_it="""
        import rawcuda

        def test_it():
            with rawcuda.hold(15):
                say("held")
                hear("seen")
    """
    )
    job = host.pytest()
    host.hears("held")
    listings = host.counters()[0]["listings"]
    until(lambda: host.counters()[0]["listings"] > listings)
    host.say("seen")
    job.has(passed=1)
    assert host.sizes()["test_it.py::test_it"]["peak_bytes"] == [15 * GIB]


def test_a_killed_outsiders_memory_is_not_the_running_tests(make_host):
    host = make_host("24GiB", "--linger-ms", "600000")
    outsider = host.python("with raw(12): say('outside'); hear('never')")
    host.hears("outside")
    host.write(test_it="def test_it():\n with raw(1): say('in'); hear('killed'); status()")
    job = host.pytest()
    host.hears("in")
    outsider.kill_all()
    host.say("killed")
    job.has(passed=1)
    assert host.sizes()["test_it.py::test_it"]["peak_bytes"] == [GIB]


def test_a_test_that_frees_a_leftover_to_make_room_is_learned_whole(host):
    host.write(
        test_it="""
        KEPT = raw(4)
        def test_shows_the_context(): use(1)
        def test_leaves(): KEPT.__enter__()
        def test_frees(): KEPT.__exit__(None, None, None); status(); use(6)
    """
    )
    host.pytest().has(passed=3)
    assert host.sizes()["test_it.py::test_frees"]["peak_bytes"] == [6 * GIB]


@pytest.mark.parametrize(
    "call", ["cuDevicePrimaryCtxGetState", "cuDeviceGetUuid_v2", "cuDeviceGetCount"]
)
def test_an_error_from_cuda_is_never_read_as_no_context(host, call):
    host.write(
        conftest=f"""
        import ctypes
        lookup = ctypes.CDLL.__getattr__
        def failing(library, name):
            return (lambda *arguments: 999) if name == {call!r} else lookup(library, name)
        ctypes.CDLL.__getattr__ = failing

        def pytest_runtest_setup(item):
            driver = item.config.pluginmanager.getplugin("leased-session").runner.tenant.cuda._driver
            vars(driver).pop({call!r}, None)
    """,
        test_it="def test_it(gpu_lease): use(2)\ndef test_next(): assert status()['cards'][0]['holders'][0]['id']",
    )
    assert "bug" not in host.pytest().has(passed=2).output
    assert host.sizes() == {}
