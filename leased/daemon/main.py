"""The `leased` command."""

import asyncio
import contextlib
import fcntl
import logging
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import click

from leased import __version__
from leased.errors import CannotStart, LeasedError
from leased.rpc import paths
from leased.settings import load_settings, parse_address
from leased.text import printable
from leased.units import parse_duration

_PATH = click.Path(path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--socket", "socket_path", type=_PATH, help="Default: where clients look for it.")
@click.option("--state-dir", type=_PATH, help="Default: $XDG_STATE_HOME/leased/HOST.")
@click.option("--config", type=_PATH, help="Default: /etc/leased/config.toml, if it exists.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there.")
@click.option("--simulate", metavar="CARDS", help="Serve imaginary cards, such as 2x24GiB.")
@click.option("--on-demand", "idle_limit", hidden=True)  # how a client starts its user's daemon
@click.version_option(__version__, prog_name="leased")
def main(
    socket_path: Path | None,
    state_dir: Path | None,
    config: Path | None,
    metrics: str | None,
    simulate: str | None,
    idle_limit: str | None,
) -> None:
    """Lease this host's GPU memory to parallel test jobs."""
    ready = _detach() if idle_limit else _notify_systemd
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=stamp + "%(message)s")
    logging.raiseExceptions = False  # a full disk must not fill the log with complaints about it
    status = 0
    try:
        settings = load_settings(config)
        address = parse_address(metrics) if metrics else None
        path = paths.checked_socket(socket_path or paths.configured_socket() or paths.user_socket())
        state_dir = state_dir or paths.user_state_dir() / ("simulated" if simulate else "")
        _lock_paths(path, state_dir)
        # These load gRPC, which must not come before the fork.
        from leased.daemon.evictions import drop_capabilities
        from leased.daemon.serve import Options, serve
        from leased.driver.nvidia import Nvml
        from leased.driver.simulated import Simulated

        if not settings.limits.ends_processes:
            drop_capabilities()
        options = Options(
            socket=path,
            state_dir=state_dir,
            settings=settings,
            driver=Nvml() if simulate is None else Simulated(simulate),
            metrics=address,
            leave_after_seconds=parse_duration(idle_limit) if idle_limit else None,
            ready=ready,
        )
        asyncio.new_event_loop().run_until_complete(serve(options))
    except LeasedError as error:
        print(f"leased: {printable(str(error))}", file=sys.stderr)
        status = error.exit_status
    except OSError as error:
        print(
            f"leased: {error}. Check --socket and --state-dir, and who owns them.", file=sys.stderr
        )
        status = CannotStart.exit_status
    # Skip all cleanup: closing connections would end their tenants, and a hung driver never returns.
    os._exit(status)


def _lock_paths(path: Path, state_dir: Path) -> None:
    """Lock the socket and the state folder. gRPC would silently take over a live socket."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _lock(
        path.with_name(path.name + ".lock"),
        f"another leased already serves {path}. Stop it, or choose another --socket.",
    )
    for name in (path, paths.grpc_socket(path), paths.log_socket(path)):
        if name.exists() and not name.is_socket():
            raise CannotStart(f"{name} exists and is not a socket: choose another --socket.")
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = _lock(
        paths.state_lock(state_dir),
        f"another leased already uses {state_dir}. Stop it, or choose another --state-dir.",
    )
    with contextlib.suppress(OSError):  # a full disk
        os.ftruncate(lock, 0)
        os.write(lock, os.fsencode(path))


def _lock(path: Path, complaint: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)  # open until exit
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CannotStart(complaint) from None
    return descriptor


def _notify_systemd() -> None:
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)


def _detach() -> Callable[[], None]:
    """Fork, and continue in the child. Return the function by which the child says that it is ready.

    The parent exits at that call, or with the child's status if the child fails first.
    """
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        os._exit(0 if os.read(reader, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(reader)

    def ready() -> None:
        with contextlib.suppress(OSError):
            os.write(writer, b".")

    return ready
