"""The cards as this process numbers them. A container sees only some, so the daemon gets UUIDs."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from leased.client import cuda
from leased.client.environment import Environment
from leased.errors import BadInput, NoDriver
from leased.protocol import Card

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
PROBE_SECONDS = 60


class Local(NamedTuple):
    """What a process finds on its host."""

    cards: Sequence[str]  # all that CUDA would number here
    driver: str = ""  # its path
    nvml: str = ""  # likewise
    is_checked: bool = False  # the meter has been tried with it
    fallback: str = ""  # why the meter cannot be used
    first: str = ""  # its cuda:0 without leased, where cards differ
    # Only on a host with MIG slices, for each of `cards`:
    numbers: Sequence[int] = ()  # as in nvidia-smi
    parents: Sequence[str] = ()

    def as_managed(self, managed: Sequence[Card]) -> dict[str, str]:
        """Each of `cards`, with the UUID under which the daemon has its memory."""
        known = {uuid: card.uuid for card in managed for uuid in (card.uuid, *card.other_uuids)}
        parents = dict(zip(self.cards, self.parents, strict=False))
        return {own: known.get(own) or known.get(parents.get(own, ""), own) for own in self.cards}


def hidden_by_user() -> bool:
    return os.environ.get(VISIBLE, "0").strip().lower() in ("", "-1", "none", "nodevfiles")


def probe() -> Local:
    environment = {**os.environ, ORDER: "PCI_BUS_ID"}
    if "/" not in environment.get(VISIBLE, ""):  # only CUDA can read MIG-GPU-.../1/0
        environment.pop(VISIBLE, None)
    return _ask_child(environment)


def first_without_leased() -> str:
    """Unless it is told otherwise, CUDA puts the card that it thinks fastest first."""
    return "" if VISIBLE in os.environ else next(iter(_ask_child(dict(os.environ)).cards), "")


def _ask_child(environment: dict[str, str]) -> Local:
    """A child asks, since asking starts CUDA."""
    command = [sys.executable, "-S", cuda.__file__]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoDriver("CUDA hangs as it starts. See whether `nvidia-smi` hangs too.") from None
    if done.returncode:
        raise NoDriver(f"{done.stderr.strip()}. Check that `nvidia-smi` works.")
    paths = [line for line in done.stdout.splitlines() if line.startswith("/")]
    driver, nvml, *_ = *paths, "", ""
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith(("GPU-", "MIG-"))]
    local = Local([uuid for uuid, _, _ in rows], driver, nvml)
    if all(uuid == parent for uuid, _, parent in rows):
        return local
    return local._replace(numbers=[int(n) for _, n, _ in rows], parents=[p for _, _, p in rows])


def showing_only(card: str) -> dict[str, str]:
    """The variables for a child that is to use this card."""
    return {**os.environ, VISIBLE: card}


class Cards:
    def __init__(
        self, found: Local, managed: Sequence[Card], environment: Environment, driver: cuda.Cuda
    ) -> None:
        self._found, self._as_managed = found, found.as_managed(managed)
        self.local = local = list(
            dict.fromkeys(self._as_managed.values())
        )  # by the variable's numbers
        self.has_slices = bool(found.parents)  # the variable then has UUIDs
        # What CUDA calls each card. For a slice of several compute instances, that is one of those.
        own = reversed([*self._own_names(os.environ.get(VISIBLE, "")), *found.cards])
        self.names = {self._as_managed[name]: name for name in own}
        driver.known_as = {name[4:]: uuid for name, uuid in self._as_managed.items()}
        self.has_own_numbers = False
        self._environment, self._driver = environment, driver
        self._written: str | None = None
        self._shown: list[str] = []
        self.worker: int | None = None  # its number under xdist
        self.expects_pick = False  # the project's worker N is known to use cuda:N
        self.has_used_several = False  # under one lease, which leaves any of them current
        self._has_picked: bool | None = None
        self.unmanaged: list[str] = []  # they have yet to answer the daemon, and stay visible
        self.is_given = False  # a launcher has chosen them for this process alone
        self.allowed = self.named(os.environ[VISIBLE]) if VISIBLE in os.environ else local
        if not self.allowed:
            raise BadInput(
                f"{VISIBLE}={os.environ[VISIBLE]!r} names none of this host's {len(local)} cards: "
                "write indexes or UUIDs, as `nvidia-smi -L` shows them"
            )

    def named(self, text: str) -> list[str]:
        """The cards that this value of the variable stands for."""
        return list(dict.fromkeys(self._as_managed[name] for name in self._own_names(text)))

    def _own_names(self, text: str) -> list[str]:
        """As CUDA does, stop at the first name that is not a card. A card stands for all its slices."""
        numbered = self._found.cards if self.has_slices else self.local
        numbers, parents = (
            self._found.numbers or range(len(numbered)),
            self._found.parents or numbered,
        )
        named: list[str] = []
        for name in text.lower().replace(" ", "").split(","):
            found = [
                own
                for own, number, parent in zip(numbered, numbers, parents, strict=True)
                if name == str(number)
                or "/" in name
                or (len(name) > 4 and any(u.lower().startswith(name) for u in (own, parent)))
            ]
            if not found:
                break
            named += found if self.has_slices else found[:1]
        return named

    def usable(self, order: Sequence[str]) -> list[str]:
        """Those that a process can have together: one slice, or else whole cards."""
        slices = [uuid for uuid in order if self.names.get(uuid, "").startswith("MIG-")]
        return (
            slices[:1] if slices[:1] == list(order[:1]) else [u for u in order if u not in slices]
        )

    def for_cuda(self, order: Sequence[str]) -> list[str]:
        return [self.names.get(uuid, uuid) for uuid in self.usable(order)]

    def renumber(self, order: Sequence[str]) -> bool:
        """Take `order` for life, as cards 0, 1 and so on. Returns False if it is too late for that."""
        if not (self.has_slices or self._is_chosen() or self._started() is not None):
            known = (uuid for uuid in (*order, *self.unmanaged) if uuid in self.local)
            self.local, self.has_own_numbers = list(dict.fromkeys([*known, *self.local])), True
        return self.has_own_numbers

    def pinned(self) -> list[str] | None:
        """The order for leases, once that is fixed: CUDA's, with a worker's own card first."""
        fixed, picks = self.fixed(), self.picks()
        if not (self.expects_pick if picks is None else picks) or self._is_chosen():
            return fixed
        order = self.visible()
        own = order[(self.worker or 0) % len(order) :][:1] if order else []
        return [*own, *(uuid for uuid in order if uuid not in own)] if order else fixed

    def picks(self) -> bool | None:
        """Whether this worker uses the card that has its number. None until that shows."""
        place = self.worker and self._shown and self.worker % len(self._shown)
        if not place:
            return None
        if self._is_chosen():
            return self.fixed() == [self._shown[place]]
        try:
            if len(self._driver.devices() or []) <= place:
                return None
            own, first = self._driver.has_context(place), self._driver.has_context(0)
        except cuda.CudaError:
            return None
        if own != first:
            self._has_picked = own
        elif own and not self.has_used_several:
            self._has_picked = self._driver.current() == place
        return self._has_picked

    def visible(self) -> list[str]:
        """By ordinal."""
        fixed = self.fixed()
        return self._shown if fixed is None else fixed

    def fixed(self) -> list[str] | None:
        """The order of the ordinals, if CUDA or the suite has fixed it."""
        started = self._started()
        if started is not None:
            return started
        if self._is_chosen():
            return self.named(os.environ.get(VISIBLE, "")) or self.allowed * self.is_given
        return self._shown if self.has_own_numbers else None

    def _started(self) -> list[str] | None:
        try:
            return self._driver.devices()
        except cuda.CudaError:  # CUDA has read the variable, and cannot say what it found
            return self.named(os.environ[VISIBLE]) if VISIBLE in os.environ else self.local

    def _is_chosen(self) -> bool:
        """Whether the variable is the program's own, and so not ours to write."""
        text = os.environ.get(VISIBLE, self._written)
        return self.is_given or (self._written is not None and text != self._written)

    def show(self, order: Sequence[str]) -> None:
        """Make `order` this process's and its children's. A test may have cleared the variables."""
        self._environment.set_default(ORDER, "PCI_BUS_ID")
        if self._is_chosen():
            return
        order, is_fixed = [*order, *self.unmanaged], self.expects_pick or self.has_own_numbers
        order = self._shown = list(
            self._started() or (is_fixed and self._shown) or self.usable(order)
        )
        numbers = [str(self.local.index(uuid)) for uuid in order if uuid in self.local]
        self._written = ",".join(self.for_cuda(order) if self.has_slices else numbers)
        self._environment.set(VISIBLE, self._written)
        self._environment.set(ORDER, "PCI_BUS_ID")
