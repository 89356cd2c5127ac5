"""The tests that a job has yet to run.

It answers two questions in time that does not grow with the suite: what is the most that the
job will still need, and which few tests are worth offering to a free worker.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from leased.core.needs import Need, Option, Test

SIZE_CLASS_RATIO = 1.2
SHELVES_OFFERED = 8


class Shelf:
    """Tests that use the same wide fixtures, binned by size, each bin longest first."""

    def __init__(self, fixtures: frozenset[str], options: list[Option]) -> None:
        self.fixtures = fixtures
        self.left = len(options)
        self.seconds = sum(need.seconds or 0 for _, need in options)
        self._bins: dict[tuple[object, bool], deque[Test]] = defaultdict(deque)
        for test, need in sorted(options, key=lambda option: -(option[1].seconds or 0)):
            size_class = int(math.log(need.memory.bytes + 2**27, SIZE_CLASS_RATIO))
            timed = need.seconds is not None
            key = (need.count, need.exclusive, need.memory.fraction, size_class)
            self._bins[key, timed].append(test)

    def ends(self) -> Iterator[Test]:
        """Each bin's longest test, and its shortest, which may slip in before a reservation."""
        for (_, timed), tests in self._bins.items():
            while tests and tests[-1].taken:
                tests.pop()
            if _skip_taken(tests):
                yield tests[0]
                if timed and len(tests) > 1:
                    yield tests[-1]


class Backlog:
    def __init__(self, options: list[Option], dispatch: bool, keep_order: bool) -> None:
        self.left = len(options)
        self.has_unknown = any(need.source == "default" and need.count for _, need in options)
        self._by_name = {test.name: test for test, _ in options}
        self._claims = _largest_first(options)
        self._in_order: deque[Test] = deque()
        self._shelves: dict[frozenset[str], Shelf] = {}
        self._using: dict[str, list[Shelf]] = defaultdict(list)
        if dispatch:
            options = sorted(options, key=lambda option: option[0].index or 0)
            if keep_order:
                self._in_order.extend(test for test, _ in options)
            else:
                self._shelve(options)

    def _shelve(self, options: list[Option]) -> None:
        grouped: dict[frozenset[str], list[Option]] = defaultdict(list)
        for option in options:
            grouped[option[0].fixtures].append(option)
        shelves = [Shelf(fixtures, members) for fixtures, members in grouped.items()]
        for shelf in shelves:
            for fixture in shelf.fixtures:
                self._using[fixture].append(shelf)
        self._shelves = {s.fixtures: s for s in sorted(shelves, key=lambda s: -s.seconds)}

    def take(self, test: Test) -> None:
        planned = test if test.index is not None else self._by_name.get(test.name)
        if planned is None or planned.taken:
            return
        planned.taken = True
        self.left -= 1
        shelf = self._shelves.get(planned.fixtures)
        if shelf:
            shelf.left -= 1
            if not shelf.left:
                del self._shelves[shelf.fixtures]

    def claims(self) -> list[Need]:
        """The largest need that is left for each number of cards."""
        for options in self._claims:
            while options and options[0][0].taken:
                options.popleft()
        return [options[0][1] for options in self._claims if options]

    def offers(self, own: frozenset[str], others: frozenset[str]) -> list[Test]:
        """Tests for a worker, given the costly fixtures that it and the other workers have built.

        A worker keeps to its fixtures while any test uses them, and builds one that another
        worker has only when nothing else is left. So each builds a fixture about once.
        """
        if _skip_taken(self._in_order):
            return [self._in_order[0]]
        near = [shelf for name in sorted(own) for shelf in self._using[name] if shelf.left]
        most = max((len(shelf.fixtures & own) for shelf in near), default=0)
        shelves = (
            _few(dict.fromkeys(shelf for shelf in near if len(shelf.fixtures & own) == most))
            or _few(shelf for shelf in self._shelves.values() if not shelf.fixtures & others)
            or _few(self._shelves.values())
        )
        return [test for shelf in shelves for test in shelf.ends()]


def _few(shelves: Iterable[Shelf]) -> list[Shelf]:
    return list(islice(shelves, SHELVES_OFFERED))


def _skip_taken(tests: deque[Test]) -> bool:
    while tests and tests[0].taken:
        tests.popleft()
    return bool(tests)


def _largest_first(options: list[Option]) -> list[deque[Option]]:
    kinds: dict[tuple[int, bool], list[Option]] = defaultdict(list)
    for option in options:
        need = option[1]
        if need.count:
            kinds[need.count, bool(need.memory.fraction)].append(option)
    return [deque(sorted(kind, key=_size, reverse=True)) for kind in kinds.values()]


def _size(option: Option) -> float:
    return option[1].memory.bytes or option[1].memory.fraction
