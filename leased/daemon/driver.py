"""The cards, through NVML or in imagination. Every driver quirk lives here.

Any call may hang, so only the sampler's thread makes them. An error never becomes a zero.
"""

import re
from collections.abc import Collection
from typing import Any, Protocol

import pynvml

from leased.core.events import CardFound
from leased.errors import BadInput, NoDriver
from leased.terms import MAX_CARDS
from leased.units import parse_size


class CardIsLost(Exception):
    pass


class ReadFailed(Exception):
    pass


class Driver(Protocol):
    simulated: bool

    def discover(self) -> list[CardFound]: ...

    def used_bytes(self, uuid: str) -> int: ...

    def processes(self, uuid: str) -> dict[int, int | None]:
        """Bytes by pid, or by thread id on some drivers. None where the size is not given."""


_UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


class Nvml:
    simulated = False

    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._unmetered: set[str] = set()

    def discover(self) -> list[CardFound]:
        try:
            pynvml.nvmlInit()
            cards = [self._describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            raise NoDriver(
                f"the NVIDIA driver is not usable ({error}). Check that `nvidia-smi` works, "
                "or try leased without a GPU: leased --simulate 2x24GiB"
            ) from None
        if not self._handles:
            raise NoDriver("the NVIDIA driver has no working GPU: see `nvidia-smi`")
        return cards

    def _describe(self, index: int) -> CardFound:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
            in_mig_mode = bool(mig) and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE
            memory = None if in_mig_mode else _memory(handle)
        except pynvml.NVMLError:
            return CardFound(f"unknown-{index}", index, "unknown", 0)  # it will read as lost
        self._handles[uuid] = handle
        if memory is None:
            self._unmetered.add(uuid)
            why = "MIG is on" if in_mig_mode else "the driver gives no memory figures"
            return CardFound(uuid, index, name, 0, why)
        return CardFound(uuid, index, name, memory[0])

    def used_bytes(self, uuid: str) -> int:
        if uuid in self._unmetered:  # there is no figure to ask for, only whether it is alive
            self._ask(uuid, pynvml.nvmlDeviceGetUUID)
            return 0
        memory = self._ask(uuid, _memory)
        if memory is None:
            raise ReadFailed("the driver has stopped giving memory figures")
        return int(memory[1])

    def processes(self, uuid: str) -> dict[int, int | None]:
        return {} if uuid in self._unmetered else dict(self._ask(uuid, _processes))

    def _ask(self, uuid: str, query: Any) -> Any:
        if uuid not in self._handles:  # it did not answer at first, and may have recovered
            try:
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            except pynvml.NVMLError:
                raise CardIsLost from None
        try:
            return query(self._handles[uuid])
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise CardIsLost from None
            raise ReadFailed(str(error)) from None


def _optional(query: Any, *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


def _memory(handle: Any) -> tuple[int, int] | None:
    """Capacity and use. Old drivers count what they reserve as used, so it shows as outside."""
    if new := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return new.total - new.reserved, new.total - new.reserved - new.free
    old = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return old and (old.total, old.used)


def _processes(handle: Any) -> dict[int, int | None]:
    # Graphics processes are not asked for: they count as outside memory without a name.
    listed = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return {process.pid: process.usedGpuMemory or None for process in listed}


class Simulated:
    simulated = True

    def __init__(self, text: str) -> None:
        self._sizes: list[int] = []
        if re.search(r"(?<![\w.%])\d+,\d", text):
            raise BadInput(f"{text!r} has a decimal comma, or a size without a unit: write 1.5GiB")
        for part in text.lower().split(","):
            times, _, size = part.replace("\N{MULTIPLICATION SIGN}", "x").rpartition("x")
            count = times.strip() or "1"
            size_bytes = parse_size(size.strip()).bytes
            if not (size_bytes and re.fullmatch(r"[1-9]\d?", count, re.ASCII)):
                raise BadInput(f"{text!r} is not a list of cards: write 2x24GiB or 24GiB,80GiB")
            self._sizes += [size_bytes] * int(count)
        if len(self._sizes) > MAX_CARDS:
            raise BadInput(f"{text!r} is more than {MAX_CARDS} cards")

    def discover(self) -> list[CardFound]:
        return [
            CardFound(f"SIMULATED-{index}", index, "simulated card", size)
            for index, size in enumerate(self._sizes)
        ]

    def used_bytes(self, uuid: str) -> int:
        return 0

    def processes(self, uuid: str) -> dict[int, int | None]:
        return {}


def find_card(cards: Collection[CardFound], name: str) -> CardFound:
    """By index, or by a UUID or its beginning."""
    wanted = name.strip().lower()
    found = [
        card
        for card in cards
        if wanted == str(card.number) or (len(wanted) > 4 and card.uuid.lower().startswith(wanted))
    ]
    if len(found) != 1:
        known = ", ".join(f"{card.number} ({card.uuid})" for card in cards)
        raise BadInput(f"{name!r} does not name one card. The cards are {known}")
    return found[0]
