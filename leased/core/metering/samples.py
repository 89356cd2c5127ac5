"""What one sample, or a tenant's word, changes in the figures."""

from collections.abc import Iterator

from leased.core.lease import Lease
from leased.core.metering.figures import NOISE_BYTES, CardUse, Sample, Share, Watch
from leased.core.state import Card, Holding, Tenant
from leased.units import GIB

# A process that holds more than this holds data too. PyTorch's libraries make a context larger.
MAX_CONTEXT_BYTES, MAX_PYTORCH_CONTEXT_BYTES = GIB, 2 * GIB
LINGER_SECONDS = 5.0
LEAST_GAP_SECONDS = 0.15  # a busy host delays any thread for less


def card_use(before: CardUse, sample: Sample, now: float) -> CardUse:
    named = sum(process.used_bytes or 0 for process in sample.processes)
    until, above = before.lingering_until, before.lingering_above_bytes
    unnamed = max(sample.used_bytes - named, 0)
    if unnamed > before.unnamed_bytes + NOISE_BYTES:
        if named < before.named_bytes:
            until, above = now + LINGER_SECONDS, before.unnamed_bytes if now >= until else above
    elif unnamed <= above + NOISE_BYTES:
        until = min(until, now)
    return CardUse(sample.began_at, sample.used_bytes, named, sample.processes, until, above)


def shares(card: Card, use: CardUse, sample: Sample) -> Iterator[tuple[Holding, Share, Watch]]:
    """Each holding's new figures, where `card` is still as it was before the sample."""
    named: dict[int, tuple[int, int]] = {}
    for process in use.processes:
        size, (total, children) = process.used_bytes or 0, named.get(process.tenant, (0, 0))
        named[process.tenant] = total + size, children + size * (not process.is_tenant)
    # No guess at what a tenant holds can exceed what the card has beside the certain parts.
    guessed = [h.share for h in card.holdings.values() if h.share.guessed_bytes]
    unclaimed = max(use.unnamed_bytes - sum(s.least_bytes for s in guessed if s.held.context), 0)
    for tenant_id, holding in card.holdings.items():
        held, _, _, guess, context = holding.share
        total, children = named.get(tenant_id, (0, 0))
        if total > children:
            guess = 0
        elif not (holding.lease and held.context):
            guess = min(guess, (total or context + held.allocator_bytes) * held.context + unclaimed)
        share, watch = Share(held, total, children, guess, context), holding.watch
        lease = holding.lease or holding.tenant.lease
        if lease and sample.began_at >= lease.granted_at:
            watch = _watched(holding, share, use, sample)
        yield holding, share, watch


def first_watch(holding: Holding, reused_bytes: int) -> Watch:
    card, base = holding.card, max(holding.share.named_bytes - reused_bytes, 0)
    busy = any(other.lease and other.lease.kind.is_work for other in card.holdings.values())
    return Watch(0, False, not busy, card.use.unnamed_bytes, base_bytes=base)


def _watched(holding: Holding, share: Share, use: CardUse, sample: Sample) -> Watch:
    watch, before, had = holding.watch, holding.card.use, holding.share.named_bytes
    others_moved = abs(use.named_bytes - share.named_bytes - (before.named_bytes - had))
    undisturbed = watch.undisturbed and others_moved <= NOISE_BYTES
    # Only a rise of the total counts, since memory also loses its name when a process dies.
    spike = had + sample.spike_bytes - max(before.used_bytes, before.named_bytes)
    unnamed = undisturbed and spike > max(had, share.named_bytes) + NOISE_BYTES
    freed = max(watch.freed_bytes, watch.base_bytes - share.named_bytes)
    return Watch(
        max(watch.peak_bytes, share.named_bytes + freed),
        watch.children_seen or share.child_bytes > 0,
        undisturbed,
        watch.unnamed_at_start_bytes,
        max(watch.spike_bytes, (spike + freed) * unnamed),
        watch.base_bytes,
        freed,
    )


def doubts(
    tenant: Tenant, lease: Lease, card: Card, use: CardUse, sample: Sample
) -> tuple[float, bool]:
    """For how long the run went unseen, and whether it shows memory that is untraced."""
    end = sample.gap_to if lease.is_running else min(sample.gap_to, lease.told_at)
    unseen = end - max(sample.gap_from, lease.granted_at)
    gap = unseen * (unseen > LEAST_GAP_SECONDS and card in tenant.cards_at_stake())
    unowned, before = _unowned_bytes(use), _unowned_bytes(card.use)
    untraced = sample.began_at >= lease.granted_at and unowned > before + NOISE_BYTES
    return gap, untraced and card in tenant.order


def _unowned_bytes(use: CardUse) -> int:
    return max(use.used_bytes - sum(p.used_bytes or 0 for p in use.processes if p.tenant), 0)


def shown_context_bytes(holding: Holding) -> int:
    """0 unless it can be read off. The sample and the tenant's figures must be of one moment."""
    beside = holding.share.process_bytes - holding.share.held.allocator_bytes
    most = MAX_PYTORCH_CONTEXT_BYTES if holding.tenant.has_allocator else MAX_CONTEXT_BYTES
    return beside if 0 < beside <= most else 0


def with_context(holding: Holding) -> Share:
    """Tell the context from data, when the sample and the tenant's figures are of one moment."""
    share, assumed = holding.share, holding.tenant.project.context_bytes
    beside = share.process_bytes - share.held.allocator_bytes
    if beside > 0:
        context = shown_context_bytes(holding) or min(beside, max(share.context_bytes, assumed))
        return share._replace(context_bytes=context)
    if share.process_bytes or not share.held.context:
        return share
    fixtures = sum(fixture.bytes.get(holding.card.uuid, 0) for fixture in holding.tenant.fixtures)
    least = assumed + max(share.held.allocator_bytes, fixtures)
    guess = max(least, min(share.guessed_bytes, holding.card.use.unnamed_bytes))
    return share._replace(context_bytes=assumed, guessed_bytes=guess)


def guess_left_behind(holding: Holding, lease: Lease) -> int:
    """What a tenant that NVML cannot name holds: it is credited with the card's gain."""
    share, watch = holding.share, holding.watch
    if share.named_bytes or holding.tenant.gone:
        return 0
    if not watch.undisturbed:
        return share.least_bytes
    gain = holding.card.use.unnamed_bytes - watch.unnamed_at_start_bytes
    credit = min(lease.resident_bytes(holding.card.uuid) + gain, holding.promised_bytes)
    return max(share.least_bytes, credit if credit > NOISE_BYTES else 0)
