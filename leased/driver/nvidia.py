"""The `Driver` for NVIDIA's cards, through NVML. Every quirk of that library lives here."""

import contextlib
import ctypes
import math
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

from leased.core.events import CardFound
from leased.core.figures import Health
from leased.driver import CardIsLost, Listing, ReadFailed, bindings, no_driver
from leased.processes import read_process
from leased.terms import MPS_COMMAND
from leased.units import MIB

# Listings are slow, so graphics processes are asked for only if this much is unaccounted for.
UNLISTED_BYTES = 16 * MIB
# From compute capability 9.0, cuBLAS has 32 MiB for each of a forward pass, a backward pass and
# a side stream. Before that, its workspaces fit within the tolerance.
WORKSPACES_BYTES = 96 * MIB
WORKSPACES_CAPABILITY = 9
# On an H200, a context is 518 MiB at first. Each of cuBLAS's handles adds 66, and with cuDNN and
# cuSOLVER it is 934. Compute capability 12 is that of smaller cards, which have not been measured.
LARGE_CONTEXT_BYTES = 950 * MIB
LARGE_CAPABILITIES = range(9, 12)
SICKNESS_SECONDS = 0.5  # the answer about a card's recovery is reused, to keep polls quick
CONTEXT_SECONDS = 60.0  # a trial context that takes longer than this hangs
_OPEN_CONTEXT = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
sys.exit(bool(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)))
"""
# These are newer than the oldest bindings that leased accepts.
_RECOVERY_ACTION = 230
_NVLINK = 2
_RECOVERIES = {1: "a reset", 2: "a reboot", 3: "an end to peer traffic", 4: "a drain and a reset"}
_FURTHER_THAN_ANY_LINK = 100  # PCIe's own distances go up to 50
_MOST_PROCESSES = 4096  # on one card. Room for so many lets one call list them all
_NO_SIZE = 2**64 - 1  # NVML_VALUE_NOT_AVAILABLE


class _Memory(NamedTuple):
    capacity_bytes: int
    used_bytes: int


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("bytes", ctypes.c_uint64),
        ("instances", ctypes.c_uint * 2),
    )


class Nvml:
    simulated = False

    def __init__(self) -> None:
        self._nvml = bindings.load()
        self._handles: dict[str, Any] = {}
        self._sickness: dict[str, tuple[float, str]] = {}  # with when it was asked for
        self._is_mps_server: dict[str, dict[int, bool]] = {}  # by card and listed pid
        self._unsupported = (
            self._nvml.NVML_ERROR_NOT_FOUND,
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

    def describe(self, number: int) -> list[CardFound]:
        library = self._nvml
        try:
            handle = library.nvmlDeviceGetHandleByIndex(number)
            uuid, name = library.nvmlDeviceGetUUID(handle), library.nvmlDeviceGetName(handle)
            major, _ = self._optional(library.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)
            mig = self._optional(library.nvmlDeviceGetMigMode, handle)
            in_mig_mode = bool(mig) and mig[0] == library.NVML_DEVICE_MIG_ENABLE
            memory = None if in_mig_mode else self._memory(handle)
            self._handles[uuid] = handle
            card = CardFound(
                uuid,
                number,
                name,
                capacity_bytes=memory.capacity_bytes if memory else 0,
                workspace_bytes=WORKSPACES_BYTES if major >= WORKSPACES_CAPABILITY else 0,
                least_context_bytes=LARGE_CONTEXT_BYTES if major in LARGE_CAPABILITIES else 0,
            )
            if in_mig_mode and (slices := self._slices(card)):
                return slices
        except library.NVMLError as error:
            raise ReadFailed(str(error)) from None
        if memory:
            return [card]
        why = "the driver gives no memory figures"
        if in_mig_mode:
            why = "MIG is on, with no slice in sight"
        return [CardFound(uuid, number, name, capacity_bytes=0, unmetered=why)]

    def _slices(self, card: CardFound) -> list[CardFound]:
        """Return one slice for each GPU instance, whose compute instances share its memory."""
        library, parent = self._nvml, self._handles[card.uuid]
        found: dict[int, CardFound] = {}
        for place in range(self._optional(library.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
            handle = self._optional(library.nvmlDeviceGetMigDeviceHandleByIndex, parent, place)
            if not (handle and (memory := self._memory(handle))):
                continue
            uuid = library.nvmlDeviceGetUUID(handle)
            id_ = library.nvmlDeviceGetGpuInstanceId(handle)
            if first := found.get(id_):
                found[id_] = first._replace(other_uuids=(*first.other_uuids, uuid))
                continue
            name = library.nvmlDeviceGetName(handle)
            self._handles[uuid] = handle
            found[id_] = card._replace(
                uuid=uuid,
                name=name,
                capacity_bytes=memory.capacity_bytes,
                slice=id_,
                parent=card.uuid,
            )
        return list(found.values())

    def distance(self, one: CardFound, other: CardFound) -> int:
        def ask(handle: Any) -> int:
            library, pair = self._nvml, (handle, self._handles[other.uuid])
            over_pcie = self._optional(library.nvmlDeviceGetTopologyCommonAncestor, *pair) or 0
            is_linked = self._optional(library.nvmlDeviceGetP2PStatus, *pair, _NVLINK) == 0
            return over_pcie if is_linked else over_pcie + _FURTHER_THAN_ANY_LINK

        return int(self._ask(one, ask))

    def health(self, card: CardFound) -> Health:
        library = self._nvml
        mode = self._ask(card, lambda h: self._optional(library.nvmlDeviceGetComputeMode, h))
        checked_at, sickness = self._sickness.get(card.uuid, (-math.inf, ""))
        if time.monotonic() - checked_at > SICKNESS_SECONDS:
            whole_card = card._replace(uuid=card.parent or card.uuid)
            sickness = self._ask(whole_card, self._needed_recovery)
            self._sickness[card.uuid] = time.monotonic(), sickness
        is_under_mps = any(self._is_mps_server.get(card.uuid, {}).values())
        is_exclusive = mode == library.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
        return Health(
            sickness=sickness,
            is_prohibited=mode == library.NVML_COMPUTEMODE_PROHIBITED,
            takes_one_process=is_exclusive and not is_under_mps,
        )

    def _needed_recovery(self, handle: Any) -> str:
        """Say why the card is unfit for use, or return an empty string."""
        fields = self._optional(self._nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
        if fields and not fields[0].nvmlReturn:
            action = fields[0].value.uiVal
            return f"the driver asks for {_RECOVERIES.get(action, 'recovery')}" if action else ""
        # A driver before R570 lacks that field, and has to be asked about its rows of memory.
        rows = self._optional(self._nvml.nvmlDeviceGetRemappedRows, handle)
        *_, is_pending, has_failed = rows or (0, 0)
        return "it has faulty memory that is not yet replaced" if is_pending or has_failed else ""

    def try_context(self, card: CardFound) -> bool:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            return not subprocess.run(
                [sys.executable, "-S", "-c", _OPEN_CONTEXT],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": card.uuid},
                capture_output=True,
                timeout=CONTEXT_SECONDS,
            ).returncode
        return False

    def used_bytes(self, card: CardFound) -> int:
        if card.unmetered:  # there is no figure to ask for, only whether it is alive
            self._ask(card, self._nvml.nvmlDeviceGetUUID)
            return 0
        memory = self._ask(card, self._memory)
        if card.parent and self._ask(card, self._nvml.nvmlDeviceGetUUID) != card.uuid:
            raise ReadFailed("its handle has gone to another slice")
        if memory is None:
            raise ReadFailed("the driver has stopped giving memory figures")
        return int(memory.used_bytes)

    def processes(self, card: CardFound, used_bytes: int) -> Listing:
        if card.unmetered:
            return {}
        listed: Listing = self._ask(card, self._list, "Compute") or {}
        if server := self._find_mps_server(card, listed):
            # The server's size includes its clients'.
            clients: Listing = self._ask(card, self._list, "MPSCompute") or {}
            own = (listed[server] or 0) - sum(filter(None, clients.values()))
            listed |= clients | {server: own if own > 0 else None}
        if used_bytes - sum(filter(None, listed.values())) > UNLISTED_BYTES:
            for pid, size in (self._ask(card, self._list, "Graphics") or {}).items():
                # Each of the two lists gives the process's total.
                listed[pid] = max(listed.get(pid) or 0, size or 0) or None
        return listed

    def _find_mps_server(self, card: CardFound, listed: Listing) -> int | None:
        """Find MPS's server in a card's list. Only new pids are looked up, since /proc is slow."""
        known = self._is_mps_server.get(card.uuid, {})
        found = {pid: known[pid] if pid in known else _is_mps(pid) for pid in listed}
        self._is_mps_server[card.uuid] = found
        return next(filter(found.__getitem__, found), None)

    def _list(self, handle: Any, kind: str) -> Listing | None:
        """List the processes of one kind in one call. pynvml makes two, each under the driver's lock."""
        query = getattr(self._library, f"nvmlDeviceGet{kind}RunningProcesses_v3", None)
        if query is None:
            return None
        count, found = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        code = query(handle, ctypes.byref(count), found)
        if code in self._unsupported:
            return None
        if code:
            raise self._nvml.NVMLError(code)
        return {p.pid: p.bytes if 0 < p.bytes < _NO_SIZE else None for p in found[: count.value]}

    def _memory(self, handle: Any) -> _Memory | None:
        """Read a card's totals. Old drivers count their reserve as used, so that shows as outside."""
        query = self._nvml.nvmlDeviceGetMemoryInfo
        if new := self._optional(query, handle, self._nvml.nvmlMemory_v2):
            capacity = new.total - new.reserved
            return _Memory(capacity, capacity - new.free)
        old = self._optional(query, handle)
        return _Memory(old.total, old.used) if old else None

    def _ask(self, card: CardFound, query: Any, *arguments: Any) -> Any:
        """Call `query` with the card's handle, and turn NVML's errors into `ReadFailed`."""
        try:
            return query(self._handles[card.uuid], *arguments)
        except self._nvml.NVMLError as error:
            if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
                raise CardIsLost("it is lost") from None
            raise ReadFailed(str(error)) from None

    def _optional(self, query: Any, *arguments: Any) -> Any:
        """Call `query`. Return None if this driver or card does not support it."""
        try:
            return query(*arguments)
        except self._nvml.NVMLError as error:
            if error.value in self._unsupported:
                return None
            raise


def _is_mps(pid: int) -> bool:
    process = read_process(pid)
    return bool(process and process.command.startswith(MPS_COMMAND))
