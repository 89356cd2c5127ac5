"""How long each guard takes over a workload, against the lower bound."""

import contextlib
import statistics
from collections.abc import Iterator

from harness import REPOSITORY, Host

from benchmarks.workload import Workload, on_eight_cards

GUARDS = ("none", "flock", "reslock", "leased")
LISTINGS = "--list-ms", "2"  # as on a busy card
UNSEEN_SEEDS = range(200, 210)  # tune nothing on these
MODULE = """
from guards import hold, work

@pytest.fixture(scope="module", autouse={fixture_gib} > 0)
def model():
    say("builds")
    with hold({fixture_gib}, [0], {fixture_seconds}):
        yield

@pytest.mark.parametrize("gib, gpus, seconds", [{cases}])
def test_work(gib, gpus, seconds):
    work(gib, gpus, seconds)
"""


def guards_for(workload: Workload) -> tuple[str, ...]:
    """The others have no notion of a fixture that outlives a test, or of learning."""
    if not workload.declared:
        return ("leased",)
    return ("none", "leased") if workload.fixture_gib else GUARDS


@contextlib.contextmanager
def having_run(workload: Workload, guard: str) -> Iterator[tuple[Host, int]]:
    """The host, and how many tests have failed. Each CI run's id is its number of the two."""
    cards = f"{workload.cards}x{workload.card_gib}GiB"
    options = {"daemon": guard == "leased", "context_ms": workload.context_ms, "junit": True}
    with Host(cards, *LISTINGS, **options) as host:
        _write_suite(host, workload)
        contexts_mib = workload.jobs * workload.workers * 450
        host.env.update(
            PYTHONPATH=f"{host.env['PYTHONPATH']}:{REPOSITORY / 'benchmarks'}",
            BENCH_GUARD=guard,
            BENCH_CARDS=workload.cards,
            # reslock knows nothing of contexts, so they are taken off its capacity.
            BENCH_RESLOCK_MIB=workload.card_gib * 1024 - 400 - contexts_mib,
        )
        # Only leased learns from an earlier run.
        for number, jobs in list(enumerate([1, workload.jobs], 1))[guard != "leased" :]:
            host.env["LEASED_RUN_ID"] = number
            for name in ("moments", "builds"):
                (host.signals / name).write_text("")
            runs = [
                host.pytest(f"-n{workload.workers}", plugin=guard == "leased") for _ in range(jobs)
            ]
            failed = sum(len(workload.cases) - run.outcomes().get("passed", 0) for run in runs)
        yield host, failed


def measure(workload: Workload, guard: str) -> dict[str, float]:
    with having_run(workload, guard) as (host, failed):
        moments = [float(moment) for moment in host.said("moments")]
        return {
            "ratio": (max(moments) - min(moments)) / workload.lower_bound(),
            "refused": host.refused(),
            "failed": failed,
            "builds": len(host.said("builds")),
        }


def eight_unseen() -> dict[str, float]:
    """Seeds differ by more than most changes to the scheduler do, so three are too few."""
    runs = [measure(on_eight_cards(seed), "leased") for seed in UNSEEN_SEEDS]
    ratios = [run["ratio"] for run in runs]
    return {
        "eight-mixed on unseen seeds, over the lower bound: mean": statistics.mean(ratios),
        "its standard error": statistics.stdev(ratios) / len(ratios) ** 0.5,
        "the least": min(ratios),
        "the most": max(ratios),
        "refused allocations": sum(run["refused"] for run in runs),
        "failed tests": sum(run["failed"] for run in runs),
    }


def _write_suite(host: Host, workload: Workload) -> None:
    for module in {case.module for case in workload.cases}:
        cases = []
        for case in workload.cases:
            size = f"memory='{case.gib + workload.fixture_gib:.2f}GiB', count={case.gpus}"
            marks = f"pytest.mark.gpu({size})" if workload.declared else "()"
            if case.module == module:
                cases.append(
                    f"pytest.param({case.gib}, {case.gpus}, {case.seconds}, id={case.name!r}, marks={marks})"
                )
        host.write(
            **{f"test_{module}": MODULE.format(**{**workload._asdict(), "cases": ", ".join(cases)})}
        )
