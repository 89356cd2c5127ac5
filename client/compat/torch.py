"""PyTorch's allocator, if the suite loads it. This never imports torch or starts CUDA."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from leased.client.compat import Feature, probe
from leased.client.cuda import Cuda, CudaError
from leased.units import MIB

# PyTorch trims its cache only under a cap. This one refuses nothing that a card could hold.
_NEARLY_ALL = 0.999999
# A cache below this is never trimmed. That would slow a small test, and free next to nothing.
_LEAST_CACHE_BYTES = 256 * MIB
_ROUNDING = 1e-8  # PyTorch stores a fraction as bytes, so it reads back slightly changed
_THRESHOLD = "garbage_collection_threshold"


@functools.cache
def _is_usable() -> bool:
    """Whether the loaded PyTorch is a real build with CUDA, and has the private names used here."""
    if not isinstance(getattr(sys.modules.get("torch.version"), "cuda", None), str):
        return False
    names = (
        "_cuda_memoryStats _cuda_resetPeakMemoryStats _cuda_emptyCache _cuda_setMemoryFraction "
        "_cuda_getAllocatorBackend _cuda_getDevice _cuda_maybeExchangeDevice"
    )
    probe(Feature.ALLOCATOR, "PyTorch", sys.modules.get("torch._C"), *names.split())
    names = "_initialized _lazy_call CUDAGraph.capture_begin"
    return probe(Feature.ALLOCATOR, "PyTorch", sys.modules["torch.cuda"], *names.split())


class Counters(NamedTuple):
    """The allocator's statistics for one card. All but the last three are bytes."""

    reserved: int = 0
    allocated: int = 0
    cache: int = 0  # reserved, and free to be handed back
    stuck: int = 0  # not allocated, yet kept through `empty_cache`: a CUDA graph's pool, above all
    peak_reserved: int = 0
    peak_allocated: int = 0
    allocations: int = 0
    retries: int = 0  # allocations that it tried again, having emptied its cache
    refusals: int = 0  # allocations that raised an out-of-memory error


NO_COUNTERS = Counters()


class Allocator:
    """Reads, caps and trims PyTorch's allocator. Settings wait until PyTorch has started CUDA."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._stuck: dict[int, int] = {}
        # What is wanted. Cards go by their ordinals.
        self._caps: Mapping[int, int] = {}
        self._trimmed: set[int] = set()
        self._cache_bytes = 0
        # What is set: the suite's own value, and the last that leased wrote.
        self._fractions: dict[int, tuple[float, float]] = {}
        self._suite_settings = self._last_settings = ""
        self._watcher = _ImportWatcher("torch.cuda", self._attach)
        self._detach: Callable[[], None] = self._watcher.remove

    @property
    def is_started(self) -> bool:
        module = sys.modules.get("torch.cuda")
        return getattr(module, "_initialized", False) is True and _is_usable()

    def install(self) -> None:
        """Hook into PyTorch now, or as soon as the suite imports it."""
        if "torch.cuda" in sys.modules:
            self._attach()
        else:
            sys.meta_path.insert(0, self._watcher)

    def uninstall(self) -> None:
        self._trimmed, self._cache_bytes = set(), 0
        self.cap({})
        self._detach()

    def counters(self, ordinal: int) -> Counters:
        """Read a card's counters. All are 0 if PyTorch does not count, as under another allocator."""
        try:
            stats = self.is_started and sys.modules["torch._C"]._cuda_memoryStats(ordinal)
        except (RuntimeError, ValueError):
            stats = None
        if not stats:
            return NO_COUNTERS
        reserved, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        pinned = allocated["current"] + stats["inactive_split_bytes"]["all"]["current"]
        spare = max(reserved["current"] - pinned, 0)
        stuck = min(self._stuck.get(ordinal, 0), spare)
        return Counters(
            reserved=reserved["current"],
            allocated=allocated["current"],
            cache=spare - stuck,
            stuck=stuck,
            peak_reserved=reserved["peak"],
            peak_allocated=allocated["peak"],
            allocations=stats["allocation"]["all"]["allocated"],
            retries=stats["num_alloc_retries"],
            refusals=stats["num_ooms"],
        )

    def reset_peak(self, ordinal: int) -> None:
        if self.is_started:
            with contextlib.suppress(RuntimeError):  # after a fault
                sys.modules["torch._C"]._cuda_resetPeakMemoryStats(ordinal)

    def empty_cache(self) -> None:
        """Free the cache, and remember what survives that as stuck."""
        if self.is_started:
            with contextlib.suppress(RuntimeError):  # after a fault
                sys.modules["torch._C"]._cuda_emptyCache()
            for ordinal in range(len(self._cuda.devices() or [])):
                if self._cuda.has_context(ordinal):
                    counters = self.counters(ordinal)
                    self._stuck[ordinal] = counters.cache + counters.stuck

    def cap(self, bytes_by_ordinal: Mapping[int, int]) -> None:
        """Cap these cards, and no others. Without the meter, nothing else holds a process."""
        self._caps = bytes_by_ordinal
        self._apply()

    def trim_cache(self, ordinals: Collection[int], above_bytes: int) -> None:
        """Have PyTorch free its cache before it allocates, once it has reserved this much."""
        self._trimmed.update(ordinals)
        self._cache_bytes = max(above_bytes, _LEAST_CACHE_BYTES)
        self._apply()

    def _apply(self, is_starting: bool = False) -> None:
        """Give PyTorch the caps and the threshold that are wanted."""
        if not (is_starting or self.is_started):
            return
        native = sys.modules["torch._C"]
        is_native = native._cuda_getAllocatorBackend() == "native"
        # Some allocators have no cap, and an error here would keep CUDA from starting.
        with contextlib.suppress(CudaError, RuntimeError, ValueError, AttributeError):
            for ordinal in {*self._caps, *self._fractions, *(self._trimmed if is_native else ())}:
                fraction = _NEARLY_ALL if ordinal in self._trimmed else 1.0
                if ordinal in self._caps:
                    fraction = self._caps[ordinal] / self._cuda.total_bytes(ordinal)
                self._set_fraction(native, ordinal, fraction)
            if is_native and (self._trimmed or self._last_settings):
                self._set_threshold(native, self._cache_bytes / self._cuda.total_bytes(0))

    def _set_fraction(self, native: Any, ordinal: int, fraction: float) -> None:
        """Cap a card at a fraction of its memory, unless the suite has set a lower one."""
        suites, last = self._fractions.get(ordinal, (1.0, 1.0))
        # Old versions cannot be asked for the current fraction.
        found = getattr(native, "_cuda_getMemoryFraction", lambda ordinal: last)(ordinal) or 1.0
        if abs(found - last) >= _ROUNDING:  # the suite has changed it
            suites = min(found, 1.0)
        wanted = min(fraction, suites)
        self._fractions[ordinal] = suites, wanted
        if abs(found - wanted) >= _ROUNDING:
            current = native._cuda_getDevice()  # which old versions and other backends change
            native._cuda_setMemoryFraction(wanted, ordinal)
            native._cuda_maybeExchangeDevice(current)

    def _set_threshold(self, native: Any, share: float) -> None:
        """Have the cache trimmed above this share of a card, unless the suite has set its own.

        The suite's other settings are passed again, or they would be reset.
        """
        last = self._last_settings
        variable = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        found = getattr(native, "_accelerator_getAllocatorSettings", lambda: last or variable)()
        if not last or found != last:  # they are not the ones that leased wrote
            self._suite_settings = found or ""
        suites = self._suite_settings
        ours = f"{_THRESHOLD}:{share:.6f}" if share and _THRESHOLD not in suites else ""
        self._last_settings = ",".join(filter(None, [suites, ours]))
        if self._last_settings != (found or ""):
            setter = getattr(native, "_accelerator_setAllocatorSettings", None)
            setter = setter or native._cuda_cudaCachingAllocator_set_allocator_settings
            setter(self._last_settings)

    def _attach(self) -> None:
        """Have the settings applied as CUDA starts, and trimming stopped by a graph's capture."""
        if not _is_usable():
            return
        cuda: Any = sys.modules["torch.cuda"]
        original = cuda.CUDAGraph.capture_begin

        @functools.wraps(original)
        def capture_begin(*arguments: Any, **keywords: Any) -> Any:
            self._cache_bytes = 0  # for the rest of the test, since a free would spoil the capture
            self._apply()
            return original(*arguments, **keywords)

        cuda.CUDAGraph.capture_begin = capture_begin
        self._detach = lambda: setattr(cuda.CUDAGraph, "capture_begin", original)
        cuda._lazy_call(lambda: self._apply(is_starting=True))


class _ImportWatcher:
    """Calls back once a module has been imported, which may be in the middle of a test."""

    def __init__(self, name: str, imported: Callable[[], None]) -> None:
        self._name, self._imported = name, imported

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        self.remove()
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Stands for a module's loader, and calls back once that has run the module."""

    def __init__(self, loader: Any, imported: Callable[[], None]) -> None:
        self._loader, self._imported = loader, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported()
