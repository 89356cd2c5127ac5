"""Find the daemon: the one that somebody set up, or else this user's own, started on demand."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from leased.client.connection import Connection, ConnectionLost
from leased.client.unmocked import monotonic, sleep
from leased.errors import BY_NAME, BadInput, CannotStart, LeasedError, Unreachable
from leased.processes import digest
from leased.rpc import paths
from leased.units import format_duration, parse_duration

RESTART_WAIT = "30s"  # for an absent daemon to come back, unless LEASED_RESTART_WAIT is set
RETRY_SECONDS = 0.05  # between attempts to connect, so that waiting takes no processor
LEAST_SILENCE_SECONDS = 5.0  # the daemon speaks to a waiter every second
PARTING_SECONDS = 3.0  # for the answer to a last release. A healthy daemon gives it within two
IDLE_LIMIT = "5m"  # a user's own daemon outlasts the gaps between jobs, and then exits
MAX_LOG_BYTES = 10 * 2**20  # nothing else trims the log of a user's own daemon
SERVICE_REMEDY = "Start it (systemctl start leased), or check LEASED_SOCKET"


class Daemon:
    """Where the daemon listens, and how long it may be absent or silent.

    An absent one is waited for `patience_seconds`. One that is alive but silent is waited for
    `silence_seconds`, which is usually `limit_seconds`, the job's time limit.
    """

    def __init__(self, limit_seconds: float = 0.0, name: str = "") -> None:
        configured = paths.configured_socket()
        self.is_personal = configured is None  # it is this user's own, started on demand
        self.is_hurried = False
        self._name = name
        self._state_dir = paths.user_state_dir() / name
        self._limit_seconds = limit_seconds
        self.socket = configured or self._personal_socket()
        given = os.environ.get("LEASED_RESTART_WAIT", "").strip()
        try:
            self.patience_seconds = parse_duration(given or RESTART_WAIT)
        except BadInput as error:
            raise BadInput(f"LEASED_RESTART_WAIT: {error}") from None
        least = LEAST_SILENCE_SECONDS if given else max(limit_seconds, LEAST_SILENCE_SECONDS)
        self.silence_seconds = max(self.patience_seconds, least)
        self._usual_seconds = self.patience_seconds, self.silence_seconds
        # Tests may change or clear the environment before the daemon has to be started again.
        self._environment = {k: v for k, v in os.environ.items() if k != "LEASED_TENANT"}

    def hurry(self, is_hurried: bool) -> None:
        """Cut both waits to a few seconds, or put them back."""
        self.is_hurried = is_hurried
        self.patience_seconds, self.silence_seconds = self._usual_seconds
        if is_hurried:
            self.patience_seconds = min(self.patience_seconds, PARTING_SECONDS)
            self.silence_seconds = PARTING_SECONDS

    def for_cards(self, cards: Sequence[str]) -> "Daemon":
        """The user's daemon for just these cards.

        A daemon sees only the cards of the job that started it, as in a Slurm allocation. A job with
        others needs a second one.
        """
        return Daemon(self._limit_seconds, f"cards-{digest(' '.join(sorted(cards)))[:8]}")

    def has_others(self) -> bool:
        """Whether this user has ever started a daemon through `for_cards`."""
        return self.is_personal and any(self._state_dir.glob("cards-*"))

    def _personal_socket(self) -> Path:
        try:
            return _socket_in_use(self._state_dir) or paths.user_socket(self._name)
        except OSError as error:
            raise CannotStart(
                f"there is no place for a socket: {error}. Set XDG_RUNTIME_DIR."
            ) from None

    def is_running(self) -> bool:
        return _answers(self.socket)

    def connect(self, since: float) -> Connection:
        """Connect, and start the user's own daemon if need be. The wait for it began at `since`."""
        while True:
            try:
                return Connection(self.socket, self.silence_seconds)
            except ConnectionLost as lost:
                self.pause_or_give_up(since, lost)
            if self.is_personal:
                self._start()

    def pause_or_give_up(self, since: float, lost: ConnectionLost) -> None:
        waited = monotonic() - since
        if waited > self.patience_seconds:
            remedy = f"See {self._state_dir / 'daemon.log'}" if self.is_personal else SERVICE_REMEDY
            raise Unreachable(
                f"no daemon answers at {self.socket} after {format_duration(waited)} ({lost}). {remedy}."
            )
        sleep(RETRY_SECONDS)

    def _start(self) -> None:
        """Start the user's own daemon. Of several started at once, one gets the locks; the rest exit."""
        log = self._state_dir / "daemon.log"
        command = [sys.executable, "-m", "leased.daemon", "--on-demand", IDLE_LIMIT]
        command += ["--socket", str(self.socket), "--state-dir", str(self._state_dir)]
        try:
            self.socket.parent.mkdir(mode=0o700, exist_ok=True)
            self._state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with log.open("ab") as output:
                if output.tell() > MAX_LOG_BYTES:
                    output.truncate(0)
                status = subprocess.call(
                    command,
                    env=self._environment,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise CannotStart(
                f"cannot start a daemon for this user: {error}. Set XDG_STATE_HOME."
            ) from None
        if status == CannotStart.exit_status:
            self.socket = _socket_in_use(self._state_dir) or self.socket
        elif status:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            kind = next((k for k in BY_NAME.values() if k.exit_status == status), LeasedError)
            raise kind(f"cannot start a daemon for this user: {last_line.removeprefix('leased: ')}")


def _socket_in_use(state_dir: Path) -> Path | None:
    """The socket of the daemon that has this state folder, if it answers.

    One user's jobs may differ in XDG_RUNTIME_DIR, and must still share a daemon.
    """
    with contextlib.suppress(OSError, ValueError):
        socket = Path(os.fsdecode(paths.state_lock(state_dir).read_bytes()))
        if socket.is_socket() and socket.stat().st_uid == os.getuid() and _answers(socket):
            return socket
    return None


def _answers(socket: Path) -> bool:
    try:
        Connection(socket, LEAST_SILENCE_SECONDS).close()
    except ConnectionLost:
        return False
    return True
