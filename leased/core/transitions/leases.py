"""A lease is confirmed, passed on to the next test, measured, released and closed."""

from leased.core import events, outputs
from leased.core.events import SampleSoon
from leased.core.figures import Measurement
from leased.core.lease import NO_REPORT, Lease, Phase
from leased.core.metering import runs, samples
from leased.core.queue import reuse
from leased.core.state import Blocked, Tenant
from leased.core.transitions import grants, learning
from leased.core.transitions.step import Step, measure_context, set_use
from leased.protocol import Activity, Done, Recall, ReleaseCall, Usage
from leased.structs import changed

ANSWER_SECONDS = 2.0  # a tenant does not wait longer than this for a silent driver
# What CUDA may say of a card that another process has to itself: unavailable, invalid, in use.
_TAKEN_ERRORS = 46, 101, 216


def confirmed(step: Step, event: events.Confirmed) -> None:
    tenant = step.state.tenants[event.tenant]
    lease = tenant.running_lease
    stands = lease is not None and lease.id == event.lease
    if lease and stands:
        step.put(lease.confirm())
    step.tell(tenant, Done(count=int(stands)))


def recall(step: Step, tenant: Tenant) -> None:
    """Tell a tenant to begin no further test under its lease."""
    tenant.reuse.is_allowed = False
    tenant.reuse.quick_tests = 0
    tenant.reuse.recalled_at = step.now
    if tenant.lease:
        step.tell(tenant, Recall(lease=tenant.lease.id))


def next_test_begun(step: Step, event: events.NextTestBegun) -> None:
    """Learn from one test, and pass its lease on to the next.

    The tenant may be several tests ahead by now, so samples say nothing of any one of them.
    """
    tenant, call = step.state.tenants[event.tenant], event.call.previous
    lease = tenant.running_lease
    candidate = (tenant.reuse.following or {}).get(event.call.name)
    if not (lease and candidate and call and call.lease == lease.id):
        return
    is_doubtful = reuse.shows_too_much(tenant, lease)
    ended = _released(step, tenant, lease, changed(call, forget=True) if is_doubtful else call)
    step.note_held(tenant, ended.activity.held, epoch=0)
    for holding in tenant.holdings.values():
        holding.sampled_bytes = 0
    used = runs.measure(tenant, ended)  # a lease is reused only after a test that has left nothing
    learning.learn_from_run(step, tenant, ended, used._replace(leaves_bytes=0))
    test, need = candidate
    if tenant.job.plan:
        tenant.job.plan.take(test, tenant.id)
    step.put(lease.for_next_test(test, need, need.on(tenant.order[0].capacity_bytes), step.now))


def measured(step: Step, event: events.Measured) -> None:
    tenant = step.state.tenants[event.tenant]
    if lease := tenant.running_lease:
        _await_sample(step, tenant, lease.measure(event.call.activity or NO_REPORT, step.now))
    else:
        # A controller has no lease, and reports what its servers hold in this way.
        if (activity := event.call.activity) and activity.epoch:
            step.note_held(tenant, activity.held, activity.epoch)
            step.needs_scheduling = True
        step.tell(tenant, Usage())


def release(step: Step, tenant: Tenant, call: ReleaseCall) -> None:
    if lease := tenant.running_lease:
        tenant.idle_since = step.now
        tenant.reuse.is_allowed = False
        _await_sample(step, tenant, _released(step, tenant, lease, call))


def _released(step: Step, tenant: Tenant, lease: Lease, call: ReleaseCall) -> Lease:
    outcome = call.outcome or "passed"
    is_cancelled = bool(lease.denial and lease.denial.cause == "cancelled")
    if is_cancelled and outcome == "passed":
        outcome = "died"
    is_of_unknown_test = lease.is_kept and tenant.reuse.following is None
    is_unreliable = call.forget or outcome == "unused" or is_of_unknown_test or is_cancelled
    updates_size = not (is_unreliable or step.state.rules.simulated)
    return lease.release(outcome, call.activity or NO_REPORT, updates_size, step.now)


def abandon(step: Step, tenant: Tenant, outcome: str) -> None:
    """End a tenant's lease, if it has one, with nobody waiting to hear what it used."""
    if tenant.lease:
        held = [changed(h.use.held, card=uuid) for uuid, h in tenant.holdings.items()]
        activity = Activity(held=held, children=True)
        release(step, tenant, ReleaseCall(outcome=outcome, activity=activity, forget=True))
        _answer_if_sampled(step, tenant, step.put(tenant.lease.answer()))


def _await_sample(step: Step, tenant: Tenant, lease: Lease) -> None:
    """Take in a tenant's report, and ask for the samples that its answer needs."""
    activity = step.put(lease).activity
    step.note_held(tenant, activity.held, activity.epoch)
    step.pin(tenant, activity.pinned_order)
    _note_contexts(step, lease)
    if cards := runs.cards_to_sample(tenant, lease):
        step.actions.append(SampleSoon(cards))


def _note_contexts(step: Step, lease: Lease) -> None:
    """Note which cards have opened a context for this run, and which have refused one."""
    for held in lease.activity.held:
        if not (card := step.state.cards.get(held.card)):
            continue
        is_taken = card.health.takes_one_process and held.context_error in _TAKEN_ERRORS
        if held.context_error and not (is_taken or card.health.is_prohibited):
            card.context_error = held.context_error
            step.actions.append(SampleSoon([card.uuid]))
        elif (held.context or held.peak_bytes) and not lease.resident_bytes(card.uuid):
            card.context_error, card.has_worked = 0, True


def answer_those_sampled(step: Step) -> None:
    """Answer each tenant that waits to hear its use, and close ended leases, where samples allow."""
    state = step.state
    for lease in [lease for lease in state.leases.values() if lease.phase is not Phase.RUNNING]:
        _answer_if_sampled(step, state.tenants[lease.tenant], lease)


def _answer_if_sampled(step: Step, tenant: Tenant, lease: Lease) -> None:
    is_sampled, used = not runs.cards_to_sample(tenant, lease), Measurement()
    contexts = {h: h.use.context_bytes for h in tenant.holdings.values() if h.use.process_bytes}
    if is_sampled:
        for holding in tenant.holdings.values():
            if holding.card.use.listed_at >= lease.told_at:
                measure_context(holding)
            elif runs.is_explained(tenant, lease, holding.card):
                holding.use, holding.card.use = samples.as_counted(holding)
        used = runs.measure(tenant, lease)
    if lease.owes_answer and (is_sampled or step.now - lease.told_at > ANSWER_SECONDS):
        step.tell(tenant, outputs.usage(step.state, tenant, lease, used))
        step.put(lease.answer() if is_sampled else lease.give_up())
    if is_sampled and not lease.is_running:
        _close(step, tenant, lease, used)
    elif is_sampled and tenant.is_metered:
        # Under a running lease, a thread may have allocated between the count and the list. That
        # would pass for context, so the figure serves only this answer.
        for holding, context_bytes in contexts.items():
            set_use(holding, holding.use._replace(context_bytes=context_bytes))


def _close(step: Step, tenant: Tenant, lease: Lease, used: Measurement) -> None:
    """Learn from a lease whose leftovers are now known, and free its memory."""
    learning.learn_from_run(step, tenant, lease, used)
    for holding in tenant.holdings.values():
        holding.last_promised_bytes = holding.promised_bytes if lease.kind.is_work else 0
    for holding in (tenant.holdings[uuid] for uuid in lease.cards):
        holding.lease, holding.promised_bytes, holding.reused_bytes = None, 0, 0
        holding.is_exclusive &= holding.has_grown
    del step.state.leases[lease.id]
    tenant.released_at = step.now
    step.save(tenant)
    step.needs_scheduling |= any(r.blocked is Blocked.PORT for r in step.state.requests.values())
    if lease.cards:
        step.needs_scheduling = True
        grants.update_usage(step, tenant.job)
