"""Carry out a pass over the queue, and what else the passing of time brings about."""

from leased.core import events, explain, outputs
from leased.core.queue import keeping, limits, order
from leased.core.queue.fit import Choice
from leased.core.state import Blocked, Request
from leased.core.transitions import grants, growth, leases, requests
from leased.core.transitions.step import Step
from leased.terms import Shed

# A tenant that takes longer than this has probably been stopped. If not, it only asks again.
CONFIRM_SECONDS, SHED_SECONDS = 2.0, 15.0


def serve(step: Step, is_tick: bool, is_thorough: bool) -> None:
    state, now = step.state, step.now
    if state.requests:
        for request, decision in order.serve(state, now, is_tick, is_thorough):
            _carry_out(step, request, decision)
    for tenant in keeping.recalled(state, state.requests.values(), now):
        leases.recall(step, tenant)


def _carry_out(step: Step, request: Request, decision: object) -> None:
    match decision:
        case order.Options():
            request.options, request.options_key = decision
        case Blocked():
            request.blocked, request.has_met = decision, request.has_met | {decision}
        case Choice():
            (growth if request.growth else grants).grant(step, request, decision)
        case order.Refuse(cause, message):
            requests.refuse(step, request, cause, message)
        case order.MakeDo():
            request.makes_do = True
        case Shed():
            request.blocked, request.shed_at = Blocked.SHEDDING, step.now
            request.tenant.retiring |= decision is Shed.PROCESS
            step.actions += outputs.shed(request.tenant, decision)


def ticked(step: Step, tick: events.Tick) -> None:
    state, now = step.state, step.now
    for lease in [lease for lease in state.leases.values() if lease.is_unconfirmed]:
        if lease.is_running and now - lease.granted_at > CONFIRM_SECONDS:
            step.actions.append(outputs.lapsed(state.tenants[lease.tenant], lease))
            leases.abandon(step, state.tenants[lease.tenant], "unused")
    for request in [r for r in state.requests.values() if now - r.shed_at > SHED_SECONDS]:
        step.withdraw(request)
    for holding, size_bytes in keeping.oversized(state, now):
        holding.promised_bytes = size_bytes
        step.save(holding.tenant)
    for holding, waiter in limits.to_end(state, now):
        tenant, text = holding.tenant, explain.ended_for(state, holding, waiter, now)
        tenant.evicted_at = now
        if holding.lease:
            requests.cut_short(step, events.CutShort(holding.lease.id, text))
        step.actions += outputs.evicted(tenant, text)
