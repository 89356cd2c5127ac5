"""What the simulated jobs run: tests with a true size, and what they or the host say of it."""

from dataclasses import dataclass, field

from leased.core.needs import Test
from leased.core.records import Most, Record
from leased.protocol import AcquireCall, Demand
from leased.units import GIB, MIB

NEVER = 1e8
CHILD_CONTEXT = 600 * MIB  # what a test declares for its child's


@dataclass
class Case:
    """One simulated test."""

    name: str
    memory: int  # on each card, with its fixture
    count: int
    seconds: float
    declared: bool
    fixture: str = ""
    fixture_memory: int = 0
    in_child: bool = False  # so PyTorch neither caps nor counts it
    leak: int = 0
    too_big: bool = False
    steps: int = 1  # in which it takes its memory
    said_share: float = 1.0  # below 1, it outgrows what it declares, or what was learned of it
    said_count: int = 0  # likewise, if not 0

    @property
    def said_memory(self):
        return int(self.memory * self.said_share) + (CHILD_CONTEXT if self.in_child else 0)

    @property
    def overruns(self):
        return self.said_share < 1 or bool(self.said_count)

    def as_test(self, index):
        size = self.said_memory if self.declared else None
        demand = Demand(memory_bytes=size, count=self.said_count or self.count)
        return Test(self.name, demand, frozenset([self.fixture] if self.fixture else []), index)

    def as_call(self):
        test = self.as_test(None)
        return AcquireCall(name=self.name, demand=test.demand, fixtures=list(test.fixtures))


COLLECTION = Case("", 0, 0, 0, declared=False)


def with_leftovers(cases):
    """Each case that can run, and what earlier ones have then leaked if they run in order."""
    leaked = 0
    for case in (case for case in cases if not case.too_big):
        yield case, leaked
        leaked += case.leak


def as_learned(cases):
    """Yield each case's name, and the record that earlier runs would have left."""
    for case, leaked in with_leftovers(cases):
        most = Most(total_bytes=leaked + case.said_memory, leaves_bytes=case.leak)
        record = Record(
            peak_bytes=(case.said_memory,),
            counts=(case.said_count or case.count,),
            seconds=case.seconds,
            fixture_bytes=case.fixture_memory,
            is_counted=True,
            this_week=most,
        )
        yield case.name, record


@dataclass
class Job:
    """One simulated pytest run, with what its workers share."""

    name: str
    project: str
    cases: list
    dispatched: bool = False
    priority: int = 0
    conftest_starts_cuda: bool = False
    timeout: float = NEVER
    is_metered: bool = True
    repeats: bool = True
    is_foreseen: bool = False  # the host had learned its leaks before it began
    is_steady: bool = False  # each test takes its full time
    context_seconds: float = 0.0  # to open one
    turns: list = field(default_factory=list)  # when each of its tests began
    passed: dict = field(default_factory=dict)  # when each did, by name
    taken: set = field(default_factory=set)
    collecting: set = field(default_factory=set)  # xdist runs nothing until these are done

    def left(self):
        return [c for n, c in enumerate(self.cases) if n not in self.taken and not c.too_big]


def random_suite(random, smallest_gib, cards, all_declared, leaky, is_metered):
    """Draw a suite. Without the meter no child outgrows its size, since nothing could stop that."""
    cases, card = [], smallest_gib * GIB
    for module in range(random.randint(1, 4)):
        fixture = int(random.uniform(0.05, 0.45) * card) if random.random() < 0.4 else 0
        declared = all_declared or random.random() < 0.5
        for number in range(random.randint(1, 25)):
            share = random.choice([0.02] * 5 + [0.2] * 4 + [0.5, 0.92]) * random.uniform(0.9, 1)
            most = 0.92 if declared else 0.91  # docs/design.md has the limit for a new test
            memory = min(int(share * card) + fixture, int(most * card))
            is_multi_gpu = cards > 1 and not fixture and random.random() < 0.15
            count = min(2 + number % 3, cards) if is_multi_gpu else 1
            [seconds] = random.choices([0.02, 0.1, 1, 10, 100, 600], [12, 8, 4, 0.7, 0.06, 0.02])
            case = Case(
                f"m{module}::t{number}", memory, count, seconds * random.uniform(0.5, 1), declared
            )
            case.fixture, case.fixture_memory = f"model@m{module}" if fixture else "", fixture
            case.steps = random.choice([1, 1, 2, 6])
            habits = {"": 30, "too big": 1, "child": 5, "overrun": 4, "leak": 3 if leaky else 0}
            [habit] = random.choices(list(habits), list(habits.values()))
            if habit == "too big":
                case.memory, case.count = random.choice([(90 * GIB, 1), (GIB, 5)])
                case.too_big = case.declared = True
            elif habit == "child":
                case.in_child, case.memory = True, min(memory, int(most * card) - CHILD_CONTEXT)
                case.seconds += 0 if is_metered else 6  # the fallback misses a shorter one
            elif habit == "leak":
                case.leak = min(random.randrange(20, 800) * MIB, memory - fixture)
            if habit == "overrun" or (habit == "child" and is_metered and random.random() < 0.5):
                case.said_share = max(random.uniform(0.1, 0.9), fixture / case.memory)
                case.said_count = 1 if is_metered and count > 1 else 0
            cases.append(case)
    return cases
