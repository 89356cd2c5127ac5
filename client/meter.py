"""What this process can tell of its own GPU memory, and handing back what a test has left."""

import contextlib
import gc
import os
from collections import Counter
from collections.abc import Collection, Mapping

from leased.client.compat.torch import Allocator, Counters
from leased.client.cuda import Cuda, CudaError
from leased.protocol import Activity, Held
from leased.terms import TOLERANCE_BYTES
from leased.units import MIB

# Less than this is not worth a garbage collection or a trip to the driver.
SMALL_BYTES = 32 * MIB
WORKSPACE_BYTES = 32 * MIB

Bytes = Mapping[str, int]  # by card


class Meter:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.allocator = Allocator(cuda)
        self._start: dict[str, Counters] = {}
        self._children_at_start: tuple[bool, object] = False, None
        self._collected_at_bytes = 0
        self._counts = self._is_as_found = False
        self._workspace_bytes = 0
        self.fault = ""  # what has broken CUDA in this process
        self.is_blind = False  # the driver has failed to say what the process holds

    def _devices(self) -> list[str] | None:
        try:
            return self._cuda.devices()
        except CudaError:
            self.is_blind = True
            return []

    def _has_context(self, ordinal: int, uuid: str) -> bool:
        try:
            return self._cuda.has_context(ordinal)
        except CudaError:
            self.is_blind = True
            return uuid in self._start

    def now(self) -> dict[str, Counters]:
        """For each card on which the process has a context."""
        found: dict[str, Counters] = {}
        self._counts = started = self.allocator.is_started
        for ordinal, uuid in enumerate(self._devices() or []):
            if self._has_context(ordinal, uuid):
                counters = self.allocator.counters(ordinal) if started else None
                self._counts &= counters is not None
                found[uuid] = counters or Counters()
        return found

    def held(self) -> list[Held]:
        return [_held(uuid, counters) for uuid, counters in self.now().items()]

    def begin(self, workspace_bytes: int = 0) -> None:
        self.is_blind, self._workspace_bytes = bool(self.fault), workspace_bytes
        self.allocator.refusals.clear()
        self.allocator.looks = 0
        self._start = self.now()
        self._children_at_start = _children()
        if self._counts:
            for ordinal, uuid in enumerate(self._devices() or []):
                if uuid in self._start:
                    self.allocator.reset_peak(ordinal)

    def cap(self, ordinals: Collection[int], memory_bytes: int, fixtures: Bytes) -> None:
        """Let PyTorch have the lease on its cards, on top of what is there and is not the test's."""
        devices = self._devices() or [""] * (max(ordinals, default=-1) + 1)
        limits = []
        for ordinal, uuid in enumerate(devices):
            start = self._start.get(uuid, Counters())
            limit = start.reserved
            if ordinal in ordinals:
                kept = max(start.reserved - start.cache - fixtures.get(uuid, 0), 0)
                limit = kept + memory_bytes + TOLERANCE_BYTES + self._workspace_bytes
            limits.append(limit)
        self.allocator.limit(limits)

    @property
    def is_idle(self) -> bool:
        """Nothing can have touched a GPU since `begin`."""
        return self._devices() is None and not self.had_children()

    def had_children(self) -> bool:
        children = _children()
        return children[0] or children != self._children_at_start

    def is_as_found(self) -> bool:
        """Whether the last `activity` showed no child, no new context, and nothing left behind."""
        return self._is_as_found

    def activity(self, fixtures: Bytes, fixture_bytes: int = 0) -> Activity:
        """`fixtures` is what the test's own held when it began."""
        living, mark = children = _children()
        had_children = living or children != self._children_at_start
        self._is_as_found = not had_children
        if self._devices() is None and not had_children:
            return Activity(idle=True)
        held = []
        for uuid, end in self.now().items():
            start = self._start.get(uuid, Counters())
            is_same = end.reserved - end.cache == start.reserved - start.cache
            self._is_as_found &= is_same and uuid in self._start
            gain = end.peak_reserved - start.reserved + start.cache
            gain = max(gain, end.peak_allocated - start.allocated)
            moved = end.allocations != start.allocations or end.peak_allocated > start.allocated
            peak = gain * moved - self._workspaces(start, end) + fixtures.get(uuid, 0)
            held.append(_held(uuid, end, peak))
        return Activity(
            held=held,
            same_children=living and mark == self._children_at_start[1],
            children=had_children,
            allocator=self._counts,
            fixture_bytes=fixture_bytes,
        )

    def _workspaces(self, start: Counters, end: Counters) -> int:
        """cuBLAS's stay for the life of the process, so they are its cost and not the test's."""
        count, rest = divmod(max(end.allocated - start.allocated, 0), WORKSPACE_BYTES)
        size = count * WORKSPACE_BYTES
        return size * (size <= self._workspace_bytes and rest < WORKSPACE_BYTES / 8)

    def allocated_peak(self, fixtures: Bytes) -> int:
        """As `torch.cuda.max_memory_allocated()` would say, if the test ran by itself."""
        peaks = [0]
        for uuid, end in self.now().items():
            start = self._start.get(uuid, Counters())
            gain = end.peak_allocated - start.allocated - self._workspaces(start, end)
            peaks.append(gain + fixtures.get(uuid, 0))
        return max(peaks)

    def in_use(self) -> Counter[str]:
        """What PyTorch cannot hand back. Only trying tells a graph's pool from its cache."""
        self.free_cache()
        return Counter({uuid: c.allocated + c.stuck for uuid, c in self.now().items()})

    def has_faulted(self) -> bool:
        if not self.fault and self._devices() and (fault := self._cuda.fault()):
            self.fault, self.is_blind = fault, True
        return bool(self.fault)

    def hand_back(self, fixture_bytes: int = 0, thorough: bool = False) -> None:
        """Free garbage and PyTorch's cache, where they are large or if `thorough`."""
        now = self.now()
        if not now:
            return
        unexplained = _in_use(now) - fixture_bytes
        self._collected_at_bytes = min(self._collected_at_bytes, unexplained)
        has_grown = unexplained - self._collected_at_bytes > SMALL_BYTES
        if (thorough or has_grown) and not self.has_faulted():  # or freeing may abort the process
            gc.collect()
            now = self.now()
            self._collected_at_bytes = _in_use(now) - fixture_bytes
        self.free_cache(thorough, now)
        self.has_faulted()

    def free_cache(self, thorough: bool = False, now: dict[str, Counters] | None = None) -> None:
        if thorough or any(c.cache + c.stuck > SMALL_BYTES for c in (now or self.now()).values()):
            with contextlib.suppress(CudaError):
                self.allocator.empty_cache()


def _in_use(counters: dict[str, Counters]) -> int:
    return sum(card.allocated + card.stuck for card in counters.values())


def _held(uuid: str, counters: Counters, peak_bytes: int = 0) -> Held:
    reserved, cache = counters.reserved, counters.cache
    return Held(
        card=uuid, context=True, allocator_bytes=reserved, cache_bytes=cache, peak_bytes=peak_bytes
    )


def _children() -> tuple[bool, object]:
    """Whether there is a child now, and a mark that changes whenever one has been waited for."""
    import resource  # not on Windows, where the plugin loads and does nothing

    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        living = True
    except ChildProcessError:
        living = False
    return living, resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
