"""A repository's file of sizes: one test on each line, rounded, and stable from run to run.

tests/test_train.py::test_ddp = 5.5GiB, 2 cards, 20s, fixtures 2GiB
"""

import fcntl
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from leased.client.files import replace_file
from leased.errors import BadInput
from leased.protocol import LearnedSize
from leased.structs import changed
from leased.terms import MAX_CARDS, TOLERANCE_BYTES
from leased.text import wire_name
from leased.units import GIB, MIB, format_size, parse_duration, parse_size

HEADER = "# The GPU memory that each test needs. `pytest --leased-sizes-update` writes this file."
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


class SizesFile(NamedTuple):
    sizes: dict[str, LearnedSize]
    comments: dict[str, list[str]]  # by the name below them. "" is the end of the file
    lines: dict[str, str]  # as they were typed


def read(path: Path, may_be_missing: bool) -> SizesFile:
    found, comments, lines_of = SizesFile({}, {}, {}), list[str](), dict[str, int]()
    for number, line in enumerate(_text(path, may_be_missing).split("\n"), 1):
        if (line := line.strip()).startswith("#"):
            comments += [line] * (line != HEADER)
        elif line:
            try:
                size = _entry(line)
            except BadInput as error:
                raise BadInput(f"{path}, line {number}: {error}") from None
            if size.name in found.sizes and found.sizes[size.name] != size:
                raise BadInput(
                    f"{path}, line {number}: line {lines_of[size.name]} gives this test "
                    "another size: remove one of them"
                )
            found.sizes[size.name], lines_of[size.name] = size, number
            found.lines[size.name] = line
            if comments:
                found.comments.setdefault(size.name, []).extend(comments)
            comments = []
    found.comments[""] = comments
    return found


def _text(path: Path, may_be_missing: bool) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise BadInput(f"{path} is not a file of at most {format_size(MAX_FILE_BYTES)}")
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        if may_be_missing:
            return ""
        raise BadInput(f"{path} does not exist: --leased-sizes-update writes it") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: it is not UTF-8 text: save it as UTF-8") from None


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


def updated(old: LearnedSize | None, new: LearnedSize) -> LearnedSize:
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
    kept = {field: _steady(getattr(was, field), getattr(new, field)) for field in _KEPT.values()}
    if peak == was.peak_bytes[0]:  # the rest depends on which tests came before
        kept = {field: max(size, getattr(was, field)) for field, size in kept.items()}
    return changed(
        LearnedSize(name=new.name, peak_bytes=(peak,), counts=(count,), seconds=seconds),
        allocator_only=True,
        needs=new.needs or was.needs,  # a run that is given what it needs does not show it again
        **kept,
    )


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
    parts += [f"{count} cards"] * (count > 1) + [f"{size.seconds:f}".rstrip("0").rstrip(".") + "s"]
    parts += [f"{word} {_size(n)}" for word, field in _KEPT.items() if (n := getattr(size, field))]
    parts += [f"needs {size.needs}"] * bool(size.needs)
    escape = "\\" * size.name.startswith(("#", "\\"))
    return f"{escape}{size.name} = {', '.join(parts)}"


def update(path: Path, learned: Iterable[LearnedSize]) -> int:
    """Returns how many entries have changed. With none, the file is left as it is."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # shards of one suite may end together
            return _update(path, learned)
        finally:
            os.close(folder)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _update(path: Path, learned: Iterable[LearnedSize]) -> int:
    found = read(path, may_be_missing=True)
    news = (updated(found.sizes.get(size.name), size) for size in learned)
    changes = {size.name: _line(size) for size in news if size != found.sizes.get(size.name)}
    if changes or not path.exists():
        lines = [HEADER]
        for name, line in sorted({**found.lines, **changes}.items()):
            lines += [*found.comments.get(name, ()), line]
        replace_file(path, "\n".join([*lines, *found.comments[""], ""]).encode())
    return len(changes)
