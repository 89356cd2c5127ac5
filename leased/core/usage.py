"""From samples and the client's own counters to what a lease really used."""

from leased.core.events import Activity, Sampled, Usage, Use
from leased.core.model import NOISE_BYTES, Card, Held, Holding, Lease, State, Tenant, Watch
from leased.terms import TOLERANCE_BYTES
from leased.units import GIB, format_size

# A process that holds more than this holds data too. PyTorch's libraries make a context larger.
MAX_CONTEXT_BYTES, MAX_PYTORCH_CONTEXT_BYTES = GIB, 2 * GIB
LINGER_SECONDS = 5.0
_NO_USE = Use(0, 0)


def apply_sample(state: State, sample: Sampled, now: float) -> None:
    card = state.cards[sample.card]
    _note_unlisted(card, sample, now)
    unowned = sample.used_bytes - sum(use.total_bytes for use in sample.by_tenant.values())
    if unowned > card.unowned_bytes + NOISE_BYTES:
        card.unowned_rose_at = sample.began_at
    card.unowned_bytes = max(unowned, 0)
    for tenant_id in sample.by_tenant.keys() & state.tenants.keys():
        state.tenants[tenant_id].holding(card)
    # No guess at what a tenant holds can exceed what the card has beside the certain parts.
    unnamed = [h for h in card.holdings.values() if h.held.context and h.hidden_bytes]
    unclaimed = max(card.unlisted_bytes - sum(h.certain_bytes for h in unnamed), 0)
    for tenant_id, holding in card.holdings.items():
        use = sample.by_tenant.get(tenant_id, _NO_USE)
        holding.seen_bytes, holding.own_bytes = use.total_bytes, use.own_bytes
        if use.own_bytes:
            holding.hidden_bytes = 0
        elif not (holding.lease and holding.held.context):
            certain = holding.certain_bytes * holding.held.context
            holding.hidden_bytes = min(holding.hidden_bytes, certain + unclaimed)
        lease = holding.tenant.lease
        if lease and sample.began_at >= lease.granted_at:
            watch = lease.watches.setdefault(card.uuid, Watch())
            watch.peak_bytes = max(watch.peak_bytes, use.total_bytes)
            watch.children_seen |= use.total_bytes > use.own_bytes
            if watch.solitary:
                gain = sample.spike_bytes - sample.listed_bytes - watch.unlisted_start_bytes
                if gain > NOISE_BYTES:
                    watch.spike_bytes = max(watch.spike_bytes, use.total_bytes + gain)


def _note_unlisted(card: Card, sample: Sampled, now: float) -> None:
    unlisted = max(sample.used_bytes - sample.listed_bytes, 0)
    if unlisted > card.unlisted_bytes + NOISE_BYTES:
        if sample.listed_bytes < card.used_bytes - card.unlisted_bytes:
            if now >= card.lingering_until:
                card.lingering_above_bytes = card.unlisted_bytes
            card.lingering_until = now + LINGER_SECONDS
    elif unlisted <= card.lingering_above_bytes + NOISE_BYTES:
        card.lingering_until = min(card.lingering_until, now)
    card.sampled_at, card.lost = sample.began_at, False
    card.used_bytes, card.unlisted_bytes = sample.used_bytes, unlisted


def note_held(state: State, tenant: Tenant, held: dict[str, Held]) -> None:
    for holding in tenant.holdings.values():
        holding.held = Held()
    for uuid in held.keys() & state.cards.keys():
        tenant.holding(state.cards[uuid]).held = held[uuid]


def take_stock(holding: Holding) -> int:
    """Tell the context from data, when the sample and the client's figures are of one moment.

    Returns the context's size where it could be read off directly, and otherwise 0.
    """
    held, assumed = holding.held, holding.tenant.project.context_bytes
    if holding.own_bytes:
        beside = holding.own_bytes - held.allocator_bytes
        most = MAX_PYTORCH_CONTEXT_BYTES if holding.tenant.has_allocator else MAX_CONTEXT_BYTES
        if 0 < beside <= most:
            holding.context_bytes = beside
            return beside
        if beside > 0:
            holding.context_bytes = min(beside, max(holding.context_bytes, assumed))
    elif held.context:  # NVML cannot name it
        fixtures = sum(f.bytes.get(holding.card.uuid, 0) for f in holding.tenant.fixtures)
        holding.context_bytes = assumed
        known = assumed + max(held.allocator_bytes, fixtures)
        holding.hidden_bytes = max(known, min(holding.hidden_bytes, holding.card.unlisted_bytes))
    return 0


def unnamed_bytes(holding: Holding, watch: Watch) -> int:
    """What a tenant that NVML cannot name holds: it is credited with the card's gain."""
    if holding.seen_bytes:
        return 0
    known = holding.context_bytes + holding.held.allocator_bytes
    if not watch.solitary:
        return known
    gain = holding.card.unlisted_bytes - watch.unlisted_start_bytes
    credit = min(watch.start_bytes + gain, holding.promised_bytes)
    return max(known, credit if credit > NOISE_BYTES else 0)


def measure(state: State, lease: Lease, activity: Activity) -> Usage:
    if activity.idle:
        return Usage(peak_bytes=0, allocator_only=True)
    tenant = lease.tenant
    usage = Usage(allocator_only=True)
    peaks: dict[str, int] = {}
    named = has_context = False
    for uuid, holding in tenant.holdings.items():
        watch = lease.watches.get(uuid, Watch())
        counted = activity.held.get(uuid, Held()).peak_bytes
        seen = watch.peak_bytes
        if watch.peak_bytes and (activity.children or not activity.allocator):
            seen = max(seen, watch.spike_bytes)  # a child that came and went between two lists
        # One that was killed in its first lease never showed how much of its memory was context.
        context = holding.context_bytes or tenant.project.context_bytes * tenant.gone
        seen -= context + watch.kept_bytes
        if uuid not in lease.cards and seen <= TOLERANCE_BYTES:
            seen = 0
        elif activity.allocator and seen <= counted + TOLERANCE_BYTES:
            seen = counted  # PyTorch's figure is exact, and NVML shows nothing beyond it
        usage.allocator_only &= seen <= counted and not watch.children_seen
        new_context = holding.context_bytes and not watch.start_bytes
        if max(seen, counted) > 0 or new_context:
            peaks[uuid] = max(seen, counted, 0)
        named |= watch.peak_bytes > 0
        has_context |= holding.held.context
        now_bytes = holding.seen_bytes or unnamed_bytes(holding, watch)
        other = now_bytes - holding.context_bytes - holding.held.allocator_bytes
        usage.other_bytes[uuid] = max(other, 0)
    usage.count = max((tenant.order.index(u) + 1 for u in peaks if u in tenant.order), default=0)
    peak = max(peaks.values(), default=0)
    if not (activity.allocator and peak):  # nothing shows how a sibling would use the GPU
        usage.allocator_only &= not activity.children and (activity.allocator or not has_context)
    if _is_known(state, lease, activity, peak, named, has_context):
        usage.peak_bytes = peak
    usage.overrun = _overrun(state, lease, peaks)
    return usage


def _is_known(
    state: State, lease: Lease, activity: Activity, peak: int, named: bool, has_context: bool
) -> bool:
    """Unknown is never zero: seeing nothing counts only where something would have been seen."""
    if lease.is_startup:
        return True
    cards = [state.cards[uuid] for uuid in lease.tenant.order]
    blind = any(card.unmetered or card.unowned_rose_at >= lease.granted_at for card in cards)
    children_seen = any(watch.children_seen for watch in lease.watches.values())
    if activity.children and blind and not children_seen:
        return False
    if activity.allocator:
        return True
    if has_context:  # without counters, a spike between two samples would leave no trace
        return named and peak > 0
    return named or not blind


def _overrun(state: State, lease: Lease, peaks: dict[str, int]) -> str:
    if lease.is_startup:
        return ""
    for uuid, peak in peaks.items():
        if uuid not in lease.cards and peak > TOLERANCE_BYTES:
            index = state.cards[uuid].index
            return f"used {format_size(peak)} on card {index}, which it had not leased"
        if not lease.exclusive and peak > lease.memory_bytes + TOLERANCE_BYTES:
            return f"used {format_size(peak)} under a lease of {format_size(lease.memory_bytes)}"
    return ""
