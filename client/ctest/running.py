"""A test that ctest is running: its name, its time limit, and the two ways to end it."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from leased.processes import Process, lives, seconds_since_start, with_descendants
from leased.text import printable

# examples/leased.cmake sets these for each test, and has ctest watch for the line.
NAME, TIMEOUT = "LEASED_TEST", "LEASED_TEST_TIMEOUT"
TIME_IS_UP = "leased: the test's TIMEOUT has passed"
GRACE_SECONDS = 2.0  # for ctest to act on that line. Then the test is killed


class RunningTest:
    def __init__(
        self, process: Process, environment: Mapping[str, str], is_detached: bool = False
    ) -> None:
        self.process = process
        self.is_detached = is_detached  # it has outlived its test, as a fixture's server does
        self.name = bytes.fromhex(environment.get(NAME, "")).decode(errors="replace")
        limit = "" if is_detached else environment.get(TIMEOUT)
        self._limit_seconds = float(limit or 0) or float("inf")
        self._timed_out_at: float | None = None

    def lives(self) -> bool:
        return lives(self.process)

    def enforce_timeout(self, waited_seconds: float = 0.0, is_ctests_child: bool = True) -> None:
        """Have ctest time the test out once it has run for its TIMEOUT, not counting its waits.

        ctest's own clock cannot be stopped, so that has been set to allow for the longest wait.
        """
        now = time.monotonic()
        is_up = seconds_since_start(self.process) - waited_seconds > self._limit_seconds
        if self._timed_out_at is None and is_up:
            self._timed_out_at = now
            if is_ctests_child:  # ctest may miss the line, as under --repeat, and it must not pass
                _send(self.process, signal.SIGSTOP)
            if not self._say(TIME_IS_UP):  # it has sent its output elsewhere
                kill_all(self.process)
        elif self._timed_out_at is not None and now - self._timed_out_at > GRACE_SECONDS:
            kill_all(self.process)

    def fail(self, reason: str) -> None:
        """Say why, and kill the test. WILL_FAIL or a pattern could pass one that merely exits."""
        self._say(f"leased: {printable(reason)}")
        kill_all(self.process)

    def pipes(self) -> list[str]:
        """The pipes that the test writes its output to, as /proc names them."""
        return list(filter(None, map(pipe_at, self._outputs())))

    def _outputs(self) -> list[Path]:
        return [Path(f"/proc/{self.process.pid}/fd/{number}") for number in (2, 1)]

    def _say(self, text: str) -> bool:
        """Add a line to the test's output. Returns False if that does not go to a pipe."""
        for path in self._outputs():
            with contextlib.suppress(OSError):
                if self.lives() and pipe_at(path):
                    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
                        pipe.write(f"\n{text}\n".encode())
                    return True
        return False


def kill_all(root: Process) -> None:
    """Kill a process, and then its descendants, so that it cannot take their end for success."""
    for process in with_descendants([root]) if lives(root) else ():
        _send(process, signal.SIGKILL)


def _send(process: Process, number: int) -> None:
    with contextlib.suppress(OSError):
        if lives(process):
            os.kill(process.pid, number)


def pipe_at(descriptor: Path) -> str:
    """The name of the pipe that this entry of /proc/PID/fd stands for, or ""."""
    with contextlib.suppress(OSError):
        if (name := os.readlink(descriptor)).startswith("pipe:"):
            return name
    return ""
