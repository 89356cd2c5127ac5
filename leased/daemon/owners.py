"""Whose is a process that NVML lists? It belongs to the same tenant as its nearest known ancestor."""

import re
from collections.abc import Sequence
from pathlib import Path

from leased.core.figures import GpuProcess
from leased.daemon.identity import Member
from leased.processes import Process, lineage, read_process
from leased.text import printable


class Owners:
    """The loop says which processes are known, and the samplers' threads identify the rest."""

    def __init__(self) -> None:
        self.tenant_of_pid: dict[int, int] = {}
        self.uid_of_tenant: dict[int, int] = {}
        self._members: dict[int, tuple[int, Member]] = {}  # by pid, each with its tenant
        # By card. It keeps a child with its tenant after the processes between them have died.
        self._known: dict[str, dict[int, GpuProcess]] = {}

    def set_members(self, tenant: int, members: Sequence[Member]) -> None:
        others = {pid: entry for pid, entry in self._members.items() if entry[0] != tenant}
        self._members = others | {member.pid: (tenant, member) for member in members}

    def tenant_of(self, process: Process) -> int:
        """0 unless this very process is known."""
        return self.tenant_of_pid.get(process.pid) or self._membership(process)[0]

    def _membership(self, process: Process) -> tuple[int, str]:
        tenant, member = self._members.get(process.pid, (0, None))
        return (
            (tenant, member.part)
            if member and member.start_ticks == process.start_ticks
            else (0, "")
        )

    def identify(self, card: str, listed: dict[int, int | None]) -> list[GpuProcess]:
        """Without those that have died, whose memory the driver may list until it is free."""
        before = self._known.get(card, {})
        found = {id_: self._identify(id_, before.get(id_)) for id_ in listed}
        self._known[card] = {id_: process or before[id_] for id_, process in found.items()}
        return [p._replace(used_bytes=listed[id_]) for id_, p in found.items() if p]

    def _identify(self, listed_id: int, earlier: GpuProcess | None) -> GpuProcess | None:
        if not (process := _behind(listed_id, earlier)):
            # Unless we knew it, it may be in a namespace that we cannot see.
            return None if earlier and earlier.start_ticks else GpuProcess(listed_id)
        pid, parent, start_ticks, command = process
        if earlier and (earlier.pid, earlier.start_ticks) != (pid, start_ticks):
            earlier = None
        tenant, is_rank = self.tenant_of(process), self._membership(process)[1] == "rank"
        is_tenant = pid in self.tenant_of_pid or is_rank or bool(earlier and earlier.is_tenant)
        if not tenant and earlier and earlier.tenant:
            tenant = earlier.tenant
        if not tenant:
            tenant = next(filter(None, map(self.tenant_of, lineage(parent))), 0)
        if not tenant and not earlier:
            tenant = self._named_in_environment(pid)
        return GpuProcess(pid, printable(command), None, tenant, is_tenant, start_ticks)

    def _named_in_environment(self, pid: int) -> int:
        """Finds a server that detached itself, where we may read its environment."""
        path = Path(f"/proc/{pid}/environ")
        try:
            found = re.search(rb"(?:^|\0)LEASED_TENANT=(\d{1,18})\0", path.read_bytes())
            tenant = int(found[1]) if found else 0
            return tenant if self.uid_of_tenant.get(tenant) == path.stat().st_uid else 0
        except OSError:
            return 0


def _behind(listed_id: int, earlier: GpuProcess | None) -> Process | None:
    """With few reads, since each gives up the GIL, and leases wait for this list."""
    if earlier and earlier.pid == listed_id:
        process = read_process(listed_id)
        if process and process.start_ticks == earlier.start_ticks:
            return process
    # A thread that has ended leaves /proc, and stays in the driver's list.
    return read_process(_process_of(listed_id) or (earlier.pid if earlier else 0))


def _process_of(thread_id: int) -> int:
    """Some drivers list a thread's id in place of its process's. 0 if /proc lacks it."""
    try:
        found = re.search(rb"^Tgid:\s*(\d+)", Path(f"/proc/{thread_id}/status").read_bytes(), re.M)
    except OSError:
        return 0
    return int(found[1]) if found else thread_id
