"""Write to a tenant's standard error, through a descriptor that the tenant has sent.

A process that hangs in C cannot print why it is being ended, nor one that waits to grow why it
waits. So the daemon does that for them. A pipe's descriptor only names the pipe (O_PATH), so that its
reader is not kept waiting by a daemon that has been stopped.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from leased.text import printable

WRITE_SECONDS = 2.0  # the longest wait for a write, since the log may have no reader
_MAX_TOKEN_BYTES = 64


class JobLogs:
    def __init__(self) -> None:
        self._descriptors: dict[int, int] = {}

    def listen(self, path: Path, tenant_with: Callable[[str], int]) -> None:
        """Receive descriptors at this socket. Each comes with a token, which names its tenant."""
        path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(os.fsencode(path))
        asyncio.get_running_loop().add_reader(self._socket, self._receive, tenant_with)

    def _receive(self, tenant_with: Callable[[str], int]) -> None:
        with contextlib.suppress(OSError):
            token, descriptors, _, _ = socket.recv_fds(self._socket, _MAX_TOKEN_BYTES, maxfds=1)
            if descriptors and (tenant := tenant_with(token.decode(errors="replace"))):
                self.drop(tenant)
                self._descriptors[tenant] = descriptors.pop()
            for descriptor in descriptors:
                os.close(descriptor)

    def drop(self, tenant: int) -> None:
        """Close a tenant's log. Until then, whoever reads the tenant's output waits for its end."""
        if tenant in self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self._descriptors.pop(tenant))

    def start_writing(self, tenant: int, text: str) -> threading.Thread | None:
        """Write on a thread, since a write may block. Return None if the tenant has sent no log."""
        if tenant not in self._descriptors:
            return None
        lines = "\n".join(map(printable, text.split("\n")))
        arguments = os.dup(self._descriptors[tenant]), f"\nleased: {lines}\n".encode()
        writer = threading.Thread(target=_write, args=arguments, daemon=True)
        writer.start()
        return writer

    async def write(self, tenant: int, text: str) -> None:
        if writer := self.start_writing(tenant, text):
            await asyncio.to_thread(writer.join, WRITE_SECONDS)


def _write(descriptor: int, line: bytes) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, descriptor)
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_PATH:
            path = f"/proc/self/fd/{descriptor}"
            if not os.readlink(path).startswith("pipe:"):
                return  # or anyone could have the daemon write to its own files
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            opened.callback(os.close, descriptor)
        os.write(descriptor, line)
