"""Which cards there are. At boot the driver, or any one card, may be late, and any may hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from leased.core.events import CardFound
from leased.driver import Driver, ReadFailed, find_cards, is_named, no_driver
from leased.errors import BadInput, NoDriver
from leased.settings import Settings
from leased.units import format_size

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
REPARTITION_SECONDS = 1.0
DRIVER_SECONDS = 25.0  # then the daemon exits. A new one also gets device files that were missing
STRAGGLER_SECONDS = 3.0  # once there is a card to serve, for each further one

T = TypeVar("T")


class Inventory:
    """`known` are the cards of this boot's last daemon: its tenants know them by their UUIDs."""

    def __init__(self, driver: Driver, settings: Settings, known: Sequence[CardFound]) -> None:
        self._driver, self._settings = driver, settings
        self._known = () if driver.simulated else known
        self._found: dict[int, list[CardFound]] = {}  # each card, or its slices
        self._distances: dict[str, dict[str, int]] = {}
        self._asking: dict[int | None, str] = {None: ""}  # by card, or the driver: the last error
        self._fatal: Exception | None = None
        self._began_at = self._heard_at = time.monotonic()
        threading.Thread(target=self._start, name="driver", daemon=True).start()

    def _start(self) -> None:
        try:
            count = self._persist(None, self._driver.start)
        except Exception as error:
            self._fatal = error
            return
        self._asking = dict.fromkeys(range(count), "")
        for number in range(count):
            threading.Thread(target=self._describe, args=[number], daemon=True).start()

    def _describe(self, number: int) -> None:
        """For ever, since the card may be split or joined again at any time."""
        self._found[number] = self._persist(number, lambda: self._driver.describe(number))
        self._heard_at = time.monotonic()
        del self._asking[number]
        for other in list(self._found):  # one that answers later measures this one
            if other != number:
                threading.Thread(target=self._measure, args=[number, other], daemon=True).start()
        while True:
            time.sleep(REPARTITION_SECONDS)
            with contextlib.suppress(ReadFailed):  # which its samples report
                self._found[number] = self._driver.describe(number)

    def _measure(self, *numbers: int) -> None:
        one, other = (self._found[number][0] for number in numbers)
        with contextlib.suppress(ReadFailed):
            if not (one.parent or other.parent):
                distance = self._driver.distance(one, other)
                self._distances.setdefault(one.uuid, {})[other.uuid] = distance
                self._distances.setdefault(other.uuid, {})[one.uuid] = distance

    @property
    def described(self) -> dict[str, CardFound]:
        """The cards that have answered this daemon."""
        cards = (card for found in list(self._found.values()) for card in found)
        return {c.uuid: c._replace(distances=self._distances.get(c.uuid, {}).copy()) for c in cards}

    def _persist(self, number: int | None, ask: Callable[[], T]) -> T:
        while True:
            try:
                return ask()
            except ReadFailed as error:
                if not self._asking[number]:
                    subject = "the driver" if number is None else f"card {number}"
                    log.error("waiting for %s: %s", subject, error)
                self._asking[number] = str(error)
            time.sleep(RETRY_SECONDS)

    def wait(self) -> None:
        """Until there is a card to serve, and the others have had their chance to answer."""
        while True:
            asking, now = dict(self._asking), time.monotonic()
            self.check()
            if not asking:
                self._check_names()
            all_heard = None not in asking and all(asking.values())
            if self.managed() and (all_heard or now > self._heard_at + STRAGGLER_SECONDS):
                return
            if not asking or now > self._began_at + DRIVER_SECONDS:
                raise _no_card(asking)
            time.sleep(0.005)

    def check(self) -> None:
        """Raises if there is no driver to wait for any longer."""
        if self._fatal:
            raise self._fatal
        if self._asking.get(None) and time.monotonic() > self._began_at + DRIVER_SECONDS:
            raise _no_card(self._asking)

    def _check_names(self) -> None:
        try:
            for name in self._settings.cards:
                find_cards(self.cards(), name)
        except BadInput as error:
            raise BadInput(f"the config's cards: {error}") from None

    def cards(self) -> list[CardFound]:
        """An earlier daemon's word stands in for a card that has yet to answer."""
        asking, described = self._asking.copy(), self.described
        answered = {card.number for card in described.values()}
        awaited = [
            c
            for c in self._known
            if (None in asking or c.number in asking) and c.number not in answered
        ]
        cards = {card.uuid: card for card in awaited} | described
        return sorted(cards.values(), key=lambda card: (card.number, card.slice or 0))

    def gives_errors(self, card: CardFound) -> bool:
        asking = self._asking.copy()
        return (
            None not in asking and asking.get(card.number) != "" and card.uuid not in self.described
        )

    def managed(self) -> list[CardFound]:
        names, headroom = self._settings.cards, self._settings.headroom_bytes
        cards = [c for c in self.cards() if not names or any(is_named(c, n) for n in names)]
        for card in cards:
            if 0 < card.capacity_bytes < 2 * headroom:
                raise BadInput(
                    f"a headroom of {format_size(headroom)} is over half of card "
                    f"{card.label}: lower `headroom` in the config"
                )
        return cards

    def missing(self) -> dict[int, str]:
        """The cards that have never answered, and may be ours to manage, with their errors."""
        names = [name.strip() for name in self._settings.cards]
        unfound = [n for n in names if not any(is_named(card, n) for card in self.cards())]
        return {
            number: error
            for number, error in self._asking.copy().items()
            if number is not None and number not in {card.number for card in self.cards()}
            if not names or any(n == str(number) or not n.isdecimal() for n in unfound)
        }


def _no_card(errors: dict[int | None, str]) -> NoDriver:
    if not errors:
        return NoDriver("the NVIDIA driver has no GPU: see `nvidia-smi`")
    return no_driver(next(filter(None, errors.values()), "it does not answer"))
