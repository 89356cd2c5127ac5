"""The tests that a job has yet to run.

It answers two questions in time that does not grow with the suite: what is the most that the
job will still need, and which few tests are worth offering to a free worker. Only `take` changes it.
"""

import bisect
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile

from leased.core.needs import Candidate, Need, Test
from leased.protocol import PlanCall
from leased.units import MIB

# Tests within this ratio of each other's size are alike to the queue, so it looks at only two.
SIZE_CLASS_RATIO = 1.2
SIZE_CLASS_OFFSET_BYTES = 128 * MIB  # added to each size, so that tiny tests make few classes
GROUPS_OFFERED = 8  # bounds the work for one request, however many modules the suite has
NEW_TESTS_SHARE = 0.5  # a suite is mostly new if more of its tests than this have never passed
# A suite that is mostly new is admitted as if a test might need this much of a card. That leaves
# room for a few other jobs' contexts.
NEW_SUITE_SHARE = 0.93

Tests = OrderedDict[int | None, Test]  # by index


class FixtureGroup:
    """Tests that use the same shared fixtures, in size classes, each with its longest first."""

    def __init__(self, fixtures: frozenset[str], candidates: list[Candidate]) -> None:
        self.fixtures = fixtures
        self.left = len(candidates)
        self.seconds = sum(map(_seconds, candidates))
        self.size_classes: dict[tuple[object, bool], Tests] = defaultdict(OrderedDict)
        self.size_class_of: dict[int | None, Tests] = {}
        for test, need in sorted(candidates, key=_seconds, reverse=True):
            size_class = int(math.log(need.bytes + SIZE_CLASS_OFFSET_BYTES, SIZE_CLASS_RATIO))
            key = (need.count, need.exclusive, need.fraction, size_class)
            tests = self.size_class_of[test.index] = self.size_classes[
                key, need.seconds is not None
            ]
            tests[test.index] = test


class Plan:
    """One job's remaining tests, indexed for admission and for handing out to workers."""

    def __init__(
        self, candidates: list[Candidate], call: PlanCall, card_sizes: Sequence[int]
    ) -> None:
        self.call = call
        self.has_unknown = any(need.source == "default" and need.count for _, need in candidates)
        self.left = {test.index: test for test, _ in candidates}
        self._by_name = {test.name: test for test, _ in candidates}
        new_tests = sum(need.seconds is None for _, need in candidates)
        is_new = new_tests > len(candidates) * NEW_TESTS_SHARE
        assumed = list(map(_worst_case, candidates)) if is_new else candidates
        self._largest = _largest_first(assumed, sorted(card_sizes))
        self._last_taken: dict[int, int | None] = {}  # by tenant, the test that it took last
        self._in_order: Tests = OrderedDict()
        self._groups: dict[frozenset[str], FixtureGroup] = {}
        self._using: dict[str, list[FixtureGroup]] = defaultdict(list)  # by fixture
        if call.dispatch:
            candidates = sorted(candidates, key=lambda candidate: candidate[0].index or 0)
            if call.keep_order:
                self._in_order.update((test.index, test) for test, _ in candidates)
            else:
                self._group_by_fixtures(candidates)

    def _group_by_fixtures(self, candidates: list[Candidate]) -> None:
        grouped: dict[frozenset[str], list[Candidate]] = defaultdict(list)
        for test, need in candidates:
            grouped[test.fixtures].append((test, need))
        groups = [FixtureGroup(fixtures, members) for fixtures, members in grouped.items()]
        for group in groups:
            for fixture in group.fixtures:
                self._using[fixture].append(group)
        self._groups = {g.fixtures: g for g in sorted(groups, key=lambda g: -g.seconds)}

    def _planned(self, test: Test) -> Test | None:
        return test if test.index is not None else self._by_name.get(test.name)

    def take(self, test: Test, tenant: int) -> None:
        """Remove a test that a tenant has been granted or refused."""
        planned = self._planned(test)
        self._last_taken[tenant] = planned.index if planned else None
        if planned and self.left.pop(planned.index, None):
            self._in_order.pop(planned.index, None)
            if group := self._groups.get(planned.fixtures):
                del group.size_class_of[planned.index][planned.index]
                group.left -= 1
                if not group.left:
                    del self._groups[group.fixtures]
        for candidates in self._largest:
            while candidates and not self._is_ahead(*candidates[0]):
                candidates.popleft()

    def largest_needs(self) -> list[Need]:
        """The largest need still ahead, for each number and kind of cards."""
        return [candidates[0][1] for candidates in self._largest if candidates]

    def _is_ahead(self, test: Test, need: Need) -> bool:
        """Whether a need may still arise. A new test that has begun may yet grow to most of a card."""
        is_worst_case = need.source == "default" and need.fraction > 0
        return test.index in self.left or (
            is_worst_case and test.index in self._last_taken.values()
        )

    def offers(self, own: frozenset[str], others: frozenset[str]) -> list[Test]:
        """Pick a few tests for a worker, given the costly fixtures that it and others have built.

        A worker keeps to its fixtures while any test uses them, and builds one that another
        worker has only when nothing else is left. So each builds a fixture about once.
        """
        if self._in_order:
            return [next(iter(self._in_order.values()))]
        near = [group for name in sorted(own) for group in self._using.get(name, ()) if group.left]
        most = max((len(group.fixtures & own) for group in near), default=0)
        groups = (
            _few(dict.fromkeys(group for group in near if len(group.fixtures & own) == most))
            or _few(group for group in self._groups.values() if not group.fixtures & others)
            or _few(self._groups.values())
        )
        return [test for group in groups for test in _ends(group)]

    def after(self, test: Test, worker: int, workers: int) -> Iterator[Test]:
        """Yield the tests that the process which has just taken this one will probably want next.

        Each worker is given different ones, so that they do not take them from each other.
        """
        if not (planned := self._planned(test)):
            return
        if not self.call.dispatch:
            start = (planned.index or 0) + 1
            yield from map(self.left.__getitem__, takewhile(self.left.__contains__, count(start)))
        elif group := self._groups.get(planned.fixtures):
            tests = group.size_class_of[planned.index].values()
            yield from (other for other in tests if (other.index or 0) % workers == worker)


def _ends(group: FixtureGroup) -> Iterator[Test]:
    """Yield each size class's longest test, and its shortest, which may pass a reservation."""
    for (_, timed), tests in group.size_classes.items():
        yield from islice(tests.values(), 1)
        if timed and len(tests) > 1:
            yield next(reversed(tests.values()))


def _worst_case(candidate: Candidate) -> Candidate:
    """Assume that a test never seen needs nearly a whole card."""
    test, need = candidate
    if need.source == "default" and need.exclusive:
        return test, need._replace(fraction=NEW_SUITE_SHARE)
    return candidate


def _few(groups: Iterable[FixtureGroup]) -> list[FixtureGroup]:
    return list(islice(groups, GROUPS_OFFERED))


def _largest_first(candidates: list[Candidate], card_sizes: list[int]) -> list[deque[Candidate]]:
    """Sort tests by size, apart by the cards they fit, so one that cannot run hides none that can."""
    kinds: dict[object, list[Candidate]] = defaultdict(list)
    for test, need in candidates:
        too_small = bisect.bisect_left(card_sizes, need.bytes) if need.source == "declared" else 0
        if 0 < need.count <= len(card_sizes) - too_small:
            kinds[need.count, bool(need.fraction), too_small].append((test, need))
    return [deque(sorted(kind, key=_size, reverse=True)) for kind in kinds.values()]


def _seconds(candidate: Candidate) -> float:
    _, need = candidate
    return need.seconds or 0


def _size(candidate: Candidate) -> tuple[int, float]:
    _, need = candidate
    return max(need.bytes, need.total_bytes), need.fraction
