"""Fixtures that outlive a test: which ones a test uses, what they hold, and ending them early."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import pytest

from leased.client import compat
from leased.client.compat import pytest as private
from leased.client.footprint import SMALL_BYTES, Footprint
from leased.client.plugin.shield import shielded
from leased.client.unmocked import perf_counter
from leased.protocol import Fixture

__tracebackhide__ = True
COSTLY_SECONDS = 0.02
_SCOPE_NODES: dict[str, Any] = {
    "class": pytest.Class,
    "module": pytest.Module,
    "package": pytest.Package,
}


class Live(NamedTuple):
    name: str
    argname: str
    allocated: Counter[str]  # by PyTorch, on each card
    total: Counter[str]
    costly: bool
    for_session: bool
    request: Any


@shielded
class WideFixtures:
    def __init__(self, footprint: Footprint, sample: Callable[[], Counter[str]]) -> None:
        self._footprint, self._sample = footprint, sample
        self.live: dict[Any, Live] = {}
        self.failed: dict[Any, Any] = {}  # their requests. pytest would repeat each one's error
        self._lost: dict[str, bool] = {}  # those that were shed, and whether a test has told of it
        self._wide: dict[tuple[object, int], tuple[list[Any], frozenset[str] | None]] = {}

    def used_by(self, item: pytest.Item) -> frozenset[str]:
        """Names that are equal exactly when two tests would share the instance."""
        info = private.fixture_info(item)
        if info is None:
            return frozenset()
        key = item.parent, id(info)
        if key not in self._wide:
            wide = [found for found in private.definitions_in(info) if found.scope != "function"]
            given = getattr(getattr(item, "callspec", None), "indices", {})
            varies = any(definition.argname in given for definition in wide)
            self._wide[key] = wide, None if varies else frozenset(_name(d, item) for d in wide)
        wide, names = self._wide[key]
        return frozenset(_name(definition, item) for definition in wide) if names is None else names

    def among(self, names: Iterable[str]) -> list[Live]:
        return [live for live in self.live.values() if live.name in names]

    def as_messages(self) -> list[Fixture]:
        return [Fixture(name=f.name, bytes=f.total, costly=f.costly) for f in self.live.values()]

    def allocated_bytes(self) -> int:
        return sum(live.allocated.total() for live in self.live.values())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or not compat.works(compat.Feature.FIXTURES):
            return (yield)
        known = set(self.live)
        allocated_before, total_before = self._in_use()
        began_at = perf_counter()
        try:
            value = yield
        except BaseException:
            self.failed[fixturedef] = request
            raise
        slow = perf_counter() - began_at > COSTLY_SECONDS
        nested = [live for key, live in self.live.items() if key not in known]  # getfixturevalue
        allocated, total = self._in_use()
        allocated, total = allocated - allocated_before, total - total_before
        for live in nested:
            allocated, total = allocated - live.allocated, total - live.total
        for_session = fixturedef.scope == "session"
        can_end = not for_session or hasattr(request, "param")
        costly = can_end and (slow or total.total() > SMALL_BYTES)
        name = _name(fixturedef, private.requester(request))
        self.live[fixturedef] = Live(
            name, fixturedef.argname, allocated, total, costly, for_session, request
        )
        return value

    def _in_use(self) -> tuple[Counter[str], Counter[str]]:
        allocated, total = self._footprint.in_use()
        return allocated, total | self._sample()

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self.live.pop(fixturedef, None)

    def end_outdated(self, item: pytest.Item) -> bool:
        """End those that hold memory and that `item` needs with another parameter.

        pytest would do so in the test's setup, where they would hide the test's own size.
        """
        given = getattr(getattr(item, "callspec", None), "params", {})
        outdated = {
            definition: live.request
            for definition, live in self.live.items()
            if live.argname in given
            and not _is_same(given[live.argname], getattr(live.request, "param", None))
        }
        if not (outdated and any(live.total for live in self.live.values())):
            return False
        self._end(item, outdated)
        return True

    def end_failed(self, item: pytest.Item) -> bool:
        """So that they are tried again. Those that were built stay as they are."""
        broken = next((node for node, failed in private.open_scopes(item).items() if failed), None)
        self._end(item, self.failed)
        if broken:
            self.leave_scopes(item, keep=broken.parent)
        return bool(self.failed or broken)

    def shed(self, blamed: pytest.Item) -> str:
        """End those that hold memory, and later ones, which may refer to them.

        pytest builds them again for the next test that needs them. Returns what to tell of it.
        """
        holders = [live for live in self.live.values() if live.total] or list(self.live.values())
        later = itertools.dropwhile(lambda pair: pair[1] is not holders[0], self.live.items())
        for_session = any(live.for_session for live in holders)
        ending = {d: live for d, live in later if for_session or not live.for_session}
        self._end(blamed, {definition: live.request for definition, live in ending.items()})
        self._lost.update(dict.fromkeys((live.argname for live in ending.values()), False))
        return _loss(live.argname for live in ending.values())

    def take_news(self) -> list[str]:
        """Of the fixtures that have been shed since this was last called."""
        untold = [name for name, is_told in self._lost.items() if not is_told]
        self._lost.update(dict.fromkeys(untold, True))
        return [_loss(untold)] if untold else []

    def note_on_losses(self) -> str:
        """For a test that has failed. It may have needed what an earlier one left in a fixture."""
        return _loss(self._lost) if self._lost else ""

    def end_before(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Whether any ends in the teardown between these two tests."""
        if nextitem and nextitem.parent is item.parent:
            return False
        needed = nextitem.listchain() if nextitem else []
        return any(live.request.node not in needed for live in self.live.values())

    def leave_scopes(self, blamed: pytest.Item, keep: Any) -> None:
        """End the scopes that `keep` is not in."""
        needed = keep.listchain() if keep else []
        if any(node not in needed for node in private.open_scopes(blamed)):
            self._between_tests(blamed, lambda: private.end_scopes(blamed, keep))

    def _end(self, blamed: pytest.Item, requests: dict[Any, Any]) -> None:
        for definition, request in reversed(requests.items()):
            self._between_tests(blamed, functools.partial(private.end_fixture, definition, request))

    def _between_tests(self, blamed: pytest.Item, finish: Callable[[], None]) -> None:
        """An error is reported against `blamed`. The last test's cap is not the fixture's."""
        self._footprint.lift_cap()
        with private.capturing_teardown(blamed):
            call = pytest.CallInfo.from_call(finish, "teardown", KeyboardInterrupt)
        if call.excinfo:
            report = pytest.TestReport.from_item_and_call(blamed, call)
            blamed.ihook.pytest_runtest_logreport(report=report)


def _loss(names: Iterable[str]) -> str:
    return (
        f"tore down {', '.join(names) or 'no fixture'}, since a test that waited for the memory "
        "would otherwise have failed. What earlier tests had left there is lost."
    )


def on_each_card(fixtures: Iterable[Live], field: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for live in fixtures:
        total += getattr(live, field)
    return total


def _name(definition: Any, item: pytest.Item) -> str:
    kind = _SCOPE_NODES.get(definition.scope)
    node = item.getparent(kind) if kind else None
    callspec = getattr(item, "callspec", None)
    variant = ""
    if callspec and definition.argname in callspec.params:
        value = callspec.params[definition.argname]
        plain = type(value) in (str, int, float, bool)
        variant = repr(value)[:80] if plain else f"#{callspec.indices[definition.argname]}"
    return ascii(f"{definition.argname}[{variant}]@{node.nodeid if node else ''}")[1:-1]


def _is_same(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # arrays
        return one is other
