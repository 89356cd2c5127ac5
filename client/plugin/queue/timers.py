"""Stop a suite's timers, such as pytest-timeout's or a watchdog's, while leased makes a test wait.

A wait to grow is in C, and may be a child's, so Python cannot pause a timer for it. Instead the
timer runs as usual, and when it rings it is set again for the time that was spent waiting.
"""

import contextlib
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from leased.client.meter import install
from leased.client.plugin import bugs
from leased.client.unmocked import monotonic

__tracebackhide__ = True
NOTICED_SECONDS = 0.02  # a shorter wait is only the time that an answer takes, and extends no timer
# The least extension. The meter updates its count of a long wait several times in this span, so a
# timer that rings again during the same wait always finds more of it.
LEAST_SECONDS = 0.25


@bugs.caught_in_hooks
class Timers:
    """Wraps the function of each alarm and `threading.Timer`, so that waits extend it."""

    def __init__(self) -> None:
        self._stopped_seconds = 0.0
        self._stopped_at = 0.0  # when the current wait in Python began, if there is one
        self._deferred = weakref.WeakSet[threading.Timer]()
        self._alarm: tuple[object, Any] = None, None  # our handler, and the suite's behind it

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Count a wait in Python. An alarm with no handler would end the process, so it is paused."""
        self._defer_all()
        is_fatal = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        paused = signal.setitimer(signal.ITIMER_REAL, 0) if is_fatal else (0, 0)
        self._stopped_at = monotonic()
        try:
            yield
        finally:
            self._stopped_seconds += monotonic() - self._stopped_at
            self._stopped_at = 0.0
            if paused[0]:
                signal.setitimer(signal.ITIMER_REAL, *paused)

    def give_back(self, seconds: float) -> None:
        """Count a discarded run's time as a wait."""
        self._stopped_seconds += seconds

    def _waited_seconds(self) -> float:
        waiting = monotonic() - self._stopped_at if self._stopped_at else 0.0
        return self._stopped_seconds + waiting + install.waited_seconds()

    def _new_account(self) -> Callable[[], float]:
        """Return a function that says by how much to extend a timer, for waits since its last call."""
        paid = self._waited_seconds()

        def owed_seconds() -> float:
            nonlocal paid
            before, paid = paid, self._waited_seconds()
            return max(paid - before, LEAST_SECONDS) if paid - before > NOTICED_SECONDS else 0

        return owed_seconds

    def _defer_all(self) -> None:
        """Wrap the timers that have been set since the last call."""
        has_alarm = signal.getitimer(signal.ITIMER_REAL)[0]
        if has_alarm and threading.current_thread() is threading.main_thread():
            ring = signal.getsignal(signal.SIGALRM)
            if callable(ring) and ring is not self._alarm[0]:
                self._defer_signal(ring)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and thread not in self._deferred:
                self._defer_thread(thread)

    def _defer_signal(self, ring: Any) -> None:
        owed_seconds = self._new_account()

        def handler(*arguments: object) -> None:
            if owed := owed_seconds():
                signal.setitimer(signal.ITIMER_REAL, owed, signal.getitimer(signal.ITIMER_REAL)[1])
            else:
                ring(*arguments)

        self._alarm = handler, ring
        signal.signal(signal.SIGALRM, handler)

    def _defer_thread(self, timer: threading.Timer) -> None:
        ring, finished, owed_seconds = timer.function, timer.finished, self._new_account()

        def function(*arguments: object, **keywords: object) -> None:
            while owed := owed_seconds():
                if finished.wait(owed):
                    return
            ring(*arguments, **keywords)

        timer.function = function
        self._deferred.add(timer)

    def end_test(self) -> None:
        """Put the suite's own handler for alarms back."""
        (handler, ring), self._alarm = self._alarm, (None, None)
        if handler and signal.getsignal(signal.SIGALRM) is handler:
            signal.signal(signal.SIGALRM, ring)

    # These run inside the other plugins' wrappers, so after those have set their timers.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._defer_all()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self) -> None:
        self._defer_all()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._defer_all()
