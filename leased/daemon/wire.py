"""All that a client sends is checked here."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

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
_NAMES = (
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
_MOST = {
    "bytes": MAX_BYTES,
    "seconds": MAX_SECONDS,
    "ms": MAX_SECONDS * 1000,
    "fraction": 1,
    "counts": MAX_CARDS,
    "ranks": MAX_CARDS,
    "signal": 64,
}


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
        cause = wire_name(str(error.__cause__ or error)[:200])
        raise BadInput(f"the line is not a Call of leased.proto: {cause}") from None
    return checked_call(envelope)


def stored_hello(fields: object) -> Call:
    """As any release has stored it, in whatever spelling and with whatever fields."""
    try:
        return checked_call(json_format.ParseDict({"hello": fields}, pb.Call(), True))
    except json_format.ParseError as error:
        raise BadInput(str(error)) from None


def check_protocol(hello: HelloCall) -> None:
    """A client without a key uses only what every protocol has had, so it may give no number."""
    if hello.protocol != PROTOCOL and (hello.protocol or hello.key):
        raise Unreachable(other_protocol(client=hello.protocol, daemon=PROTOCOL))


def checked_call(envelope: Any) -> Call:
    kind = envelope.WhichOneof("kind")
    if kind is None:
        raise BadInput("the message has no call in it: see Call in leased.proto")
    call: Call = from_protobuf(
        getattr(envelope, kind), lambda field, value: _check_for(field)(value)
    )
    return call


@functools.cache
def _check_for(field: Any) -> Callable[[Any], Any]:
    """A field's name gives its limit. Imported sizes are checked later, to tell the entry."""
    owner, unit = field.containing_type.name, field.name.rpartition("_")[2]
    if unit in _MOST and owner != "LearnedSize":
        return lambda value: within(field.name, value, _MOST[unit])
    if field.name in _NAMES and owner not in ("LearnedSize", "Fixture"):
        return name
    return {"outcome": _outcome, "priority": lambda level: max(-1, min(level, 1))}.get(
        field.name, lambda value: value
    )


def name(text: str) -> str:
    """From here on, a name is safe to print and to log."""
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
    """Only a leading run of managed cards can be leased as cuda:0, cuda:1 and so on."""
    if call.pinned_order and call.pinned_order[0] not in managed:
        raise BadInput(
            f"the process's first GPU, {name(call.pinned_order[0])}, is not one that the daemon "
            "manages: change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
        )


def learned_size(size: LearnedSize) -> tuple[str, str, Record]:
    if not (size.name and size.project):
        raise BadInput("a size needs a project and a name")
    runs = tuple(size.peak_bytes), tuple(size.counts)
    most = Most(0, 0, size.pooled_bytes, size.served_bytes, size.total_bytes, size.leaves_bytes)
    if size.needs not in NEEDS:
        raise BadInput('needs must be "card", "alone", "port" or ""')
    record = Record(*runs, size.seconds, size.fixture_bytes, size.allocator_only)
    record = record._replace(this_week=most, needs=NEEDS.index(size.needs))
    return name(size.project), name(size.name), checked_record(record)


def checked_record(record: Record) -> Record:
    peaks, counts, seconds, fixture_bytes = record[:4]
    if not 0 < len(peaks) == len(counts) <= RUNS_KEPT:
        raise BadInput(f"peak_bytes and counts need the same number of runs, from 1 to {RUNS_KEPT}")
    for peak, count in zip(peaks, counts, strict=True):
        within("peak_bytes", peak, MAX_BYTES), within("counts", count, MAX_CARDS)
    within("seconds", seconds or 0, MAX_SECONDS), within("fixture_bytes", fixture_bytes, MAX_BYTES)
    within("a size", max(*record.this_week, *record.week_before), MAX_BYTES)
    within("needs", record.needs, len(NEEDS) - 1)
    return record


def error_reply(error: Exception) -> Error:
    return Error(kind=type(error).__name__, message=str(error))
