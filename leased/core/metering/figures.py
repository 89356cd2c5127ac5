"""What is known of a card's memory, and of one tenant's share of it."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from leased.protocol import Held
from leased.units import MIB

NOISE_BYTES = 128 * MIB  # below any context; NVML's figures need not add up more exactly
NOTHING_HELD = Held()


class GpuProcess(NamedTuple):
    pid: int
    command: str = ""
    used_bytes: int | None = None
    tenant: int = 0  # 0 if it belongs to none
    is_tenant: bool = False  # and not a descendant
    start_ticks: int = 0  # 0 if /proc does not show it


class Sample(NamedTuple):
    card: str
    began_at: float
    used_bytes: int = 0
    processes: Sequence[GpuProcess] | None = ()  # None if they were not listed
    # The longest time without a look, since the sample before.
    gap_from: float = 0.0
    gap_to: float = 0.0


class Unlisted(NamedTuple):
    """What a card's total has done since its processes were last listed."""

    since: float = math.inf  # when it first changed
    risen_bytes: int = 0  # all its rises together
    highest_bytes: int = 0
    above_lowest_bytes: int = 0
    climb_bytes: int = 0  # the most that it has been above an earlier low


class CardUse(NamedTuple):
    sampled_at: float = -math.inf  # when the newest sample began
    latest_bytes: int = 0
    unlisted: Unlisted = Unlisted()
    # The rest is as of the last list, with what tenants' own figures have told since.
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
    def has_moved(self) -> bool:
        return self.unlisted.risen_bytes > 0 or self.latest_bytes != self.used_bytes


class Share(NamedTuple):
    """One tenant's memory on one card."""

    held: Held = NOTHING_HELD  # as it says itself
    named_bytes: int = 0  # as NVML says, with its children
    child_bytes: int = 0  # their part of that
    guessed_bytes: int = 0  # where NVML does not name it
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
        return max(self.resident_bytes - self.context_bytes, self.held.allocator_bytes)

    @property
    def least_bytes(self) -> int:
        """What is its own beyond doubt."""
        return self.named_bytes or self.context_bytes + self.held.allocator_bytes


class Watch(NamedTuple):
    """What the samples showed of a tenant on one card while its lease ran."""

    peak_bytes: int = 0
    children_seen: bool = False
    # While nobody else is at work on the card, what it gains without a name is this tenant's.
    undisturbed: bool = False
    unnamed_at_start_bytes: int = 0
    spike_bytes: int = 0
    # Its residents that are not this test's, and how much of them the test has freed to reuse.
    base_bytes: int = 0
    freed_bytes: int = 0
    children_at_start_bytes: int = 0
    beside_allocator_bytes: int = 0  # what its process held at the start, other than in PyTorch


class Doubts(NamedTuple):
    """Why the samples may not have shown all that a run used."""

    gap_seconds: float = 0.0  # the longest time without one
    untraced: bool = False  # memory appeared that may be a child's
    unlisted_seconds: float = 0.0  # the longest time in which memory came and went unnamed
    # And why it may not have had all that it would have had alone:
    crowded: bool = False
    others_bytes: int = 0  # the most on one card, beside contexts


class Known(Enum):
    """How a peak is known."""

    EXACT = auto()  # PyTorch counted it, or nothing touched a GPU
    SAMPLED = auto()
    AT_LEAST = auto()  # some of it may have gone unseen


class Residents(NamedTuple):
    """What a run found and left. `LearnedSize` in proto/ says what each is."""

    pooled_bytes: int = 0
    served_bytes: int = 0
    total_bytes: int = 0
    leaves_bytes: int = 0


class Measurement(NamedTuple):
    peak_bytes: int = 0  # on the fullest card
    known: Known = Known.AT_LEAST
    cards: int = 0
    allocator_only: bool = False
    overrun: str = ""
    other_bytes: Mapping[str, int] = {}  # held now, beside the context and PyTorch
    residents: Residents = Residents()
    may_lower: bool = True  # a known size. Not where a short spike may have been its own
