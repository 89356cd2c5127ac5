"""End a hung holder. The daemon signals nobody: this does, with the caller's own rights."""

import contextlib
import os
import signal
import time

from leased.errors import Denied, LeasedError
from leased.processes import Process, lineage, read_process
from leased.protocol import Holder

GRACE_SECONDS = 10.0


def end_holder(holder: Holder) -> str:
    process = read_process(holder.pid)
    if process is None or process.start_ticks != holder.start_ticks:
        raise Denied(
            f"the holder of lease {holder.id} cannot be seen from here: run this on the host"
        )
    family = [process, *_descendants(process)]
    for number in (signal.SIGTERM, signal.SIGKILL):
        try:
            for member in filter(_lives, family):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member.pid, number)
        except PermissionError:
            raise Denied(
                f"you may not signal {holder.user}'s pid {process.pid}: use sudo"
            ) from None
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_lives, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
    if any(map(_lives, family)):
        raise LeasedError(
            f"pid {process.pid} survives SIGKILL, so it hangs in the driver: drain its card"
        )
    return f"Ended pid {process.pid}, which held lease {holder.id}."


def _descendants(ancestor: Process) -> list[Process]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    lines = (list(lineage(pid)) for pid in pids if pid != os.getpid())
    return [line[0] for line in lines if any(process.pid == ancestor.pid for process in line[1:])]


def _lives(process: Process) -> bool:
    found = read_process(process.pid)
    return found is not None and found.start_ticks == process.start_ticks
