"""A tenant asks for a lease, or takes its request back, or is refused."""

import math
from dataclasses import replace

from leased.core import events, explain, outputs
from leased.core.events import SampleSoon, Tell
from leased.core.lease import Phase
from leased.core.metering import samples
from leased.core.needs import asked_for
from leased.core.queue import candidates
from leased.core.queue.fit import Choice
from leased.core.state import Blocked, Request, Tenant
from leased.core.transitions import grants, learning, leases
from leased.core.transitions.step import RECENT_SAMPLE_SECONDS, RECENT_SECONDS, Step
from leased.protocol import AcquireCall, Refusal, Usage

DEFAULT_TIMEOUT_SECONDS = 3600.0  # for a caller that names no limit, so that every wait ends


def requested(step: Step, event: events.Requested) -> None:
    """Queue a request for a lease. One that is repeated keeps its place, or gets the same answer."""
    state, call, now = step.state, event.call, step.now
    tenant = state.tenants[event.tenant]
    lease, earlier = tenant.lease, tenant.request
    if lease and call.previous and call.previous.lease == lease.id:
        leases.release(step, tenant, call.previous)
    elif lease and lease.is_running and 0 < call.sequence == lease.sequence:
        step.note_held(tenant, call.held, call.epoch)
        return step.tell(tenant, outputs.grant(state, tenant, lease))
    leases.abandon(step, tenant, "unused")  # if one still runs, its release went missing
    if tenant.refusal:
        sequence, refusal = tenant.refusal
        tenant.refusal = None
        if sequence == call.sequence:
            return step.tell(tenant, refusal)
    if earlier and earlier.call.sequence != call.sequence:
        step.withdraw(earlier)
        earlier = None
    _note_call(step, tenant, call)
    is_recent = now - tenant.released_at < RECENT_SECONDS and not call.shed
    arrived_at = earlier.arrived_at if earlier else now - call.waited_seconds
    request = Request(
        id=(earlier or event).id,
        tenant=tenant,
        call=call,
        test=asked_for(call),
        arrived_at=arrived_at,
        deadline=arrived_at + (call.timeout_seconds or DEFAULT_TIMEOUT_SECONDS),
        sample_after=now - RECENT_SAMPLE_SECONDS if is_recent else now,
        list_after=-math.inf if is_recent else now,
        queued_at=earlier.queued_at if earlier else arrived_at,
    )
    tenant.request = state.requests[request.id] = request
    test = request.test
    need = candidates.need_of(tenant, test, call.repeats) if test else None
    if test and need and not (need.count or need.port_turn):
        return grants.grant(step, request, Choice(test, need, []))  # it need not queue
    step.needs_scheduling = True
    if stale := [c.uuid for c in tenant.order if c.use.sampled_at < request.sample_after]:
        step.actions.append(SampleSoon(stale))
    return None


def _note_call(step: Step, tenant: Tenant, call: AcquireCall) -> None:
    """Take in what a request says of its tenant: its order of cards, its fixtures and its memory."""
    step.pin(tenant, call.pinned_order)
    project = tenant.project
    declared = (call.demand and call.demand.memory_bytes) or 0
    fits = any(declared <= card.size_bytes for card in tenant.order)
    if fits and project.facts.largest_bytes is not None and not call.startup:
        learning.learn(step, project, project.facts.with_largest(declared))
    tenant.footprint.fixtures = call.live
    tenant.can_shed, tenant.serves = call.sheds, call.serves
    step.note_held(tenant, call.held, call.epoch)
    for holding in tenant.holdings.values():
        if not holding.lease and holding.use.guessed_bytes:
            holding.use = samples.with_own_figure(holding)


def released(step: Step, event: events.Released) -> None:
    """Release a lease. A call that names none also withdraws the tenant's request."""
    tenant, call = step.state.tenants[event.tenant], event.call
    if not call.lease:
        step.needs_scheduling |= bool(tenant.request)
        step.withdraw(tenant.request)
    if (lease := tenant.running_lease) and call.lease in (0, lease.id):
        leases.release(step, tenant, call)
    elif not (tenant.lease and tenant.lease.phase is Phase.ENDING):  # which will be answered
        step.tell(tenant, Usage())


def withdrawn(step: Step, event: events.Withdrawn) -> None:
    step.withdraw(step.state.requests.get(event.request))


def cancelled(step: Step, event: events.Cancelled) -> None:
    if request := step.state.requests.get(event.request):
        refuse(step, request, "cancelled", explain.cancelled(request, event.by, event.reason))


def cut_short(step: Step, event: events.CutShort) -> None:
    """Mark a lease as cancelled, since a process may answer SIGTERM by exiting as if it had passed."""
    lease = step.state.leases[event.lease]
    step.put(replace(lease, denial=Refusal(cause="cancelled", message=event.message)))
    step.save(tenant := step.state.tenants[lease.tenant])
    if tenant.reuse.is_allowed:
        leases.recall(step, tenant)
    for growth in list(tenant.growths):
        refuse(step, growth, "cancelled", event.message)


def refuse(step: Step, request: Request, cause: str, message: str) -> None:
    tenant = request.tenant
    test = next((test for test, _ in request.candidates), None)
    refusal = Refusal(cause=cause, message=message, index=test.index if test else None)
    step.withdraw(request)
    step.actions += outputs.refused(request, refusal, step.now)
    if request.growth:
        if tenant.lease and not tenant.lease.denial:
            step.put(replace(tenant.lease, denial=refusal))
        step.actions.append(Tell(tenant.id, refusal, request.id))
        return
    if test and tenant.job.plan:
        tenant.job.plan.take(test, tenant.id)
    if request.blocked is Blocked.SHEDDING:  # each call has one answer, and this has had it
        tenant.refusal = request.call.sequence, refusal
    else:
        step.tell(tenant, refusal)
