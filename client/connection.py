"""JSON lines to and from the daemon, with the standard library only and no thread."""

import contextlib
import json
import os
import select
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from leased import structs
from leased.client.unmocked import getpid
from leased.errors import BY_NAME, Denied, LeasedError, Unreachable, other_protocol
from leased.protocol import FIELD_OF, REPLIES, Call, Error, HelloCall, Recall, Reply, Welcome
from leased.terms import NOTICE_SECONDS, PROTOCOL
from leased.units import format_duration

R = TypeVar("R")
_READ_BYTES = 65536
_encode = json.JSONEncoder(separators=(",", ":"), default=vars).encode  # only fields that are set


class ConnectionLost(Exception):
    """The daemon is not there, and may be restarting."""


class Connection:
    """One connection to the daemon's JSON socket. `Link` replaces it when it is lost."""

    def __init__(self, path: Path, silence_seconds: float) -> None:
        self._path = path
        self.silence_seconds = silence_seconds  # how long the daemon may say nothing
        self.tell: Callable[[str], None] = lambda text: None  # tells the user of a long silence
        self._owner = getpid()
        self._buffer = b""
        self.recalled = 0  # the latest lease that the daemon has recalled
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.settimeout(silence_seconds)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        try:
            self._socket.connect(os.fsencode(path))
        except PermissionError:
            self.close()
            raise Denied(f"this user may not open {path}: see `leasectl doctor`") from None
        except OSError as error:
            self.close()
            raise ConnectionLost(error.strerror) from None

    def send(self, call: Call) -> None:
        line = _encode({FIELD_OF[type(call)]: call}).encode() + b"\n"
        try:
            self._socket.sendall(line, socket.MSG_NOSIGNAL)
        except BrokenPipeError:
            pass  # `receive` finds the daemon's last reply, or the end
        except OSError as error:
            raise self._as_own_error(error) from None

    def receive(self) -> Reply:
        """Wait for the next reply. One that is an error is raised."""
        while b"\n" not in self._buffer:
            try:
                self._await_data()
                data = self._socket.recv(_READ_BYTES)
            except OSError as error:
                raise self._as_own_error(error) from None
            if not data:
                raise ConnectionLost("it closed the connection")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            kind, body = json.loads(line).popitem()
            reply: Reply = structs.read(REPLIES[kind], body)
        except (ValueError, AttributeError, KeyError, TypeError):
            raise Unreachable(
                f"what answers at {self._path} is not leased: check LEASED_SOCKET"
            ) from None
        if isinstance(reply, Recall):
            self.recalled = reply.lease
        if isinstance(reply, Error):
            raise BY_NAME.get(reply.kind, LeasedError)(reply.message)
        return reply

    def _await_data(self) -> None:
        """Wait out a silence, with notices: the daemon is alive, but its host may be thrashing."""
        left = self.silence_seconds
        while not self._poll.poll(min(left, NOTICE_SECONDS) * 1000):
            if (left := left - NOTICE_SECONDS) <= 0:
                raise TimeoutError
            self.tell(
                f"the daemon is silent, so this job waits for up to {format_duration(left)} more."
            )

    def has_news(self) -> bool:
        """Whether the daemon has said anything unasked, or has gone."""
        return bool(self._buffer or self._poll.poll(0))

    def ask(self, call: Call, answer: type[R]) -> R:
        self.send(call)
        return self.await_answer(answer)

    def greet(self, hello: HelloCall) -> Welcome:
        welcome = self.ask(structs.changed(hello, protocol=PROTOCOL), Welcome)
        if welcome.protocol != PROTOCOL:
            raise Unreachable(other_protocol(client=PROTOCOL, daemon=welcome.protocol))
        return welcome

    def await_answer(self, answer: type[R]) -> R:
        """Return the first reply of this type, and skip those before it."""
        while not isinstance(reply := self.receive(), answer):
            pass
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if getpid() == self._owner:  # forked children would keep it open
                self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            self._socket.close()

    def _as_own_error(self, error: OSError) -> Exception:
        if isinstance(error, TimeoutError):
            return Unreachable(
                f"the daemon at {self._path} has said nothing for {format_duration(self.silence_seconds)}. "
                "Restart it: systemctl restart leased"
            )
        return ConnectionLost(error.strerror)
