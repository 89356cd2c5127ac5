"""Decides which cards a tenant can use, and in what order. Its first card is its home.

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
from leased.core.state import Card, Request, State, Tenant
from leased.units import advertised_bytes

HOME_CONTEXTS = 2  # a home holds the largest test, its own context and a neighbour's
# A worker keeps to its job's numbering unless that card is home to more than this many processes
# beyond the emptiest. Otherwise one neighbour would put two of the job's workers on one card.
HOME_IMBALANCE = 1


def numbering(state: State, tenant: Tenant, now: float) -> list[Card]:
    """Order the cards for a new job's workers: as the host does, from the best home on."""
    cards = sorted(tenant.order, key=lambda card: card.number)
    start = cards.index(_best_homes(state, tenant, now)[0])
    return sorted(cards[start:] + cards[:start], key=lambda c: c.lost or bool(c.drained_by))


def _place(tenant: Tenant) -> int | None:
    """The worker's index in its job's numbering. None if it is no worker, or has other cards."""
    worker, cards = tenant.joined.hello.worker, tenant.job.numbering
    return worker % len(cards) if worker is not None and set(cards) == set(tenant.order) else None


def _best_homes(state: State, tenant: Tenant, now: float) -> list[Card]:
    """Rank the cards that could be the tenant's home, so that homes are spread evenly."""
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
    """Choose the order of cards for a tenant that has just joined."""
    best, place, cards = _best_homes(state, tenant, now), _place(tenant), tenant.job.numbering
    picks_cards = tenant.project.facts.worker_card == "nth"
    if place is not None:
        if len(cards) == 2:
            wanted = cards[0 if picks_cards else place]
        else:
            # Only worker 0 has the same card as its first and as its Nth.
            wanted = cards[place % (len(cards) - 1) + 1 if place else 0]
        homed = Counter(
            o.order[0] for job in state.jobs.values() if job is not tenant.job for o in job.workers
        )
        is_unwell = wanted.drained_by or wanted.context_error or wanted.is_silent(now)
        is_balanced = homed[wanted] <= homed[best[0]] + HOME_IMBALANCE
        if wanted in best and not is_unwell and (picks_cards or is_balanced):
            return order_after(tenant, [wanted])
    return order_after(tenant, best[:1])


def order_after(tenant: Tenant, first: Sequence[Card]) -> list[Card]:
    """Order the tenant's cards behind `first`: those in service, then large, then close."""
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
    """Pick those of `cards` that can be the tenant's first.

    A suite or a test of ctest's keeps to the kind that it would have alone, since it may skip on
    another, unless it is known to need a larger one. Any other tenant can have any that holds its
    project's largest test. `choose` also gives a command any that holds its own size.
    """
    if len({(card.name, card.capacity_bytes) for card in cards}) < 2:
        return cards
    hello, plan, largest = tenant.joined.hello, tenant.job.plan, tenant.project.facts.largest_bytes
    if plan:
        largest = max((need.bytes for need in plan.largest_needs()), default=0)
    biggest = max(cards, key=lambda card: card.capacity_bytes)
    if any(card.parent for card in cards):
        return _homes_among_slices(tenant, cards, largest)
    contexts = HOME_CONTEXTS * tenant.project.context_bytes
    wanted = min((largest or 0) + contexts, biggest.capacity_bytes)
    usual = next((card for card in cards if card.uuid in hello.cards[:1]), biggest)
    if usual.capacity_bytes >= wanted and (hello.job_id or hello.may_use_any or largest is None):
        kind = usual.name, usual.capacity_bytes
        return [card for card in cards if (card.name, card.capacity_bytes) == kind]
    return [card for card in cards if card.capacity_bytes >= wanted]


def _homes_among_slices(tenant: Tenant, cards: Sequence[Card], largest: int | None) -> list[Card]:
    """Pick the cards that hold the job's largest test, or the largest while that is not known."""
    plan, whole = tenant.job.plan, [card for card in cards if not card.parent]
    if len(whole) > 1 and any(need.count > 1 for need in tenant.job.needs_ahead()):
        return whole
    most = max(card.capacity_bytes for card in cards)
    if largest is not None and not (plan and plan.has_unknown):
        most = min(largest + HOME_CONTEXTS * tenant.project.context_bytes, most)
    return [card for card in cards if card.capacity_bytes >= most]


def holds(card: Card, need: Need) -> bool:
    """Whether a card could ever hold `need`. An estimate that is too large gets the whole card."""
    if card.parent and need.count > 1 and not need.grows_on:
        return False
    return need.source != "declared" or need.bytes <= advertised_bytes(card.size_bytes)


def possible_cards(tenant: Tenant, need: Need) -> list[Card]:
    """The cards that `need` could ever be given, in the tenant's order."""
    if need.grows_on:
        # A test at work may go on growing on a card whose trouble keeps new tests off it.
        named = (tenant.holdings[uuid].card for uuid in need.grows_on)
        return [card for card in named if card.trouble or not card.lost]
    order = tenant.order[: need.count] if tenant.placement.pinned else tenant.order
    cards = [card for card in order if not (card.lost or (card.parent and need.count > 1))]
    large_enough = [card for card in cards if need.bytes <= card.size_bytes]
    if len(large_enough) >= need.count:
        return large_enough
    if need.source == "declared":
        return [card for card in cards if holds(card, need)]
    largest = sorted(cards, key=lambda card: -card.size_bytes)[: need.count]
    return [card for card in cards if card in largest]


def wanted_cards(request: Request) -> list[Card]:
    """The cards that a request's best candidate could ever be given."""
    return possible_cards(request.tenant, request.need)


def is_reachable(tenant: Tenant, need: Need) -> bool:
    return len(possible_cards(tenant, need)) >= need.count


def is_too_big(tenant: Tenant, need: Need) -> bool:
    """Whether the host lacks such cards even when all are in service and any order will do."""
    return sum(holds(card, need) for card in tenant.order) < need.count


def choose(tenant: Tenant, need: Need, possible: list[Card], open_: list[Card]) -> list[Card]:
    """Pick the cards to lease, out of those that are `open_` now. Empty if they are too few."""
    if len(open_) < need.count:
        return []
    if tenant.placement.pinned or need.grows_on:
        return open_
    allowed = list(homes(tenant, possible))
    if tenant.joined.hello.is_command and need.bytes and need.source in ("declared", "learned"):
        wanted = need.bytes + HOME_CONTEXTS * tenant.project.context_bytes
        allowed += [card for card in possible if card.capacity_bytes >= wanted]
    sets = [_nearest(card, open_, need.count) for card in open_ if card in allowed]
    return min(sets, key=_drawbacks, default=[])


def _drawbacks(cards: list[Card]) -> tuple[bool, int, int]:
    """A sort key for sets of cards: any failed context, then how far apart they are."""
    distances = [one.distance(other) for one, other in itertools.combinations(cards, 2)]
    return (
        any(card.context_error for card in cards),
        sum(by_driver for by_driver, _ in distances),
        sum(by_number for _, by_number in distances),
    )


def _nearest(home: Card, cards: Sequence[Card], count: int) -> list[Card]:
    """Pick `count` cards: the home, and then those closest to it."""
    return sorted(cards, key=lambda card: (card is not home, home.distance(card)))[:count]
