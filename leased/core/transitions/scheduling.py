"""Carries out a pass over the queue, and whatever else the passing of time brings about."""

from leased import protocol
from leased.core import events, explain
from leased.core.events import Log
from leased.core.needs import title
from leased.core.queue import decisions, enforcement, reuse
from leased.core.queue.fit import Choice
from leased.core.state import Blocked, Request
from leased.core.transitions import grants, growth, leases, requests
from leased.core.transitions.step import Step
from leased.terms import Shed

# A tenant that takes longer than this has probably been stopped. If not, it only asks again.
CONFIRM_SECONDS = 2.0
SHED_SECONDS = 15.0


def serve(step: Step, effort: decisions.Effort) -> None:
    state, now = step.state, step.now
    if state.requests:
        for request, decision in decisions.for_queue(state, now, effort):
            _carry_out(step, request, decision)
    for tenant in reuse.to_recall(state, state.requests.values(), now):
        leases.recall(step, tenant)


def _carry_out(step: Step, request: Request, decision: decisions.Decision) -> None:
    match decision:
        case decisions.Candidates():
            request.candidates, request.candidates_key = decision
        case Blocked():
            request.blocked, request.has_met = decision, request.has_met | {decision}
        case Choice():
            (growth if request.growth else grants).grant(step, request, decision)
        case decisions.Refuse(cause, message):
            requests.refuse(step, request, cause, message)
        case decisions.TakeWhatIsFree():
            request.takes_what_is_free = True
        case Shed():
            request.blocked, request.shed_at = Blocked.SHEDDING, step.now
            request.tenant.retiring |= decision is Shed.PROCESS
            text = f"asking {explain.who(request.tenant)} to free its {decision.name.lower()}"
            step.actions.append(Log(text))
            step.tell(request.tenant, protocol.Shed(level=int(decision)))


def ticked(step: Step, tick: events.Tick) -> None:
    """Expire what stopped tenants hold up, shrink recalled leases, and end holders over a limit."""
    state, now = step.state, step.now
    for lease in [lease for lease in state.leases.values() if lease.is_unconfirmed]:
        if lease.is_running and now - lease.granted_at > CONFIRM_SECONDS:
            tenant = state.tenants[lease.tenant]
            text = f"{explain.who(tenant)} has not taken up its lease for {title(lease.name)}"
            step.actions.append(Log(f"expired: {text}"))
            leases.abandon(step, tenant, "unused")
    for request in [r for r in state.requests.values() if now - r.shed_at > SHED_SECONDS]:
        step.withdraw(request)
    for holding, size_bytes in reuse.oversized(state, now):
        holding.promised_bytes = size_bytes
        step.save(holding.tenant)
    for holding, waiter in enforcement.to_end(state, now):
        tenant, text = holding.tenant, explain.ended_for(state, holding, waiter, now)
        tenant.evicted_at = now
        if holding.lease:
            requests.cut_short(step, events.CutShort(holding.lease.id, text))
        step.actions.append(Log(f"ending {explain.who(tenant)}: {text}"))
        step.actions.append(events.Evict(tenant.id, text, (tenant.lease or tenant).id))
