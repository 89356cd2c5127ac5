"""All that a client sends is checked here."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

from google.protobuf import json_format

from leased import __version__
from leased.core import events
from leased.core.needs import UNDECLARED, Test
from leased.core.sizing import RUNS_KEPT, Record
from leased.errors import BadInput
from leased.protocol import AcquireCall, Call, Error, LearnedSize, PlanCall
from leased.rpc.methods import from_protobuf, pb
from leased.structs import changed
from leased.terms import MAX_CARDS, MAX_NAME_LENGTH
from leased.text import wire_name
from leased.units import MAX_BYTES, MAX_SECONDS

OUTCOMES = ("passed", "failed", "skipped", "retried", "unused")
_NAMES = ("name", "names", "project", "job_id", "job_name", "card", "pattern", "user")
_MOST = {"bytes": MAX_BYTES, "seconds": MAX_SECONDS, "fraction": 1, "counts": MAX_CARDS}


def parse_line(line: bytes) -> Call:
    try:
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise TypeError("it is not a JSON object")
        try:
            envelope = pb.Call(**fields)  # twenty times as fast, for the usual spelling
        except (TypeError, ValueError, SystemError):
            envelope = json_format.ParseDict(fields, pb.Call(), ignore_unknown_fields=True)
    except Exception as error:  # protobuf raises many kinds, SystemError among them
        cause = wire_name(str(error.__cause__ or error)[:200])
        raise BadInput(f"the line is not a Call of leased.proto: {cause}") from None
    return checked_call(envelope)


def checked_call(envelope: Any) -> Call:
    kind = envelope.WhichOneof("kind")
    if kind is None:
        raise BadInput(f"this call is unknown to leased {__version__}: upgrade the daemon")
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


def on_managed_cards(call: AcquireCall, managed: Collection[str]) -> AcquireCall:
    """Only a leading run of them can be leased as cuda:0, cuda:1 and so on."""
    order = tuple(dict.fromkeys(call.pinned_order))
    usable = next((at for at, uuid in enumerate(order) if uuid not in managed), len(order))
    if order and not usable:
        raise BadInput(
            f"the process's first GPU, {name(order[0])}, is not one that the daemon manages: "
            "change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
        )
    return changed(call, pinned_order=order[:usable])


def learned_size(size: LearnedSize) -> tuple[str, str, Record]:
    if not (size.name and size.project):
        raise BadInput("a size needs a project and a name")
    runs = tuple(size.peak_bytes), tuple(size.counts)
    record = Record(*runs, size.seconds, size.fixture_bytes, size.allocator_only)
    return name(size.project), name(size.name), checked_record(record)


def checked_record(record: Record) -> Record:
    peaks, counts, seconds, fixture_bytes, _ = record
    if not 0 < len(peaks) == len(counts) <= RUNS_KEPT:
        raise BadInput(f"peak_bytes and counts need the same number of runs, from 1 to {RUNS_KEPT}")
    for peak, count in zip(peaks, counts, strict=True):
        within("peak_bytes", peak, MAX_BYTES), within("counts", count, MAX_CARDS)
    within("seconds", seconds or 0, MAX_SECONDS), within("fixture_bytes", fixture_bytes, MAX_BYTES)
    return record


def error_reply(error: Exception) -> Error:
    return Error(kind=type(error).__name__, message=str(error))
