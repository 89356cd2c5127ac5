"""This process as the daemon's tenant. Every call survives a restart of the daemon."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from leased.client import cards
from leased.client.connection import Connection, ConnectionLost, Message
from leased.client.cuda import Cuda
from leased.client.discovery import LEAST_SILENCE_SECONDS, Daemon
from leased.client.environment import Environment
from leased.client.ports import free_port
from leased.client.unmocked import getpid, monotonic
from leased.errors import LeasedError, NoDriver, Refused, TooBig, Unreachable

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 60.0
# JAX and TensorFlow take most of a card at once unless they are told not to.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

T = TypeVar("T")


class NoGpu(NoDriver):
    """There is nothing to lease here, which for a test suite is no error."""


class Waiter:
    """What a request does while it waits. The plugin does more."""

    def fields(self) -> Message:
        """Sent afresh each time that the call is repeated."""
        return {}

    def shed(self, level: int) -> None:
        pass

    def still_waiting(self) -> None:
        pass

    def tell(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"leased: {text}\n".encode())


class Tenant:
    def __init__(
        self, hello: Message, local: list[str] | None = None, require: bool = False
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
        self._lease_environment = Environment()
        self._connection: Connection | None = None
        self._sequence = 0
        self._unsent_release: Message | None = None
        self.local = self._local_cards() if local is None else local
        parent = os.environ.get("LEASED_TENANT", "")
        self._hello = {
            **hello,
            "key": os.urandom(16).hex(),
            "parent": int(parent) if parent.isdecimal() and len(parent) < 19 else 0,
        }
        self.cards: cards.Cards | None = None
        self.welcome: Message = {}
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
        hello, self._hello = self._hello, {"observer": True}
        self._patiently(lambda connection: None)
        simulated = self.welcome["simulated"]
        if not (simulated or self.local):
            raise NoGpu("the daemon has GPUs, but this process can see none")
        if not (simulated and self.local):  # imaginary cards must not renumber real ones
            known = self.local or [card["uuid"] for card in self.welcome["cards"]]
            self.cards = cards.Cards(known, self.environment, self.cuda)
            hello["cards"] = self.cards.allowed
        self._hello = hello
        self.say_hello({})
        if not self.welcome.get("shared"):
            self._show(self.welcome["order"])

    def say_hello(self, changes: Message) -> None:
        self._hello.update(changes)
        self.welcome = self.ask("hello", self._hello, "welcome")

    def name_heir(self) -> None:
        """In a forked child: keep the lease for this process if its parent is killed."""
        with contextlib.suppress(ConnectionLost, LeasedError):
            connection = Connection(self.daemon.socket, LEAST_SILENCE_SECONDS)
            with contextlib.closing(connection):
                connection.ask("hello", {"key": self._hello["key"], "heir": True}, "welcome")

    def _patiently(self, exchange: Callable[[Connection], T]) -> T:
        lost_at = 0.0
        while True:
            began_at = monotonic()
            try:
                if self._connection is None:
                    self._connection = self.daemon.connect(lost_at or began_at)
                    self.connections += 1
                    self.welcome = self._connection.ask("hello", self._hello, "welcome")
                    began_at = monotonic()
                return exchange(self._connection)
            except ConnectionLost as lost:
                self._hang_up()
                if not lost_at or monotonic() - began_at > 1:  # it had been well for a while
                    lost_at = monotonic()
                self.daemon.pause_or_give_up(lost_at, lost)

    def ask(self, kind: str, body: Message, answer: str) -> Message:
        return self.converse(lambda connection: connection.ask(kind, body, answer))

    def converse(self, exchange: Callable[[Connection], T]) -> T:
        """`exchange` starts over if the daemon does."""
        try:
            return self._patiently(exchange)
        except BaseException:  # its answer must not be taken for the next call's
            self._hang_up()
            raise

    def acquire(self, call: Message, timeout_seconds: float, waiter: Waiter) -> tuple[str, Message]:
        """Wait for a "grant" or a "refusal"."""
        self._sequence += 1
        began_at = monotonic()
        call = {**call, "sequence": self._sequence, "timeout_seconds": max(timeout_seconds, 1e-3)}
        if self._unsent_release:
            call["previous"], self._unsent_release = self._unsent_release, None
        next_notice = began_at + FIRST_NOTICE_SECONDS

        def wait(connection: Connection) -> tuple[str, Message]:
            nonlocal next_notice
            kind = "shed"
            while kind not in ("grant", "refusal"):
                if kind == "shed":
                    call.update(waiter.fields(), waited_seconds=monotonic() - began_at)
                    call["pinned_order"] = (self.cards and self.cards.pinned()) or []
                    if connection is not self._connection:
                        raise ConnectionLost("it restarted")
                    connection.send("acquire", call)
                kind, reply = connection.receive()
                if kind == "shed":
                    call["shed"] = reply["level"]
                    waiter.shed(reply["level"])
                elif kind == "waiting":
                    waiter.still_waiting()
                    if monotonic() >= next_notice:
                        next_notice = monotonic() + NOTICE_SECONDS
                        waiter.tell(reply["message"])
            return kind, reply

        try:
            return self._patiently(wait)
        except BaseException:
            if self._connection:  # a grant may be on its way
                with contextlib.suppress(ConnectionLost, LeasedError):
                    self._connection.send("release", {"outcome": "unused"})
            self._hang_up()
            raise

    def enter(self, grant: Message, only_leased: bool = False) -> int:
        """Set up the environment for a lease. Returns a port of its own."""
        self._show(grant["cards"] if only_leased else grant["order"])
        port = grant["port"]
        if len(grant["cards"]) > 1:
            port = free_port(port)
            self._lease_environment.set("MASTER_PORT", str(port))
            for name, value in {"MASTER_ADDR": "127.0.0.1", **grant["environment"]}.items():
                self._lease_environment.set_default(name, value)
        return int(port)

    def _show(self, order: list[str]) -> None:
        if self.cards:
            self.cards.show(order)
        self.environment.set("LEASED_TENANT", str(self.welcome["tenant"]))
        for name, value in NO_PREALLOCATION.items():
            self.environment.set_default(name, value)

    def release(self, grant: Message, outcome: str, **fields: object) -> Message:
        self.release_later(grant, outcome, **fields)
        return self.send_release()

    def release_later(self, grant: Message, outcome: str, **fields: object) -> None:
        """With the next `acquire`. If none follows at once, call `send_release`."""
        self._lease_environment.restore()
        self._unsent_release = {"lease": grant["lease"], "outcome": outcome, **fields}

    def send_release(self) -> Message:
        call, self._unsent_release = self._unsent_release, None
        return self.ask("release", call, "usage") if call else {}

    def card(self, uuid: str) -> Message:
        cards: list[Message] = self.welcome["cards"]
        return next(card for card in cards if card["uuid"] == uuid)

    def close(self) -> None:
        self._hang_up()
        self._lease_environment.restore()
        self.environment.restore()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def refusal_error(refusal: Message) -> LeasedError:
    remedy = (
        "\nRaise the time limit, or see `leasectl status`." if refusal["cause"] == "timeout" else ""
    )
    return (TooBig if refusal["cause"] == "too_big" else Refused)(refusal["message"] + remedy)
