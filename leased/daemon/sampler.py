"""The one thread that talks to the driver, so that a hang there never stops the loop.

A card's total takes microseconds to read and its list of processes milliseconds. So the total is
polled fast, and the list is read when the total changes, on request, and now and then.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from leased.core.events import CardFound
from leased.core.metering.figures import Sample
from leased.daemon.driver import CardIsLost, Driver, ReadFailed
from leased.daemon.owners import Owners

POLL_SECONDS = 0.01
LIST_SECONDS = 0.25
IDLE_SECONDS = 2.0
STEADY_TRIES = 3


class Failure(NamedTuple):
    card: str
    began_at: float
    cause: str
    lost: bool = False


class Sampler:
    def __init__(self, driver: Driver, owners: Owners) -> None:
        self.inventory: Future[list[CardFound]] = Future()
        self.busy_until = 0.0
        self._driver, self._owners = driver, owners
        self._cards: list[str] = []
        self._deliver: Callable[[Sample | Failure], object] = lambda sample: None
        self._wanted: set[str] = set()
        self._wake = threading.Event()
        self._latest: dict[str, Sample | Failure] = {}
        self._looks: dict[
            str, tuple[float, tuple[float, float]]
        ] = {}  # the last, and the longest gap
        threading.Thread(target=self._run, name="sampler", daemon=True).start()

    def watch(self, cards: list[str], deliver: Callable[[Sample | Failure], object]) -> None:
        self._deliver, self._cards = deliver, cards
        self.request(cards)

    def request(self, cards: Iterable[str]) -> None:
        self._wanted.update(cards)
        self._wake.set()

    def stay_busy(self, now: float) -> None:
        was_idle = self.busy_until < now
        self.busy_until = now + IDLE_SECONDS
        if was_idle:
            self._wake.set()

    def _run(self) -> None:
        try:
            self.inventory.set_result(self._driver.discover())
        except Exception as error:
            self.inventory.set_exception(error)
            return
        while True:
            busy = time.monotonic() < self.busy_until
            self._wake.wait(POLL_SECONDS if busy else IDLE_SECONDS)
            self._wake.clear()
            for card in self._cards:
                while self._wanted:  # somebody waits for these
                    self._sample(self._wanted.pop(), force=True)
                self._sample(card, force=False)

    def _sample(self, card: str, force: bool) -> None:
        began_at = time.monotonic()
        latest = self._latest.get(card, Sample(card, -math.inf))
        due = force or began_at - latest.began_at > LIST_SECONDS
        if not due and isinstance(latest, Failure):
            return
        try:
            used = self._used_bytes(card)
            if not due and isinstance(latest, Sample) and used == latest.used_bytes:
                return
            sample: Sample | Failure = self._read(card, began_at, used)
        except CardIsLost:
            sample = Failure(card, began_at, "it is lost", lost=True)
        except Exception as error:  # without this thread, nothing would be granted again
            cause = str(error) if isinstance(error, ReadFailed) else repr(error)
            sample = Failure(card, began_at, cause)
        self._latest[card] = sample
        self._deliver(sample)

    def _read(self, card: str, began_at: float, used: int) -> Sample:
        """The total and the list are read at different moments. Try for a pair that agrees."""
        totals = [used]
        for _ in range(STEADY_TRIES):
            listed = self._driver.processes(card)
            totals.append(self._used_bytes(card))
            if totals[-1] == totals[-2]:
                break
        processes = tuple(self._owners.identify(card, listed))
        looked_at, gap = self._looks[card]
        self._looks[card] = looked_at, (0, 0)
        return Sample(card, began_at, max(totals[-2:]), processes, max(totals), *gap)

    def _used_bytes(self, card: str) -> int:
        used, now = self._driver.used_bytes(card), time.monotonic()
        looked_at, gap = self._looks.get(card, (0, (0, 0)))
        self._looks[card] = now, max(gap, (looked_at, now), key=lambda span: span[1] - span[0])
        return used
