"""The sockets at which a test's process asks for its meter's page. native/ctest.c is the caller.

The caller sends one line: "=" and its CUDA_VISIBLE_DEVICES, or nothing if it has none. The answer's
first line is a path: of another such socket, of the page, or empty to go on without one. With a page
comes a second line, the tenant's number. A caller that gets no answer has been refused.
"""

import contextlib
import os
import socket
import struct
from pathlib import Path

from leased.client.cards import VISIBLE

SPEAKING_SECONDS = 5.0  # a caller speaks at once, unless it has been stopped


def open_door(path: Path) -> socket.socket:
    door = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    os.fchmod(door.fileno(), 0o600)  # which the path gets, on Linux
    door.bind(os.fsencode(path))
    door.listen(socket.SOMAXCONN)
    return door


class Caller:
    def __init__(self, door: socket.socket) -> None:
        self.line = door.accept()[0]
        self.line.settimeout(SPEAKING_SECONDS)
        credentials = self.line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid: int = struct.unpack("iII", credentials)[0]
        self.visible: str | None = None
        with contextlib.suppress(OSError), self.line.makefile("rb") as lines:
            text = os.fsdecode(lines.readline()).rstrip("\n")
            self.visible = text[1:] if text else None

    def answer(self, *lines: object) -> None:
        with self.line, contextlib.suppress(OSError):
            self.line.sendall(os.fsencode("".join(f"{line}\n" for line in lines)))


def knock(path: str) -> int:
    """As the meter does, for a test that is itself a client of leased. Returns its tenant, or 0."""
    call = os.fsencode(f"={os.environ[VISIBLE]}\n" if VISIBLE in os.environ else "\n")
    number = ""
    with contextlib.suppress(OSError):
        while Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as lines:
                line.connect(os.fsencode(path))
                line.sendall(call)
                path, _, number = os.fsdecode(lines.read()).partition("\n")
    return int(number or 0)
