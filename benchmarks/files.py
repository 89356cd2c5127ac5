"""What a repository's file of sizes costs the daemon, and how soon one that is too long is refused."""

import json
import os
import time

from harness import GIB, Host

from benchmarks.costs import Figures, cpu_seconds, megabytes
from leased.terms import MAX_TESTS

SHARD = """
    def test_it():
        meet(os.environ["MEETING"], int(os.environ["SHARDS"]))
"""


def _write(host: Host, lines: int) -> None:
    sizes = (f"test_it.py::test_other[{n}] = {n % 9 + 1}GiB, 5s\n" for n in range(lines))
    host.write(test_it=SHARD, **{"sizes.txt": "".join(sizes)})


def _run(host: Host, count: int, meeting: str) -> None:
    """So many jobs, which are all there at once."""
    env = {"SHARDS": count, "MEETING": meeting}
    for job in [host.pytest("--leased-sizes=sizes.txt", env=env) for _ in range(count)]:
        job.has(passed=1)


def shards() -> Figures:
    seconds = {2: 0.0, 12: 0.0}
    with Host("80GiB") as host:
        _write(host, 5000)
        _run(host, 1, "learning")
        for round_ in range(3):
            for count in seconds:
                before = cpu_seconds(host.daemon.pid)
                _run(host, count, f"{round_}-{count}")
                seconds[count] += cpu_seconds(host.daemon.pid) - before
    return {"the daemon's CPU for 12 shards with 5,000 sizes, over 2": seconds[12] / seconds[2]}


def many_jobs() -> Figures:
    with Host() as host:
        _write(host, 20_000)
        host.holding("neighbour", "1GiB")  # so that the project is never forgotten
        sizes = []
        for number in range(45):
            _run(host, 1, str(number))
            sizes.append(megabytes(host.daemon.pid))
    return {
        "the daemon's memory after 5 jobs with 20,000 sizes, MB": sizes[4],
        "  after 45, over that": sizes[-1] / sizes[4],
    }


def too_many_sizes() -> Figures:
    size = {"project": "suite", "peak_bytes": [GIB], "counts": [1], "seconds": 1}
    with Host() as host:
        with (host.suite / "sizes.txt").open("w") as file:
            file.writelines(f"test_it.py::test_it[{n}] = 1GiB\n" for n in range(MAX_TESTS + 1))
        with (host.suite / "sizes.json").open("w") as file:
            file.write('{"format": "leased-sizes", "version": 1, "sizes": [')
            file.writelines(json.dumps({**size, "name": str(n)}) + "," for n in range(MAX_TESTS))
            file.write(json.dumps({**size, "name": "last"}) + "]}")
        starts = {
            "a file": lambda: host.pytest("--leased-sizes=sizes.txt"),
            "an import": lambda: host.start("leasectl", "sizes", "import", "sizes.json"),
        }
        figures = {}
        for name, start in starts.items():
            began_at, process = time.perf_counter(), start()
            usage = os.wait4(process.pid, 0)[2]
            figures[f"refusing {name} of 2,000,001 sizes, s"] = time.perf_counter() - began_at
            figures[f"  the memory for {name}, MB"] = usage.ru_maxrss * 1024 / 1e6
            assert "over 2,000,000 sizes" in process.output, process.output
    return figures


FILES = shards, many_jobs, too_many_sizes
