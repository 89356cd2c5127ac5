"""The house rules that a host's owner may set. `queue/enforcement.py` applies them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from leased.protocol import Demand

OTHER_USERS = "*"


class UserLimits(NamedTuple):
    max_priority: int = 1
    weight: float = 1.0
    max_bytes: float = math.inf  # while others wait


class Limits(NamedTuple):
    max_hold_seconds: float = math.inf
    max_leases: float = math.inf  # on one card
    default: Demand | None = None
    users: Mapping[str, UserLimits] = {}  # by uid, or by name in lower case
    max_leftover_seconds: float = math.inf  # of a wait for what a finished job has left

    @property
    def ends_processes(self) -> bool:
        return min(self.max_hold_seconds, self.max_leftover_seconds) < math.inf

    def of(self, uid: int, name: str) -> UserLimits:
        """Find a user's limits: by uid, then by name, then those for all other users."""
        found = (self.users.get(key) for key in (str(uid), name.lower(), OTHER_USERS))
        return next(filter(None, found), UserLimits())

    def relative_weight(self, user: UserLimits) -> float:
        """The user's weight over the lowest. Infinite if all are equal: only jobs then count."""
        weights = {limits.weight for limits in (*self.users.values(), self.of(-1, ""))}
        return user.weight / min(weights) if len(weights) > 1 else math.inf
