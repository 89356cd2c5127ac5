"""Which cards there are. At boot the driver, or any one card, may be late, and any may hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

from leased.card_names import find_cards, is_named
from leased.core.events import CardFound
from leased.driver import Driver, ReadFailed, no_driver
from leased.errors import BadInput, NoDriver
from leased.settings import Settings
from leased.units import format_size

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5  # after an error, so that a late card joins soon
REPARTITION_SECONDS = 1.0  # between two looks at how a card is split
# After this long without a card, the daemon exits. A new one also gets device files that were missing.
DRIVER_SECONDS = 25.0
STRAGGLER_SECONDS = 3.0  # the start waits so long for each further card, which may hang
POLL_SECONDS = 0.005  # short, since a job may be waiting for the daemon to start

_DRIVER: Final = None  # stands for the driver itself among the cards' numbers

T = TypeVar("T")


class Inventory:
    """Asks the driver about each card, on a thread for each.

    `known` are the cards of this boot's last daemon, whose tenants know them by their UUIDs.
    """

    def __init__(self, driver: Driver, settings: Settings, known: Sequence[CardFound]) -> None:
        self._driver, self._settings = driver, settings
        self._known = () if driver.simulated else known
        self._found: dict[int, list[CardFound]] = {}  # each card, or its slices
        self._distances: dict[str, dict[str, int]] = {}
        self._measuring: list[threading.Thread] = []  # one for each pair of cards
        # What has yet to answer, each with its last error. That is empty while it only hangs.
        self._unanswered: dict[int | None, str] = {_DRIVER: ""}
        self._fatal: Exception | None = None
        self._began_at = self._heard_at = time.monotonic()
        threading.Thread(target=self._start, name="driver", daemon=True).start()

    def _start(self) -> None:
        try:
            count = self._keep_asking(_DRIVER, self._driver.start)
        except Exception as error:
            self._fatal = error
            return
        self._unanswered = dict.fromkeys(range(count), "")
        for number in range(count):
            threading.Thread(target=self._describe, args=[number], daemon=True).start()

    def _describe(self, number: int) -> None:
        """Describe a card again and again, since it may be split or joined at any time."""
        self._found[number] = self._keep_asking(number, lambda: self._driver.describe(number))
        self._heard_at = time.monotonic()
        for other in self._found.copy().keys() - {number}:  # a later card measures its own
            thread = threading.Thread(target=self._measure, args=[number, other], daemon=True)
            thread.start()
            self._measuring.append(thread)
        del self._unanswered[number]
        while True:
            time.sleep(REPARTITION_SECONDS)
            with contextlib.suppress(ReadFailed):  # the card's samples report errors
                self._found[number] = self._driver.describe(number)

    def _measure(self, *numbers: int) -> None:
        """Record the distance between two whole cards."""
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

    def _keep_asking(self, number: int | None, ask: Callable[[], T]) -> T:
        """Call `ask` until it succeeds, and log its first error."""
        while True:
            try:
                return ask()
            except ReadFailed as error:
                if not self._unanswered[number]:
                    subject = "the driver" if number is _DRIVER else f"card {number}"
                    log.error("waiting for %s: %s", subject, error)
                self._unanswered[number] = str(error)
            time.sleep(RETRY_SECONDS)

    def wait(self, ever_had: Sequence[CardFound] = ()) -> None:
        """Wait until there is a card to serve, and the others have had their chance to answer.

        That includes their distances, since the first job's order of cards is fixed as it joins.
        A name in the config that fits no card is a slip, unless the host has `ever_had` such a card.
        """
        while True:
            unanswered, now = dict(self._unanswered), time.monotonic()
            self.check()
            if not unanswered:
                self._check_config(ever_had)
            all_heard = _DRIVER not in unanswered and all(unanswered.values())
            is_known = all_heard and not any(thread.is_alive() for thread in self._measuring)
            if self.managed():
                if is_known or now > self._heard_at + STRAGGLER_SECONDS:
                    return
            elif not unanswered or now > self._began_at + DRIVER_SECONDS:
                raise _no_card(unanswered, bool(self.cards()))
            time.sleep(POLL_SECONDS)

    def check(self) -> None:
        """Raise if there is no driver to wait for any longer."""
        if self._fatal:
            raise self._fatal
        if self._unanswered.get(_DRIVER) and time.monotonic() > self._began_at + DRIVER_SECONDS:
            raise _no_card(self._unanswered, has_others=False)

    def _check_config(self, ever_had: Sequence[CardFound]) -> None:
        for name in self._settings.cards:
            try:
                find_cards(self.cards(), name)
            except BadInput as error:
                is_ambiguous = any(is_named(card, name) for card in self.cards())
                if is_ambiguous or not any(is_named(card, name) for card in ever_had):
                    raise BadInput(f"the config's cards: {error}") from None
                log.error("the config names card %s, which is no longer there", name)
        for card in filter(self._is_too_small, self._selected()):
            size = format_size(self._settings.headroom_bytes)
            problem = f"a headroom of {size} is over half of card {card.label}"
            if not card.parent:
                raise BadInput(f"{problem}: lower `headroom` in the config")
            log.error("%s, so that slice is left out", problem)

    def cards(self) -> list[CardFound]:
        """Return all cards. One that has yet to answer is as the last daemon described it."""
        unanswered, described = self._unanswered.copy(), self.described
        answered = {card.number for card in described.values()}
        awaited = [
            c
            for c in self._known
            if (_DRIVER in unanswered or c.number in unanswered) and c.number not in answered
        ]
        cards = {card.uuid: card for card in awaited} | described
        return sorted(cards.values(), key=lambda card: (card.number, card.slice or 0))

    def gives_errors(self, card: CardFound) -> bool:
        """Whether the driver has started, and fails to describe this card rather than hangs."""
        unanswered = self._unanswered.copy()
        may_yet_answer = _DRIVER in unanswered or unanswered.get(card.number) == ""
        return not may_yet_answer and card.uuid not in self.described

    def managed(self) -> list[CardFound]:
        """Return the cards to serve. A repartition may make slices that are too small for that."""
        return [card for card in self._selected() if not self._is_too_small(card)]

    def _selected(self) -> list[CardFound]:
        names = self._settings.cards
        return [c for c in self.cards() if not names or any(is_named(c, n) for n in names)]

    def _is_too_small(self, card: CardFound) -> bool:
        return 0 < card.capacity_bytes < 2 * self._settings.headroom_bytes

    def missing(self) -> dict[int, str]:
        """Return the cards that have never answered and that the config may select, with their errors."""
        names = [name.strip() for name in self._settings.cards]
        unfound = [n for n in names if not any(is_named(card, n) for card in self.cards())]
        return {
            number: error
            for number, error in self._unanswered.copy().items()
            if number is not _DRIVER and number not in {card.number for card in self.cards()}
            if not names or any(n == str(number) or not n.isdecimal() for n in unfound)
        }


def _no_card(errors: dict[int | None, str], has_others: bool) -> NoDriver:
    if has_others and not errors:
        return NoDriver("the host has no card that the config allows: see `nvidia-smi -L`")
    if not errors:
        return NoDriver("the NVIDIA driver has no GPU: see `nvidia-smi`")
    return no_driver(next(filter(None, errors.values()), "it does not answer"))
