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
from typing import Any, NamedTuple

from leased import __version__
from leased.core.events import CardFound, CardLost, Rules
from leased.daemon.checkups import check_up
from leased.daemon.claims import FOLDER, Claims
from leased.daemon.database import Database
from leased.daemon.evictions import Evictions
from leased.daemon.grpc_socket import serve_grpc
from leased.daemon.handler import Handler
from leased.daemon.host import Host
from leased.daemon.inventory import Inventory
from leased.daemon.json_socket import JsonConnection
from leased.daemon.owners import Owners
from leased.daemon.sampler import Samplers
from leased.daemon.store import Store
from leased.daemon.tenants import Tenants, boot_id
from leased.driver import Driver
from leased.rpc.paths import grpc_socket, log_socket
from leased.settings import Settings
from leased.text import plural

log = logging.getLogger(__name__)

TIDY_SECONDS = 1.0  # between rounds of the work that no event prompts
INTERVALS_SECONDS = 0.25  # how exactly the history times resident memory, while there are tenants
MAX_OPEN_FILES = 65536  # enough for every connection, and for each tenant's pidfd and log
BACKLOG = 1024  # after a restart, all clients come back at once
GC_THRESHOLD = 50_000  # a large suite's sizes would otherwise be scanned over and over


class _KnownCards(NamedTuple):
    boot: str
    cards: Sequence[CardFound]


@dataclass
class Options:
    """What the `leased` command was started with."""

    socket: Path
    state_dir: Path
    settings: Settings
    driver: Driver
    metrics: tuple[str, int] | None
    leave_after_seconds: float | None  # of idleness. Only a user's own daemon has this
    ready: Callable[[], None]


async def serve(options: Options) -> None:
    loop, settings = asyncio.get_running_loop(), options.settings
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, MAX_OPEN_FILES), most_files))
    store = Store(Database(options.state_dir / "leased.db"))
    owners = Owners()
    boot, known = store.fact("cards", _KnownCards) or ("", ())
    known = [c for c in known if boot == boot_id() and (c.capacity_bytes or c.unmetered)]
    inventory = Inventory(options.driver, settings, known)
    inventory.wait(ever_had=store.fact("places", Sequence[CardFound]) or ())
    samplers = Samplers(options.driver, owners, settings.listing_share)
    rules = Rules(
        headroom_bytes=settings.headroom_bytes,
        multi_gpu_environment=settings.multi_gpu_environment,
        simulated=options.driver.simulated,
        context_bytes=settings.context_bytes,
        epoch=time.time() - time.monotonic(),
        limits=settings.limits,
    )
    is_personal = options.leave_after_seconds is not None
    claims = Claims(options.state_dir) if is_personal and FOLDER.is_dir() else None
    host = Host(rules, store, samplers, claims)
    for card in inventory.managed():
        host.add_card(card)
    tenants = Tenants(host, owners)
    tenants.adopt_survivors()  # before any sample, which would take workers for their parent's
    _update_cards(host, inventory)
    if claims:
        claims.withdraw(is_own_too=False)
    handler = Handler(host, tenants, settings.container_operators)
    if settings.limits.ends_processes:
        Evictions(host, tenants)
    for name in settings.unknown_users():
        host.warn(f"The config has limits for {name}, and this host has no such user.")
    if options.metrics:
        from leased.daemon.metrics import serve_metrics  # 10 MB that most daemons do without

        serve_metrics(host, *options.metrics)

    # Open to all from the first moment: a waiter that came back before a chmod would be refused.
    umask = os.umask(0o111)
    host.logs.listen(log_socket(options.socket), handler.tenant_with)
    grpc_server = await serve_grpc(handler, grpc_socket(options.socket))
    server = await loop.create_unix_server(
        lambda: JsonConnection(handler), options.socket, backlog=BACKLOG
    )
    os.umask(umask)

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    kind = "simulated card" if rules.simulated else "card"
    log.info(
        "leased %s serves %s at %s", __version__, plural(len(host.cards), kind), options.socket
    )
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    options.ready()
    chores = asyncio.gather(_note_intervals(host), check_up(host, options.driver))
    chores.add_done_callback(_log_failure)
    while not stop.is_set() and not _may_leave(options, handler):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), TIDY_SECONDS)
        inventory.check()
        _update_cards(host, inventory)
        tenants.tidy()
        store.database.commit()
        store.prune_history(settings.history_seconds)
        store.expire_sizes(settings.keep_sizes_seconds)
    # Tenants stay in the database, for the next daemon.
    server.close()
    await grpc_server.stop(0)
    chores.cancel()
    host.intervals.write_all()
    store.database.close()
    if claims and not host.connections:
        claims.withdraw(is_own_too=True)
    log_socket(options.socket).unlink(missing_ok=True)
    options.socket.unlink(missing_ok=True)


def _log_failure(chores: "asyncio.Future[Any]") -> None:
    """Log a bug in work that leasing can do without."""
    if isinstance(error := chores.exception(), Exception):
        log.error("a background task has stopped, which is worth reporting", exc_info=error)


async def _note_intervals(host: Host) -> None:
    while True:
        await asyncio.sleep(INTERVALS_SECONDS if host.connections else TIDY_SECONDS)
        host.note_intervals()


def _may_leave(options: Options, handler: Handler) -> bool:
    if options.leave_after_seconds is None:
        return False
    idle = handler.is_idle and time.monotonic() - handler.last_call_at > options.leave_after_seconds
    return idle or not options.socket.exists()


def _update_cards(host: Host, inventory: Inventory) -> None:
    """Bring the host's cards up to date with the inventory, and start sampling new ones."""
    managed, described = inventory.managed(), inventory.described
    for uuid in host.cards.keys() - {card.uuid for card in managed}:
        log.info("card %s is gone", host.cards[uuid].label)
        host.remove_card(uuid)
    for card in managed:
        is_new = card.uuid in described and not host.samplers.watches(card.uuid)
        if is_new or host.cards.get(card.uuid) != card:
            host.store.put_fact("cards", _KnownCards(boot_id(), inventory.cards()))
            host.add_card(card)
        if is_new:  # until then, it is granted to nobody
            host.watch(card)
            if card.number in host.missing:
                log.info("card %s has answered, and is in service", card.label)
    for card in filter(inventory.gives_errors, host.cards.values()):
        host.feed(CardLost(card.uuid))
    host.missing = inventory.missing()
