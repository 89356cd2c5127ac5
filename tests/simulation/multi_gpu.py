"""xdist jobs with tests of several cards, on eight. Some seeds have one card held by a hung test."""

from random import Random

from leased.units import GIB, MIB
from simulation.daemon import Daemon
from simulation.jobs import Worker
from simulation.suites import Case, Job, as_learned
from simulation.world import Card, Clock

WORKERS, HANG_SECONDS, LONGEST_SECONDS = 6, 120.0, 400.0
REAL_SCALE = 50  # of the benchmarks' durations


def multi_gpu(seed, trace=None):
    random, clock, scale = Random(seed), Clock(), REAL_SCALE if seed // 40 % 2 else 1
    cards = {f"GPU-{n}": Card(f"GPU-{n}", 80 * GIB) for n in range(8)}
    daemon = Daemon(clock, random, cards, True, trace)
    daemon.late_share = 0
    shapes = [(25, 1)] * 60 + [(20, 2)] * 4 + [(60, 8)] * 3
    cases = [
        Case(f"m::t{n}", gib * GIB, count, random.uniform(0.5, 1.5) * scale, declared=True)
        for n, (gib, count) in enumerate(random.sample(shapes, len(shapes)))
    ]
    daemon.records["p"] = dict(as_learned(cases))
    jobs = [Job(f"job{n}", "p", cases, dispatched=True, is_foreseen=True) for n in range(2)]
    hangs = seed // 20 % 2
    each = random.randint(1, 2) if hangs else WORKERS  # few, so that one that waits is missed
    workers = [Worker(job, daemon, 450 * MIB) for job in jobs for _ in range(each)]
    for worker in workers:
        clock.later(1 + random.random(), lambda worker=worker: clock.spawn(worker.steps))
    if hangs:
        hung = [Case("m::hangs", 70 * GIB, 1, HANG_SECONDS * scale, declared=True)]
        jobs.append(Job("hung", "hung", hung))
        clock.spawn(Worker(jobs[-1], daemon, 450 * MIB).steps)
    # A worker may be tied to the hung test's card as its second.
    small = {n for n, case in enumerate(cases) if case.count < (2 if hangs else 8)}
    small_until = 0.0
    while daemon.clients or any(len(job.taken) < len(job.cases) for job in jobs):
        clock.step()
        assert clock.now < LONGEST_SECONDS * scale, "a request never ends"
        if not all(small <= job.taken for job in jobs[:2]):
            small_until = clock.now
    assert not daemon.judge.excused, "a test was refused"
    if hangs:
        assert small_until < HANG_SECONDS * scale, "small tests wait behind a multi-GPU one"
    return daemon.leases
