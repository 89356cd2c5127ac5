"""End the jobs that are over `max_hold` or `max_leftover`. Ending another user's takes CAP_KILL."""

import asyncio
import ctypes
import functools
import logging
import os
import time
from collections.abc import Sequence

from leased.core import events
from leased.daemon.host import Host
from leased.daemon.tenants import Tenants
from leased.ending import end_holder
from leased.processes import Process, lives, owner_of, status_field, ticks_ago, with_descendants

log = logging.getLogger(__name__)

_CAP_KILL = 5
_CAPABILITY_VERSION = 0x20080522
_LACKS_CAP_KILL = (
    "max_hold cannot end other users' jobs, since the daemon lacks CAP_KILL. "
    "Run it as the service that `leasectl install` writes."
)


def drop_capabilities() -> None:
    """Give up the unit's CAP_KILL, which only these limits need. Call this before any thread starts."""
    if os.getuid():
        header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        ctypes.CDLL(None).capset(header, nothing)


def _may_signal_others() -> bool:
    effective = status_field("self", "CapEff") or [b"0"]
    return bool(int(effective[0], 16) >> _CAP_KILL & 1)


class Evictions:
    """Carries out the machine's `Evict` actions."""

    def __init__(self, host: Host, tenants: Tenants) -> None:
        self._host, self._tenants = host, tenants
        self._tasks: set[asyncio.Task[None]] = set()
        host.observers.append(self._observe)
        if not _may_signal_others():
            host.warn(_LACKS_CAP_KILL)

    def _observe(self, action: events.Action) -> None:
        if isinstance(action, events.Evict):
            uid = self._host.view.joined(action.tenant).uid
            processes = self._tenants.processes(action.tenant)
            task = asyncio.ensure_future(self._evict(action, uid, processes))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _evict(self, action: events.Evict, uid: int, processes: list[Process]) -> None:
        if not processes:
            return self._host.warn(
                "max_hold could not end a job that the daemon cannot see: give it the host's pids."
            )
        held_seconds = functools.partial(self._host.view.held_seconds, action.id)
        began_ticks = ticks_ago(held_seconds(time.monotonic()) or 0.0)

        def is_users(process: Process) -> bool:
            """Only what the job's user could end, so that nobody borrows the daemon's right."""
            return uid in (0, owner_of(process))

        def family_of(known: Sequence[Process]) -> list[Process]:
            return list(filter(is_users, with_descendants(known)))

        await self._host.logs.write(action.tenant, action.text)
        if not (members := list(filter(is_users, processes))):
            return None

        def still_holds() -> bool:
            is_leftover = action.id == action.tenant
            return is_leftover or held_seconds(0.0) is not None

        has_own = members[0] == processes[0]
        interrupt = self._tenants.interrupt_signal(action.tenant) if has_own else 0
        try:
            ended = await asyncio.to_thread(
                end_holder, members, family_of, began_ticks, interrupt, still_holds
            )
        except PermissionError:
            return log.error("cannot end pid %d: %s", processes[0].pid, _LACKS_CAP_KILL)
        for process in filter(lives, ended):
            log.error("pid %d survives SIGKILL, so it hangs in the driver", process.pid)
        return None
