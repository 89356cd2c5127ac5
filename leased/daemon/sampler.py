"""Sample each card on a thread, so that a hang in the driver stops neither the loop nor other cards.

A card's total takes microseconds to read, so it is polled fast. Its processes are listed when the
total changes, on request, and now and then, all within the budget. Without a turn, the total goes
out by itself.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from leased.core.events import CardFound
from leased.core.figures import Sample
from leased.daemon.budget import ListingBudget
from leased.daemon.owners import Owners
from leased.driver import USUAL_LISTING_SECONDS, CardIsLost, Driver, ReadFailed

POLL_SECONDS = 0.01  # while leases run. A shorter spike can go unseen
HEARTBEAT_SECONDS = 0.25  # an unchanged total is sent too, since no grant is made on an old sample
IDLE_SECONDS = 2.0  # between polls, once there has been no lease or request for this long
OUTDATED_SECONDS = 1.0  # a list that may be wrong becomes urgent after this long
RELIST_SECONDS = 4.0  # two changes can cancel out in the total
COSTS_KEPT = 8  # a listing's cost is estimated from the last few, so that one slow one is ignored


class Failure(NamedTuple):
    """What is delivered in place of a sample that could not be taken."""

    card: str
    began_at: float
    cause: str
    lost: bool = False


Deliver = Callable[[Sample | Failure], object]


class Samplers:
    """Starts, stops and wakes the cards' threads, and holds what they have in common."""

    def __init__(self, driver: Driver, owners: Owners, share: float) -> None:
        self.driver, self.owners = driver, owners
        self.budget = ListingBudget(share)
        self.busy_until = 0.0
        self._of_card: dict[str, _Sampler] = {}

    def watch(self, card: CardFound, deliver: Deliver) -> None:
        sampler = self._of_card[card.uuid] = _Sampler(self, card, deliver)
        threading.Thread(target=sampler.run, name=f"card {card.label}", daemon=True).start()

    def forget(self, card: str) -> None:
        if sampler := self._of_card.pop(card, None):
            sampler.is_wanted = False

    def watches(self, card: str) -> bool:
        return card in self._of_card

    def request(self, cards: Iterable[str], listed: bool = False) -> None:
        """Ask for a sample of each card soon. With `listed`, its list of processes is urgent."""
        for card in self._of_card.keys() & cards:
            self._of_card[card].request(listed)

    def stay_busy(self, now: float) -> None:
        """Poll fast for the next `IDLE_SECONDS`."""
        was_idle = self.busy_until < now
        self.busy_until = now + IDLE_SECONDS
        if was_idle:
            for sampler in self._of_card.values():
                sampler.wake.set()


class _Sampler:
    """One card's thread. Other threads only call `request`, and set `wake` and `is_wanted`."""

    def __init__(self, shared: Samplers, card: CardFound, deliver: Deliver) -> None:
        self._shared, self._card, self._deliver = shared, card, deliver
        self.wake = threading.Event()
        self.is_wanted = True
        self._asked_at = self._list_asked_at = time.monotonic()
        self._sent_at = self._listed_at = -math.inf
        self._outdated_at = math.inf  # since when the last list may be wrong
        self._turn_at: float | None = None  # when the listing that is booked may begin
        self._costs = deque([USUAL_LISTING_SECONDS], maxlen=COSTS_KEPT)
        self._failing = False
        self._used_bytes = -1

    def request(self, listed: bool) -> None:
        if listed and self._turn_at is not None:  # a listing is booked already
            return
        self._asked_at = time.monotonic()
        if listed:
            self._list_asked_at = self._asked_at
        self.wake.set()

    def run(self) -> None:
        while self.is_wanted:
            began_at, uuid = time.monotonic(), self._card.uuid
            try:
                sample: Sample | Failure | None = self._sample(began_at)
            except Exception as error:  # without this thread, nothing would be granted again
                cause = str(error) if isinstance(error, ReadFailed) else repr(error)
                sample = Failure(uuid, began_at, cause, isinstance(error, CardIsLost))
                self._list_asked_at = began_at
            if sample:
                self._sent_at = began_at
                self._failing = isinstance(sample, Failure)
                self._deliver(sample)
            busy = began_at < self._shared.busy_until or self._turn_at is not None
            self.wake.wait(POLL_SECONDS if busy else IDLE_SECONDS)
            self.wake.clear()

    def _sample(self, now: float) -> Sample | None:
        """Poll the card. Return None if there is nothing to send."""
        asked = self._asked_at >= self._sent_at
        due = asked or now - self._sent_at > HEARTBEAT_SECONDS
        if self._failing and not due:
            return None
        before, used = self._used_bytes, self._read_total()
        if asked or used != before or now - self._listed_at > RELIST_SECONDS:
            self._outdated_at = min(self._outdated_at, now)
        if self._turn_at is None and self._outdated_at <= now:
            self._book_listing(now)
        if self._turn_at is not None and self._turn_at <= now:
            sample = self._list(now, used)
        elif due or used != before:
            sample = Sample(self._card.uuid, now, used, None)
        else:
            return None
        return sample._replace(health=self._shared.driver.health(self._card))

    def _book_listing(self, now: float) -> None:
        is_asked_for = self._list_asked_at >= self._listed_at
        is_urgent = is_asked_for or now - self._outdated_at > OUTDATED_SECONDS
        # Take the lower quartile. Longer times include waits for the processor and for other cards.
        cost = sorted(self._costs)[len(self._costs) // 4]
        self._turn_at = self._shared.budget.book(now, cost, is_urgent)

    def _list(self, now: float, used: int) -> Sample:
        self._turn_at = None
        began_at = time.monotonic()
        listed = self._shared.driver.processes(self._card, used)
        self._costs.append(time.monotonic() - began_at)
        after = self._read_total()
        self._listed_at = now
        self._outdated_at = math.inf
        if after != used:  # the list may be of either moment, so take the worse, and list again
            self._outdated_at = now
            self._used_bytes = max(used, after)
        processes = self._shared.owners.identify(self._card.uuid, listed)
        return Sample(self._card.uuid, now, max(used, after), processes)

    def _read_total(self) -> int:
        self._used_bytes = self._shared.driver.used_bytes(self._card)
        return self._used_bytes
