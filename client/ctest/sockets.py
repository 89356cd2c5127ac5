"""The sockets at which a test's process asks for its meter's page. native/ctest.c is the caller.

The caller sends one line: "=" and its CUDA_VISIBLE_DEVICES, or nothing if it has none. The answer's
first line is a path: of another such socket, of the page, or empty to go on without one. With a page
comes a second line, the tenant's number. A caller that gets no answer has been refused.
"""

import contextlib
import os
import socket
from pathlib import Path

from leased.client.cards import VISIBLE
from leased.peer import peer_of

SPEAKING_SECONDS = 5.0  # a caller speaks at once. One that is stopped must not hold up the rest


def listen_at(path: Path) -> socket.socket:
    """Listen at a socket that only this user can open."""
    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    os.fchmod(listener.fileno(), 0o600)  # which the path gets, on Linux
    listener.bind(os.fsencode(path))
    listener.listen(socket.SOMAXCONN)
    return listener


class Caller:
    """The next process that connects to `listener`, with its request. Making one waits for that."""

    def __init__(self, listener: socket.socket) -> None:
        self.connection = listener.accept()[0]
        self.connection.settimeout(SPEAKING_SECONDS)
        self.pid = peer_of(self.connection).pid
        self.visible: str | None = None  # its CUDA_VISIBLE_DEVICES
        with contextlib.suppress(OSError), self.connection.makefile("rb") as lines:
            text = os.fsdecode(lines.readline()).rstrip("\n")
            self.visible = text[1:] if text else None

    def answer(self, *lines: object) -> None:
        with self.connection, contextlib.suppress(OSError):
            self.connection.sendall(os.fsencode("".join(f"{line}\n" for line in lines)))


def ask_for_tenant(path: str) -> int:
    """Ask as the meter does, for a test that is itself a client of leased. Returns its tenant, or 0."""
    call = os.fsencode(f"={os.environ[VISIBLE]}\n" if VISIBLE in os.environ else "\n")
    number = ""
    with contextlib.suppress(OSError):
        while Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
                connection.connect(os.fsencode(path))
                connection.sendall(call)
                path, _, number = os.fsdecode(lines.read()).partition("\n")
    return int(number or 0)
