"""The daemon's gRPC door."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from leased.client.connection import Connection, ConnectionLost, Message
from leased.client.discovery import Daemon
from leased.errors import BadInput, Denied, LeasedError, Unreachable
from leased.rpc import leased_pb2 as pb
from leased.rpc.methods import METHODS, SERVICE, address
from leased.rpc.paths import grpc_socket

ANSWER_SECONDS = 5.0
WORK_SECONDS = 300.0
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: BadInput,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.INTERNAL: LeasedError,
}


class Remote:
    def __init__(self, channel: Any, welcome: Message) -> None:
        self._channel, self.welcome = channel, welcome

    def replies(self, field: str, **arguments: Any) -> Iterator[Message]:
        """The body of each reply to the call that has this `field` in `Call`."""
        method = METHODS[field]
        request = getattr(pb.Call(**{field: arguments}), field).SerializeToString()
        kind = self._channel.unary_stream if method.streams else self._channel.unary_unary
        call = kind(f"/{SERVICE}/{method.name}", response_deserializer=pb.Reply.FromString)
        try:
            answer = call(
                request,
                metadata=[("leased-token", self.welcome["token"])],
                timeout=ANSWER_SECONDS if field == "status" else WORK_SECONDS,
            )
            for reply in answer if method.streams else [answer]:
                yield as_dict(getattr(reply, reply.WhichOneof("kind")))
        except grpc.RpcError as error:
            if error.code() in _ERRORS:
                raise _ERRORS[error.code()](error.details()) from None
            raise Unreachable(
                f"the daemon stopped answering ({error.code().name}): see `leasectl doctor`"
            ) from None

    def call(self, field: str, **arguments: Any) -> Message:
        return next(self.replies(field, **arguments))


@contextlib.contextmanager
def connect(start: bool = False) -> Iterator[Remote]:
    """People wait for the answer, so this does not wait out a restart."""
    daemon = Daemon()
    if start and daemon.is_personal:
        daemon.connect(since=float("inf")).close()
    try:
        with contextlib.closing(Connection(daemon.socket, ANSWER_SECONDS)) as plain:
            welcome = plain.ask("hello", {"observer": True}, "welcome")
            options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
            options.append(("grpc.default_authority", "localhost"))  # type: ignore[arg-type]
            with grpc.insecure_channel(address(grpc_socket(daemon.socket)), options) as channel:
                yield Remote(channel, welcome)
    except ConnectionLost as lost:
        remedy = (
            "One starts with your first job; for a shared one, see `leasectl install`"
            if daemon.is_personal
            else "Start it (systemctl start leased), or check LEASED_SOCKET"
        )
        raise Unreachable(f"no daemon answers at {daemon.socket} ({lost}). {remedy}.") from None


def as_dict(message: Any) -> Message:
    """Every field, with numbers as numbers and None for what is unknown."""
    result: Message = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif not isinstance(value, str | int | float):
            value = [as_dict(entry) if field.message_type else entry for entry in value]
        result[field.name] = value
    return result
