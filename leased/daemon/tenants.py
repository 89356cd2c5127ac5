"""Which processes are tenants: they join, are watched for their death, and outlive a restart."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from leased import structs
from leased.core import events
from leased.core.saved import Saved
from leased.daemon import wire
from leased.daemon.host import Host, Line
from leased.daemon.owners import Owners
from leased.daemon.users import user_name
from leased.errors import BadInput, Denied
from leased.processes import Process, digest, has_left_farewell, lineage, read_process
from leased.protocol import Grant, HelloCall
from leased.structs import changed

MAX_TENANTS = 4096
MAX_TENANTS_PER_USER = 2000
# After a restart, the lease of a process that we cannot see lasts this long unless it comes back.
UNSEEN_SECONDS = 600.0


@dataclass
class Identity:
    boot: str
    uid: int
    pid: int  # 0 if it is in a namespace that we cannot see
    start_ticks: int  # 0 if /proc does not show it
    key: str  # its digest
    hello: HelloCall
    heir: Sequence[int] | None = None  # a pid and its start, which keeps the lease if this one dies


@dataclass
class _Member:
    identity: Identity
    pidfd: int | None = None
    connected: bool = False
    expires_at: float = float("inf")


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Tenants:
    def __init__(self, host: Host, owners: Owners) -> None:
        self._host, self._owners = host, owners
        self._members: dict[int, _Member] = {}
        self._boot = boot_id()

    def identity(self, tenant: int) -> Identity:
        return self._members[tenant].identity

    def processes(self, tenant: int) -> list[Process]:
        """Its own, its ranks', and any others that hold its memory, such as a detached server."""
        pids = [pid for pid, owner in self._owners.tenant_of_pid.items() if owner == tenant]
        pids += self._host.view.gpu_pids(tenant)
        return list(filter(None, map(read_process, dict.fromkeys(pids))))

    def adopt_survivors(self) -> None:
        store = self._host.store
        for tenant, who, what in store.tenants():
            with store.database.decoding("tenants", id=tenant):
                stored, saved = json.loads(who), structs.read(Saved, json.loads(what))
                hello = wire.stored_hello(stored["hello"])
                stored["hello"] = json.loads(structs.to_json(hello))
                self._adopt(tenant, structs.read(Identity, stored), saved)
        self.check()

    def _adopt(self, tenant: int, identity: Identity, saved: Saved) -> None:
        lives = identity.boot == self._boot and (_may_live(identity) or _pass_on(identity))
        if not (lives and self._has_cards(identity.hello)):
            return self._host.store.drop_tenant(tenant)
        self._host.new_id(above=max(tenant, saved.lease.id if saved.lease else 0))
        member = self._admit(tenant, identity, events.Adopted(tenant, saved))
        if not identity.start_ticks and member.pidfd is None:
            member.expires_at = time.monotonic() + UNSEEN_SECONDS

    def name_heir(self, uid: int, pid: int, key: str) -> None:
        tenant, process = self.with_key(uid, key), read_process(pid)
        if tenant and process:
            self.identity(tenant).heir = [pid, process.start_ticks]
            self._announce(tenant)

    def add_rank(self, uid: int, pid: int, key: str) -> int | None:
        if (tenant := self.with_key(uid, key)) and pid:
            self._owners.tenant_of_pid[pid] = tenant
        return tenant

    def with_key(self, uid: int, key: str) -> int | None:
        wanted = uid, digest(key)
        members = self._members.items() if key else ()
        return next((id_ for id_, m in members if (m.identity.uid, m.identity.key) == wanted), None)

    def resume(self, uid: int, hello: HelloCall) -> int | None:
        if tenant := self.with_key(uid, hello.key):
            member = self._members[tenant]
            member.connected, member.expires_at = True, float("inf")
            member.identity.hello = changed(
                member.identity.hello,
                supervisor=hello.supervisor,
                metered=hello.metered,
                fallback=hello.fallback,
            )
            self._announce(tenant)
        return tenant

    def enclosing_lease(self, uid: int, pid: int, parent: int) -> Grant | None:
        """The lease inside which this process was started."""
        ancestors = [self._owners.tenant_of_pid.get(process.pid) for process in lineage(pid)]
        if self._owners.uid_of_tenant.get(parent) == uid:
            ancestors.append(parent)
        staying = (t for t in ancestors if t and not self._has_left(self._members[t]))
        return next(filter(None, map(self._host.view.shareable_lease, staying)), None)

    def join(self, uid: int, pid: int, hello: HelloCall) -> int:
        own = sum(member.identity.uid == uid for member in self._members.values())
        if own >= MAX_TENANTS_PER_USER or len(self._members) >= MAX_TENANTS:
            raise Denied(f"too many tenants: the limit is {MAX_TENANTS_PER_USER} for each user")
        if not self._has_cards(hello):
            managed = ", ".join(str(card.number) for card in self._host.cards.values())
            remedy = "change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
            if self._host.missing:
                remedy = f"card {min(self._host.missing)} does not answer. See `leasectl doctor`"
            raise BadInput(
                f"the daemon manages card {managed}, and this job can see none of them: {remedy}"
            )
        process, tenant = read_process(pid), self._host.new_id()
        ticks = process.start_ticks if process else 0
        identity = Identity(self._boot, uid, pid, ticks, digest(hello.key), changed(hello, key=""))
        self._admit(tenant, identity).connected = True
        return tenant

    def _has_cards(self, hello: HelloCall) -> bool:
        return not hello.cards or any(uuid in self._host.cards for uuid in hello.cards)

    def _admit(self, tenant: int, identity: Identity, *then: events.Event) -> _Member:
        member = self._members[tenant] = _Member(identity)
        self._host.lines.setdefault(
            tenant, Line("", identity.uid, identity.hello.project or "default")
        )
        self._owners.uid_of_tenant[tenant] = identity.uid
        if identity.pid:
            self._owners.tenant_of_pid[identity.pid] = tenant
            # Old kernels and some builds of Python have no pidfd. `check` finds those deaths.
            with contextlib.suppress(OSError, AttributeError):
                member.pidfd = os.pidfd_open(identity.pid)
                asyncio.get_running_loop().add_reader(member.pidfd, self.remove, tenant)
        self._announce(tenant, *then)
        return member

    def _announce(self, tenant: int, *then: events.Event) -> None:
        host, who = self._host, self.identity(tenant)
        line = host.lines[tenant]
        line.identity = structs.to_json(who)
        hello, facts = (
            changed(who.hello, project=line.project),
            host.store.facts(who.uid, line.project),
        )
        process = who.uid, user_name(who.uid), who.pid, who.start_ticks
        origin = _number(structs.to_json(hello.origin)) if hello.origin else 0
        if hello.origin:
            host.store.put_origin(origin, hello.origin)
        line.job_number = _number(f"{who.uid} {hello.job_id}") if hello.job_id else tenant
        host.feed(events.Joined(tenant, hello, facts, *process, origin, line.job_number), *then)

    def hung_up(self, tenant: int) -> None:
        """A lease outlasts its connection for as long as we can see its process live."""
        if member := self._members.get(tenant):
            member.connected = False
            watched = member.pidfd is not None or member.identity.start_ticks
            if not (self._host.view.has_lease(tenant) and watched and _may_live(member.identity)):
                self.remove(tenant)

    def check(self) -> None:
        for tenant, member in list(self._members.items()):
            died = member.pidfd is None and not _may_live(member.identity)
            if died or time.monotonic() > member.expires_at or self._has_left(member):
                self.remove(tenant)

    def _has_left(self, member: _Member) -> bool:
        return not member.connected and has_left_farewell(member.identity.pid, member.identity.key)

    def remove(self, tenant: int) -> None:
        member = self._members.pop(tenant)
        pid = member.identity.pid
        if member.pidfd is not None:
            asyncio.get_running_loop().remove_reader(member.pidfd)
            os.close(member.pidfd)
        for own in [own for own, owner in self._owners.tenant_of_pid.items() if owner == tenant]:
            del self._owners.tenant_of_pid[own]
        for other, sharing in self._members.items():  # pytest.main() inside a test, say
            if pid and sharing.identity.pid == pid:
                self._owners.tenant_of_pid[pid] = other
        if self._host.view.has_lease(tenant) and _pass_on(member.identity):
            self._admit(tenant, member.identity)
        else:
            del self._host.lines[tenant], self._owners.uid_of_tenant[tenant]
            self._host.store.drop_tenant(tenant)
            self._host.logs.drop(tenant)
            self._host.feed(events.Left(tenant))


def _number(text: str) -> int:
    """The same under every daemon, and short in the history."""
    return int(digest(text)[:12], 16)


def _pass_on(identity: Identity) -> bool:
    """Put the heir in the process's place, if there is one and it lives."""
    if identity.heir is None:
        return False
    (identity.pid, identity.start_ticks), identity.heir = identity.heir, None
    return _may_live(identity)


def _may_live(identity: Identity) -> bool:
    process = read_process(identity.pid) if identity.start_ticks else None
    return (process.start_ticks if process else 0) == identity.start_ticks
