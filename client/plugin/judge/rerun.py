"""Running a test again, so that it finds itself as it was and is reported once."""

from collections import Counter
from typing import Any

import pytest

from leased.client.compat import pluggy
from leased.client.compat.pytest import forget_run, function_and_instance, has_fixture_with_request

_BEFORE_TEARDOWN = ("setup", "subtest", "call")
_MAKE_REPORTS = ("_pytest.", "leased.")  # the only plugins that see a discarded run's
_SKIPPED = ("leased.", "_pytest.unittest", "_pytest.skipping")  # they would change a stand-in


class AsFound:
    """What a run uses up of its test, or adds to it."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._properties = item, len(item.user_properties)
        self._doctest = getattr(item, "dtest", None)
        self._doctest_names = dict(self._doctest.globs) if self._doctest else {}
        self._fields = function_and_instance(item)
        self._attributes = dict(getattr(self._fields.get("_instance"), "__dict__", {}))

    def restore(self) -> None:
        item = self._item
        forget_run(item)
        del item.user_properties[self._properties :]
        vars(item).update(self._fields)
        if hasattr(instance := self._fields.get("_instance"), "__dict__"):
            vars(instance).clear()
            vars(instance).update(self._attributes)
        if self._doctest:
            self._doctest.globs = dict(self._doctest_names)


def kind_of(report: pytest.TestReport) -> str:
    return "subtest" if hasattr(report, "context") else str(report.when)


class Mute:
    """Keeps a discarded run's reports from all plugins, and a later run's from repeating any.

    Taking over the run protocol would shut out the plugins that do so themselves. So this filters
    the hooks, and only from the moment when a run is discarded.
    """

    def __init__(self, config: pytest.Config, reported: Counter[str]) -> None:
        self.discarding = True
        self._reported, self._repeats = reported, Counter[str]()
        self._dispatch = pluggy.dispatcher(config.pluginmanager)
        self.end = pluggy.intercept(config.pluginmanager, self._filter)

    def discard(self) -> None:
        self.discarding = True

    def resume(self) -> None:
        self.discarding = False
        self._repeats = Counter({kind: self._reported[kind] for kind in _BEFORE_TEARDOWN})

    def _filter(self, call: pluggy.Call) -> pluggy.Call | None:
        name, implementations, arguments = call
        if name == "pytest_runtest_logreport":
            report = arguments["report"]
            kind = kind_of(report)
            self._repeats[kind] -= 1
            repeats = self._repeats[kind] >= 0 and (report.passed or kind == "subtest")
            return None if self.discarding or repeats else call
        if name == "pytest_runtest_logstart":
            return None
        if not self.discarding:
            return call
        if name == "pytest_runtest_teardown":  # wide fixtures must go on
            return call._replace(arguments={**arguments, "nextitem": arguments["item"].parent})
        if name == "pytest_runtest_makereport":
            self._show_stand_in(call)
            own = [i for i in implementations if _module_of(i).startswith(_MAKE_REPORTS)]
            return call._replace(implementations=own)
        return None if name in ("pytest_runtest_logfinish", "pytest_exception_interact") else call

    def _show_stand_in(self, call: pluggy.Call) -> None:
        """A fixture may read the report that a hook has left on its item, as it cleans up.

        So where one can, the other plugins are shown a phase that has passed.
        """
        item, when = call.arguments["item"], call.arguments["call"].when
        if when != "teardown" and has_fixture_with_request(item):
            passed = pytest.CallInfo.from_call(lambda: None, when)
            others = [i for i in call.implementations if not _module_of(i).startswith(_SKIPPED)]
            self._dispatch(pluggy.Call(call.hook, others, {"item": item, "call": passed}))


def _module_of(implementation: Any) -> str:
    return str(getattr(implementation.function, "__module__", ""))
