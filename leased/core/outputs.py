"""The actions by which the world hears of a grant, a refusal, a lease's use or a tenant."""

from collections.abc import Iterable, Iterator

from leased import protocol
from leased.core import events, explain, ledger
from leased.core.events import Action, Ended, Log
from leased.core.figures import Measurement, Sample
from leased.core.lease import Lease
from leased.core.needs import COLLECTION, UNDECLARED, Need, Option, title
from leased.core.records import record_after
from leased.core.saved import Saved, SavedHolding
from leased.core.state import Request, State, Tenant
from leased.protocol import Grant, GrantNext, Refusal, Usage
from leased.structs import changed
from leased.terms import Shed
from leased.units import MAX_BYTES


def grant(
    state: State,
    tenant: Tenant,
    lease: Lease,
    following: Iterable[Option] = (),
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
    """On a card that is as empty as on an idle host, only the driver refuses anything."""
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
        data_bytes={uuid: holding.share.data_bytes for uuid, holding in tenant.holdings.items()},
        denial=lease.denial,
        was_full=lease.was_full,
        other_jobs=len(state.jobs) > 1 or state.job_ended_at > lease.granted_at,
        size=_size_of_run(tenant, lease, used) if tenant.joined.hello.writes_sizes else None,
    )


def _size_of_run(tenant: Tenant, lease: Lease, used: Measurement) -> protocol.LearnedSize | None:
    """What this run alone has shown. A run that is given what it `needs` does not show that."""
    run = record_after(None, lease, used, lease.told_at) if lease.teaches else None
    if run is None or run.seconds is None:
        return None
    known = tenant.project.records.get(lease.name) or run
    return run._replace(needs=run.needs or known.needs).as_message(tenant.project.name, lease.name)


def _peak_bytes(used: Measurement) -> int | None:
    """A lower bound is worth telling only where it is too much already."""
    return used.peak_bytes if used.is_whole or used.overrun else None


def closed(state: State, tenant: Tenant, lease: Lease, used: Measurement) -> Iterator[Action]:
    if used.overrun:
        yield Log(f"overrun: {explain.who(tenant)} {lease.name} {used.overrun}")
    if (is_reported(lease) or used.overrun) and lease.outcome != "unused":
        ended = history(tenant, lease, None if state.rules.simulated else _peak_bytes(used))
        yield ended._replace(overrun=bool(used.overrun))


def is_reported(lease: Lease) -> bool:
    return bool(lease.cards and (lease.need.count or lease.grown_bytes) and lease.kind.is_work)


def history(tenant: Tenant, lease: Lease, peak_bytes: int | None) -> Ended:
    return Ended(
        owner(tenant), tenant.id, tenant.priority, lease.name, lease.outcome, lease.told_at,
        lease.waited_seconds, len(lease.cards), lease.size_bytes, lease.cards,
        seconds=lease.told_at - lease.granted_at,
        peak_bytes=peak_bytes,
        declared=lease.need.source == "declared" and not lease.exclusive,
        exclusive=lease.exclusive,
        workers=len(tenant.job.workers) * bool(tenant.job.plan and tenant.job.plan.call.dispatch),
    )  # fmt: skip


def refused(request: Request, refusal: Refusal, now: float) -> Iterator[Action]:
    test, need = request.options[0] if request.options else (COLLECTION, Need(count=1))
    if refusal.cause != "plan_empty":
        yield Log(f"refused ({refusal.cause}): {explain.who(request.tenant)} {refusal.message}")
    if refusal.cause != "plan_empty" and not request.growth:  # whose lease has a line of its own
        tenant, waited = request.tenant, now - request.arrived_at
        who = owner(tenant), tenant.id, tenant.priority
        yield Ended(*who, test.name, refusal.cause, now, waited, need.count, need.bytes)


def shed(tenant: Tenant, level: Shed) -> Iterator[Action]:
    yield Log(f"asking {explain.who(tenant)} to free its {level.name.lower()}")
    yield events.Tell(tenant.id, protocol.Shed(level=int(level)))


def lapsed(tenant: Tenant, lease: Lease) -> Action:
    return Log(f"lapsed: {explain.who(tenant)} has not taken up its lease for {title(lease.name)}")


def evicted(tenant: Tenant, text: str) -> Iterator[Action]:
    yield Log(f"ending {explain.who(tenant)}: {text}")
    yield events.Evict(tenant.id, text, tenant.lease.id if tenant.lease else tenant.id)


def owner(tenant: Tenant) -> events.Owner:
    project, joined = tenant.project, tenant.joined
    return events.Owner(
        project.uid, project.name, tenant.job.name, joined.origin, joined.job_number
    )


def saved(tenant: Tenant) -> Saved:
    holdings = {
        uuid: SavedHolding(
            guessed_bytes=h.share.guessed_bytes,
            context_bytes=h.share.context_bytes,
            promised_bytes=h.promised_bytes,
            reused_bytes=h.reused_bytes,
            counted_bytes=h.share.held.counted_bytes,
            floor_bytes=h.floor_bytes,
            uncounted_bytes=h.uncounted_bytes,
            is_exclusive=h.is_exclusive,
        )
        for uuid, h in tenant.holdings.items()
    }
    order, ahead = [card.uuid for card in tenant.order], tenant.job.needs_ahead()
    return Saved(
        order, tenant.placement.pinned, holdings, tenant.lease, ahead, tenant.footprint.fixtures
    )


def as_events(state: State, now: float) -> Iterator[events.Event]:
    """What brings a new machine to this state, as nearly as a restart would."""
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
            yield Sample(
                card.uuid, card.use.sampled_at, card.use.used_bytes, card.use.processes, card.health
            )
    for project in state.projects.values():
        yield events.SizesRead(project.uid, project.name, dict(project.records), project.facts)
    for job in state.jobs.values():
        member = [*job.workers, *job.supervisors][0]
        if job.file_sizes:
            yield events.Seeded(member.id, dict(job.file_sizes))
        if job.plan and job.workers:
            whole = changed(job.plan.call, first=True)
            yield events.Planned(job.workers[0].id, list(job.plan.left.values()), whole)
    for request in state.requests.values():
        if request.growth:
            yield events.GrowthAsked(request.tenant.id, request.id, request.growth.call)
            continue
        call = changed(request.call, waited_seconds=now - request.arrived_at, previous=None)
        yield events.Requested(request.tenant.id, request.id, call)
