"""A lease's whole life: granted, measured, ended, and charged until a sample shows what is left."""

from dataclasses import dataclass

from leased.core import accounting, placement, usage
from leased.core.accounting import Room
from leased.core.events import Action, Activity, Answer, Finished, Learned, SampleSoon, Usage
from leased.core.model import Lease, Request, State, Tenant, Watch
from leased.core.policy import Choice
from leased.core.sizes import Record
from leased.terms import PORTS_PER_LEASE
from leased.units import format_size

PORTS = range(12000, 32000, PORTS_PER_LEASE)  # below Linux's ephemeral ports
PYTORCH_DEFAULT_PORT = 29500
ANSWER_SECONDS = 2.0  # a client does not wait longer than this for a silent driver


@dataclass(slots=True)
class Reading:
    """A question about a lease that the next samples will answer."""

    lease: Lease
    activity: Activity
    asked_at: float
    outcome: str = ""  # set if the lease has ended
    learn: bool = False
    answered: bool = False


def grant(
    state: State, rooms: dict[str, Room], request: Request, choice: Choice, now: float
) -> Lease:
    tenant, test, need, cards = request.tenant, choice.test, choice.need, choice.cards
    wanted = {card: accounting.wanted_bytes(state, tenant, card, test, need) for card in cards}
    exclusive = bool(cards) and all(
        accounting.is_exclusive(state, c, need, wanted[c]) for c in cards
    )
    sizes = []
    for card in cards:
        size = need.memory.on(card.capacity_bytes)
        if exclusive and not card.unmetered:
            wanted[card] = accounting.charged_bytes(tenant, card) + rooms[card.uuid].free_bytes
            size = max(size, wanted[card] - accounting.base_bytes(tenant, card, test))
        sizes.append(size)
    lease = Lease(
        id=request.id,
        tenant=tenant,
        sequence=request.sequence,
        name=test.name,
        index=test.index,
        need=need,
        cards=[card.uuid for card in cards],
        memory_bytes=min(sizes, default=0),
        exclusive=exclusive,
        alone=exclusive and all(accounting.is_alone(tenant, rooms[c.uuid], now) for c in cards),
        port=_free_port(state, request.id),
        granted_at=now,
        waited_seconds=now - request.arrived_at,
    )
    for card in cards:
        tenant.holding(card)
    for uuid, holding in tenant.holdings.items():
        reused = accounting.reused_bytes(holding, test)
        watch = Watch(accounting.data_bytes(holding) - reused, holding.resident_bytes)
        lease.watches[uuid] = watch
        if holding.card in cards:
            running = (other.lease for other in holding.card.holdings.values())
            watch.solitary = not any(other and not other.is_startup for other in running)
            watch.unlisted_start_bytes = holding.card.unlisted_bytes
            if not lease.is_startup:  # most use nothing. The others disturb when they end
                disturb(tenant, uuid)
            holding.lease, holding.reused_bytes = lease, reused
            holding.promised_bytes = wanted[holding.card]
    if cards and not tenant.pinned:
        tenant.order = placement.order_after(cards, [state.cards[u] for u in tenant.order])
    tenant.lease = state.leases[lease.id] = lease
    return lease


def disturb(tenant: Tenant, uuid: str) -> None:
    """The tenant may change its use of the card, so others cannot claim what the card gains."""
    for other in tenant.holdings[uuid].card.holdings.values():
        if other.lease and other.tenant is not tenant:
            other.lease.watches[uuid].solitary = False


def _free_port(state: State, lease_id: int) -> int:
    """In rotation, so that a port has time to leave TIME_WAIT."""
    taken = {lease.port for lease in state.leases.values()} | {PYTORCH_DEFAULT_PORT}
    ports = (PORTS[(lease_id + step) % len(PORTS)] for step in range(len(PORTS)))
    return next(port for port in ports if port not in taken)


def cards_to_read(reading: Reading) -> list[str]:
    if reading.activity.idle:
        return []
    holdings = reading.lease.tenant.holdings.values()
    return [
        h.card.uuid for h in holdings if not h.card.lost and h.card.sampled_at < reading.asked_at
    ]


def ask(state: State, reading: Reading) -> list[Action]:
    lease = reading.lease
    usage.note_held(state, lease.tenant, dict(reading.activity.held))
    lease.tenant.has_allocator |= reading.activity.allocator
    if lease.is_startup and reading.activity.held:
        for uuid in lease.tenant.holdings:
            disturb(lease.tenant, uuid)
    if reading.outcome:
        lease.ended_at = lease.tenant.idle_since = reading.asked_at
    cards = cards_to_read(reading)
    return [SampleSoon(cards)] if cards else []


def give_up_waiting(reading: Reading) -> list[Action]:
    """Let the client go on. The lease stays charged, and teaches nothing."""
    reading.answered, reading.learn = True, False
    tenant = reading.lease.tenant
    if reading.outcome and tenant.lease is reading.lease:
        tenant.lease = None
    return [Answer(tenant, Usage())]


def conclude(state: State, reading: Reading, now: float) -> list[Action]:
    lease, tenant = reading.lease, reading.lease.tenant
    project = tenant.project
    contexts = [usage.take_stock(holding) for holding in tenant.holdings.values()]
    used = usage.measure(state, lease, reading.activity)
    if reading.outcome == "retried" and not (lease.exclusive or used.overrun):  # the cap held
        used.overrun = f"ran out of memory under a lease of {format_size(lease.memory_bytes)}"
    actions: list[Action] = []
    if reading.outcome:
        facts = project.shown_context_bytes, project.largest_bytes
        if reading.activity.held:  # without the client's figures, data would pass for context
            project.shown_context_bytes = max([project.shown_context_bytes, *contexts])
        record = _learn(reading, used) if reading.learn else None
        if record or facts != (project.shown_context_bytes, project.largest_bytes):
            actions.append(Learned(project, lease.name, record))
        _settle(state, lease, now)
        actions.append(Finished(lease, reading.outcome, used))
    return actions if reading.answered else [*actions, Answer(tenant, used)]


def _learn(reading: Reading, used: Usage) -> Record | None:
    lease, project = reading.lease, reading.lease.tenant.project
    estimated = lease.need.source in ("learned", "sibling")
    outgrown = reading.outcome == "retried" and estimated and not lease.exclusive
    if (used.peak_bytes is None and not outgrown) or reading.outcome == "unused":
        return None
    peak_bytes = used.peak_bytes or 0
    whole = reading.outcome == "passed" and (not lease.adopted or used.allocator_only)
    run = Record(
        (peak_bytes,),
        (used.count,),
        reading.asked_at - lease.granted_at if whole else None,
        reading.activity.fixture_bytes,
        used.allocator_only,
    )
    if not lease.is_startup:
        project.largest_bytes = max(project.largest_bytes or 0, peak_bytes)
    return project.distrust(lease.name, run) if outgrown else project.learn(lease.name, run)


def _settle(state: State, lease: Lease, now: float) -> None:
    tenant = lease.tenant
    for uuid, holding in tenant.holdings.items():
        if holding.lease is lease:
            holding.hidden_bytes = (
                0 if tenant.gone else usage.unnamed_bytes(holding, lease.watches[uuid])
            )
            holding.lease, holding.promised_bytes, holding.reused_bytes = None, 0, 0
    if tenant.lease is lease:
        tenant.lease = None
    tenant.released_at = now
    del state.leases[lease.id]
