"""What one sample, or a tenant's own count, changes in the figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from leased.core.figures import NOISE_BYTES, CardUse, GpuProcess, MemoryUse
from leased.core.state import Card, Holding

LINGER_SECONDS = 5.0  # for the driver to free a dead process's memory. After that it is outside


def with_list(before: CardUse, processes: Sequence[GpuProcess], now: float) -> CardUse:
    """Add a list of processes to a card's figures, which have the same sample's total already."""
    named = sum(process.used_bytes or 0 for process in processes)
    until, above = before.lingering_until, before.lingering_above_bytes
    unnamed = max(before.latest_bytes - named, 0)
    if unnamed > before.unnamed_bytes + NOISE_BYTES:
        if named < before.named_bytes:  # a process has gone, and its memory has not
            above = before.unnamed_bytes if now >= until else above
            until = now + LINGER_SECONDS
    elif unnamed <= above + NOISE_BYTES:
        until = min(until, now)
    return before._replace(
        listed_at=before.sampled_at,
        used_bytes=before.latest_bytes,
        named_bytes=named,
        processes=processes,
        lingering_until=until,
        lingering_above_bytes=above,
    )


def listed_uses(card: Card) -> Iterator[tuple[Holding, MemoryUse]]:
    """Yield each holding with its figures by the card's new list."""
    named: dict[int, int] = defaultdict(int)
    in_children: dict[int, int] = defaultdict(int)
    for process in card.use.processes:
        named[process.tenant] += process.used_bytes or 0
        if not process.is_tenant:
            in_children[process.tenant] += process.used_bytes or 0
    for tenant_id, holding in card.holdings.items():
        total, children = named[tenant_id], in_children[tenant_id]
        guess = 0 if total else holding.use.guessed_bytes
        use = holding.use._replace(named_bytes=total, child_bytes=children, guessed_bytes=guess)
        yield holding, use


def with_context(holding: Holding) -> MemoryUse:
    """Tell the context from data, when the list and the tenant's count are of one moment.

    The context is what NVML shows beyond the meter's count. Without a meter, it can only be assumed.
    """
    use, tenant, held = holding.use, holding.tenant, holding.use.held
    if not use.process_bytes:
        return with_own_figure(holding)
    if not held.context and (tenant.is_metered or tenant.can_shed):  # so it is graphics memory
        return use._replace(context_bytes=0)
    beside = max(use.process_bytes - (held.counted_bytes - held.child_bytes), 0)
    if tenant.is_metered:
        return use._replace(context_bytes=beside or use.context_bytes)
    return use._replace(context_bytes=min(beside, tenant.project.context_bytes))


def with_own_figure(holding: Holding) -> MemoryUse:
    """Credit a tenant that NVML does not name with its own count, or it would wait for itself."""
    use, held = holding.use, holding.use.held
    if use.named_bytes:
        return use
    context = holding.reported_context_bytes
    return use._replace(context_bytes=context, guessed_bytes=context + held.counted_bytes)


def as_counted(holding: Holding) -> tuple[MemoryUse, CardUse]:
    """What a list would show now, for a tenant whose count explains all that it holds.

    If the card's total has not moved to match, the difference shows as outside memory.
    """
    own, card = with_own_figure(holding), holding.card.use
    if not own.named_bytes:
        return own, card
    change = own.context_bytes + own.held.counted_bytes - own.named_bytes
    card = card._replace(used_bytes=card.used_bytes + change, named_bytes=card.named_bytes + change)
    return own._replace(named_bytes=own.named_bytes + change), card
