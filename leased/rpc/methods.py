"""The gRPC methods, read from the schema, and conversions between protobuf and `protocol.py`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from leased import protocol
from leased.rpc import leased_pb2
from leased.structs import to_json

SERVICE = "leased.v1.Leased"
pb: Any = leased_pb2


class Method(NamedTuple):
    name: str
    streams: bool


_FIELD_OF = {field.message_type: field.name for field in pb.Call.DESCRIPTOR.fields}
METHODS = {  # by the field of `Call` that each one stands for
    _FIELD_OF[method.input_type]: Method(method.name, method.server_streaming)
    for method in pb.DESCRIPTOR.services_by_name["Leased"].methods
}


def address(path: Path) -> str:
    return f"unix:{quote(os.fsencode(path))}"


def to_protobuf(envelope: Any, message: protocol.Call | protocol.Reply) -> Any:
    """Wrap a message in `envelope`, which is protobuf's `Call` or `Reply`."""
    return envelope(**{protocol.FIELD_OF[type(message)]: json.loads(to_json(message))})


def from_protobuf(
    message: Any, check: Callable[[Any, Any], Any] = lambda field, value: value
) -> Any:
    """Convert a protobuf message. `check(field, value)` sees each scalar, and returns what to keep."""
    fields = {}
    for field, value in message.ListFields():
        if hasattr(value, "ListFields"):
            value = from_protobuf(value, check)
        elif hasattr(value, "items"):
            value = {key: check(field, entry) for key, entry in value.items()}
        elif isinstance(value, str | int | float):
            value = check(field, value)
        else:
            value = tuple(
                from_protobuf(v, check) if field.message_type else check(field, v) for v in value
            )
        fields[field.name] = value
    name = message.DESCRIPTOR.full_name.removeprefix("leased.v1.").replace(".", "")
    return getattr(protocol, name)(**fields)
