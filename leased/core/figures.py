"""Frozen records of what is known of a card's memory, and of one tenant's part of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from leased.protocol import Held
from leased.units import MIB

NOISE_BYTES = 128 * MIB  # below any context; NVML's figures need not add up more exactly
UNSEEN_SECONDS = 0.5  # without a sample. While leases run, a card has one at least twice as often
NOTHING_HELD = Held()


class GpuProcess(NamedTuple):
    """A process that NVML lists on a card."""

    pid: int
    command: str = ""
    used_bytes: int | None = None
    tenant: int = 0  # 0 if it belongs to none
    is_tenant: bool = False  # the connected process itself, and not a descendant
    start_ticks: int = 0  # 0 if /proc does not show it


class Health(NamedTuple):
    """What the driver says of a card, besides its memory. Any of it can change at any time."""

    sickness: str = ""  # why it needs recovery
    is_prohibited: bool = False
    takes_one_process: bool = False


class Sample(NamedTuple):
    """One reading of a card: its total use, and perhaps its list of processes."""

    card: str
    began_at: float
    used_bytes: int = 0
    processes: Sequence[GpuProcess] | None = ()  # None if they were not listed
    health: Health = Health()


class Claim(NamedTuple):
    """What another user's daemon has granted on a card. `daemon/claims.py` says how that is known."""

    charged_bytes: int = 0
    leases: int = 0
    pids: Sequence[int] = ()  # what NVML lists for these is part of that
    stuck_since: float | None = None  # all who hold it wait for more, the youngest since then

    def join(self, other: "Claim") -> "Claim":
        """Add a further daemon's claim, whose figures may be anything."""
        if other.charged_bytes <= 0 and other.leases <= 0:
            return self
        claims = [other] if self == Claim() else [self, other]
        return Claim(
            charged_bytes=self.charged_bytes + max(other.charged_bytes, 0),
            leases=self.leases + max(other.leases, 0),
            pids=(*self.pids, *other.pids),
            stuck_since=all_stuck_since([claim.stuck_since for claim in claims]),
        )


def all_stuck_since(times: Sequence[float | None]) -> float | None:
    """The latest time at which a holder began to wait. None if any holder does not wait."""
    return None if None in times else max(filter(None, times), default=None)


class CardUse(NamedTuple):
    """A card's memory by its newest sample, and by its last list of processes."""

    sampled_at: float = -math.inf  # when the newest sample began
    latest_bytes: int = 0
    # The rest is as of the last list, with what tenants' own counts have shown since.
    listed_at: float = -math.inf
    used_bytes: int = 0
    named_bytes: int = 0  # the part for which NVML names a process
    processes: Sequence[GpuProcess] = ()
    # A named process has gone, and its memory has not come back yet.
    lingering_until: float = -math.inf
    lingering_above_bytes: int = 0

    @property
    def unnamed_bytes(self) -> int:
        return max(self.used_bytes - self.named_bytes, 0)

    @property
    def unlisted_bytes(self) -> int:
        """What the card has gained since its last list. Negative if its use has fallen."""
        return self.latest_bytes - self.used_bytes


class MemoryUse(NamedTuple):
    """One tenant's memory on one card."""

    held: Held = NOTHING_HELD  # as the tenant reports
    named_bytes: int = 0  # as NVML says, with its children
    child_bytes: int = 0  # the children's part of that
    guessed_bytes: int = 0  # the tenant's own figure, where NVML does not name it
    context_bytes: int = 0

    @property
    def resident_bytes(self) -> int:
        return self.named_bytes + self.guessed_bytes

    @property
    def process_bytes(self) -> int:
        return self.named_bytes - self.child_bytes

    @property
    def data_bytes(self) -> int:
        """The residents beside the context."""
        return max(self.resident_bytes - self.context_bytes, self.held.counted_bytes)

    @property
    def least_bytes(self) -> int:
        """The memory that is this tenant's beyond doubt."""
        return self.named_bytes or self.context_bytes + self.held.counted_bytes


class Measurement(NamedTuple):
    """What one run used."""

    peak_bytes: int = 0  # on the fullest card
    cards: int = 0
    is_counted: bool = False  # by the meter, and the samples showed no more
    is_whole: bool = False  # otherwise the peak is only a lower bound
    overrun: str = ""  # how it exceeded its lease, in words
    total_bytes: int = 0  # these two are as in `LearnedSize` of proto/
    leaves_bytes: int = 0
