"""`leasectl sizes`, and the file that carries sizes between hosts."""

import json
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast

import click

from leased.client.cli import output
from leased.client.cli.remote import connect
from leased.commands import without_arguments
from leased.errors import BadInput
from leased.protocol import Done, ImportCall, LearnedSize, SizesCall
from leased.rpc.methods import from_protobuf, pb
from leased.structs import changed, to_json
from leased.terms import MAX_MESSAGE_BYTES, MAX_NAME_LENGTH, MAX_TESTS
from leased.text import wire_name
from leased.units import MIB, format_duration, format_size

FORMAT, VERSION = "leased-sizes", 1
_IS_HIDDEN = "arguments_hidden"  # an export without this may have whole command lines as names
MAX_FILE_BYTES = 512 * MIB  # parsing a file takes ten times its size in memory
SENT_AT_ONCE = 400  # this many sizes with the longest names fit in one message
_NEVER_WRAP = 10**6  # as a width, so that each size has one line for grep
_IN_MEMORY_BYTES = 64 * MIB  # of a file that is being checked against the limits
_FIELDS = {field.name for field in pb.LearnedSize.DESCRIPTOR.fields}


def fetch(project: str, user: str) -> list[LearnedSize]:
    with connect(start=True) as remote:
        pages = remote.replies(SizesCall(project=project, user=wire_name(user)))
        return [size for page in pages for size in page.sizes]


def show(sizes: list[LearnedSize]) -> None:
    if not sizes:
        return click.echo("No sizes have been learned.")
    projects: dict[str, list[list[str]]] = {}
    for size in sorted(sizes, key=lambda size: -max(size.peak_bytes)):
        count = max(size.counts)
        peak = format_size(max(size.peak_bytes)) if count else "no GPU"
        time = "not passed" if size.seconds is None else format_duration(size.seconds)
        projects.setdefault(size.project, []).append([peak, str(count), time, size.name])
    for project, rows in sorted(projects.items()):
        lines = [output.line(project), *output.table(">PEAK,>CARDS,>TIME,NAME", rows, _NEVER_WRAP)]
        click.echo("\n".join(line.plain for line in lines))


def as_file(sizes: list[LearnedSize]) -> str:
    """The text of an export, with one size on each line, so that it diffs well."""
    entries = ",\n".join(map(to_json, sizes))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "{_IS_HIDDEN}": true, "sizes": [\n{entries}\n]}}\n'


def store(file: Path, user: str, replace: bool) -> int:
    """Import a file's sizes, all or none. Returns how many the daemon took."""
    try:
        content = _read(file)
        sizes = [_entry(number, entry) for number, entry in enumerate(content["sizes"], 1)]
        if not content.get(_IS_HIDDEN):
            sizes = [changed(size, name=without_arguments(size.name)) for size in sizes]
        with connect(start=True) as remote:
            for start in range(0, len(sizes), SENT_AT_ONCE):
                chunk = sizes[start : start + SENT_AT_ONCE]
                remote.call(ImportCall(user=wire_name(user), sizes=chunk, more=True), Done)
            return remote.call(ImportCall(user=wire_name(user), replace=replace), Done).count
    except BadInput as error:
        raise BadInput(f"{file}: {error}. Nothing was imported.") from None


def _read(file: Path) -> dict[str, Any]:
    try:
        with (
            click.open_file(str(file), "rb") as source,
            SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy,
        ):
            _copy_within_limits(source, copy)
            content = json.loads(copy.read())
    except OSError as error:
        raise BadInput(str(error.strerror)) from None
    except json.JSONDecodeError as error:
        raise BadInput(
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})"
        ) from None
    except BadInput:
        raise
    except (ValueError, RecursionError):
        raise BadInput("it is not JSON text, or has a number or a nesting beyond reason") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BadInput(
            f'it was not written by `leasectl sizes export`: it lacks "format": "{FORMAT}"'
        )
    version = str(content.get("version")).strip().removesuffix(".0")[:20]
    if version != str(VERSION):
        newer = version.isdecimal() and int(version) > VERSION
        remedy = "upgrade leased" if newer else f'write "version": {VERSION}'
        raise BadInput(f"its version is {version}, and this leased reads {VERSION}: {remedy}")
    if not isinstance(content.get("sizes"), list):
        raise BadInput('"sizes" is not a list')
    return content


def _copy_within_limits(source: IO[bytes], copy: IO[bytes]) -> None:
    """Copy a file, and refuse too many bytes or entries before parsing could use up the memory."""
    entries, key, tail = 0, b'"name"', b""
    while part := source.read(MIB):
        copy.write(part)
        text = tail + part.replace(b"\0", b"")  # so that UTF-16 is counted too
        entries += text.count(key)
        tail = text[1 - len(key) :]  # a key may lie across two parts
        if entries > MAX_TESTS:
            raise BadInput(f"it has over {MAX_TESTS:,} sizes: export each project by itself")
        if copy.tell() > MAX_FILE_BYTES:
            raise BadInput(f"it is over {format_size(MAX_FILE_BYTES)}")
    copy.seek(0)


def _entry(number: int, entry: object) -> LearnedSize:
    if not isinstance(entry, dict):
        raise BadInput(f"entry {number} is not an object")
    size = pb.LearnedSize()
    for name in _FIELDS & entry.keys():
        try:
            size.MergeFrom(pb.LearnedSize(**{name: entry[name]}))
        except (TypeError, ValueError, OverflowError, SystemError):
            raise BadInput(
                f"entry {number}: {name} cannot be {str(json.dumps(entry[name]))[:40]}"
            ) from None
    if size.ByteSize() > MAX_MESSAGE_BYTES // (SENT_AT_ONCE + 1):  # the daemon checks the rest
        raise BadInput(
            f"entry {number} is too long: a name has at most {MAX_NAME_LENGTH} characters, "
            "and a size a few runs"
        )
    return cast(LearnedSize, from_protobuf(size))
