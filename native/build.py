"""Compile the meter. It needs no CUDA header or library, only a C compiler for the target.

setup.py uses Zig's, which pip installs, so that a user's machine needs none. The tests also use `cc`.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.c"))
VIEW = Path(__file__).parent / "view" / "view.c"
MACHINES = ("x86_64", "aarch64")
# A tenant writes the real driver's path over this name of the meter's dependency.
DRIVER_PLACEHOLDER = "DRIVER-NEEDED@".ljust(1000, "_")
_FLAGS = (
    "-shared", "-fPIC", "-O2", "-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden",
    "-Wl,--no-as-needed",
)  # fmt: skip


def zig_for(machine: str) -> list[str]:
    """The command for Zig's C compiler, whose output runs on glibc 2.17 and later."""
    return [sys.executable, "-m", "ziglang", "cc", "-s", "-target", f"{machine}-linux-gnu.2.17"]


def build(folder: Path, machine: str, compiler: Sequence[str]) -> None:
    """Write the meter, a library that stands for it under the name libcuda.so, and the view."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # There may be no home folder for Zig's cache.
        environment = {"ZIG_GLOBAL_CACHE_DIR": name, "ZIG_LOCAL_CACHE_DIR": name, **os.environ}

        def link(soname: str, *inputs: Path | str) -> Path:
            output = scratch / f"lib{len(list(scratch.glob('*.so')))}.so"
            command = [*compiler, *_FLAGS, f"-Wl,-soname,{soname}", *inputs, "-o", output]
            subprocess.run(command, check=True, env=environment)
            return output

        empty = scratch / "empty.c"
        empty.write_text("int leased_nothing;\n")
        options = "-Wl,-Bsymbolic", "-Wl,-z,nodelete", "-ldl", "-lpthread"
        real = link(DRIVER_PLACEHOLDER, empty)
        meter = link("libcuda.so.1", *SOURCES, real, *options)
        view = link("libnvidia-ml.so.1", VIEW, real, *options)
        (folder / f"view-{machine}.bin").write_bytes(view.read_bytes())
        (folder / f"meter-{machine}.bin").write_bytes(meter.read_bytes())
        (folder / f"alias-{machine}.bin").write_bytes(link("libcuda.so", empty, meter).read_bytes())
