"""Where users start: a first run, a job beside a wider one, and a crowded queue."""

import contextlib
import resource
import time
from random import Random
from statistics import median

from harness import GIB, REPOSITORY, Host, Line, until

from benchmarks.costs import IDLE, Figures, cpu_seconds, seconds_of, tenants_of
from benchmarks.packing import LISTINGS

GUARDS = ("leased", "flock", "reslock")
STREAM = """
    import guards, time

    @pytest.mark.gpu(memory="{gib}GiB")
    @pytest.mark.parametrize("n", range({tests}))
    def test_it(n):
        with guards.GUARD({gib}, 1), guards.rawcuda.hold({gib}):
            say(__name__, time.monotonic())
            time.sleep({seconds})
"""
NEW_SUITE = """
import guards, time, torch

def work(gib, seconds):
    with guards.GUARD(gib, 1) if gib else guards.unguarded(0, 0):
        say("moments", time.monotonic())
        held = gib and torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")
        time.sleep(seconds)
        del held
        torch.cuda.empty_cache()
        say("moments", time.monotonic())
"""


@contextlib.contextmanager
def _host(guard: str, contexts: int):
    with Host("24GiB", *LISTINGS, daemon=guard == "leased", context_ms=250, junit=True) as host:
        host.env.update(
            PYTHONPATH=f"{host.env['PYTHONPATH']}:{REPOSITORY / 'benchmarks'}",
            BENCH_GUARD=guard,
            BENCH_RESLOCK_MIB=24 * 1024 - 400 - 450 * contexts,
        )
        yield host
        assert not host.refused(), f"{guard}: an allocation was refused"


def _moments(host: Host, name: str) -> list[float]:
    return [float(moment) for moment in host.said(name)]


def first_run() -> Figures:
    """160 unrelated functions. reslock would have to be told their sizes."""
    random = Random(1)
    sizes = (
        [0] * 53
        + [14] * 4
        + [round(min(random.lognormvariate(-0.7, 0.9), 4), 2) for _ in range(103)]
    )
    random.shuffle(sizes)
    cases = [(gib, 1 if gib == 14 else 0.3) for gib in sizes]
    bound = max(
        sum(s for _, s in cases) / 4, sum((gib + 0.44) * s for gib, s in cases if gib) / 23.6
    )
    figures = {}
    for guard in ("leased", "flock"):
        with _host(guard, 4) as host:
            for file in range(8):
                tests = (
                    f"def test_{n}(): work{cases[n]}\n" for n in range(file * 20, file * 20 + 20)
                )
                host.write(**{f"test_{file}": NEW_SUITE + "".join(tests)})
            host.pytest("-n4", plugin=guard == "leased").has(passed=160)
            moments = _moments(host, "moments")
        figures[f"a first run over its lower bound: {guard}"] = (
            max(moments) - min(moments)
        ) / bound
    return figures


def _beside_wide(guard: str, gib: float, wide_gib: float, tests: int) -> tuple[float, float]:
    """The serial job's time over its sleep, and the wide job's turns for each of its own."""
    with _host(guard, 9) as host:
        host.write(
            test_serial=STREAM.format(gib=gib, tests=tests, seconds=0.5),
            test_wide=STREAM.format(gib=wide_gib, tests=400, seconds=0.5),
        )
        host.pytest("-n8", "test_wide.py", plugin=guard == "leased")
        host.hears("test_wide", 8)
        serial = host.pytest("test_serial.py", plugin=guard == "leased")
        until(lambda: serial.popen.poll() is not None or len(host.said("test_wide")) > 300)
        own = _moments(host, "test_serial")
        if len(own) < tests:  # it is starved: count up to now
            own = [*(own or _moments(host, "test_wide")[:1]), time.monotonic()]
        turns = sum(own[0] < moment < own[-1] for moment in _moments(host, "test_wide"))
    return (own[-1] - own[0]) / (len(own) - 1) / 0.5, turns / (len(own) - 1)


def wider_job() -> Figures:
    name = "a serial job of 10 GiB tests beside -n8 of 9 GiB, over its time alone"
    return {f"{name}: {guard}": _beside_wide(guard, 10, 9, 21)[0] for guard in GUARDS}


def one_at_a_time() -> Figures:
    name = "where one test fits, turns of -n8 for each of a serial job"
    return {f"{name}: {guard}": _beside_wide(guard, 15, 15, 21)[1] for guard in GUARDS}


def new_empty_tests() -> Figures:
    with _host("leased", 2) as host:
        empty = "import time\n" + "".join(
            f"def test_{n}(): say('new', time.monotonic())\n" for n in range(20)
        )
        host.write(test_new=empty, test_neighbour=STREAM.format(gib=2, tests=40, seconds=2))
        host.pytest("test_neighbour.py", "--leased-project=neighbour")
        host.hears("test_neighbour")
        began_at = time.monotonic()
        host.pytest("test_new.py").has(passed=20)
        ended_at = _moments(host, "new")[-1]
        passed = sum(
            began_at < moment + 2 < ended_at + 1 for moment in _moments(host, "test_neighbour")
        )
    return {"a neighbour's 2 s tests that go by while 20 new, empty tests run": passed}


def _queue_job(line: Line) -> None:
    batches = [
        {"demand": {"memory_bytes": size}, "names": [name], "indexes": [index]}
        for index, (name, size) in enumerate({"small": GIB, "large": 76 * GIB}.items())
    ]
    line.ask(plan={"batches": batches, "first": True, "last": True})
    line.send(acquire={"name": "small", "demand": {"memory_bytes": GIB}})


def held_back() -> Figures:
    """Each job has a 76 GiB test to come, so only a few fit on a card."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Host("8x80GiB") as host, contextlib.ExitStack() as stack:
        line, *others = tenants_of(host, stack, 257)
        for other in others:
            _queue_job(other)
        until(lambda: len(host.status()["waiting"]) >= 200)
        times = []
        began_at, used = time.monotonic(), cpu_seconds(host.daemon.pid)
        time.sleep(10)
        busy = (cpu_seconds(host.daemon.pid) - used) / (time.monotonic() - began_at)
        for _ in range(200):
            time.sleep(0.023)
            began_at = time.perf_counter()
            lease = line.ask(acquire={"name": "cpu", "demand": {"count": 0}})["grant"]["lease"]
            line.ask(release={"lease": lease, "activity": IDLE})
            times.append(time.perf_counter() - began_at)
        status = median(seconds_of(lambda: host.start("leasectl", "status")) for _ in range(3))
        waiting = len(host.status()["waiting"])
    return {
        f"with {waiting} jobs held back: a no_gpu test's round trips, mean ms": sum(times) * 5,
        "  the daemon, % of a core": busy * 100,
        "  leasectl status, s": status,
    }


TURNS = first_run, wider_job, one_at_a_time, new_empty_tests, held_back
