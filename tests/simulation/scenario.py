"""One seed: a random host, random jobs, and faults that stop after a while."""

import functools
import math
from random import Random

from leased.core.limits import Limits, UserLimits
from leased.units import GIB, MIB
from simulation.contest import contest
from simulation.daemon import Daemon
from simulation.jobs import Controller, Worker
from simulation.multi_gpu import multi_gpu
from simulation.standoffs import STANDOFFS, standoff
from simulation.suites import NEVER, Job, as_learned, random_suite
from simulation.world import Card, Clock

FAULTS = {"kill": 8, "restart": 6, "silence": 5, "outside": 6, "stop": 3, "hang": 1.5, "lose": 0.3}
FAULTS_END = 40.0
HANG_SECONDS = 100.0
STALL_SECONDS = 400.0  # with no lease granted and no test at work, once the faults have stopped


def simulate(seed, trace=None, excused=None):
    """Run one seed, and return the number of leases. Raise AssertionError if a promise is broken.

    The tests that have failed with an excuse are added to the counter `excused`.
    """
    if seed % 10 == 7:
        return contest(seed, trace)
    if seed % 5 == 4:
        return standoff(list(STANDOFFS)[seed // 5 % len(STANDOFFS)], seed, trace)
    if seed % 20 == 11:
        return multi_gpu(seed, trace)
    random, clock = Random(seed), Clock()
    sizes = [random.choice([24, 48])] * random.choice([1, 1, 2, 4])
    sizes[-1] = random.choice([sizes[0], sizes[0], 80])
    crowded = seed % 3 == 0  # more separate jobs than fit beside the largest test
    sizes = [24] if crowded else sizes
    cards = {f"GPU-{n}": Card(f"GPU-{n}", size * GIB - 400 * MIB) for n, size in enumerate(sizes)}
    daemon = Daemon(clock, random, cards, random.random() < 0.8, trace, _limits(seed))
    all_declared, context = random.random() < 0.5, random.randrange(250, 600) * MIB
    leaky = random.random() < 0.25
    metered = {f"p{n}": random.random() < 0.85 for n in range(3)}
    suites = {
        project: random_suite(random, min(sizes), len(sizes), all_declared, leaky, is_metered)
        for project, is_metered in metered.items()
    }
    if learned := random.random() < (0.7 if leaky else 0.3):
        daemon.records.update({name: dict(as_learned(cases)) for name, cases in suites.items()})
    starts_cuda = {project for project in suites if random.random() < 0.1}
    jobs, timeouts = [], [NEVER] * 9 + [6]

    def start_worker(job):
        clock.spawn(Worker(job, daemon, context).steps)

    def start_job(job, count):
        def start_workers():
            for _ in range(count):
                start_worker(job)

        if not job.dispatched:
            return start_worker(job)
        clock.spawn(Controller(start_workers, job, daemon, context).steps)

    for number in range(8 if crowded else random.randint(2, 8)):
        project, count = (
            random.choice(list(suites)),
            1 if crowded else random.choice([1, 1, 2, 4, 6]),
        )
        job = Job(f"job{number}", project, suites[project], dispatched=count > 1)
        job.priority, job.timeout = random.randint(-1, 1), random.choice(timeouts)
        job.conftest_starts_cuda, job.is_foreseen = project in starts_cuda, learned
        job.is_metered, job.repeats = metered[project], random.random() < 0.9
        jobs.append(job)
        at = random.uniform(0, FAULTS_END / 2) * random.randint(0, 1) + random.random()
        clock.later(at, functools.partial(start_job, jobs[-1], count))
    if random.random() < 0.8:
        clock.spawn(_faults(random, daemon, start_worker))

    leases, progress_at = 0, FAULTS_END
    while clock.now < FAULTS_END + 5 or daemon.clients:
        clock.step()
        if clock.now > progress_at + 10 and (daemon.leases != leases or _any_at_work(daemon)):
            leases, progress_at = daemon.leases, clock.now
        assert clock.now < progress_at + STALL_SECONDS, "a request never ends"
    end = clock.now + 3
    while clock.now < end:
        clock.step()

    state = daemon.state
    assert not (state.tenants or state.leases or state.jobs or state.projects), "something leaks"
    assert all(len(job.taken) == len(job.cases) for job in jobs), "a test never ran"
    if excused is not None:
        excused += daemon.judge.excused
    return daemon.leases


def _any_at_work(daemon):
    return any(c.runs_since is not None and not c.grows for c in daemon.clients.values())


def _limits(seed):
    random = Random(-seed)
    if random.random() < 0.7:
        return Limits()
    user = UserLimits(random.randint(-1, 1), random.choice([1, 1, 3]), random.choice([4, 20]) * GIB)
    return Limits(
        random.choice([25, math.inf]), random.choice([1, 2, 3, math.inf]), None, {"1": user}
    )


def _faults(random, daemon, start_worker):
    clock, cards = daemon.clock, list(daemon.cards.values())

    def kill(victim):
        if victim.id in daemon.clients:
            victim.die(linger_seconds=random.uniform(0, 1))
            start_worker(victim.job)

    daemon.on_evicted = lambda victim: clock.later(0.1, functools.partial(kill, victim))
    while (yield random.expovariate(0.5)) or clock.now < FAULTS_END:
        [fault] = random.choices(list(FAULTS), list(FAULTS.values()))
        card = random.choice(cards)
        workers = [client for client in daemon.clients.values() if not client.supervises]
        if fault == "kill" and workers:
            kill(random.choice(workers))
        elif fault == "hang" and (running := [w for w in workers if w.runs_since]):
            victim = random.choice(running)  # until its job's time is up
            victim.hangs = True
            clock.later(HANG_SECONDS, functools.partial(kill, victim))
        elif fault == "stop" and (waiters := [w for w in workers if w.waits_since]):
            mailbox = random.choice(waiters).mailbox
            mailbox.is_stopped = True
            clock.later(random.choice([1, 10, 30]), mailbox.resume)
        elif fault == "restart":
            daemon.crash()
            yield random.uniform(0.1, 2)
            daemon.start()
        elif fault == "silence":
            daemon.silent_until = clock.now + random.uniform(0.5, 4)
        elif fault == "outside":  # it takes only what nobody has been promised
            spare = card.capacity - card.committed(float("inf"))
            card.outside[clock.now] = int(max(spare, 0) * random.random())
            clock.later(random.uniform(1, 8), lambda c=card, came=clock.now: c.outside.pop(came))
        elif fault == "lose" and len(cards) > 1 and not any(c.lost for c in cards):
            card.lost = True
