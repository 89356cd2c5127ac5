"""xdist jobs with tests of several cards, on eight. Some seeds have one card held by a hung test."""

from random import Random

from leased.units import GIB, MIB
from simulation import checks
from simulation.daemon import Daemon
from simulation.jobs import NEVER, Case, Job, Worker, as_learned
from simulation.world import Card, Clock

WORKERS, HANG_SECONDS, LONGEST_SECONDS = 6, 120.0, 400.0


def wide(seed, trace=None):
    random, clock, refusals = Random(seed), Clock(), []
    cards = {f"GPU-{n}": Card(f"GPU-{n}", 80 * GIB) for n in range(8)}
    daemon = Daemon(clock, random, cards, True, trace)
    daemon.late_share = 0  # nobody holds out for a card that has gone silent
    clock.spawn(checks.no_idle_card(daemon))
    shapes = [(25, 1)] * 60 + [(20, 2)] * 4 + [(60, 8)] * 3
    cases = [
        Case(f"m::t{n}", gib * GIB, count, random.uniform(0.5, 1.5), declared=True)
        for n, (gib, count) in enumerate(random.sample(shapes, len(shapes)))
    ]
    daemon.records["wide"] = dict(as_learned(cases))
    jobs = [Job(f"job{n}", "wide", cases, True, 0, False, NEVER) for n in range(2)]
    hangs = seed // 20 % 2
    each = random.randint(1, 2) if hangs else WORKERS  # few, so that one that waits is missed
    workers = [Worker(job, daemon, 450 * MIB, refusals) for job in jobs for _ in range(each)]
    for worker in workers:
        clock.later(1 + random.random(), lambda worker=worker: clock.spawn(worker.steps))
    if hangs:
        hung = [Case("m::hangs", 70 * GIB, 1, HANG_SECONDS, declared=True)]
        jobs.append(Job("hung", "hung", hung, False, 0, False, NEVER))
        clock.spawn(Worker(jobs[-1], daemon, 450 * MIB, refusals).steps)
    # A worker may be tied to the hung test's card as its second.
    narrow = {n for n, case in enumerate(cases) if case.count < (2 if hangs else 8)}
    equipped, left_alone, narrow_until = set(), {}, 0.0
    while daemon.clients or any(len(job.taken) < len(job.cases) for job in jobs):
        clock.step()
        assert clock.now < LONGEST_SECONDS, "a request never ends"
        equipped |= {worker for worker in workers if len(worker.contexts) == 8}
        for job in jobs[:2]:
            if not narrow <= job.taken:
                left_alone[job.name], narrow_until = len(cases) - len(job.taken | narrow), clock.now
    assert not refusals, f"a test was refused: {refusals[0][0].message}"
    if hangs:
        assert narrow_until < HANG_SECONDS, "narrow tests wait behind a wide one"
    else:
        assert len(equipped) <= 3, "too many workers have a context on every card"
        assert sum(left_alone.values()) <= 3, "the wide tests are left until last"
    return daemon.leases
