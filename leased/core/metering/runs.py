"""What a lease really used, from the samples and the tenant's own counters."""

from leased.core.lease import Lease
from leased.core.metering import samples
from leased.core.metering.figures import Known, Measurement
from leased.core.state import Card, Holding, Tenant
from leased.terms import TOLERANCE_BYTES
from leased.units import format_size

# A gap in the samples matters if it is this long, or this much of the run.
GAP_SECONDS, GAP_SHARE = 0.5, 0.25


def cards_to_sample(tenant: Tenant, lease: Lease) -> list[str]:
    """Those with no sample since the tenant asked."""
    cards = [] if lease.activity.idle else tenant.cards_at_stake()
    return [card.uuid for card in cards if not card.lost and card.use.sampled_at < lease.told_at]


def measure(tenant: Tenant, lease: Lease) -> Measurement:
    activity = lease.activity
    if activity.idle:
        return Measurement(0, Known.EXACT, allocator_only=True)
    counted = {held.card: held.peak_bytes for held in activity.held}
    peaks: dict[Card, int] = {}
    other: dict[str, int] = {}
    allocator_only = True
    for uuid, holding in tenant.holdings.items():
        share, exact = holding.share, counted.get(uuid, 0)
        seen = _seen_bytes(holding, lease, exact)
        allocator_only &= seen <= exact and not holding.watch.children_seen
        if max(seen, exact) > 0 or (share.context_bytes and not lease.resident_bytes(uuid)):
            peaks[holding.card] = max(seen, exact)
        left = share.named_bytes or samples.guess_left_behind(holding, lease)
        other[uuid] = max(left - share.context_bytes - share.held.allocator_bytes, 0)
    peak = max(peaks.values(), default=0)
    watches = [holding.watch for holding in tenant.holdings.values()]
    has_context = any(holding.share.held.context for holding in tenant.holdings.values())
    named = any(watch.peak_bytes for watch in watches)
    # Unknown is never zero: seeing nothing counts only where something would have been seen.
    blind = lease.untraced or (has_context and not named) or any(c.unmetered for c in tenant.order)
    missed = activity.children and blind and not any(watch.children_seen for watch in watches)
    if missed or not (activity.allocator and peak):  # nothing shows how a sibling would use the GPU
        allocator_only &= not activity.children and (activity.allocator or not has_context)
    if not activity.allocator:  # without counters, a spike between two samples leaves no trace
        missed |= not (named and peak) if has_context else blind and not named
    known = Known.EXACT if allocator_only else Known.SAMPLED
    if lease.kind.is_work and (missed or _had_a_gap(tenant, lease, allocator_only and peak > 0)):
        known = Known.AT_LEAST
    cards = max((tenant.order.index(card) + 1 for card in peaks if card in tenant.order), default=0)
    overrun = _overrun(lease, peaks) if lease.kind.is_work else ""
    return Measurement(peak, known, cards, allocator_only, overrun, other)


def _seen_bytes(holding: Holding, lease: Lease, counted_bytes: int) -> int:
    """The test's own part of the peak that NVML showed."""
    watch, activity, tenant = holding.watch, lease.activity, holding.tenant
    seen = watch.peak_bytes
    if seen and (activity.children or not activity.allocator):
        seen = max(seen, watch.spike_bytes)  # a child that came and went between two lists
    # One that was killed in its first lease never showed how much of its memory was context.
    seen -= holding.share.context_bytes or tenant.project.context_bytes * tenant.gone
    seen -= lease.kept_bytes(holding.card.uuid)
    if holding.card.uuid not in lease.cards and seen <= TOLERANCE_BYTES:
        return 0
    if activity.allocator and seen <= counted_bytes + TOLERANCE_BYTES:
        return counted_bytes  # PyTorch's figure is exact, and NVML shows nothing beyond it
    return seen


def _had_a_gap(tenant: Tenant, lease: Lease, counted: bool) -> bool:
    record = tenant.project.records.get(lease.name)
    if counted and record and record.allocator_only:  # samples would only have confirmed that
        return False
    bearable = min(GAP_SECONDS, GAP_SHARE * (lease.told_at - lease.granted_at))
    return lease.gap_seconds > bearable or any(card.lost for card in tenant.cards_at_stake())


def _overrun(lease: Lease, peaks: dict[Card, int]) -> str:
    for card, peak in peaks.items():
        if card.uuid not in lease.cards and peak > TOLERANCE_BYTES:
            return f"used {format_size(peak)} on card {card.number}, which it had not leased"
        if not lease.exclusive and peak > lease.memory_bytes + TOLERANCE_BYTES:
            return f"used {format_size(peak)} under a lease of {format_size(lease.memory_bytes)}"
    if lease.outcome == "retried" and not lease.exclusive:  # the cap held
        return f"ran out of memory under a lease of {format_size(lease.memory_bytes)}"
    return ""
