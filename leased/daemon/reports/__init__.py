"""Make `leasectl report` from the history. This runs as a process of its own, so no grant waits.

`__main__.py` puts it together. `views.py` says which rows and names the caller may see, `totals.py`
adds up the period's leases, and each other module makes one part of the report.
"""

from collections.abc import Sequence
from typing import NamedTuple

from leased.core.events import CardFound, Ended, Rules
from leased.protocol import ReportCall

# These keep a report readable, however long the history is.
GROUPS_LISTED = 100  # users, projects or jobs, of which each owner looks for their own
ROWS_LISTED = 15  # of a ranking, where only the top matters


class Question(NamedTuple):
    """What the daemon hands to the report's process."""

    path: str  # of the database
    call: ReportCall
    cards: Sequence[CardFound]
    rules: Rules
    asked_at: float
    running: Sequence[Ended]  # the leases that the history still lacks
    job_number: int  # the caller's
    gone: Sequence[CardFound] = ()  # slices and cards that the host no longer has
    viewer: int | None = None  # the only user whose names the caller may see. None for an operator
    uid: int | None = None  # of `call.user`
