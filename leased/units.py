"""Sizes and durations, as people write and read them."""

import math
import re
from typing import NamedTuple

from leased.errors import BadInput
from leased.terms import MAX_CARDS

MIB = 2**20
GIB = 2**30
DAY_SECONDS = 86400
# Anything above these is a slip, such as a wrong unit.
MAX_BYTES = 2**50
MAX_SECONDS = 10 * 365 * DAY_SECONDS
_MAX_TEXT = 64
# Cards are mostly sold in steps of this size. The driver reserves some of that, and ECC can take a
# sixteenth, so as little as this share may be usable.
_SOLD_IN_BYTES = 8 * GIB
_LEAST_USABLE_SHARE = 0.9

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])i?b?|(b|%))", re.ASCII)
_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*", re.ASCII)


class Size(NamedTuple):
    """So many bytes, or a fraction of whichever card is used."""

    bytes: int = 0
    fraction: float = 0.0

    def on(self, capacity_bytes: int) -> int:
        return self.bytes or int(self.fraction * capacity_bytes)

    def __str__(self) -> str:
        return f"{self.fraction * 100:g}%" if self.fraction else format_size(self.bytes)


def parse_size(value: object) -> Size:
    """Read `10GiB`, `0.6 gb`, `512Mi` or `50%`. Units are binary whatever their spelling."""
    text = as_text(value, "size")
    match = _SIZE.fullmatch(text)
    if not match:
        raise BadInput(f"{value!r} is not a size: {_advice(text, 'GiB', '10GiB, 512MiB or 50%')}")
    number = float(match[1])
    if match[3] == "%":
        if not 0 < number <= 100:
            raise BadInput(f"{value!r} is not a share of a card: write above 0% and up to 100%")
        return Size(fraction=number / 100)
    size_bytes = math.ceil(number * 1024 ** "bkmgt".index(match[2] or "b"))
    if size_bytes > MAX_BYTES:
        raise BadInput(f"{value!r} is larger than any GPU: check the unit")
    return Size(size_bytes)


def parse_cards(text: str) -> list[int]:
    """Read `2x24GiB` or `24GiB,80GiB`, as each card's bytes."""
    sizes: list[int] = []
    if re.search(r"(?<![\w.%])\d+,\d", text):
        raise BadInput(f"{text!r} has a decimal comma, or a size without a unit: write 1.5GiB")
    for part in text.lower().split(","):
        times, _, size = part.replace("\N{MULTIPLICATION SIGN}", "x").rpartition("x")
        count = times.strip() or "1"
        size_bytes = parse_size(size.strip()).bytes
        if not (size_bytes and re.fullmatch(r"[1-9]\d?", count, re.ASCII)):
            raise BadInput(f"{text!r} is not a list of cards: write 2x24GiB or 24GiB,80GiB")
        sizes += [size_bytes] * int(count)
    if len(sizes) > MAX_CARDS:
        raise BadInput(f"{text!r} is more than {MAX_CARDS} cards")
    return sizes


def parse_duration(value: object) -> float:
    """Read `90s`, `10 min`, `1h30m` or `7d`, as seconds."""
    text = as_text(value, "duration")
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(u not in _SECONDS_IN for _, u in parts):
        raise BadInput(f"{value!r} is not a duration: {_advice(text, 's', '90s, 10m, 1h or 7d')}")
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    if seconds > MAX_SECONDS:
        raise BadInput(f"{value!r} is over ten years: check the unit")
    return seconds


def as_text(value: object, kind: str) -> str:
    """Return a setting's value in lower case, with single spaces. `kind` names it in an error."""
    if isinstance(value, int) and abs(value) > 10**_MAX_TEXT:  # Python may refuse to print it
        raise BadInput(f"a number of over {_MAX_TEXT} digits is not a {kind}")
    text = " ".join(str(value).split()).lower()
    if len(text) > _MAX_TEXT:
        raise BadInput(f"{text[:20]!r}... is not a {kind}: it is over {_MAX_TEXT} characters long")
    return text


def _advice(text: str, unit: str, examples: str) -> str:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return f"add a unit, as in {text}{unit}"
    if re.match(r"\d+,\d", text):
        return f"write it without a comma, as in 1.5{unit} or 1500{unit}"
    return f"write it like {examples}"


def format_size(size_bytes: float) -> str:
    if abs(size_bytes) < GIB:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / GIB:.1f}".removesuffix(".0") + " GiB"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    if seconds < 120:
        return f"{seconds:.0f}s"
    if seconds < 3600:
        return f"{seconds / 60:.0f}m"
    if seconds < 2 * DAY_SECONDS:
        return f"{seconds / 3600:.1f}".removesuffix(".0") + "h"
    return f"{seconds / DAY_SECONDS:.1f}".removesuffix(".0") + "d"


def advertised_bytes(capacity_bytes: int) -> int:
    """Return the size that a card with this much usable memory is sold as."""
    round_size = math.ceil(capacity_bytes / _SOLD_IN_BYTES) * _SOLD_IN_BYTES
    if capacity_bytes >= _LEAST_USABLE_SHARE * round_size:
        return round_size
    return math.ceil(capacity_bytes / GIB) * GIB
