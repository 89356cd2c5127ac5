"""A card on which contexts have failed is tried now and then, so that it returns once it is well."""

import asyncio
import contextlib

from leased.core import events
from leased.daemon.host import Host
from leased.driver import Driver

CHECKUP_SECONDS = 5.0  # at first. Each try starts CUDA, so they get rarer
LONGEST_SECONDS = 300.0


async def check_up(host: Host, driver: Driver) -> None:
    pause = CHECKUP_SECONDS
    while True:
        await asyncio.sleep(pause)
        suspects = host.view.out_for_contexts()
        pause = min(2 * pause, LONGEST_SECONDS) if suspects else CHECKUP_SECONDS
        for uuid in suspects:
            with contextlib.suppress(KeyError):  # a repartition has taken it away
                if await asyncio.to_thread(driver.opens_context, host.cards[uuid]):
                    host.feed(events.Recovered(host.cards[uuid].uuid))
