"""When a worker waits for better cards, although something of its job's could start now.

It does so only until its request's `patient_until`, and only for what is foreseen within that time.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from leased.core.needs import Need
from leased.core.queue import placement
from leased.core.queue.reservations import Reservations
from leased.core.queue.widths import WIDE_CARDS
from leased.core.state import Blocked, Card, Request, State, Tenant

HOME_SHARE = 0.5  # of the time that a worker has ahead of it
LATE_SECONDS = 5.0  # once a lease is so far past its usual length, its end cannot be foreseen


class Patience:
    """It lasts until the next grant."""

    def __init__(self, state: State, reservations: Reservations, now: float) -> None:
        self._state, self._reservations, self._now = state, reservations, now

    def _workers(self) -> Iterator[Tenant]:
        return itertools.chain.from_iterable(job.workers for job in self._state.jobs.values())

    @functools.cached_property
    def _tied(self) -> Counter[Card]:
        return Counter(w.order[0] for w in self._workers() if w.placement.pinned or w.lease)

    @functools.cached_property
    def _spanned(self) -> Counter[Card]:
        """How many workers run wide tests on each card."""
        spans = (worker.order[: len(worker.holdings)] for worker in self._workers())
        return Counter(card for span in spans if len(span) >= WIDE_CARDS for card in span)

    def awaited_homes(self, request: Request) -> list[Card]:
        """Those with the fewest processes. A first lease may tie a worker to its card for life."""
        tenant, job, (_, need) = request.tenant, request.tenant.job, request.options[0]
        has_choice = len(tenant.order) > 1 and not (
            tenant.placement.pinned or tenant.placement.has_had_turn
        )
        if not (has_choice and job.plan and len(job.workers) > 1):
            return []
        until = request.arrived_at + job.plan.seconds / len(job.workers) * HOME_SHARE
        if self._now >= until:
            return []
        possible = placement.candidates(tenant, need)
        homes = [card for card in placement.homes(tenant, possible) if not card.drained_by]
        group = functools.partial(placement.nearest, cards=possible, count=need.count)
        if need.count >= WIDE_CARDS:
            homes = _least(homes, lambda home: sum(self._spanned[card] for card in group(home)))
        homes = _least(homes, lambda home: self._tied[home])
        return homes if any(self._comes_soon(request, group(h), until) for h in homes) else []

    def leaves_to_colleague(self, tenant: Tenant, need: Need) -> bool:
        """A wide test, if a worker with contexts on the same cards is about to take one."""
        if need.count < WIDE_CARDS or len(tenant.holdings) >= need.count:
            return False
        cards = placement.candidates(tenant, need)
        return any(
            self._is_ready(other, cards)
            for other in tenant.colleagues()
            if len(other.holdings) >= need.count and {*other.order[: need.count]} == {*cards}
        )

    def _is_ready(self, worker: Tenant, cards: Sequence[Card]) -> bool:
        if not (request := worker.request):
            has_ended = bool(worker.lease and not worker.lease.is_running)
            return has_ended or worker.is_returning(self._now)
        if not request.options:  # it has only just asked
            return request.test is None
        return request.options[0][1].count >= WIDE_CARDS and self._comes_soon(request, cards)

    def holds_out(self, request: Request, obstacles: list[Blocked]) -> bool:
        """For its best option, if that is wide, rather than start a narrower test."""
        _, need = request.options[0]
        if need.count < WIDE_CARDS or {*obstacles} - {Blocked.MEMORY, Blocked.TURN}:
            return False
        return self._comes_soon(request, placement.candidates(request.tenant, need)[: need.count])

    def _comes_soon(self, request: Request, cards: Sequence[Card], until: float = math.inf) -> bool:
        """Whether these cards will have room for its best option while it is still patient."""
        until, now = min(until, request.patient_until), self._now
        return all(
            not (card.drained_by or request.awaits_driver(card, now))
            and all(
                now < h.lease.expected_end + LATE_SECONDS for h in card.holdings.values() if h.lease
            )
            and self._reservations.room_at(request, card) < until
            for card in cards
        )


def _least(cards: list[Card], load: Callable[[Card], int]) -> list[Card]:
    least = min(map(load, cards), default=0)
    return [card for card in cards if load(card) == least]
