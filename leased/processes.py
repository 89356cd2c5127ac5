"""What /proc says of a process. A pid and its start time name one process for good."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    start_ticks: int
    command: str


def read_process(pid: int) -> Process | None:
    """None if it has ended, or cannot be seen from here."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    if not fields or fields[0] in b"ZX":
        return None
    command = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, int(fields[1]), int(fields[19]), command)


def lineage(pid: int) -> Iterator[Process]:
    """The process, then its ancestors."""
    while pid > 0 and (process := read_process(pid)):
        yield process
        pid = process.parent


def digest(key: str) -> str:
    import hashlib  # slow to load, and a test process rarely needs it

    return hashlib.sha256(key.encode()).hexdigest()


def leave_farewell(key: str) -> None:
    """For a tenant that is done while no daemon listens, and whose process lives on.

    A socket's name needs no folder, and is among the few things that any user can read of a process.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as farewell:
        farewell.bind(f"\0leased-left-{digest(key)}")
        farewell.detach()


def has_left_farewell(pid: int, key_digest: str) -> bool:
    try:
        return f"@leased-left-{key_digest}".encode() in Path(f"/proc/{pid}/net/unix").read_bytes()
    except OSError:
        return False
