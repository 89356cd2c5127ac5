"""Ending what holds a lease, by the mildest step that works. `cancel` and `max_hold` both do this."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from leased.processes import Process, lives

GRACE_SECONDS = 10.0  # for each signal to work, so that teardowns can run
_REPEAT_SECONDS = 1.0  # between interrupts: a subtest or a `with` may catch one and hang again
_POLL_SECONDS = 0.02  # short, since waiters get the memory only afterwards


def end_holder(
    members: Sequence[Process],
    family_of: Callable[[Sequence[Process]], list[Process]],
    began_ticks: int,
    interrupt: int,
    still_holds: Callable[[], bool],
) -> list[Process]:
    """Signal a lease's holder until it lets go. Return the processes that were signalled to end.

    Any of those that still lives hangs in the driver.

    `members` are the tenant's own process, and then those that use a card. `family_of` adds their
    descendants. If the tenant handles the signal `interrupt`, its test fails, and the job goes on. A
    job that has let go of the lease loses only the members that started after `began_ticks`.
    """
    own, processes = members[0], family_of(members)
    started_by_test = [p for p in members[1:] if p.start_ticks >= began_ticks]

    def has_let_go() -> bool:
        return lives(own) and not still_holds()

    def targets() -> Sequence[Process]:
        return started_by_test if has_let_go() else processes

    def have_ended() -> bool:
        # A process that lets go without `interrupt` is most likely about to exit, so wait for that.
        return not any(map(lives, targets() if interrupt else processes))

    if interrupt == signal.SIGTERM:  # it kills its test, which might answer SIGTERM by passing
        _send([own], interrupt)
        _wait_until(lambda: not lives(own))
    elif interrupt:
        _send([own], interrupt)
        _send(started_by_test, signal.SIGTERM)  # the test's teardown may wait for them
        for _ in range(round(GRACE_SECONDS / _REPEAT_SECONDS)):
            if _wait_until(lambda: not (lives(own) and still_holds()), _REPEAT_SECONDS):
                break
            _send([own], interrupt)
    for number in (signal.SIGTERM, signal.SIGKILL):
        known = {process.pid for process in processes}  # a script may have started more meanwhile
        processes += [p for p in family_of([*filter(lives, processes)]) if p.pid not in known]
        _send(targets(), number)
        if _wait_until(have_ended) or not any(map(lives, targets())):
            break
    return list(targets())


def _send(processes: Sequence[Process], number: int) -> None:
    """Signal the oldest first, or a parent could replace a child that has just ended."""
    for process in filter(lives, sorted(processes, key=lambda process: process.start_ticks)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def _wait_until(condition: Callable[[], bool], seconds: float = GRACE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
