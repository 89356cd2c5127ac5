"""Which cards a tenant can use, and in what order.

CUDA fixes a process's order of cards when it starts. From then on the tenant is pinned, and a
lease of N cards can only be the first N of its order. So the first card must hold the job's
largest test, even for a small lease.
"""

from collections import Counter

from leased.core.model import Card, State, Tenant
from leased.core.needs import Need


def first_order(state: State, tenant: Tenant) -> list[str]:
    """The order for a new tenant: homes are spread evenly over the cards that could be one."""
    cards = [state.cards[uuid] for uuid in tenant.order]
    homed = Counter(
        other.order[0]
        for other in state.tenants.values()
        if other is not tenant and not other.gone and not other.supervisor
    )
    home = min(
        homes(tenant, [card for card in cards if not card.lost] or cards),
        key=lambda card: (bool(card.drained_by), homed[card.uuid], card.used_bytes, card.index),
    )
    return order_after([home], cards)


def order_after(first: list[Card], cards: list[Card]) -> list[str]:
    """Cards in service and large ones next; then neighbours, which often share a switch."""
    rest = sorted(
        (card for card in cards if card not in first),
        key=lambda c: (c.lost, bool(c.drained_by), -c.capacity_bytes, c.index ^ first[0].index),
    )
    return [card.uuid for card in first + rest]


def homes(tenant: Tenant, cards: list[Card]) -> list[Card]:
    """Those of `cards` that hold the job's largest test, or else are the largest."""
    largest_card = max((card.capacity_bytes for card in cards), default=0)
    if all(card.capacity_bytes == largest_card for card in cards):
        return cards
    backlog, largest = tenant.job.backlog, tenant.project.largest_bytes
    if backlog:
        sizes = [need.memory.bytes for need in backlog.claims()]
        largest = None if backlog.has_unknown else max(sizes, default=0)
    wanted = largest_card if largest is None else largest + 2 * tenant.project.context_bytes
    return [card for card in cards if card.capacity_bytes >= min(wanted, largest_card)]


def holds(card: Card, need: Need) -> bool:
    """Whether the card ever could. An estimate that is too large gets the whole card instead."""
    return bool(card.unmetered) or need.memory.bytes <= card.capacity_bytes


def candidates(state: State, tenant: Tenant, need: Need) -> list[Card]:
    """The cards that `need` could ever be given, in the tenant's order."""
    order = tenant.order[: need.count] if tenant.pinned else tenant.order
    cards = [card for card in map(state.cards.__getitem__, order) if not card.lost]
    large_enough = [card for card in cards if holds(card, need)]
    if need.source == "declared" or len(large_enough) >= need.count:
        return large_enough
    largest = sorted(cards, key=lambda card: -card.capacity_bytes)[: need.count]
    return [card for card in cards if card in largest]


def is_too_big(state: State, tenant: Tenant, need: Need) -> bool:
    """Whether the host lacks such cards even when all are in service and any order will do."""
    declared = need.source == "declared"
    cards = (state.cards[uuid] for uuid in tenant.order)
    return sum(not declared or holds(card, need) for card in cards) < need.count


def choose(tenant: Tenant, need: Need, possible: list[Card], open_: list[Card]) -> list[Card]:
    """The cards to lease, out of those `open_` now. Empty if they are not enough."""
    if len(open_) < need.count:
        return []
    if tenant.pinned:
        return open_
    allowed = homes(tenant, possible)
    home = next((card for card in open_ if card in allowed), None)
    if home is None:
        return []
    rest = sorted((c for c in open_ if c is not home), key=lambda c: c.index ^ home.index)
    return [home, *rest[: need.count - 1]]
