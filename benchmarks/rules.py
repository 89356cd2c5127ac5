"""What each rule of the scheduler gains, in simulated time, with tests of their real lengths.

A rule that is there for speed must win here, on seeds that it was not tuned on, or go.
"""

import contextlib
import dataclasses
import itertools
import math
import multiprocessing
from random import Random
from statistics import mean, stdev
from unittest import mock

from simulation import invariants
from simulation.checks import Judge
from simulation.daemon import Daemon
from simulation.jobs import Worker
from simulation.suites import Case, Job, as_learned
from simulation.world import Card, Clock

from benchmarks import workload
from benchmarks.workload import Workload
from leased.core import plan
from leased.core.queue import candidates, reservations
from leased.core.records import Facts
from leased.units import GIB, MIB

SEEDS = range(300, 310)  # tune nothing on these
SCALE = 50  # the workloads' durations are real ones divided by this
CONTEXT_BYTES, CONTEXT_SECONDS = 450 * MIB, 0.5

_THUNDER, _DYNAMO, _TWO_CARDS = workload.WORKLOADS[:3]
_HUGE = [*_THUNDER.cases[:18], *_THUNDER.cases[-60:], workload.Case("huge", 21, 1, 2)]
LOADS = {
    "thunder": lambda seed: _THUNDER,
    "dynamo": lambda seed: _DYNAMO,
    "two-cards": lambda seed: _TWO_CARDS,
    "eight-mixed": workload.on_eight_cards,
    "one test of 21 GiB": lambda seed: _THUNDER._replace(jobs=2, workers=6, cases=_HUGE),
}


def _longest(group):
    classes = group.size_classes.values()
    return (test for tests in classes for test in itertools.islice(tests.values(), 1))


# Each rule, and the stand-in that turns it off.
WITHOUT = {
    "long and large first": (candidates, "_merit", lambda tenant, candidate: -candidate[0].index),
    "the largest before contexts": (candidates, "_most_urgent", lambda state, request, all_: all_),
    "offering short tests": (plan, "_ends", _longest),
    "passing in time": (reservations.Reservations, "_ends_before", lambda *arguments: False),
}


def simulated_ratio(load: Workload, seed: int) -> float:
    """The load's time over its lower bound. Learned durations are up to a tenth off."""
    random, clock = Random(seed), Clock()
    size = load.card_gib * GIB - 400 * MIB
    cards = {f"GPU-{n}": Card(f"GPU-{n}", size) for n in range(load.cards)}
    daemon = Daemon(clock, random, cards, names_processes=True, trace=None)
    daemon.late_share = daemon.list_seconds = 0
    cases = [Case(c.name, int(c.gib * GIB), c.gpus, c.seconds * SCALE, True) for c in load.cases]
    seen = [dataclasses.replace(c, seconds=c.seconds * random.uniform(0.9, 1.1)) for c in cases]
    daemon.records["p"] = dict(as_learned(seen))
    daemon.facts["p"] = Facts(CONTEXT_BYTES, max(case.memory for case in cases), "first")
    habits = {"is_foreseen": True, "is_steady": True, "context_seconds": CONTEXT_SECONDS}
    jobs = [Job(f"job{n}", "p", cases, dispatched=True, **habits) for n in range(load.jobs)]
    for job in jobs:
        for worker in [Worker(job, daemon, CONTEXT_BYTES) for _ in range(load.workers)]:
            clock.later(random.random(), lambda worker=worker: clock.spawn(worker.steps))
    while any(len(job.passed) < len(cases) for job in jobs):
        clock.step()
        assert not daemon.judge.excused, "a test was refused"
    return (clock.now - min(job.turns[0] for job in jobs)) / (load.lower_bound() * SCALE)


def _run(load: str, rule: str, seed: int) -> float:
    """Without the simulation's checks, which take half the time, and which a missing rule can fail."""
    stand_ins = [
        (invariants, "check", lambda state: None),
        (Judge, "_no_idle_card", lambda judge: (yield math.inf)),
        *([WITHOUT[rule]] if rule else []),
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        return simulated_ratio(LOADS[load](seed), seed)


def rules() -> dict[str, float]:
    figures = {}
    with multiprocessing.Pool() as pool:
        for load in LOADS:
            usual = pool.starmap(_run, [(load, "", seed) for seed in SEEDS], 1)
            figures[f"{load} at real lengths, simulated, over the lower bound"] = mean(usual)
            for rule in WITHOUT:
                ratios = pool.starmap(_run, [(load, rule, seed) for seed in SEEDS], 1)
                losses = [ratio - base for ratio, base in zip(ratios, usual, strict=True)]
                error = stdev(losses) / len(losses) ** 0.5
                figures[f"  {load}: more without {rule} (standard error {error:.2f})"] = mean(
                    losses
                )
    return figures
