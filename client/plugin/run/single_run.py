"""One run of one test under one lease: its cap, its measurements, and the end of its lease."""

import sys
from collections import Counter

import pytest

from leased.client.block import Lease, describe
from leased.client.compat.pytest import requested_names
from leased.client.demand import has_size
from leased.client.footprint import Footprint
from leased.client.meter.page import Refuser
from leased.client.plugin.judge.verdict import Cause, Rerun
from leased.client.plugin.run.fixtures import LiveFixture, SharedFixtures, allocated_by, held_by
from leased.client.ports import free_port
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.protocol import Activity, Demand, Grant, Usage
from leased.structs import changed
from leased.terms import QUICK_SECONDS, TOLERANCE_BYTES
from leased.units import Size, format_size

ANY_TEST = ""  # in place of the next test's name, where the daemon chooses that test
_NO_USE = Usage(peak_bytes=0)


class Run:
    """A test's setup, body and teardown under `grant`. Making one starts the measuring."""

    def __init__(
        self,
        item: pytest.Item,
        grant: Grant,
        *,
        declared: Demand,
        waited_seconds: float,
        can_repeat: bool,
        is_strict: bool,
        tenant: Tenant,
        footprint: Footprint,
        fixtures: SharedFixtures,
    ) -> None:
        self.item, self.grant = item, grant
        self.tenant, self.footprint, self._fixtures = tenant, footprint, fixtures
        self._leasing, self._page = tenant.leasing, tenant.page
        self.declares_size = has_size(declared)
        self.is_declared = self.declares_size or declared.count == 0
        self.is_strict = is_strict and self.is_declared
        self.is_final = not can_repeat  # no other run can follow

        self.outcome = "skipped"  # until its body has passed
        self.rerun: Rerun | None = None  # set once the run is discarded
        self.needs = ""  # what the test needs from now on besides a size: one of `terms.NEEDS`
        self.has_grown = False
        self.has_waited_for_lock = False  # and has given up its first lease for that
        self.is_unchecked = False  # it has a size limit, and no peak to compare with that
        self.growth_wait_seconds = 0.0  # as of its last report
        self._lease_wait_seconds = waited_seconds
        self._final_activity: Activity | None = None  # if it was measured after its teardown

        self._port = tenant.enter(grant)
        self._fixtures_at_start = list(fixtures.live.values())
        self._requested = set(getattr(item, "fixturenames", ()))
        self._fixture_bytes = 0  # the most that its shared fixtures hold on one card
        self.began_at = monotonic()
        footprint.begin(grant)
        self.is_capped = self._needs_cap()
        self._is_cap_lifted = False
        self._set_cap()

    def _needs_cap(self) -> bool:
        if self.grant.exclusive:
            return False
        if self._page:  # with the meter, a lease grows instead
            return self.is_strict
        # A cap on one rank would leave the others waiting for it in a collective.
        if self._leasing.has_ranks or self.tenant.link.welcome.simulated:
            return False
        return bool(self.grant.cards) and (self.declares_size or not self.is_final)

    def _set_cap(self) -> None:
        if self.is_capped and not self._is_cap_lifted:
            own = self._fixtures.named(self._fixtures.used_by(self.item))
            self.footprint.cap(self.grant, held_by(own) if self._page else allocated_by(own))
        elif not self._page:
            self.footprint.lift_cap()

    def resume(self, grant: Grant, waited_seconds: float) -> None:
        """Continue under a new lease, having given up the first to wait for a lock."""
        self.grant = grant
        self.has_waited_for_lock = True
        self._lease_wait_seconds += waited_seconds
        self._set_cap()

    @property
    def waited_seconds(self) -> float:
        """How long the test has waited in all, for its lease and to grow."""
        return self._lease_wait_seconds + self.growth_wait_seconds

    def lease(self) -> Lease:
        """The value of the `gpu_lease` fixture."""
        port = self._port if len(self.grant.cards) > 1 else free_port(self._port)
        return describe(self.tenant, self.grant, self.waited_seconds, port)

    def size_text(self) -> str:
        return f"{format_size(self.grant.memory_bytes)} ({self.grant.source})"

    def lease_text(self) -> str:
        return f"its lease of {self.size_text()}" if self.grant.cards else "no lease"

    def make_final(self) -> None:
        """Rule out a second run, and lift the cap, before a shared fixture is torn down.

        What other tests left in that fixture ends with it, so the teardown cannot be repeated.
        """
        self.is_final = self._is_cap_lifted = True
        self.footprint.lift_cap()

    def note(self, report: pytest.TestReport) -> None:
        """Update the outcome, the growth and the fixtures' size after one of the run's reports."""
        if self._page:
            self.growth_wait_seconds = self._page.waited_seconds
            self.has_grown = self._page.has_asked
        if report.when == "setup":
            self.outcome = "skipped"  # another plugin may be repeating the test
        if report.failed:
            self.outcome = "failed"
        elif report.when == "call" and report.passed and self.outcome != "failed":
            self.outcome = "passed"
        if report.when != "teardown" and self._fixtures.live:
            self._requested.update(requested_names(self.item))
            used = (f for f in self._fixtures.live.values() if f.argname in self._requested)
            self._fixture_bytes = max(held_by(used).values(), default=0)

    def _inherited_fixtures(self) -> list[LiveFixture]:
        """The shared fixtures that this test uses and that were built before it began."""
        names = self._fixtures.used_by(self.item)
        on_demand = self._requested.difference(getattr(self.item, "fixturenames", ()))
        return [f for f in self._fixtures_at_start if f.name in names or f.argname in on_demand]

    def activity(self) -> Activity:
        """The tenant's report to the daemon on the run so far."""
        inherited = held_by(self._inherited_fixtures()) if self._fixtures_at_start else {}
        activity = self.footprint.activity(inherited, self._fixture_bytes)
        cards = self.tenant.visible.cards
        if cards and (picks := cards.observe_pick()) is not None:
            activity = changed(activity, picks_cards=picks, pinned_order=cards.pinned() or ())
        if self._page and self._page.goes_by_numbers:
            activity = changed(activity, goes_by_numbers=True)
        return activity

    def refusers(self) -> dict[str, Refuser]:
        """Who has kept the test from memory, on each card.

        A refusal that an allocator may have recovered from can cost a second run, never a failure.
        """
        return self.footprint.refusers(assume_recovered=self.is_final or self.is_capped)

    def was_refused(self) -> bool:
        """Whether the daemon has refused it a growth. This is quick for a test that asked for none."""
        has_asked = self._page and self._page.has_asked
        return bool(has_asked) and Refuser.DAEMON in self.refusers().values()

    def measure(self, is_over: bool = False) -> Usage:
        """Return the run's usage so far. `is_over` says that its teardown has ended.

        A forked child or a rank cannot ask the daemon, and a test whose lease will be reused
        need not. Those go by the process's own figures.
        """
        activity = self.activity()
        self._final_activity = activity if is_over else None
        if activity.idle:
            return _NO_USE
        if not (self.tenant.is_forked or self._leasing.has_ranks or self._may_reuse(activity)):
            return self._leasing.measure(activity)
        peaks = [
            held.peak_bytes - held.estimated_bytes for held in activity.held if held.peak_bytes
        ]
        return Usage(peak_bytes=max(peaks, default=0 if self._page else None), count=len(peaks))

    def sampled_bytes(self) -> Counter[str]:
        """What NVML shows beside the context and PyTorch's cache, where the meter may miss some."""
        if self.footprint.is_idle or self.tenant.is_forked:
            return Counter()
        if self._page and not self.footprint.had_children():
            return Counter()
        activity = self.activity()
        cache = Counter({held.card: held.cache_bytes for held in activity.held})
        return Counter(self._leasing.measure(activity).data_bytes) - cache

    def reported_peak(self, usage: Usage) -> int | None:
        """The peak as people know it: PyTorch's own figure, where PyTorch is all that it used."""
        if usage.peak_bytes and self.footprint.allocator.is_started:
            inherited = allocated_by(self._inherited_fixtures())
            reserved, allocated = self.footprint.pytorch_peaks(inherited)
            if allocated and usage.peak_bytes <= reserved + TOLERANCE_BYTES:
                return allocated
        return usage.peak_bytes

    def exceeds(self, peak_bytes: int | None, size: Size) -> bool:
        card = self.tenant.card(self.grant.order[0])
        return peak_bytes is not None and peak_bytes > size.on(card.capacity_bytes)

    def was_outgrown(self, usage: Usage) -> bool:
        """Whether this run's lease was too small for `usage`, which is a later run's."""
        return (usage.peak_bytes or 0) > self.grant.memory_bytes + TOLERANCE_BYTES

    def _may_reuse(self, activity: Activity) -> bool:
        """Whether the next test may have this lease: this run was quick, and changed nothing."""
        if not self._leasing.next_tests or self.outcome == "failed" or self.rerun or self.needs:
            return False
        is_quick = activity.idle or monotonic() - self.began_at < QUICK_SECONDS
        has_same_fixtures = list(self._fixtures.live.values()) == self._fixtures_at_start
        is_as_found = self.footprint.is_as_found and (self._page or activity.idle)
        return bool(
            is_quick and is_as_found and has_same_fixtures and self._leasing.may_reuse_lease()
        )

    def finish(self, forget: bool, next_name: str | None, asks_at_once: bool) -> Usage:
        """Free what the test has left, end the lease, and return the run's usage.

        With `forget`, the run does not update the test's size. `next_name` is the test that may
        reuse the lease, if any. With `asks_at_once`, another request follows, and can carry the
        release.
        """
        if self.outcome != "passed":  # pytest keeps its frames, and their tensors, for a debugger
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
        self._leasing.meet()
        activity = self._clean_up()
        if self.rerun and self.rerun.cause is not Cause.REFUSED:
            activity = changed(activity, crowded_out=True)
        if self.needs:
            activity = changed(activity, needs=self.needs)
        forget = forget or self.footprint.is_blind
        outcome = "retried" if self.rerun else self.outcome
        self.tenant.release_later(self.grant, outcome, activity, forget)
        if forget or not self._may_reuse(activity):
            self._leasing.next_tests.clear()
        next_tests = self._leasing.next_tests
        is_reused = next_tests and (next_name == ANY_TEST or next_name in next_tests)
        if is_reused or (asks_at_once and activity.idle):  # the daemon has nothing to add
            return _NO_USE
        return self._leasing.send_release()

    def _clean_up(self) -> Activity:
        """Free the test's garbage and PyTorch's cache, and return the activity as of then."""
        # Only PyTorch's counters could show whether a failure has left garbage.
        may_hide_garbage = self.outcome == "failed" and not self.footprint.allocator.is_started
        has_freed = self.footprint.hand_back(self._fixtures.allocated_bytes(), may_hide_garbage)
        if self._final_activity and not (has_freed or self._leasing.has_ranks):
            return self._final_activity
        return self.activity()
