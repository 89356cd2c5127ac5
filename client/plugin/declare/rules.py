"""`leased_rules`: a node id pattern and a size on each line. The first that matches counts."""

import re

import pytest

from leased.client.demand import demand_of
from leased.client.plugin import options
from leased.defaults import WORDS
from leased.errors import BadInput
from leased.protocol import Demand
from leased.structs import changed
from leased.text import name_pattern

# The size is the last word, or the last two if a space parts a number from its unit.
_RULE = re.compile(
    r"(?P<pattern>.+?)(?:\s+[=:]?|=)\s*(?:(?P<count>\d+)\s*x\s*)?(?P<size>[\d.,]+\s*[a-z%]*|\S+)",
    re.I,
)
_FORM = "write a pattern and then a size, as in `tests/test_big.py::* 20GiB`"

Rule = tuple[re.Pattern[str], Demand]


def read(config: pytest.Config) -> list[Rule]:
    rules = []
    for number, line in enumerate(options.ini(config, "leased_rules"), 1):
        text = re.sub(r"(^|\s)#.*", "", str(line)).strip()
        try:
            if text:
                rules.append(_parse(text))
        except BadInput as error:
            place = f"rule {number} of leased_rules in {config.inipath}"
            raise BadInput(f"{place}, {text!r}: {error}") from None
    return rules


def _parse(text: str) -> Rule:
    rule = _RULE.fullmatch(text)
    if not rule:
        raise BadInput(_FORM)
    size = rule["size"].lower()
    if size not in WORDS and not size[0].isdigit() and size[0] != ".":
        raise BadInput(f"{_FORM}. In place of the size, {', '.join(WORDS)} will do")
    demand = changed(
        WORDS.get(size) or demand_of(memory=size), **vars(demand_of(count=rule["count"]))
    )
    return name_pattern(rule["pattern"].removeprefix("./").rstrip("/:")), demand
