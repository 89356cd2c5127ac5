"""pytest-timeout's clock stands still while a test waits to grow, as it does while one waits to start.

The wait is in C, and may be a child's. So the timer runs as usual, and is set again when it rings.
"""

import signal
import threading
from collections.abc import Generator
from typing import Any

import pytest

from leased.client.meter.page import Page
from leased.client.plugin.shield import shielded

LEAST_SECONDS = 0.25  # the meter adds to a wait that goes on several times in this


@shielded
class Timers:
    def __init__(self, page: Page) -> None:
        self._page, self._granted_seconds = page, 0.0

    def _owed_seconds(self) -> float:
        """How long the test has waited since its timer was last set."""
        waited = self._page.waited_seconds
        owed, self._granted_seconds = waited - self._granted_seconds, waited
        return max(owed, LEAST_SECONDS) if owed > 0 else 0

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> Generator[None, object, object]:
        handler, threads = signal.getsignal(signal.SIGALRM), set(threading.enumerate())
        self._granted_seconds = self._page.waited_seconds
        result = yield
        if callable(ring := signal.getsignal(signal.SIGALRM)) and ring is not handler:
            self._defer_signal(ring)
        for timer in set(threading.enumerate()) - threads:
            if isinstance(timer, threading.Timer):
                self._defer_thread(timer)
        return result

    def _defer_signal(self, ring: Any) -> None:
        def handler(*arguments: object) -> None:
            __tracebackhide__ = True
            if owed := self._owed_seconds():
                signal.setitimer(signal.ITIMER_REAL, owed)
            else:
                ring(*arguments)

        signal.signal(signal.SIGALRM, handler)

    def _defer_thread(self, timer: threading.Timer) -> None:
        ring = timer.function

        def function(*arguments: object) -> None:
            while owed := self._owed_seconds():
                if timer.finished.wait(owed):
                    return
            ring(*arguments)

        timer.function = function
