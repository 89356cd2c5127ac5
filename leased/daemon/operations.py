"""The calls behind `leasectl`. Each yields its replies."""

import asyncio
import json
import logging
import pwd
import sys
import time
from collections.abc import AsyncIterator

from leased.core import events
from leased.core.needs import STARTUP
from leased.core.sizes import Project, Record
from leased.daemon import wire
from leased.daemon.callers import Caller
from leased.daemon.driver import find_card
from leased.daemon.host import Host
from leased.daemon.status import snapshot
from leased.daemon.store import SIZES_AT_ONCE
from leased.daemon.tenants import Tenants, user_name
from leased.daemon.wire import Reply
from leased.errors import BadInput, Denied, LeasedError
from leased.rpc import leased_pb2 as pb
from leased.units import MAX_SECONDS

log = logging.getLogger(__name__)

STATUS_PATIENCE_SECONDS = 0.5  # for a fresh sample; then the driver is called silent
MAX_IMPORTED = 2_000_000
Replies = AsyncIterator[Reply]


class Operations:
    def __init__(self, host: Host, tenants: Tenants) -> None:
        self._host, self._tenants = host, tenants
        self._reporting = asyncio.Lock()

    async def status(self, caller: Caller, call: pb.StatusCall) -> Replies:
        host, asked_at = self._host, time.monotonic()
        host.sampler.request(list(host.state.cards))
        while time.monotonic() < asked_at + STATUS_PATIENCE_SECONDS and any(
            uuid not in host.samples or host.samples[uuid].began_at < asked_at
            for uuid in host.state.cards
        ):
            await asyncio.sleep(0.005)
        yield {"status": snapshot(host, fresh_after=asked_at)}

    async def drain(self, caller: Caller, call: pb.DrainCall) -> Replies:
        if not caller.is_operator:
            raise Denied("only root or the daemon's user can drain or resume a card: use sudo")
        card = find_card(self._host.cards, wire.name(call.card))
        user = user_name(caller.uid)
        self._host.feed(events.Drained(card.uuid, "" if call.resume else user))
        self._host.remember_drained()
        log.info("card %d %s by %s", card.number, "resumed" if call.resume else "drained", user)
        holdings = self._host.state.cards[card.uuid].holdings.values()
        yield {"done": {"count": sum(bool(holding.lease) for holding in holdings)}}

    async def cancel(self, caller: Caller, call: pb.CancelCall) -> Replies:
        state = self._host.state
        target = state.requests.get(call.id) or state.leases.get(call.id)
        if target is None or target.tenant.gone:
            raise BadInput(f"no lease or request has the id {call.id}: see `leasectl status`")
        tenant = target.tenant
        if tenant.project.uid != caller.uid and not caller.is_operator:
            raise Denied(f"{call.id} belongs to {tenant.user}: only they or root can cancel it")
        if target is tenant.request:
            self._host.feed(events.Cancelled(call.id, user_name(caller.uid)))
            yield {"done": {"count": 1}}
        else:
            ticks = self._tenants.start_ticks(tenant.id)
            yield {
                "holder": {
                    "id": call.id,
                    "pid": tenant.pid,
                    "user": tenant.user,
                    "start_ticks": ticks,
                }
            }

    async def sizes(self, caller: Caller, call: pb.SizesCall) -> Replies:
        for page in self._host.store.sizes(_owner(caller, call.user), wire.name(call.project)):
            yield {
                "sizes": {
                    "sizes": [wire.size_reply(*size) for size in page if size[1] != STARTUP],
                    "more": True,
                }
            }
            await asyncio.sleep(0)
        yield {"sizes": {"sizes": [], "more": False}}

    async def import_sizes(self, caller: Caller, call: pb.ImportCall) -> Replies:
        sizes, caller.importing = caller.importing, []  # an error drops what was sent before
        uid = _owner(caller, call.user)
        wire.within("the number of sizes", len(sizes) + len(call.sizes), MAX_IMPORTED)
        for size in call.sizes:
            try:
                sizes.append(wire.learned_size(size))
            except BadInput as error:
                raise BadInput(f"entry {len(sizes) + 1}: {error}") from None
        if call.more:
            caller.importing = sizes
        else:  # shielded, so that Ctrl-C does not leave half of them
            await asyncio.shield(self._store_sizes(uid, sizes))
        yield {"done": {"count": len(sizes)}}

    async def _store_sizes(self, uid: int, sizes: list[tuple[str, str, Record]]) -> None:
        """A page between other calls, so that no grant waits for a large file."""
        store = self._host.store
        for start in range(0, len(sizes), SIZES_AT_ONCE):
            page = sizes[start : start + SIZES_AT_ONCE]
            if not store.import_sizes(uid, page):
                raise LeasedError(f"only {start} sizes were stored. {store.database.failure}")
            for project in self._in_use(uid):
                if own := [
                    (name, record) for within, name, record in page if within == project.name
                ]:
                    project.recall(own)
                    project.largest_bytes = store.project_facts(project)[1]
            await asyncio.sleep(0)

    async def forget(self, caller: Caller, call: pb.ForgetCall) -> Replies:
        uid = _owner(caller, call.user)
        store, within = self._host.store, wire.name(call.project)
        count = store.forget_sizes(uid, within, wire.name(call.pattern))
        if count is None:
            raise LeasedError(f"nothing has changed. {store.database.failure}")
        for project in self._in_use(uid):
            if within in ("", project.name):
                self._host.recall.begin(project)
        yield {"done": {"count": count}}

    def _in_use(self, uid: int) -> list[Project]:
        return [project for project in self._host.state.projects.values() if project.uid == uid]

    async def report(self, caller: Caller, call: pb.ReportCall) -> Replies:
        """Another process reads the history, so that no grant waits for it."""
        question = {
            "path": str(self._host.store.database.path),
            "since_seconds": wire.within("since_seconds", call.since_seconds, MAX_SECONDS)
            or MAX_SECONDS,
            "timeline": call.timeline,
            "cards": self._host.cards,
        }
        async with self._reporting:
            pipe = asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "leased.daemon.history", stdin=pipe, stdout=pipe, stderr=pipe
            )
            try:
                answer, complaint = await process.communicate(json.dumps(question).encode())
            finally:
                if process.returncode is None:
                    process.kill()
        if process.returncode:
            cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise LeasedError(f"the history cannot be read ({cause}): see `leasectl status`")
        yield {"report": json.loads(answer)}


def _owner(caller: Caller, user: str) -> int:
    user = wire.name(user).strip()
    try:
        uid = (
            caller.uid if not user else int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
        )
    except KeyError:
        raise BadInput(f"this host has no user {user!r}: give a name or a number") from None
    if uid != caller.uid and not caller.is_operator:
        raise Denied("only root or the daemon's user can reach another user's sizes")
    return int(wire.within("a uid", uid, 2**32))
