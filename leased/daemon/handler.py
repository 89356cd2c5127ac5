"""The one handler behind both sockets: a call becomes an event, or one of `operations.py`."""

import asyncio
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator

from leased import __version__, protocol
from leased.core import events
from leased.core.needs import asked_for
from leased.daemon import wire
from leased.daemon.host import Connection, Host, Send
from leased.daemon.operations import Caller, Operations
from leased.daemon.tenants import Tenants
from leased.errors import BadInput, Denied, LeasedError
from leased.processes import read_process, shares_our_pids
from leased.protocol import (
    AcquireCall,
    Call,
    ConfirmCall,
    GoOnCall,
    GrowCall,
    HelloCall,
    MeasureCall,
    PlanCall,
    ReleaseCall,
    Reply,
    SeedCall,
)
from leased.structs import changed
from leased.terms import FIRST_NOTICE_SECONDS, MAX_TESTS, PROTOCOL

log = logging.getLogger(__name__)

# These keep one user from using up the daemon's descriptors, or from making its queue slow.
MAX_CONNECTIONS = 8192
MAX_CONNECTIONS_PER_USER = 2048
MAX_WAITING_PER_USER = 1000

TenantCall = PlanCall | SeedCall | AcquireCall | ConfirmCall | GoOnCall | MeasureCall | ReleaseCall


class Handler:
    """Keeps track of callers, checks their rights, and routes their calls."""

    def __init__(self, host: Host, tenants: Tenants, container_operators: bool) -> None:
        self._host, self._tenants = host, tenants
        self._container_operators = container_operators
        self._operations = Operations(host, tenants)
        self._open_by_uid: Counter[int] = Counter()
        self._by_token: dict[str, Caller] = {}
        self._by_tenant: dict[int, Caller] = {}
        self.last_call_at = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return not self._open_by_uid.total() and not self._host.connections

    def connected(self, uid: int, pid: int) -> Caller:
        count = self._open_by_uid
        if count[uid] >= MAX_CONNECTIONS_PER_USER or count.total() >= MAX_CONNECTIONS:
            raise Denied(
                f"too many connections: the limit is {MAX_CONNECTIONS_PER_USER} for each user, "
                f"and {MAX_CONNECTIONS} in all"
            )
        count[uid] += 1
        is_trusted = self._container_operators or shares_our_pids(pid)
        return Caller(uid, pid, is_operator=uid in (0, os.getuid()) and is_trusted)

    def disconnected(self, caller: Caller) -> None:
        self._open_by_uid -= Counter([caller.uid])
        self.last_call_at = time.monotonic()
        self._by_token.pop(caller.token, None)
        self._hang_up(caller)
        self._stop_growing(caller)

    def _stop_growing(self, caller: Caller) -> None:
        if self._host.growths.pop(caller.growth, None):
            self._host.feed(events.Withdrawn(caller.growth))

    def _hang_up(self, caller: Caller) -> None:
        if self._by_tenant.get(caller.tenant) is caller:
            self._tenants.hung_up(self._by_tenant.pop(caller.tenant).tenant)

    def caller_with(self, token: str) -> Caller:
        if token not in self._by_token:
            raise Denied(
                "say hello on the plain socket, keep it open, and send its token as leased-token"
            )
        return self._by_token[token]

    def tenant_with(self, token: str) -> int:
        """Return the tenant of the caller with this token, or 0 if there is none."""
        caller = self._by_token.get(token)
        return caller.tenant if caller and caller.tenant in self._host.connections else 0

    def handle(self, caller: Caller, call: Call, send: Send) -> asyncio.Task[None] | None:
        """Serve a call. Replies go to `send`, now or later. Return its task, if it takes time."""
        try:
            if isinstance(call, HelloCall):
                send(self._hello(caller, call))
            elif isinstance(call, GrowCall):
                self._grow(caller, call, send)
            elif isinstance(call, TenantCall):
                event = self._prepare_event(caller, call)
                connection = self._host.connections[caller.tenant]
                connection.send = send
                connection.heard_at = time.monotonic()
                self._host.feed(event)
            else:
                operation = getattr(self._operations, protocol.FIELD_OF[type(call)])
                return asyncio.ensure_future(_relay(operation(caller, call), send))
        except Exception as error:
            send(_failure(error))
        return None

    def abandon(self, caller: Caller, send: Send) -> None:
        """Withdraw the request of a gRPC call to Acquire that has ended before its answer."""
        connection = self._host.connections.get(caller.tenant)
        is_last_call = connection and connection.send is send
        if is_last_call and (request := self._host.view.request_of(caller.tenant)):
            self._host.feed(events.Withdrawn(request))

    def _grow(self, caller: Caller, call: GrowCall, send: Send) -> None:
        host, tenant = self._host, self._tenants.with_key(caller.uid, call.key)
        if not (tenant and self._tenants.identity(tenant).hello.metered):
            raise Denied("this meter's job has ended, so it gets no more memory")
        if not (call.held and call.held.card in host.cards):
            raise BadInput("a growth needs a card that the daemon manages")
        self._stop_growing(caller)
        self._check_waiting(caller)
        caller.growth = host.new_id()
        host.growths[caller.growth] = Connection(
            send,
            time.monotonic(),
            notice_seconds=FIRST_NOTICE_SECONDS,
            logs_refusal=not call.repeats,
        )
        host.feed(events.GrowthAsked(tenant, caller.growth, call))

    def _check_waiting(self, caller: Caller) -> None:
        view = self._host.view
        if view.waiter_count() >= MAX_WAITING_PER_USER and (
            sum(waiter.uid == caller.uid for waiter in view.waiters()) >= MAX_WAITING_PER_USER
        ):
            raise Denied(
                f"too many waiting requests: the limit is {MAX_WAITING_PER_USER} for each user"
            )

    def _hello(self, caller: Caller, hello: HelloCall) -> protocol.Welcome:
        """Give the caller a token, and make it a tenant, part of one, or only an observer."""
        host = self._host
        wire.check_protocol(hello)
        caller.token = caller.token or secrets.token_hex(16)
        self._by_token[caller.token] = caller
        welcome = protocol.Welcome(
            version=__version__,
            protocol=PROTOCOL,
            token=caller.token,
            simulated=host.rules.simulated,
            lacks_cards=bool(host.missing),
            sees_caller=read_process(caller.pid) is not None,
            cards=[
                protocol.Card(
                    uuid=c.uuid,
                    index=c.number,
                    name=c.name,
                    capacity_bytes=c.capacity_bytes,
                    slice=c.slice,
                    parent=c.parent,
                    other_uuids=c.other_uuids,
                )
                for c in host.cards.values()
            ],
        )
        if hello.joins_as and (own := self._tenants.add_member(caller.uid, caller.pid, hello)):
            order, cancellation = host.view.order(own), host.view.cancellation(own)
            return changed(welcome, tenant=own, order=order, cancellation=cancellation)
        if hello.observer or hello.joins_as:
            return welcome
        tenant = self._tenants.resume(caller.uid, hello) or caller.tenant
        if tenant not in host.connections:
            if enclosing := self._tenants.enclosing_lease(caller.uid, caller.pid, hello.parent):
                lease, meter_folder = enclosing
                return changed(welcome, shared=lease, meter_folder=meter_folder)
            tenant = self._tenants.join(caller.uid, caller.pid, hello)
        if caller.tenant != tenant:
            self._hang_up(caller)
        caller.tenant = tenant
        self._by_tenant[tenant] = caller
        facts = host.view.facts(tenant)
        return changed(
            welcome,
            tenant=tenant,
            order=host.view.order(tenant),
            picks_cards=facts.worker_card == "nth",
            own_numbers=facts.numbers == "own" and len(host.cards) > 1,
            context_bytes=facts.context_bytes or host.rules.context_bytes,
            ram_bytes=facts.ram_bytes,
            cancellation=host.view.cancellation(tenant),
        )

    def _prepare_event(self, caller: Caller, call: TenantCall) -> events.Event:
        """Check a tenant's call, load the sizes of the tests that it names, and return its event."""
        host, tenant = self._host, caller.tenant
        if tenant not in host.connections:
            raise Denied("only a tenant can do this: say hello first, and not as an observer")
        if isinstance(call, GoOnCall):
            return events.NextTestBegun(tenant, call)
        if isinstance(call, ConfirmCall):
            return events.Confirmed(tenant, call.lease)
        if isinstance(call, MeasureCall):
            return events.Measured(tenant, call)
        if isinstance(call, ReleaseCall):
            if host.view.tenant_with(call.lease) not in (None, tenant):
                raise Denied(f"lease {call.lease} belongs to another tenant")
            return events.Released(tenant, call)
        if isinstance(call, SeedCall):
            sizes = (wire.learned_size(changed(size, project="-")) for size in call.sizes)
            records = {name: record for _, name, record in sizes}
            length = host.view.file_sizes_so_far(tenant) + len(records)
            wire.within("the number of sizes", length, MAX_TESTS)
            return events.FileSizesSent(tenant, records)
        if isinstance(call, PlanCall):
            planned = wire.planned(tenant, call)
            length = host.view.planned_so_far(tenant) + len(planned.tests)
            wire.within("a plan's length", length, MAX_TESTS)
            host.read_sizes(tenant, (test.name for test in planned.tests))
            return planned
        self._check_waiting(caller)
        if test := asked_for(call):
            host.read_sizes(tenant, [test.name])
        wire.check_first_card(call, host.cards)
        return events.Requested(tenant, host.new_id(), call)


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
