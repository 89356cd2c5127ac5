"""The `Driver` for `--simulate`: imaginary cards that are always empty."""

from leased.core.events import CardFound
from leased.core.figures import Health
from leased.driver import Listing
from leased.units import parse_cards


class Simulated:
    simulated = True

    def __init__(self, text: str) -> None:
        self._sizes = parse_cards(text)

    def start(self) -> int:
        return len(self._sizes)

    def describe(self, number: int) -> list[CardFound]:
        return [CardFound(f"SIMULATED-{number}", number, "simulated card", self._sizes[number])]

    def distance(self, one: CardFound, other: CardFound) -> int:
        return 0

    def health(self, card: CardFound) -> Health:
        return Health()

    def try_context(self, card: CardFound) -> bool:
        return True

    def used_bytes(self, card: CardFound) -> int:
        return 0

    def processes(self, card: CardFound, used_bytes: int) -> Listing:
        return {}
