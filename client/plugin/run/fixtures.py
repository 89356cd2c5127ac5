"""Shared fixtures, of any scope but a function's: who uses them, what they hold, and their end."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterable
from typing import Any, NamedTuple

import pytest

from leased.client import compat
from leased.client.compat import pytest as private
from leased.client.footprint import SMALL_BYTES, Footprint
from leased.client.plugin import bugs
from leased.client.unmocked import perf_counter
from leased.protocol import Fixture

__tracebackhide__ = True
# A fixture that took longer to build is costly, so the daemon keeps its tests on one worker.
# Building a quicker one on each worker costs less than that loss of choice.
COSTLY_SECONDS = 0.02
PARAMETER_CHARACTERS = 80  # in a fixture's name, which each request and plan carries
_REFUSED_IN_TEARDOWN = (
    "leased: a fixture's teardown was refused memory, and cannot run again. The log has the cause."
)
_SCOPE_NODES: dict[str, Any] = {
    "class": pytest.Class,
    "module": pytest.Module,
    "package": pytest.Package,
}


class LiveFixture(NamedTuple):
    """A shared fixture that has been built and not yet torn down."""

    name: str  # with its parameter and the node of its scope
    argname: str
    allocated: Counter[str]  # by PyTorch, on each card
    total: Counter[str]  # by any library, on each card
    child_contexts: int  # of the servers that it has started
    costly: bool
    for_session: bool
    request: Any


@bugs.caught_in_hooks
class SharedFixtures:
    """Measures each shared fixture as it is built, and can tear one down before pytest would."""

    def __init__(self, footprint: Footprint, sample: Callable[[], Counter[str]]) -> None:
        """`sample` gives what NVML shows on each card, where the meter may miss some."""
        self._footprint, self._sample = footprint, sample
        self.live: dict[Any, LiveFixture] = {}  # by definition, the oldest first
        # The request of each definition whose setup has raised, or has had to do with less memory.
        self._failed: dict[Any, Any] = {}
        self._older: set[Any] = set()  # the definitions that were live when the latest run began
        self._lost: dict[str, bool] = {}  # those that were shed, and whether that has been reported
        # For each test function: its shared fixtures, and their names unless a parameter alters any.
        self._by_function: dict[tuple[object, int], tuple[list[Any], frozenset[str] | None]] = {}

    def used_by(self, item: pytest.Item) -> frozenset[str]:
        """Name a test's shared fixtures. Names are equal exactly where tests share the instance."""
        info = private.fixture_info(item)
        if info is None:
            return frozenset()
        key = item.parent, id(info)
        if key not in self._by_function:
            shared = [found for found in private.definitions_in(info) if found.scope != "function"]
            given = getattr(getattr(item, "callspec", None), "indices", {})
            varies = any(definition.argname in given for definition in shared)
            self._by_function[key] = shared, None if varies else _names(shared, item)
        shared, names = self._by_function[key]
        return _names(shared, item) if names is None else names

    def named(self, names: Iterable[str]) -> list[LiveFixture]:
        return [live for live in self.live.values() if live.name in names]

    def as_messages(self) -> list[Fixture]:
        return [Fixture(name=f.name, bytes=f.total, costly=f.costly) for f in self.live.values()]

    def allocated_bytes(self) -> int:
        return sum(live.allocated.total() for live in self.live.values())

    def begin_run(self) -> None:
        self._failed.clear()
        self._older = set(self.live)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or not compat.works(compat.Feature.FIXTURES):
            return (yield)
        known = set(self.live)
        allocated_before, total_before = self._measure()
        children_before = self._footprint.child_contexts()
        began_at = perf_counter()
        try:
            value = yield
        except BaseException:
            self._failed[fixturedef] = request
            raise
        slow = perf_counter() - began_at > COSTLY_SECONDS
        if self._footprint.may_have_lacked():
            self._failed[fixturedef] = request
        children = self._footprint.child_contexts() - children_before
        nested = [live for key, live in self.live.items() if key not in known]  # getfixturevalue
        allocated, total = self._measure()
        allocated, total = allocated - allocated_before, total - total_before
        for live in nested:
            allocated, total = allocated - live.allocated, total - live.total
            children -= live.child_contexts
        for_session = fixturedef.scope == "session"
        can_end = not for_session or hasattr(request, "param")
        costly = can_end and (slow or total.total() > SMALL_BYTES)
        name = _name(fixturedef, private.requester(request))
        self.live[fixturedef] = LiveFixture(
            name=name,
            argname=fixturedef.argname,
            allocated=allocated,
            total=total,
            child_contexts=max(children, 0),
            costly=costly,
            for_session=for_session,
            request=request,
        )
        return value

    def _measure(self) -> tuple[Counter[str], Counter[str]]:
        """Return what the process holds on each card, in PyTorch and in all."""
        allocated, total = self._footprint.measure_in_use()
        return allocated, total | self._sample()

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self.live.pop(fixturedef, None)

    def end_outdated(self, item: pytest.Item) -> bool:
        """End the fixtures that `item` needs with another parameter. Returns whether any ended.

        pytest would do so in the test's setup, where their memory would hide the test's own size.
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
        """End the fixtures and scopes that a discarded run has spoiled. Returns whether any ended.

        A second run would otherwise meet their errors again, or a server that has died. The rest stay.
        A teardown's error is discarded with the run, unless earlier tests have used that fixture.
        """
        servers = {d: live for d, live in self.live.items() if live.child_contexts}
        if sum(live.child_contexts for live in servers.values()) > self._footprint.child_contexts():
            self._failed.update({definition: live.request for definition, live in servers.items()})
        broken = next((node for node, failed in private.open_scopes(item).items() if failed), None)
        self._end(item, self._failed, discarded=self._failed.keys() - self._older)
        if broken:
            self.leave_scopes(item, keep=broken.parent)
        return bool(self._failed or broken)

    def shed(self, blamed: pytest.Item) -> str:
        """End the fixtures that hold memory, and later ones, which may refer to them.

        pytest builds them again for the next test that needs them. Returns a line for the log.
        """
        holders = [live for live in self.live.values() if live.total] or list(self.live.values())
        later = itertools.dropwhile(lambda pair: pair[1] is not holders[0], self.live.items())
        for_session = any(live.for_session for live in holders)
        ending = {d: live for d, live in later if for_session or not live.for_session}
        self._end(blamed, {definition: live.request for definition, live in ending.items()})
        self._lost.update(dict.fromkeys((live.argname for live in ending.values()), False))
        return _loss(live.argname for live in ending.values())

    def take_new_losses(self) -> list[str]:
        """Return a line on the fixtures that have been shed since the last call, if any were."""
        new = [name for name, is_reported in self._lost.items() if not is_reported]
        self._lost.update(dict.fromkeys(new, True))
        return [_loss(new)] if new else []

    def all_losses(self) -> str:
        """A line on all that were shed, for a failed test. It may have needed what was in one."""
        return _loss(self._lost) if self._lost else ""

    def any_ends_between(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        if nextitem and nextitem.parent is item.parent:
            return False
        needed = nextitem.listchain() if nextitem else []
        return any(live.request.node not in needed for live in self.live.values())

    def leave_scopes(self, blamed: pytest.Item, keep: Any) -> None:
        """End the scopes that `keep` is not in."""
        needed = keep.listchain() if keep else []
        if any(node not in needed for node in private.open_scopes(blamed)):
            self._between_tests(blamed, lambda: private.end_scopes(blamed, keep))

    def _end(
        self, blamed: pytest.Item, requests: dict[Any, Any], discarded: Container[Any] = ()
    ) -> None:
        """End these fixtures, the newest first. The errors of those in `discarded` do not count."""
        for definition, request in reversed(requests.items()):
            finish = functools.partial(private.end_fixture, definition, request)
            self._between_tests(blamed, finish, counts=definition not in discarded)

    def _between_tests(
        self, blamed: pytest.Item, finish: Callable[[], None], counts: bool = True
    ) -> None:
        """Run a teardown outside any test, and report an error in it against `blamed`."""
        footprint = self._footprint
        footprint.lift_cap()  # the last test's cap is not the fixture's
        was_denied = footprint.was_denied()

        def finish_unharmed() -> None:
            finish()
            if footprint.was_denied() and not was_denied:  # it has caught the error
                pytest.fail(_REFUSED_IN_TEARDOWN, pytrace=False)

        with private.capturing_teardown(blamed):
            call = private.run_as_teardown(blamed, finish_unharmed)
        if call.excinfo and counts:
            report = pytest.TestReport.from_item_and_call(blamed, call)
            blamed.ihook.pytest_runtest_logreport(report=report)


def _loss(names: Iterable[str]) -> str:
    return (
        f"tore down {', '.join(names) or 'no fixture'}, since a test that waited for the memory "
        "would otherwise have failed. What earlier tests had left there is lost."
    )


def held_by(fixtures: Iterable[LiveFixture]) -> Counter[str]:
    """The bytes that these fixtures hold on each card."""
    return sum((live.total for live in fixtures), Counter())


def allocated_by(fixtures: Iterable[LiveFixture]) -> Counter[str]:
    """As `held_by`, but only what PyTorch has allocated."""
    return sum((live.allocated for live in fixtures), Counter())


def _names(definitions: Iterable[Any], item: pytest.Item) -> frozenset[str]:
    return frozenset(_name(definition, item) for definition in definitions)


def _name(definition: Any, item: pytest.Item) -> str:
    """Name the instance of a fixture that `item` gets, as in `model['small']@tests/test_a.py`."""
    kind = _SCOPE_NODES.get(definition.scope)
    node = item.getparent(kind) if kind else None
    callspec = getattr(item, "callspec", None)
    variant = ""
    if callspec and definition.argname in callspec.params:
        value = callspec.params[definition.argname]
        if type(value) in (str, int, float, bool):
            variant = repr(value)[:PARAMETER_CHARACTERS]
        else:  # its repr may differ from worker to worker
            variant = f"#{callspec.indices[definition.argname]}"
    return ascii(f"{definition.argname}[{variant}]@{node.nodeid if node else ''}")[1:-1]


def _is_same(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # arrays
        return one is other
