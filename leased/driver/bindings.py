"""NVIDIA's `pynvml`, loaded by its path: PyPI's `pynvml` up to 11.x has a module of the same name."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import sys
from typing import Any

from leased.errors import NoDriver


@functools.cache
def load() -> Any:
    path = importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
    spec: Any = importlib.util.spec_from_file_location("pynvml", str(path))
    module = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        module.nvmlMemory_v2  # noqa: B018
    except (OSError, AttributeError):
        raise NoDriver(
            f"another package has replaced or removed {path}. Mend it with: "
            "pip install --force-reinstall nvidia-ml-py"
        ) from None
    # Inside a lease, NVML shows only the job's view. Leave that, to see other jobs too.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libnvidia-ml.so.1").leased_view_end()
    return module
