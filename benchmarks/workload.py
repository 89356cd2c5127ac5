"""The loads: four from files, and three kinds made from seeds."""

import csv
from pathlib import Path
from random import Random
from typing import NamedTuple

CONTEXT_GIB, RESERVED_GIB = 450 / 1024, 400 / 1024  # the rig's defaults


class Case(NamedTuple):
    name: str
    gib: float  # beside its fixture
    gpus: int
    seconds: float
    module: int = 0


class Workload(NamedTuple):
    name: str
    cards: int
    card_gib: int
    jobs: int
    workers: int
    cases: list[Case]
    fixture_gib: float = 0  # each module has one such fixture, if it is not 0
    fixture_seconds: float = 0
    declared: bool = True
    context_ms: int = 250

    def lower_bound(self) -> float:
        """As workloads/README.md defines it, with each fixture built once by each job."""
        builds = len({case.module for case in self.cases}) * self.fixture_seconds
        held = self.fixture_gib + CONTEXT_GIB
        area = (
            sum((case.gib + held) * case.gpus * case.seconds for case in self.cases) + builds * held
        )
        seconds = sum(case.seconds for case in self.cases) + builds
        return max(
            self.jobs * area / (self.cards * (self.card_gib - RESERVED_GIB)), seconds / self.workers
        )


def from_file(name: str, cards: int, card_gib: int, jobs: int, workers: int) -> Workload:
    with (Path(__file__).parent / "workloads" / f"{name}.csv").open() as file:
        cases = [
            Case(f"{row['name']}-{n}", float(row["gib"]), int(row["gpus"]), float(row["seconds"]))
            for row in csv.DictReader(file)
            for n in range(int(row["repeat"]))
        ]
    return Workload(name, cards, card_gib, jobs, workers, cases)


def at_random(seed: int) -> Workload:
    random = Random(seed)
    cards, card_gib = random.choice([(1, 24), (2, 24), (2, 48)])
    cases = [
        Case(
            f"t{n}",
            round(min(random.lognormvariate(-2, 1), 0.8) * card_gib, 2),
            2 if cards > 1 and random.random() < 0.1 else 1,
            round(min(random.lognormvariate(-0.9, 1), 3), 2),
        )
        for n in range(40)
    ]
    return Workload(
        f"random-{seed}", cards, card_gib, random.randint(2, 3), random.randint(2, 4), cases
    )


def on_eight_cards(seed: int) -> Workload:
    random = Random(seed)
    cases = [
        Case(
            f"t{n}",
            round(min(random.lognormvariate(-1.6, 0.9), 0.8) * 80, 2),
            gpus,
            round(min(random.lognormvariate(0, 0.7), 4), 2),
        )
        for n, gpus in enumerate(random.choices([1, 2, 4, 8], [80, 12, 5, 3], k=80))
    ]
    return Workload(f"eight-mixed-{seed}", 8, 80, 3, 6, cases, context_ms=20)


def with_fixtures(seed: int) -> Workload:
    random = Random(seed)
    cases = [
        Case(
            f"t{n}",
            round(random.uniform(0.2, 5), 2),
            1,
            round(random.uniform(0.05, 0.5), 2),
            n // 10,
        )
        for n in range(60)
    ]
    return Workload("fixtures", 1, 24, 2, 3, cases, fixture_gib=2, fixture_seconds=1)


DYNAMO = from_file("dynamo", 1, 22, 1, 5)
WORKLOADS = [
    from_file("thunder", 1, 24, 3, 3),
    DYNAMO,
    from_file("two-cards", 2, 48, 3, 2),
    from_file("eight-cards", 8, 80, 3, 6),
    *(on_eight_cards(seed) for seed in (1, 2, 3)),
    DYNAMO._replace(name="dynamo-undeclared", declared=False),
    *(at_random(seed) for seed in (1, 2, 3)),
    with_fixtures(1),
]
