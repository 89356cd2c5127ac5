"""What a lease really used, from the samples and the tenant's own counters."""

from leased.core.lease import Lease, Phase
from leased.core.metering import residents, samples
from leased.core.metering.figures import (
    NOISE_BYTES,
    CardUse,
    Known,
    Measurement,
    Share,
    Unlisted,
    Watch,
)
from leased.core.state import Card, Holding, Tenant
from leased.terms import TOLERANCE_BYTES
from leased.units import MIB, format_size

# A gap in the samples matters if it is this long, or this much of the run.
GAP_SECONDS, GAP_SHARE = 0.5, 0.25
DRIFT_BYTES = 8 * MIB  # of the driver's own tables


def cards_to_sample(tenant: Tenant, lease: Lease) -> list[str]:
    """Those that have yet to show what the tenant held when it asked."""
    return [
        card.uuid
        for card in ([] if _was_idle(tenant, lease) else tenant.cards_at_stake())
        if not card.lost and card.use.listed_at < lease.told_at
        if not (card.uuid in tenant.holdings and as_told(tenant.holdings[card.uuid], lease))
    ]


def has_unseen_use(card: Card) -> bool:
    """Whether the card has gained what may be the memory of a test that only lists can measure."""
    return card.use.latest_bytes > card.use.used_bytes + NOISE_BYTES and any(
        h.lease
        and h.lease.is_running
        and not h.watch.undisturbed
        and not ((record := h.tenant.project.records.get(h.lease.name)) and record.allocator_only)
        for h in card.holdings.values()
    )


def _was_idle(tenant: Tenant, lease: Lease) -> bool:
    """The tenant knows only of CUDA, so graphics work shows in the samples alone."""
    return lease.activity.idle and not any(
        h.watch.peak_bytes
        or h.watch.spike_bytes
        or (h.watch.undisturbed and h.card.use.unlisted.risen_bytes > NOISE_BYTES)
        for h in tenant.holdings.values()
    )


def as_told(holding: Holding, lease: Lease) -> tuple[Share, Watch, CardUse] | None:
    """What a list would show, where the card's total and the tenant's own figures can tell."""
    share, watch, use, activity = holding.share, holding.watch, holding.card.use, lease.activity
    if activity.children or activity.idle or not use.listed_at < lease.told_at <= use.sampled_at:
        return None
    if share.child_bytes or share.held.context != bool(watch.beside_allocator_bytes):
        return None
    change = watch.beside_allocator_bytes + share.held.allocator_bytes - share.named_bytes
    only_it_moved = watch.undisturbed or not use.unlisted.risen_bytes
    if lease.phase is Phase.MEASURING and len(holding.card.holdings) > 1:
        only_it_moved = False  # one worker may end a fixture just as another builds its like
    record = holding.tenant.project.records.get(lease.name)
    is_counted = activity.allocator or not share.held.context
    told = use._replace(used_bytes=use.used_bytes + change, named_bytes=use.named_bytes + change)
    if only_it_moved and abs(use.latest_bytes - told.used_bytes) <= DRIFT_BYTES:
        processes = [
            p._replace(used_bytes=p.used_bytes + change)
            if p.used_bytes and p.is_tenant and p.tenant == holding.tenant.id
            else p
            for p in use.processes
        ]
        told = told._replace(unlisted=Unlisted(), processes=processes)
    elif watch.undisturbed or not (is_counted and record and record.allocator_only):
        return None
    share = share._replace(named_bytes=share.named_bytes + change)
    watch = samples.watched(holding, share, told)
    peak = share.held.peak_bytes
    if is_counted and _seen_bytes(holding, watch, lease, peak) > peak:
        return None  # its context may have grown, which only a list tells from data
    return share, watch, told


def measure(tenant: Tenant, lease: Lease) -> Measurement:
    activity = lease.activity
    if _was_idle(tenant, lease):
        found = residents.of_run(tenant, lease, 0, 0)
        since = min(card.use.sampled_at for card in tenant.cards_at_stake())
        unseen = max(lease.doubts.gap_seconds, lease.told_at - max(since, lease.granted_at))
        known = Known.AT_LEAST if unseen > GAP_SECONDS and lease.kind.is_work else Known.EXACT
        return Measurement(0, known, allocator_only=True, residents=found)
    counted = {held.card: held.peak_bytes for held in activity.held}
    peaks: dict[Card, int] = {}
    other: dict[str, int] = {}
    allocator_only = True
    for uuid, holding in tenant.holdings.items():
        share, exact = holding.share, counted.get(uuid, 0)
        seen = _seen_bytes(holding, holding.watch, lease, exact)
        allocator_only &= seen <= exact and not holding.watch.children_seen
        if max(seen, exact) > 0 or (share.context_bytes and not lease.resident_bytes(uuid)):
            peaks[holding.card] = max(seen, exact)
        left = share.named_bytes or samples.guess_left_behind(holding, lease)
        other[uuid] = max(left - share.context_bytes - share.held.allocator_bytes, 0)
    if activity.child_peak_bytes:
        card = max(peaks, key=peaks.__getitem__, default=tenant.order[0])
        in_child = activity.child_peak_bytes + tenant.project.context_bytes
        peaks[card], allocator_only = (
            peaks.get(card, 0) if peaks.get(card, 0) > activity.child_peak_bytes else in_child,
            False,
        )
    peak = max(peaks.values(), default=0)
    watches = [holding.watch for holding in tenant.holdings.values()]
    has_context = any(holding.share.held.context for holding in tenant.holdings.values())
    named = any(watch.peak_bytes for watch in watches)
    # Unknown is never zero: seeing nothing counts only where something would have been seen.
    blind = (
        lease.doubts.untraced
        or (has_context and not named)
        or any(c.unmetered for c in tenant.order)
    )
    missed = activity.children and blind and not any(watch.children_seen for watch in watches)
    if missed or not (activity.allocator and peak):  # nothing shows how a sibling would use the GPU
        allocator_only &= not activity.children and (activity.allocator or not has_context)
    if not activity.allocator:  # without counters, a spike between two samples leaves no trace
        missed |= not named if has_context else blind and not named
    # So a run that showed no growth may have needed as much as any before it in its process.
    is_unclear = has_context and not (activity.allocator or peak) and lease.kind.is_work
    if is_unclear:
        peaks = peaks or {tenant.order[0]: 0}
    missed |= not named and any(watch.spike_bytes for watch in watches)
    missed |= _went_unlisted(tenant, lease, named)
    if tenant.gone and lease.outcome == "passed":  # its context's size may be only assumed
        missed |= not allocator_only and any(
            h.watch.peak_bytes and not h.share.context_bytes for h in tenant.holdings.values()
        )
    known = Known.EXACT if allocator_only else Known.SAMPLED
    if lease.kind.is_work and (missed or _had_a_gap(tenant, lease, allocator_only and peak > 0)):
        known = Known.AT_LEAST
    cards = max((tenant.order.index(card) + 1 for card in peaks if card in tenant.order), default=0)
    overrun = _overrun(lease, peaks) if lease.kind.is_work else ""
    may_lower = allocator_only or not lease.doubts.unlisted_seconds
    found = residents.of_run(tenant, lease, peak, tenant.most_seen_bytes * is_unclear)
    return Measurement(peak, known, cards, allocator_only, overrun, other, found, may_lower)


def _seen_bytes(holding: Holding, watch: Watch, lease: Lease, counted_bytes: int) -> int:
    """The test's own part of the peak that NVML showed."""
    activity, tenant = lease.activity, holding.tenant
    seen = watch.peak_bytes
    if seen and (watch.undisturbed or activity.children or not activity.allocator):
        seen = max(seen, watch.spike_bytes)  # it came and went between two lists
    # One that was killed in its first lease never showed how much of its memory was context.
    seen -= holding.share.context_bytes or tenant.project.context_bytes * tenant.gone
    seen -= lease.kept_bytes(holding.card.uuid)
    if holding.card.uuid not in lease.cards and seen <= TOLERANCE_BYTES:
        return 0
    if activity.allocator and seen <= counted_bytes + _tolerance(holding.card):
        return counted_bytes  # PyTorch's figure is exact, and NVML shows nothing beyond it
    return seen


def _had_a_gap(tenant: Tenant, lease: Lease, counted: bool) -> bool:
    record = tenant.project.records.get(lease.name)
    if counted and record and record.allocator_only:  # samples would only have confirmed that
        return False
    return _matters(lease.doubts.gap_seconds, lease) or any(c.lost for c in tenant.cards_at_stake())


def _went_unlisted(tenant: Tenant, lease: Lease, named: bool) -> bool:
    """Whether memory that came and went between two lists may have been the run's."""
    activity, record = lease.activity, tenant.project.records.get(lease.name)
    seconds = lease.doubts.unlisted_seconds
    if seconds and activity.children and not activity.same_children:
        return True  # a whole child may have been missed. One that still lives would be listed
    is_counted = activity.allocator and (not record or record.allocator_only)
    return named and (activity.children or not is_counted) and _matters(seconds, lease)


def _matters(gap_seconds: float, lease: Lease) -> bool:
    bearable = min(GAP_SECONDS, GAP_SHARE * (lease.told_at - lease.granted_at))
    return gap_seconds > max(bearable, samples.LEAST_GAP_SECONDS)


def _tolerance(card: Card) -> int:
    return TOLERANCE_BYTES + card.workspace_bytes


def _overrun(lease: Lease, peaks: dict[Card, int]) -> str:
    for card, peak in peaks.items():
        if card.uuid not in lease.cards and peak > TOLERANCE_BYTES:
            return f"used {format_size(peak)} on card {card.number}, which it had not leased"
        if not lease.exclusive and peak > lease.memory_bytes + _tolerance(card):
            return f"used {format_size(peak)} under a lease of {format_size(lease.memory_bytes)}"
    if lease.outcome == "retried" and not (lease.exclusive or lease.activity.crowded_out):
        return f"ran out of memory under a lease of {format_size(lease.memory_bytes)}"
    return ""
