"""Questions for the CUDA driver that neither load it nor start it.

Run as a script, it does start CUDA, and prints the paths of the driver and of NVML, and then a line
for each card or MIG slice: its UUID, its card's number, and its card's UUID.
"""

import contextlib
import ctypes
import os
import sys
from typing import Any

LIBRARY, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# The driver's error codes:
OUT_OF_MEMORY = 2
_NOT_INITIALIZED = 3
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_NO_CURRENT_CONTEXT = 201
_NO_CARDS = _NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE
# After one of these, all CUDA work in the process fails until it exits.
_FAULTS = {
    214: "an uncorrectable memory error",
    220: "an uncorrectable NVLink error",
    226: "a contained memory error",
    700: "an illegal memory access",
    702: "a kernel that timed out",
    710: "a device-side assert",
    714: "a stack error in a kernel",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an invalid address space",
    718: "an invalid program counter",
    719: "a launch failure",
    721: "a leak of tensor memory",
    810: "its termination by MPS",
    911: "an error in an external device",
}


class CudaError(Exception):
    """The driver gave no answer, so what the process holds is unknown."""


class Cuda:
    """The driver, if something else in this process has loaded it."""

    def __init__(self) -> None:
        self._driver: ctypes.CDLL | None = None
        self._devices: list[str] | None = None
        self._context = ctypes.c_void_p()
        self.known_as: dict[str, str] = {}  # the daemon's UUID for a MIG slice, by CUDA's digits

    def devices(self) -> list[str] | None:
        """UUIDs by ordinal, or None until something in this process has started CUDA."""
        if self._devices is None:
            try:
                self._driver = self._driver or ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD)
            except OSError:
                return None
            count = ctypes.c_int()
            code = self._call("cuDeviceGetCount", ctypes.byref(count), allowed=_NO_CARDS)
            if code != _NOT_INITIALIZED:
                self._devices = [] if code else list(map(self._uuid, range(count.value)))
        return self._devices

    def has_context(self, ordinal: int) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        state = ctypes.byref(flags), ctypes.byref(active)
        is_forked = self._call(
            "cuDevicePrimaryCtxGetState", ordinal, *state, allowed=(_NOT_INITIALIZED,)
        )
        return bool(active.value and not is_forked)

    def current(self) -> int | None:
        """This thread's device, if it has a context."""
        ordinal = ctypes.c_int()
        failed = not self._driver or self._driver.cuCtxGetDevice(ctypes.byref(ordinal))
        return None if failed else ordinal.value

    def fault(self) -> str:
        """The error that has broken CUDA in this process, or "". This waits for no kernel."""
        if not (driver := self._driver):
            return ""
        sizes = [ctypes.byref(ctypes.c_size_t())] * 2  # so that the meter works out no figure
        code = driver.cuMemGetInfo_v2(*sizes)
        if code == _NO_CURRENT_CONTEXT and self._borrow_context():  # only other threads use CUDA
            driver.cuCtxSetCurrent(self._context)
            code = driver.cuMemGetInfo_v2(*sizes)
            driver.cuCtxSetCurrent(None)
        return _FAULTS.get(code, "")

    def _borrow_context(self) -> bool:
        """Retain a context that the process has already, for `fault`. False if it has none."""
        with contextlib.suppress(CudaError):
            for ordinal in range(len(self._devices or [])):
                if not self._context and self.has_context(ordinal):
                    self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), ordinal)
        return bool(self._context)

    def total_bytes(self, ordinal: int) -> int:
        total = ctypes.c_size_t()
        self.devices()  # which finds the driver
        self._call("cuDeviceTotalMem_v2", ctypes.byref(total), ordinal)
        return total.value

    def _uuid(self, ordinal: int) -> str:
        digits = self.digits(ordinal)
        return self.known_as.get(digits, f"GPU-{digits}")

    def digits(self, ordinal: int, of_card: bool = False) -> str:
        """A device's UUID without its prefix. With `of_card`, a MIG slice gives its card's."""
        raw = ctypes.create_string_buffer(16)
        of_slice = hasattr(self._driver, "cuDeviceGetUuid_v2") and not of_card
        self._call("cuDeviceGetUuid_v2" if of_slice else "cuDeviceGetUuid", raw, ordinal)
        text = raw.raw.hex()
        return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"

    def _call(self, name: str, *arguments: object, allowed: tuple[int, ...] = ()) -> int:
        code: int = getattr(self._driver, name)(*arguments)
        if code and code not in allowed:
            raise CudaError(f"{name} gave error {code}")
        return code


def library_of(entry: object) -> str:
    """The path of the library that has this function."""
    place = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the path
    ctypes.CDLL("libdl.so.2").dladdr(ctypes.cast(entry, ctypes.c_void_p), place)  # type: ignore[arg-type]
    return os.path.abspath(os.fsdecode(place[0] or b""))


def _print_devices() -> None:
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return
    print(library_of(driver.cuDriverGetVersion))  # which no meter stands in for
    with contextlib.suppress(OSError, AttributeError):
        print(library_of(ctypes.CDLL(NVML).nvmlShutdown))
    error = driver.cuInit(0)
    if error not in (0, _STUB_LIBRARY, _NO_DEVICE):
        sys.exit(f"CUDA does not start (error {error})")
    cuda = Cuda()
    try:
        ordinals = range(len(cuda.devices() or []))
        devices = [(cuda.digits(n), cuda.digits(n, of_card=True)) for n in ordinals]
    except CudaError as failure:
        sys.exit(f"CUDA cannot list the cards ({failure})")
    lines = [
        f"{'GPU' if own == card else 'MIG'}-{own} {number} GPU-{card}"
        for number, (own, card) in enumerate(devices)
    ]
    if any(own != card for own, card in devices) and "CUDA_VISIBLE_DEVICES" not in os.environ:
        lines = _listed_by_nvml() or lines
    print(*lines, sep="\n")


def _listed_by_nvml() -> list[str]:
    """The devices' lines by NVML, or none without MIG. CUDA sees one slice, and hides the rest."""
    try:
        nvml = ctypes.CDLL(NVML)
    except OSError:
        return []

    def answer(call: str, kind: type[Any], *arguments: object) -> Any:
        found = kind()
        return None if getattr(nvml, call)(*arguments, ctypes.byref(found)) else found

    def count(call: str, *arguments: object) -> int:
        found = answer(call, ctypes.c_uint, *arguments)
        return found.value if found else 0

    def uuid_of(handle: object) -> str:
        text = ctypes.create_string_buffer(96)
        nvml.nvmlDeviceGetUUID(handle, text, len(text))
        return text.value.decode()

    lines = []
    nvml.nvmlInit_v2()
    for number in range(count("nvmlDeviceGetCount_v2")):
        if not (card := answer("nvmlDeviceGetHandleByIndex_v2", ctypes.c_void_p, number)):
            continue
        mode, devices = ctypes.c_uint(), [card]
        nvml.nvmlDeviceGetMigMode(card, ctypes.byref(mode), ctypes.byref(ctypes.c_uint()))
        if mode.value:
            devices = [
                answer("nvmlDeviceGetMigDeviceHandleByIndex", ctypes.c_void_p, card, n)
                for n in range(count("nvmlDeviceGetMaxMigDeviceCount", card))
            ]
        lines += [f"{uuid_of(device)} {number} {uuid_of(card)}" for device in devices if device]
    return lines if any(line.startswith("MIG-") for line in lines) else []


if __name__ == "__main__":
    _print_devices()
