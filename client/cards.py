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
PROBE_SECONDS = 60  # cold cards take many seconds to start CUDA, but not this long
_PREFIX_LENGTH = len("GPU-")  # of a UUID. "MIG-" is as long


class Local(NamedTuple):
    """The cards and the driver that a process finds on its host."""

    cards: Sequence[str]  # all that CUDA would number here
    driver: str = ""  # the path of libcuda
    nvml: str = ""  # the path of NVML's library
    is_checked: bool = False  # the meter has been tried with this driver
    fallback: str = ""  # why the meter cannot be used
    first: str = ""  # the card that would be cuda:0 without leased, where cards differ
    # Only on a host with MIG slices, for each of `cards`:
    numbers: Sequence[int] = ()  # as in nvidia-smi
    parents: Sequence[str] = ()  # the UUID of the whole card

    def as_managed(self, managed: Sequence[Card]) -> dict[str, str]:
        """Map each of `cards` to the UUID under which the daemon has its memory."""
        known = {uuid: card.uuid for card in managed for uuid in (card.uuid, *card.other_uuids)}
        parents = dict(zip(self.cards, self.parents, strict=False))
        return {own: known.get(own) or known.get(parents.get(own, ""), own) for own in self.cards}


def hidden_by_user() -> bool:
    return os.environ.get(VISIBLE, "0").strip().lower() in ("", "-1", "none", "nodevfiles")


def probe() -> Local:
    """Find every card that this process could use, in nvidia-smi's order."""
    environment = {**os.environ, ORDER: "PCI_BUS_ID"}
    if "/" not in environment.get(VISIBLE, ""):  # only CUDA can read MIG-GPU-.../1/0
        environment.pop(VISIBLE, None)
    return _ask_child(environment)


def first_without_leased() -> str:
    """The card that CUDA would put first, as the fastest. Empty if the variable decides that."""
    return "" if VISIBLE in os.environ else next(iter(_ask_child(dict(os.environ)).cards), "")


def _ask_child(environment: dict[str, str]) -> Local:
    """Run cuda.py to list the cards. A child does so, since listing them starts CUDA."""
    command = [sys.executable, "-S", cuda.__file__]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise NoDriver("CUDA hangs as it starts. See whether `nvidia-smi` hangs too.") from None
    if done.returncode:
        raise NoDriver(f"{done.stderr.strip()}. Check that `nvidia-smi` works.")
    lines = done.stdout.splitlines()
    paths = (line for line in lines if line.startswith("/"))
    driver, nvml = next(paths, ""), next(paths, "")
    rows = [line.split() for line in lines if line.startswith(("GPU-", "MIG-"))]
    local = Local([uuid for uuid, _, _ in rows], driver, nvml)
    if all(uuid == parent for uuid, _, parent in rows):
        return local
    return local._replace(numbers=[int(n) for _, n, _ in rows], parents=[p for _, _, p in rows])


class Cards:
    """Reads and writes CUDA_VISIBLE_DEVICES, "the variable", and knows when its order is fixed."""

    def __init__(
        self, found: Local, managed: Sequence[Card], environment: Environment, driver: cuda.Cuda
    ) -> None:
        self._found = found
        self._as_managed = found.as_managed(managed)
        self.local = list(dict.fromkeys(self._as_managed.values()))  # by the variable's numbers
        self.has_slices = bool(found.parents)  # the variable then has UUIDs
        # What CUDA calls each card. For a slice of several compute instances, that is one of those.
        own = reversed([*self._own_names(os.environ.get(VISIBLE, "")), *found.cards])
        self.names = {self._as_managed[name]: name for name in own}
        driver.known_as = {name[_PREFIX_LENGTH:]: uuid for name, uuid in self._as_managed.items()}
        self.has_own_numbers = False  # `local` is in the tenant's order, and not in the host's
        self._environment, self._driver = environment, driver
        self._written: str | None = None  # the value that `show` last gave the variable
        self._shown: list[str] = []  # the cards that this value stands for
        self.worker: int | None = None  # this process's number under xdist
        self.expects_pick = False  # the project's worker N is known to use cuda:N
        self.has_used_several = False  # under one lease, which leaves any of them current
        self._has_picked: bool | None = None
        self.unmanaged: list[str] = []  # cards yet to answer the daemon, which stay visible
        self.is_given = False  # a launcher has chosen the cards for this process alone
        self.allowed = self.named(os.environ[VISIBLE]) if VISIBLE in os.environ else self.local
        if not self.allowed:
            raise BadInput(
                f"{VISIBLE}={os.environ[VISIBLE]!r} names none of this host's {len(self.local)} cards: "
                "write indexes or UUIDs, as `nvidia-smi -L` shows them"
            )

    def named(self, text: str) -> list[str]:
        """The cards that this value of the variable stands for."""
        return list(dict.fromkeys(self._as_managed[name] for name in self._own_names(text)))

    def _own_names(self, text: str) -> list[str]:
        """CUDA's names for what this value of the variable names. A card stands for its slices.

        As in CUDA, the list ends at the first name that is not a card.
        """
        numbered = self._found.cards if self.has_slices else self.local
        numbers = self._found.numbers or range(len(numbered))
        parents = self._found.parents or numbered
        named: list[str] = []
        for name in text.lower().replace(" ", "").split(","):
            found = [
                own
                for own, number, parent in zip(numbered, numbers, parents, strict=True)
                if name == str(number) or "/" in name or _begins_any(name, own, parent)
            ]
            if not found:
                break
            named += found if self.has_slices else found[:1]
        return named

    def usable(self, order: Sequence[str]) -> list[str]:
        """The cards of `order` that one process can have together: one slice, or else whole cards."""
        slices = [uuid for uuid in order if self.names.get(uuid, "").startswith("MIG-")]
        if slices and slices[0] == order[0]:
            return [slices[0]]
        return [uuid for uuid in order if uuid not in slices]

    def for_cuda(self, order: Sequence[str]) -> list[str]:
        """The usable cards of `order`, under CUDA's names for them."""
        return [self.names.get(uuid, uuid) for uuid in self.usable(order)]

    def renumber(self, order: Sequence[str]) -> bool:
        """Take `order` for life, as cards 0, 1 and so on. Returns False if it is too late for that."""
        if not (self.has_slices or self._is_chosen() or self._started() is not None):
            known = (uuid for uuid in (*order, *self.unmanaged) if uuid in self.local)
            self.local = list(dict.fromkeys([*known, *self.local]))
            self.has_own_numbers = True
        return self.has_own_numbers

    def pinned(self) -> list[str] | None:
        """The order for leases, once that is fixed: CUDA's, with a worker's own card first."""
        fixed, picks = self.fixed(), self.observe_pick()
        uses_own_card = self.expects_pick if picks is None else picks
        if not uses_own_card or self._is_chosen() or not (order := self.visible()):
            return fixed
        own = order[(self.worker or 0) % len(order)]
        return [own, *(uuid for uuid in order if uuid != own)]

    def observe_pick(self) -> bool | None:
        """Find out whether worker N uses cuda:N, and remember it. None until that shows."""
        place = self.worker % len(self._shown) if self.worker and self._shown else 0
        if not place:  # cuda:0 is its own card either way
            return None
        if self._is_chosen():
            return self.fixed() == [self._shown[place]]
        try:
            if len(self._driver.devices() or []) <= place:
                return None
            uses_own, uses_first = self._driver.has_context(place), self._driver.has_context(0)
        except cuda.CudaError:
            return None
        if uses_own != uses_first:
            self._has_picked = uses_own
        elif uses_own and not self.has_used_several:
            self._has_picked = self._driver.current() == place
        return self._has_picked

    def visible(self) -> list[str]:
        """The cards that this process sees, by ordinal."""
        fixed = self.fixed()
        return self._shown if fixed is None else fixed

    def fixed(self) -> list[str] | None:
        """The order of the ordinals, if CUDA or the suite has fixed it."""
        started = self._started()
        if started is not None:
            return started
        if self._is_chosen():
            named = self.named(os.environ.get(VISIBLE, ""))
            return list(self.allowed) if self.is_given and not named else named
        return self._shown if self.has_own_numbers else None

    def _started(self) -> list[str] | None:
        """CUDA's order of cards, or None if CUDA has not started."""
        try:
            return self._driver.devices()
        except cuda.CudaError:  # CUDA has read the variable, and cannot say what it found
            return self.named(os.environ[VISIBLE]) if VISIBLE in os.environ else self.local

    def _is_chosen(self) -> bool:
        """Whether the variable is the program's own, and so not ours to write."""
        text = os.environ.get(VISIBLE, self._written)
        return self.is_given or (self._written is not None and text != self._written)

    def show(self, order: Sequence[str]) -> None:
        """Write `order` into the variables, unless the order is fixed. A test may have cleared them."""
        self._environment.set_default(ORDER, "PCI_BUS_ID")
        if self._is_chosen():
            return
        earlier = self._shown if self.expects_pick or self.has_own_numbers else []
        self._shown = list(self._started() or earlier or self.usable([*order, *self.unmanaged]))
        numbers = [str(self.local.index(uuid)) for uuid in self._shown if uuid in self.local]
        self._written = ",".join(self.for_cuda(self._shown) if self.has_slices else numbers)
        self._environment.set(VISIBLE, self._written)
        self._environment.set(ORDER, "PCI_BUS_ID")


def _begins_any(name: str, *uuids: str) -> bool:
    """Whether `name`, in lower case, begins one of the UUIDs, and has at least one of its digits."""
    return len(name) > _PREFIX_LENGTH and any(uuid.lower().startswith(name) for uuid in uuids)
