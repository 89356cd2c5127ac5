"""Which cuMemAlloc has one of NVIDIA's libraries stored: the meter's, or the driver's?

Its arguments are the driver's path, `first` or `late` as for the meter's probe, the library, and a call
that starts it. The call fails without a card, but only after the library has asked for its entries.
"""

import ctypes
import json
import os
import sys

from leased.client.meter import install


def address(library, name):
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


def writable_bytes(path):
    """The library's variables. Those that start as zeros follow its file, in a mapping with no name."""
    found, follows = b"", False
    with open("/proc/self/maps") as maps:
        for span, rights, *_, name in map(str.split, maps.read().splitlines()):
            is_own = name == path or (follows and name == "0")
            if is_own and "w" in rights:
                start, end = (int(edge, 16) for edge in span.split("-"))
                found += ctypes.string_at(start, end - start)
            follows = name == path
    return found


def main(driver_path, way, path, call):
    files = install.write(driver_path)
    try:
        if way == "first":
            ctypes.CDLL(os.path.join(files.folder, "libcuda.so.1"))
        theirs = address(ctypes.CDLL(driver_path), "cuMemAlloc_v2")
        ours = address(install.load(files), "cuMemAlloc_v2")
        getattr(ctypes.CDLL(path), call)(ctypes.byref(ctypes.c_void_p()))
    finally:
        install.remove(files)
    stored = writable_bytes(os.path.realpath(path))
    entries = {"meter": ours, "driver": theirs}
    print(json.dumps([who for who, at in entries.items() if at.to_bytes(8, "little") in stored]))


main(*sys.argv[1:])
