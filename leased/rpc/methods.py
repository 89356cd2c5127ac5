"""The gRPC methods, read from the schema, by the field of `Call` that each one stands for."""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from leased.rpc import leased_pb2 as pb

SERVICE = "leased.v1.Leased"


class Method(NamedTuple):
    name: str
    field: str
    streams: bool


_FIELD_OF = {field.message_type: field.name for field in pb.Call.DESCRIPTOR.fields}
METHODS = {
    _FIELD_OF[method.input_type]: Method(
        method.name, _FIELD_OF[method.input_type], method.server_streaming
    )
    for method in pb.DESCRIPTOR.services_by_name["Leased"].methods
}


def address(path: Path) -> str:
    return f"unix:{quote(os.fsencode(path))}"
