"""The Report message, made from the history by a process of its own, so that no grant waits.

`__main__.py` gives the other modules two views. `leases` has the period's history and the running
leases, and `kept` its stays. In both, `began` and `inside` give the part within the period.
A row `is_asked` if it is of the user and project asked for, and `is_shown` if the caller may also see
its names. Those of the other rows are empty.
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
