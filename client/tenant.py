"""This process as the daemon's tenant. Every call survives a restart of the daemon."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from leased import protocol
from leased.client import cards
from leased.client.connection import Connection, ConnectionLost
from leased.client.cuda import Cuda
from leased.client.discovery import LEAST_SILENCE_SECONDS, Daemon
from leased.client.environment import Environment
from leased.client.origin import origin
from leased.client.ports import free_port
from leased.client.unmocked import getpid, monotonic
from leased.errors import LeasedError, NoDriver, Refused, TooBig, Unreachable
from leased.processes import leave_farewell
from leased.protocol import (
    AcquireCall,
    Activity,
    Call,
    Card,
    ConfirmCall,
    Demand,
    Done,
    GoOnCall,
    Grant,
    GrantNext,
    HelloCall,
    MeasureCall,
    Refusal,
    ReleaseCall,
    Usage,
    Welcome,
)
from leased.rpc.paths import log_socket
from leased.structs import changed

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 60.0
# JAX and TensorFlow take most of a card at once unless they are told not to.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

T = TypeVar("T")


class NoGpu(NoDriver):
    """There is nothing to lease here, which for a test suite is no error."""


class Waiter:
    """What a request does while it waits. The plugin does more."""

    def complete(self, call: AcquireCall) -> AcquireCall:
        """With what the process holds now. Asked afresh each time that the call is repeated."""
        return call

    def shed(self, level: int) -> None:
        pass

    def still_waiting(self) -> None:
        pass

    def tell(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"leased: {text}\n".encode())


class Tenant:
    has_ranks = False  # it is one of several processes that lease as one
    sends_plans = True
    can_repeat = True

    def __init__(
        self, hello: HelloCall, local: Sequence[str] | None = None, require: bool = False
    ) -> None:
        if sys.platform != "linux":
            raise NoGpu(f"leased manages GPUs on Linux only, and this is {sys.platform}")
        if cards.hidden_by_user():
            raise NoGpu(f"{cards.VISIBLE} hides every GPU")
        self.daemon = Daemon()
        if require and self.daemon.is_personal:
            raise Unreachable(
                "the mode is `require`, and no daemon is set up: /run/leased does not exist and "
                "LEASED_SOCKET is not set. Start it (systemctl start leased), or mount its folder."
            )
        self._pid = getpid()
        self.cuda, self.environment = Cuda(), Environment()
        self.connections = 0
        self._has_launcher = "RANK" in os.environ and "MASTER_PORT" in os.environ
        self._lease_environment = Environment()
        self._connection: Connection | None = None
        self._sequence = 0
        self._unsent_release: ReleaseCall | None = None
        self._kept = Grant()
        self.following: dict[str, GrantNext] = {}  # the tests that may yet run under that grant
        self._may_hold = False  # as far as the daemon knows
        self.local = self._local_cards() if local is None else list(local)
        parent = os.environ.get("LEASED_TENANT", "")
        tenant = int(parent) if parent.isdecimal() and len(parent) < 19 else 0
        self._hello = changed(hello, key=os.urandom(16).hex(), parent=tenant, origin=origin())
        self.notices: dict[str, None] = {}  # of the host's limits that it has met
        self._log = _standard_error()
        self.cards: cards.Cards | None = None
        self.welcome = Welcome()
        try:
            self._join()
        except BaseException:
            self.close()
            raise

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy of the tenant, which must leave the socket alone."""
        return getpid() != self._pid

    def _local_cards(self) -> list[str]:
        alone = self.daemon.is_personal and not self.daemon.is_running()
        try:
            local = cards.probe()
        except NoDriver as error:
            raise NoGpu(str(error)) if alone else error from None
        if alone and not local:
            raise NoGpu("no NVIDIA GPU or driver was found")
        return local

    def _join(self) -> None:
        hello, self._hello = self._hello, HelloCall(observer=True)
        self._patiently(lambda connection: None)
        simulated = self.welcome.simulated
        if not (simulated or self.local):
            raise NoGpu("the daemon has GPUs, but this process can see none")
        if not (simulated and self.local):  # imaginary cards must not renumber real ones
            known = self.local or [card.uuid for card in self.welcome.cards]
            self.cards = cards.Cards(known, self.environment, self.cuda)
            hello = changed(hello, cards=self.cards.allowed)
        self._introduce(hello)
        if not self.welcome.shared:
            self._show(self.welcome.order)
        if self.cards and hello.worker is not None:
            self.cards.worker, self.cards.expects_pick = hello.worker, self.welcome.picks_cards

    def _introduce(self, hello: HelloCall) -> None:
        self._hello = hello
        self.say_hello(hello.supervisor)

    def pinned_order(self) -> list[str] | None:
        return self.cards.pinned() if self.cards else None

    def say_hello(self, supervisor: bool) -> None:
        self._hello = changed(self._hello, supervisor=supervisor)
        self.welcome = self.ask(self._hello, Welcome)
        self._offer_log()

    def _offer_log(self) -> None:
        """An older daemon has no such socket."""
        if self.welcome.tenant and self._log is not None:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line,
            ):
                line.settimeout(1)
                line.connect(os.fsencode(log_socket(self.daemon.socket)))
                socket.send_fds(line, [self.welcome.token.encode()], [self._log])

    def name_heir(self) -> None:
        """In a forked child: keep the lease for this process if its parent is killed."""
        with contextlib.suppress(ConnectionLost, LeasedError):
            connection = Connection(self.daemon.socket, LEAST_SILENCE_SECONDS)
            with contextlib.closing(connection):
                connection.ask(HelloCall(key=self._hello.key, heir=True), Welcome)

    def _patiently(self, exchange: Callable[[Connection], T]) -> T:
        lost_at = 0.0
        while True:
            began_at = monotonic()
            try:
                if self._connection is None:
                    self._connection = self.daemon.connect(lost_at or began_at)
                    self.connections += 1
                    self.welcome = self._connection.ask(self._hello, Welcome)
                    self._offer_log()
                    began_at = monotonic()
                return exchange(self._connection)
            except ConnectionLost as lost:
                self._hang_up()
                if not lost_at or monotonic() - began_at > 1:  # it had been well for a while
                    lost_at = monotonic()
                self.daemon.pause_or_give_up(lost_at, lost)

    def ask(self, call: Call, answer: type[T]) -> T:
        return self.converse(lambda connection: connection.ask(call, answer))

    def converse(self, exchange: Callable[[Connection], T]) -> T:
        """`exchange` starts over if the daemon does."""
        try:
            return self._patiently(exchange)
        except BaseException:  # its answer must not be taken for the next call's
            self._hang_up()
            raise

    def acquire(self, call: AcquireCall, timeout_seconds: float, waiter: Waiter) -> Grant | Refusal:
        self._sequence, self._may_hold, began_at = self._sequence + 1, True, monotonic()
        previous, self._unsent_release = self._unsent_release, None
        call = changed(
            call,
            sequence=self._sequence,
            timeout_seconds=max(timeout_seconds, 1e-3),
            previous=previous,
            confirms=True,
        )
        self.following = {}
        next_notice = began_at + FIRST_NOTICE_SECONDS

        def send(connection: Connection) -> None:
            whole, pinned = waiter.complete(call), self.pinned_order()
            if connection is not self._connection:
                raise ConnectionLost("it restarted")
            connection.send(
                changed(whole, waited_seconds=monotonic() - began_at, pinned_order=pinned or ())
            )

        def wait(connection: Connection) -> Grant | Refusal:
            nonlocal call, next_notice
            send(connection)
            while not isinstance(reply := connection.receive(), Refusal):
                if isinstance(reply, Grant):
                    if (
                        not reply.unconfirmed
                        or connection.ask(ConfirmCall(lease=reply.lease), Done).count
                    ):
                        self._kept = reply
                        self.notices.update(dict.fromkeys(reply.notices))
                        self.following = {test.name: test for test in reply.following}
                        break
                    # The grant has lapsed, as this process was stopped. That time was no wait.
                    call = changed(call, timeout_seconds=monotonic() - began_at + timeout_seconds)
                    send(connection)
                elif isinstance(reply, protocol.Shed):
                    call = changed(call, shed=reply.level)
                    waiter.shed(reply.level)
                    send(connection)
                elif isinstance(reply, protocol.Waiting):
                    waiter.still_waiting()
                    if monotonic() >= next_notice:
                        next_notice = monotonic() + NOTICE_SECONDS
                        waiter.tell(reply.message)
            if call.shed and isinstance(
                reply, Refusal
            ):  # a daemon of 0.1 may answer the repeat too
                connection.ask(ReleaseCall(outcome="unused"), Usage)
            self._may_hold = isinstance(reply, Grant)
            return reply

        try:
            return self._patiently(wait)
        except BaseException:
            if self._connection:  # a grant may be on its way
                with contextlib.suppress(ConnectionLost, LeasedError):
                    self._connection.send(ReleaseCall(outcome="unused"))
            self._hang_up()
            raise

    def may_go_on(self) -> bool:
        connection = self._connection
        if not (connection and self.following) or connection.recalled == self._kept.lease:
            return False
        return not connection.has_news()

    def go_on(self, name: str, demand: Demand) -> Grant | None:
        """After `release_later`: the same lease for this test, if the daemon has allowed that."""
        test, previous, connection = (
            self.following.get(name),
            self._unsent_release,
            self._connection,
        )
        if not (test and previous and connection and self.may_go_on()):
            return None
        planned = vars(test.demand) if test.demand else {}
        if vars(demand) != planned and demand != (test.demand or Demand()):
            return None
        try:
            connection.send(GoOnCall(previous=previous, name=name))
        except ConnectionLost:
            return None
        del self.following[name]
        self._unsent_release = None
        return changed(
            self._kept,
            cards=() if test.no_card else self._kept.cards,
            index=test.index,
            memory_bytes=test.memory_bytes,
            source=test.source,
            has_passed=test.has_passed,
        )

    def enter(self, grant: Grant, only_leased: bool = False) -> int:
        """Set up the environment for a lease. Returns a port of its own."""
        self._show(grant.cards if only_leased else grant.order)
        port = grant.port
        if len(grant.cards) > 1:
            port = free_port(port)
            if self.cards:
                self.cards.has_used_several = True
            defaults = {"MASTER_ADDR": "127.0.0.1", **grant.environment}
            if self._has_launcher or self.has_ranks:
                del defaults["MASTER_ADDR"]
            else:
                self._lease_environment.set("MASTER_PORT", str(port))
            for name, value in defaults.items():
                self._lease_environment.set_default(name, value)
        return port

    def _show(self, order: Sequence[str]) -> None:
        if self.cards:
            self.cards.show(order)
        self.environment.set("LEASED_TENANT", str(self.welcome.tenant))
        for name, value in NO_PREALLOCATION.items():
            self.environment.set_default(name, value)

    def measure(self, activity: Activity) -> Usage:
        try:
            return self.ask(MeasureCall(activity=activity), Usage)
        except Unreachable:  # the release will report it
            return Usage()

    def weigh(self, activity: Callable[[], Activity], in_doubt: bool, failed: bool) -> Usage:
        """The run's use so far, if its outcome is in doubt."""
        return self.measure(activity()) if in_doubt else Usage()

    def agree(self, wish: T | None) -> T | None:
        """On another run. Ranks have it if any of them wants it."""
        return wish

    def finish(self) -> None:
        """After its last test, unless it has stopped early."""

    def release(
        self, grant: Grant, outcome: str, activity: Activity, forget: bool = False
    ) -> Usage:
        self.release_later(grant, outcome, activity, forget)
        return self.send_release()

    def release_later(
        self, grant: Grant, outcome: str, activity: Activity | None, forget: bool = False
    ) -> None:
        """With the next `acquire`. If none follows at once, call `send_release`."""
        self._lease_environment.restore()
        self._unsent_release = ReleaseCall(
            lease=grant.lease, outcome=outcome, activity=activity, forget=forget
        )

    def send_release(self) -> Usage:
        call, self._unsent_release = self._unsent_release, None
        if call is None:
            return Usage()
        self.following = {}
        usage, self._may_hold = self.ask(call, Usage), False
        return usage

    def card(self, uuid: str) -> Card:
        return next(card for card in self.welcome.cards if card.uuid == uuid)

    def close(self) -> None:
        if self._may_hold and not self.is_forked:  # or a new daemon would adopt the lease
            leave_farewell(self._hello.key)
        self._hang_up()
        self._lease_environment.restore()
        self.environment.restore()
        if self._log is not None:
            with contextlib.suppress(OSError):
                os.close(self._log)
        self._log = None

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self.following = None, {}


def _standard_error() -> int | None:
    """As it is now, before pytest captures it."""
    try:
        return os.dup(2)
    except OSError:
        return None


def refusal_error(refusal: Refusal) -> LeasedError:
    remedy = (
        "\nRaise the time limit, or see `leasectl status`." if refusal.cause == "timeout" else ""
    )
    return (TooBig if refusal.cause == "too_big" else Refused)(refusal.message + remedy)
