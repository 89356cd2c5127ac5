"""The signal by which `cancel` and `max_hold` fail the running test, and leave the rest to run."""

import signal
import threading
from collections.abc import Callable

__tracebackhide__ = True

SIGNAL = 61  # one of Linux's real-time signals, which suites leave alone


def listen(interrupt: Callable[[], None]) -> int:
    """Have the signal call `interrupt`. Returns its number, or 0 if this process cannot have it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(SIGNAL) == signal.SIG_DFL):
        return 0
    # The handler stays for life, since a signal that came late would otherwise end the process.
    signal.signal(SIGNAL, lambda number, frame: interrupt())
    return SIGNAL
