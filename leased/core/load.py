"""How much of the host a job or a user has had lately. Having had more delays the next turn."""

import math
from typing import NamedTuple

LEAST_SHARE = 0.1  # of a card, for any lease: small tests use its compute too


class Load(NamedTuple):
    """A moving average of a share of the host's cards."""

    fading_seconds: float
    full_seconds: float  # what having had the whole host adds to a wait. So nobody starves
    share: float = 0.0  # since `changed_at`
    average: float = 0.0  # at that time
    changed_at: float = -math.inf

    def at(self, now: float) -> float:
        fading = math.exp((self.changed_at - now) / self.fading_seconds)
        return self.share + (self.average - self.share) * fading

    def handicap_seconds(self, now: float) -> float:
        return self.full_seconds and self.at(now) * self.full_seconds

    def changed(self, share: float, now: float) -> "Load":
        return self._replace(share=min(share, 1.0), average=self.at(now), changed_at=now)


def of_job() -> Load:
    """A step of priority outweighs it."""
    return Load(10.0, 30.0)


def of_user(relative_weight: float) -> Load:
    """It must outlast a long test, or two users would only take turns."""
    return Load(300.0, 300.0 / relative_weight)
