"""The tests that a job has yet to run.

It answers two questions in time that does not grow with the suite: what is the most that the
job will still need, and which few tests are worth offering to a free worker. Only `take` changes it.
"""

import bisect
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile

from leased.core.needs import Need, Option, Test
from leased.protocol import PlanCall

SIZE_CLASS_RATIO = 1.2
SHELVES_OFFERED = 8
# A suite that is mostly new is admitted as if a test might need this much of a card. That leaves
# room for a few other jobs' contexts.
NEW_SUITE_SHARE = 0.93

Tests = OrderedDict[int | None, Test]  # by index


class Shelf:
    """Tests that use the same wide fixtures, binned by size, each bin longest first."""

    def __init__(self, fixtures: frozenset[str], options: list[Option]) -> None:
        self.fixtures = fixtures
        self.left = len(options)
        self.seconds = sum(need.seconds or 0 for _, need in options)
        self.bins: dict[tuple[object, bool], Tests] = defaultdict(OrderedDict)
        self.bin_of: dict[int | None, Tests] = {}
        for test, need in sorted(options, key=lambda option: -(option[1].seconds or 0)):
            size_class = int(math.log(need.bytes + 2**27, SIZE_CLASS_RATIO))
            key = (need.count, need.exclusive, need.fraction, size_class)
            tests = self.bin_of[test.index] = self.bins[key, need.seconds is not None]
            tests[test.index] = test


class Plan:
    def __init__(self, options: list[Option], call: PlanCall, card_sizes: Sequence[int]) -> None:
        self.call = call
        self.has_unknown = any(need.source == "default" and need.count for _, need in options)
        self.left = {test.index: test for test, _ in options}
        self._by_name = {test.name: test for test, _ in options}
        is_new = sum(need.seconds is None for _, need in options) > len(options) / 2
        feared = map(_feared, options) if is_new else options
        self._largest = _largest_first(list(feared), sorted(card_sizes))
        self._in_hand: dict[int, int | None] = {}  # by tenant, the test that it took last
        self._in_order: Tests = OrderedDict()
        self._shelves: dict[frozenset[str], Shelf] = {}
        self._using: dict[str, list[Shelf]] = defaultdict(list)
        if call.dispatch:
            options = sorted(options, key=lambda option: option[0].index or 0)
            if call.keep_order:
                self._in_order.update((test.index, test) for test, _ in options)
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

    def _planned(self, test: Test) -> Test | None:
        return test if test.index is not None else self._by_name.get(test.name)

    def take(self, test: Test, tenant: int) -> None:
        planned = self._planned(test)
        self._in_hand[tenant] = planned.index if planned else None
        if planned and self.left.pop(planned.index, None):
            self._in_order.pop(planned.index, None)
            if shelf := self._shelves.get(planned.fixtures):
                del shelf.bin_of[planned.index][planned.index]
                shelf.left -= 1
                if not shelf.left:
                    del self._shelves[shelf.fixtures]
        for options in self._largest:
            while options and not self._is_ahead(*options[0]):
                options.popleft()

    def largest_needs(self) -> list[Need]:
        return [options[0][1] for options in self._largest if options]

    def _is_ahead(self, test: Test, need: Need) -> bool:
        """A new test that has begun may yet grow to most of the card."""
        is_feared = need.source == "default" and need.fraction
        return test.index in self.left or bool(is_feared and test.index in self._in_hand.values())

    def offers(self, own: frozenset[str], others: frozenset[str]) -> list[Test]:
        """Tests for a worker, given the costly fixtures that it and the other workers have built.

        A worker keeps to its fixtures while any test uses them, and builds one that another
        worker has only when nothing else is left. So each builds a fixture about once.
        """
        if self._in_order:
            return [next(iter(self._in_order.values()))]
        near = [shelf for name in sorted(own) for shelf in self._using.get(name, ()) if shelf.left]
        most = max((len(shelf.fixtures & own) for shelf in near), default=0)
        shelves = (
            _few(dict.fromkeys(shelf for shelf in near if len(shelf.fixtures & own) == most))
            or _few(shelf for shelf in self._shelves.values() if not shelf.fixtures & others)
            or _few(self._shelves.values())
        )
        return [test for shelf in shelves for test in _ends(shelf)]

    def after(self, test: Test, worker: int, workers: int) -> Iterator[Test]:
        """The tests that the process which has just taken this one will probably want next.

        Each worker is given others, so that they do not take them from each other.
        """
        if not (planned := self._planned(test)):
            return
        if not self.call.dispatch:
            start = (planned.index or 0) + 1
            yield from map(self.left.__getitem__, takewhile(self.left.__contains__, count(start)))
        elif shelf := self._shelves.get(planned.fixtures):
            tests = shelf.bin_of[planned.index].values()
            yield from (other for other in tests if (other.index or 0) % workers == worker)


def _ends(shelf: Shelf) -> Iterator[Test]:
    """Each bin's longest test, and its shortest, which may slip in before a reservation."""
    for (_, timed), tests in shelf.bins.items():
        yield from islice(tests.values(), 1)
        if timed and len(tests) > 1:
            yield next(reversed(tests.values()))


def _feared(option: Option) -> Option:
    test, need = option
    if need.source == "default" and need.exclusive:
        return test, need._replace(fraction=NEW_SUITE_SHARE)
    return option


def _few(shelves: Iterable[Shelf]) -> list[Shelf]:
    return list(islice(shelves, SHELVES_OFFERED))


def _largest_first(options: list[Option], card_sizes: list[int]) -> list[deque[Option]]:
    """Apart by the cards that they fit, so that one which cannot run hides none that can."""
    kinds: dict[object, list[Option]] = defaultdict(list)
    for option in options:
        need = option[1]
        too_small = bisect.bisect_left(card_sizes, need.bytes) * (need.source == "declared")
        if 0 < need.count <= len(card_sizes) - too_small:
            kinds[need.count, bool(need.fraction), too_small].append(option)
    return [deque(sorted(kind, key=_weight, reverse=True)) for kind in kinds.values()]


def _weight(option: Option) -> tuple[int, float]:
    need = option[1]
    return max(need.bytes, need.total_bytes), need.fraction
