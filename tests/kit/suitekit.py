"""For the suites that the tests write and run. Everything waits on conditions."""

import atexit
import contextlib
import gc
import json
import os
import socket
import sys
import time
from pathlib import Path

SIGNALS = Path(os.environ["KIT_SIGNALS"])
SOCKET = os.environ.get("LEASED_SOCKET")

_KEPT = contextlib.ExitStack()
atexit.register(_KEPT.close)

if threshold := os.environ.get("KIT_GC_THRESHOLD"):
    gc.set_threshold(int(threshold))
    atexit.register(lambda: "torch" in sys.modules and gc.freeze())  # so that it exits faster


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def say(name, value=""):
    with (SIGNALS / name).open("a") as file:
        file.write(f"{value}\n")


def said(name):
    path = SIGNALS / name
    return path.read_text().splitlines() if path.exists() else []


def hear(name):
    until(lambda: said(name))


def meet(name, parties):
    say(name)
    until(lambda: len(said(name)) >= parties)


def status(path=None):
    """Asking makes the daemon sample the cards, so it has seen whatever is held now."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path or SOCKET))
        connection.sendall(b'{"status": {}}\n')
        with connection.makefile() as lines:
            return json.loads(lines.readline())["status"]


def tensor(gib, device=0):
    import torch

    try:
        return torch.ones(int(gib * 2**30), dtype=torch.uint8, device=f"cuda:{device}")
    except torch.OutOfMemoryError:
        if torch.cuda.mem_get_info(device)[0] < gib * 2**30:  # the card lacks it, whatever the cap
            say("refused")
        raise


@contextlib.contextmanager
def raw(gib, device=0):
    """Memory without PyTorch."""
    import rawcuda

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(rawcuda.hold(gib, device))
        except MemoryError:
            say("refused")
            raise
        yield


def use(gib, device=0):
    with raw(gib, device):
        pass


def keep(gib, device=0):
    """Memory without PyTorch, until the process ends."""
    _KEPT.enter_context(raw(gib, device))
