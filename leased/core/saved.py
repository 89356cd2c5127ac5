"""What a new daemon must know of a tenant. Stored as JSON at each grant and release.

So fields are only ever added, with defaults: here, and in `Lease` and `Need`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leased.core.lease import Lease
from leased.core.needs import Need
from leased.protocol import Fixture


class SavedHolding(NamedTuple):
    guessed_bytes: int
    context_bytes: int
    promised_bytes: int
    reused_bytes: int
    allocator_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Saved:
    order: Sequence[str]
    pinned: bool
    holdings: Mapping[str, SavedHolding]
    lease: Lease | None
    needs_ahead: Sequence[Need] = ()
    fixtures: Sequence[Fixture] = ()
    has_allocator: bool = False
