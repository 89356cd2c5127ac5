"""Which cards a name means, as a user types it: an index, a slice such as 0:3, or a UUID."""

from collections.abc import Collection

from leased.core.events import CardFound
from leased.errors import BadInput


def is_named(card: CardFound, name: str) -> bool:
    """Whether `name` is the card's label or begins its UUID. A card's name covers its slices too."""
    wanted, uuids = name.strip().lower(), (card.uuid, card.parent, *card.other_uuids)
    is_uuid = len(wanted) > len("gpu-") and any(uuid.lower().startswith(wanted) for uuid in uuids)
    return is_uuid or wanted in (str(card.number), card.label)


def find_cards(cards: Collection[CardFound], name: str) -> list[CardFound]:
    """Return what `name` stands for: one card or slice, or all of one card's slices."""
    found = [card for card in cards if is_named(card, name)]
    if len({card.number for card in found}) != 1:
        known = ", ".join(f"{card.label} ({card.uuid})" for card in cards)
        raise BadInput(f"{name!r} does not name one card. The cards are {known}")
    return found
