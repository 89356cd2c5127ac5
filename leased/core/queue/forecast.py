"""Estimates when each waiter will start, for `leasectl status`. It decides nothing."""

import bisect
import math

from leased.core import ledger, placement
from leased.core.state import Blocked, Card, State

_FORESEEABLE = (Blocked.SAMPLE, Blocked.MEMORY, Blocked.TURN)


class _Future:
    """One card, as its leases end in their usual time and waiters take their place in order."""

    def __init__(self, state: State, card: Card, now: float) -> None:
        self.time = now
        self.free_bytes = ledger.room_on(state, card).free_bytes
        self.endings = sorted(
            (
                math.inf if h.lease.is_overdue(now) or h.tenant.growths else h.lease.expected_end,
                h.charged_bytes - ledger.context_bytes(h.tenant, card),
            )
            for h in card.holdings.values()
            if h.lease
        )

    def opening(self, extra_bytes: int, exclusive: bool) -> float:
        """When the card will have this much free. Infinite if it never will."""
        time, free = self.time, self.free_bytes
        for end, size in self.endings:
            if free >= extra_bytes and not exclusive:
                break
            time, free = max(time, end), free + size
        return time if free >= extra_bytes else math.inf

    def book(self, start: float, seconds: float, extra_bytes: int, exclusive: bool) -> None:
        while self.endings and self.endings[0][0] <= start:
            self.free_bytes += self.endings.pop(0)[1]
        size = self.free_bytes if exclusive else extra_bytes
        self.time, self.free_bytes = start, self.free_bytes - size
        bisect.insort(self.endings, (start + seconds, size))


def expected_starts(state: State, now: float) -> dict[int, float]:
    """Estimate start times, by request id. None is given behind an overdue or unknown length."""
    futures = {card: _Future(state, card, now) for card in state.cards.values()}
    starts = {}
    for request in state.queue(now):
        if not request.candidates or request.growth or request.blocked not in _FORESEEABLE:
            continue
        tenant, (test, need) = request.tenant, request.candidates[0]
        extras = {
            card: ledger.extra_bytes(state, tenant, card, test, need)
            for card in placement.possible_cards(tenant, need)
            if not card.drained_by
        }
        openings = {card: futures[card].opening(extras[card], need.exclusive) for card in extras}
        cards = sorted(openings, key=openings.__getitem__)[: need.count]
        start = max((openings[card] for card in cards), default=now)
        if start < math.inf:
            starts[request.id] = start
        for card in cards:
            futures[card].book(start, need.seconds or math.inf, extras[card], need.exclusive)
    return starts
