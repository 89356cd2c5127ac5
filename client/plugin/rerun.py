"""A test that failed for lack of GPU memory runs again with more, and is reported once."""

import re
import sys
from collections import Counter
from typing import Any

import pytest

from leased.client.connection import Message
from leased.errors import BadInput
from leased.units import parse_size

MAX_RUNS = 3  # under its lease; with a card to itself; and, rarely, with no other job on the card

_OUT_OF_MEMORY = re.compile(
    r"(cuda|gpu|device)\W.{0,80}out[ _]of[ _]memory|out[ _]of[ _]memory.{0,80}\b(cuda|gpu)"
    r"|OutOfMemoryError|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED: out of memory",
    re.I,
)
_TOO_LITTLE_FREE = re.compile(
    r"(insufficient|not enough) .{0,20}(cuda|gpu|device|free).{0,20} memory", re.I
)
_TAIL_CHARACTERS = 100_000
_BEFORE_TEARDOWN = ("setup", "subtest", "call")


def failure_text(report: pytest.TestReport, call: pytest.CallInfo[None], with_output: bool) -> str:
    """The exceptions, and what children printed. Not the traceback, which quotes the source."""
    parts = [content[-_TAIL_CHARACTERS:] for _, content in report.sections if with_output]
    error, seen = call.excinfo.value if call.excinfo else None, set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        try:
            parts += [f"{type(error).__name__}: {error}", str(getattr(error, "stderr", ""))]
        except Exception:
            parts.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    return "\n".join(part[-_TAIL_CHARACTERS:] for part in parts)


def ran_out(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def found_too_little(text: str) -> bool:
    """Some suites look at the card's free memory, and skip."""
    return bool(_TOO_LITTLE_FREE.search(text))


def refused_bytes(text: str) -> int:
    found = re.findall(r"Tried to allocate (?:more than )?([\d.]+ ?[KMGTE]i?B)", text)
    try:
        return parse_size(found[-1]).bytes if found else 0
    except BadInput:  # exabytes
        return 2**60


def larger_demand(grant: Message, run: int, least_bytes: int, strayed: bool) -> Message | None:
    """The demand for the next run. None if this one had all that it would have alone."""
    if run >= MAX_RUNS or (grant["alone"] and not strayed):
        return None
    demand: Message = {"exclusive": True, "memory_bytes": least_bytes}
    demand.update({"all_cards": True} if strayed else {"count": len(grant["cards"]) or 1})
    if grant["exclusive"] and not strayed:
        demand["alone"] = run == MAX_RUNS - 1 or least_bytes <= grant["memory_bytes"]
    return demand


class AsFound:
    """What a run uses up of its test, or adds to it."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._properties = item, len(item.user_properties)
        self._doctest = getattr(item, "dtest", None)
        self._doctest_names = dict(self._doctest.globs) if self._doctest else {}

    def restore(self) -> None:
        item = self._item
        item._report_sections.clear()
        if key := getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None):
            failed: dict[object, int] = item.config.stash.get(key, {})
            for name in (item.nodeid, getattr(item, "id", None)):
                failed.pop(name, None)
        del item.user_properties[self._properties :]
        if owner := getattr(item, "cls", None):  # a new instance, as for any other test
            vars(item).pop("_instance", None)
            vars(item)["_obj"] = None
            _allow_another_instance(getattr(owner, getattr(item, "originalname", ""), None))
        if self._doctest:
            self._doctest.globs = dict(self._doctest_names)


def _allow_another_instance(method: Any) -> None:
    """Hypothesis fails a method that it sees on two instances, unless told to expect that."""
    settings = getattr(method, "_hypothesis_internal_use_settings", None)
    checks = getattr(sys.modules.get("hypothesis"), "HealthCheck", None)
    if settings and (check := getattr(checks, "differing_executors", None)):
        suppressed = {check, *settings.suppress_health_check}
        vars(method)["_hypothesis_internal_use_settings"] = type(settings)(
            settings, suppress_health_check=suppressed
        )


def kind_of(report: pytest.TestReport) -> str:
    return "subtest" if hasattr(report, "context") else str(report.when)


class Mute:
    """Keeps a discarded run's reports from all plugins, and a later run's from repeating any.

    pluggy has no way for a wrapper to stop a hook, and taking over the run protocol would shut out
    the plugins that do so themselves. So this stands in front of pluggy's dispatcher, and only
    from the moment when a run is discarded.
    """

    def __init__(self, config: pytest.Config, reported: Counter[str]) -> None:
        self.discarding = True
        self._reported, self._repeats = reported, Counter[str]()
        self._manager = vars(config.pluginmanager)
        self._dispatch = self._manager["_inner_hookexec"]
        self._manager["_inner_hookexec"] = self._filter

    def resume(self) -> None:
        self.discarding = False
        self._repeats = Counter({kind: self._reported[kind] for kind in _BEFORE_TEARDOWN})

    def end(self) -> None:
        self._manager["_inner_hookexec"] = self._dispatch

    def _filter(self, name: str, methods: Any, arguments: Any, first_result: bool) -> Any:
        if name == "pytest_runtest_logreport":
            report = arguments["report"]
            kind = kind_of(report)
            self._repeats[kind] -= 1
            repeats = self._repeats[kind] >= 0 and (report.passed or kind == "subtest")
            if self.discarding or repeats:
                return []
        elif name == "pytest_runtest_teardown" and self.discarding:  # wide fixtures must go on
            arguments = {**arguments, "nextitem": arguments["item"].parent}
        elif name == "pytest_runtest_logstart" or (
            self.discarding and name in ("pytest_runtest_logfinish", "pytest_exception_interact")
        ):
            return []
        return self._dispatch(name, methods, arguments, first_result)
