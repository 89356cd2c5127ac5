"""The gRPC socket. It serves the same calls as the JSON socket, with methods built from the schema."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from leased.daemon import wire
from leased.daemon.handler import Handler
from leased.errors import BadInput, Denied
from leased.protocol import Error, Reply, Sizes, Waiting
from leased.rpc.methods import METHODS, SERVICE, address, pb, to_protobuf
from leased.terms import MAX_MESSAGE_BYTES

MAX_CALLS_AT_ONCE = 4096  # bounds what clients can cost the daemon
_CODES = {"BadInput": grpc.StatusCode.INVALID_ARGUMENT, "Denied": grpc.StatusCode.PERMISSION_DENIED}


async def serve_grpc(handler: Handler, path: Path) -> Any:
    server = grpc.aio.server(
        options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
        maximum_concurrent_rpcs=MAX_CALLS_AT_ONCE,
    )
    handlers = {method.name: _method_handler(handler, field) for field, method in METHODS.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_insecure_port(address(path))
    await server.start()
    return server


def _method_handler(handler: Handler, field: str) -> Any:
    """Build the gRPC method for one field of `Call`."""

    async def stream(request: bytes, context: Any) -> AsyncIterator[bytes]:
        envelope, metadata = pb.Call(), dict(context.invocation_metadata())
        try:
            getattr(envelope, field).SetInParent()
            getattr(envelope, field).MergeFromString(request)
            caller = handler.caller_with(metadata.get("leased-token", ""))
            call = wire.checked_call(envelope)
        except (DecodeError, BadInput) as error:
            await context.abort(_CODES["BadInput"], str(error))
        except Denied as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        replies: asyncio.Queue[Reply] = asyncio.Queue()

        def send(reply: Reply) -> None:
            if replies.empty() or not isinstance(reply, Waiting):
                replies.put_nowait(reply)

        task = handler.handle(caller, call, send)
        try:
            while True:
                reply = await replies.get()
                if isinstance(reply, Error):
                    code = _CODES.get(reply.kind, grpc.StatusCode.INTERNAL)
                    await context.abort(code, reply.message)
                yield to_protobuf(pb.Reply, reply).SerializeToString()
                has_more = isinstance(reply, Waiting) or (isinstance(reply, Sizes) and reply.more)
                if not has_more:
                    return
        finally:
            if task:
                task.cancel()
            if field == "acquire":
                handler.abandon(caller, send)

    async def unary(request: bytes, context: Any) -> bytes:
        return b"".join([reply async for reply in stream(request, context)])

    if METHODS[field].streams:
        return grpc.unary_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)
