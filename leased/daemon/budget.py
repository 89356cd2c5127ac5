"""Listing a card's processes takes a lock of the driver's, for which every allocation waits.

So the listings of all cards together get a share of the time, with a little saved for bursts.
"""

import threading

SAVED_SECONDS = 0.06  # of listing


class ListingBudget:
    def __init__(self, share: float) -> None:
        self.share = share
        self._credit_seconds = SAVED_SECONDS / share
        self._paid_off_at = 0.0
        self._lock = threading.Lock()

    def book(self, now: float, cost_seconds: float, urgent: bool) -> float | None:
        """When the listing may begin. Urgent ones queue. Others get only what is to spare now."""
        with self._lock:
            paid_off_at = max(self._paid_off_at, now)
            if not urgent and paid_off_at - now > self._credit_seconds / 2:
                return None
            self._paid_off_at = paid_off_at + cost_seconds / self.share
            return max(now, paid_off_at - self._credit_seconds)
