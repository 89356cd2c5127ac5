"""What one sample, or a tenant's own count, changes in the figures."""

from collections.abc import Iterator, Sequence

from leased.core.figures import NOISE_BYTES, CardUse, GpuProcess, Share
from leased.core.state import Card, Holding

LINGER_SECONDS = 5.0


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
    return CardUse(at, used, at, used, named, processes, until, above)


def shares(card: Card) -> Iterator[tuple[Holding, Share]]:
    """Each holding's figures by the card's new list."""
    named: dict[int, tuple[int, int]] = {}
    for process in card.use.processes:
        size, (total, children) = process.used_bytes or 0, named.get(process.tenant, (0, 0))
        named[process.tenant] = total + size, children + (0 if process.is_tenant else size)
    for tenant_id, holding in card.holdings.items():
        total, children = named.get(tenant_id, (0, 0))
        guess = 0 if total else holding.share.guessed_bytes
        share = holding.share._replace(named_bytes=total, child_bytes=children, guessed_bytes=guess)
        yield holding, share


def with_context(holding: Holding) -> Share:
    """Tell the context from data, when the list and the tenant's count are of one moment.

    It is what NVML shows beyond the meter's count. Without a meter, it can only be assumed.
    """
    share, tenant, held = holding.share, holding.tenant, holding.share.held
    if not share.process_bytes:
        return with_own_figure(holding)
    if not held.context and (tenant.is_metered or tenant.can_shed):  # so it is graphics memory
        return share._replace(context_bytes=0)
    beside = max(share.process_bytes - (held.counted_bytes - held.child_bytes), 0)
    if tenant.is_metered:
        return share._replace(context_bytes=beside or share.context_bytes)
    return share._replace(context_bytes=min(beside, tenant.project.context_bytes))


def with_own_figure(holding: Holding) -> Share:
    """Credit a tenant that NVML does not name with its own count, or it would wait for itself."""
    share, held = holding.share, holding.share.held
    if share.named_bytes:
        return share
    context = share.context_bytes or holding.tenant.project.context_bytes if held.context else 0
    return share._replace(context_bytes=context, guessed_bytes=context + held.counted_bytes)


def as_counted(holding: Holding) -> tuple[Share, CardUse]:
    """What a list would show now, for a tenant whose count explains all that it holds.

    If the card's total has not moved to match, the difference shows as outside memory.
    """
    share, use = with_own_figure(holding), holding.card.use
    if not share.named_bytes:
        return share, use
    change = share.context_bytes + share.held.counted_bytes - share.named_bytes
    use = use._replace(used_bytes=use.used_bytes + change, named_bytes=use.named_bytes + change)
    return share._replace(named_bytes=share.named_bytes + change), use
