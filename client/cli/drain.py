"""`leasectl drain --wait`: wait until the jobs on a drained card have finished."""

import contextlib
import time
from collections.abc import Callable

from leased.core.events import CardFound
from leased.driver import is_named
from leased.errors import LeasedError, Unreachable
from leased.protocol import Card, Status

LOOK_SECONDS = 0.25  # between requests for the status, each of which samples the cards


def await_empty(fetch: Callable[[], Status], name: str) -> None:
    while True:
        with contextlib.suppress(Unreachable):  # the daemon may be restarting
            drained = [card for card in fetch().cards if is_named(_as_found(card), name)]
            if not drained:
                raise LeasedError(
                    f"card {name} is gone, or is named by a UUID that its slices lack"
                )
            if any(card.state == "ok" for card in drained):
                raise LeasedError(f"card {name} is no longer drained")
            if not any(card.finishing for card in drained):
                return
        time.sleep(LOOK_SECONDS)


def _as_found(card: Card) -> CardFound:
    return CardFound(card.uuid, card.index, card.name, card.capacity_bytes, slice=card.slice)
