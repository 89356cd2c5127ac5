"""Which worker has taken each test, in a file that they all map.

The daemon proposes tests, but it can restart and forget. This is what makes each run once.
"""

import fcntl
import mmap
import os

_SLOT_BYTES = 4


class Claims:
    def __init__(self, path: str, tests: int) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        size = (tests + 1) * _SLOT_BYTES
        os.posix_fallocate(self._descriptor, 0, size)
        self._owners = memoryview(mmap.mmap(self._descriptor, size)).cast("I")
        self._tests = tests
        self._first_free = 0

    def take(self, index: int, owner: int) -> bool:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            free = self.is_free(index)
            if free:
                self._owners[index] = owner
            return free
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def put_back(self, index: int) -> None:
        self._owners[index] = self._first_free = 0

    def is_free(self, index: int) -> bool:
        return not self._owners[index]

    def any_free(self) -> bool:
        while self._first_free < self._tests and self._owners[self._first_free]:
            self._first_free += 1
        return self._first_free < self._tests

    def taken_by(self, owner: int) -> set[int]:
        return {index for index in range(self._tests) if self._owners[index] == owner}

    def close(self) -> None:
        os.close(self._descriptor)
