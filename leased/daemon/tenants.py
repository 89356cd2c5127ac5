"""Which processes are tenants: they join, are watched for their death, and outlive a restart."""

import asyncio
import contextlib
import json
import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from leased import structs
from leased.core import events
from leased.core.saved import NOTHING_SAVED, Saved
from leased.daemon.host import Connection, Host
from leased.daemon.identity import Identity
from leased.daemon.owners import Owners
from leased.daemon.users import user_name
from leased.errors import BadInput, Denied
from leased.processes import Process, digest, has_exit_marker, lineage, read_process
from leased.protocol import Grant, HelloCall
from leased.structs import changed

# These keep one user from using up the daemon's descriptors and time.
MAX_TENANTS = 4096
MAX_TENANTS_PER_USER = 2000
# After a restart, the lease of a process that we cannot see lasts this long unless it comes back.
UNSEEN_SECONDS = 600.0


@dataclass
class _Watch:
    """How the daemon hears that a tenant has gone."""

    identity: Identity
    pidfd: int | None = None
    connected: bool = False
    expires_at: float = math.inf


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Tenants:
    """The live tenants' identities. It tells the machine when a tenant joins or leaves."""

    def __init__(self, host: Host, owners: Owners) -> None:
        self._host, self._owners = host, owners
        self._watches: dict[int, _Watch] = {}
        # Exited tenants whose children live. They stay stored, so that a new daemon knows the children.
        self._exited: dict[int, Identity] = {}
        self._boot = boot_id()

    def identity(self, tenant: int) -> Identity:
        return self._watches[tenant].identity

    def processes(self, tenant: int) -> list[Process]:
        """Return the tenant's living processes, its own first."""
        who = self.identity(tenant) if tenant in self._watches else self._exited.get(tenant)
        on_cards = filter(None, map(read_process, self._host.view.gpu_pids(tenant)))
        found = {process.pid: process for process in (*(who.processes() if who else ()), *on_cards)}
        if who and who.start_ticks > 0:
            found |= {p.pid: p for p in who.detached_parents(found.values()) if p.pid not in found}
        return list(found.values())

    def interrupt_signal(self, tenant: int) -> int:
        return self.identity(tenant).hello.interrupt_signal if tenant in self._watches else 0

    def adopt_survivors(self) -> None:
        """Take over the tenants that the last daemon stored, if their processes live."""
        store = self._host.store
        for tenant, who, what in store.tenants():
            with store.database.decoding("tenants", id=tenant):
                self._adopt(tenant, Identity.stored(who), structs.read(Saved, json.loads(what)))
        self.tidy()

    def _adopt(self, tenant: int, identity: Identity, saved: Saved) -> None:
        if identity.boot != self._boot or not self._has_cards(identity.hello):
            return self._host.store.drop_tenant(tenant)
        if not (identity.may_live() or identity.pass_on(has_lease=bool(saved.lease))):
            # Only children can be left. One of them becomes the tenant, with no lease and no job.
            identity.hello = changed(identity.hello, leaves_children=True, job_id="")
            if not identity.pass_on(has_lease=False):
                return self._host.store.drop_tenant(tenant)
            self._host.new_id(above=tenant)
            self._admit(tenant, identity)
            return None
        self._host.new_id(above=max(tenant, saved.lease.id if saved.lease else 0))
        watch = self._admit(tenant, identity, events.Adopted(tenant, saved))
        if not identity.start_ticks and watch.pidfd is None:
            watch.expires_at = time.monotonic() + UNSEEN_SECONDS
        return None

    def add_member(self, uid: int, pid: int, hello: HelloCall) -> int | None:
        """Make the process a member of the tenant with the hello's key, and return that tenant."""
        if (tenant := self.with_key(uid, hello.key)) and (process := read_process(pid)):
            self._add(tenant, process, hello.joins_as)
        return tenant

    def _add(self, tenant: int, process: Process, part: str) -> None:
        if self.identity(tenant).add(process, part):
            self._announce(tenant)

    def _note_children(self, tenant: int) -> None:
        """Add the children that the samples show, since one without the meter does not say hello."""
        for process in filter(None, map(read_process, self._host.view.gpu_pids(tenant))):
            self._add(tenant, process, "child")

    def with_key(self, uid: int, key: str) -> int | None:
        wanted = uid, digest(key)
        for tenant, watch in self._watches.items():
            if key and (watch.identity.uid, watch.identity.key) == wanted:
                return tenant
        return None

    def resume(self, uid: int, hello: HelloCall) -> int | None:
        """Reconnect the tenant with the hello's key, if there is one, and return it."""
        if tenant := self.with_key(uid, hello.key):
            watch = self._watches[tenant]
            watch.connected = True
            watch.expires_at = math.inf
            watch.identity.hello = changed(
                watch.identity.hello,
                supervisor=hello.supervisor,
                metered=hello.metered,
                fallback=hello.fallback,
                meter_folder=hello.meter_folder,
                leaves_children=hello.leaves_children,
                interrupt_signal=hello.interrupt_signal,
            )
            self._announce(tenant)
        return tenant

    def enclosing_lease(self, uid: int, pid: int, parent: int) -> tuple[Grant, str] | None:
        """Return the lease inside which this process was started, and its meter's folder."""
        ancestors = [self._owners.tenant_of(process) for process in lineage(pid)]
        if self._owners.uid_of_tenant.get(parent) == uid:
            ancestors.append(parent)
        for tenant in ancestors:
            watch = self._watches.get(tenant)
            if not watch or self._has_left(watch):
                continue
            if lease := self._host.view.enclosing_lease(tenant):
                return lease, watch.identity.hello.meter_folder if watch.identity.uid == uid else ""
        return None

    def join(self, uid: int, pid: int, hello: HelloCall) -> int:
        """Make the process a new tenant, and return its id."""
        own = sum(watch.identity.uid == uid for watch in self._watches.values())
        if own >= MAX_TENANTS_PER_USER or len(self._watches) >= MAX_TENANTS:
            raise Denied(
                f"too many tenants: the limit is {MAX_TENANTS_PER_USER} for each user, and {MAX_TENANTS} in all"
            )
        if not self._has_cards(hello):
            managed = ", ".join(card.label for card in self._host.cards.values())
            remedy = "change CUDA_VISIBLE_DEVICES, or `cards` in the daemon's config"
            if self._host.missing:
                remedy = f"card {min(self._host.missing)} does not answer. See `leasectl doctor`"
            raise BadInput(
                f"the daemon manages card {managed}, and this job can see none of them: {remedy}"
            )
        process = read_process(pid)
        tenant = self._host.new_id()
        identity = Identity(
            boot=self._boot,
            uid=uid,
            pid=pid,
            start_ticks=process.start_ticks if process else 0,
            key=digest(hello.key),
            hello=changed(hello, key=""),
        )
        self._admit(tenant, identity).connected = True
        return tenant

    def _has_cards(self, hello: HelloCall) -> bool:
        return not hello.cards or any(uuid in self._host.cards for uuid in hello.cards)

    def _admit(self, tenant: int, identity: Identity, *then: events.Event) -> _Watch:
        """Watch a tenant's process for its death, and announce the tenant."""
        watch = self._watches[tenant] = _Watch(identity)
        self._host.connections.setdefault(tenant, Connection())
        self._owners.uid_of_tenant[tenant] = identity.uid
        if identity.pid:
            self._owners.tenant_of_pid[identity.pid] = tenant
            # Old kernels and some builds of Python have no pidfd. `tidy` finds those deaths.
            with contextlib.suppress(OSError, AttributeError):
                watch.pidfd = os.pidfd_open(identity.pid)
                asyncio.get_running_loop().add_reader(watch.pidfd, self.remove, tenant)
        self._announce(tenant, *then)
        return watch

    def _announce(self, tenant: int, *then: events.Event) -> None:
        """Tell the machine who the tenant now is, and feed it `then` in the same step."""
        host, who = self._host, self.identity(tenant)
        host.connections[tenant].identity = structs.to_json(who)
        self._owners.set_members(tenant, who.members)
        hello = changed(who.hello, project=who.hello.project or "default")
        facts = host.store.facts(who.uid, hello.project)
        origin = _stable_number(structs.to_json(hello.origin)) if hello.origin else 0
        if hello.origin:
            host.store.put_origin(origin, hello.origin)
        joined = events.Joined(
            tenant,
            hello,
            facts,
            uid=who.uid,
            user=user_name(who.uid),
            pid=who.pid,
            start_ticks=who.start_ticks,
            origin=origin,
            job_number=_stable_number(f"{who.uid} {hello.job_id}") if hello.job_id else tenant,
        )
        host.feed(joined, *then)

    def hung_up(self, tenant: int) -> None:
        """Remove a tenant whose socket has closed, unless it has a lease and is seen to live."""
        # Its process may have died first, and passed the tenant on to one that was never connected.
        if (watch := self._watches.get(tenant)) and watch.connected:
            watch.connected = False
            watched = watch.pidfd is not None or watch.identity.start_ticks
            if not (self._host.view.has_lease(tenant) and watched and watch.identity.may_live()):
                self.remove(tenant)

    def tidy(self) -> None:
        """Remove the tenants whose end no pidfd has told of, and note the others' new children."""
        for tenant in [tenant for tenant, who in self._exited.items() if not who.processes()]:
            del self._exited[tenant]
            self._host.store.drop_tenant(tenant)
        for tenant, watch in list(self._watches.items()):
            died = watch.pidfd is None and not watch.identity.may_live()
            if died or time.monotonic() > watch.expires_at or self._has_left(watch):
                self.remove(tenant)
            else:
                self._note_children(tenant)

    def _has_left(self, watch: _Watch) -> bool:
        return not watch.connected and has_exit_marker(watch.identity.pid, watch.identity.key)

    def remove(self, tenant: int) -> None:
        """Pass the tenant on to a successor, or else tell the machine that it has left."""
        watch = self._watches.pop(tenant)
        pid = watch.identity.pid
        if watch.pidfd is not None:
            asyncio.get_running_loop().remove_reader(watch.pidfd)
            os.close(watch.pidfd)
        self._owners.tenant_of_pid.pop(pid, None)
        for other, other_watch in self._watches.items():
            if pid and other_watch.identity.pid == pid:  # pytest.main() inside a test, say
                self._owners.tenant_of_pid[pid] = other
        self._owners.set_members(tenant, ())
        if watch.identity.pass_on(self._host.view.has_lease(tenant)):
            self._admit(tenant, watch.identity)
        else:
            del self._host.connections[tenant], self._owners.uid_of_tenant[tenant]
            self._keep_leftovers(tenant, watch.identity)
            self._host.logs.drop(tenant)
            self._host.feed(events.Left(tenant))

    def _keep_leftovers(self, tenant: int, identity: Identity) -> None:
        """Keep an exited tenant in the store for as long as any of its children lives."""
        children = [member for member in identity.members if member.part == "child"]
        identity = replace(identity, pid=0, start_ticks=-1, members=children)
        if identity.processes():
            self._exited[tenant] = identity
            self._host.store.put_tenant(tenant, structs.to_json(identity), NOTHING_SAVED)
        else:
            self._host.store.drop_tenant(tenant)


def _stable_number(text: str) -> int:
    """Hash a text to a number that is the same under every daemon, and short in the history."""
    return int(digest(text)[:12], 16)
