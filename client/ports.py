"""A TCP port for a lease."""

import contextlib
import socket

from leased.terms import PORTS_PER_LEASE


def free_port(first: int) -> int:
    """The first of a lease's ports that no other program has taken. With 0, any free port."""
    for port in range(first, first + PORTS_PER_LEASE):
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return int(trial.getsockname()[1])
    return first
