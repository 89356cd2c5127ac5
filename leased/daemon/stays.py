"""Memory that is on a card beside the leases, as stretches of time for the history."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from leased.core.events import Owner
from leased.core.figures import NOISE_BYTES
from leased.daemon.store import Store

LONGEST_SECONDS = 300.0  # the most that a crash of the daemon loses
# Each stay is stored with its mean size. One that keeps changing gets fewer rows as it goes on.
SHORTEST_SHARE, SHORTEST_AT_MOST_SECONDS = 0.1, 60.0

Key = tuple[str, Owner | None]  # a card, and a job or the outside


@dataclass
class _Stay:
    first_at: float
    seconds: float = 0.0  # not yet stored
    byte_seconds: float = 0.0

    def is_over(self, size_bytes: int, now: float) -> bool:
        shortest = min((now - self.first_at) * SHORTEST_SHARE, SHORTEST_AT_MOST_SECONDS)
        has_changed = (
            abs(size_bytes * self.seconds - self.byte_seconds) > NOISE_BYTES * self.seconds
        )
        return self.seconds > LONGEST_SECONDS or (has_changed and self.seconds >= shortest)


class Stays:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[Key, _Stay] = {}
        self._noted_at = time.monotonic()

    def note(self, sizes: Mapping[Key, int]) -> None:
        """They are taken to have been there since the last call."""
        now = time.monotonic()
        for key, stay in list(self._open.items()):
            if key not in sizes or stay.is_over(sizes[key], now):
                self._write(key, stay)
            if key not in sizes:
                del self._open[key]
        for key, size_bytes in sizes.items():
            stay = self._open.setdefault(key, _Stay(self._noted_at))
            stay.seconds += now - self._noted_at
            stay.byte_seconds += size_bytes * (now - self._noted_at)
        self._noted_at = now

    def write_all(self) -> None:
        for key, stay in self._open.items():
            self._write(key, stay)

    def _write(self, key: Key, stay: _Stay) -> None:
        if stay.seconds:
            ended = time.time() - (time.monotonic() - self._noted_at)
            self._store.put_stay(*key, int(stay.byte_seconds / stay.seconds), stay.seconds, ended)
            stay.seconds = stay.byte_seconds = 0.0
