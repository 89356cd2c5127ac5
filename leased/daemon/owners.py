"""Whose is a process that NVML lists? The nearest ancestor's that is a tenant."""

import re
from pathlib import Path

from leased.core.metering.figures import GpuProcess
from leased.processes import lineage
from leased.text import printable


class Owners:
    """The loop writes `tenant_of_pid`; the sampler's thread does the rest."""

    def __init__(self) -> None:
        self.tenant_of_pid: dict[int, int] = {}
        self.uid_of_tenant: dict[int, int] = {}
        # By card. It keeps a child with its tenant after the processes between them have died.
        self._known: dict[str, dict[tuple[int, int], GpuProcess]] = {}

    def identify(self, card: str, listed: dict[int, int | None]) -> list[GpuProcess]:
        before, now = self._known.get(card, {}), {}
        for listed_id, used_bytes in listed.items():
            family = list(lineage(_process_of(listed_id)))
            if not family:  # it has just died, or is in a namespace that we cannot see
                now[listed_id, 0] = GpuProcess(listed_id, "", used_bytes)
                continue
            pid, command = family[0].pid, printable(family[0].command)
            key = listed_id, family[0].start_ticks
            earlier = before.get(key)
            tenant = self.tenant_of_pid.get(pid)
            is_tenant = bool(tenant or (earlier and earlier.is_tenant))
            if not tenant and earlier and earlier.tenant:
                tenant = earlier.tenant
            if not tenant:
                tenant = next(filter(None, (self.tenant_of_pid.get(p.pid) for p in family)), 0)
            if not tenant and not earlier:
                tenant = self._named_in_environment(pid)
            now[key] = GpuProcess(pid, command, used_bytes, tenant, is_tenant, key[1])
        self._known[card] = now
        return list(now.values())

    def _named_in_environment(self, pid: int) -> int:
        """Finds a server that detached itself, where we may read its environment."""
        path = Path(f"/proc/{pid}/environ")
        try:
            found = re.search(rb"(?:^|\0)LEASED_TENANT=(\d{1,18})\0", path.read_bytes())
            tenant = int(found[1]) if found else 0
            return tenant if self.uid_of_tenant.get(tenant) == path.stat().st_uid else 0
        except OSError:
            return 0


def _process_of(thread_id: int) -> int:
    """Some drivers list a thread's id in place of its process's."""
    try:
        found = re.search(rb"^Tgid:\s*(\d+)", Path(f"/proc/{thread_id}/status").read_bytes(), re.M)
    except OSError:
        return thread_id
    return int(found[1]) if found else thread_id
