"""Other projects' ways of saying what a test needs: their markers, and the reasons of skips."""

import contextlib
import functools
import re
import unittest
from collections.abc import Callable
from typing import Any

import pytest

from leased.client.demand import demand_of
from leased.protocol import Demand
from leased.terms import MAX_CARDS

_NUMBERS = {"two": 2, "three": 3, "four": 4, "eight": 8, "multiple": 2}
_N = rf"(\d\d?|{'|'.join(_NUMBERS)})\+?(?: or more)?"
_GPUS = r"(?:(?:cuda |nvidia )?gpus|(?:cuda|gpu) devices)"
_COUNT_IN_REASON = re.compile(
    rf"(?:at least|requires?|needs?) ?{_N} {_GPUS}|(?<!than )\b{_N} {_GPUS} (?:are )?(?:required|needed)"
)
_REASON = "_leased_reason"  # the attribute that holds a unittest decorator's reason
_reasons_noted: list[str] = []


def of_mark(mark: pytest.Mark, cards: int) -> Demand:
    """What another project's marker says, on a host with so many cards. Most say nothing."""
    first: Any = mark.args[0] if mark.args else None
    if numbered := re.fullmatch(r"gpu_(\d\d?)", mark.name):
        return Demand(count=int(numbered[1]))
    if mark.name == "distributed" and type(mark.kwargs.get("num_gpus")) is int:
        return demand_of(count=mark.kwargs["num_gpus"])
    if mark.name == "profiled_vram_gib" and type(first) in (int, float) and first > 0:
        return demand_of(memory=f"{first:f}GiB")
    if mark.name == "serial" and first is not False:
        return Demand(exclusive=True, if_used=True)  # suites mark CPU tests with it too
    if mark.name == "skipif":
        # If the condition lets the test run here, the cards that are here will do.
        return of_reason(mark.kwargs.get("reason"), MAX_CARDS if first is True else cards)
    return Demand()


def of_reason(reason: object, most_cards: int) -> Demand:
    """The count of cards in a skip's reason, such as "requires 2 GPUs", if that is several."""
    count = min(_count_in(reason), most_cards)
    return Demand(count=count) if count > 1 else Demand()


def _count_in(reason: object) -> int:
    found = _COUNT_IN_REASON.search(" ".join(str(reason).lower().split()))
    number = (found[1] or found[2]) if found else "0"
    return _NUMBERS.get(number) or int(number)


def unittest_reason(item: pytest.Item) -> object:
    """The reason that `note_unittest_reasons` has left on the test's function, or else its class."""
    if not _reasons_noted:
        return None
    owner = getattr(item.parent, "obj", None)
    function = getattr(owner, getattr(item, "originalname", ""), None)
    return getattr(function, _REASON, None) or (
        isinstance(owner, type) and getattr(owner, _REASON, None)
    )


def note_unittest_reasons() -> Callable[[], None]:
    """Have unittest's skip decorators leave their reason on the test, if that names a count.

    One that lets its test run would leave no trace. Returns the function that undoes this.
    """
    originals = {name: getattr(unittest, name) for name in ("skipIf", "skipUnless")}

    def noting(original: Callable[[object, str], Any]) -> Any:
        @functools.wraps(original)
        def skip(condition: object, reason: str) -> Any:
            decorate = original(condition, reason)
            return functools.partial(note, decorate, reason) if _count_in(reason) else decorate

        return skip

    def note(decorate: Any, reason: str, test: Any) -> Any:
        with contextlib.suppress(AttributeError, TypeError):
            setattr(test, _REASON, reason)
            _reasons_noted.append(reason)
        return decorate(test)

    vars(unittest).update({name: noting(original) for name, original in originals.items()})
    return lambda: vars(unittest).update(originals)
