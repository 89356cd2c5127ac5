"""What the owner's questions cost the jobs, and how near `report --what-if` comes."""

import contextlib
import json
import sqlite3
import time

from harness import GIB, Host

from benchmarks.costs import IDLE, Figures, import_many
from benchmarks.packing import having_run
from benchmarks.workload import WORKLOADS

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


def large_report() -> Figures:
    with Host("2x24GiB") as host:
        cards, now = [card["uuid"] for card in host.status()["cards"]], time.time()
        rows = (
            (now - (10**6 - n) * 0.6, 0.1 + n % 97 / 20, n % 13 / 4, f"p{n % 5}", f"job{n % 11}",
             f"t{n % 20000}", cards[n % 2], (1 + n % 7) * GIB, (1 + n % 7) * GIB // 2,
             1 + n // 2000, 1 + n // 2000 * 16 + n % 16)
            for n in range(10**6)
        )  # fmt: skip
        with contextlib.closing(sqlite3.connect(host.state / "leased.db")) as database, database:
            values = "NULL, ?, ?, ?, 0, ?, ?, ?, ?, 1, ?, ?, 1, 0, 'passed', 0, ?, ?, 0, 0, 16"
            database.executemany(f"INSERT INTO history VALUES ({values})", rows)
        page, beside_page = _beside_leases(host, "report", "--html", "page.html")
        replay, beside_replay = _beside_leases(host, "report", "--what-if", "4x80GiB")
        return {
            "a report with its page over a million leases, s": page,
            "  the page, MB": (host.suite / "page.html").stat().st_size / 1e6,
            "  the slowest lease meanwhile, ms": beside_page,
            "--what-if over the latest 30,000 of them, s": replay,
            "  the slowest lease during that, ms": beside_replay,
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
            figures |= {
                f"{name}: the forecast job time over the real {real['job_seconds']:.1f}s":
                    forecast["job_seconds"] / real["job_seconds"],
                f"{name}: the forecast waits in all, s, against {real['waited_seconds']:.1f}s":
                    forecast["waited_seconds"],
            }  # fmt: skip
    return figures


ANSWERS = large_report, forgetting, what_if
