"""`leasectl drain --wait`: wait until the jobs on a drained card have finished."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence

from leased.client.cards import probe
from leased.core.events import CardFound
from leased.driver import is_named
from leased.errors import LeasedError, Unreachable
from leased.protocol import Card, Status

LOOK_SECONDS = 0.25  # between requests for the status, each of which samples the cards


def await_empty(fetch: Callable[[], Status], name: str) -> None:
    parents: dict[str, str] = {}  # the UUID of each MIG slice's card, which a status lacks
    while True:
        with contextlib.suppress(Unreachable):  # the daemon may be restarting
            cards = fetch().cards
            drained = _named(cards, name, parents)
            if not drained and any(card.slice is not None for card in cards):
                local = probe()  # only as a last resort, since it starts CUDA in a child
                parents = dict(zip(local.cards, local.parents, strict=False))
                drained = _named(cards, name, parents)
            if not drained:
                raise LeasedError(f"card {name} is gone, or cannot be seen from here")
            if any(card.state == "ok" for card in drained):
                raise LeasedError(f"card {name} is no longer drained")
            if not any(card.finishing for card in drained):
                return
        time.sleep(LOOK_SECONDS)


def _named(cards: Sequence[Card], name: str, parents: Mapping[str, str]) -> list[Card]:
    """The cards and slices that the daemon takes `name` to mean."""

    def as_found(card: Card) -> CardFound:
        return CardFound(
            uuid=card.uuid,
            number=card.index,
            name=card.name,
            capacity_bytes=card.capacity_bytes,
            slice=card.slice,
            parent=parents.get(card.uuid, ""),
            other_uuids=card.other_uuids,
        )

    return [card for card in cards if is_named(as_found(card), name)]
