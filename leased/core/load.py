"""How much of the host a job has had lately. A job that has had more waits longer for its turn."""

import math
from typing import NamedTuple

FADING_SECONDS = 10.0
# What having had the whole host adds to a wait. It is bounded, so nobody starves, and a step of
# priority outweighs it.
FULL_LOAD_SECONDS = 30.0
LEAST_SHARE = 0.1  # of a card, for any lease: small tests use its compute too


class Load(NamedTuple):
    """A moving average of the job's share of the host's cards."""

    share: float = 0.0  # since `changed_at`
    average: float = 0.0  # at that time
    changed_at: float = -math.inf

    def at(self, now: float) -> float:
        fading = math.exp((self.changed_at - now) / FADING_SECONDS)
        return self.share + (self.average - self.share) * fading

    def changed(self, share: float, now: float) -> "Load":
        return Load(min(share, 1.0), self.at(now), now)
