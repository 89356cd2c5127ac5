"""`leasectl drain --wait`: wait until the jobs on a drained card have finished."""

import contextlib
import time
from collections.abc import Callable

from leased.card_names import is_named
from leased.core.events import CardFound
from leased.errors import LeasedError, Unreachable
from leased.protocol import Status

LOOK_SECONDS = 0.25  # between requests for the status, each of which samples the cards


def await_empty(fetch: Callable[[], Status], name: str) -> None:
    while True:
        with contextlib.suppress(Unreachable):  # the daemon may be restarting
            drained = [card for card in fetch().cards if is_named(CardFound.shown_as(card), name)]
            if not drained:
                raise LeasedError(f"card {name} is gone")
            if any(card.state == "ok" for card in drained):
                raise LeasedError(f"card {name} is no longer drained")
            if not any(card.finishing for card in drained):
                return
        time.sleep(LOOK_SECONDS)
