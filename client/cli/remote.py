"""Calls to the daemon's gRPC socket."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import grpc

from leased.client import cards
from leased.client.connection import Connection, ConnectionLost
from leased.client.discovery import SERVICE_REMEDY, Daemon
from leased.errors import BadInput, Denied, LeasedError, Unreachable
from leased.protocol import FIELD_OF, Call, HelloCall, Welcome
from leased.rpc.methods import METHODS, SERVICE, address, from_protobuf, pb, to_protobuf
from leased.rpc.paths import grpc_socket

R = TypeVar("R")
ANSWER_SECONDS = 5.0  # for a hello or a status. A person is waiting, and a healthy daemon is quick
WORK_SECONDS = 300.0  # for any other call, such as a report on a long history or a large import
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
)
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: BadInput,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.INTERNAL: LeasedError,
}


class Remote:
    """A gRPC channel to the daemon. `welcome` has the token that says who is calling."""

    def __init__(self, channel: Any, welcome: Welcome) -> None:
        self._channel, self.welcome = channel, welcome

    def replies(self, call: Call) -> Iterator[Any]:
        field = FIELD_OF[type(call)]
        method = METHODS[field]
        request = getattr(to_protobuf(pb.Call, call), field).SerializeToString()
        kind = self._channel.unary_stream if method.streams else self._channel.unary_unary
        stub = kind(f"/{SERVICE}/{method.name}", response_deserializer=pb.Reply.FromString)
        try:
            answer = stub(
                request,
                metadata=[("leased-token", self.welcome.token)],
                timeout=ANSWER_SECONDS if field == "status" else WORK_SECONDS,
            )
            for reply in answer if method.streams else [answer]:
                yield from_protobuf(getattr(reply, reply.WhichOneof("kind")))
        except grpc.RpcError as error:
            if error.code() in _ERRORS:
                raise _ERRORS[error.code()](error.details()) from None
            raise Unreachable(
                f"the daemon stopped answering ({error.code().name}): see `leasectl doctor`"
            ) from None

    def call(self, call: Call, answer: type[R]) -> R:
        reply: R = next(self.replies(call))
        return reply


@contextlib.contextmanager
def connect(start: bool = False) -> Iterator[Remote]:
    """Connect without waiting out a restart. With `start`, start the user's own daemon if need be."""
    daemon = Daemon()
    if daemon.has_others() and (other := daemon.for_cards(cards.probe().cards)).is_running():
        daemon = other
    if start and daemon.is_personal:
        daemon.connect(since=float("inf")).close()
    try:
        with contextlib.closing(Connection(daemon.socket, ANSWER_SECONDS)) as plain:
            welcome = plain.greet(HelloCall(observer=True))
            with grpc.insecure_channel(address(grpc_socket(daemon.socket)), _OPTIONS) as channel:
                yield Remote(channel, welcome)
    except ConnectionLost as lost:
        remedy = (
            "One starts with your first job; for a shared one, see `leasectl install`"
            if daemon.is_personal
            else SERVICE_REMEDY
        )
        raise Unreachable(f"no daemon answers at {daemon.socket} ({lost}). {remedy}.") from None
