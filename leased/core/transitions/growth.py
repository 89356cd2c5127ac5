"""The meter asks for more than its tenant has, and gets it.

A growth waits in the same queue as a request for a lease, with a need that names its cards.
"""

import math

from leased.core import events, ledger
from leased.core.events import SampleSoon, Tell
from leased.core.metering import samples
from leased.core.needs import Kind, Need, Test
from leased.core.queue.fit import Choice
from leased.core.state import Growth, Holding, Request, Tenant
from leased.core.transitions import grants, leases
from leased.core.transitions.step import RECENT_SAMPLE_SECONDS, Step, set_use
from leased.protocol import AcquireCall, GrowCall, Grown
from leased.units import MAX_BYTES, MIB

# A growth is rounded up to this, since each is stored before it is answered, and some allocators
# take a few MiB at a time.
STEP_BYTES = 128 * MIB
BETWEEN_TESTS = Test("(between tests)", kind=Kind.COLLECTION)


def asked(step: Step, event: events.GrowthAsked) -> None:
    """Queue a growth, or answer at once if the tenant has been promised as much already."""
    tenant, call, now = step.state.tenants[event.tenant], event.call, step.now
    assert call.held
    holding = step.open_holding(tenant, step.state.cards[call.held.card])
    epochs, uuid = tenant.footprint.epochs, call.held.card
    is_news = call.epoch > epochs.get(uuid, 0)
    epochs[uuid] = max(call.epoch, epochs.get(uuid, 0))
    lease = tenant.running_lease
    if tenant.reuse.is_allowed:
        leases.recall(step, tenant)
    promised = max(holding.promised_bytes if lease else 0, holding.floor_bytes)
    if call.wanted_bytes + holding.uncounted_bytes <= promised:  # as after a lost answer
        return _allow(step, event.id, holding, promised)
    if is_news:
        _give_up_the_rest(holding, call)
        holding.asked_at = now
        step.save(tenant)
    test = Test(lease.name, kind=lease.kind) if lease else BETWEEN_TESTS
    is_unnamed = holding.use.guessed_bytes and not holding.use.named_bytes
    arrived_at = now - call.waited_ms / 1000
    request = Request(
        id=event.id,
        tenant=tenant,
        call=AcquireCall(impatient_seconds=call.impatient_ms / 1000),
        test=test,
        arrived_at=arrived_at,
        deadline=arrived_at + call.timeout_ms / 1000,
        sample_after=now if is_unnamed else now - RECENT_SAMPLE_SECONDS,
        list_after=-math.inf,
        queued_at=arrived_at,
        candidates=[(test, need := _need(tenant, call, uuid, now))],
        growth=Growth(call, lease.id if lease else 0),
    )
    step.state.requests[request.id] = request
    tenant.growths.append(request)
    cards = (step.state.cards[uuid] for uuid in need.grows_on)
    if stale := [card.uuid for card in cards if card.use.sampled_at < request.sample_after]:
        step.actions.append(SampleSoon(stale))
    return None


def _give_up_the_rest(holding: Holding, call: GrowCall) -> None:
    """Charge a tenant that waits to grow only for what it holds, to which its meter now limits it."""
    assert call.held
    holding.has_grown, holding.reused_bytes = False, 0
    holding.use = holding.use._replace(held=call.held)
    set_use(holding, samples.with_own_figure(holding))
    holding.floor_bytes += holding.uncounted_bytes
    holding.promised_bytes = min(holding.promised_bytes, holding.floor_bytes)
    holding.has_grown = True  # its limit stays at this, even if its count falls


def _need(tenant: Tenant, call: GrowCall, card: str, now: float) -> Need:
    """Size a growth. Ranks grow on all cards at once, or each could hold what another needs."""
    lease = tenant.running_lease
    cards = {card, *(lease.cards if lease and tenant.joined.hello.ranks else ())}
    seconds = lease.expected_end - now if lease else math.inf
    return Need(
        bytes=math.ceil(call.wanted_bytes / STEP_BYTES) * STEP_BYTES,
        count=len(cards),
        source="estimate",
        seconds=seconds if 0 < seconds < math.inf else None,
        grows_on=sorted(cards),
    )


def grant(step: Step, request: Request, choice: Choice) -> None:
    state, tenant = step.state, request.tenant
    test, need, cards = choice
    assert request.growth and request.growth.call.held
    rooms = {card: ledger.room_on(state, card) for card in cards}  # as they are while it waits
    step.withdraw(request)
    lease, size = tenant.lease, 0
    is_leased = lease and lease.is_running and lease.id == request.growth.lease
    for card in cards:
        holding, room = step.open_holding(tenant, card), rooms[card]
        wanted = ledger.wanted_bytes(state, tenant, card, test, need)
        within_reach = holding.charged_bytes + max(room.free_bytes, 0)
        takes_all = wanted > within_reach or ledger.is_exclusive(state, card, need, wanted)
        takes_all &= not tenant.is_supervisor  # its workers need the card too
        promised = within_reach if takes_all and not card.unmetered else wanted
        holding.is_exclusive |= takes_all
        holding.floor_bytes = max(holding.floor_bytes, promised)
        holding.has_grown = True
        if lease and is_leased:
            holding.promised_bytes = max(holding.promised_bytes, holding.floor_bytes)
            base = ledger.grown_context_bytes(tenant, card) + lease.kept_bytes(card.uuid)
            size = max(size, holding.promised_bytes - base)
        if card.uuid == request.growth.call.held.card:
            _allow(step, request.id, holding, holding.floor_bytes, takes_all)
    if lease and is_leased:
        step.put(lease.grow([card.uuid for card in cards], size, step.now))
        grants.update_usage(step, tenant.job)


def _allow(step: Step, request: int, holding: Holding, size_bytes: int, all_: bool = False) -> None:
    """Answer the meter with its new limit. With `all_` it has none, since nobody can be hurt."""
    tenant = holding.tenant
    holding.floor_bytes, holding.has_grown = size_bytes, True
    limit = MAX_BYTES if all_ else size_bytes - holding.uncounted_bytes
    epoch = tenant.footprint.epochs[holding.card.uuid]
    step.save(tenant)
    step.actions.append(Tell(tenant.id, Grown(limit_bytes=limit, epoch=epoch), request))
