"""Fixtures that outlive a test: which ones a test uses, what they hold, and ending them early."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import pytest

from leased.client.connection import Message
from leased.client.meter import SMALL_BYTES, Meter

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


class WideFixtures:
    def __init__(self, meter: Meter, measure_other: Callable[[], Counter[str]]) -> None:
        self._meter, self._measure_other = meter, measure_other
        self.live: dict[object, Live] = {}
        self._wide: dict[tuple[object, int], tuple[list[Any], frozenset[str] | None]] = {}

    def used_by(self, item: pytest.Item) -> frozenset[str]:
        """Names that are equal exactly when two tests would share the instance."""
        info = getattr(item, "_fixtureinfo", None)
        if info is None:
            return frozenset()
        key = item.parent, id(info)
        if key not in self._wide:
            wide = [
                defs[-1] for defs in info.name2fixturedefs.values() if defs[-1].scope != "function"
            ]
            given = getattr(getattr(item, "callspec", None), "indices", {})
            varies = any(definition.argname in given for definition in wide)
            self._wide[key] = wide, None if varies else frozenset(_name(d, item) for d in wide)
        wide, names = self._wide[key]
        return frozenset(_name(definition, item) for definition in wide) if names is None else names

    def among(self, names: Iterable[str]) -> list[Live]:
        return [live for live in self.live.values() if live.name in names]

    def as_messages(self) -> list[Message]:
        return [{"name": f.name, "bytes": f.total, "costly": f.costly} for f in self.live.values()]

    def allocated_bytes(self) -> int:
        return sum(live.allocated.total() for live in self.live.values())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: Any
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        known = set(self.live)
        allocated, other, began_at = (
            self._meter.allocated(),
            self._measure_other(),
            time.perf_counter(),
        )
        value = yield
        slow = time.perf_counter() - began_at > COSTLY_SECONDS
        nested = [live for key, live in self.live.items() if key not in known]  # getfixturevalue
        allocated = self._meter.allocated() - allocated
        total = allocated + (self._measure_other() - other)
        for live in nested:
            allocated, total = allocated - live.allocated, total - live.total
        for_session = fixturedef.scope == "session"
        can_end = not for_session or hasattr(request, "param")
        costly = can_end and (slow or total.total() > SMALL_BYTES)
        name = _name(fixturedef, request._pyfuncitem)
        self.live[fixturedef] = Live(
            name, fixturedef.argname, allocated, total, costly, for_session
        )
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self.live.pop(fixturedef, None)

    def shed(self, blamed: pytest.Item) -> None:
        """Tear down whatever holds memory. pytest builds it again for the next test that needs it."""
        holders = [live for live in self.live.values() if live.total] or self.live.values()
        tear_down(blamed, None if any(live.for_session for live in holders) else blamed.session)


def on_each_card(fixtures: Iterable[Live], field: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for live in fixtures:
        total += getattr(live, field)
    return total


def _name(definition: Any, item: pytest.Item) -> str:
    kind = _SCOPE_NODES.get(definition.scope)
    node = item.getparent(kind) if kind else None
    variant = getattr(getattr(item, "callspec", None), "indices", {}).get(definition.argname, "")
    return ascii(f"{definition.argname}[{variant}]@{node.nodeid if node else ''}")[1:-1]


def tear_down(blamed: pytest.Item, keep: Any) -> None:
    """Between tests, end the scopes that `keep` is not in. An error is reported against `blamed`."""
    state = blamed.session._setupstate
    needed = keep.listchain() if keep else []
    if all(node in needed for node in state.stack):
        return
    capture = blamed.config.pluginmanager.getplugin("capturemanager")
    with capture.item_capture("teardown", blamed) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(keep), "teardown", KeyboardInterrupt
        )
    if call.excinfo:
        report = pytest.TestReport.from_item_and_call(blamed, call)
        blamed.ihook.pytest_runtest_logreport(report=report)
