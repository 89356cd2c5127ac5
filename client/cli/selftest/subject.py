"""The process that the selftest measures. It needs only the driver, or PyTorch for the cap.

It obeys one JSON list on each line of its input, and answers each with a line.
"""

import ctypes
import json
import os
import sys
import time
from typing import Any

from leased.client.block import hello_for, holding
from leased.client.compat.torch import Allocator
from leased.client.cuda import LIBRARY, OUT_OF_MEMORY, Cuda
from leased.errors import LeasedError
from leased.protocol import Demand
from leased.terms import TOLERANCE_BYTES

PROJECT = "leased-selftest"


class Subject:
    """The commands that `Child.ask` can send."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL(LIBRARY)
        self._pointer = ctypes.c_void_p()

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            raise (MemoryError if code == OUT_OF_MEMORY else OSError)(f"{name} gave error {code}")

    def start_cuda(self) -> None:
        self._call("cuInit", 0)

    def open_context(self) -> None:
        context = ctypes.c_void_p()
        self.start_cuda()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def allocate(self, size_bytes: int) -> None:
        self._call("cuMemAlloc_v2", ctypes.byref(self._pointer), ctypes.c_size_t(size_bytes))

    def free(self) -> None:
        self._call("cuMemFree_v2", self._pointer)

    def hold(self, size_bytes: int, seconds: float) -> None:
        self.allocate(size_bytes)
        time.sleep(seconds)
        self.free()

    def compete(self, size_bytes: int, lease_bytes: int, seconds: float, timeout: float) -> float:
        """Take a lease, and hold memory under it. Returns how long the lease was waited for."""
        demand = Demand(memory_bytes=lease_bytes)
        with holding("selftest: competing job", demand, timeout, hello_for(PROJECT)) as block:
            block.outcome = "unused"
            self.open_context()
            self.hold(size_bytes, seconds)
        return block.lease.waited_seconds

    def load_pytorch(self) -> str:
        """Import PyTorch. Returns its version, or "" if it is missing or has no CUDA."""
        try:
            self._torch: Any = __import__("torch")
        except Exception:
            return ""
        return str(self._torch.__version__) if self._torch.cuda.is_available() else ""

    def use_pytorch(self) -> int:
        """Load the usual kernels, which a context grows by. Returns what PyTorch has reserved."""
        matrix = self._torch.ones(64, 64, device="cuda", requires_grad=True)
        (matrix @ matrix).sum().backward()
        self._torch.cuda.synchronize()
        return int(self._torch.cuda.memory_reserved())

    def fits_under_cap(self, cap_bytes: int, size_bytes: int) -> bool:
        self._torch.cuda.empty_cache()
        Allocator(Cuda()).cap({0: self._torch.cuda.memory_reserved() + cap_bytes + TOLERANCE_BYTES})
        try:
            self._torch.empty(size_bytes, dtype=self._torch.uint8, device="cuda")
        except self._torch.cuda.OutOfMemoryError:
            return False
        return True


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries may print
    subject = Subject()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = ["", getattr(subject, name)(*arguments)]
        except Exception as error:
            known = isinstance(error, LeasedError | MemoryError)
            answer = [type(error).__name__, str(error) if known else repr(error)]
        answers.write(json.dumps(answer) + "\n")
