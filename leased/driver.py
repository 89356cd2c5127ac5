"""The cards, through NVML or in imagination. Every driver quirk lives here.

Any call may hang, so the daemon's loop makes none. An error never becomes a zero.
"""

import ctypes
from collections.abc import Collection
from typing import Any, Protocol

from leased import nvml
from leased.core.events import CardFound
from leased.errors import BadInput, NoDriver
from leased.units import MIB, parse_cards

# Listings are dear, so graphics processes are asked for only if this much is unaccounted for.
UNLISTED_BYTES = 16 * MIB
# From compute capability 9.0, cuBLAS has 32 MiB for each of a forward pass, a backward pass and
# a side stream. Before that, its workspaces fit within the tolerance.
WORKSPACES_BYTES = 96 * MIB
# On an H200, a context is 518 MiB at first. Each of cuBLAS's handles adds 66, and with cuDNN and
# cuSOLVER it is 934. Compute capability 12 is that of smaller cards, which have not been measured.
LARGE_CONTEXT_BYTES, LARGE_CAPABILITIES = 950 * MIB, range(9, 12)
USUAL_LISTING_SECONDS = 0.0045
_MOST_PROCESSES = 4096
_NO_SIZE = 2**64 - 1

Listing = dict[int, int | None]  # by pid, or by thread id on some drivers. None: no size is given


class ReadFailed(Exception):
    pass


class CardIsLost(ReadFailed):
    pass


class Driver(Protocol):
    simulated: bool

    def start(self) -> int:
        """Returns the number of cards. Raises `NoDriver`, or `ReadFailed` if it may yet load."""

    def describe(self, number: int) -> CardFound: ...

    def used_bytes(self, card: CardFound) -> int: ...

    def processes(self, card: CardFound, used_bytes: int) -> Listing: ...


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("bytes", ctypes.c_uint64),
        ("instances", ctypes.c_uint * 2),
    )


class Nvml:
    simulated = False

    def __init__(self) -> None:
        self._nvml = nvml.load()
        self._handles: dict[str, Any] = {}
        self._unsupported = (
            self._nvml.NVML_ERROR_NOT_SUPPORTED,
            self._nvml.NVML_ERROR_NO_PERMISSION,
            self._nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            self._nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
        )

    def start(self) -> int:
        try:
            self._nvml.nvmlInit()
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
            return int(self._nvml.nvmlDeviceGetCount())
        except self._nvml.NVMLError as error:
            absent = error.value == self._nvml.NVML_ERROR_LIBRARY_NOT_FOUND
            raise (no_driver if absent else ReadFailed)(str(error)) from None

    def describe(self, number: int) -> CardFound:
        library = self._nvml
        try:
            handle = library.nvmlDeviceGetHandleByIndex(number)
            uuid, name = library.nvmlDeviceGetUUID(handle), library.nvmlDeviceGetName(handle)
            major, _ = self._optional(library.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)
            mig = self._optional(library.nvmlDeviceGetMigMode, handle)
            in_mig_mode = bool(mig) and mig[0] == library.NVML_DEVICE_MIG_ENABLE
            memory = None if in_mig_mode else self._memory(handle)
        except library.NVMLError as error:
            raise ReadFailed(str(error)) from None
        self._handles[uuid] = handle
        if memory is None:
            why = "MIG is on" if in_mig_mode else "the driver gives no memory figures"
            return CardFound(uuid, number, name, 0, why)
        context = LARGE_CONTEXT_BYTES * (major in LARGE_CAPABILITIES)
        return CardFound(
            uuid, number, name, memory[0], "", WORKSPACES_BYTES * (major >= 9), context
        )

    def used_bytes(self, card: CardFound) -> int:
        if card.unmetered:  # there is no figure to ask for, only whether it is alive
            self._ask(card, self._nvml.nvmlDeviceGetUUID)
            return 0
        memory = self._ask(card, self._memory)
        if memory is None:
            raise ReadFailed("the driver has stopped giving memory figures")
        return int(memory[1])

    def processes(self, card: CardFound, used_bytes: int) -> Listing:
        if card.unmetered:
            return {}
        listed: Listing = self._ask(card, self._list, "Compute") or {}
        if used_bytes - sum(filter(None, listed.values())) > UNLISTED_BYTES:
            for pid, size in (self._ask(card, self._list, "Graphics") or {}).items():
                listed[pid] = max(listed.get(pid) or 0, size or 0) or None  # each has its total
        return listed

    def _list(self, handle: Any, kind: str) -> Listing | None:
        """pynvml would take the driver's lock twice: to count them, and to read them."""
        query = getattr(self._library, f"nvmlDeviceGet{kind}RunningProcesses_v3", None)
        count, found = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        if (
            query is None
            or (code := query(handle, ctypes.byref(count), found)) in self._unsupported
        ):
            return None
        if code:
            raise self._nvml.NVMLError(code)
        return {p.pid: p.bytes if 0 < p.bytes < _NO_SIZE else None for p in found[: count.value]}

    def _memory(self, handle: Any) -> tuple[int, int] | None:
        """Capacity and use. Old drivers count what they reserve as used, so it shows as outside."""
        query = self._nvml.nvmlDeviceGetMemoryInfo
        if new := self._optional(query, handle, self._nvml.nvmlMemory_v2):
            return new.total - new.reserved, new.total - new.reserved - new.free
        old = self._optional(query, handle)
        return old and (old.total, old.used)

    def _ask(self, card: CardFound, query: Any, *arguments: Any) -> Any:
        try:
            return query(self._handles[card.uuid], *arguments)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                raise CardIsLost("it is lost") from None
            raise ReadFailed(str(error)) from None

    def _optional(self, query: Any, *arguments: Any) -> Any:
        try:
            return query(*arguments)
        except self._nvml.NVMLError as error:
            if error.value in self._unsupported:
                return None
            raise


def no_driver(cause: str) -> NoDriver:
    return NoDriver(
        f"the NVIDIA driver is not usable ({cause}). Check that `nvidia-smi` works, "
        "or try leased without a GPU: leased --simulate 2x24GiB"
    )


class Simulated:
    simulated = True

    def __init__(self, text: str) -> None:
        self._sizes = parse_cards(text)

    def start(self) -> int:
        return len(self._sizes)

    def describe(self, number: int) -> CardFound:
        return CardFound(f"SIMULATED-{number}", number, "simulated card", self._sizes[number])

    def used_bytes(self, card: CardFound) -> int:
        return 0

    def processes(self, card: CardFound, used_bytes: int) -> Listing:
        return {}


def is_named(card: CardFound, name: str) -> bool:
    """By index, or by a UUID or its beginning."""
    wanted = name.strip().lower()
    return wanted == str(card.number) or (len(wanted) > 4 and card.uuid.lower().startswith(wanted))


def find_card(cards: Collection[CardFound], name: str) -> CardFound:
    found = [card for card in cards if is_named(card, name)]
    if len(found) != 1:
        known = ", ".join(f"{card.number} ({card.uuid})" for card in cards)
        raise BadInput(f"{name!r} does not name one card. The cards are {known}")
    return found[0]
