"""Starts the process that the selftest measures (subject.py), and sends it commands."""

import contextlib
import json
import select
import subprocess
import sys
from typing import Any

from leased.client.cli.selftest import subject
from leased.errors import BY_NAME, NoDriver

PATIENCE_SECONDS = 120.0  # PyTorch loads slowly from a cold disk


class Child:
    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", f"from {subject.__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
        )
        self.pid: int = self._process.pid

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        """End the child by closing its input. If killed, its memory would linger into the next check."""
        with self._process:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if error else PATIENCE_SECONDS)
            self.kill()

    def kill(self) -> None:
        self._process.kill()

    def ask(self, *call: object, extra_seconds: float = 0.0) -> Any:
        """Call one of `Subject`'s methods in the child. Returns its result, or raises its error."""
        self._process.stdin.write(json.dumps(call).encode() + b"\n")
        if not select.select([self._process.stdout], [], [], PATIENCE_SECONDS + extra_seconds)[0]:
            raise NoDriver(f"CUDA hangs (in {call[0]}). See whether `nvidia-smi` hangs too.")
        error, value = json.loads(self._process.stdout.readline() or '["crash", "it crashed"]')
        if error == "MemoryError":
            raise MemoryError(value)
        if error in BY_NAME:
            raise BY_NAME[error](value)
        if error:
            raise NoDriver(f"CUDA does not work here ({call[0]}: {value}): see `leasectl doctor`")
        return value
