"""A host's ranks in step. At each step all speak to local rank 0, which answers them alike."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from leased.client.ranks.launch import Launch
from leased.client.unmocked import monotonic, sleep
from leased.errors import LeasedError
from leased.processes import digest

MEETING_SECONDS = 30.0
START_SECONDS = 1.0  # by then, a launcher has started all its processes

T = TypeVar("T")
R = TypeVar("R")


class OutOfStep(Exception):
    """A rank is at another step, has gone, or has stopped waiting."""

    def __init__(self, last_word: Any = None) -> None:
        self.last_word = last_word


class Group:
    def __init__(self, launch: Launch) -> None:
        """Waits for the others. `peers` is empty if none came."""
        self.rank = launch.rank
        self._address = f"\0leased-ranks-{os.getuid()}-{digest(launch.name)}"
        self._launch, self._began_at = launch, monotonic()
        self.peers: list[Connection] = []
        self._last_steps: dict[Connection, str] = {}
        while not self.peers and self._may_come():
            try:
                self.peers = self._call_first() if self.rank else self._gather(launch.size - 1)
            except OSError:  # rank 0 is not there yet, or another run of this name is meeting
                sleep(0.02)

    def _may_come(self) -> bool:
        waited = monotonic() - self._began_at
        return waited < MEETING_SECONDS and (
            waited < START_SECONDS or self._launch.may_have_others()
        )

    def _call_first(self) -> list[Connection]:
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(self._address)
            return _if_ours(line)

    def _gather(self, count: int) -> list[Connection]:
        peers: list[Connection] = []
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(self._address)
            door.listen(count)
            door.settimeout(START_SECONDS / 4)
            while len(peers) < count and self._may_come():
                with contextlib.suppress(TimeoutError), door.accept()[0] as line:
                    peers += _if_ours(line)
        return peers

    def exchange(
        self, step: str, word: T, decide: Callable[[list[T]], R], patience: float | None = None
    ) -> R:
        """Rank 0 calls `decide` with each rank's word, in the order of the ranks."""
        if self.rank:
            self.tell(step, (self.rank, word))
            answer: R | LeasedError = self._hear(self.peers[0], step, patience)
        else:
            heard = [self._hear(peer, step, patience) for peer in self.peers]
            try:
                answer = decide([word, *(said for _, said in sorted(heard, key=lambda h: h[0]))])
            except LeasedError as error:
                answer = error
            self.tell(step, answer)
        if isinstance(answer, LeasedError):
            raise answer
        return answer

    def tell(self, step: str, word: object) -> None:
        for peer in self.peers:
            with contextlib.suppress(OSError):  # the next step finds that it has gone
                peer.send((step, word))

    def _hear(self, peer: Connection, step: str, patience: float | None) -> Any:
        try:
            heard, word = peer.recv() if peer.poll(patience) else ("", None)
        except (EOFError, OSError):
            raise OutOfStep(EOFError) from None
        self._last_steps[peer] = heard
        if heard != step:
            raise OutOfStep(word)
        return word

    def await_all(self, step: str) -> None:
        for peer in self.peers:
            with contextlib.suppress(EOFError, OSError):
                while self._last_steps.get(peer) != step:
                    self._last_steps[peer] = peer.recv()[0]

    def have_all_left(self) -> bool:
        return all(map(_has_hung_up, self.peers))

    def close(self) -> None:
        for peer in self.peers:
            peer.close()


def _has_hung_up(peer: Connection) -> bool:
    try:
        while peer.poll():
            peer.recv()
    except (EOFError, OSError):
        return True
    return False


def _if_ours(line: socket.socket) -> list[Connection]:
    """Any user can reach such an address, and what comes from it is unpickled."""
    _, uid, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if uid != os.getuid():
        return []
    line.setblocking(True)
    return [Connection(line.detach())]
