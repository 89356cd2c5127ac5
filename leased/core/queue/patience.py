"""When a worker waits for better cards, although something of its job's could start now.

It does so only until its request's `patient_until`, and only for what is foreseen within that time.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from leased.core.needs import Need
from leased.core.queue import placement
from leased.core.queue.reservations import Reservations
from leased.core.queue.widths import WIDE_CARDS
from leased.core.state import Blocked, Card, Request, State, Tenant

HOME_SHARE = 0.25  # of the time that a worker has ahead of it
LATE_SECONDS = 5.0  # once a lease is so far past its usual length, its end cannot be foreseen


class Patience:
    """It lasts until the next grant."""

    def __init__(self, state: State, reservations: Reservations, now: float) -> None:
        self._state, self._reservations, self._now = state, reservations, now

    @functools.cached_property
    def _tied(self) -> Counter[Card]:
        workers = itertools.chain.from_iterable(job.workers for job in self._state.jobs.values())
        return Counter(worker.order[0] for worker in workers if worker.pinned or worker.lease)

    def awaited_homes(self, request: Request) -> list[Card]:
        """Those with the fewest processes. A first lease may tie a worker to its card for life."""
        tenant, job, (_, need) = request.tenant, request.tenant.job, request.options[0]
        has_choice = len(tenant.order) > 1 and not (tenant.pinned or tenant.has_had_turn)
        if not (has_choice and job.plan and len(job.workers) > 1):
            return []
        until = request.arrived_at + job.plan.seconds / len(job.workers) * HOME_SHARE
        if self._now >= until:
            return []
        possible = placement.candidates(tenant, need)
        homes = [card for card in placement.homes(tenant, possible) if not card.drained_by]
        least = min((self._tied[card] for card in homes), default=0)
        homes = [card for card in homes if self._tied[card] == least]
        groups = (placement.nearest(home, possible, need.count) for home in homes)
        return homes if any(self._comes_soon(request, cards, until) for cards in groups) else []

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
