"""What /proc says of a process. A pid and its start time name one process for good."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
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


def lives(process: Process) -> bool:
    found = read_process(process.pid)
    return found is not None and found.start_ticks == process.start_ticks


def seconds_since_start(process: Process) -> float:
    """At the least, since its start is known only to a tick."""
    started_at = (process.start_ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_at


def ticks_ago(seconds: float) -> int:
    """That moment, as a process's start is given."""
    return max(
        int((time.clock_gettime(time.CLOCK_BOOTTIME) - seconds) * os.sysconf("SC_CLK_TCK")), 0
    )


def owner_of(process: Process) -> int | None:
    """The real uid."""
    try:
        return int(Path(f"/proc/{process.pid}/status").read_bytes().split(b"\nUid:")[1].split()[0])
    except OSError:
        return None


def shares_our_pids(pid: int) -> bool:
    """False for a process in another pid namespace, as in a container, and for one that has ended."""

    def depth(name: object) -> int:
        status = Path(f"/proc/{name}/status").read_bytes()
        return len(status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split())

    try:
        return depth(pid) == depth("self")
    except OSError:
        return False


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def environment_of(pid: int) -> dict[str, str]:
    """The variables that it was started with. Empty if we may not read them."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def with_descendants(ancestors: Sequence[Process]) -> list[Process]:
    roots = {ancestor.pid for ancestor in ancestors}
    lines = (list(lineage(pid)) for pid in all_pids() if pid != os.getpid() and pid not in roots)
    return [*ancestors, *(line[0] for line in lines if any(p.pid in roots for p in line))]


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
