"""What the owner's questions cost the jobs, and how near `report --what-if` comes."""

import contextlib
import json
import os
import sqlite3
import time
from pathlib import Path
from random import Random
from statistics import median

from harness import GIB, Host, add_history

from benchmarks.costs import IDLE, Figures, import_many
from benchmarks.packing import having_run
from benchmarks.workload import WORKLOADS

WORKERS = 4
OTHER_CARDS = {
    "thunder": [(2, 24), (1, 48)],
    "two-cards": [(4, 48)],
    "random-2": [(1, 48), (3, 48)],
}


def _beside_leases(host: Host, *arguments: str) -> tuple[float, float]:
    """The seconds that leasectl takes, and the ms of the slowest lease meanwhile."""
    began_at, slowest = time.perf_counter(), 0.0
    command = host.start("leasectl", *arguments)
    with host.connect() as line:
        line.ask(hello={"project": "suite"})
        while command.popen.poll() is None:
            asked_at = time.perf_counter()
            line.ask(release={"lease": line.ask(acquire={})["grant"]["lease"], "activity": IDLE})
            slowest = max(slowest, time.perf_counter() - asked_at)
            time.sleep(0.05)
    command.ends()
    return time.perf_counter() - began_at, slowest * 1000


def _cpu_seconds(host: Host) -> float:
    """The CPU time so far of leasectl's runs, the daemon, and the daemon's processes for reports."""
    fields = Path(f"/proc/{host.daemon.pid}/stat").read_text().rpartition(")")[2].split()
    daemon = sum(int(fields[number - 3]) for number in (14, 15, 16, 17))  # as proc(5) numbers them
    own = os.times()
    return daemon / os.sysconf("SC_CLK_TCK") + own.children_user + own.children_system


def _cpu_seconds_of(host: Host, *arguments: str) -> float:
    before = _cpu_seconds(host)
    command = host.start("leasectl", *arguments)
    command.popen.wait()  # `ends` alone gives up on a long one
    command.ends()
    return _cpu_seconds(host) - before


def _cpu_seconds_to_read_history(host: Host) -> float:
    """The time that it takes Python merely to fetch every row, which drifts with the machine."""
    before = time.process_time()
    with contextlib.closing(sqlite3.connect(host.state / "leased.db")) as database:
        for _ in database.execute("SELECT * FROM history"):
            pass
    return time.process_time() - before


def report() -> Figures:
    """A week of a million leases, in which every test's peak varies."""
    with Host("2x24GiB") as host:
        cards, now = [card["uuid"] for card in host.status()["cards"]], time.time()
        leases = (
            {
                "ended": now - (10**6 - n) * 0.6,
                "seconds": 0.1 + n % 97 / 20,
                "waited": n % 13 / 4,
                "project": f"p{n % 5}",
                "job": f"job{n % 11}",
                "name": f"t{n % 20000}",
                "cards": cards[n % 2],
                "memory_bytes": (1 + n % 7) * GIB,
                "peak_bytes": (1 + n % 7) * GIB // 2,
                "declared": 1,
                "job_number": 1 + n // 2000,
                "tenant": 1 + n // 2000 * 16 + n % 16,
            }
            for n in range(10**6)
        )
        add_history(host, leases)
        _let_workers_share_tests(host, workers=16)
        with_page = "report", "--html", "page.html"
        rounds = [
            (_cpu_seconds_of(host, *with_page), _cpu_seconds_to_read_history(host))
            for _ in range(3)
        ]
        page, beside_page = _beside_leases(host, *with_page)
        replay, beside_replay = _beside_leases(host, "report", "--what-if", "4x80GiB")
        return {
            "a report with its page over a million leases, s": page,
            "  its CPU time, s": median(own for own, _ in rounds),
            "  that over one plain read of those rows": median(
                own / plain for own, plain in rounds
            ),
            "  the page, MB": (host.suite / "page.html").stat().st_size / 1e6,
            "  the slowest lease meanwhile, ms": beside_page,
            "--what-if over the latest 30,000 of them, s": replay,
            "  the slowest lease during that, ms": beside_replay,
        }


def _let_workers_share_tests(host: Host, workers: int) -> None:
    """Record each job as one of xdist's, in which any worker could have run any test."""
    with contextlib.closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        database.execute("UPDATE history SET workers = ?", [workers])


def _overlapping_jobs(leases: int) -> list[dict]:
    """Jobs of 100 tests that never waited. Each takes 75 s and one starts every 25 s."""
    random, rows, start = Random(1), [], time.time() - 86400
    for job in range(leases // 100):
        free_at = [start + job * 25] * WORKERS
        for test in range(100):
            worker, seconds = free_at.index(min(free_at)), random.uniform(1, 5)
            free_at[worker] += seconds
            row = {
                "ended": free_at[worker],
                "seconds": seconds,
                "name": f"t{test}",
                "memory_bytes": random.choice([1, 2, 4, 8, 12]) * GIB,
                "declared": 1,
                "job_number": 1 + job,
                "tenant": 1 + job * WORKERS + worker,
            }
            rows.append(row)
    return sorted(rows, key=lambda row: row["ended"])


def _cpu_seconds_on_one_card(leases: int) -> float:
    with Host("4x80GiB") as host:
        add_history(host, _overlapping_jobs(leases))
        _let_workers_share_tests(host, WORKERS)
        return _cpu_seconds_of(host, "report", "--what-if=1x24GiB")


def long_queue() -> Figures:
    """`--what-if` on one small card, where the queue grows for as long as the history lasts."""
    before, many, after = map(_cpu_seconds_on_one_card, (1000, 10_000, 1000))
    return {
        "--what-if on too few cards, 10,000 leases, s of CPU": many,
        "  the same over 1,000 leases": many / median([before, after]),
    }


def forgetting() -> Figures:
    with Host() as host:
        import_many(host, 300_000)
        seconds, slowest = _beside_leases(host, "sizes", "forget", "*")
    return {"forgetting 300,000 sizes, s": seconds, "  the slowest lease meanwhile, ms": slowest}


def _overall(host: Host, cards: str) -> dict:
    report = json.loads(host.ctl("report", "--json", "--run=2", f"--what-if={cards}"))
    return report["what_if"]["overall"]


def what_if() -> Figures:
    """Each load runs on its own cards for the forecast, and then on the others."""
    figures = {}
    for workload in (workload for workload in WORKLOADS if workload.name in OTHER_CARDS):
        others = {f"{count}x{gib}GiB": (count, gib) for count, gib in OTHER_CARDS[workload.name]}
        with having_run(workload, "leased") as (host, _):
            forecasts = {cards: _overall(host, cards) for cards in others}
        first = next(iter(forecasts.values()))
        pairs = {"its own cards": (first["replayed"], first["recorded"])}
        for cards, (count, gib) in others.items():
            with having_run(workload._replace(cards=count, card_gib=gib), "leased") as (host, _):
                pairs[cards] = forecasts[cards]["forecast"], _overall(host, cards)["recorded"]
        for cards, (forecast, real) in pairs.items():
            name = f"{workload.name} on {cards}"
            job_time = f"{name}: the forecast job time over the real {real['job_seconds']:.1f}s"
            waits = f"{name}: the forecast waits in all, s, against {real['waited_seconds']:.1f}s"
            figures[job_time] = forecast["job_seconds"] / real["job_seconds"]
            figures[waits] = forecast["waited_seconds"]
    return figures


ANSWERS = report, long_queue, forgetting, what_if
