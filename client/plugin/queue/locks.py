"""Have a process give up its lease while it waits for one of the suite's own file locks.

Many suites lock the card themselves, and xdist's workers lock what one builds for all. The lock's
holder may need the waiter's room, and each would then wait for the other.
"""

import errno
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from leased.client.unmocked import monotonic

__tracebackhide__ = True
# Libraries wait for a lock by trying again. A process that has tried for this long is waiting.
POLLING_SECONDS = 0.5

WithoutLease = Callable[[], AbstractContextManager[None]]


def watch(without_lease: WithoutLease) -> Callable[[], None]:
    """Make `flock` and `lockf` wait inside `without_lease`. Returns the function that undoes this."""
    import fcntl  # not on Windows, where the plugin loads and does nothing

    originals: dict[str, Any] = {"flock": fcntl.flock, "lockf": fcntl.lockf}
    vars(fcntl).update(
        {name: _LockFunction(call, fcntl, without_lease) for name, call in originals.items()}
    )
    return lambda: vars(fcntl).update(originals)


class _LockFunction:
    """Stands for one of fcntl's functions. It is a class so that, like them, it never binds as a method."""

    def __init__(
        self, original: Callable[..., object], fcntl: Any, without_lease: WithoutLease
    ) -> None:
        functools.update_wrapper(self, original)
        self._original, self._fcntl, self._without_lease = original, fcntl, without_lease
        self._refused_since = 0.0

    def __call__(self, file: object, operation: int, *rest: int) -> object:
        at_once = self._fcntl.LOCK_NB
        is_main = threading.current_thread() is threading.main_thread()
        if operation & self._fcntl.LOCK_UN or not is_main:
            return self._original(file, operation, *rest)
        try:
            result = self._original(file, operation | at_once, *rest)
        except OSError as error:
            is_taken = error.errno in (errno.EAGAIN, errno.EACCES)
            if is_taken and operation & at_once:
                self._give_way_if_polling()
            if operation & at_once or not is_taken:
                raise
        else:
            self._refused_since = 0.0
            return result
        with self._without_lease():
            return self._original(file, operation, *rest)

    def _give_way_if_polling(self) -> None:
        """Give up the lease and queue for it at once, since the caller may never try the lock again."""
        self._refused_since = self._refused_since or monotonic()
        if monotonic() - self._refused_since > POLLING_SECONDS:
            with self._without_lease():
                pass
