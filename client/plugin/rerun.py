"""A test that failed for lack of GPU memory runs again with more, and is reported once."""

import re
from collections import Counter

import pytest

from leased.client.compat import pluggy
from leased.client.compat.hypothesis import allow_another_instance
from leased.client.compat.pytest import forget_run
from leased.errors import BadInput
from leased.protocol import Demand, Grant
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
    found = re.findall(
        r"(?:Tried to allocate (?:more than )?|Requested +: )([\d.]+ ?[KMGTE]i?B)", text
    )
    try:
        return parse_size(found[-1]).bytes if found else 0
    except BadInput:  # exabytes
        return 2**60


def larger_demand(grant: Grant, run: int, least_bytes: int, cards: int) -> Demand | None:
    """The demand for the next run. None if this one had all that it would have alone."""
    strayed = cards > max(len(grant.cards), 1)
    if run >= MAX_RUNS or (grant.alone and not strayed):
        return None
    if strayed:  # most such tests want two cards, and need not wait for a whole host to empty
        last = run == MAX_RUNS - 1
        return Demand(exclusive=True, memory_bytes=least_bytes, count=cards, all_cards=last)
    alone = grant.exclusive and (run == MAX_RUNS - 1 or least_bytes <= grant.memory_bytes)
    return Demand(
        exclusive=True, memory_bytes=least_bytes, count=len(grant.cards) or 1, alone=alone
    )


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
