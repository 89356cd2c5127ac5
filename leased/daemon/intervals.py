"""Record resident and outside memory for the history, as intervals of time with a mean size.

The database calls them `stays`.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from leased.core.events import Owner
from leased.core.figures import NOISE_BYTES
from leased.daemon.store import Store

LONGEST_SECONDS = 300.0  # the most that a crash of the daemon loses
# A change of size ends an interval only once that has lasted this share of the memory's age, up to a
# limit. So memory that keeps changing gets fewer rows as it goes on.
SHORTEST_SHARE = 0.1
SHORTEST_AT_MOST_SECONDS = 60.0

Key = tuple[str, Owner | None]  # a card, and a job or None for outside memory


@dataclass
class _Interval:
    first_at: float  # when the memory appeared
    seconds: float = 0.0  # not yet stored
    byte_seconds: float = 0.0

    def is_over(self, size_bytes: int, now: float) -> bool:
        shortest = min((now - self.first_at) * SHORTEST_SHARE, SHORTEST_AT_MOST_SECONDS)
        mean_bytes = self.byte_seconds / self.seconds if self.seconds else size_bytes
        has_changed = abs(size_bytes - mean_bytes) > NOISE_BYTES
        return self.seconds > LONGEST_SECONDS or (has_changed and self.seconds >= shortest)


class Intervals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[Key, _Interval] = {}
        self._noted_at = time.monotonic()

    def note(self, sizes: Mapping[Key, int]) -> None:
        """Note the present sizes, which are taken to have held since the last call."""
        now = time.monotonic()
        for key, interval in list(self._open.items()):
            if key not in sizes or interval.is_over(sizes[key], now):
                self._write(key, interval)
            if key not in sizes:
                del self._open[key]
        for key, size_bytes in sizes.items():
            interval = self._open.setdefault(key, _Interval(self._noted_at))
            interval.seconds += now - self._noted_at
            interval.byte_seconds += size_bytes * (now - self._noted_at)
        self._noted_at = now

    def write_all(self) -> None:
        for key, interval in self._open.items():
            self._write(key, interval)

    def _write(self, key: Key, interval: _Interval) -> None:
        if interval.seconds:
            ended = time.time() - (time.monotonic() - self._noted_at)
            mean_bytes = int(interval.byte_seconds / interval.seconds)
            self._store.put_interval(*key, mean_bytes, interval.seconds, ended)
            interval.seconds = interval.byte_seconds = 0.0
