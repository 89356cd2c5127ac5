"""The Status message: a snapshot of every card and waiter."""

import time

from leased import __version__
from leased.core import accounting, explain, forecast
from leased.core.model import NOISE_BYTES, Card, Holding, Request, Tenant
from leased.daemon.host import Host
from leased.daemon.owners import GpuProcess
from leased.daemon.wire import Reply
from leased.terms import TOLERANCE_BYTES
from leased.units import format_duration


def snapshot(host: Host, fresh_after: float) -> Reply:
    """A card with no sample since `fresh_after` is called silent."""
    state, now = host.state, time.monotonic()
    cards = [_card(host, card, now, fresh_after) for card in state.cards.values()]
    starts = forecast.expected_starts(state, now)
    database = host.store.database
    problems = [
        f"Card {card['index']}: {card['note']}."
        for card in cards
        if card["state"] in ("lost", "silent")
    ]
    return {
        "version": __version__,
        "simulated": host.simulated,
        "cards": cards,
        "waiting": [
            _waiter(host, request, starts.get(request.id), now) for request in state.queue()
        ],
        "problems": problems + [text for text in (database.failure, database.damage) if text],
    }


def _condition(host: Host, card: Card, now: float, fresh_after: float) -> tuple[str, str]:
    if card.lost:
        return "lost", "the driver has lost it, so it is out of service"
    if card.sampled_at < fresh_after:
        sample = host.samples.get(card.uuid)
        age = format_duration(now - max(card.sampled_at, host.started_at))
        error = f" ({sample.error})" if sample and sample.error else ""
        return "silent", f"the driver has not answered for {age}{error}, so nothing is granted"
    if card.drained_by:
        return "drained", f"drained by {card.drained_by}"
    if card.unmetered:
        return "unmetered", f"{card.unmetered}, so it takes one lease at a time"
    return "ok", ""


def _card(host: Host, card: Card, now: float, fresh_after: float) -> Reply:
    room, processes = accounting.room_on(host.state, card), host.processes(card)
    holdings = [h for h in card.holdings.values() if h.lease or h.charged_bytes]
    holdings.sort(key=lambda holding: (not holding.lease, -holding.charged_bytes))
    condition, note = _condition(host, card, now, fresh_after)
    return {
        "uuid": card.uuid,
        "index": card.index,
        "name": card.name,
        "state": condition,
        "note": note,
        "capacity_bytes": card.capacity_bytes,
        "used_bytes": card.used_bytes,
        "leased_bytes": sum(holding.charged_bytes for holding in holdings if holding.lease),
        "resident_bytes": sum(holding.charged_bytes for holding in holdings if not holding.lease),
        "outside_bytes": room.outside_bytes,
        "free_bytes": max(room.free_bytes, 0),
        "holders": [_holder(host, holding, processes, now) for holding in holdings],
        "outside": [_process(p) for p in processes if p.tenant not in card.holdings],
        "names_processes": card.unlisted_bytes <= NOISE_BYTES
        or any(p.used_bytes for p in processes),
    }


def _owner(tenant: Tenant) -> Reply:
    return {
        "user": tenant.user,
        "pid": tenant.pid,
        "project": tenant.project.name,
        "job": tenant.job.name,
    }


def _holder(host: Host, holding: Holding, processes: tuple[GpuProcess, ...], now: float) -> Reply:
    tenant, lease, card = holding.tenant, holding.lease, holding.card
    measured = not (host.simulated or card.unmetered) and card.unlisted_bytes <= NOISE_BYTES
    holder = {
        **_owner(tenant),
        "state": "survivor" if tenant.gone else "resident",
        "charged_bytes": holding.charged_bytes,
        "used_bytes": holding.seen_bytes or (0 if measured else None),
        "held_seconds": now - tenant.idle_since,
        "processes": [_process(process) for process in processes if process.tenant == tenant.id],
    }
    if lease:
        holder.update(
            id=lease.id,
            state="running" if lease.ended_at is None else "ending",
            name=explain.title(lease.name),
            memory_bytes=lease.memory_bytes,
            held_seconds=now - lease.granted_at,
            usual_seconds=lease.need.seconds,
            exclusive=lease.exclusive,
            overrun=not (lease.exclusive or lease.is_startup)
            and holding.seen_bytes > holding.promised_bytes + TOLERANCE_BYTES,
        )
    return holder


def _process(process: GpuProcess) -> Reply:
    return {"pid": process.pid, "command": process.command, "used_bytes": process.used_bytes}


def _waiter(host: Host, request: Request, starts_at: float | None, now: float) -> Reply:
    tenant = request.tenant
    waiter = {
        **_owner(tenant),
        "id": request.id,
        "priority": tenant.priority,
        "waited_seconds": now - request.arrived_at,
        "reason": f"waits for {request.blocked.value}",
        "expected_seconds": None if starts_at is None else starts_at - now,
    }
    if request.options:
        test, need = request.options[0]
        waiter.update(
            name=explain.title(test.name),
            memory_bytes=need.memory.on(host.state.cards[tenant.order[0]].capacity_bytes),
            count=need.count,
            exclusive=need.exclusive,
        )
    return waiter
