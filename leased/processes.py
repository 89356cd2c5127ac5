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
    """Return the process with this pid, or None if it has ended or cannot be seen from here."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    if not fields or fields[0] in b"ZX":  # a zombie, or dead
        return None
    command = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, parent=int(fields[1]), start_ticks=int(fields[19]), command=command)


def find_process(pid: int, start_ticks: int) -> Process | None:
    """Like `read_process`, but None too if the pid has since gone to another process."""
    process = read_process(pid)
    return process if process and process.start_ticks == start_ticks else None


def lineage(pid: int) -> Iterator[Process]:
    """Yield the process, then its ancestors."""
    while pid > 0 and (process := read_process(pid)):
        yield process
        pid = process.parent


def lives(process: Process) -> bool:
    return find_process(process.pid, process.start_ticks) is not None


def seconds_since_start(process: Process) -> float:
    """Return the process's age, rounded down, since its start is known only to a tick."""
    started_at = (process.start_ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_at


def ticks_ago(seconds: float) -> int:
    """Return the moment so many seconds ago, in the unit of `Process.start_ticks`."""
    since_boot = time.clock_gettime(time.CLOCK_BOOTTIME) - seconds
    return max(int(since_boot * os.sysconf("SC_CLK_TCK")), 0)


def status_field(pid: int | str, name: str) -> list[bytes] | None:
    """Return the values on one line of /proc/PID/status, or None if the file cannot be read."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None
    return status.partition(f"\n{name}:".encode())[2].partition(b"\n")[0].split()


def owner_of(process: Process) -> int | None:
    """Return the process's real uid."""
    uids = status_field(process.pid, "Uid")
    return int(uids[0]) if uids else None


def shares_our_pids(pid: int) -> bool:
    """Whether the process lives, and in our pid namespace rather than a container's."""
    theirs, ours = status_field(pid, "NSpid"), status_field("self", "NSpid")
    return theirs is not None and ours is not None and len(theirs) == len(ours)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def environment_of(pid: int) -> dict[str, str]:
    """Return the variables that the process was started with, or none if we may not read them."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def with_descendants(ancestors: Sequence[Process]) -> list[Process]:
    """Return these processes, and then all their descendants but the caller."""
    roots = {ancestor.pid for ancestor in ancestors}
    chains = (list(lineage(pid)) for pid in all_pids() if pid != os.getpid() and pid not in roots)
    return [*ancestors, *(chain[0] for chain in chains if any(p.pid in roots for p in chain))]


def digest(key: str) -> str:
    import hashlib  # slow to load, and a test process rarely needs it

    return hashlib.sha256(key.encode()).hexdigest()


def leave_exit_marker(key: str) -> None:
    """Leave an exit marker, for a tenant that ends while no daemon listens and whose process lives on.

    The marker is an abstract socket. Its name needs no folder, and any user can read it in /proc.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as marker:
        marker.bind(f"\0leased-left-{digest(key)}")
        marker.detach()


def has_exit_marker(pid: int, key_digest: str) -> bool:
    try:
        return f"@leased-left-{key_digest}".encode() in Path(f"/proc/{pid}/net/unix").read_bytes()
    except OSError:
        return False
