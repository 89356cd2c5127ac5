"""Read and write a repository's file of sizes, which has one test on each line:

tests/test_train.py::test_ddp = 5.5GiB, 2 cards, 20s, fixtures 2GiB
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from leased.client.files import replace_file
from leased.errors import BadInput
from leased.protocol import LearnedSize
from leased.structs import changed
from leased.terms import MAX_CARDS, MAX_TESTS, NEEDS
from leased.text import plural, wire_name
from leased.units import GIB, MIB, format_size, parse_duration, parse_size

_HEADER = (
    "# The GPU memory that each test needs, on up to {}. "
    "`pytest --leased-sizes-update` writes this file."
)
# The header names the largest host that has updated the file. An older file's names none.
_HEADER_LINE = re.compile(
    r"# The GPU memory that each test needs(?:, on up to (\d\d?) cards? of ([\d.]+ ?[a-z]+))?\. `.*",
    re.I,
)
MAX_FILE_BYTES = 256 * MIB  # a larger file is the wrong one, and reading it would fill the RAM
DEFAULT_SECONDS = 0.1  # for a line that gives no duration
# The figures that a line may give after its size: the word for each, and its field.
FIGURES = {
    "fixtures": "fixture_bytes",
    "pools": "pooled_bytes",
    "servers": "served_bytes",
    "total": "total_bytes",
    "leaves": "leaves_bytes",
}
_FORM = "write it like `tests/test_a.py::test_b = 1.5GiB, 2 cards, 5s`"


class HostCards(NamedTuple):
    """The cards of a job that updates the file. Many tests take more on larger or further cards."""

    cards: int = 0
    card_bytes: int = 0  # the largest

    def join(self, other: "HostCards") -> "HostCards":
        return HostCards(max(self.cards, other.cards), max(self.card_bytes, other.card_bytes))


@dataclass
class SizesFile:
    """A parsed file, with all that is needed to write its untouched lines back as they were."""

    sizes: dict[str, LearnedSize] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # as they were typed
    # By the name below them. "" is the end of the file.
    comments: dict[str, list[str]] = field(default_factory=dict)
    largest_host: HostCards = field(default_factory=HostCards)  # that has updated it
    line_end: str = "\n"


def read(path: Path, may_be_missing: bool) -> SizesFile:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise BadInput(f"{path} is not a file of at most {format_size(MAX_FILE_BYTES)}")
        # Bytes that are not UTF-8 are let through, so that the error can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            if sum(1 for line in map(str.strip, file) if line and line[0] != "#") > MAX_TESTS:
                raise BadInput(f"{path} has over {MAX_TESTS:,} sizes: give each suite its own file")
            file.seek(0)
            return _parse(path, file)
    except FileNotFoundError:
        if may_be_missing:
            return SizesFile()
        raise BadInput(f"{path} does not exist: --leased-sizes-update writes it") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _parse(path: Path, lines: Iterable[str]) -> SizesFile:
    found, comments = SizesFile(), list[str]()
    for number, typed in enumerate(lines, 1):
        if number == 1:
            found.line_end = typed.removeprefix(typed.rstrip("\r\n")) or found.line_end
        try:
            line = typed.removeprefix("\ufeff").strip()  # a merge can move a file's first line
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise BadInput("it is not UTF-8 text: save it as UTF-8")
            if header := _HEADER_LINE.fullmatch(" ".join(line.split())):
                host = (
                    HostCards(int(header[1]), _parse_bytes(header[2])) if header[1] else HostCards()
                )
                found.largest_host = found.largest_host.join(host)
            elif line.startswith("#"):
                comments.append(line)
            elif line:
                _add(found, line, comments)
                comments = []
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
    found.comments[""] = comments
    return found


def _add(found: SizesFile, line: str, comments: list[str]) -> None:
    """Add a test's line. A union merge of two branches can list it twice, and the larger counts."""
    size = _parse_line(line)
    if earlier := found.sizes.get(size.name):
        size = larger(earlier, size)
        line = line_for(size)
    found.sizes[size.name], found.lines[size.name] = size, line
    if comments:
        found.comments.setdefault(size.name, []).extend(comments)


def larger(one: LearnedSize, other: LearnedSize) -> LearnedSize:
    """Combine two sizes of one test, taking the larger of each figure."""
    figures = {
        name: max(getattr(one, name), getattr(other, name))
        for name in ("peak_bytes", "counts", *FIGURES.values())
    }
    return changed(
        one,
        seconds=max(one.seconds or 0, other.seconds or 0),
        needs=max(one.needs, other.needs, key=NEEDS.index),
        **figures,
    )


def _parse_line(line: str) -> LearnedSize:
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        raise BadInput("it has a merge conflict: keep either side")
    name, _, value = line.rpartition("=")
    if not (name := name.strip().removeprefix("\\")):
        raise BadInput(_FORM)
    if "#" in value:
        raise BadInput("a comment needs a line of its own")
    if re.search(r"\d,\d", value):
        raise BadInput("a number has a comma: write it like 1.5GiB")
    first, *parts = (" ".join(part.lower().split()) for part in value.split(","))
    peak, count = (0, 0) if first == "no gpu" else (_parse_bytes(first), 1)
    fields: dict[str, Any] = {"counts": (count,), "seconds": DEFAULT_SECONDS}
    for part in filter(None, parts):
        word, _, rest = part.partition(" ")
        if cards := re.fullmatch(r"([1-9]\d?) ?cards?", part, re.ASCII):
            fields["counts"] = (min(int(cards[1]), MAX_CARDS),)
        elif part in ("needs card", "needs alone", "needs port"):
            fields["needs"] = rest
        elif word in FIGURES:
            fields[FIGURES[word]] = _parse_bytes(rest)
        elif part[0] in ".0123456789" and "card" not in part:
            fields["seconds"] = parse_duration(part)
        elif part != "pytorch only":  # which no longer matters
            raise BadInput(f"{part[:40]!r} is not known to this leased: {_FORM}")
    return LearnedSize(name=wire_name(name), peak_bytes=(peak,), allocator_only=True, **fields)


def _parse_bytes(text: str) -> int:
    if (size := parse_size(text)).fraction:
        raise BadInput(f"{text!r} is a share of a card: write it like 1.5GiB")
    return size.bytes


def _format_bytes(size_bytes: int) -> str:
    is_round = size_bytes >= GIB and not size_bytes % (GIB // 8)
    return f"{size_bytes / GIB:g}GiB" if is_round else f"{math.ceil(size_bytes / MIB)}MiB"


def line_for(size: LearnedSize) -> str:
    [count] = size.counts
    parts = [_format_bytes(size.peak_bytes[0]) if count else "no GPU"]
    if count > 1:
        parts.append(f"{count} cards")
    parts.append(f"{size.seconds:f}".rstrip("0").rstrip(".") + "s")
    parts += [
        f"{word} {_format_bytes(n)}" for word, name in FIGURES.items() if (n := getattr(size, name))
    ]
    if size.needs:
        parts.append(f"needs {size.needs}")
    escape = "\\" if size.name.startswith(("#", "\\")) else ""
    return f"{escape}{size.name} = {', '.join(parts)}"


def write(path: Path, file: SizesFile) -> None:
    """Replace the file with `file.lines`, sorted, and each with the comments above it."""
    largest = file.largest_host
    cards = f"{plural(largest.cards, 'card')} of {_format_bytes(largest.card_bytes)}"
    lines = [_HEADER.format(cards)]
    for name, line in sorted(file.lines.items()):
        lines += [*file.comments.get(name, ()), line]
    replace_file(path, file.line_end.join([*lines, *file.comments.get("", ()), ""]).encode())
