"""Jobs that are in each other's way from the start, as random ones too seldom are."""

from random import Random

from leased.units import GIB, MIB
from simulation import checks
from simulation.daemon import Daemon
from simulation.jobs import NEVER, Case, Job, Worker, as_learned
from simulation.world import Card, Clock

LONGEST_SECONDS = 400.0


def standoff(seed, trace=None):
    random, clock, refusals = Random(seed), Clock(), []
    daemon = Daemon(clock, random, {"GPU-0": Card("GPU-0", 24 * GIB - 400 * MIB)}, True, trace)
    clock.spawn(checks.no_idle_card(daemon))
    cast = [_behind_a_hung_test, _new_projects, _leaky_suites][seed // 10 % 3]
    jobs = []
    for number, (at, project, cases) in enumerate(cast(random, daemon)):
        jobs.append(Job(f"job{number}", project, cases, False, 0, False, NEVER))
        worker = Worker(jobs[-1], daemon, 450 * MIB, refusals)
        clock.later(at, lambda worker=worker: clock.spawn(worker.steps))
    while daemon.clients or any(len(job.taken) < len(job.cases) for job in jobs):
        clock.step()
        assert clock.now < LONGEST_SECONDS, "a request never ends"
    assert not refusals, f"a test was refused: {refusals[0][0].message}"
    assert not any(job.starved for job in jobs), "a test ran out of memory twice"
    return daemon.leases


def _behind_a_hung_test(random, daemon):
    yield 0, "hung", [Case("m::hangs", GIB, 1, 200, declared=True)]
    yield random.uniform(1, 20), "new", [Case("m::new", 2 * GIB, 1, 0.5, declared=False)]
    small = [Case(f"m::t[{n}]", GIB, 1, 0.5, declared=True) for n in range(40)]
    yield random.uniform(1, 40), "small", small


def _new_projects(random, daemon):
    for number in range(8):
        sizes = enumerate([GIB] * random.randint(1, 4) + [21 * GIB])
        cases = [Case(f"m::t{n}", size, 1, 0.5, declared=False) for n, size in sizes]
        yield random.random(), f"new{number}", cases


def _leaky_suites(random, daemon):
    leak = random.randrange(300, 800) * MIB
    cases = [Case(f"m::t{n}", GIB, 1, 0.5, declared=False, leak=leak) for n in range(20)]
    daemon.records["leaky"] = dict(as_learned(cases))
    for _ in range(4):
        yield random.random(), "leaky", cases
