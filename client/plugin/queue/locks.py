"""A suite's own file locks. One that waits for such a lock gives up its lease meanwhile.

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
POLLING_SECONDS = 0.5  # libraries wait by trying again. One that tries for this long is waiting

Aside = Callable[[], AbstractContextManager[None]]


def watch(aside: Aside) -> Callable[[], None]:
    """The lease is given up inside `aside`. Returns the function that undoes this."""
    import fcntl  # not on Windows, where the plugin loads and does nothing

    originals: dict[str, Any] = {"flock": fcntl.flock, "lockf": fcntl.lockf}
    vars(fcntl).update({name: _Lock(call, fcntl, aside) for name, call in originals.items()})
    return lambda: vars(fcntl).update(originals)


class _Lock:
    """Stands for one of fcntl's functions. Like them, and unlike Python's own, it binds to no instance."""

    def __init__(self, original: Callable[..., object], fcntl: Any, aside: Aside) -> None:
        functools.update_wrapper(self, original)
        self._original, self._fcntl, self._aside = original, fcntl, aside
        self._refused_since = 0.0

    def __call__(self, file: object, operation: int, *rest: int) -> object:
        at_once = self._fcntl.LOCK_NB
        if (
            operation & self._fcntl.LOCK_UN
            or threading.current_thread() is not threading.main_thread()
        ):
            return self._original(file, operation, *rest)
        try:
            result = self._original(file, operation | at_once, *rest)
        except OSError as error:
            is_taken = error.errno in (errno.EAGAIN, errno.EACCES)
            if is_taken and operation & at_once:
                self._let_others_by()
            if operation & at_once or not is_taken:
                raise
        else:
            self._refused_since = 0.0
            return result
        with self._aside():
            return self._original(file, operation, *rest)

    def _let_others_by(self) -> None:
        """It may never try again, so it cannot stay without a lease."""
        self._refused_since = self._refused_since or monotonic()
        if monotonic() - self._refused_since > POLLING_SECONDS:
            with self._aside():
                pass
