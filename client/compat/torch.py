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
_LEAST_CACHE_BYTES = 256 * MIB
_THRESHOLD = "garbage_collection_threshold"


@functools.cache
def _is_usable() -> bool:
    """Not in a build without CUDA, or a mock."""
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
    reserved: int = 0
    allocated: int = 0
    cache: int = 0  # reserved, and free to be handed back
    stuck: int = 0  # not allocated, yet kept through `empty_cache`: a CUDA graph's pool, above all
    peak_reserved: int = 0
    peak_allocated: int = 0
    allocations: int = 0
    retries: int = 0  # after it has emptied its cache
    refusals: int = 0  # that it could not make up for


NO_COUNTERS = Counters()


class Allocator:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._stuck: dict[int, int] = {}
        self._caps: Mapping[int, int] = {}  # these two are what is wanted, by ordinal
        self._trimmed: set[int] = set()
        self._cache_bytes = 0
        self._fractions: dict[int, tuple[float, float]] = {}  # the suite's own, and the one set
        self._settings = "", ""  # likewise
        self._watcher = _ImportWatcher("torch.cuda", self._attach)
        self._detach: Callable[[], None] = self._watcher.remove

    @property
    def is_started(self) -> bool:
        module = sys.modules.get("torch.cuda")
        return getattr(module, "_initialized", False) is True and _is_usable()

    def install(self) -> None:
        if "torch.cuda" in sys.modules:
            self._attach()
        else:
            sys.meta_path.insert(0, self._watcher)

    def uninstall(self) -> None:
        self._trimmed, self._cache_bytes = set(), 0
        self.cap({})
        self._detach()

    def counters(self, ordinal: int) -> Counters:
        """All are 0 if PyTorch does not count, as under another allocator."""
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
        if self.is_started:
            with contextlib.suppress(RuntimeError):  # after a fault
                sys.modules["torch._C"]._cuda_emptyCache()
            for ordinal in range(len(self._cuda.devices() or [])):
                if self._cuda.has_context(ordinal):
                    counters = self.counters(ordinal)
                    self._stuck[ordinal] = counters.cache + counters.stuck

    def cap(self, bytes_by_ordinal: Mapping[int, int]) -> None:
        """Cap these cards, and no others. It is all that holds a process without the meter."""
        self._caps = bytes_by_ordinal
        self._apply()

    def trim_cache(self, ordinals: Collection[int], above_bytes: int) -> None:
        """Have PyTorch free its cache before it allocates, once it has reserved this much."""
        self._trimmed.update(ordinals)
        self._cache_bytes = max(above_bytes, _LEAST_CACHE_BYTES)
        self._apply()

    def _apply(self, is_starting: bool = False) -> None:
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
            if is_native and (self._trimmed or self._settings[1]):
                self._set_threshold(native, self._cache_bytes / self._cuda.total_bytes(0))

    def _set_fraction(self, native: Any, ordinal: int, fraction: float) -> None:
        """A lower one of the suite's stays. Old versions cannot be asked for theirs."""
        suites, last = self._fractions.get(ordinal, (1.0, 1.0))
        found = getattr(native, "_cuda_getMemoryFraction", lambda ordinal: last)(ordinal) or 1.0
        suites = suites if abs(found - last) < 1e-8 else min(found, 1.0)
        self._fractions[ordinal] = suites, min(fraction, suites)
        if abs(found - min(fraction, suites)) >= 1e-8:
            current = native._cuda_getDevice()  # which old versions and other backends change
            native._cuda_setMemoryFraction(min(fraction, suites), ordinal)
            native._cuda_maybeExchangeDevice(current)

    def _set_threshold(self, native: Any, share: float) -> None:
        """The suite's other settings are passed again, or they would be reset."""
        suites, last = self._settings
        variable = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        found = getattr(native, "_accelerator_getAllocatorSettings", lambda: last or variable)()
        suites = suites if last and found == last else found or ""
        ours = f"{_THRESHOLD}:{share:.6f}" if share and _THRESHOLD not in suites else ""
        self._settings = suites, ",".join(filter(None, [suites, ours]))
        if self._settings[1] != (found or ""):
            new, old = (
                "_accelerator_setAllocatorSettings",
                "_cuda_cudaCachingAllocator_set_allocator_settings",
            )
            (getattr(native, new, None) or getattr(native, old))(self._settings[1])

    def _attach(self) -> None:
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
    def __init__(self, loader: Any, imported: Callable[[], None]) -> None:
        self._loader, self._imported = loader, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported()
