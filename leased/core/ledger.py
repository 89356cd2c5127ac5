"""The accounts: what each tenant is charged on a card, and what is then free.

    charge(tenant) = max(context + residents that are not this test's + lease, its meter's limit,
                         what NVML shows)
    free           = capacity - headroom - outside - sum of charges

Where NVML names no processes, what a running lease holds beside its context is counted twice: as
promised, and as outside. So is what a card has gained since its processes were last listed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from leased.core.figures import Claim
from leased.core.needs import Need, Test
from leased.core.state import Card, Holding, State, Tenant
from leased.protocol import Allowance
from leased.terms import TOLERANCE_BYTES
from leased.units import MIB

# A request that needs a whole card must not wait for the last few MiB of it.
WHOLE_CARD_SLACK_BYTES = 96 * MIB
# Outside memory up to this share (a display, say) is taken to be part of an idle host.
IDLE_OUTSIDE_SHARE = 0.1
_NO_CLAIM = Claim()


class Room(NamedTuple):
    """What one card has free, and what occupies it."""

    card: Card
    outside_bytes: int
    free_bytes: int  # negative after an overrun, or when something is counted twice
    leases: int  # for work, running or just ended
    exclusive: bool


class Terms(NamedTuple):
    """What a grant gives."""

    promised_bytes: dict[Card, int]
    memory_bytes: int  # the part that is the test's to use, on each card
    exclusive: bool
    alone: bool


def room_on(state: State, card: Card) -> Room:
    named = credited = charged = leases = 0
    exclusive = False
    for holding in card.holdings.values():
        named += holding.use.named_bytes
        credited += _surely_held_bytes(holding)
        charged += holding.charged_bytes
        exclusive |= holding.is_exclusive
        if holding.has_work:
            leases += 1
    outside = max(card.use.used_bytes - named - min(credited, card.use.unnamed_bytes), 0)
    outside += max(card.use.unlisted_bytes, 0)
    if card.claim != _NO_CLAIM:
        listed = sum(
            p.used_bytes or 0
            for p in card.use.processes
            if p.pid in card.claim.pids and not p.tenant
        )
        outside += max(card.claim.charged_bytes - listed, 0)
        leases += card.claim.leases
    free = card.size_bytes - headroom_bytes(state, leases) - outside - charged
    return Room(card, outside, free, leases, exclusive)


def headroom_bytes(state: State, leases: int) -> int:
    """What is kept free beside so many leases. It covers what each may take beyond its size."""
    return max(state.rules.headroom_bytes, (leases + 1) * TOLERANCE_BYTES if leases else 0)


def _surely_held_bytes(holding: Holding) -> int:
    """The tenant's certain part of the memory for which NVML names no process.

    A test at work may free what its tenant last reported, and a count may be newer than the sample.
    Credit for either would hide an outside process.
    """
    use, is_at_work = holding.use, holding.lease and holding.lease.is_running
    is_too_new = holding.card.use.sampled_at < holding.asked_at
    if is_too_new or (is_at_work and not holding.tenant.growths):
        return min(use.guessed_bytes, use.context_bytes or holding.tenant.project.context_bytes)
    return max(use.guessed_bytes - holding.reused_bytes, 0)


def without_own_lease(room: Room, tenant: Tenant) -> Room:
    """The room as a growth finds it, whose own lease is not in its way."""
    own = tenant.holdings.get(room.card.uuid)
    if own and own.has_work:
        room = room._replace(leases=room.leases - 1)
    return room._replace(exclusive=False) if own and own.is_exclusive else room


def reused_bytes(holding: Holding, test: Test) -> int:
    """The residents that count toward this test's own size."""
    fixtures = sum(
        fixture.bytes.get(holding.card.uuid, 0)
        for fixture in holding.tenant.footprint.fixtures
        if fixture.name in test.fixtures
    )
    return min(fixtures + holding.use.held.cache_bytes, holding.use.data_bytes)


def kept_bytes(holding: Holding, test: Test) -> int:
    """The residents beside the context that do not count toward this test's size."""
    return holding.use.data_bytes - reused_bytes(holding, test)


def leftover_bytes(holding: Holding) -> int:
    """What earlier tests have left beside fixtures: leaks, pools, servers and cached models."""
    use, uuid = holding.use, holding.card.uuid
    fixtures = sum(fixture.bytes.get(uuid, 0) for fixture in holding.tenant.footprint.fixtures)
    return max(use.data_bytes - use.held.cache_bytes - fixtures, 0)


def context_bytes(tenant: Tenant, card: Card) -> int:
    """The tenant's context on a card, with the workspace that any test may add to it."""
    holding = tenant.holdings.get(card.uuid)
    context = max(holding.use.context_bytes if holding else 0, tenant.project.context_bytes)
    return context + card.workspace_bytes


def grown_context_bytes(tenant: Tenant, card: Card) -> int:
    """What a lease sets aside for the context, since the next test may load more libraries."""
    return max(context_bytes(tenant, card), card.least_context_bytes + card.workspace_bytes)


def base_bytes(tenant: Tenant, card: Card, test: Test) -> int:
    """What the tenant is charged on top of a lease for `test`."""
    holding = tenant.holdings.get(card.uuid)
    return grown_context_bytes(tenant, card) + (kept_bytes(holding, test) if holding else 0)


def whole_card_bytes(state: State, card: Card) -> int:
    return max(state.usable_bytes(card) - WHOLE_CARD_SLACK_BYTES, 0)


def wanted_bytes(state: State, tenant: Tenant, card: Card, test: Test, need: Need) -> int:
    """The tenant's charge under this lease. What only just fits a card gets the whole card."""
    if need.grows_on:
        holding = tenant.holdings.get(card.uuid)
        wanted = need.bytes + (holding.uncounted_bytes if holding else 0)
    else:
        wanted = base_bytes(tenant, card, test) + need.on(card.capacity_bytes)
    return min(wanted, whole_card_bytes(state, card))


def extra_bytes(state: State, tenant: Tenant, card: Card, test: Test, need: Need) -> int:
    """What this lease would add to the tenant's charge."""
    return wanted_bytes(state, tenant, card, test, need) - charged_bytes(tenant, card)


def charged_bytes(tenant: Tenant, card: Card) -> int:
    holding = tenant.holdings.get(card.uuid)
    return holding.charged_bytes if holding else 0


def allowance(tenant: Tenant, card: Card) -> Allowance:
    """What the meter may let the tenant have, given what it is charged."""
    holding, limit = tenant.holdings.get(card.uuid), 0
    context = grown_context_bytes(tenant, card) - card.workspace_bytes
    own_job = (h for h in card.holdings.values() if h.tenant.job is tenant.job and h is not holding)
    if holding:
        held = holding.use.held
        tolerance = TOLERANCE_BYTES if holding.lease else 0  # the headroom covers this
        limit = max(holding.promised_bytes + tolerance, holding.floor_bytes)
        limit -= holding.uncounted_bytes
        limit = max(limit, held.counted_bytes + (context if held.context else 0))
    return Allowance(
        card=card.uuid,
        epoch=tenant.footprint.epochs.get(card.uuid, 0),
        limit_bytes=limit,
        context_bytes=context,
        outside_bytes=known_outside_bytes(card) + sum(map(staying_bytes, own_job)),
    )


def staying_bytes(holding: Holding) -> int:
    """What the tenant will hold once its lease has ended."""
    lease, card = holding.lease, holding.card
    if lease is None:
        return holding.charged_bytes
    stays = lease.kept_bytes(card.uuid) + lease.need.fixture_bytes + lease.need.leaves_bytes
    reported = 0 if lease.is_running else holding.floor_bytes  # as it released the lease
    return max(context_bytes(holding.tenant, card) + stays, reported)


def is_exclusive(state: State, card: Card, need: Need, wanted: int) -> bool:
    """Whether this lease takes the card whole. On a card without figures, every lease does."""
    return need.exclusive or bool(card.unmetered) or wanted == whole_card_bytes(state, card)


def must_be_only_process(tenant: Tenant, card: Card) -> bool:
    """Whether the card's mode keeps the tenant off it beside any other. An open context stays open."""
    if not card.health.takes_one_process:
        return False
    holding = tenant.holdings.get(card.uuid)
    return not (holding and holding.use.held.context)


def is_barred(
    state: State,
    tenant: Tenant,
    card: Card,
    takes_whole: bool,
    others: Sequence[Holding],
    busy: Sequence[Holding],
) -> bool:
    """Whether other holders would keep the tenant's lease off the card, however much memory were free.

    `busy` are those of them whose leases would go on.
    """
    most_leases = 1 if takes_whole else state.rules.limits.max_leases
    return (
        sum(holding.has_work for holding in busy) >= most_leases
        or any(holding.is_exclusive for holding in busy)
        or (must_be_only_process(tenant, card) and bool(others))
    )


def terms(
    state: State, tenant: Tenant, test: Test, need: Need, cards: Sequence[Card], now: float
) -> Terms:
    """Work out what a grant of these cards gives."""
    promised = {card: wanted_bytes(state, tenant, card, test, need) for card in cards}
    sizes = {card: need.on(card.capacity_bytes) for card in cards}
    exclusive = bool(cards) and all(is_exclusive(state, c, need, promised[c]) for c in cards)
    rooms = [room_on(state, card) for card in cards if exclusive]
    for room in rooms:
        if not (card := room.card).unmetered:  # it gets all that is left
            promised[card] = charged_bytes(tenant, card) + room.free_bytes
            least = sizes[card] if need.source == "declared" else 0
            sizes[card] = max(least, promised[card] - base_bytes(tenant, card, test))
    alone = exclusive and all(is_alone(tenant, room, now) for room in rooms)
    return Terms(promised, min(sizes.values(), default=0), exclusive, alone)


def is_alone(tenant: Tenant, room: Room, now: float) -> bool:
    """Whether the card is as empty as the tenant would find it on an idle host."""
    if room.card.claim.leases:
        return False
    others = room.outside_bytes
    for holding in room.card.holdings.values():
        other = holding.tenant
        if other is not tenant and holding.charged_bytes:
            if not (other.is_long_idle(now) or other in tenant.job.supervisors):
                return False  # this memory may go, if the tenant waits
            others += holding.charged_bytes
    return others <= room.card.size_bytes * IDLE_OUTSIDE_SHARE


def is_crowded(tenant: Tenant, card: Card, outside_bytes: int, now: float) -> bool:
    """Whether others have more on the card than on an idle host, or may take it at any moment."""
    if card.claim.leases:
        return True
    fixed = outside_bytes
    for holding in card.holdings.values():
        other = holding.tenant
        size = holding.charged_bytes if holding.has_work else holding.use.resident_bytes
        if other is not tenant and size and other not in tenant.job.supervisors:
            if not other.is_long_idle(now):
                return True
            fixed += size
    return fixed > card.size_bytes * IDLE_OUTSIDE_SHARE


def known_outside_bytes(card: Card) -> int:
    """Outside memory that is surely no running lease's own."""
    return sum(p.used_bytes or 0 for p in card.use.processes if p.start_ticks and not p.tenant)
