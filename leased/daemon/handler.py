"""The one handler behind both doors."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator

from leased import __version__
from leased.core import events
from leased.core.model import Tenant
from leased.daemon import wire
from leased.daemon.callers import Caller
from leased.daemon.host import HEARTBEAT_SECONDS, Host, Send
from leased.daemon.operations import Operations
from leased.daemon.tenants import Tenants
from leased.daemon.wire import Reply
from leased.errors import BadInput, Denied, LeasedError
from leased.processes import read_process
from leased.rpc import leased_pb2 as pb

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192
MAX_CONNECTIONS_PER_USER = 2048
MAX_WAITING_PER_USER = 1000
MAX_PLANNED_TESTS = 2_000_000


class Handler:
    def __init__(self, host: Host, tenants: Tenants) -> None:
        self._host, self._tenants = host, tenants
        self._operations = Operations(host, tenants)
        self._connections: Counter[int] = Counter()
        self._by_token: dict[str, Caller] = {}
        self._by_tenant: dict[int, Caller] = {}
        self.last_call_at = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._connections.total() and not self._tenants

    def connected(self, uid: int, pid: int) -> Caller:
        if (
            self._connections[uid] >= MAX_CONNECTIONS_PER_USER
            or self._connections.total() >= MAX_CONNECTIONS
        ):
            raise Denied(
                f"too many connections: the limit is {MAX_CONNECTIONS_PER_USER} for each user"
            )
        self._connections[uid] += 1
        return Caller(uid, pid)

    def disconnected(self, caller: Caller) -> None:
        self._connections -= Counter([caller.uid])
        self.last_call_at = time.monotonic()
        self._by_token.pop(caller.token, None)
        if self._by_tenant.get(caller.tenant) is caller:
            del self._by_tenant[caller.tenant]
            self._tenants.hung_up(caller.tenant)

    def caller_with(self, token: str) -> Caller:
        if token not in self._by_token:
            raise Denied(
                "say hello on the plain socket, keep it open, and send its token as leased-token"
            )
        return self._by_token[token]

    def handle(self, caller: Caller, call: pb.Call, send: Send) -> asyncio.Task[None] | None:
        """Replies go to `send`, now or later. Returns the task of a call that takes time."""
        kind = call.WhichOneof("kind")
        try:
            if kind is None:
                raise BadInput(f"this call is unknown to leased {__version__}: upgrade the daemon")
            if kind == "hello":
                send({"welcome": self._hello(caller, call.hello)})
            elif kind in ("plan", "acquire", "measure", "release"):
                return self._as_tenant(caller, call, send)
            else:
                replies = getattr(self._operations, kind)(caller, getattr(call, kind))
                return asyncio.ensure_future(_relay(replies, send))
        except Exception as error:
            send(_failure(error))
        return None

    def abandon(self, caller: Caller, send: Send) -> None:
        """A gRPC call to Acquire has ended, perhaps before its answer."""
        line = self._host.lines.get(caller.tenant)
        if line and line.send is send:
            self._host.feed(events.Withdrawn(caller.tenant))

    def _hello(self, caller: Caller, hello: pb.HelloCall) -> Reply:
        host = self._host
        caller.token = caller.token or secrets.token_hex(16)
        self._by_token[caller.token] = caller
        welcome: Reply = {
            "version": __version__,
            "token": caller.token,
            "simulated": host.simulated,
            "sees_caller": read_process(caller.pid) is not None,
            "cards": [
                {
                    "uuid": c.uuid,
                    "index": c.number,
                    "name": c.name,
                    "capacity_bytes": c.capacity_bytes,
                }
                for c in host.cards
            ],
        }
        if hello.heir:
            self._tenants.name_heir(caller.uid, caller.pid, hello.key)
        if hello.observer or hello.heir:
            return welcome
        tenant = self._tenants.resume(caller.uid, hello) or caller.tenant
        if tenant not in host.lines:
            if shared := self._tenants.enclosing_lease(caller.uid, caller.pid, hello.parent):
                return {**welcome, "shared": wire.grant_reply(shared, {})}
            tenant = self._tenants.join(caller.uid, caller.pid, hello)
        if caller.tenant != tenant and self._by_tenant.get(caller.tenant) is caller:
            self._tenants.hung_up(self._by_tenant.pop(caller.tenant).tenant)
        caller.tenant, self._by_tenant[tenant] = tenant, caller
        return {**welcome, "tenant": tenant, "order": host.state.tenants[tenant].order}

    def _as_tenant(self, caller: Caller, call: pb.Call, send: Send) -> asyncio.Task[None] | None:
        host = self._host
        if caller.tenant not in host.lines:
            raise Denied("only a tenant can do this: say hello first, and not as an observer")
        tenant = host.state.tenants[caller.tenant]
        # Only collection can go on before all of its project's sizes have been read.
        collects = call.acquire.startup or (tenant.lease and tenant.lease.is_startup)
        if not collects and (reading := host.recall.reading.get(tenant.project)):
            return asyncio.ensure_future(self._handle_after(reading, caller, call, send))
        if call.HasField("plan"):
            send({"done": {"count": int(self._plan(tenant, call.plan))}})
        elif happened := self._events(tenant, call):
            line = host.lines[tenant.id]
            line.send, line.heard_at = send, time.monotonic()
            host.feed(*happened)
        else:
            send({"usage": wire.usage_reply(events.Usage())})
        return None

    async def _handle_after(
        self, reading: asyncio.Task[None], caller: Caller, call: pb.Call, send: Send
    ) -> None:
        while not (await asyncio.wait([reading], timeout=HEARTBEAT_SECONDS))[0]:
            if call.HasField("plan") or call.HasField("acquire"):
                send({"waiting": {"message": "The daemon is reading the project's sizes."}})
        if task := self.handle(caller, call, send):
            await task

    def _plan(self, tenant: Tenant, call: pb.PlanCall) -> bool:
        """False if another tenant of the job has sent it."""
        job, planned = tenant.job, wire.planned(tenant.id, call)
        wire.within("a plan's length", len(job.draft) + len(planned.tests), MAX_PLANNED_TESTS)
        before = job.backlog
        self._host.feed(planned)
        return job.uploader is tenant or job.backlog is not before

    def _events(self, tenant: Tenant, call: pb.Call) -> list[events.Event]:
        """Empty for the release of a lease that has ended, whose answer went missing."""
        state, may_learn = self._host.state, not self._host.simulated
        if call.HasField("measure"):
            return [events.Measuring(tenant.id, wire.activity(call.measure))]
        if call.HasField("release"):
            lease = state.leases.get(call.release.lease)
            if lease and lease.tenant is not tenant:
                raise Denied(f"lease {lease.id} belongs to another tenant")
            released = wire.released(tenant.id, call.release, may_learn)
            return [released] if lease or not call.release.lease else []
        self._check_waiting(tenant.project.uid)
        requested, held = wire.requested(tenant.id, call.acquire, state.cards), tenant.lease
        if not (held and held.id == call.acquire.previous.lease and not held.ended_at):
            return [requested]
        released = wire.released(tenant.id, call.acquire.previous, may_learn)
        released.answer = False
        return [released, requested]

    def _check_waiting(self, uid: int) -> None:
        requests = self._host.state.requests.values()
        if len(requests) >= MAX_WAITING_PER_USER and (
            sum(request.tenant.project.uid == uid for request in requests) >= MAX_WAITING_PER_USER
        ):
            raise Denied(
                f"too many waiting requests: the limit is {MAX_WAITING_PER_USER} for each user"
            )


async def _relay(replies: AsyncIterator[Reply], send: Send) -> None:
    try:
        async for reply in replies:
            send(reply)
    except Exception as error:
        send(_failure(error))


def _failure(error: Exception) -> Reply:
    if not isinstance(error, LeasedError):
        log.error("a call failed", exc_info=error)
        error = LeasedError(f"the daemon failed ({error!r}): its log has the details")
    return wire.error_reply(error)
