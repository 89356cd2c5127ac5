"""The same calls over gRPC. The methods are built from the schema."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from leased.daemon.handler import Handler
from leased.daemon.wire import Reply
from leased.errors import Denied
from leased.rpc import leased_pb2 as pb
from leased.rpc.methods import METHODS, SERVICE, Method, address
from leased.terms import MAX_MESSAGE_BYTES

MAX_CALLS_AT_ONCE = 4096
_CODES = {"BadInput": grpc.StatusCode.INVALID_ARGUMENT, "Denied": grpc.StatusCode.PERMISSION_DENIED}


async def serve_grpc(handler: Handler, path: Path) -> Any:
    server = grpc.aio.server(
        options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
        maximum_concurrent_rpcs=MAX_CALLS_AT_ONCE,
    )
    handlers = {method.name: _method_handler(handler, method) for method in METHODS.values()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_insecure_port(address(path))
    await server.start()
    return server


def _method_handler(handler: Handler, method: Method) -> Any:
    async def stream(request: bytes, context: Any) -> AsyncIterator[bytes]:
        call = pb.Call()
        try:
            getattr(call, method.field).SetInParent()
            getattr(call, method.field).MergeFromString(request)
            caller = handler.caller_with(
                dict(context.invocation_metadata()).get("leased-token", "")
            )
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a message of leased.proto")
        except Denied as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        replies: asyncio.Queue[Reply] = asyncio.Queue()

        def send(reply: Reply) -> None:
            if replies.empty() or "waiting" not in reply:
                replies.put_nowait(reply)

        task = handler.handle(caller, call, send)
        try:
            while True:
                reply = await replies.get()
                if failure := reply.get("error"):
                    code = _CODES.get(failure["kind"], grpc.StatusCode.INTERNAL)
                    await context.abort(code, failure["message"])
                yield pb.Reply(**reply).SerializeToString()
                if "waiting" not in reply and not reply.get("sizes", {}).get("more"):
                    return
        finally:
            if task:
                task.cancel()
            if method.field == "acquire":
                handler.abandon(caller, send)

    async def unary(request: bytes, context: Any) -> bytes:
        return b"".join([reply async for reply in stream(request, context)])

    if method.streams:
        return grpc.unary_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(unary)
