"""PyTorch's allocator, if the suite loads it. This never imports torch or starts CUDA.

Suites reset the peak counters and set caps of their own. Both pass through wrappers here, so
that neither side undoes the other.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from leased.client.compat import Feature, probe
from leased.client.cuda import Cuda, CudaError
from leased.client.unmocked import getpid
from leased.terms import SMALLEST_CONTEXT_BYTES

# Before this version, setting a card's cap creates a context on it, and makes it the current one.
# The cudaMallocAsync backend creates one in every version.
_CAPS_WITHOUT_CONTEXT = (2, 10)
_BLOCK_BYTES = 20 * 2**20
_REFUSALS_KEPT = 100


@functools.cache
def _is_usable() -> bool:
    """Not in a build without CUDA, or a mock."""
    if not isinstance(getattr(sys.modules.get("torch.version"), "cuda", None), str):
        return False
    names = (
        "_cuda_memoryStats",
        "_cuda_resetPeakMemoryStats",
        "_cuda_emptyCache",
        "_cuda_setMemoryFraction",
        "_cuda_getAllocatorBackend",
        "_cuda_attach_out_of_memory_observer",
        "_cuda_getDevice",
        "_cuda_maybeExchangeDevice",
    )
    probe(Feature.ALLOCATOR, "PyTorch", sys.modules.get("torch._C"), *names)
    return probe(
        Feature.ALLOCATOR, "PyTorch", sys.modules["torch.cuda"], "_initialized", "_lazy_call"
    )


class Counters(NamedTuple):
    reserved: int = 0
    allocated: int = 0
    cache: int = 0  # reserved, and free to be handed back
    stuck: int = 0  # not allocated, yet kept through `empty_cache`: a CUDA graph's pool, above all
    peak_reserved: int = 0
    peak_allocated: int = 0
    allocations: int = 0


class Refused(NamedTuple):
    """An allocation that would have succeeded on an empty card, with no cap of ours."""

    ordinal: int
    wanted_bytes: int  # with all that was allocated
    by_cap: bool


class Allocator:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self._pid = cuda, getpid()
        self._banked: dict[int, Counters] = {}  # peaks from before the suite's resets
        self._stuck: dict[int, int] = {}
        self.refusals: list[Refused] = []  # whether or not the suite caught them
        self.is_observed = False
        self.looks = 0  # at the card's free memory
        self._limits: list[int] | None = None
        self._suite_fractions: dict[int, float] = {}
        self._applied: dict[int, float] = {}
        self._originals: dict[str, Any] = {}
        self._watcher = _ImportWatcher("torch.cuda", self._attach)

    @property
    def is_loaded(self) -> bool:
        return bool(self._originals)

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
        self.limit(None)
        self._watcher.remove()
        for name, original in self._originals.items():
            setattr(sys.modules["torch._C"], name, original)
        self._pid = 0

    def counters(self, ordinal: int) -> Counters | None:
        """None if PyTorch does not count, as under another allocator."""
        try:
            stats = sys.modules["torch._C"]._cuda_memoryStats(ordinal)
        except (RuntimeError, ValueError):
            return None
        reserved, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        pinned = allocated["current"] + stats["inactive_split_bytes"]["all"]["current"]
        banked, spare = self._banked.get(ordinal, _ZERO), max(reserved["current"] - pinned, 0)
        stuck = min(self._stuck.get(ordinal, 0), spare)
        return Counters(
            reserved["current"],
            allocated["current"],
            spare - stuck,
            stuck,
            max(reserved["peak"], banked.peak_reserved),
            max(allocated["peak"], banked.peak_allocated),
            stats["allocation"]["all"]["allocated"],
        )

    def reset_peak(self, ordinal: int) -> None:
        with contextlib.suppress(RuntimeError):  # after a fault
            sys.modules["torch._C"]._cuda_resetPeakMemoryStats(ordinal)
        self._banked.pop(ordinal, None)

    def empty_cache(self) -> None:
        if self.is_started:
            with contextlib.suppress(RuntimeError):  # after a fault
                sys.modules["torch._C"]._cuda_emptyCache()
            for ordinal in range(len(self._cuda.devices() or [])):
                if self._cuda.has_context(ordinal) and (counters := self.counters(ordinal)):
                    self._stuck[ordinal] = counters.cache + counters.stuck

    def limit(self, bytes_by_ordinal: list[int] | None) -> None:
        """A card with 0, or past the end of the list, gets nothing. None lifts the cap."""
        self._limits = bytes_by_ordinal
        if self.is_loaded and self.is_started:
            self._apply()

    def _apply(self) -> None:
        if getpid() != self._pid:  # a forked child has no second run, so it is only watched
            return
        native = sys.modules["torch._C"]
        version = re.findall(r"\d+", sys.modules["torch.version"].__version__)[:2]
        is_gentle = tuple(map(int, version)) >= _CAPS_WITHOUT_CONTEXT
        is_gentle &= native._cuda_getAllocatorBackend() == "native"
        # No cap is better than one that is wrong. Some allocators have none, and a fault ends all.
        with contextlib.suppress(CudaError, RuntimeError), contextlib.ExitStack() as undo:
            if not is_gentle:
                undo.callback(native._cuda_maybeExchangeDevice, native._cuda_getDevice())
            self._set_fractions(anywhere=is_gentle)

    def _set_fractions(self, anywhere: bool) -> None:
        limits = self._limits
        for ordinal in range(len(self._cuda.devices() or [])):
            leased = limits is not None and ordinal < len(limits) and limits[ordinal] > 0
            if not (anywhere or leased or self._cuda.has_context(ordinal)):
                continue
            fraction = self._suite_fraction(ordinal)
            if limits is not None:
                share = limits[ordinal] / self._cuda.total_bytes(ordinal) if leased else 0.0
                fraction = min(fraction, share)
            if self._applied.get(ordinal, self._suite_fraction(ordinal)) != fraction:
                self._originals["_cuda_setMemoryFraction"](fraction, ordinal)
                self._applied[ordinal] = fraction

    def _suite_fraction(self, ordinal: int) -> float:
        if ordinal not in self._suite_fractions:  # it may come from the allocator's variable
            try:
                read = self._originals["_cuda_getMemoryFraction"]
                self._suite_fractions[ordinal] = min(read(ordinal), 1.0) or 1.0
            except (KeyError, RuntimeError):
                self._suite_fractions[ordinal] = 1.0
        return self._suite_fractions[ordinal]

    def _attach(self) -> None:
        if not _is_usable():
            return
        native = sys.modules["torch._C"]
        for name, wrapper in (
            ("_cuda_resetPeakMemoryStats", self._suite_resets),
            ("_accelerator_resetPeakStats", self._suite_resets),
            ("_cuda_setMemoryFraction", self._suite_caps),
            ("_cuda_getMemoryFraction", self._suite_reads_cap),
        ):
            if hasattr(native, name):
                self._originals[name] = original = getattr(native, name)
                setattr(native, name, _wrap(original, wrapper))
        cuda: Any = sys.modules["torch.cuda"]
        cuda.mem_get_info = cuda.memory.mem_get_info = _wrap(cuda.mem_get_info, self._suite_looks)
        cuda._lazy_call(self._observe)
        cuda._lazy_call(self._apply)

    def _observe(self) -> None:
        with contextlib.suppress(RuntimeError):  # only the native backend has observers
            sys.modules["torch._C"]._cuda_attach_out_of_memory_observer(self._refused)
            self.is_observed = True

    def _refused(self, ordinal: int, size_bytes: int, *figures: int) -> None:
        counters = self.counters(ordinal) or _ZERO
        try:
            total = self._cuda.total_bytes(ordinal)
        except CudaError:
            return
        own_cap = self._suite_fractions.get(ordinal, 1.0)
        wanted = counters.allocated + size_bytes
        # Tests run out of memory on purpose, and tuners start from sizes that no card has.
        if wanted <= min(total * own_cap, total - SMALLEST_CONTEXT_BYTES):
            cap = self._applied.get(ordinal, own_cap)
            # A request is rounded up to a block before it meets the cap.
            by_cap = cap < own_cap and counters.reserved + size_bytes + _BLOCK_BYTES > total * cap
            self.refusals[_REFUSALS_KEPT:] = [Refused(ordinal, wanted, by_cap)]

    def _suite_looks(self, original: Any, *arguments: Any, **keywords: Any) -> Any:
        self.looks += 1
        return original(*arguments, **keywords)

    def _suite_resets(self, original: Any, ordinal: int) -> Any:
        if self.is_started and ordinal >= 0:
            self._banked[ordinal] = self.counters(ordinal) or _ZERO
        return original(ordinal)

    def _suite_caps(self, original: Any, fraction: float, ordinal: int) -> None:
        original(fraction, ordinal)
        self._suite_fractions[ordinal] = self._applied[ordinal] = fraction
        self._apply()

    def _suite_reads_cap(self, original: Any, ordinal: int) -> Any:
        return self._suite_fractions.get(ordinal, original(ordinal))


_ZERO = Counters()


def _wrap(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return wrapped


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
