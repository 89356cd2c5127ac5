"""What other users' own daemons have granted, where the host has no shared one.

Each daemon keeps a file that all can read, and counts what the other files claim as taken. It runs no
other user's code, and publishes only sizes and pids. A false claim can keep a card from others, as
allocating could, and no more.
"""

import contextlib
import fcntl
import json
import math
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from leased import structs
from leased.core.figures import Claim
from leased.processes import digest, read_process
from leased.units import MAX_BYTES, MIB

FOLDER = Path("/dev/shm")
PREFIX = "leased-claims-"
TURN_SECONDS = 0.02  # the longest wait for the lock, since the whole loop waits too
POLL_SECONDS = 0.001  # `flock` has no time limit of its own
STOPPED_SECONDS = 2.0  # a daemon that holds the lock this long has been stopped, and is passed
MAX_FILE_BYTES = MIB  # any user can write such a file
_EVERYTHING = Claim(MAX_BYTES, leases=1)


class _Notice(NamedTuple):
    """The content of one daemon's file."""

    family: str  # the same for one user's daemons with one state folder
    processes: Sequence[Sequence[int]]  # pids and start times. Void once all have ended
    cards: Mapping[str, Claim]


class Claims:
    """Publishes this daemon's claims, and reads the others'."""

    def __init__(self, state_dir: Path) -> None:
        is_for_some_cards = state_dir.name.startswith("cards-")
        self._family = digest(str(state_dir.parent if is_for_some_cards else state_dir))
        self._name = f"{PREFIX}{os.getuid()}-{digest(str(state_dir))[:16]}-"
        self._path = FOLDER / f"{self._name}{os.urandom(8).hex()}"  # which nobody can take first
        self._folder = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY)
        own = read_process(os.getpid())
        self._own = os.getpid(), own.start_ticks if own else 0
        self._shut_out_at = math.inf  # since when every try for the lock has failed
        self._published: _Notice | None = None

    @contextlib.contextmanager
    def turn(self, cards: Sequence[str]) -> Iterator[dict[str, Claim]]:
        """Hold the lock that all daemons grant under, and yield the other daemons' claims.

        Without the lock, every card counts as wholly claimed, so nothing is granted.
        """
        now = time.monotonic()
        deadline = now + (TURN_SECONDS if self._shut_out_at > now else 0)  # only one try waits
        while not (has_turn := self._try_lock()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._shut_out_at = math.inf if has_turn else min(self._shut_out_at, now)
        may_grant = has_turn or now - self._shut_out_at > STOPPED_SECONDS
        try:
            yield self.read(cards) if may_grant else dict.fromkeys(cards, _EVERYTHING)
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def _try_lock(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def read(self, cards: Sequence[str]) -> dict[str, Claim]:
        """Add up the other daemons' claims on each card."""
        found = dict.fromkeys(cards, Claim())
        for path in FOLDER.glob(f"{PREFIX}*"):
            if not (notice := self._read_notice(path)):
                continue
            for card in found.keys() & notice.cards.keys():
                found[card] = found[card].join(notice.cards[card])
        return found

    def _read_notice(self, path: Path) -> _Notice | None:
        """Return another daemon's notice, if the file has one that counts. Remove a void one."""
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                found = os.fstat(file.fileno())
                is_mine = found.st_uid == os.getuid()
                is_this_daemons = is_mine and path.name.startswith(self._name)
                if is_this_daemons or not stat.S_ISREG(found.st_mode):
                    return None
                notice = structs.read(_Notice, json.loads(file.read(MAX_FILE_BYTES)))
            if not any(_may_live(pid, ticks) for pid, ticks in notice.processes):
                path.unlink()  # which only its owner may
            elif not is_mine or notice.family == self._family:
                return notice
        return None

    def publish(self, processes: Sequence[Sequence[int]], cards: Mapping[str, Claim]) -> None:
        notice = _Notice(self._family, [self._own, *processes], cards)
        if notice == self._published and self._path.exists():  # a logout may remove it
            return
        draft = FOLDER / f".{self._path.name}-{os.urandom(4).hex()}"
        try:
            with draft.open("x") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(structs.to_json(notice))
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._published = notice

    def withdraw(self, is_own_too: bool) -> None:
        """Remove the files of earlier daemons with this state folder, whose tenants are adopted."""
        for path in FOLDER.glob(f"{self._name}*"):
            with contextlib.suppress(OSError):
                if is_own_too or path != self._path:
                    path.unlink()


def _may_live(pid: int, start_ticks: int) -> bool:
    if process := read_process(pid):
        return process.start_ticks == start_ticks
    try:
        os.kill(max(pid, 1), 0)
    except PermissionError:  # /proc may hide other users' processes
        return not Path(f"/proc/{pid}").exists()
    except (OSError, OverflowError):
        pass
    return False
