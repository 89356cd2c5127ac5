"""What a second run takes: the test is put back as it was, and is reported only once."""

from collections import Counter
from typing import Any

import pytest

from leased.client.compat import pluggy
from leased.client.compat.pytest import forget_run, function_and_instance, has_fixture_with_request

_BEFORE_TEARDOWN = ("setup", "subtest", "failed subtest", "call")
# Prefixes of modules: the only plugins that see a discarded run's report being made, and those
# that are not shown a stand-in, which they would change.
_REPORT_MAKERS = ("_pytest.", "leased.")
_NO_STAND_IN = ("leased.", "_pytest.unittest", "_pytest.skipping")


class SavedItem:
    """A copy of those parts of a test's item that a run uses up or adds to."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._property_count = len(item.user_properties)
        self._doctest = getattr(item, "dtest", None)
        self._doctest_names = dict(self._doctest.globs) if self._doctest else {}
        self._fields = function_and_instance(item)
        self._attributes = dict(getattr(self._fields.get("_instance"), "__dict__", {}))

    def restore(self) -> None:
        item = self._item
        forget_run(item)
        del item.user_properties[self._property_count :]
        vars(item).update(self._fields)
        if hasattr(instance := self._fields.get("_instance"), "__dict__"):
            vars(instance).clear()
            vars(instance).update(self._attributes)
        if self._doctest:
            self._doctest.globs = dict(self._doctest_names)


def kind_of(report: pytest.TestReport) -> str:
    """One of "setup", "call", "teardown", "subtest" and "failed subtest"."""
    if hasattr(report, "context"):
        return "failed subtest" if report.failed else "subtest"
    return str(report.when)


class ReportFilter:
    """Hides a discarded run's reports from all plugins, and a later run's that would repeat any.

    Taking over the run protocol would shut out the plugins that do so themselves. So this filters
    the hooks, and only from the moment when a run is discarded.
    """

    def __init__(self, config: pytest.Config, logged: Counter[str]) -> None:
        """`logged` goes on counting the test's reports that plugins have seen, by kind."""
        self._is_discarding = True
        self._logged = logged
        self._repeats = Counter[str]()  # how many of this run's next reports have been seen before
        self._dispatch = pluggy.dispatcher(config.pluginmanager)
        self.remove = pluggy.intercept(config.pluginmanager, self._filter)

    def start_discarding(self) -> None:
        self._is_discarding = True

    def stop_discarding(self) -> None:
        self._is_discarding = False
        self._repeats = Counter({kind: self._logged[kind] for kind in _BEFORE_TEARDOWN})

    def _filter(self, call: pluggy.Call) -> pluggy.Call | None:
        name, implementations, arguments = call
        if name == "pytest_runtest_logreport":
            report = arguments["report"]
            kind = kind_of(report)
            self._repeats[kind] -= 1
            repeats = self._repeats[kind] >= 0 and (report.passed or kind.endswith("subtest"))
            return None if self._is_discarding or repeats else call
        if name == "pytest_runtest_logstart":
            return None
        if not self._is_discarding:
            return call
        if name == "pytest_runtest_teardown":  # shared fixtures must stay
            return call._replace(arguments={**arguments, "nextitem": arguments["item"].parent})
        if name == "pytest_runtest_makereport":
            self._show_stand_in(call)
            own = [i for i in implementations if _module_of(i).startswith(_REPORT_MAKERS)]
            return call._replace(implementations=own)
        return None if name in ("pytest_runtest_logfinish", "pytest_exception_interact") else call

    def _show_stand_in(self, call: pluggy.Call) -> None:
        """Show the other plugins a phase that has passed, if a fixture could look for its report.

        Such a fixture reads, as it cleans up, the report that a hook has left on its item.
        """
        item, when = call.arguments["item"], call.arguments["call"].when
        if when != "teardown" and has_fixture_with_request(item):
            passed = pytest.CallInfo.from_call(lambda: None, when)
            others = [i for i in call.implementations if not _module_of(i).startswith(_NO_STAND_IN)]
            self._dispatch(pluggy.Call(call.hook, others, {"item": item, "call": passed}))


def _module_of(implementation: Any) -> str:
    return str(getattr(implementation.function, "__module__", ""))
