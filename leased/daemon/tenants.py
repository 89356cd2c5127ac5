"""Which processes are tenants: they join, are watched for their death, and outlive a restart."""

import asyncio
import contextlib
import hashlib
import json
import os
import pwd
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from leased.core import events
from leased.core.model import Lease
from leased.core.needs import WHOLE_CARD
from leased.core.sizes import Project
from leased.daemon import wire
from leased.daemon.host import Host, Line
from leased.daemon.owners import Owners
from leased.errors import BadInput, Denied
from leased.processes import lineage, read_process
from leased.rpc import leased_pb2 as pb
from leased.text import printable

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
    key: str
    hello: dict[str, Any]
    heir: list[int] | None = None  # a pid and its start, which keeps the lease if this one dies


@dataclass
class _Member:
    identity: Identity
    pidfd: int | None = None
    expires_at: float | None = None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"uid {uid}"


class Tenants:
    def __init__(self, host: Host, owners: Owners) -> None:
        self._host, self._owners = host, owners
        self._members: dict[int, _Member] = {}
        self._boot = boot_id()

    def __len__(self) -> int:
        return len(self._members)

    def start_ticks(self, tenant: int) -> int:
        return self._members[tenant].identity.start_ticks

    def adopt_survivors(self) -> None:
        for tenant, identity, memento in self._host.store.tenants():
            with self._host.store.database.decoding():
                self._adopt(tenant, Identity(**json.loads(identity)), json.loads(memento))

    def _adopt(self, tenant: int, identity: Identity, memento: Any) -> None:
        hello = json_format.ParseDict(identity.hello, pb.HelloCall(), ignore_unknown_fields=True)
        lives = identity.boot == self._boot and (_may_live(identity) or _pass_on(identity))
        if not (lives and self._has_cards(hello)):
            return self._host.store.drop_tenant(tenant)
        self._admit(tenant, identity, hello)
        self._host.feed(events.Adopted(tenant, memento))
        if not identity.start_ticks and self._members[tenant].pidfd is None:
            self._members[tenant].expires_at = time.monotonic() + UNSEEN_SECONDS

    def name_heir(self, uid: int, pid: int, key: str) -> None:
        tenant, process = self._with_key(uid, key), read_process(pid)
        if tenant and process:
            self._members[tenant].identity.heir = [pid, process.start_ticks]
            self._store(tenant)

    def _with_key(self, uid: int, key: str) -> int | None:
        wanted = uid, _digest(key)
        members = self._members.items() if key else ()
        return next((id_ for id_, m in members if (m.identity.uid, m.identity.key) == wanted), None)

    def _store(self, tenant: int) -> None:
        self._host.lines[tenant].identity = json.dumps(asdict(self._members[tenant].identity))
        self._host.remember(self._host.state.tenants[tenant])
        self._host.store.database.commit()

    def resume(self, uid: int, hello: pb.HelloCall) -> int | None:
        tenant = self._with_key(uid, hello.key)
        if tenant:
            member = self._members[tenant]
            member.expires_at, member.identity.hello["supervisor"] = None, hello.supervisor
            self._host.feed(self._joined(tenant, member.identity, hello))
            self._store(tenant)
        return tenant

    def enclosing_lease(self, uid: int, pid: int, parent: int) -> Lease | None:
        """The lease inside which this process was started."""
        ancestors = [self._owners.tenant_of_pid.get(process.pid) for process in lineage(pid)]
        if self._owners.uid_of_tenant.get(parent) == uid:
            ancestors.append(parent)
        for tenant in filter(None, ancestors):
            lease = self._host.state.tenants[tenant].lease
            if lease and lease.cards and not lease.is_startup:
                return lease
        return None

    def join(self, uid: int, pid: int, hello: pb.HelloCall) -> int:
        own = sum(member.identity.uid == uid for member in self._members.values())
        if own >= MAX_TENANTS_PER_USER or len(self._members) >= MAX_TENANTS:
            raise Denied(f"too many tenants: the limit is {MAX_TENANTS_PER_USER} for each user")
        if not self._has_cards(hello):
            managed = ", ".join(str(card.number) for card in self._host.cards)
            raise BadInput(
                f"the daemon manages card {managed}, and this job can see none of them: "
                "change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
            )
        process = read_process(pid)
        stored = json_format.MessageToDict(hello)
        stored.pop("key", None)
        ticks = process.start_ticks if process else 0
        identity = Identity(self._boot, uid, pid, ticks, _digest(hello.key), stored)
        tenant = self._host.state.new_id()
        self._admit(tenant, identity, hello)
        self._store(tenant)
        return tenant

    def _has_cards(self, hello: pb.HelloCall) -> bool:
        return not hello.cards or any(uuid in self._host.state.cards for uuid in hello.cards)

    def _admit(self, tenant: int, identity: Identity, hello: pb.HelloCall) -> None:
        joined = self._joined(tenant, identity, hello)
        self._members[tenant] = _Member(identity)
        self._host.lines[tenant] = Line(json.dumps(asdict(identity)))
        self._owners.uid_of_tenant[tenant] = identity.uid
        self._watch(tenant)
        self._host.feed(joined)

    def _watch(self, tenant: int) -> None:
        member = self._members[tenant]
        if member.identity.pid:
            self._owners.tenant_of_pid[member.identity.pid] = tenant
            # Old kernels and some builds of Python have no pidfd. `check` finds those deaths.
            with contextlib.suppress(OSError, AttributeError):
                member.pidfd = os.pidfd_open(member.identity.pid)
                asyncio.get_running_loop().add_reader(member.pidfd, self.remove, tenant)

    def _joined(self, tenant: int, identity: Identity, hello: pb.HelloCall) -> events.Joined:
        name = wire.name(hello.project) or "default"
        project = self._host.state.projects.get((identity.uid, name))
        return events.Joined(
            tenant=tenant,
            user=user_name(identity.uid),
            pid=identity.pid,
            job_id=wire.name(hello.job_id),
            job_name=wire.name(hello.job_name) or name,
            priority=max(-1, min(hello.priority, 1)),
            cards=tuple(hello.cards),
            default=wire.demand(hello.default) if hello.HasField("default") else WHOLE_CARD,
            supervisor=hello.supervisor,
            project=project or self._host.recall.begin(Project(identity.uid, name)),
        )

    def hung_up(self, tenant: int) -> None:
        """A lease outlasts its connection for as long as we can see its process live."""
        member = self._members.get(tenant)
        if member is None:
            return
        lease = self._host.state.tenants[tenant].lease
        watched = member.pidfd is not None or member.identity.start_ticks
        if not (lease and lease.ended_at is None and watched and _may_live(member.identity)):
            self.remove(tenant)

    def check(self) -> None:
        for tenant, member in list(self._members.items()):
            expired = member.expires_at is not None and time.monotonic() > member.expires_at
            if expired or (member.pidfd is None and not _may_live(member.identity)):
                self.remove(tenant)

    def remove(self, tenant: int) -> None:
        member = self._members.pop(tenant)
        pid = member.identity.pid
        if member.pidfd is not None:
            asyncio.get_running_loop().remove_reader(member.pidfd)
            os.close(member.pidfd)
        self._owners.tenant_of_pid.pop(pid, None)
        for other, sharing in self._members.items():  # pytest.main() inside a test, say
            if pid and sharing.identity.pid == pid:
                self._owners.tenant_of_pid[pid] = other
        if self._host.state.tenants[tenant].lease and _pass_on(member.identity):
            self._members[tenant] = _Member(member.identity)
            self._host.state.tenants[tenant].pid = member.identity.pid
            self._watch(tenant)
            return self._store(tenant)
        del self._host.lines[tenant], self._owners.uid_of_tenant[tenant]
        self._host.store.drop_tenant(tenant)
        self._host.feed(events.Left(tenant))


def _pass_on(identity: Identity) -> bool:
    """Put the heir in the process's place, if there is one and it lives."""
    if identity.heir is None:
        return False
    (identity.pid, identity.start_ticks), identity.heir = identity.heir, None
    return _may_live(identity)


def _may_live(identity: Identity) -> bool:
    if not identity.start_ticks:
        return True
    process = read_process(identity.pid)
    return process is not None and process.start_ticks == identity.start_ticks


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
