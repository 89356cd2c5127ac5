"""Start the parts in order, say that the daemon is ready, and run until told to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from leased import __version__
from leased.core.events import CardFound, Rules
from leased.daemon.database import Database
from leased.daemon.driver import Driver, find_card
from leased.daemon.grpc_socket import serve_grpc
from leased.daemon.handler import Handler
from leased.daemon.host import Host
from leased.daemon.json_socket import JsonConnection
from leased.daemon.owners import Owners
from leased.daemon.sampler import Sampler
from leased.daemon.store import Store
from leased.daemon.tenants import Tenants, boot_id
from leased.errors import BadInput, NoDriver
from leased.rpc.paths import grpc_socket
from leased.settings import Settings
from leased.text import plural
from leased.units import format_size

log = logging.getLogger(__name__)

DISCOVERY_SECONDS = 25.0
REDISCOVERY_SECONDS = 2.0  # when this boot's cards are known already
TIDY_SECONDS = 1.0


class _Inventory(NamedTuple):
    boot: str
    cards: Sequence[CardFound]


@dataclass
class Options:
    socket: Path
    state_dir: Path
    settings: Settings
    driver: Driver
    metrics: tuple[str, int] | None
    leave_after_seconds: float | None
    ready: Callable[[], None]


async def serve(options: Options) -> None:
    loop, settings = asyncio.get_running_loop(), options.settings
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    store, owners = Store(Database(options.state_dir / "leased.db")), Owners()
    sampler = Sampler(options.driver, owners)
    cards = _managed(_discover(sampler, store), settings)
    rules = Rules(settings.headroom_bytes, settings.multi_gpu_environment, options.driver.simulated)
    host = Host(cards, rules, store, sampler)
    tenants = Tenants(host, owners)
    tenants.adopt_survivors()
    handler = Handler(host, tenants)
    if options.metrics:
        from leased.daemon.metrics import serve_metrics  # 10 MB that most daemons do without

        serve_metrics(host, *options.metrics)

    sampler.watch(list(host.cards), lambda sample: loop.call_soon_threadsafe(host.sampled, sample))
    # Open to all from the first moment: a waiter that came back before a chmod would be refused.
    umask = os.umask(0o111)
    grpc_server = await serve_grpc(handler, grpc_socket(options.socket))
    server = await loop.create_unix_server(
        lambda: JsonConnection(handler), options.socket, backlog=1024
    )
    os.umask(umask)

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    kind = "simulated card" if rules.simulated else "card"
    log.info("leased %s serves %s at %s", __version__, plural(len(cards), kind), options.socket)
    gc.freeze()
    gc.set_threshold(50_000)  # a large suite's sizes would otherwise be scanned over and over
    options.ready()
    while not stop.is_set() and not _may_leave(options, handler):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), TIDY_SECONDS)
        if sampler.inventory.done():
            sampler.inventory.result()  # a discovery that failed after we had stopped waiting
        tenants.check()
        store.database.commit()
        store.prune_history(settings.history_seconds)
        store.expire_sizes(settings.keep_sizes_seconds)
    # Tenants stay in the database, for the next daemon.
    server.close()
    await grpc_server.stop(0)
    store.database.close()
    options.socket.unlink(missing_ok=True)


def _may_leave(options: Options, handler: Handler) -> bool:
    if options.leave_after_seconds is None:
        return False
    idle = handler.is_idle and time.monotonic() - handler.last_call_at > options.leave_after_seconds
    return idle or not options.socket.exists()


def _discover(sampler: Sampler, store: Store) -> list[CardFound]:
    boot, stored = store.fact("cards", _Inventory) or ("", ())
    known = list(stored) if boot == boot_id() else []
    deadline = time.monotonic() + (REDISCOVERY_SECONDS if known else DISCOVERY_SECONDS)
    while not sampler.inventory.done():
        if time.monotonic() > deadline:
            if known:
                return known
            raise NoDriver("the NVIDIA driver does not answer. See whether `nvidia-smi` hangs too.")
        time.sleep(0.005)
    # A card that is lost cannot say what it is, but its tenants still know it by its UUID.
    earlier = {card.number: card for card in known}
    cards = [
        card if card.capacity_bytes or card.unmetered else earlier.get(card.number, card)
        for card in sampler.inventory.result()
    ]
    store.put_fact("cards", [boot_id(), cards])
    return cards


def _managed(cards: list[CardFound], settings: Settings) -> list[CardFound]:
    try:
        named = {find_card(cards, name) for name in settings.cards}
    except BadInput as error:
        raise BadInput(f"the config's cards: {error}") from None
    managed = [card for card in cards if card in named or not named]
    for card in managed:
        if 0 < card.capacity_bytes < 2 * settings.headroom_bytes:
            raise BadInput(
                f"a headroom of {format_size(settings.headroom_bytes)} is over half of card "
                f"{card.number}: lower `headroom` in the config"
            )
    return managed
