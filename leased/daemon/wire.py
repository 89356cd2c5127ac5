"""Parse and check all that a client sends."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from google.protobuf import json_format

from leased.core import events
from leased.core.needs import UNDECLARED, Test
from leased.core.records import RUNS_KEPT, Most, Record
from leased.errors import BadInput, Unreachable, other_protocol
from leased.protocol import AcquireCall, Call, Error, HelloCall, LearnedSize, PlanCall
from leased.rpc.methods import from_protobuf, pb
from leased.structs import changed
from leased.terms import MAX_CARDS, MAX_NAME_LENGTH, NEEDS, PROTOCOL
from leased.text import wire_name
from leased.units import MAX_BYTES, MAX_SECONDS

OUTCOMES = ("passed", "failed", "skipped", "retried", "unused")
_MAX_CAUSE_LENGTH = 200  # protobuf's errors quote the input, which may be huge
_NAME_FIELDS = (
    "name",
    "names",
    "project",
    "job_id",
    "job_name",
    "card",
    "pattern",
    "user",
    "reason",
    "run_id",
    "commit",
    "branch",
    "pull_request",
    "link",
    "what_if",
    "fallback",
)
_LIMIT_BY_UNIT = {  # the unit is the last word of a field's name
    "bytes": MAX_BYTES,
    "seconds": MAX_SECONDS,
    "ms": MAX_SECONDS * 1000,
    "fraction": 1,
    "counts": MAX_CARDS,
    "ranks": MAX_CARDS,
    "signal": 64,
}


class NamedSize(NamedTuple):
    project: str
    name: str
    record: Record


def parse_line(line: bytes) -> Call:
    try:
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise TypeError("it is not a JSON object")
        hello = fields.get("hello")
        if isinstance(hello, dict) and (hello.get("protocol") or PROTOCOL) != PROTOCOL:
            fields = {"hello": {"protocol": hello["protocol"]}}  # the rest may be unknown here
        try:
            envelope = pb.Call(**fields)  # twenty times as fast, for the usual spelling
        except (TypeError, ValueError, SystemError):
            envelope = json_format.ParseDict(fields, pb.Call())
    except Exception as error:  # protobuf raises many kinds, SystemError among them
        cause = wire_name(str(error.__cause__ or error)[:_MAX_CAUSE_LENGTH])
        raise BadInput(f"the line is not a Call of leased.proto: {cause}") from None
    return checked_call(envelope)


def stored_hello(fields: object) -> Call:
    """Read a hello as any release has stored it, in any spelling and with any fields."""
    try:
        envelope = json_format.ParseDict({"hello": fields}, pb.Call(), ignore_unknown_fields=True)
        return checked_call(envelope)
    except json_format.ParseError as error:
        raise BadInput(str(error)) from None


def check_protocol(hello: HelloCall) -> None:
    """Refuse another protocol. A client with no key uses only what all have, so it may name none."""
    if hello.protocol != PROTOCOL and (hello.protocol or hello.key):
        raise Unreachable(other_protocol(client=hello.protocol, daemon=PROTOCOL))


def checked_call(envelope: Any) -> Call:
    """Convert protobuf's `Call`, and check each of its fields."""
    kind = envelope.WhichOneof("kind")
    if kind is None:
        raise BadInput("the message has no call in it: see Call in leased.proto")
    call: Call = from_protobuf(
        getattr(envelope, kind), lambda field, value: _check_for(field)(value)
    )
    return call


@functools.cache
def _check_for(field: Any) -> Callable[[Any], Any]:
    """Choose a field's check by its name. Imported sizes are checked later, to name the bad entry."""
    owner, unit = field.containing_type.name, field.name.rpartition("_")[2]
    if unit in _LIMIT_BY_UNIT and owner != "LearnedSize":
        return lambda value: within(field.name, value, _LIMIT_BY_UNIT[unit])
    if field.name in _NAME_FIELDS and owner not in ("LearnedSize", "Fixture"):
        return name
    if field.name == "outcome":
        return _outcome
    if field.name == "priority":
        return lambda level: max(-1, min(level, 1))
    return lambda value: value


def name(text: str) -> str:
    """Check a name's length, and make it safe to print and to log."""
    if len(text) > MAX_NAME_LENGTH:
        raise BadInput(f"a name is over {MAX_NAME_LENGTH} characters long: shorten it")
    return wire_name(text)


def within(what: str, value: Any, most: float) -> Any:
    if not 0 <= value <= most:  # NaN too
        raise BadInput(f"{what} must be between 0 and {most}, not {value}")
    return value


def _outcome(text: str) -> str:
    if text not in OUTCOMES:
        raise BadInput(f"the outcome must be one of {', '.join(OUTCOMES)}")
    return text


def planned(tenant: int, call: PlanCall) -> events.Planned:
    tests = []
    for batch in call.batches:
        if len(batch.indexes) != len(batch.names):
            raise BadInput("a plan needs one index for each name")
        demand = batch.demand if batch.demand and batch.demand != UNDECLARED else UNDECLARED
        fixtures, pairs = frozenset(batch.fixtures), zip(batch.names, batch.indexes, strict=True)
        tests += [Test(text, demand, fixtures, index) for text, index in pairs]
    return events.Planned(tenant, tests, changed(call, batches=()))


def check_first_card(call: AcquireCall, managed: Collection[str]) -> None:
    """Refuse a process whose cuda:0 is not managed, since a lease is always its first cards."""
    if call.pinned_order and call.pinned_order[0] not in managed:
        raise BadInput(
            f"the process's first GPU, {name(call.pinned_order[0])}, is not one that the daemon "
            "manages: change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
        )


def learned_size(size: LearnedSize) -> NamedSize:
    """Check a size from an import or a repository's file, and convert it to a record."""
    if not (size.name and size.project):
        raise BadInput("a size needs a project and a name")
    if size.needs not in NEEDS:
        raise BadInput('needs must be "card", "alone", "port" or ""')
    record = Record(
        peak_bytes=tuple(size.peak_bytes),
        counts=tuple(size.counts),
        seconds=size.seconds,
        fixture_bytes=size.fixture_bytes,
        is_counted=size.allocator_only,
        this_week=Most(
            pooled_bytes=size.pooled_bytes,
            served_bytes=size.served_bytes,
            total_bytes=size.total_bytes,
            leaves_bytes=size.leaves_bytes,
        ),
        needs=NEEDS.index(size.needs),
    )
    return NamedSize(name(size.project), name(size.name), checked_record(record))


def checked_record(record: Record) -> Record:
    peaks, counts = record.peak_bytes, record.counts
    if not 0 < len(peaks) == len(counts) <= RUNS_KEPT:
        raise BadInput(f"peak_bytes and counts need the same number of runs, from 1 to {RUNS_KEPT}")
    for peak, count in zip(peaks, counts, strict=True):
        within("peak_bytes", peak, MAX_BYTES)
        within("counts", count, MAX_CARDS)
    within("seconds", record.seconds or 0, MAX_SECONDS)
    within("fixture_bytes", record.fixture_bytes, MAX_BYTES)
    within("a size", max(*record.this_week, *record.week_before), MAX_BYTES)
    within("needs", record.needs, len(NEEDS) - 1)
    return record


def error_reply(error: Exception) -> Error:
    return Error(kind=type(error).__name__, message=str(error))
