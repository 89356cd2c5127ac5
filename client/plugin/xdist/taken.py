"""Which worker has taken each test, in a file that they all map.

The daemon proposes tests, but it can restart and forget. This is what makes each run once.
"""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Iterator

_SLOT_BYTES = 4
_REOPENED = 1 << 31  # a flag beside the owner's number


class Taken:
    """One slot for each test, which holds the number of its worker, or 0 while it is free."""

    def __init__(self, path: str, tests: int) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        size = (tests + 1) * _SLOT_BYTES  # an empty file cannot be mapped
        os.posix_fallocate(self._descriptor, 0, size)
        self._owners = memoryview(mmap.mmap(self._descriptor, size)).cast("I")
        self._tests = tests
        self._first_free = 0

    def take(self, index: int, owner: int) -> bool:
        """Take the test if it is free, and return whether it was."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            free = self.is_free(index)
            if free:
                self._owners[index] = owner
            return free
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def reopened(self, index: int) -> Iterator[None]:
        """Count a finished test as running while its fixtures end, so that a crash is that test's."""
        self._owners[index] |= _REOPENED
        yield
        self._owners[index] &= ~_REOPENED

    def put_back(self, index: int) -> None:
        self._owners[index] = self._first_free = 0

    def is_free(self, index: int) -> bool:
        return not self._owners[index]

    def any_free(self) -> bool:
        while self._first_free < self._tests and self._owners[self._first_free]:
            self._first_free += 1
        return self._first_free < self._tests

    def in_progress(self, owner: int, completed: set[int]) -> int | None:
        """The index of the test that this worker is running, if any."""
        for index in range(self._tests):
            found = self._owners[index]
            if found == owner | _REOPENED or (found == owner and index not in completed):
                return index
        return None

    def close(self) -> None:
        os.close(self._descriptor)
