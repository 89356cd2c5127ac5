"""A suite's own file locks. One that waits for such a lock gives up its lease meanwhile.

Many suites lock the card themselves, and xdist's workers lock what one builds for all. The lock's
holder may need the waiter's room, and each would then wait for the other.
"""

import contextlib
import errno
import fcntl
import functools
import threading
from collections.abc import Callable
from typing import Any

from leased.client.unmocked import monotonic

POLLING_SECONDS = 0.5  # libraries wait by trying again. One who tries for this long is waiting


class Locks:
    def __init__(self, aside: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """The lease is given up for as long as `aside` is entered."""
        self._aside, self._waiting = aside, contextlib.ExitStack()
        self._polling_since: float | None = None
        self._is_aside = False
        self._originals = {"flock": fcntl.flock, "lockf": fcntl.lockf}
        vars(fcntl).update({name: self._watched(call) for name, call in self._originals.items()})

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def lock(file: object, operation: int, *rest: int) -> Any:
            __tracebackhide__ = True
            if (
                operation & fcntl.LOCK_UN
                or threading.current_thread() is not threading.main_thread()
            ):
                return original(file, operation, *rest)
            try:
                result = original(file, operation | fcntl.LOCK_NB, *rest)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
                self._polling_since = self._polling_since or monotonic()
                if operation & fcntl.LOCK_NB:
                    if monotonic() - self._polling_since > POLLING_SECONDS:
                        self._step_aside()
                    raise
            else:
                self.come_back()
                return result
            self._step_aside()
            result = original(file, operation, *rest)
            self.come_back()
            return result

        return lock

    def _step_aside(self) -> None:
        if not self._is_aside:
            self._is_aside = True
            self._waiting.enter_context(self._aside())

    def come_back(self) -> None:
        self._is_aside, self._polling_since = False, None
        self._waiting.close()

    def give_up(self) -> None:
        """The test has ended, so it needs its lease no more."""
        self._is_aside, self._polling_since = False, None
        self._waiting.pop_all()

    def uninstall(self) -> None:
        vars(fcntl).update(self._originals)
