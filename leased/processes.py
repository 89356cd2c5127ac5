"""What /proc says of a process. A pid and its start time name one process for good."""

from collections.abc import Iterator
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
