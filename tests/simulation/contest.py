"""A job of many workers and a serial one must take turns on a card that holds one test at a time."""

import itertools
from random import Random

from leased.core.records import Record
from leased.units import GIB, MIB
from simulation.daemon import Daemon
from simulation.jobs import Worker
from simulation.suites import Case, Job
from simulation.world import Card, Clock

SECONDS = 90.0
LONGEST_WAIT_SECONDS = 10.0


def contest(seed, trace=None):
    random, clock = Random(seed), Clock()
    daemon = Daemon(clock, random, {"GPU-0": Card("GPU-0", 24 * GIB)}, True, trace)
    seconds = random.choice([0.1, 0.2, 0.5])  # the first two are quick enough to reuse a lease
    cases = [Case(f"m::t[{n}]", 14 * GIB, 1, seconds, declared=True) for n in range(2000)]
    parallel, serial = (
        Job(name, name, cases, name == "parallel") for name in ("parallel", "serial")
    )
    is_learned = random.random() < 0.7
    for job in (parallel, serial) if is_learned else ():
        known = Record((14 * GIB,), (1,), seconds, is_counted=True)
        daemon.records[job.project] = {case.name: known for case in cases}
    starts = random.sample([0, random.uniform(1, 20)], 2)
    for job, at in [(parallel, starts[0])] * random.randint(4, 8) + [(serial, starts[1])]:
        worker = Worker(job, daemon, 450 * MIB)
        clock.later(at, lambda worker=worker: clock.spawn(worker.steps))
    while clock.now < SECONDS:
        clock.step()

    assert not daemon.judge.excused, "a test was refused"
    turns = [[at for at in job.turns if at > max(starts)] for job in (parallel, serial)]
    for times in turns:
        waits = (b - a for a, b in itertools.pairwise([max(starts), *times, SECONDS]))
        assert max(waits) < LONGEST_WAIT_SECONDS, "a job waits too long for its turn"
    assert max(map(len, turns)) <= 2 * min(map(len, turns)), "one job has most of the turns"
    return daemon.leases
