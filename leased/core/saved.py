"""What a new daemon must know of a tenant. Stored as JSON at each grant and release.

So a field is added with a default, at the end: here, and in `Lease` and `Need`. Any other change
needs a migration in `daemon/schema.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leased.core.lease import Lease
from leased.core.needs import Need
from leased.protocol import Fixture


class SavedHolding(NamedTuple):
    """The figures of a `Holding` that a new daemon could not sample again."""

    guessed_bytes: int
    context_bytes: int
    promised_bytes: int
    reused_bytes: int
    counted_bytes: int = 0
    floor_bytes: int = 0
    uncounted_bytes: int = 0
    is_exclusive: bool = False


@dataclass(frozen=True, slots=True)
class Saved:
    order: Sequence[str]
    pinned: bool
    holdings: Mapping[str, SavedHolding]
    lease: Lease | None
    needs_ahead: Sequence[Need] = ()
    fixtures: Sequence[Fixture] = ()
    began_on: Sequence[str] = ()  # as in `Job`


NOTHING_SAVED = Saved(order=(), pinned=False, holdings={}, lease=None)
