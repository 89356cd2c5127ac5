"""The Report message, made from the history by a process of its own, so that no grant waits.

`__main__.py` puts it together. `views.py` says which rows and names the caller may see, `totals.py`
adds up the period's leases, and each other module makes one part of the report.
"""

from collections.abc import Sequence
from typing import NamedTuple

from leased.core.events import CardFound, Ended, Rules
from leased.protocol import ReportCall


class Question(NamedTuple):
    path: str
    call: ReportCall
    cards: Sequence[CardFound]
    rules: Rules
    asked_at: float
    running: Sequence[Ended]
    job_number: int  # the caller's
    gone: Sequence[CardFound] = ()  # slices and cards that the host has had
    viewer: int | None = (
        None  # the only user whose names the caller may see, if there is such a limit
    )
    uid: int | None = None  # of `call.user`
