"""TCP ports: one for a lease, and those that this process has."""

import contextlib
import os
import socket
from pathlib import Path

from leased.terms import PORTS_PER_LEASE


def free_port(first: int) -> int:
    """The first of a lease's ports that no other program has taken. With 0, any free port."""
    for port in range(first, first + PORTS_PER_LEASE):
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return int(trial.getsockname()[1])
    return first


def own_ports() -> set[int]:
    """The TCP ports that this process's open sockets are bound to."""
    opened, ports = set(), set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            opened.add(os.readlink(link))
    for table in Path("/proc/self/net").glob("tcp*"):
        rows = (line.split() for line in table.read_text().splitlines()[1:])
        ports |= {int(row[1].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in opened}
    return ports
