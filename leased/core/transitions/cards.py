"""A card is found, sampled, lost or drained."""

from collections.abc import Sequence
from dataclasses import replace

from leased.core import events, health, ledger
from leased.core.figures import NOISE_BYTES, UNSEEN_SECONDS, CardUse, GpuProcess, MemoryUse, Sample
from leased.core.lease import Phase
from leased.core.metering import runs, samples
from leased.core.queue import reuse
from leased.core.state import Card, State
from leased.core.transitions import leases
from leased.core.transitions.step import Step, measure_context
from leased.units import MAX_BYTES, MIB

FULL_SHARE = 0.9  # above this, the driver may have refused what the meter does not count
DRIFT_BYTES = 8 * MIB  # the driver's own tables move the total this much, which needs no list


def found(step: Step, event: events.CardFound) -> None:
    size = MAX_BYTES if event.unmetered else max(event.capacity_bytes, 1)
    card = step.state.cards.setdefault(event.uuid, Card(**event._asdict(), size_bytes=size))
    for name, value in event._asdict().items():
        setattr(card, name, value)
    card.size_bytes, card.is_removed = size, False


def sampled(step: Step, sample: Sample) -> None:
    """Take in a sample, and note in each lease what it shows of the conditions of its run."""
    state, card = step.state, step.state.cards[sample.card]
    last_at = card.use.sampled_at
    if sample.began_at < last_at:
        return
    card.health = sample.health
    card.has_worked |= any(process.tenant for process in sample.processes or ())
    _judge(step, card)
    card.use = card.use._replace(sampled_at=sample.began_at, latest_bytes=sample.used_bytes)
    if sample.processes is not None:
        _listed(step, card, sample.processes)
    outside = ledger.known_outside_bytes(card)
    for lease in list(state.leases.values()):
        tenant = state.tenants[lease.tenant]
        if card not in tenant.possibly_used_cards():
            continue
        if not lease.was_crowded and ledger.is_crowded(tenant, card, outside, step.now):
            lease = step.put(replace(lease, was_crowded=True))
        if not lease.was_full and sample.used_bytes > card.size_bytes * FULL_SHARE:
            lease = step.put(replace(lease, was_full=True))
        if sample.began_at - max(last_at, lease.granted_at) > UNSEEN_SECONDS:
            lease = step.put(replace(lease, was_unseen=True))
        if tenant.reuse.is_allowed and reuse.shows_too_much(tenant, lease):
            leases.recall(step, tenant)


def _listed(step: Step, card: Card, processes: Sequence[GpuProcess]) -> None:
    """Take in a card's list of processes."""
    named = {process.tenant for process in processes if process.used_bytes}
    for tenant_id in named & step.state.tenants.keys():
        step.open_holding(step.state.tenants[tenant_id], card)
    card.use = samples.with_list(card.use, processes, step.now)
    for holding, use in samples.listed_uses(card):
        holding.use = use
        tenant = holding.tenant
        lease, request = holding.lease or tenant.lease, tenant.request
        # A list that began before the grant may show the test before. But it may also have ended
        # after this one's first allocation, and without a meter nothing else would tell of that.
        if lease and (card.use.listed_at >= lease.granted_at or not tenant.is_metered):
            holding.sampled_bytes = max(holding.sampled_bytes, use.named_bytes)
        is_still = request and not (holding.lease or holding.has_grown)
        if request and is_still and card.use.listed_at >= request.list_after > 0:
            measure_context(holding)


def wants_list(state: State, sample: Sample) -> bool:
    """Whether the card's total is not enough for a running test, or for somebody who waits."""
    if sample.processes is not None:
        return False
    card = state.cards[sample.card]
    change = card.use.unlisted_bytes
    for lease in state.leases.values():
        tenant = state.tenants[lease.tenant]
        if lease.phase is Phase.RUNNING:
            has_gained = change > NOISE_BYTES and card.uuid in lease.cards
            if has_gained and not tenant.is_counted(lease.name):
                return True
        elif card.uuid in runs.cards_to_list(tenant, lease):
            return True
    return any(
        request.awaits_list(card)
        or (abs(change) > DRIFT_BYTES and (request.growth or card in request.tenant.order))
        for request in state.requests.values()
    )


def lost(step: Step, event: events.CardLost) -> None:
    card = step.state.cards[event.card]
    card.trouble = ""
    _set_lost(step.state, card, True)
    card.use = CardUse(card.use.sampled_at)
    for holding in card.holdings.values():
        holding.use = MemoryUse(holding.use.held, context_bytes=holding.use.context_bytes)
        if holding.lease:
            step.put(replace(holding.lease, was_unseen=True))


def removed(step: Step, event: events.CardRemoved) -> None:
    lost(step, events.CardLost(event.card))
    step.state.cards[event.card].is_removed = True


def recovered(step: Step, event: events.Recovered) -> None:
    card = step.state.cards[event.card]
    card.context_error = 0
    if event.by_operator:
        card.excused = card.health.sickness
    step.actions.append(events.SampleSoon([card.uuid]))
    if card.trouble:
        _judge(step, card)


def _judge(step: Step, card: Card) -> None:
    """Take a card that answers out of service, or put it back, as its health requires."""
    card.excused = card.excused if card.health.sickness else ""
    if (trouble := health.trouble(step.state, card)) != card.trouble:
        news = f"is out of service: {trouble}" if trouble else "is in service again"
        step.actions.append(events.Log(f"card {card.label} {news}"))
        card.trouble = trouble
    _set_lost(step.state, card, bool(trouble))


def _set_lost(state: State, card: Card, is_lost: bool) -> None:
    if card.lost != is_lost:
        card.lost = is_lost
        _forget_candidates(state)


def _forget_candidates(state: State) -> None:
    for request in state.requests.values():
        request.candidates_key = None


def drained(step: Step, event: events.Drained) -> None:
    step.state.cards[event.card].drained_by = event.by
    _forget_candidates(step.state)


def claimed(step: Step, event: events.Claimed) -> None:
    step.state.cards[event.card].claim = event.claim
