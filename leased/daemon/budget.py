"""The share of the time that all cards together may spend on listing their processes.

A listing takes a lock of the driver's, for which every allocation on the host waits.
"""

import threading

SAVED_SECONDS = 0.06  # so much listing can be saved up, so that a burst of leases does not wait
SPARE_SHARE = 0.5  # of those savings, for listings that are not urgent. The rest is for urgent ones


class ListingBudget:
    """A token bucket, kept as the time at which all listings so far will have been paid for."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._credit_seconds = SAVED_SECONDS / share
        self._paid_off_at = 0.0
        self._lock = threading.Lock()

    def book(self, now: float, cost_seconds: float, urgent: bool) -> float | None:
        """Book a listing, and return when it may begin. Only an urgent one queues: others get None."""
        with self._lock:
            paid_off_at = max(self._paid_off_at, now)
            if not urgent and paid_off_at - now > self._credit_seconds * SPARE_SHARE:
                return None
            self._paid_off_at = paid_off_at + cost_seconds / self.share
            return max(now, paid_off_at - self._credit_seconds)
