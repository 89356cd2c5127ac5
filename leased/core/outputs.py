"""Builds the replies and actions that report a grant, a refusal, a lease's use or a tenant."""

from collections.abc import Iterable, Iterator

from leased import protocol
from leased.core import events, explain, ledger
from leased.core.events import Action, Ended, Log
from leased.core.figures import Measurement, Sample
from leased.core.lease import Lease
from leased.core.needs import COLLECTION, UNDECLARED, Candidate, Need
from leased.core.records import record_after
from leased.core.saved import Saved, SavedHolding
from leased.core.state import Request, State, Tenant
from leased.protocol import Grant, GrantNext, Refusal, Usage
from leased.structs import changed
from leased.units import MAX_BYTES


def grant(
    state: State,
    tenant: Tenant,
    lease: Lease,
    following: Iterable[Candidate] = (),
    notices: Iterable[str] = (),
) -> Grant:
    return Grant(
        lease=lease.id,
        cards=lease.cards,
        order=[card.uuid for card in tenant.order],
        memory_bytes=lease.memory_bytes,
        exclusive=lease.exclusive,
        alone=lease.alone,
        source=lease.need.source,
        port=lease.port,
        environment=state.rules.multi_gpu_environment if len(lease.cards) > 1 else {},
        index=lease.index,
        workspace_bytes=min((state.cards[u].workspace_bytes for u in lease.cards), default=0),
        following=[
            GrantNext(
                name=test.name,
                index=test.index or 0,
                demand=None if test.demand is UNDECLARED else test.demand,
                no_card=not need.count,
                memory_bytes=need.on(tenant.order[0].capacity_bytes),
                source=need.source,
            )
            for test, need in following
        ],
        unconfirmed=lease.is_unconfirmed,
        notices=list(notices),
        allowances=list(_allowances(tenant, lease)) if tenant.is_metered else (),
    )


def _allowances(tenant: Tenant, lease: Lease) -> Iterator[protocol.Allowance]:
    """Yield the meter's limit for each card. A lease that is alone on a card has none there."""
    for card in tenant.order:
        allowance = ledger.allowance(tenant, card)
        is_alone = lease.alone and card.uuid in lease.cards
        yield changed(allowance, limit_bytes=MAX_BYTES) if is_alone else allowance


def usage(state: State, tenant: Tenant, lease: Lease, used: Measurement) -> Usage:
    return Usage(
        alone=not lease.was_crowded,
        peak_bytes=_peak_bytes(used),
        count=used.cards,
        overrun=used.overrun,
        data_bytes={uuid: holding.use.data_bytes for uuid, holding in tenant.holdings.items()},
        denial=lease.denial,
        was_full=lease.was_full,
        other_jobs=len(state.jobs) > 1 or state.job_ended_at > lease.granted_at,
        size=_size_of_run(tenant, lease, used) if tenant.joined.hello.writes_sizes else None,
    )


def _size_of_run(tenant: Tenant, lease: Lease, used: Measurement) -> protocol.LearnedSize | None:
    """The size that this run alone has shown, for a job's file of sizes.

    The known `needs` is carried over, since a run that was given it does not show it.
    """
    run = record_after(None, lease, used, lease.told_at) if lease.teaches else None
    if run is None or run.seconds is None:
        return None
    known = tenant.project.records.get(lease.name) or run
    return run._replace(needs=run.needs or known.needs).as_message(tenant.project.name, lease.name)


def _peak_bytes(used: Measurement) -> int | None:
    """The peak to report. A lower bound is reported only if it is an overrun already."""
    return used.peak_bytes if used.is_whole or used.overrun else None


def closed(state: State, tenant: Tenant, lease: Lease, used: Measurement) -> Iterator[Action]:
    """Yield the log line and the history's line for a lease that has closed."""
    if used.overrun:
        yield Log(f"overrun: {explain.who(tenant)} {lease.name} {used.overrun}")
    if (is_reported(lease) or used.overrun) and lease.outcome != "unused":
        ended = history(tenant, lease, None if state.rules.simulated else _peak_bytes(used))
        yield ended._replace(overrun=bool(used.overrun))


def is_reported(lease: Lease) -> bool:
    """Whether a lease belongs in the history: it is a test's, and has a card."""
    return bool(lease.cards and (lease.need.count or lease.grown_bytes) and lease.kind.is_work)


def history(tenant: Tenant, lease: Lease, peak_bytes: int | None) -> Ended:
    return Ended(
        owner=owner(tenant),
        tenant=tenant.id,
        priority=tenant.priority,
        name=lease.name,
        outcome=lease.outcome,
        ended_at=lease.told_at,
        waited_seconds=lease.waited_seconds,
        wanted_cards=len(lease.cards),
        memory_bytes=lease.size_bytes,
        cards=lease.cards,
        seconds=lease.told_at - lease.granted_at,
        peak_bytes=peak_bytes,
        declared=lease.need.source == "declared" and not lease.exclusive,
        exclusive=lease.exclusive,
        workers=len(tenant.job.workers) if tenant.job.is_dispatched else 0,
    )


def refused(request: Request, refusal: Refusal, now: float) -> Iterator[Action]:
    test, need = request.candidates[0] if request.candidates else (COLLECTION, Need(count=1))
    if refusal.cause == "plan_empty":
        return
    yield Log(f"refused ({refusal.cause}): {explain.who(request.tenant)} {refusal.message}")
    if not request.growth:  # a growth's lease has a line of its own
        yield Ended(
            owner=owner(request.tenant),
            tenant=request.tenant.id,
            priority=request.tenant.priority,
            name=test.name,
            outcome=refusal.cause,
            ended_at=now,
            waited_seconds=now - request.arrived_at,
            wanted_cards=need.count,
            memory_bytes=need.bytes,
        )


def owner(tenant: Tenant) -> events.Owner:
    project, joined = tenant.project, tenant.joined
    return events.Owner(
        project.uid, project.name, tenant.job.name, joined.origin, joined.job_number
    )


def saved(tenant: Tenant) -> Saved:
    holdings = {
        uuid: SavedHolding(
            guessed_bytes=h.use.guessed_bytes,
            context_bytes=h.use.context_bytes,
            promised_bytes=h.promised_bytes,
            reused_bytes=h.reused_bytes,
            counted_bytes=h.use.held.counted_bytes,
            floor_bytes=h.floor_bytes,
            uncounted_bytes=h.uncounted_bytes,
            is_exclusive=h.is_exclusive,
        )
        for uuid, h in tenant.holdings.items()
    }
    return Saved(
        order=[card.uuid for card in tenant.order],
        pinned=tenant.placement.pinned,
        holdings=holdings,
        lease=tenant.lease,
        needs_ahead=tenant.job.needs_ahead(),
        fixtures=tenant.footprint.fixtures,
        began_on=sorted(card.uuid for card in tenant.job.began_on),
    )


def as_events(state: State, now: float) -> Iterator[events.Event]:
    """Yield the events that bring a new machine to this state, as nearly as a restart would."""
    for card in state.cards.values():
        yield events.CardFound._make(getattr(card, name) for name in events.CardFound._fields)
        yield events.Drained(card.uuid, card.drained_by)
        if card.lost:
            yield (events.CardRemoved if card.is_removed else events.CardLost)(card.uuid)
    tenants = [tenant for tenant in state.tenants.values() if not tenant.gone]
    for tenant in tenants:
        yield from (tenant.joined, events.Adopted(tenant.id, saved(tenant)))
    for card in state.cards.values():
        if not card.lost:
            use = card.use
            yield Sample(card.uuid, use.sampled_at, use.used_bytes, use.processes, card.health)
    for project in state.projects.values():
        yield events.SizesRead(project.uid, project.name, dict(project.records), project.facts)
    for job in state.jobs.values():
        if job.file_sizes:
            yield events.FileSizesSent(job.tenants[0].id, dict(job.file_sizes))
        if job.plan and job.workers:
            whole = changed(job.plan.call, first=True)
            yield events.Planned(job.workers[0].id, list(job.plan.left.values()), whole)
    for request in state.requests.values():
        if request.growth:
            yield events.GrowthAsked(request.tenant.id, request.id, request.growth.call)
            continue
        call = changed(request.call, waited_seconds=now - request.arrived_at, previous=None)
        yield events.Requested(request.tenant.id, request.id, call)
