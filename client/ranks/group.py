"""A host's ranks in step. At each step all speak to local rank 0, which answers them alike."""

import contextlib
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from leased.client.ranks.launch import Launch
from leased.client.unmocked import monotonic, sleep
from leased.errors import LeasedError
from leased.peer import peer_of
from leased.processes import digest

MEETING_SECONDS = 30.0  # for slow imports. Then a rank goes on without those that have not come
START_SECONDS = 1.0  # by then, a launcher has started all its processes
RETRY_SECONDS = 0.02  # between attempts to reach rank 0, which the run's start waits for
LOOK_SECONDS = 0.25  # between rank 0's checks that the missing ranks may still come

T = TypeVar("T")
R = TypeVar("R")


class OutOfStep(Exception):
    """A rank is at another step, has gone, or has stopped waiting."""

    def __init__(self, last_message: Any = None) -> None:
        self.last_message = last_message  # EOFError if the rank has gone


class Group:
    """The connections between rank 0 and the host's other ranks."""

    def __init__(self, launch: Launch) -> None:
        """Wait for the other ranks. `peers` is empty if none came."""
        self.rank = launch.rank
        self._address = f"\0leased-ranks-{os.getuid()}-{digest(launch.name)}"
        self._launch = launch
        self._began_at = monotonic()
        self.peers: list[Connection] = []
        self._last_steps: dict[Connection, str] = {}
        while not self.peers and self._may_come():
            try:
                self.peers = self._connect_to_leader() if self.rank else self._accept_others()
            except OSError:  # rank 0 is not there yet, or another run of this name is meeting
                sleep(RETRY_SECONDS)

    def _may_come(self) -> bool:
        """Whether the missing ranks are still worth waiting for."""
        waited = monotonic() - self._began_at
        if waited >= MEETING_SECONDS:
            return False
        return waited < START_SECONDS or self._launch.may_have_others()

    def _connect_to_leader(self) -> list[Connection]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            return _if_same_user(connection)

    def _accept_others(self) -> list[Connection]:
        count = self._launch.size - 1
        peers: list[Connection] = []
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(count)
            listener.settimeout(LOOK_SECONDS)
            while len(peers) < count and self._may_come():
                with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                    peers += _if_same_user(connection)
        return peers

    def exchange(
        self,
        step: str,
        message: T,
        decide: Callable[[list[T]], R],
        patience_seconds: float | None = None,
    ) -> R:
        """Take one step together: rank 0 decides on all messages, by rank, and all get its answer."""
        if self.rank:
            self.tell(step, (self.rank, message))
            answer: R | LeasedError = self._receive(self.peers[0], step, patience_seconds)
        else:
            heard = [self._receive(peer, step, patience_seconds) for peer in self.peers]
            heard.sort(key=lambda entry: entry[0])  # by rank
            try:
                answer = decide([message, *(sent for _, sent in heard)])
            except LeasedError as error:
                answer = error
            self.tell(step, answer)
        if isinstance(answer, LeasedError):
            raise answer
        return answer

    def tell(self, step: str, message: object) -> None:
        for peer in self.peers:
            with contextlib.suppress(OSError):  # the next step finds that it has gone
                peer.send((step, message))

    def _receive(self, peer: Connection, step: str, patience_seconds: float | None) -> Any:
        try:
            peers_step, message = peer.recv() if peer.poll(patience_seconds) else ("", None)
        except (EOFError, OSError):
            raise OutOfStep(EOFError) from None
        self._last_steps[peer] = peers_step
        if peers_step != step:
            raise OutOfStep(message)
        return message

    def await_all(self, step: str) -> None:
        """Wait until each peer has reached this step, or has gone."""
        for peer in self.peers:
            with contextlib.suppress(EOFError, OSError):
                while self._last_steps.get(peer) != step:
                    self._last_steps[peer] = peer.recv()[0]

    def have_all_left(self) -> bool:
        return all(map(_read_to_end, self.peers))

    def close(self) -> None:
        for peer in self.peers:
            peer.close()


def _read_to_end(peer: Connection) -> bool:
    """Discard what the peer has sent. Returns whether it has then hung up."""
    try:
        while peer.poll():
            peer.recv()
    except (EOFError, OSError):
        return True
    return False


def _if_same_user(connection: socket.socket) -> list[Connection]:
    """Accept only this user's process: anyone can reach the address, and messages are unpickled."""
    if peer_of(connection).uid != os.getuid():
        return []
    connection.setblocking(True)
    return [Connection(connection.detach())]
