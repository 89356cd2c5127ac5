"""Running a test again, so that it finds itself as it was and is reported once."""

from collections import Counter

import pytest

from leased.client.compat import pluggy
from leased.client.compat.hypothesis import allow_another_instance
from leased.client.compat.pytest import forget_run

_BEFORE_TEARDOWN = ("setup", "subtest", "call")


class AsFound:
    """What a run uses up of its test, or adds to it."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._properties = item, len(item.user_properties)
        self._doctest = getattr(item, "dtest", None)
        self._doctest_names = dict(self._doctest.globs) if self._doctest else {}

    def restore(self) -> None:
        item = self._item
        forget_run(item)
        del item.user_properties[self._properties :]
        allow_another_instance(
            getattr(getattr(item, "cls", None), getattr(item, "originalname", ""), None)
        )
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
        self.end = pluggy.intercept(config.pluginmanager, self._filter)

    def discard(self) -> None:
        self.discarding = True

    def resume(self) -> None:
        self.discarding = False
        self._repeats = Counter({kind: self._reported[kind] for kind in _BEFORE_TEARDOWN})

    def _filter(self, name: str, arguments: pluggy.Arguments) -> pluggy.Arguments | None:
        if name == "pytest_runtest_logreport":
            report = arguments["report"]
            kind = kind_of(report)
            self._repeats[kind] -= 1
            repeats = self._repeats[kind] >= 0 and (report.passed or kind == "subtest")
            if self.discarding or repeats:
                return None
        elif name == "pytest_runtest_teardown" and self.discarding:  # wide fixtures must go on
            arguments = {**arguments, "nextitem": arguments["item"].parent}
        elif name == "pytest_runtest_logstart" or (
            self.discarding and name in ("pytest_runtest_logfinish", "pytest_exception_interact")
        ):
            return None
        return arguments
