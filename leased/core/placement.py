"""Which cards a tenant can use, and in what order.

CUDA fixes a process's order of cards when it starts. From then on the tenant is pinned, and a
lease of N cards can only be the first N of its order. So the first card must hold the job's
largest test, even for a small lease.

Most suites use cuda:0, and some have worker N use cuda:N. Both kinds spread over the cards if the
workers' first cards differ, and their Nth cards do too. With two cards, only one of those can hold.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

from leased.core.needs import Need
from leased.core.state import Card, State, Tenant
from leased.units import advertised_bytes


def numbering(state: State, tenant: Tenant, now: float) -> list[Card]:
    """The cards in the host's order, from the one that suits a new job best."""
    cards = sorted(tenant.order, key=lambda card: card.number)
    start = cards.index(_best_homes(state, tenant, now)[0])
    return sorted(cards[start:] + cards[:start], key=lambda c: c.lost or bool(c.drained_by))


def _place(tenant: Tenant) -> int | None:
    """Which of the job's numbering is this worker's. None if it is no worker."""
    worker, cards = tenant.joined.hello.worker, tenant.job.numbering
    return worker % len(cards) if worker is not None and set(cards) == set(tenant.order) else None


def _best_homes(state: State, tenant: Tenant, now: float) -> list[Card]:
    """Homes are spread evenly over the cards that could be one."""
    homed = Counter(other.order[0] for job in state.jobs.values() for other in job.workers)
    return sorted(
        homes(tenant, [card for card in tenant.order if not card.lost] or tenant.order),
        key=lambda c: (
            bool(c.drained_by),
            bool(c.context_error),
            c.is_silent(now),
            homed[c],
            c.use.used_bytes,
            c.number,
        ),
    )


def first_order(state: State, tenant: Tenant, now: float) -> list[Card]:
    best, place, cards = _best_homes(state, tenant, now), _place(tenant), tenant.job.numbering
    picks_cards = tenant.project.facts.worker_card == "nth"
    if place is not None:
        if len(cards) == 2:
            wanted = cards[0 if picks_cards else place]
        else:
            wanted = cards[place and place % (len(cards) - 1) + 1]
        rival = best[0]
        homed = Counter(
            o.order[0] for job in state.jobs.values() if job is not tenant.job for o in job.workers
        )
        is_fit = wanted in best and not (
            wanted.drained_by or wanted.context_error or wanted.is_silent(now)
        )
        if is_fit and (picks_cards or homed[wanted] <= homed[rival] + 1):
            return order_after(tenant, [wanted])
    return order_after(tenant, best[:1])


def order_after(tenant: Tenant, first: Sequence[Card]) -> list[Card]:
    """Cards in service and large ones next; then those that are closest to the first."""
    if tenant.placement.pinned or not first:
        return list(tenant.order)
    rest = sorted(
        (card for card in tenant.order if card not in first),
        key=lambda c: (
            c.lost,
            bool(c.drained_by),
            bool(c.parent),
            -c.capacity_bytes,
            first[0].distance(c),
        ),
    )
    order, place = [*first, *rest], _place(tenant)
    if tenant.project.facts.worker_card == "first":
        return order  # in whole pairs and fours, so that leases of several cards fit side by side
    if place is not None and place >= len(first) and (own := tenant.job.numbering[place]) in rest:
        at = order.index(own)
        # A smaller or idle card must not get between those that a lease of several would take.
        if own.capacity_bytes == order[place].capacity_bytes and not (own.lost or own.drained_by):
            order[at], order[place] = order[place], own
    return order


def homes(tenant: Tenant, cards: Sequence[Card]) -> Sequence[Card]:
    """Those of `cards` that can be the tenant's first.

    A suite or a test of ctest's keeps to the kind that it would have alone, since it may skip on
    another, unless it is known to need a larger one. A command can have any that holds its project's largest.
    """
    if len({(card.name, card.capacity_bytes) for card in cards}) < 2:
        return cards
    hello, plan, largest = tenant.joined.hello, tenant.job.plan, tenant.project.facts.largest_bytes
    if plan:
        largest = max((need.bytes for need in plan.largest_needs()), default=0)
    biggest = max(cards, key=lambda card: card.capacity_bytes)
    if any(card.parent for card in cards):
        return _homes_among_slices(tenant, cards, largest)
    wanted = min((largest or 0) + 2 * tenant.project.context_bytes, biggest.capacity_bytes)
    usual = next((card for card in cards if card.uuid in hello.cards[:1]), biggest)
    if usual.capacity_bytes >= wanted and (hello.job_id or hello.may_use_any or largest is None):
        return [
            c for c in cards if (c.name, c.capacity_bytes) == (usual.name, usual.capacity_bytes)
        ]
    return [card for card in cards if card.capacity_bytes >= wanted]


def _homes_among_slices(tenant: Tenant, cards: Sequence[Card], largest: int | None) -> list[Card]:
    """Any that holds the job's largest test, or the largest there is while that is not known."""
    plan, whole = tenant.job.plan, [card for card in cards if not card.parent]
    if len(whole) > 1 and any(need.count > 1 for need in tenant.job.needs_ahead()):
        return whole
    most = max(card.capacity_bytes for card in cards)
    if largest is not None and not (plan and plan.has_unknown):
        most = min(largest + 2 * tenant.project.context_bytes, most)
    return [card for card in cards if card.capacity_bytes >= most]


def holds(card: Card, need: Need) -> bool:
    """Whether the card ever could. An estimate that is too large gets the whole card instead."""
    if card.parent and need.count > 1 and not need.grows_on:
        return False
    return need.source != "declared" or need.bytes <= advertised_bytes(card.size_bytes)


def candidates(tenant: Tenant, need: Need) -> list[Card]:
    """The cards that `need` could ever be given, in the tenant's order."""
    if need.grows_on:
        return [card for uuid in need.grows_on if _answers(card := tenant.holdings[uuid].card)]
    cards = [
        c
        for c in (tenant.order[: need.count] if tenant.placement.pinned else tenant.order)
        if not (c.lost or (c.parent and need.count > 1))
    ]
    large_enough = [card for card in cards if need.bytes <= card.size_bytes]
    if len(large_enough) >= need.count:
        return large_enough
    if need.source == "declared":
        return [card for card in cards if holds(card, need)]
    largest = sorted(cards, key=lambda card: -card.size_bytes)[: need.count]
    return [card for card in cards if card in largest]


def _answers(card: Card) -> bool:
    """A test that is at work on a card may go on, whatever keeps new ones off it."""
    return bool(card.trouble) or not card.lost


def is_reachable(tenant: Tenant, need: Need) -> bool:
    return len(candidates(tenant, need)) >= need.count


def is_too_big(tenant: Tenant, need: Need) -> bool:
    """Whether the host lacks such cards even when all are in service and any order will do."""
    return sum(holds(card, need) for card in tenant.order) < need.count


def choose(tenant: Tenant, need: Need, possible: list[Card], open_: list[Card]) -> list[Card]:
    """The cards to lease, out of those `open_` now. Empty if they are not enough."""
    if len(open_) < need.count:
        return []
    if tenant.placement.pinned or need.grows_on:
        return open_
    allowed = homes(tenant, possible)
    sets = [nearest(card, open_, need.count) for card in open_ if card in allowed]
    return min(sets, key=_drawbacks, default=[])


def _drawbacks(cards: list[Card]) -> tuple[bool, int, int]:
    """Whether a context has failed on one of them, and how far apart they are."""
    distances = [one.distance(other) for one, other in itertools.combinations(cards, 2)]
    return (
        any(card.context_error for card in cards),
        sum(by_driver for by_driver, _ in distances),
        sum(by_number for _, by_number in distances),
    )


def nearest(home: Card, cards: Sequence[Card], count: int) -> list[Card]:
    """Itself, and then the closest."""
    return sorted(cards, key=lambda card: (card is not home, home.distance(card)))[:count]
