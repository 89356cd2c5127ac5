"""xdist jobs with tests of several cards, on eight. Some seeds have one card held by a hung test."""

from random import Random

from leased.units import GIB, MIB
from simulation.daemon import Daemon
from simulation.jobs import Worker
from simulation.suites import Case, Job, as_learned
from simulation.world import Card, Clock

WORKERS, HANG_SECONDS, LONGEST_SECONDS = 6, 120.0, 400.0
REAL_SCALE = 50  # of the benchmarks' durations. The scheduler's rules change at 30 s


def wide(seed, trace=None):
    random, clock, scale = Random(seed), Clock(), REAL_SCALE if seed // 40 % 2 else 1
    cards = {f"GPU-{n}": Card(f"GPU-{n}", 80 * GIB) for n in range(8)}
    daemon = Daemon(clock, random, cards, True, trace)
    daemon.late_share = 0  # nobody holds out for a card that has gone silent
    shapes = [(25, 1)] * 60 + [(20, 2)] * 4 + [(60, 8)] * 3
    cases = [
        Case(f"m::t{n}", gib * GIB, count, random.uniform(0.5, 1.5) * scale, declared=True)
        for n, (gib, count) in enumerate(random.sample(shapes, len(shapes)))
    ]
    daemon.records["wide"] = dict(as_learned(cases))
    jobs = [Job(f"job{n}", "wide", cases, dispatched=True, is_foreseen=True) for n in range(2)]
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
    narrow = {n for n, case in enumerate(cases) if case.count < (2 if hangs else 8)}
    equipped, left_alone, narrow_until = set(), {}, 0.0
    while daemon.clients or any(len(job.taken) < len(job.cases) for job in jobs):
        clock.step()
        assert clock.now < LONGEST_SECONDS * scale, "a request never ends"
        equipped |= {worker for worker in workers if len(worker.memory.contexts) == 8}
        for job in jobs[:2]:
            if not narrow <= job.taken:
                left_alone[job.name], narrow_until = len(cases) - len(job.taken | narrow), clock.now
    assert not daemon.judge.excused, "a test was refused"
    if hangs:
        assert narrow_until < HANG_SECONDS * scale, "narrow tests wait behind a wide one"
    elif scale == 1:  # at real lengths, no worker holds out for wide tests: see docs/design.md
        assert len(equipped) <= 3, "too many workers have a context on every card"
        assert sum(left_alone.values()) <= 3, "the wide tests are left until last"
    return daemon.leases
