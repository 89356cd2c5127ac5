"""The meter's check, in a process of its own, since a fault in it must not reach a job.

Its arguments are a way, the driver's path, "card" or "", and the paths of CUDA runtimes. The way is
`plain`, without the meter, which prints the runtimes that work; `first`, with the meter loaded before
the driver; or `late`, with it loaded after. It exits with what is wrong.
"""

import ctypes
import itertools
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

from leased.client import cuda
from leased.client.cuda import OUT_OF_MEMORY
from leased.client.meter import install
from leased.client.meter.check import INCONCLUSIVE
from leased.client.meter.page import Page, Refuser
from leased.protocol import Allowance
from leased.units import MAX_BYTES, MIB

# CUDA writes a version as 1000 x major + 10 x minor.
OLDEST_CUDA = 12000  # the first with cuGetProcAddress_v2
OLDEST_ENTRY = 11030  # the first with cuGetProcAddress
_MINORS = 20  # more than any major version has had
SIZE_BYTES = 16 * MIB  # of a trial allocation: whole pages, and small enough for a busy card
_COUNTED = (
    "cuGetProcAddress cuInit cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease "
    "cuDevicePrimaryCtxReset "
    "cuCtxDestroy cuMemGetInfo cuMemAlloc cuMemAllocPitch cuMemFree cuMemFreeAsync cuMemAllocAsync "
    "cuMemAllocFromPoolAsync cuMemPoolCreate cuMemPoolTrimTo cuMemPoolDestroy cuMemCreate "
    "cuMemRelease cuMemRetainAllocationHandle cuMemMap cuMemUnmap"
)


def check_entries(driver: Any, meter_path: str) -> int:
    """Check that every version of each counted call is the meter's. Returns how many there are."""
    newest = ctypes.c_int()
    driver.cuDriverGetVersion(byref(newest))
    if newest.value < OLDEST_CUDA:
        sys.exit(f"the driver is for CUDA {newest.value // 1000}, and the meter needs 12")
    versions = [v for v in range(OLDEST_ENTRY, newest.value + 1, 10) if v % 1000 < 10 * _MINORS]
    absent = _entry(driver, "cuNoSuchCall", newest.value, 0)
    count = 0
    # The default stream is unsaid, legacy, or for each thread.
    for name, version, stream in itertools.product(_COUNTED.split(), versions, range(3)):
        if (entry := _entry(driver, name, version, stream)) not in (None, absent):
            if cuda.library_of(entry) != meter_path:
                sys.exit(f"the meter does not know the driver's {name} for version {version}")
            count += 1
    return count


def _entry(driver: Any, name: str, version: int, stream: int) -> int | None:
    entry = c_void_p()
    driver.cuGetProcAddress_v2(name.encode(), byref(entry), version, c_uint64(stream), None)
    return entry.value


def _open_context(driver: Any) -> int:
    context = c_void_p()
    error = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    return int(error or driver.cuCtxSetCurrent(context))


def _runtime_call(path: str, name: str) -> Any:
    """Find a runtime's function as the loader would for the suite: anything preloaded comes first."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(path), name)


def _starts(runtime: str) -> bool:
    """Whether a runtime starts. It checks the driver's integrity then, and might reject the meter."""
    try:
        return not _runtime_call(runtime, "cudaGetDeviceCount")(byref(ctypes.c_int()))
    except OSError:
        return False


def _check_memory(page: Page, card: str, allocate: Any, free: Any, route: str) -> None:
    """Check that an allocation is counted, refused above a cap, and given back when freed."""
    page.begin_test()
    page.allow([Allowance(card=card, limit_bytes=MAX_BYTES)])
    before = page.read()[card].data_bytes
    pointer = c_void_p()
    if error := allocate(byref(pointer), c_size_t(SIZE_BYTES)):
        is_full = page.read()[card].refused_by == Refuser.DRIVER
        sys.exit(INCONCLUSIVE if is_full else f"an allocation through {route} gives error {error}")
    if (held := page.read()[card].data_bytes) < before + SIZE_BYTES:
        sys.exit(f"an allocation through {route} is not counted")
    page.cap(card, held)
    if allocate(byref(c_void_p()), c_size_t(SIZE_BYTES)) != OUT_OF_MEMORY:
        sys.exit(f"an allocation through {route} is not refused")
    if free(pointer) or page.read()[card].data_bytes > held - SIZE_BYTES:
        sys.exit(f"memory that is freed through {route} stays counted")


def _check(files: install.Files, has_card: bool, runtimes: list[str]) -> None:
    meter, driver = install.load(files), ctypes.CDLL(cuda.LIBRARY)
    check_entries(driver, cuda.library_of(meter.leased_meter_use_page))
    if failed := next((runtime for runtime in runtimes if not _starts(runtime)), None):
        sys.exit(f"{failed} does not start")
    if not has_card:
        return
    if error := _open_context(driver):
        sys.exit(INCONCLUSIVE if error == OUT_OF_MEMORY else f"a context gives error {error}")
    card = (cuda.Cuda().devices() or [""])[0]
    page = Page(files, {card: 0})
    page.guard(socket="", key="", absence_seconds=0, silence_seconds=0)
    _check_memory(page, card, driver.cuMemAlloc_v2, driver.cuMemFree_v2, "the driver")
    for runtime in runtimes:
        allocate, free = _runtime_call(runtime, "cudaMalloc"), _runtime_call(runtime, "cudaFree")
        _check_memory(page, card, allocate, free, runtime)


def main(way: str, driver_path: str, card: str, *runtimes: str) -> None:
    if way == "plain":
        driver = ctypes.CDLL(driver_path)
        sys.stdout.writelines(f"{runtime}\n" for runtime in runtimes if _starts(runtime))
        sys.exit(INCONCLUSIVE if card and _open_context(driver) else 0)
    if way == "late":
        ctypes.CDLL(driver_path)
    try:
        files = install.write(driver_path)
        try:
            _check(files, bool(card), list(runtimes))
        finally:
            install.remove(files)
    except install.Unmetered:  # no fault of the driver's, and the tenant will meet it too
        sys.exit(INCONCLUSIVE)


if __name__ == "__main__":
    main(*sys.argv[1:])
