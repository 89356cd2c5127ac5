"""A process's link to the daemon. Every call on it survives a restart of the daemon."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar

from leased.client.connection import Connection, ConnectionLost
from leased.client.discovery import LEAST_SILENCE_SECONDS, Daemon
from leased.client.unmocked import monotonic
from leased.errors import LeasedError, Unreachable
from leased.protocol import Call, HelloCall, Welcome
from leased.rpc.paths import log_socket

T = TypeVar("T")
# A connection that lasted this long was to a working daemon, so its loss begins a new wait.
# Shorter ones add up, or a daemon that crashes at every call would be waited for without end.
STABLE_SECONDS = 1.0
LOG_SOCKET_SECONDS = 1.0  # a daemon that does not read that socket must not hold up the job


class Link:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.hello = HelloCall(observer=True)
        self.welcome = Welcome()  # the daemon's latest answer to `hello`
        self.connection: Connection | None = None
        self.connections = 0  # how many it has made
        self.is_busy = False  # in a call, which a signal's handler must not disturb
        self._why_given_up = ""  # set once a hurried call has found no daemon
        try:
            self._log: int | None = os.dup(2)  # as it is now, before pytest captures it
        except OSError:
            self._log = None

    def say_hello(self, hello: HelloCall) -> None:
        """Send this hello now, and again to each new daemon."""
        self.hello = hello
        self.converse(self._greet)

    def connect(self) -> None:
        """Make sure of a connection, and so of `welcome`."""
        self.converse(lambda connection: None)

    def _greet(self, connection: Connection) -> None:
        """Say hello, and hand over standard error, to which the daemon writes its notices."""
        self.welcome = connection.greet(self.hello)
        if self.welcome.tenant and self._log is not None:
            with (
                contextlib.suppress(OSError),  # the job can do without its notices
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.settimeout(LOG_SOCKET_SECONDS)
                sender.connect(os.fsencode(log_socket(self.daemon.socket)))
                with _for_the_daemon(self._log) as log:
                    socket.send_fds(sender, [self.welcome.token.encode()], [log])

    def join_as_command(self) -> None:
        """Tell the daemon that this forked child keeps the lease if its parent is killed."""
        with contextlib.suppress(ConnectionLost, LeasedError):
            connection = Connection(self.daemon.socket, LEAST_SILENCE_SECONDS)
            with contextlib.closing(connection):
                connection.greet(HelloCall(key=self.hello.key, joins_as="command"))

    def revive_daemon(self) -> None:
        """Start the user's own daemon again if it has gone, since the meter cannot."""
        if self.daemon.is_personal and not self.daemon.is_running():
            with contextlib.suppress(LeasedError):
                self.say_hello(self.hello)

    def _tell(self, text: str) -> None:
        with contextlib.suppress(OSError):
            if self._log is not None:
                os.write(self._log, f"leased: {text}\n".encode())

    def hurry(self, is_hurried: bool = True) -> None:
        """Stop waiting long for an absent or silent daemon, since the work is done."""
        self.daemon.hurry(is_hurried)
        if not is_hurried:
            self._why_given_up = ""
        if self.connection:
            self.connection.silence_seconds = self.daemon.silence_seconds

    def ask(self, call: Call, answer: type[T]) -> T:
        return self.converse(lambda connection: connection.ask(call, answer))

    def converse(self, exchange: Callable[[Connection], T]) -> T:
        """Run `exchange` on a connection, and from its start again if the daemon restarts."""
        if self._why_given_up:
            raise Unreachable(self._why_given_up)
        was_busy, self.is_busy = self.is_busy, True
        try:
            return self._converse(exchange)
        except Unreachable as error:
            self._why_given_up = str(error) if self.daemon.is_hurried else ""
            raise
        finally:
            self.is_busy = was_busy

    def _converse(self, exchange: Callable[[Connection], T]) -> T:
        lost_at = 0.0
        while True:
            began_at = monotonic()
            try:
                if self.connection is None:
                    self.connection = self.daemon.connect(lost_at or began_at)
                    self.connection.tell = self._tell
                    self.connections += 1
                    self._greet(self.connection)
                    began_at = monotonic()
                return exchange(self.connection)
            except ConnectionLost as lost:
                self._hang_up()
                if not lost_at or monotonic() - began_at > STABLE_SECONDS:
                    lost_at = monotonic()
                self.daemon.pause_or_give_up(lost_at, lost)
            except BaseException as error:
                self._start_afresh(is_daemon_healthy=not isinstance(error, LeasedError))
                raise

    def _start_afresh(self, is_daemon_healthy: bool) -> None:
        """Drop the connection after an interrupted call, whose answer must not pass for the next's.

        The new connection comes first, or the daemon would forget the tenant, and refuse its meter.
        """
        old, self.connection = self.connection, None
        try:
            if is_daemon_healthy and self.hello.metered:
                self.connection = Connection(self.daemon.socket, self.daemon.silence_seconds)
                self.connections += 1
                self._greet(self.connection)
        except (ConnectionLost, LeasedError):
            self._hang_up()
        finally:
            if old:
                old.close()

    def _hang_up(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def close(self) -> None:
        self._hang_up()
        if self._log is not None:
            with contextlib.suppress(OSError):
                os.close(self._log)
        self._log = None


@contextlib.contextmanager
def _for_the_daemon(log: int) -> Iterator[int]:
    """The descriptor to hand over. A pipe's only names it, so that `| tee` ends with this process."""
    path, named = f"/proc/self/fd/{log}", None
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith("pipe:"):
            os.fchmod(log, 0o622)  # the daemon's user may open it. Others have no way to name it
            named = os.open(path, os.O_PATH)
    try:
        yield log if named is None else named
    finally:
        if named is not None:
            os.close(named)
