"""Jobs that are in each other's way from the start, as random ones too seldom are.

Each starts its jobs, and returns the check of what must have come of them. No test may fail.
"""

from random import Random

from leased.core.limits import Limits, UserLimits
from leased.units import GIB, MIB
from simulation.daemon import Daemon
from simulation.jobs import Worker
from simulation.suites import Case, Job, as_learned
from simulation.world import Card, Clock

LONGEST_SECONDS = 900.0


class Stage:
    """One card, on which a standoff starts its jobs."""

    def __init__(self, random, trace):
        self.random, self.clock, self._trace, self.jobs = random, Clock(), trace, []

    def open(self, limits=None):
        card = Card("GPU-0", 24 * GIB - 400 * MIB)
        self.daemon = Daemon(self.clock, self.random, {card.uuid: card}, True, self._trace, limits)

    def start(self, at, project, cases, learned=False, workers=1, **habits):
        job = Job(
            f"job{len(self.jobs)}", project, cases, workers > 1, is_foreseen=learned, **habits
        )
        self.jobs.append(job)
        self.daemon.records[project].update(as_learned(cases) if learned else {})
        job.workers = [Worker(job, self.daemon, 450 * MIB) for _ in range(workers)]
        for worker in job.workers:
            self.clock.later(at, lambda worker=worker: self.clock.spawn(worker.steps))
        return job


def standoff(name, seed, trace=None):
    stage = Stage(Random(seed), trace)
    check = STANDOFFS[name](stage)
    daemon, clock = stage.daemon, stage.clock
    while daemon.clients or any(len(job.taken) < len(job.cases) for job in stage.jobs):
        clock.step()
        assert clock.now < LONGEST_SECONDS, "a request never ends"
    assert not daemon.judge.excused, f"a test was refused: {daemon.judge.excused}"
    if check:
        check()
    return daemon.leases


def _tests(count, gib, seconds=0.5, declared=True, **habits):
    return [Case(f"m::t{n}", int(gib * GIB), 1, seconds, declared, **habits) for n in range(count)]


def _ends_before(job, seconds, complaint):
    def check():
        assert max(job.passed.values()) < seconds, complaint

    return check


def behind_a_hung_test(stage):
    stage.open()
    stage.start(0, "hung", _tests(1, 1, 400))
    stage.start(stage.random.uniform(1, 20), "new", _tests(1, 2, declared=False))
    stage.start(stage.random.uniform(1, 20), "command", _tests(1, 2, declared=False), repeats=False)
    stage.start(1, "whole", _tests(1, 22.5))
    small = stage.start(stage.random.uniform(21, 40), "small", _tests(40, 1))
    jobs = stage.jobs[1], stage.jobs[2], small
    checks = [_ends_before(job, 150, "a card lies idle behind a hung test") for job in jobs]
    return lambda: [check() for check in checks]


def beside_a_long_test(stage):
    stage.open()
    stage.start(0, "long", _tests(1, 1, 300))
    new = stage.start(stage.random.uniform(1, 20), "new", _tests(3, 2, declared=False))
    return _ends_before(new, 25, "a card lies idle beside a long test")


def new_projects(stage):
    stage.open()
    for number in range(8):
        cases = _tests(stage.random.randint(2, 5), 1, declared=False)
        cases[-1].memory = 21 * GIB
        stage.start(stage.random.random(), f"new{number}", cases)


def leaky_suites(stage):
    stage.open()
    cases = _tests(20, 1, declared=False, leak=stage.random.randrange(300, 800) * MIB)
    for _ in range(4):
        stage.start(stage.random.random(), "leaky", cases, learned=True)


def cached_models(stage):
    stage.open()
    cases = _tests(4, 10, declared=False)
    cases[0].memory, cases[1].leak, cases[2].memory = GIB, 10 * GIB, 6 * GIB
    for number in range(2):
        stage.start(stage.random.random() / 4, f"new{number}", cases)


def tests_that_have_grown(stage):
    """Three tests outgrow their sizes in steps, and none can run again."""
    stage.open()
    cases = _tests(1, 14, 0.01, declared=False, steps=200, said_share=1 / 7)
    jobs = [stage.start(0, "grown", cases, learned=True, repeats=False) for _ in range(3)]
    together = {worker for job in jobs for worker in job.workers}
    for job in jobs:
        job.collecting = together


def growers_in_a_deadlock(stage):
    """Two growths deadlock. The test that can run again must give way, though it is the older."""
    stage.open()
    fixture = {"fixture": "model", "fixture_memory": 10 * GIB}
    cases = _tests(2, 15, 4, said_share=2 / 3, **fixture)
    cases[0].memory, cases[0].said_share, cases[0].seconds = 10 * GIB, 1, 0.01
    stage.start(0, "older", cases, learned=True)
    stage.start(0.3, "younger", cases, learned=True, repeats=False)


def a_stream_of_growers(stage):
    """Small leases pass a large waiter, and then grow into its room."""
    stage.open()
    for number in range(3):
        stage.start(number * 0.7, f"small{number}", _tests(60, 6, 2, said_share=0.05), learned=True)
    large = stage.start(5, "large", _tests(1, 18), learned=True)
    return _ends_before(large, 13, "a large test starves")


def a_stopped_job(stage):
    stage.open()
    stage.start(0, "first", _tests(1, 15, 20))
    [stopped] = stage.start(2, "stopped", _tests(1, 15)).workers
    stage.clock.later(5, lambda: setattr(stopped.mailbox, "is_stopped", True))
    stage.clock.later(200, stopped.mailbox.resume)
    return _ends_before(stage.start(6, "next", _tests(1, 15)), 30, "a grant lies unused")


def priorities(stage):
    stage.open()
    stage.start(0, "low", _tests(100, 15), learned=True, priority=-1)
    high = stage.start(1, "high", _tests(40, 15), learned=True, priority=1)
    return _ends_before(high, 23, "priority counts for nothing")


def max_hold(stage):
    stage.open(Limits(max_hold_seconds=25))
    bystander = stage.start(0, "bystander", _tests(1, 1, 200))
    [hung] = stage.start(1, "hung", _tests(1, 15)).workers
    hung.hangs, stage.daemon.on_evicted = True, lambda victim: stage.clock.later(0.1, victim.die)
    stage.clock.later(300, lambda: setattr(hung, "hangs", False))
    in_time = _ends_before(stage.start(5, "waiter", _tests(1, 15)), 35, "max_hold ends nothing")

    def check():
        assert bystander.passed, "a test was ended for nothing"
        in_time()

    return check


def max_memory(stage):
    """The limited user's leases and growths count alike."""
    stage.open(Limits(users={"1": UserLimits(max_bytes=8 * GIB)}))
    said_share = stage.random.choice([1, 0.1])
    free = stage.start(0, "p0", _tests(150, 6, 1), learned=True, workers=4)
    cases = _tests(60, 5, 1, said_share=said_share)
    limited = stage.start(3, "limited", cases, learned=True, workers=3)
    card, sizes = stage.daemon.cards["GPU-0"], []

    def watch():
        while len(free.taken) < 140:
            sizes.append(sum(card.holds(worker.id) > 2 * GIB for worker in limited.workers))
            yield 0.1

    stage.clock.spawn(watch())

    def check():
        assert sum(size > 1 for size in sizes) < len(sizes) / 20, "max_memory holds nobody back"

    return check


STANDOFFS = {
    stage.__name__: stage
    for stage in (
        behind_a_hung_test, beside_a_long_test, new_projects, leaky_suites, cached_models,
        tests_that_have_grown, growers_in_a_deadlock, a_stream_of_growers, a_stopped_job,
        priorities, max_hold, max_memory,
    )
}  # fmt: skip
