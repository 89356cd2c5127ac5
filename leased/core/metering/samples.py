"""What one sample, or a tenant's word, changes in the figures."""

import math
from collections.abc import Iterator, Sequence

from leased.core.lease import Lease
from leased.core.metering.figures import (
    NOISE_BYTES,
    CardUse,
    Doubts,
    GpuProcess,
    Sample,
    Share,
    Unlisted,
    Watch,
)
from leased.core.state import Card, Holding, Tenant
from leased.terms import MPS_COMMAND
from leased.units import GIB

# A process that holds more than this holds data too. PyTorch's libraries make a context larger.
MAX_CONTEXT_BYTES, MAX_PYTORCH_CONTEXT_BYTES = GIB, 2 * GIB
LINGER_SECONDS = 5.0
LEAST_GAP_SECONDS = 0.15  # a busy host delays any thread for less


def with_total(before: CardUse, sample: Sample) -> CardUse:
    since, risen, highest, above, climb = before.unlisted
    change = sample.used_bytes - before.latest_bytes
    if change:
        since = min(since, sample.began_at)
    if change > 0:
        risen, highest = risen + change, max(highest, sample.used_bytes)
    above = max(above + change, 0)
    unlisted = Unlisted(since, risen, highest, above, max(climb, above))
    return before._replace(
        sampled_at=sample.began_at, latest_bytes=sample.used_bytes, unlisted=unlisted
    )


def with_list(before: CardUse, processes: Sequence[GpuProcess], now: float) -> CardUse:
    """`before` has the total of the same sample already."""
    at, used = before.sampled_at, before.latest_bytes
    named = sum(process.used_bytes or 0 for process in processes)
    until, above = before.lingering_until, before.lingering_above_bytes
    unnamed = max(used - named, 0)
    if unnamed > before.unnamed_bytes + NOISE_BYTES:
        if named < before.named_bytes:
            until, above = now + LINGER_SECONDS, before.unnamed_bytes if now >= until else above
    elif unnamed <= above + NOISE_BYTES:
        until = min(until, now)
    return CardUse(at, used, Unlisted(), at, used, named, processes, until, above)


def shares(card: Card, use: CardUse) -> Iterator[tuple[Holding, Share, Watch]]:
    """Each holding's new figures, where `card` is still as it was before the list."""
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
        # A list that began before the grant may have ended after the test's first allocation, and
        # then no other is due. Under a kept lease it may as well show the test before.
        if lease and (use.listed_at >= lease.granted_at or not lease.is_kept):
            watch = watched(holding, share, use)
        yield holding, share, watch


def first_watch(holding: Holding, leased: bool) -> Watch:
    card, share = holding.card, holding.share
    beside = max(share.process_bytes - share.held.allocator_bytes, 0)
    if not leased:
        return Watch(children_at_start_bytes=share.child_bytes, beside_allocator_bytes=beside)
    busy = any(other.lease and other.lease.kind.is_work for other in card.holdings.values())
    unsettled = card.use.unlisted.risen_bytes + abs(card.use.latest_bytes - card.use.used_bytes)
    return Watch(
        undisturbed=not busy and unsettled <= NOISE_BYTES,
        unnamed_at_start_bytes=card.use.unnamed_bytes,
        base_bytes=max(share.named_bytes - holding.reused_bytes, 0),
        children_at_start_bytes=share.child_bytes,
        beside_allocator_bytes=beside,
    )


def next_watch(holding: Holding) -> Watch:
    """For another test under the same lease, which finds what the first one found."""
    watch = holding.watch
    undisturbed = watch.undisturbed and holding.card.use.unlisted.risen_bytes <= NOISE_BYTES
    return Watch(
        0, False, undisturbed, watch.unnamed_at_start_bytes, 0, watch.base_bytes, 0, *watch[7:]
    )


def watched(holding: Holding, share: Share, use: CardUse) -> Watch:
    watch, before, had = holding.watch, holding.card.use, holding.share.named_bytes
    others_moved = abs(use.named_bytes - share.named_bytes - (before.named_bytes - had))
    if share.named_bytes:  # then memory without a name is not its own, and a fall hides a rise
        others_moved += max(before.unnamed_bytes - use.unnamed_bytes, 0)
    undisturbed = watch.undisturbed and others_moved <= NOISE_BYTES
    freed = max(watch.freed_bytes, watch.base_bytes - share.named_bytes)
    children_gain = share.child_bytes - watch.children_at_start_bytes
    by_children = (watch.base_bytes + children_gain) * (children_gain > 0)
    peak = max(watch.peak_bytes, share.named_bytes + freed, by_children)
    # Only a rise of the total counts, since memory also loses its name when a process dies.
    rise = before.unlisted.highest_bytes - max(before.used_bytes, before.named_bytes)
    spike = max(had + rise + watch.freed_bytes, watch.base_bytes + before.unlisted.climb_bytes)
    return watch._replace(
        peak_bytes=peak,
        children_seen=watch.children_seen or share.child_bytes > 0,
        undisturbed=undisturbed,
        spike_bytes=max(watch.spike_bytes, spike * (undisturbed and spike > peak + NOISE_BYTES)),
        freed_bytes=freed,
    )


def gap(tenant: Tenant, lease: Lease, card: Card, sample: Sample) -> Doubts:
    unseen = _part_of_run(lease, sample.gap_from, sample.gap_to)
    return Doubts(
        gap_seconds=unseen * (unseen > LEAST_GAP_SECONDS and card in tenant.cards_at_stake())
    )


def _part_of_run(lease: Lease, start: float, end: float) -> float:
    seconds = (end if lease.is_running else min(end, lease.told_at)) - max(start, lease.granted_at)
    return max(seconds, 0.0)


def _unexplained_bytes(before: CardUse, use: CardUse) -> int:
    """How much the total has risen between two lists, beyond what they show."""
    had = {process.pid: process.used_bytes or 0 for process in before.processes}
    shown = sum(max((p.used_bytes or 0) - had.get(p.pid, 0), 0) for p in use.processes)
    return before.unlisted.risen_bytes - shown


def doubts(tenant: Tenant, lease: Lease, card: Card, before: CardUse) -> Doubts:
    """Those that a new list raises. `before` is the card's use just before it."""
    use, holding = card.use, card.holdings.get(tenant.id)
    if use.listed_at < lease.granted_at or card not in tenant.order:
        return Doubts()
    untraced = _strangers_bytes(tenant, use) > _strangers_bytes(tenant, before) + NOISE_BYTES
    is_unexplained = _unexplained_bytes(before, use) > NOISE_BYTES
    is_blind = not (tenant.joined.start_ticks and (use.named_bytes or before.named_bytes))
    untraced |= is_unexplained and is_blind
    if card not in tenant.cards_at_stake() or (holding and holding.watch.undisturbed):
        return Doubts(untraced=untraced)
    seconds = _part_of_run(lease, before.unlisted.since, use.listed_at)
    outsiders = any(not process.tenant for process in (*before.processes, *use.processes))
    if is_unexplained and lease.exclusive and not outsiders:  # so it was the run's, however short
        seconds = math.inf
    # Over a longer time, one process's rise can hide behind another's fall.
    matters = is_unexplained or seconds > LEAST_GAP_SECONDS
    return Doubts(untraced=untraced, unlisted_seconds=seconds * matters)


def _strangers_bytes(tenant: Tenant, use: CardUse) -> int:
    """Held by processes that could be the tenant's detached children, or could act for them."""
    return sum(
        process.used_bytes or 0
        for process in use.processes
        if not process.tenant
        if not 0 < process.start_ticks < tenant.joined.start_ticks
        or process.command.startswith(MPS_COMMAND)
    )


def shown_context_bytes(holding: Holding) -> int:
    """0 unless it can be read off. The sample and the tenant's figures must be of one moment."""
    beside = holding.share.process_bytes - holding.share.held.allocator_bytes
    most = MAX_PYTORCH_CONTEXT_BYTES if holding.tenant.has_allocator else MAX_CONTEXT_BYTES
    return beside if 0 < beside <= most else 0


def with_context(holding: Holding) -> Share:
    """Tell the context from data, when the sample and the tenant's figures are of one moment."""
    share, assumed = holding.share, holding.tenant.project.context_bytes
    beside = share.process_bytes - share.held.allocator_bytes
    tells = holding.tenant.can_shed or (holding.lease and holding.lease.activity.idle)
    if beside > 0 and (share.held.context or not tells):  # graphics memory is all data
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
