"""Between the messages of proto/ and the scheduler's events. All that a client sends is checked here."""

import json
from typing import Any

from google.protobuf import json_format

from leased.core import events
from leased.core.model import Fixture, Held, Lease
from leased.core.needs import STARTUP, UNDECLARED, Demand, Test
from leased.core.sizes import RUNS_KEPT, Record
from leased.errors import BadInput
from leased.rpc import leased_pb2 as pb
from leased.terms import MAX_CARDS, MAX_NAME_LENGTH, Shed
from leased.text import wire_name
from leased.units import MAX_BYTES, MAX_SECONDS, Size

Reply = dict[str, Any]
OUTCOMES = ("passed", "failed", "skipped", "retried", "unused")


def parse_call(line: bytes) -> pb.Call:
    try:
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise TypeError("it is not a JSON object")
        try:
            return pb.Call(**fields)  # twenty times as fast, for the usual spelling
        except (TypeError, ValueError):
            return json_format.ParseDict(fields, pb.Call(), ignore_unknown_fields=True)
    except (ValueError, TypeError, OverflowError, RecursionError, json_format.Error) as error:
        raise BadInput(
            f"the line is not a Call of leased.proto: {wire_name(str(error)[:200])}"
        ) from None


def name(text: str) -> str:
    """From here on, a name is safe to print and to log."""
    if len(text) > MAX_NAME_LENGTH:
        raise BadInput(f"a name is over {MAX_NAME_LENGTH} characters long: shorten it")
    return wire_name(text)


def within(what: str, value: Any, most: float) -> Any:
    if not 0 <= value <= most:  # NaN too
        raise BadInput(f"{what} must be between 0 and {most}, not {value}")
    return value


def demand(message: pb.Demand) -> Demand:
    if not message.ByteSize():
        return UNDECLARED
    memory = None
    if message.HasField("memory_bytes"):
        memory = Size(within("memory_bytes", message.memory_bytes, MAX_BYTES))
    elif message.HasField("memory_fraction"):
        memory = Size(fraction=within("memory_fraction", message.memory_fraction, 1))
    count = message.count if message.HasField("count") else None
    return Demand(memory, count, message.exclusive, message.all_cards, message.alone)


def _held(messages: Any) -> dict[str, Held]:
    within("the number of cards", len(messages), MAX_CARDS)
    return {
        held.card: Held(
            held.context,
            *(
                within("a size", size, MAX_BYTES)
                for size in (held.allocator_bytes, held.cache_bytes, held.peak_bytes)
            ),
        )
        for held in messages
    }


def activity(call: pb.MeasureCall | pb.ReleaseCall) -> events.Activity:
    if not call.HasField("activity"):
        return events.Activity()
    seen = call.activity
    fixture_bytes = within("fixture_bytes", seen.fixture_bytes, MAX_BYTES)
    return events.Activity(
        _held(seen.held), seen.idle, seen.children, seen.allocator, fixture_bytes
    )


def planned(tenant: int, call: pb.PlanCall) -> events.Planned:
    tests = []
    for batch in call.batches:
        declared, fixtures = demand(batch.demand), frozenset(batch.fixtures)
        if len(batch.indexes) != len(batch.names):
            raise BadInput("a plan needs one index for each name")
        pairs = zip(batch.names, batch.indexes, strict=True)
        tests += [Test(name(text), declared, fixtures, index) for text, index in pairs]
    return events.Planned(tenant, tests, call.first, call.last, call.dispatch, call.keep_order)


def requested(tenant: int, call: pb.AcquireCall, managed: Any) -> events.Requested:
    test = None
    if not call.from_plan:
        title = STARTUP if call.startup else name(call.name) or "unnamed"
        test = Test(title, demand(call.demand), frozenset(call.fixtures))
    order = tuple(dict.fromkeys(call.pinned_order))
    # Only a leading run of managed cards can be leased as cuda:0, cuda:1 and so on.
    usable = next((at for at, uuid in enumerate(order) if uuid not in managed), len(order))
    if order and not usable:
        raise BadInput(
            f"the process's first GPU, {name(order[0])}, is not one that the daemon manages: "
            "change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
        )
    return events.Requested(
        tenant=tenant,
        test=test,
        sequence=call.sequence,
        timeout_seconds=within("timeout_seconds", call.timeout_seconds, MAX_SECONDS) or 3600,
        waited_seconds=within("waited_seconds", call.waited_seconds, MAX_SECONDS),
        pinned_order=order[:usable],
        held=_held(call.held),
        fixtures=tuple(Fixture(live.name, dict(live.bytes), live.costly) for live in call.live),
        capped=call.capped,
        sheds=call.sheds,
        shed=Shed(min(call.shed, Shed.PROCESS)),
    )


def released(tenant: int, call: pb.ReleaseCall, may_learn: bool) -> events.Released:
    outcome = call.outcome or "passed"
    if outcome not in OUTCOMES:
        raise BadInput(f"the outcome must be one of {', '.join(OUTCOMES)}")
    return events.Released(tenant, outcome, activity(call), may_learn and not call.forget)


def learned_size(size: pb.LearnedSize) -> tuple[str, str, Record]:
    if not (size.name and size.project):
        raise BadInput("a size needs a project and a name")
    if not 0 < len(size.peak_bytes) == len(size.counts) <= RUNS_KEPT:
        raise BadInput(f"peak_bytes and counts need the same number of runs, from 1 to {RUNS_KEPT}")
    record = Record(
        tuple(within("peak_bytes", peak, MAX_BYTES) for peak in size.peak_bytes),
        tuple(within("counts", count, MAX_CARDS) for count in size.counts),
        within("seconds", size.seconds, MAX_SECONDS) if size.HasField("seconds") else None,
        within("fixture_bytes", size.fixture_bytes, MAX_BYTES),
        size.allocator_only,
    )
    return name(size.project), name(size.name), record


def size_reply(project: str, title: str, record: Record) -> Reply:
    return {
        "project": project,
        "name": title,
        "peak_bytes": record.peak_bytes,
        "counts": record.counts,
        "seconds": record.seconds,
        "fixture_bytes": record.fixture_bytes,
        "allocator_only": record.allocator_only,
    }


def grant_reply(lease: Lease, multi_gpu_environment: dict[str, str]) -> Reply:
    return {
        "lease": lease.id,
        "cards": lease.cards,
        "order": lease.tenant.order,
        "memory_bytes": lease.memory_bytes,
        "exclusive": lease.exclusive,
        "alone": lease.alone,
        "source": lease.need.source,
        "port": lease.port,
        "environment": multi_gpu_environment if len(lease.cards) > 1 else {},
        "index": lease.index,
    }


def refusal_reply(refuse: events.Refuse) -> Reply:
    index = refuse.test.index if refuse.test else None
    return {"cause": refuse.cause, "message": refuse.message, "index": index}


def usage_reply(usage: events.Usage) -> Reply:
    return {
        "peak_bytes": usage.peak_bytes,
        "count": usage.count,
        "allocator_only": usage.allocator_only,
        "overrun": usage.overrun,
        "other_bytes": usage.other_bytes,
    }


def error_reply(error: Exception) -> Reply:
    return {"error": {"kind": type(error).__name__, "message": str(error)}}
