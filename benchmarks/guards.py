"""Inside a benchmark's suite: each guard gives the ordinals of the cards to use."""

import contextlib
import fcntl
import functools
import math
import os
import time

import rawcuda
from suitekit import SIGNALS, say

CARDS = int(os.environ.get("BENCH_CARDS", "1"))


@contextlib.contextmanager
def unguarded(gib, gpus):
    yield range(gpus)


@contextlib.contextmanager
def flock(gib, gpus):
    """A free card if there is one. Else it waits for its own, or for all of them in order."""
    with contextlib.ExitStack() as stack:
        locks = [stack.enter_context((SIGNALS / f"lock{n}").open("w")) for n in range(CARDS)]
        for card in range(CARDS) if gpus == 1 else ():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(locks[card], fcntl.LOCK_EX | fcntl.LOCK_NB)
                cards = [card]
                break
        else:
            cards = [os.getpid() % CARDS] if gpus == 1 else range(gpus)
            for card in cards:
                fcntl.flock(locks[card], fcntl.LOCK_EX)
        yield cards


@functools.cache
def _pool():
    import reslock

    cards = list(reslock.detect_gpu_vram_mb())
    pool = reslock.ResourcePool(SIGNALS / "reslock.json")
    pool.set_resources(dict.fromkeys(cards, int(os.environ["BENCH_RESLOCK_MIB"])))
    return pool, [reslock.parse_gpu_vram_key(key) for key in cards]


@contextlib.contextmanager
def reslock(gib, gpus):
    pool, uuids = _pool()
    with pool.acquire(
        vram_mb_each=math.ceil(gib * 512) * 2, num_gpus=gpus, poll_interval=0.02
    ) as lease:
        yield [uuids.index(uuid) for uuid in lease.gpu_uuids]


GUARD = {"flock": flock, "reslock": reslock}.get(os.environ.get("BENCH_GUARD"), unguarded)


@contextlib.contextmanager
def hold(gib, cards, seconds):
    with contextlib.ExitStack() as stack:
        say("moments", time.monotonic())
        for card in cards:
            stack.enter_context(rawcuda.hold(gib, card))
        time.sleep(seconds)
        say("moments", time.monotonic())
        yield


def work(gib, gpus, seconds):
    with GUARD(gib, gpus) as cards, hold(gib, cards, seconds):
        pass
