"""Measure what this tenant holds and what its test has used, and free what a test has left.

The meter counts it all. PyTorch's own counters add what the driver never sees: how much of that is
only cache, and a test that was served from the cache.
"""

import contextlib
import gc
import os
import threading
from collections import Counter
from collections.abc import Collection, Mapping

from leased.client.compat.torch import NO_COUNTERS, Allocator, Counters
from leased.client.cuda import CudaError
from leased.client.meter.page import Reading, Refuser
from leased.client.tenant import Tenant
from leased.protocol import Activity, Grant, Held
from leased.terms import TOLERANCE_BYTES
from leased.units import MIB

# Less than this is not worth a garbage collection or a trip to the driver.
SMALL_BYTES = 32 * MIB
WORKSPACE_BYTES = 32 * MIB  # one of cuBLAS's workspaces, as PyTorch allocates them
# Small buffers stay with the workspaces. A test that leaves more beside them has left tensors.
WORKSPACE_SLACK_BYTES = 4 * MIB
# PyTorch's cache is never refused, so it would grow a lease without end. Above this share of the
# lease, PyTorch frees cache before it allocates. With a half, a learned size creeps up to double.
CACHE_SHARE = 0.25

Bytes = Mapping[str, int]  # by card
_NO_READING = Reading()


class Footprint:
    """One process's GPU memory. A test's figures are relative to the last call of `begin`."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant, self._cuda, self._page = tenant, tenant.cuda, tenant.page
        self.allocator = Allocator(tenant.cuda)
        self._start: dict[str, Counters] = {}
        self._start_readings: dict[str, Reading] = {}
        self._children_at_start: tuple[bool, object] = False, None
        self._workspace_bytes = 0  # what the grant allows for cuBLAS's workspaces
        self._collected_at_bytes = 0  # held beside fixtures after the last garbage collection
        self.is_as_found = False  # the last `activity` showed no child, growth or leftover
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

    def _counters(self) -> dict[str, Counters]:
        """PyTorch's counters, for each card on which the process has a context."""
        return {
            uuid: self.allocator.counters(ordinal)
            for ordinal, uuid in enumerate(self._devices() or [])
            if self._has_context(ordinal, uuid)
        }

    def readings(self) -> dict[str, Reading]:
        """The meter's figures, for each card on which it has counted or refused anything."""
        found = self._page.read().items() if self._page else ()
        return {
            uuid: r for uuid, r in found if r.contexts or r.takes or r.refused_by or r.context_error
        }

    def held(self) -> list[Held]:
        """What PyTorch holds on each card. `Page.settle` adds the meter's figures to this."""
        return [_held(uuid, counters) for uuid, counters in self._counters().items()]

    def gained_bytes(self) -> dict[str, int]:
        """How much more the meter counts on each card than at `begin`."""
        counted, before = (
            Counter({uuid: r.as_held(Held()).counted_bytes for uuid, r in readings.items()})
            for readings in (self.readings(), self._start_readings)
        )
        return counted - before

    def child_contexts(self) -> int:
        return sum(reading.child_contexts for reading in self.readings().values())

    def begin(self, grant: Grant) -> None:
        """Start to measure a test, and fit PyTorch's cache to its lease."""
        self.is_blind = bool(self.fault)
        self._workspace_bytes = grant.workspace_bytes
        self._start, self._start_readings = self._counters(), self.readings()
        self._children_at_start = _children()
        for ordinal, uuid in enumerate(self._devices() or []):
            if uuid in self._start:
                self.allocator.reset_peak(ordinal)
        if self._page:
            cards = {*(grant.cards or grant.order[:1]), *self._start}  # it may grow onto these
            self.allocator.trim_cache(self._ordinals(cards), int(grant.memory_bytes * CACHE_SHARE))

    def _ordinals(self, cards: Collection[str]) -> dict[int, str]:
        """Those of these cards that CUDA sees, by ordinal."""
        visible = self._tenant.visible.cards.visible() if self._tenant.visible.cards else []
        return {ordinal: uuid for ordinal, uuid in enumerate(visible) if uuid in cards}

    def cap(self, grant: Grant, fixtures: Bytes) -> None:
        """Hold the test to its lease, on top of what is there and is not the test's.

        Without the meter, that holds only PyTorch in this process.
        """
        size = grant.memory_bytes + TOLERANCE_BYTES + grant.workspace_bytes

        def kept_bytes(uuid: str) -> int:
            start, reading = self._start.get(uuid, NO_COUNTERS), self._start_readings.get(uuid)
            held = reading.data_bytes if reading else start.reserved
            return max(held - start.cache - fixtures.get(uuid, 0), 0)

        if not self._page:
            leased = self._ordinals(grant.cards).items()
            return self.allocator.cap({at: kept_bytes(uuid) + size for at, uuid in leased})
        for uuid in grant.order:
            held = self._start_readings.get(uuid, _NO_READING).data_bytes
            cap = kept_bytes(uuid) + size if uuid in grant.cards else held + TOLERANCE_BYTES
            self._page.cap(uuid, cap)
        return None

    def lift_cap(self) -> None:
        """Remove any cap, for work that could not be run again, such as a module's teardown."""
        self.allocator.cap({})
        if self._page:
            self._page.make_final()

    @property
    def is_idle(self) -> bool:
        """Whether nothing can have touched a GPU since `begin`."""
        return self._devices() is None and not (self.had_children() or self.readings())

    def had_children(self) -> bool:
        """Whether the process has a child, or has waited for one since `begin`."""
        children = _children()
        return children[0] or children != self._children_at_start

    @property
    def meter_may_have_missed(self) -> bool:
        """Whether a process of the test's may have gone to the driver without the meter."""
        has_metered_child = any(reading.most_child_contexts for reading in self.readings().values())
        return not self._page or (self.had_children() and not has_metered_child)

    def has_pytorch_run_out(self) -> bool:
        """Whether PyTorch has run out of memory since `begin`, even if the test caught the error."""
        now = self._counters().items()
        return any(end.refusals > self._start.get(uuid, NO_COUNTERS).refusals for uuid, end in now)

    def refusers(self, assume_recovered: bool) -> dict[str, Refuser]:
        """Who has kept the test from memory, on each card.

        An allocation that followed a refusal was an allocator's second try, or else the test's, with
        a smaller batch. PyTorch's counters tell which. Without PyTorch, `assume_recovered` takes it
        for the allocator's.
        """
        refused = {uuid: r for uuid, r in self.readings().items() if r.refused_by or r.forgiven_by}
        now = self._counters() if refused else {}
        found = {}
        for uuid, reading in refused.items():
            start, end = self._start.get(uuid, NO_COUNTERS), now.get(uuid, NO_COUNTERS)
            has_recovered = assume_recovered or end.retries > start.retries
            has_backed_off = end.refusals > start.refusals or not has_recovered
            if refuser := reading.refused_by or (reading.forgiven_by if has_backed_off else 0):
                found[uuid] = Refuser(refuser)
        return found

    def was_denied(self) -> bool:
        """Whether the daemon has refused a growth, with nothing as large granted since."""
        return Refuser.DAEMON in self.refusers(assume_recovered=True).values()

    def may_have_lacked(self) -> bool:
        """Whether the test has been kept from memory that it might have had alone."""
        refusers = self.refusers(assume_recovered=False).values()
        met_cap = not self._page and self.has_pytorch_run_out()
        return met_cap or Refuser.DAEMON in refusers or Refuser.DRIVER in refusers

    def activity(self, fixtures: Bytes, fixture_bytes: int = 0) -> Activity:
        """Make the tenant's report on the test so far, and set `is_as_found`.

        `fixtures` is what the test's shared fixtures held when it began, which counts in its peak.
        """
        had_children, readings = self.had_children(), self.readings()
        self.is_as_found = not (had_children or (self._page and self._page.has_asked))
        if self._devices() is None and not (had_children or readings):
            return Activity(idle=True)
        counters, held = self._counters(), []
        for uuid in {**counters, **readings}:
            start, end = self._start.get(uuid, NO_COUNTERS), counters.get(uuid, NO_COUNTERS)
            first = self._start_readings.get(uuid, _NO_READING)
            last = readings.get(uuid, _NO_READING)
            left = last.data_bytes - end.cache - (first.data_bytes - start.cache)
            if left or last.contexts != first.contexts:
                self.is_as_found = False
            gain = max(_gain_bytes(last), _reserved_gain_bytes(start, end))
            contexts = max(last.most_child_contexts - first.child_contexts, 0) * last.context_bytes
            peak = max(gain - self._workspaces(start, end), 0) + fixtures.get(uuid, 0) + contexts
            entry = _held(uuid, end, peak_bytes=peak, estimated_bytes=contexts)
            held.append(last.as_held(entry) if uuid in readings else entry)
        return Activity(held=held, children=had_children, fixture_bytes=fixture_bytes)

    def _workspaces(self, start: Counters, end: Counters) -> int:
        """The bytes that the test has left, if they look like cuBLAS's workspaces.

        Those stay for the life of the process, so they are its cost and not the test's.
        """
        count, rest = divmod(max(end.allocated - start.allocated, 0), WORKSPACE_BYTES)
        size = count * WORKSPACE_BYTES
        return size if size <= self._workspace_bytes and rest < WORKSPACE_SLACK_BYTES else 0

    def pytorch_peaks(self, fixtures: Bytes) -> tuple[int, int]:
        """The test's peak in PyTorch with its fixtures: as reserved, and as allocated.

        The second is what `torch.cuda.max_memory_allocated()` would say if it ran by itself.
        """
        reserved_peak = allocated_peak = 0
        for uuid, end in self._counters().items():
            start = self._start.get(uuid, NO_COUNTERS)
            own = fixtures.get(uuid, 0) - self._workspaces(start, end)
            reserved_peak = max(reserved_peak, _reserved_gain_bytes(start, end) + own)
            allocated_peak = max(allocated_peak, end.peak_allocated - start.allocated + own)
        return reserved_peak, allocated_peak

    def measure_in_use(self) -> tuple[Counter[str], Counter[str]]:
        """Return what cannot be handed back on each card, in PyTorch and in all.

        This first frees a large cache, since only trying tells what is cache.
        """
        self.free_cache()
        counters = self._counters()
        allocated = Counter({uuid: c.allocated + c.stuck for uuid, c in counters.items()})
        beside = {
            uuid: reading.as_held(Held()).counted_bytes - counters.get(uuid, NO_COUNTERS).reserved
            for uuid, reading in self.readings().items()
            if uuid in counters or not self._tenant.leasing.has_ranks  # the rest is other ranks'
        }
        return allocated, allocated + Counter(beside)

    def check_for_fault(self) -> bool:
        """Ask the driver whether a kernel has broken CUDA in this process, and set `fault` if so."""
        if not self.fault and self._devices() and (fault := self._cuda.fault()):
            self.fault = fault
            self.is_blind = True
        return bool(self.fault)

    def hand_back(self, fixture_bytes: int = 0, thorough: bool = False) -> bool:
        """Free garbage and PyTorch's cache, where they are large or if `thorough`.

        Returns whether that may have changed what the process holds.
        """
        now = self._counters()
        if not now:
            return False
        unexplained = _in_use(now) - fixture_bytes
        self._collected_at_bytes = min(self._collected_at_bytes, unexplained)
        has_grown = unexplained - self._collected_at_bytes > SMALL_BYTES
        # After a fault, freeing a tensor may abort the process.
        if (thorough or has_grown) and not self.check_for_fault():
            gc.collect()
            now = self._counters()
            self._collected_at_bytes = _in_use(now) - fixture_bytes
        has_freed = self.free_cache(thorough, now)
        self.check_for_fault()
        return has_freed or has_grown

    def free_cache(self, thorough: bool = False, now: dict[str, Counters] | None = None) -> bool:
        """Free PyTorch's cache, if it is large or if `thorough`. Returns whether it was freed."""
        counters = (now or self._counters()).values()
        if not (thorough or any(card.cache + card.stuck > SMALL_BYTES for card in counters)):
            return False
        with contextlib.suppress(CudaError):
            self.allocator.empty_cache()
        return True


def _gain_bytes(reading: Reading) -> int:
    """The most that the test has added, or was kept from adding by others."""
    was_denied = reading.refused_by in (Refuser.DAEMON, Refuser.DRIVER)
    return max(reading.climb_bytes, reading.refused_climb_bytes if was_denied else 0)


def _reserved_gain_bytes(start: Counters, end: Counters) -> int:
    """The most that the test has had of PyTorch, with the cache that it found."""
    if end.allocations == start.allocations and end.peak_allocated <= start.allocated:
        return 0
    return max(
        end.peak_reserved - start.reserved + start.cache, end.peak_allocated - start.allocated
    )


def _in_use(counters: dict[str, Counters]) -> int:
    return sum(card.allocated + card.stuck for card in counters.values())


def _held(uuid: str, counters: Counters, **peak: int) -> Held:
    fields = {"counted_bytes": counters.reserved, "cache_bytes": counters.cache, **peak}
    return Held(card=uuid, context=True, **fields)


def may_serve() -> bool:
    """Whether a child or a thread lives on, which other processes may depend on."""
    own = (t for t in threading.enumerate() if t is not threading.main_thread())
    return _children()[0] or any(type(thread).__name__ != "_DummyThread" for thread in own)


def _children() -> tuple[bool, object]:
    """Whether there is a child now, and a mark that changes whenever one has been waited for."""
    import resource  # not on Windows, where the plugin loads and does nothing

    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        living = True
    except ChildProcessError:
        living = False
    return living, resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
