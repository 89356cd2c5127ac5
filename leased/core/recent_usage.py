"""Fair turns: the more of the host a job or a user has had lately, the later its next turn."""

import math
from typing import NamedTuple

LEAST_SHARE = 0.1  # of a card, for any lease: small tests use its compute too
JOB_WINDOW_SECONDS = 10.0  # short, so that jobs of quick tests alternate
JOB_PENALTY_SECONDS = 30.0  # less than a step of priority, which therefore outweighs it
# A shorter window forgets a user's usage during one long test, and weights then have no effect.
USER_WINDOW_SECONDS = 300.0


class RecentUsage(NamedTuple):
    """A moving average of a share of the host's cards."""

    window_seconds: float
    full_seconds: float  # the penalty for the whole host. It is bounded, so nobody starves
    share: float = 0.0  # since `changed_at`
    average: float = 0.0  # at that time
    changed_at: float = -math.inf

    def at(self, now: float) -> float:
        fading = math.exp((self.changed_at - now) / self.window_seconds)
        return self.share + (self.average - self.share) * fading

    def penalty_seconds(self, now: float) -> float:
        return self.full_seconds and self.at(now) * self.full_seconds

    def changed(self, share: float, now: float) -> "RecentUsage":
        """Record that the share is different from now on."""
        return self._replace(share=min(share, 1.0), average=self.at(now), changed_at=now)


def of_job() -> RecentUsage:
    return RecentUsage(JOB_WINDOW_SECONDS, JOB_PENALTY_SECONDS)


def of_user(relative_weight: float) -> RecentUsage:
    return RecentUsage(USER_WINDOW_SECONDS, USER_WINDOW_SECONDS / relative_weight)
