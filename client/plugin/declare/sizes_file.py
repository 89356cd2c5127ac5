"""A repository's file of sizes: one test on each line, rounded, and stable from run to run.

tests/test_train.py::test_ddp = 5.5GiB, 2 cards, 20s, fixtures 2GiB
"""

import fcntl
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from leased.client.files import replace_file
from leased.errors import BadInput
from leased.protocol import LearnedSize
from leased.structs import changed
from leased.terms import MAX_CARDS, MAX_TESTS, NEEDS, TOLERANCE_BYTES
from leased.text import plural, wire_name
from leased.units import GIB, MIB, format_size, parse_duration, parse_size

_HEADER = (
    "# The GPU memory that each test needs{}. `pytest --leased-sizes-update` writes this file."
)
# It names the largest runner that has updated the file. An older file's names none.
_HEADER_LINE = re.compile(
    r"# The GPU memory that each test needs(?:, on up to (\d\d?) cards? of ([\d.]+ ?[a-z]+))?\. `.*",
    re.I,
)
MAX_FILE_BYTES = 256 * MIB
SHRUNK_SHARE = 0.75  # of the size in the file. Anything above that is no news
# Durations only order the tests, and differ from host to host.
DURATIONS = (0.1, 0.5, 2, 5, 20, 60, 300, 1200, 3600)
CHANGED_RATIO, CHANGED_SECONDS = 4, 3
_KEPT = {
    "fixtures": "fixture_bytes", "pools": "pooled_bytes", "servers": "served_bytes",
    "total": "total_bytes", "leaves": "leaves_bytes",
}  # fmt: skip
_FORM = "write it like `tests/test_a.py::test_b = 1.5GiB, 2 cards, 5s`"


class Runner(NamedTuple):
    """The cards of a job that updates the file. Many tests take more on larger or further cards."""

    cards: int = 0
    card_bytes: int = 0  # the largest

    def join(self, other: "Runner") -> "Runner":
        return Runner(max(self.cards, other.cards), max(self.card_bytes, other.card_bytes))


@dataclass
class SizesFile:
    sizes: dict[str, LearnedSize] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # as they were typed
    # By the name below them. "" is the end of the file.
    comments: dict[str, list[str]] = field(default_factory=dict)
    largest_runner: Runner = field(default_factory=Runner)  # that has updated it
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
            if not (line := typed.strip()).isascii() and re.search("[\udc80-\udcff]", line):
                raise BadInput("it is not UTF-8 text: save it as UTF-8")
            if header := _HEADER_LINE.fullmatch(line):
                runner = Runner(int(header[1]), _bytes(header[2])) if header[1] else Runner()
                found.largest_runner = found.largest_runner.join(runner)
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
    """A union merge of two branches can list a test twice. It then gets the larger size."""
    size = _entry(line)
    if earlier := found.sizes.get(size.name):
        size = _larger(earlier, size)
        line = _line(size)
    found.sizes[size.name], found.lines[size.name] = size, line
    if comments:
        found.comments.setdefault(size.name, []).extend(comments)


def _larger(one: LearnedSize, other: LearnedSize) -> LearnedSize:
    """Each figure is the larger of the two."""
    figures = {
        name: max(getattr(one, name), getattr(other, name))
        for name in ("peak_bytes", "counts", *_KEPT.values())
    }
    return changed(
        one,
        seconds=max(one.seconds or 0, other.seconds or 0),
        needs=max(one.needs, other.needs, key=NEEDS.index),
        **figures,
    )


def _entry(line: str) -> LearnedSize:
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
    peak = 0 if first == "no gpu" else _bytes(first)
    fields: dict[str, Any] = {"counts": (int(first != "no gpu"),), "seconds": DURATIONS[0]}
    for part in filter(None, parts):
        word, _, rest = part.partition(" ")
        if cards := re.fullmatch(r"([1-9]\d?) ?cards?", part, re.ASCII):
            fields["counts"] = (min(int(cards[1]), MAX_CARDS),)
        elif part in ("needs card", "needs alone", "needs port"):
            fields["needs"] = rest
        elif word in _KEPT:
            fields[_KEPT[word]] = _bytes(rest)
        elif part[0] in ".0123456789" and "card" not in part:
            fields["seconds"] = parse_duration(part)
        elif part != "pytorch only":  # which no longer matters
            raise BadInput(f"{part[:40]!r} is not known to this leased: {_FORM}")
    return LearnedSize(name=wire_name(name), peak_bytes=(peak,), allocator_only=True, **fields)


def _bytes(text: str) -> int:
    if (size := parse_size(text)).fraction:
        raise BadInput(f"{text!r} is a share of a card: write it like 1.5GiB")
    return size.bytes


def _updated(old: LearnedSize | None, new: LearnedSize) -> LearnedSize:
    """Each figure stays as it was, unless the last run shows that it has really changed."""
    was, count = old or LearnedSize(peak_bytes=(0,), counts=(0,)), new.counts[-1]
    if old and old.counts[0] and not count:  # a leg of a matrix that stays on the CPU
        return old
    seconds = min(DURATIONS, key=lambda usual: abs(math.log(usual / max(new.seconds or 0, 1e-3))))
    if was.seconds is not None:
        shorter, longer = sorted((was.seconds, new.seconds or 0))
        if longer < max(shorter * CHANGED_RATIO, shorter + CHANGED_SECONDS):
            seconds = was.seconds
    if not count:
        return changed(was, name=new.name, seconds=seconds, allocator_only=True)
    peak = _steady(was.peak_bytes[0], new.peak_bytes[-1]) if old else _rounded(new.peak_bytes[-1])
    kept = {name: _steady(getattr(was, name), getattr(new, name)) for name in _KEPT.values()}
    if peak == was.peak_bytes[0]:  # the rest depends on which tests came before
        kept = {name: max(size, getattr(was, name)) for name, size in kept.items()}
    return changed(
        LearnedSize(name=new.name, peak_bytes=(peak,), counts=(count,), seconds=seconds),
        allocator_only=True,
        needs=new.needs or was.needs,  # a run that is given what it needs does not show it again
        **kept,
    )


def _may_lower(old: LearnedSize, runner: Runner, largest: Runner) -> bool:
    """Whether this runner's cards are as good as any that the size could have been measured on."""
    is_large = runner.card_bytes >= max(largest.card_bytes, old.peak_bytes[0])
    [count] = old.counts
    return is_large and (count <= 1 or runner.cards >= max(largest.cards, count))


def _steady(old: int, new: int) -> int:
    is_same = old * SHRUNK_SHARE - TOLERANCE_BYTES <= new <= old + TOLERANCE_BYTES
    return old if is_same else _rounded(new)


def _rounded(size_bytes: int) -> int:
    """Up, by at most an eighth, to a figure that prints exactly."""
    step = max(2 ** (size_bytes.bit_length() - 4), TOLERANCE_BYTES)
    return math.ceil(size_bytes / step) * step


def _size(size_bytes: int) -> str:
    is_round = size_bytes >= GIB and not size_bytes % (GIB // 8)
    return f"{size_bytes / GIB:g}GiB" if is_round else f"{math.ceil(size_bytes / MIB)}MiB"


def _line(size: LearnedSize) -> str:
    [count] = size.counts
    parts = [_size(size.peak_bytes[0]) if count else "no GPU"]
    if count > 1:
        parts.append(f"{count} cards")
    parts.append(f"{size.seconds:f}".rstrip("0").rstrip(".") + "s")
    parts += [f"{word} {_size(n)}" for word, name in _KEPT.items() if (n := getattr(size, name))]
    if size.needs:
        parts.append(f"needs {size.needs}")
    escape = "\\" if size.name.startswith(("#", "\\")) else ""
    return f"{escape}{size.name} = {', '.join(parts)}"


def update(path: Path, measured: Iterable[LearnedSize], runner: Runner) -> int:
    """Write a job's sizes to the file. Returns how many entries have changed."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # shards of one suite may end together
            return _update(path, measured, runner)
        finally:
            os.close(folder)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _update(path: Path, measured: Iterable[LearnedSize], runner: Runner) -> int:
    found, runs, changes = read(path, may_be_missing=True), dict[str, LearnedSize](), {}
    for run in measured:  # under --dist each, a test has several
        runs[run.name] = _larger(runs.get(run.name, run), run)
    for name, run in runs.items():
        new = _updated(old := found.sizes.get(name), run)
        if old and not _may_lower(old, runner, found.largest_runner):
            new = _larger(old, new)
        if new != old:
            changes[name] = _line(new)
    largest = found.largest_runner.join(runner)
    if changes or largest != found.largest_runner or not path.exists():
        cards = f"{plural(largest.cards, 'card')} of {_size(largest.card_bytes)}"
        lines = [_HEADER.format(f", on up to {cards}")]
        for name, line in sorted({**found.lines, **changes}.items()):
            lines += [*found.comments.get(name, ()), line]
        replace_file(path, found.line_end.join([*lines, *found.comments.get("", ()), ""]).encode())
    return len(changes)
