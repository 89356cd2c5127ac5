"""One lease around one piece of work: a block of Python, a command, or a test of ctest's."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from leased.client import naming
from leased.client.demand import excess_notice
from leased.client.footprint import Footprint
from leased.client.leasing import WhileWaiting, refusal_error
from leased.client.ports import free_port
from leased.client.ranks.launch import Launch
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.errors import BadInput, Unreachable
from leased.protocol import AcquireCall, Demand, Grant, HelloCall, Refusal
from leased.structs import changed
from leased.terms import PRIORITIES
from leased.text import wire_name

MODES = ("auto", "require", "off")
# A rank that has finished waits so long for the others, so that their size is learned. Then it
# leaves, since they may be waiting for that.
OTHER_RANKS_SECONDS = 30.0


@dataclass(frozen=True)
class Lease:
    """A lease as its user sees it. In this process, its cards are `cuda:0`, `cuda:1` and so on."""

    cards: tuple[int, ...]  # as nvidia-smi numbers them for this job
    uuids: tuple[str, ...]
    memory_bytes: int  # on each card
    waited_seconds: float
    port: int  # a TCP port that no other lease has


@dataclass
class Block:
    """One piece of work under a lease. It has no tenant if leased is off, or inside another lease."""

    lease: Lease
    grant: Grant = field(default_factory=Grant)
    tenant: Tenant | None = None
    outcome: str = "passed"
    # Set once the work has ended:
    overrun: str = ""  # how far it went beyond its declared size, for the user
    peak_bytes: int | None = None
    harm: str = ""  # how leased has cancelled the work, or kept it from memory


def mode() -> str:
    chosen = os.environ.get("LEASED_MODE", "").strip().lower() or "auto"
    if chosen not in MODES:
        raise BadInput(f"LEASED_MODE: {chosen!r} is not one of {', '.join(MODES)}")
    return chosen


def describe(tenant: Tenant, grant: Grant, waited_seconds: float, port: int) -> Lease:
    """Turn a grant into the `Lease` that its user sees."""
    numbers = tuple(tenant.card(uuid).index for uuid in grant.cards)
    if (cards := tenant.visible.cards) and cards.has_own_numbers:
        numbers = tuple(map(cards.local.index, grant.cards))
    return Lease(numbers, tuple(grant.cards), grant.memory_bytes, waited_seconds, port)


def hello_for(project: str = "", priority: str = "normal") -> HelloCall:
    project = wire_name(project) or naming.project_name(Path.cwd())
    return HelloCall(project=project, job_name=naming.job_name(), priority=PRIORITIES[priority])


@contextlib.contextmanager
def holding(
    name: str,
    demand: Demand,
    timeout_seconds: float,
    hello: HelloCall,
    for_child: bool = False,
    ranks: Launch | None = None,
) -> Iterator[Block]:
    """Join the daemon, and hold a lease. With `for_child`, the work is a command."""
    if demand.count == 0:
        raise BadInput("a lease needs at least one card: write a count of 1 or more")
    if mode() == "off":
        yield Block(
            Lease(cards=(), uuids=(), memory_bytes=0, waited_seconds=0.0, port=free_port(0))
        )
        return
    tenant = Tenant(hello, timeout_seconds, require=mode() == "require", launch=ranks)
    with contextlib.closing(tenant):
        if enclosing := tenant.link.welcome.shared:
            capacity_bytes = tenant.card(enclosing.cards[0]).capacity_bytes
            if complaint := excess_notice(demand, enclosing, capacity_bytes):
                WhileWaiting().tell(f"{wire_name(name)} {complaint}")
            yield Block(describe(tenant, enclosing, 0.0, free_port(0)))
            return
        call = AcquireCall(name=wire_name(name), demand=changed(demand, count=demand.count or 1))
        with leased(tenant, call, timeout_seconds, WhileWaiting(), only_leased=for_child) as block:
            yield block
        if for_child:
            tenant.leave_children()


class _Completing(WhileWaiting):
    """Adds what the process holds to a request. It tells `own` only that the wait goes on."""

    def __init__(self, tenant: Tenant, footprint: Footprint, own: WhileWaiting) -> None:
        self._tenant, self._footprint, self._own = tenant, footprint, own

    def complete(self, call: AcquireCall) -> AcquireCall:
        order = call.pinned_order or self._tenant.pinned_order()
        return changed(call, held=self._footprint.held(), pinned_order=order)

    def still_waiting(self) -> None:
        self._own.still_waiting()


@contextlib.contextmanager
def leased(
    tenant: Tenant,
    call: AcquireCall,
    timeout_seconds: float,
    waiter: WhileWaiting,
    only_leased: bool,
) -> Iterator[Block]:
    """Wait for a lease, and after the block release it with what the work has used."""
    footprint = Footprint(tenant)
    began_at = monotonic()
    footprint.free_cache()
    grant = tenant.leasing.acquire(call, timeout_seconds, _Completing(tenant, footprint, waiter))
    if isinstance(grant, Refusal):
        raise refusal_error(grant)
    for notice in tenant.leasing.notices:
        waiter.tell(notice)
    port = free_port(tenant.enter(grant, only_leased))
    block = Block(describe(tenant, grant, monotonic() - began_at, port), grant, tenant)
    footprint.allocator.install()
    footprint.begin(grant)
    try:
        yield block
    except BaseException:
        block.outcome = "failed"
        raise
    finally:
        if not tenant.is_forked:
            _release(tenant, footprint, block, min(timeout_seconds, OTHER_RANKS_SECONDS))


def _release(tenant: Tenant, footprint: Footprint, block: Block, patience_seconds: float) -> None:
    tenant.link.hurry()
    footprint.hand_back()
    footprint.allocator.uninstall()
    # A launcher ends its other ranks only once it hears that this one has failed.
    tenant.leasing.meet(patience_seconds if block.outcome == "passed" else 0.0)
    if footprint.was_denied():
        block.harm = "it was refused memory."
    with contextlib.suppress(Unreachable):  # a daemon that has gone holds nothing against the work
        usage = tenant.release(
            block.grant, block.outcome, footprint.activity({}), footprint.is_blind
        )
        block.overrun, block.peak_bytes = usage.overrun, usage.peak_bytes
        if usage.denial and (block.harm or usage.denial.cause == "cancelled"):
            block.harm = "" if usage.denial.cause == "too_big" else usage.denial.message
        elif tenant.leasing.has_ranks:  # if they are out of step, no release has been answered
            tenant.link.say_hello(tenant.link.hello)
            block.harm = tenant.link.welcome.cancellation or block.harm
