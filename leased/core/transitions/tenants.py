"""A tenant joins, is adopted after a restart, or leaves."""

from leased.core import events, load, placement
from leased.core.events import SampleSoon
from leased.core.figures import NOTHING_HELD, Share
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
        key = event.uid, hello.project
        project = state.projects.setdefault(
            key, Project(*key, event.facts, state.rules.context_bytes)
        )
        job, default = _job_of(state, event), hello.default or state.rules.limits.default
        cards = [
            c
            for c in state.cards.values()
            if not c.is_removed and (not hello.cards or c.uuid in hello.cards)
        ]
        tenant = Tenant(
            event.tenant, event, project, job, default, Placement(cards), idle_since=now
        )
        usher = state.tenants.get(hello.parent)
        if (
            usher
            and usher.joined.uid == event.uid
            and usher.job.supervisors
            and not usher.joined.hello.job_id
        ):
            job.run, job.began_on = usher.job, usher.job.began_on
        if hello.worker is not None and not job.numbering:
            job.numbering = placement.numbering(state, tenant, now)
        tenant.placement.order = placement.first_order(state, tenant, now)
        state.tenants[tenant.id] = tenant
    (tenant.job.supervisors if hello.supervisor else tenant.job.workers).append(tenant)
    step.save(tenant)


def _job_of(state: State, event: events.Joined) -> Job:
    hello, house = event.hello, state.rules.limits
    if event.uid not in state.users:
        own = house.of(event.uid, event.user)
        state.users[event.uid] = User(own, load.of_user(house.relative_weight(own)))
    key, user = (event.uid, hello.job_id or f"#{event.tenant}"), state.users[event.uid]
    if key not in state.jobs:
        state.jobs[key] = Job(key, user, hello.job_name or hello.project)
        user.jobs.append(state.jobs[key])
    return state.jobs[key]


def adopted(step: Step, event: events.Adopted) -> None:
    """Cards that this daemon does not manage are left out."""
    state, saved, tenant = step.state, event.saved, step.state.tenants[event.tenant]
    order = [state.cards[uuid] for uuid in saved.order if uuid in state.cards] or tenant.order
    tenant.placement, tenant.footprint.fixtures = Placement(order, saved.pinned), saved.fixtures
    # Each of a job's tenants has saved the same needs.
    tenant.job.saved_needs = list(dict.fromkeys([*tenant.job.saved_needs, *saved.needs_ahead]))
    leased = [uuid for uuid in saved.lease.cards if uuid in state.cards] if saved.lease else []
    for uuid, kept in saved.holdings.items():
        if uuid in state.cards:
            holding = step.holding(tenant, state.cards[uuid])
            held = Held(context=bool(kept.context_bytes), counted_bytes=kept.counted_bytes)
            holding.share = Share(
                held, guessed_bytes=kept.guessed_bytes, context_bytes=kept.context_bytes
            )
            holding.floor_bytes, holding.uncounted_bytes = kept.floor_bytes, kept.uncounted_bytes
            holding.has_grown = kept.floor_bytes > kept.context_bytes + kept.counted_bytes
            holding.is_exclusive = kept.is_exclusive and (uuid in leased or holding.has_grown)
            if saved.lease and uuid in leased:
                holding.promised_bytes, holding.reused_bytes = (
                    kept.promised_bytes,
                    kept.reused_bytes,
                )
                holding.is_exclusive |= saved.lease.exclusive and not saved.lease.grown_bytes
    if saved.lease:
        step.put(saved.lease.adopt(tenant.id, leased))
    if saved.lease or saved.pinned or tenant.job.saved_needs:
        tenant.job.began_on.update(c for c in order if not c.drained_by or c.uuid in saved.holdings)
    state.frozen_until = step.now + RESTART_GRACE_SECONDS
    step.save(tenant)


def left(step: Step, event: events.Left) -> None:
    tenant = step.state.tenants[event.tenant]
    step.withdraw(tenant.request)
    for growth in list(tenant.growths):  # a child that has outlived it
        requests.refuse(step, growth, "cancelled", "Its job has ended.")
    leases.abandon(step, tenant, "died")
    learning.learn_from_leaver(step, tenant)
    _leave_job(tenant)
    tenant.gone, tenant.idle_since, tenant.footprint.fixtures, job = True, step.now, (), tenant.job
    if job.uploader is tenant:
        job.uploader, job.draft = None, []
    if not (job.workers or job.supervisors):
        job.plan, job.file_sizes, step.state.job_ended_at = None, {}, step.now
        job.user.jobs.remove(step.state.jobs.pop(job.key))
    for holding in tenant.holdings.values():
        holding.share = holding.share._replace(held=NOTHING_HELD, guessed_bytes=0)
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
            if is_empty and not (holding.share.held.context or tenant.lease or tenant.growths):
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
