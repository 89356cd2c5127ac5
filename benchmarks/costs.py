"""What leased itself costs. Each ratio compares runs that alternate on one machine."""

import contextlib
import json
import os
import resource
import selectors
import time
from pathlib import Path
from statistics import median, quantiles

from harness import GIB, PATIENCE_SECONDS, REPOSITORY, Host, Line, until

from benchmarks.packing import LISTINGS

Figures = dict[str, float]
IDLE = {"idle": True}
EMPTY = """
    import guards

    @pytest.fixture(autouse=os.environ.get("BENCH_GUARD") == "reslock")
    def guard():
        with guards.reslock(1, 1): yield

    @pytest.mark.parametrize("n", range(2000))
    def test_empty(n):
        with guards.rawcuda.hold(0.01): pass
"""
UNANNOUNCED = """
    import rawcuda, time

    @pytest.mark.parametrize("n", range({tests}))
    def test_it(n):
        with rawcuda.hold(1 + n % 5):
            n or say("began")
            time.sleep({seconds})
"""
ALLOCATIONS = """
    import ctypes, time, leased.client

    def nanoseconds(allocate, free):
        address = ctypes.c_void_p()
        place, size, began_at = ctypes.byref(address), ctypes.c_size_t(4096), time.perf_counter_ns()
        for _ in range(500):
            assert not (allocate(place, size) or free(address))
        return (time.perf_counter_ns() - began_at) / 500

    def entries():
        library = ctypes.CDLL("libcuda.so.1")
        return library.cuMemAlloc_v2, library.cuMemFree_v2

    drivers = entries()  # before the meter takes their place
    with leased.client.lease("1GiB"), raw(0.01):
        for _ in range(400):
            say("ns", f"{nanoseconds(*entries())} {nanoseconds(*drivers)}")
"""
# The plugin has its tests sized as collection finishes. Timed within one process, drift cancels.
TIMED_COLLECTION = """
    import time

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection():
        global began_at
        began_at = time.perf_counter()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(session):
        collected_at = time.perf_counter()
        yield
        if session.config.pluginmanager.has_plugin("leased.client"):
            say("sizing", (time.perf_counter() - collected_at) / (collected_at - began_at))
"""


def seconds_of(start, **expected) -> float:
    began_at = time.perf_counter()
    process = start()
    process.popen.wait()  # without a timeout, which would poll
    seconds = time.perf_counter() - began_at
    process.has(**expected) if expected else process.ends()
    return seconds


def _stat(pid: int, field: int) -> int:
    """A field of /proc/PID/stat, numbered as in its manual."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[field - 3])


def cpu_seconds(pid: int) -> float:
    return (_stat(pid, 14) + _stat(pid, 15)) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int) -> float:
    return _stat(pid, 24) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _ratios(runs: dict, rounds: int, **expected) -> Figures:
    """Each run's time over that of the first in the same round, since a machine's speed drifts."""
    times = [[seconds_of(start, **expected) for start in runs.values()] for _ in range(rounds)]
    figures = {}
    for column, name in list(enumerate(runs))[1:]:
        low, middle, high = quantiles(row[column] / row[0] for row in times)
        figures[f"{name} (quartiles {low:.2f} and {high:.2f})"] = middle
    return figures


def empty_tests() -> Figures:
    """Each allocates outside PyTorch. Every run writes JUnit XML."""
    with Host("24GiB", *LISTINGS, junit=True) as host:
        host.env.update(
            PYTHONPATH=f"{host.env['PYTHONPATH']}:{REPOSITORY / 'benchmarks'}",
            BENCH_RESLOCK_MIB=20000,
        )
        host.write(test_it=EMPTY)
        host.pytest("-q").has(passed=2000)
        runs = {
            "plain": lambda: host.pytest("-q", plugin=False),
            "2,000 empty tests over plain pytest": lambda: host.pytest("-q"),
            "  the same on a first run": lambda: host.pytest(
                "-q", f"--leased-project={time.monotonic()}"
            ),
            "  the same with reslock": lambda: host.pytest(
                "-q", plugin=False, env={"BENCH_GUARD": "reslock"}
            ),
        }
        return _ratios(runs, 9, passed=2000)


def collection() -> Figures:
    """Time to the first test, where the daemon knows all of 100,000."""
    with Host() as host:
        test = "@pytest.mark.parametrize('n', range(100))\ndef test_{}(n): os._exit(0)\n"
        host.write(**{f"test_{m}": "".join(map(test.format, range(10))) for m in range(100)})
        sizes = [
            {"project": "suite", "name": f"test_{m}.py::test_{t}[{n}]",
             "peak_bytes": [n << 24], "counts": [1], "seconds": 1}
            for m in range(100) for t in range(10) for n in range(100)
        ]  # fmt: skip
        host.write(
            **{"sizes.json": json.dumps({"format": "leased-sizes", "version": 1, "sizes": sizes})}
        )
        host.ctl("sizes", "import", "sizes.json")
        host.write(conftest=TIMED_COLLECTION)
        runs = {
            "plain": lambda: host.pytest("-q", plugin=False),
            "time to the first of 100,000 learned tests over plain pytest": lambda: host.pytest(
                "-q"
            ),
        }
        figures = _ratios(runs, 11)
        shares = [float(share) * 100 for share in host.said("sizing")]
    name = f"fetching their sizes, % added to collection (at most {max(shares):.1f})"
    return {**figures, name: median(shares)}


def import_many(host: Host, count: int) -> None:
    size = {"project": "suite", "peak_bytes": [GIB], "counts": [1], "seconds": 1}
    with host.connect() as line:
        for start in range(0, count, 10_000):
            names = (f"test_it.py::test_old[{n}]" for n in range(start, start + 10_000))
            line.ask(import_sizes={"sizes": [{**size, "name": name} for name in names]})


def stale_sizes() -> Figures:
    with Host() as stale, Host() as fresh:
        import_many(stale, 300_000)
        for host in (stale, fresh):
            host.write(test_it="def test_it(): pass")
        runs = {"fresh": fresh.pytest, "a job beside 300,000 stale sizes, over none": stale.pytest}
        return _ratios(runs, 7, passed=1)


def listing_lock() -> Figures:
    """Eight busy cards, where a listing holds up every allocation for 4.5 ms."""
    figures = {}
    for load, seconds in (("steady", 15), ("changing", 0.3)):
        with Host("8x24GiB", "--list-ms", "4.5") as host:
            host.write(test_it=UNANNOUNCED.format(tests=int(15 / seconds), seconds=seconds))
            jobs = [
                host.pytest(f"--leased-project={card}", env={"CUDA_VISIBLE_DEVICES": card})
                for card in range(8)
            ]
            host.hears("began", 8)
            began_at, before = time.monotonic(), sum(c["listing_ms"] for c in host.counters())
            until(lambda jobs=jobs: any(job.popen.poll() is not None for job in jobs))
            locked = sum(card["listing_ms"] for card in host.counters()) - before
            elapsed = time.monotonic() - began_at
            tests = sum(job.outcomes()["passed"] for job in jobs)
            sizes = json.loads(host.ctl("sizes", "export"))["sizes"]
        exact = sum(s["peak_bytes"] == [(1 + int(s["name"][-2]) % 5) * GIB] for s in sizes)
        figures |= {
            f"the driver's lock under a {load} load, % of the time": locked / elapsed / 10,
            f"  the {load} tests' time over their sleep": elapsed / 15,
            f"  % of its {tests} sizes learned exactly": exact / tests * 100,
            f"  % of its {tests} sizes learned wrongly": (len(sizes) - exact) / tests * 100,
        }
    return figures


def loading() -> Figures:
    code = """
        import pytest, time
        began_at = time.perf_counter()
        import leased.client, leased.client.plugin
        print(time.perf_counter() - began_at)
    """
    with Host(None, daemon=False) as host:
        command = ["python", "-c", "\n".join(line.strip() for line in code.splitlines())]
        times = [float(host.start(*command).ends().output) for _ in range(11)]
    return {"importing the plugin, ms": median(times) * 1000}


def metering() -> Figures:
    """Batches alternate in one process, through the meter and straight to the rig's driver."""
    with Host() as host:
        host.python(ALLOCATIONS).ends()
        pairs = [tuple(map(float, line.split())) for line in host.said("ns")]
    return {
        "an allocation and its free, ns added by the meter": median(a - b for a, b in pairs),
        "  the same over the rig's own time": median(a / b for a, b in pairs),
    }


def tenants_of(host: Host, stack: contextlib.ExitStack, count: int) -> list:
    lines = [stack.enter_context(host.connect()) for _ in range(count)]
    for line in lines:
        line.ask(hello={})
    return lines


def _next_grant(selector: selectors.BaseSelector) -> tuple[Line, int]:
    """Fair shares decide whose turn it is, so it may come on any line."""
    while ready := selector.select(PATIENCE_SECONDS):
        for key, _ in ready:
            for reply in map(json.loads, key.data.socket.recv(1 << 20).splitlines()):
                if "grant" in reply:
                    return key.data, reply["grant"]["lease"]
    raise TimeoutError("nobody was granted the card")


def _handovers(host: Host, waiting: int, held_seconds: float = 0.1) -> Figures:
    """Tenants take turns on a card that holds one of them. Each release needs a fresh sample."""
    with contextlib.ExitStack() as stack:
        lines, times = tenants_of(host, stack, waiting + 1), []
        selector = stack.enter_context(selectors.DefaultSelector())
        request = {"demand": {"memory_bytes": 20 * GIB}}
        for line in lines:
            selector.register(line.socket, selectors.EVENT_READ, line)
            line.send(acquire=request)
        until(lambda: len(host.status()["waiting"]) == waiting)
        holder, lease = _next_grant(selector)
        for _ in range(100):
            time.sleep(held_seconds)
            began_at = time.perf_counter()
            holder.send(release={"lease": lease})
            successor, lease = _next_grant(selector)
            times.append(time.perf_counter() - began_at)
            holder.send(acquire=request)
            holder = successor
        status = median(seconds_of(lambda: host.start("leasectl", "status")) for _ in range(3))
        for line in lines:
            line.send(release={})
        until(lambda: not host.holders() and not host.status()["waiting"])
    return {"ms": median(times) * 1000, "status": status}


def handover() -> Figures:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Host() as host:
        one, fifty, many = (_handovers(host, waiting) for waiting in (1, 50, 500))
        hurried = _handovers(host, 1, held_seconds=0.02)
    return {
        "from a release to the next grant, ms": one["ms"],
        "  the same after leases of 20 ms, which spend the listing budget": hurried["ms"],
        "a grant with 500 waiting over one with 50": many["ms"] / fifty["ms"],
        "leasectl status with 500 waiting, s": many["status"],
    }


def footprint() -> Figures:
    def megabytes_after(leases: int) -> float:
        for _ in range(leases // 500):
            with host.connect() as line:
                line.ask(hello={})
                for n in range(500):
                    grant = line.ask(acquire={"name": f"t{n}", "demand": {"memory_bytes": GIB}})[
                        "grant"
                    ]
                    line.ask(release={"lease": grant["lease"], "activity": IDLE})
        return megabytes(host.daemon.pid)

    with Host("2x24GiB") as host:
        warm, later = megabytes_after(20_000), megabytes_after(100_000)
        time.sleep(3)
        used = cpu_seconds(host.daemon.pid)
        time.sleep(30)
        busy = (cpu_seconds(host.daemon.pid) - used) / 30
    return {
        "the idle daemon, % of a core": busy * 100,
        "its memory, MB": later,
        "its growth over 100,000 leases, MB": later - warm,
    }


COSTS = (
    metering,
    empty_tests,
    handover,
    loading,
    footprint,
    collection,
    stale_sizes,
    listing_lock,
)
