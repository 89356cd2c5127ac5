"""One seed: a random host, random jobs, and faults that stop after a while."""

import functools
from random import Random

from leased.units import GIB, MIB
from simulation.daemon import Daemon
from simulation.jobs import Case, Controller, Job, Worker
from simulation.world import Card, Clock

FAULTS_END = 40.0
STALL_SECONDS = 400.0  # with no lease granted, once the faults have stopped


def simulate(seed, trace=None):
    """Returns the number of leases. Raises AssertionError if a promise is broken."""
    random, clock = Random(seed), Clock()
    sizes = [random.choice([24, 48])] * random.choice([1, 1, 2, 4])
    sizes[-1] = random.choice([sizes[0], sizes[0], 80])
    cards = {f"GPU-{n}": Card(f"GPU-{n}", size * GIB - 400 * MIB) for n, size in enumerate(sizes)}
    daemon = Daemon(clock, random, cards, random.random() < 0.8, trace)
    all_declared, context = random.random() < 0.5, random.randrange(250, 600) * MIB
    suites = {f"p{n}": _suite(random, min(sizes), len(sizes), all_declared) for n in range(3)}
    starts_cuda = {project for project in suites if random.random() < 0.1}
    jobs, refusals, faults = [], [], set()

    def start_worker(job):
        clock.spawn(Worker(job, daemon, context, refusals).steps)

    def start_job(job, count):
        def start_workers():
            for _ in range(count):
                start_worker(job)

        if not job.dispatched:
            return start_worker(job)
        clock.spawn(Controller(start_workers, job, daemon, context, refusals).steps)

    for number in range(random.randint(2, 8)):
        project, count = random.choice(list(suites)), random.choice([1, 1, 2, 4, 6])
        habits = count > 1, random.randint(-1, 1), project in starts_cuda
        jobs.append(Job(f"job{number}", project, suites[project], *habits))
        at = random.uniform(0, FAULTS_END / 2) * random.randint(0, 1) + random.random()
        clock.later(at, functools.partial(start_job, jobs[-1], count))
    if random.random() < 0.8:
        clock.spawn(_faults(random, daemon, start_worker, faults))

    leases, progress_at = 0, FAULTS_END
    while clock.now < FAULTS_END + 5 or daemon.clients:
        clock.step()
        if daemon.leases != leases:
            leases, progress_at = daemon.leases, max(clock.now, FAULTS_END)
        assert clock.now < progress_at + STALL_SECONDS, "a request never ends"
    end = clock.now + 3
    while clock.now < end:
        clock.step()

    state = daemon.scheduler.state
    assert not (state.tenants or state.leases or state.jobs or state.projects), "something leaks"
    assert all(len(job.taken) == len(job.cases) for job in jobs), "a test never ran"
    # With a size unknown, a context made before any plan, or a card gone, there may be no way
    # out. Otherwise there always is.
    unplanned = not all_declared or any(job.conftest_starts_cuda for job in jobs)
    excused = {"deadlock"} if unplanned or "lose" in faults else set()
    excused |= {"card_lost"} if "lose" in faults else set()
    for cause, case, message in refusals:
        assert cause in excused, f"{case} was refused: {message}"
    return leases


def _suite(random, smallest_gib, cards, all_declared):
    cases = []
    for module in range(random.randint(1, 4)):
        fixture = int(random.uniform(0.05, 0.45) * smallest_gib * GIB) * (random.random() < 0.4)
        declared = all_declared or random.random() < 0.5
        for number in range(random.randint(1, 25)):
            share = random.choice([0.02] * 5 + [0.2] * 4 + [0.5, 0.92]) * random.uniform(0.9, 1)
            cases.append(
                Case(
                    name=f"m{module}::t{number // 4}[{number}]",
                    memory=min(
                        int(share * smallest_gib * GIB) + fixture, int(0.92 * smallest_gib * GIB)
                    ),
                    count=2 if cards > 1 and not fixture and random.random() < 0.15 else 1,
                    seconds=random.choices([0.02, 0.1, 0.5, 5], [12, 8, 4, 1])[0]
                    * random.uniform(0.5, 1.5),
                    declared=declared,
                    fixture=f"model@m{module}" if fixture else "",
                    fixture_memory=fixture,
                )
            )
    return cases


def _faults(random, daemon, start_worker, happened):
    clock, cards = daemon.clock, list(daemon.cards.values())
    while (yield random.expovariate(0.5)) or clock.now < FAULTS_END:
        fault = random.choices(
            ["kill", "restart", "silence", "outside", "lose"], [8, 6, 3, 6, 0.3]
        )[0]
        card = random.choice(cards)
        workers = [client for client in daemon.clients.values() if not client.supervises]
        if fault == "kill" and workers:
            victim = random.choice(workers)
            victim.die(linger_seconds=random.uniform(0, 1))
            start_worker(victim.job)
        elif fault == "restart":
            daemon.crash()
            yield random.uniform(0.1, 2)
            daemon.start()
        elif fault == "silence":
            daemon.silent_until = clock.now + random.uniform(0.5, 4)
        elif fault == "outside":  # it takes only what nobody has been promised
            spare = card.capacity - card.committed(float("inf"))
            card.outside[clock.now] = max(int(spare * random.random()), 0)
            clock.later(random.uniform(1, 8), lambda c=card, came=clock.now: c.outside.pop(came))
        elif fault == "lose" and len(cards) > 1 and "lose" not in happened:
            card.lost = True
            happened.add("lose")
