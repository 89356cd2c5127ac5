"""Try a card on which contexts have failed now and then, so that it returns once it is well."""

import asyncio
import contextlib

from leased.core import events
from leased.daemon.host import Host
from leased.driver import Driver

FIRST_PAUSE_SECONDS = 5.0  # each try starts CUDA, so the pause then doubles
LONGEST_PAUSE_SECONDS = 300.0  # so that a mended card does not stay out for long


async def check_up(host: Host, driver: Driver) -> None:
    pause = FIRST_PAUSE_SECONDS
    while True:
        await asyncio.sleep(pause)
        suspects = host.view.out_for_contexts()
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS) if suspects else FIRST_PAUSE_SECONDS
        for uuid in suspects:
            with contextlib.suppress(KeyError):  # a repartition has taken the card away
                if await asyncio.to_thread(driver.try_context, host.cards[uuid]):
                    host.feed(events.Recovered(host.cards[uuid].uuid))
