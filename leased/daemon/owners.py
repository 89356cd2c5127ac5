"""Find the tenant of each process that NVML lists: that of its nearest known ancestor."""

import contextlib
import os
import re
from collections.abc import Sequence

from leased.core.figures import GpuProcess
from leased.daemon.identity import Member
from leased.processes import Process, environment_of, lineage, read_process, status_field
from leased.text import printable


class Owners:
    """Maps processes to tenants. The loop adds known ones, and samplers' threads identify the rest."""

    def __init__(self) -> None:
        self.tenant_of_pid: dict[int, int] = {}
        self.uid_of_tenant: dict[int, int] = {}
        self._members: dict[int, tuple[int, Member]] = {}  # by pid, each with its tenant
        # Each card's last list, which keeps a child with its tenant after its parents have died.
        self._known: dict[str, dict[int, GpuProcess]] = {}

    def set_members(self, tenant: int, members: Sequence[Member]) -> None:
        others = {pid: entry for pid, entry in self._members.items() if entry[0] != tenant}
        self._members = others | {member.pid: (tenant, member) for member in members}

    def tenant_of(self, process: Process) -> int:
        """Return the tenant of this very process, whatever its ancestors are, or 0."""
        tenant, _ = self._membership(process)
        return self.tenant_of_pid.get(process.pid) or tenant

    def _membership(self, process: Process) -> tuple[int, str]:
        """Return the tenant of which the process is a member, and its part in that."""
        tenant, member = self._members.get(process.pid, (0, None))
        if member and member.start_ticks == process.start_ticks:
            return tenant, member.part
        return 0, ""

    def identify(self, card: str, listed: dict[int, int | None]) -> list[GpuProcess]:
        """Identify a card's processes. Leave out dead ones, which the driver may list for a while."""
        before = self._known.get(card, {})
        found = {id_: self._identify(id_, before.get(id_)) for id_ in listed}
        self._known[card] = {id_: process or before[id_] for id_, process in found.items()}
        return [p._replace(used_bytes=listed[id_]) for id_, p in found.items() if p]

    def _identify(self, listed_id: int, earlier: GpuProcess | None) -> GpuProcess | None:
        if not (process := _listed_process(listed_id, earlier)):
            # Unless we knew it, it may be in a namespace that we cannot see.
            return None if earlier and earlier.start_ticks else GpuProcess(listed_id)
        pid, parent, start_ticks, command = process
        if earlier and (earlier.pid, earlier.start_ticks) != (pid, start_ticks):
            earlier = None
        _, part = self._membership(process)
        was_tenant = bool(earlier and earlier.is_tenant)
        is_tenant = pid in self.tenant_of_pid or part == "rank" or was_tenant
        tenant = self.tenant_of(process) or (earlier.tenant if earlier else 0)
        if not tenant:
            tenant = next(filter(None, map(self.tenant_of, lineage(parent))), 0)
        if not tenant and not earlier:
            tenant = self._tenant_in_environment(pid)
        return GpuProcess(
            pid, printable(command), tenant=tenant, is_tenant=is_tenant, start_ticks=start_ticks
        )

    def _tenant_in_environment(self, pid: int) -> int:
        """Return the tenant that a detached server's environment names, if both are one user's."""
        named = environment_of(pid).get("LEASED_TENANT", "")
        tenant = int(named) if re.fullmatch(r"[0-9]{1,18}", named) else 0
        with contextlib.suppress(OSError):
            if self.uid_of_tenant.get(tenant) == os.stat(f"/proc/{pid}/environ").st_uid:
                return tenant
        return 0


def _listed_process(listed_id: int, earlier: GpuProcess | None) -> Process | None:
    """Return the process behind an id in the driver's list.

    A known one takes a single read, since each read gives up the GIL, and leases wait for the list.
    """
    if earlier and earlier.pid == listed_id:
        process = read_process(listed_id)
        if process and process.start_ticks == earlier.start_ticks:
            return process
    # A thread that has ended leaves /proc, and stays in the driver's list.
    return read_process(_pid_of_thread(listed_id) or (earlier.pid if earlier else 0))


def _pid_of_thread(thread_id: int) -> int:
    """Return a thread's process, or 0 if /proc lacks it. Some drivers list threads' ids."""
    group = status_field(thread_id, "Tgid")
    if group is None:
        return 0
    return int(group[0]) if group else thread_id
