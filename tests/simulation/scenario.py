"""One seed: a random host, random jobs, and faults that stop after a while."""

import functools
import math
from random import Random

from leased.core.limits import Limits, UserLimits
from leased.units import GIB, MIB
from simulation import checks
from simulation.contest import contest
from simulation.daemon import Daemon
from simulation.jobs import NEVER, Case, Controller, Job, Worker, as_learned
from simulation.standoffs import standoff
from simulation.wide import wide
from simulation.world import Card, Clock

FAULTS = {"kill": 8, "restart": 6, "silence": 5, "outside": 6, "stop": 3, "hang": 1.5, "lose": 0.3}
FAULTS_END = 40.0
HANG_SECONDS = 100.0
STALL_SECONDS = 400.0  # with no lease granted, once the faults have stopped


def simulate(seed, trace=None):
    """Returns the number of leases. Raises AssertionError if a promise is broken."""
    if seed % 10 == 7:
        return contest(seed, trace)
    if seed % 10 == 9:
        return standoff(seed, trace)
    if seed % 20 == 11:
        return wide(seed, trace)
    random, clock = Random(seed), Clock()
    sizes = [random.choice([24, 48])] * random.choice([1, 1, 2, 4])
    sizes[-1] = random.choice([sizes[0], sizes[0], 80])
    crowded = seed % 3 == 0  # more separate jobs than fit beside the largest test
    sizes = [24] if crowded else sizes
    cards = {f"GPU-{n}": Card(f"GPU-{n}", size * GIB - 400 * MIB) for n, size in enumerate(sizes)}
    daemon = Daemon(clock, random, cards, random.random() < 0.8, trace, _limits(seed))
    all_declared, context = random.random() < 0.5, random.randrange(250, 600) * MIB
    leaky = random.random() < 0.25
    suites = {
        f"p{n}": _suite(random, min(sizes), len(sizes), all_declared, leaky) for n in range(3)
    }
    if learned := leaky and random.random() < 0.7:
        daemon.records.update({name: dict(as_learned(cases)) for name, cases in suites.items()})
    daemon.on_learned = lambda action: checks.learned_size(action, suites)
    clock.spawn(checks.no_idle_card(daemon))
    clock.spawn(checks.no_grant_lies_unused(daemon))
    starts_cuda = {project for project in suites if random.random() < 0.1}
    jobs, refusals, faults = [], [], set()
    timeouts = [NEVER] * 4 + [6] * (
        seed % 2
    )  # a short one excuses deadlocks, so some seeds have none

    def start_worker(job):
        clock.spawn(Worker(job, daemon, context, refusals).steps)

    def start_job(job, count):
        def start_workers():
            for _ in range(count):
                start_worker(job)

        if not job.dispatched:
            return start_worker(job)
        clock.spawn(Controller(start_workers, job, daemon, context, refusals).steps)

    for number in range(8 if crowded else random.randint(2, 8)):
        project, count = (
            random.choice(list(suites)),
            1 if crowded else random.choice([1, 1, 2, 4, 6]),
        )
        habits = (
            count > 1,
            random.randint(-1, 1),
            project in starts_cuda,
            random.choice(timeouts),
            random.random() < 0.15,
        )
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

    state = daemon.state
    assert not (state.tenants or state.leases or state.jobs or state.projects), "something leaks"
    assert all(len(job.taken) == len(job.cases) for job in jobs), "a test never ran"
    checks.refusals(
        refusals, jobs, "lose" in faults, learned, min(c.capacity for c in cards.values())
    )
    return leases


def _limits(seed):
    random = Random(-seed)
    if random.random() < 0.7:
        return Limits()
    user = UserLimits(random.randint(-1, 1), random.choice([1, 1, 3]), random.choice([4, 20]) * GIB)
    return Limits(
        random.choice([25, math.inf]), random.choice([1, 2, 3, math.inf]), None, {"1": user}
    )


def _suite(random, smallest_gib, cards, all_declared, leaky):
    cases = []
    for module in range(random.randint(1, 4)):
        fixture = int(random.uniform(0.05, 0.45) * smallest_gib * GIB) * (random.random() < 0.4)
        declared = all_declared or random.random() < 0.5
        for number in range(random.randint(1, 25)):
            share = random.choice([0.02] * 5 + [0.2] * 4 + [0.5, 0.92]) * random.uniform(0.9, 1)
            most = 0.92 if declared else 0.91  # docs/design.md has the limit for a new test
            memory = min(int(share * smallest_gib * GIB) + fixture, int(most * smallest_gib * GIB))
            is_wide = cards > 1 and not fixture and random.random() < 0.15
            count = min(2 + number % 3, cards) if is_wide else 1
            seconds = random.choices([0.02, 0.1, 0.5, 5], [12, 8, 4, 1])[0] * random.uniform(
                0.5, 1.5
            )
            case = Case(f"m{module}::t{number // 4}[{number}]", memory, count, seconds, declared)
            case.fixture, case.fixture_memory = f"model@m{module}" * bool(fixture), fixture
            habit = random.choices(["", "too big", "child", "leak"], [30, 1, 5, 3 * leaky])[0]
            if habit == "too big":
                case.memory, case.count = random.choice([(90 * GIB, 1), (GIB, 5)])
                case.too_big = case.declared = True
            elif habit == "child":  # in a function of its own, since its siblings say nothing of it
                case.name, case.seconds, case.in_child = (
                    f"m{module}::child{number}",
                    seconds + 0.4,
                    True,
                )
            elif habit == "leak":
                case.leak = min(random.randrange(20, 800) * MIB, memory - fixture)
            cases.append(case)
    return cases


def _faults(random, daemon, start_worker, happened):
    clock, cards = daemon.clock, list(daemon.cards.values())

    def kill(victim):
        if victim.id in daemon.clients:
            victim.die(linger_seconds=random.uniform(0, 1))
            start_worker(victim.job)

    def evict(victim):
        assert victim.hangs or victim.mailbox.is_stopped, "a test was ended for nothing"
        clock.later(0.1, functools.partial(kill, victim))

    daemon.on_evicted = evict
    while (yield random.expovariate(0.5)) or clock.now < FAULTS_END:
        [fault] = random.choices(list(FAULTS), list(FAULTS.values()))
        card = random.choice(cards)
        workers = [client for client in daemon.clients.values() if not client.supervises]
        if fault == "kill" and workers:
            kill(random.choice(workers))
        elif fault == "hang" and card.entitled:  # until its job's time is up
            victim = daemon.clients[min(card.entitled, key=card.entitled.get)]
            victim.hangs = True
            clock.later(HANG_SECONDS, functools.partial(kill, victim))
        elif fault == "stop" and (
            waiters := [w for w in workers if w.is_waiting and not w.job.is_old]
        ):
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
            card.outside[clock.now] = max(int(spare * random.random()), 0)
            clock.later(random.uniform(1, 8), lambda c=card, came=clock.now: c.outside.pop(came))
        elif fault == "lose" and len(cards) > 1 and "lose" not in happened:
            card.lost = True
            happened.add("lose")
