"""A lease for a block of Python, and the object that describes one."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from leased.client import naming
from leased.client.demand import beyond, demand_of
from leased.client.footprint import Footprint
from leased.client.leasing import Waiter, refusal_error
from leased.client.ports import free_port
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.errors import BadInput, LeasedError, Unreachable
from leased.protocol import AcquireCall, Demand, Grant, HelloCall, Refusal
from leased.structs import changed
from leased.terms import PRIORITIES
from leased.text import wire_name
from leased.units import parse_duration

MODES = ("auto", "require", "off")

# A process has one lease at a time: a nested block shares it, and another thread waits for it.
_turn = threading.RLock()
_open_blocks: list[object] = []
_enclosing_block = ContextVar[object]("enclosing_block", default=None)


@dataclass(frozen=True)
class Lease:
    """In this process, the leased cards are `cuda:0`, `cuda:1` and so on."""

    cards: tuple[int, ...]  # as nvidia-smi numbers them for this job
    uuids: tuple[str, ...]
    memory_bytes: int  # on each card
    waited_seconds: float
    port: int  # a TCP port that no other lease has


def mode() -> str:
    chosen = os.environ.get("LEASED_MODE", "").strip().lower() or "auto"
    if chosen not in MODES:
        raise BadInput(f"LEASED_MODE: {chosen!r} is not one of {', '.join(MODES)}")
    return chosen


def describe(tenant: Tenant, grant: Grant, waited_seconds: float, port: int) -> Lease:
    numbers = tuple(tenant.card(uuid).index for uuid in grant.cards)
    if (cards := tenant.visible.cards) and cards.has_own_numbers:
        numbers = tuple(map(cards.local.index, grant.cards))
    return Lease(numbers, tuple(grant.cards), grant.memory_bytes, waited_seconds, port)


@contextlib.contextmanager
def lease(
    memory: str | None = None,
    *,
    count: int | None = None,
    exclusive: bool = False,
    name: str | None = None,
    timeout: str = "1h",
) -> Iterator[Lease]:
    """Wait for `memory` on each of `count` cards, and hold it for the block.

    Without `memory`, the size is learned under `name`, which defaults to the calling line.
    Raises `LeasedError` if there is no GPU or daemon, or the request is refused.
    """
    caller = sys._getframe(2)  # noqa: SLF001
    name = str(name or f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")
    with (
        _taking_turn(),
        holding(name, demand_of(memory, count, exclusive), parse_duration(timeout)) as block,
    ):
        yield block.lease
    if block.overrun:
        Waiter().tell(f"{wire_name(name)} {block.overrun}")


@contextlib.contextmanager
def _taking_turn() -> Iterator[None]:
    """Another task in the holder's thread can neither share the lease nor wait for it."""
    with _turn:
        enclosing, block = _enclosing_block.get(), object()
        if _open_blocks and enclosing not in _open_blocks:
            raise LeasedError(
                "another task in this thread holds the process's lease: take one around both"
            )
        _open_blocks.append(block)
        _enclosing_block.set(block)
        try:
            yield
        finally:
            _open_blocks.remove(block)
            _enclosing_block.set(enclosing)


@dataclass
class Block:
    lease: Lease
    id: int = 0
    outcome: str = "passed"
    overrun: str = ""
    peak_bytes: int | None = None
    tenant: Tenant | None = None


class _Waiter(Waiter):
    def __init__(self, tenant: Tenant, footprint: Footprint) -> None:
        self._tenant, self._footprint = tenant, footprint

    def complete(self, call: AcquireCall) -> AcquireCall:
        return changed(call, held=self._footprint.held(), pinned_order=self._tenant.pinned_order())


@contextlib.contextmanager
def holding(
    name: str,
    demand: Demand,
    timeout_seconds: float,
    *,
    project: str = "",
    priority: str = "normal",
    for_child: bool = False,
) -> Iterator[Block]:
    """Behind `lease` and `leasectl run`."""
    if demand.count == 0:
        raise BadInput("a lease needs at least one card: write a count of 1 or more")
    if mode() == "off":
        yield Block(Lease((), (), 0, 0.0, free_port(0)))
        return
    project = wire_name(project) or naming.project_name(Path.cwd())
    hello = HelloCall(project=project, job_name=naming.job_name(), priority=PRIORITIES[priority])
    with contextlib.closing(Tenant(hello, require=mode() == "require")) as tenant:
        if shared := tenant.link.welcome.shared:
            if complaint := beyond(demand, shared, tenant.card(shared.cards[0]).capacity_bytes):
                Waiter().tell(f"{wire_name(name)} {complaint}")
            yield Block(describe(tenant, shared, 0.0, free_port(0)))
            return
        footprint, began_at = Footprint(tenant), monotonic()
        footprint.free_cache()
        call = AcquireCall(name=wire_name(name), demand=changed(demand, count=demand.count or 1))
        grant = tenant.leasing.acquire(call, timeout_seconds, _Waiter(tenant, footprint))
        if isinstance(grant, Refusal):
            raise refusal_error(grant)
        for notice in tenant.leasing.notices:
            Waiter().tell(notice)
        port = free_port(tenant.enter(grant, only_leased=for_child))
        block = Block(describe(tenant, grant, monotonic() - began_at, port), grant.lease)
        block.tenant = tenant
        footprint.allocator.install()
        footprint.begin(grant)
        try:
            yield block
        except BaseException:
            block.outcome = "failed"
            raise
        finally:
            if not tenant.is_forked:
                footprint.hand_back()
                footprint.allocator.uninstall()
                # The work is done, and a daemon that has gone holds nothing against it.
                with contextlib.suppress(Unreachable):
                    activity = footprint.activity({})
                    usage = tenant.release(grant, block.outcome, activity, footprint.is_blind)
                    block.overrun, block.peak_bytes = usage.overrun, usage.peak_bytes
