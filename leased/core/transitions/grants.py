"""A request becomes a lease."""

from leased.core import events, explain, ledger, outputs, placement, recent_usage
from leased.core.lease import Before, Lease, free_port
from leased.core.queue import reuse
from leased.core.queue.fit import Choice
from leased.core.state import Job, Request
from leased.core.transitions.step import RECENT_SECONDS, Step


def grant(step: Step, request: Request, choice: Choice) -> None:
    state, now, tenant = step.state, step.now, request.tenant
    test, need, cards = choice
    step.withdraw(request)
    if tenant.job.plan:
        tenant.job.plan.take(test, tenant.id)
    terms = ledger.terms(state, tenant, test, need, cards, now)
    for card in cards:
        holding = step.open_holding(tenant, card)
        holding.promised_bytes = terms.promised_bytes[card]
        holding.reused_bytes = ledger.reused_bytes(holding, test)
        holding.is_exclusive |= terms.exclusive and test.kind.is_work
    before = {}
    for uuid, holding in tenant.holdings.items():
        resident = max(holding.use.resident_bytes, holding.floor_bytes)
        before[uuid] = Before(ledger.kept_bytes(holding, test), resident)
        if not holding.lease:
            holding.sampled_bytes = 0
    is_plain = test.kind.is_work and not terms.exclusive and len(cards) == need.count
    following = list(reuse.following(request, test, need, terms.memory_bytes)) if is_plain else []
    waited = now - request.arrived_at
    rooms = (ledger.room_on(state, card) for card in cards or tenant.possibly_used_cards())
    lease = Lease(
        id=request.id,
        sequence=request.call.sequence,
        name=test.name,
        index=test.index,
        need=need,
        cards=tuple(card.uuid for card in cards),
        memory_bytes=terms.memory_bytes,
        exclusive=terms.exclusive,
        alone=terms.alone,
        port=free_port(request.id, {other.port for other in state.leases.values()}),
        granted_at=now,
        waited_seconds=waited,
        before=before,
        tenant=tenant.id,
        kind=test.kind,
        is_kept=bool(following),
        is_unconfirmed=bool(cards) and request.call.confirms and waited > RECENT_SECONDS,
        was_crowded=any(ledger.is_crowded(tenant, r.card, r.outside_bytes, now) for r in rooms),
    )
    tenant.placement.order = placement.order_after(tenant, cards)
    if cards:
        tenant.job.began_on.update(card for card in tenant.order if not card.drained_by)
    tenant.reuse.following = {other.name: (other, wanted) for other, wanted in following}
    tenant.reuse.is_allowed = bool(following)
    step.put(lease)
    if cards and test.kind.is_work:
        count_turn(step, request)
    step.save(tenant)
    notices = explain.limits_met(state, request, (test, need))
    step.tell(tenant, outputs.grant(state, tenant, lease, following, notices))
    step.actions.append(events.Granted(lease))


def count_turn(step: Step, granted: Request) -> None:
    """Send a job's later requests to the back after a grant. Earlier ones keep their place."""
    job = granted.tenant.job
    update_usage(step, job)
    for request in (worker.request for worker in job.workers):
        if request and (request.queued_at, request.id) > (granted.queued_at, granted.id):
            request.queued_at = step.now


def update_usage(step: Step, job: Job) -> None:
    """Bring the job's share of the host up to date, and its user's."""
    share = sum(
        max(holding.promised_bytes / holding.card.size_bytes, recent_usage.LEAST_SHARE)
        for worker in job.workers
        for holding in worker.holdings.values()
        if holding.has_work
    )
    job.usage = job.usage.changed(share / len(step.state.cards), step.now)
    if job.user.usage.full_seconds:
        shares = (other.usage.share for other in job.user.jobs)
        job.user.usage = job.user.usage.changed(sum(shares), step.now)
