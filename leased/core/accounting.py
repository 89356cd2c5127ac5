"""Who is charged for what on a card.

    charge(tenant) = max(context + residents that are not this test's + lease, what NVML shows)
    free           = capacity - headroom - outside - sum of charges

Where NVML names no processes, a running lease's memory is counted twice: as promised, and
as outside.
"""

from dataclasses import dataclass

from leased.core.model import Card, Holding, State, Tenant
from leased.core.needs import Need, Test
from leased.terms import TOLERANCE_BYTES
from leased.units import MIB

# A request that needs a whole card must not wait for the last few MiB of it.
WHOLE_CARD_SLACK_BYTES = 96 * MIB
# Outside memory up to this share (a display, say) is taken to be part of an idle host.
IDLE_OUTSIDE_SHARE = 0.1


@dataclass(slots=True)
class Room:
    card: Card
    outside_bytes: int
    free_bytes: int  # negative after an overrun, or when something is counted twice
    leases: int  # running or just ended, without those for start-up
    exclusive: bool


def room_on(state: State, card: Card) -> Room:
    seen = credited = charged = leases = 0
    exclusive = False
    for holding in card.holdings.values():
        seen += holding.seen_bytes
        # A running test may free its fixture and build it again, so that part is no credit.
        credited += max(holding.hidden_bytes - holding.reused_bytes, 0)
        charged += holding.charged_bytes
        if holding.lease and not holding.lease.is_startup:
            leases += 1
            exclusive |= holding.lease.exclusive
    outside = max(card.used_bytes - seen - min(credited, card.unlisted_bytes), 0)
    # The headroom also covers what the leases may each take beyond their size.
    headroom = max(state.headroom_bytes, (leases + 1) * TOLERANCE_BYTES if leases else 0)
    free = card.capacity_bytes - headroom - outside - charged
    return Room(card, outside, free, leases, exclusive)


def reused_bytes(holding: Holding, test: Test) -> int:
    """The residents that count toward this test's own size."""
    fixtures = sum(
        fixture.bytes.get(holding.card.uuid, 0)
        for fixture in holding.tenant.fixtures
        if fixture.name in test.fixtures
    )
    return min(fixtures + holding.held.cache_bytes, data_bytes(holding))


def data_bytes(holding: Holding) -> int:
    """The residents beside the context."""
    return max(holding.resident_bytes - holding.context_bytes, holding.held.allocator_bytes)


def context_bytes(tenant: Tenant, card: Card) -> int:
    holding = tenant.holdings.get(card.uuid)
    return max(holding.context_bytes if holding else 0, tenant.project.context_bytes)


def base_bytes(tenant: Tenant, card: Card, test: Test) -> int:
    """What the tenant is charged on top of a lease for `test`."""
    holding = tenant.holdings.get(card.uuid)
    kept = data_bytes(holding) - reused_bytes(holding, test) if holding else 0
    return context_bytes(tenant, card) + kept


def whole_card_bytes(state: State, card: Card) -> int:
    return max(state.usable_bytes(card) - WHOLE_CARD_SLACK_BYTES, 0)


def wanted_bytes(state: State, tenant: Tenant, card: Card, test: Test, need: Need) -> int:
    """The tenant's charge under this lease. What only just fits a card gets the whole card."""
    wanted = base_bytes(tenant, card, test) + need.memory.on(card.capacity_bytes)
    return min(wanted, whole_card_bytes(state, card))


def charged_bytes(tenant: Tenant, card: Card) -> int:
    holding = tenant.holdings.get(card.uuid)
    return holding.charged_bytes if holding else 0


def is_exclusive(state: State, card: Card, need: Need, wanted: int) -> bool:
    return need.exclusive or wanted == whole_card_bytes(state, card)


def is_alone(tenant: Tenant, room: Room, now: float) -> bool:
    """Whether the card is as empty as the tenant would find it on an idle host."""
    others = room.outside_bytes
    for holding in room.card.holdings.values():
        other = holding.tenant
        if other is tenant or not holding.charged_bytes:
            continue
        if not (other.is_dormant(now) or (other.supervisor and other.job is tenant.job)):
            return False
        others += holding.charged_bytes
    return others <= room.card.capacity_bytes * IDLE_OUTSIDE_SHARE
