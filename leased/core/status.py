"""Describes the cards, their holders and the queue, as `leasectl status` shows them."""

from leased import protocol
from leased.core import explain, ledger
from leased.core.figures import NOISE_BYTES, GpuProcess
from leased.core.needs import NO_CARD, title
from leased.core.queue import forecast, growth
from leased.core.state import Card, Holding, Request, State
from leased.structs import changed
from leased.terms import TOLERANCE_BYTES
from leased.text import plural


def cards(state: State, now: float, fresh_after: float) -> list[protocol.Card]:
    """Describe each card. One with no sample since `fresh_after` is called silent."""
    present = (card for card in state.cards.values() if not card.is_removed)
    return [_card(state, card, now, fresh_after) for card in present]


def queue(state: State, now: float) -> list[protocol.Waiter]:
    starts = forecast.expected_starts(state, now)
    return [_waiter(state, r, starts.get(r.id), now) for r in growth.in_order(state.queue(now))]


def _finishing(state: State, card: Card) -> int:
    """How many jobs are on a drained card, or may yet have a test there."""
    jobs = {h.tenant.job for h in card.occupants()}
    for job in state.jobs.values():
        count = max((need.count for need in job.needs_ahead()), default=0)
        if any(count and worker.is_tied_to(card, count) for worker in job.workers):
            jobs.add(job)
        if not job.workers and any(tenant.is_tied_to(card) for tenant in job.supervisors):
            jobs.add(job)  # a run of ctest, between its tests
    return len({job.run or job for job in jobs})


def _condition(card: Card, fresh_after: float, finishing: int) -> tuple[str, str]:
    """A card's state as `status` names it, and a note on that."""
    if card.trouble:
        return "prohibited" if card.health.is_prohibited else "sick", card.trouble
    if card.lost:
        return "lost", "the driver has lost it, so it is out of service"
    if card.use.sampled_at < fresh_after:
        return "silent", ""
    if card.drained_by:
        return "drained", f"drained by {card.drained_by}, {_progress(card, finishing)}"
    if card.unmetered:
        return "unmetered", f"{card.unmetered}, so it takes one lease at a time"
    if card.health.takes_one_process:
        return "ok", "its compute mode allows one process at a time"
    return "ok", ""


def _progress(card: Card, finishing: int) -> str:
    if finishing:
        return f"with {plural(finishing, 'job')} still to finish"
    return "with only outside processes left" if card.use.processes else "and empty"


def _card(state: State, card: Card, now: float, fresh_after: float) -> protocol.Card:
    room, use = ledger.room_on(state, card), card.use
    holdings = sorted(card.occupants(), key=lambda h: (not h.lease, -h.charged_bytes))
    finishing = _finishing(state, card) if card.drained_by else 0
    condition, note = _condition(card, fresh_after, finishing)
    all_named = use.unnamed_bytes <= NOISE_BYTES
    measured = all_named and not (state.rules.simulated or card.unmetered)
    return protocol.Card(
        uuid=card.uuid,
        index=card.number,
        slice=card.slice,
        parent=card.parent,
        other_uuids=card.other_uuids,
        name=card.name,
        state=condition,
        note=note,
        capacity_bytes=card.capacity_bytes,
        used_bytes=use.latest_bytes,
        leased_bytes=sum(holding.charged_bytes for holding in holdings if holding.lease),
        resident_bytes=sum(holding.charged_bytes for holding in holdings if not holding.lease),
        outside_bytes=min(room.outside_bytes, card.size_bytes),
        free_bytes=max(min(room.free_bytes, card.capacity_bytes), 0),
        holders=[_holder(holding, measured, now) for holding in holdings],
        outside=[_process(p) for p in use.processes if p.tenant not in card.holdings],
        names_processes=all_named or use.named_bytes > 0,
        finishing=finishing,
    )


def _holder(holding: Holding, measured: bool, now: float) -> protocol.Holder:
    tenant, lease, named = holding.tenant, holding.lease, holding.use.named_bytes
    holder = protocol.Holder(
        id=tenant.id if tenant.is_leftover else 0,
        state="survivor" if tenant.gone or tenant.is_leftover else "resident",
        user=tenant.joined.user,
        pid=tenant.joined.pid,
        project=tenant.project.name,
        job=tenant.job.name,
        charged_bytes=holding.charged_bytes,
        used_bytes=named if named or measured else None,
        held_seconds=now - (lease.granted_at if lease else tenant.idle_since),
        processes=[_process(p) for p in holding.card.use.processes if p.tenant == tenant.id],
        metered=tenant.is_metered,
        fallback=tenant.joined.hello.fallback,
    )
    if lease is None:
        return holder
    is_held_to_size = lease.kind.is_work and not lease.exclusive
    has_outgrown = lease.need.source == "declared" and lease.size_bytes > lease.memory_bytes
    is_over = named > holding.promised_bytes + TOLERANCE_BYTES and not tenant.growths
    return changed(
        holder,
        id=lease.id,
        state="running" if lease.is_running else "ending",
        name=title(lease.name),
        memory_bytes=lease.size_bytes,
        usual_seconds=lease.need.seconds,
        exclusive=holding.is_exclusive,
        overrun=is_held_to_size and (has_outgrown or is_over),
    )


def _process(process: GpuProcess) -> protocol.Process:
    return protocol.Process(pid=process.pid, command=process.command, used_bytes=process.used_bytes)


def _waiter(state: State, request: Request, starts_at: float | None, now: float) -> protocol.Waiter:
    tenant = request.tenant
    test, need = request.candidates[0] if request.candidates else (None, NO_CARD)
    return protocol.Waiter(
        id=request.id,
        user=tenant.joined.user,
        pid=tenant.joined.pid,
        project=tenant.project.name,
        job=tenant.job.name,
        name=title(test.name) if test else "",
        memory_bytes=need.on(tenant.order[0].capacity_bytes),
        count=need.count,
        exclusive=need.exclusive,
        priority=tenant.priority,
        waited_seconds=now - request.arrived_at,
        reason=f"waits for {explain.cause(state, request, now)}",
        expected_seconds=None if starts_at is None else starts_at - now,
        grows=bool(request.growth),
    )
