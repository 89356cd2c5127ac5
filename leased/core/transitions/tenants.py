"""A tenant joins, is adopted after a restart, or leaves."""

from leased.core import events, placement, recent_usage
from leased.core.events import SampleSoon
from leased.core.figures import NOTHING_HELD, MemoryUse
from leased.core.sizing import Project
from leased.core.state import Job, Placement, State, Tenant, User
from leased.core.transitions import learning, leases, requests
from leased.core.transitions.step import Step
from leased.protocol import Held

RESTART_GRACE_SECONDS = 0.5  # for waiters to come back, so that they keep their order


def joined(step: Step, event: events.Joined) -> None:
    state, hello, now = step.state, event.hello, step.now
    if tenant := state.tenants.get(event.tenant):
        _leave_job(tenant)
        tenant.joined = event
    else:
        tenant = state.tenants[event.tenant] = _new_tenant(state, event, now)
    (tenant.job.supervisors if hello.supervisor else tenant.job.workers).append(tenant)
    step.save(tenant)


def _new_tenant(state: State, event: events.Joined, now: float) -> Tenant:
    hello, key = event.hello, (event.uid, event.hello.project)
    new = Project(event.uid, hello.project, event.facts, state.rules.context_bytes)
    project = state.projects.setdefault(key, new)
    job = _find_or_add_job(state, event)
    present = (card for card in state.cards.values() if not card.is_removed)
    tenant = Tenant(
        id=event.tenant,
        joined=event,
        project=project,
        job=job,
        default=hello.default or state.rules.limits.default,
        placement=Placement([c for c in present if not hello.cards or c.uuid in hello.cards]),
        idle_since=now,
    )
    parent = state.tenants.get(hello.parent)
    is_ctest_supervisor = parent and parent.job.supervisors and not parent.joined.hello.job_id
    if parent and is_ctest_supervisor and parent.joined.uid == event.uid:
        job.run, job.began_on = parent.job, parent.job.began_on
    if hello.worker is not None and not job.numbering:
        job.numbering = placement.numbering(state, tenant, now)
    tenant.placement.order = placement.first_order(state, tenant, now)
    return tenant


def _find_or_add_job(state: State, event: events.Joined) -> Job:
    hello, house = event.hello, state.rules.limits
    if event.uid not in state.users:
        own = house.of(event.uid, event.user)
        state.users[event.uid] = User(own, recent_usage.of_user(house.relative_weight(own)))
    key, user = (event.uid, hello.job_id or f"#{event.tenant}"), state.users[event.uid]
    if key not in state.jobs:
        state.jobs[key] = Job(key, user, hello.job_name or hello.project)
        user.jobs.append(state.jobs[key])
    return state.jobs[key]


def adopted(step: Step, event: events.Adopted) -> None:
    """Restore a tenant as an earlier daemon saved it, without the cards that this one lacks."""
    state, saved, tenant = step.state, event.saved, step.state.tenants[event.tenant]
    order = [state.cards[uuid] for uuid in saved.order if uuid in state.cards] or tenant.order
    tenant.placement = Placement(order, saved.pinned)
    tenant.footprint.fixtures = saved.fixtures
    # Each of a job's tenants has saved the same needs.
    tenant.job.saved_needs = list(dict.fromkeys([*tenant.job.saved_needs, *saved.needs_ahead]))
    leased = [uuid for uuid in saved.lease.cards if uuid in state.cards] if saved.lease else []
    for uuid, kept in saved.holdings.items():
        if uuid in state.cards:
            holding = step.open_holding(tenant, state.cards[uuid])
            held = Held(context=bool(kept.context_bytes), counted_bytes=kept.counted_bytes)
            holding.use = MemoryUse(
                held, guessed_bytes=kept.guessed_bytes, context_bytes=kept.context_bytes
            )
            holding.floor_bytes, holding.uncounted_bytes = kept.floor_bytes, kept.uncounted_bytes
            holding.has_grown = kept.floor_bytes > kept.context_bytes + kept.counted_bytes
            holding.is_exclusive = kept.is_exclusive and (uuid in leased or holding.has_grown)
            if saved.lease and uuid in leased:
                holding.promised_bytes = kept.promised_bytes
                holding.reused_bytes = kept.reused_bytes
                holding.is_exclusive |= saved.lease.exclusive and not saved.lease.grown_bytes
    if saved.lease:
        step.put(saved.lease.adopt(tenant.id, leased))
    tenant.job.began_on.update(c for c in order if c.uuid in (*saved.began_on, *leased))
    state.frozen_until = step.now + RESTART_GRACE_SECONDS
    step.save(tenant)


def left(step: Step, event: events.Left) -> None:
    """End all that an exited tenant had. What NVML still shows of it stays charged."""
    tenant = step.state.tenants[event.tenant]
    step.withdraw(tenant.request)
    for growth in list(tenant.growths):  # a child that has outlived it
        requests.refuse(step, growth, "cancelled", "Its job has ended.")
    leases.abandon(step, tenant, "died")
    learning.learn_from_exit(step, tenant)
    _leave_job(tenant)
    tenant.gone = True
    tenant.idle_since = step.now
    tenant.footprint.fixtures = ()
    job = tenant.job
    if job.uploader is tenant:
        job.uploader, job.draft = None, []
    if not job.tenants:
        job.plan, job.file_sizes = None, {}
        step.state.job_ended_at = step.now
        job.user.jobs.remove(step.state.jobs.pop(job.key))
    for holding in tenant.holdings.values():
        holding.use = holding.use._replace(held=NOTHING_HELD, guessed_bytes=0)
        holding.floor_bytes, holding.has_grown = 0, False
        holding.is_exclusive &= bool(holding.lease)
    step.actions.append(SampleSoon(list(tenant.holdings)))


def _leave_job(tenant: Tenant) -> None:
    job = tenant.job
    (job.workers if tenant in job.workers else job.supervisors).remove(tenant)


def sweep(state: State) -> None:
    """Forget empty holdings, then tenants that have gone, then projects with no tenant."""
    for card in state.cards.values():
        for holding in list(card.holdings.values()):
            tenant, is_empty = holding.tenant, not (holding.charged_bytes or holding.lease)
            if is_empty and not (holding.use.held.context or tenant.lease or tenant.growths):
                del card.holdings[tenant.id], tenant.holdings[card.uuid]
    leasing = {lease.tenant for lease in state.leases.values()}
    gone = [t for t in state.tenants.values() if t.gone and not (t.holdings or t.id in leasing)]
    for tenant in gone:
        del state.tenants[tenant.id]
    for card in [card for card in state.cards.values() if card.is_removed and not card.holdings]:
        is_known = any(card in (*t.order, *t.job.numbering) for t in state.tenants.values())
        if not is_known:
            del state.cards[card.uuid]
    if gone:
        projects = {tenant.project for tenant in state.tenants.values()}
        state.projects = {key: p for key, p in state.projects.items() if p in projects}
