"""JSON lines on a Unix socket. No client, however slow or talkative, holds up another."""

import asyncio
from typing import cast

from leased.daemon import wire
from leased.daemon.handler import Handler
from leased.daemon.operations import Caller
from leased.errors import BadInput, LeasedError
from leased.peer import peer_of
from leased.protocol import FIELD_OF, GoOnCall, Reply, Waiting
from leased.structs import to_json
from leased.terms import MAX_MESSAGE_BYTES

# A tenant that goes from test to test is read this seldom. Waking the daemon for each of its lines
# would cost it more than an empty test does.
GATHER_SECONDS = 0.005


class JsonConnection(asyncio.Protocol):
    """One client's connection. Its calls are served in order, one at a time."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._caller: Caller | None = None
        self._buffer = bytearray()
        self._task: asyncio.Task[None] | None = None
        self._congested = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer = peer_of(transport.get_extra_info("socket"))
        try:
            self._caller = self._handler.connected(peer.uid, peer.pid)
        except LeasedError as error:
            self._refuse(error)

    def connection_lost(self, error: Exception | None) -> None:
        if self._task:
            self._task.cancel()
        if self._caller:
            self._handler.disconnected(self._caller)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._serve_one()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._serve_one()

    def _serve_one(self, finished: object = None) -> None:
        """Serve the next line if there is one, and arrange for the line after it."""
        if self._transport.is_closing() or not self._caller:
            return
        end = self._buffer.find(b"\n")
        if (end if end >= 0 else len(self._buffer)) > MAX_MESSAGE_BYTES:
            return self._refuse(BadInput(f"a message is over {MAX_MESSAGE_BYTES} bytes"))
        if end < 0:
            return self._transport.resume_reading()
        if self._congested or (self._task and not self._task.done()):
            return self._transport.pause_reading()
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        call = None
        try:
            if line.strip():
                call = wire.parse_line(line)
                self._task = self._handler.handle(self._caller, call, self._send)
        except BadInput as error:
            self._send(wire.error_reply(error))
        if self._task and not self._task.done():
            self._task.add_done_callback(self._serve_one)
        elif self._buffer:  # other clients get a turn first
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._serve_one)
        elif isinstance(call, GoOnCall):
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._serve_one)
        else:
            self._transport.resume_reading()

    def _send(self, reply: Reply) -> None:
        is_unwanted = self._congested and isinstance(reply, Waiting)
        if not (self._transport.is_closing() or is_unwanted):
            self._transport.write(to_json({FIELD_OF[type(reply)]: reply}).encode() + b"\n")

    def _refuse(self, error: LeasedError) -> None:
        self._send(wire.error_reply(error))
        self._transport.close()
