"""One run of one test under one lease: its cap, its measurements and its verdicts."""

import sys
from collections import Counter

import pytest

from leased.client import compat
from leased.client.api import Lease, describe
from leased.client.compat.pytest import requested_names
from leased.client.demand import has_size, says_anything
from leased.client.meter import Meter
from leased.client.plugin import rerun
from leased.client.plugin.fixtures import WideFixtures, on_each_card
from leased.client.plugin.options import Options
from leased.client.plugin.summary import exact, marker_for
from leased.client.ports import free_port
from leased.client.tenant import Tenant
from leased.errors import Unreachable
from leased.protocol import Activity, Demand, Grant, MeasureCall, Usage
from leased.units import MAX_BYTES, Size, format_size

_NO_USE = Usage(peak_bytes=0)


class Run:
    def __init__(
        self,
        item: pytest.Item,
        declared: Demand,
        grant: Grant,
        waited_seconds: float,
        tenant: Tenant,
        meter: Meter,
        fixtures: WideFixtures,
    ) -> None:
        self.item, self.grant, self.waited_seconds = item, grant, waited_seconds
        self._is_sized = has_size(declared)
        self.is_declared = self._is_sized or declared.count == 0
        self.outcome = "skipped"  # until its body has passed
        self.next_demand: Demand | None = None
        self._is_final = tenant.welcome.simulated or not compat.works(compat.Feature.SECOND_RUNS)
        self._tenant, self._meter, self._fixtures = tenant, meter, fixtures
        self._port = tenant.enter(grant)
        self._found = list(fixtures.live.values())
        self._used = set(getattr(item, "fixturenames", ()))
        self._fixture_bytes = 0
        meter.begin(grant.workspace_bytes)
        unguarded = not grant.cards and grant.source == "default" and not says_anything(declared)
        self.is_capped = not (unguarded or self._is_final)
        if self.is_capped:
            own = on_each_card(fixtures.among(fixtures.used_by(item)), "allocated")
            # One that has its cards to itself is kept only off the others.
            meter.cap(len(grant.cards), MAX_BYTES if grant.exclusive else grant.memory_bytes, own)
        else:
            meter.allocator.limit(None)

    def lease(self) -> Lease:
        port = self._port if len(self.grant.cards) > 1 else free_port(self._port)
        return describe(self._tenant, self.grant, self.waited_seconds, port)

    def make_final(self) -> None:
        """What other tests left in a wide fixture ends with it. So no second run, and no cap."""
        self._is_final = True
        self._meter.allocator.limit(None)

    def note(self, report: pytest.TestReport) -> None:
        if report.when == "setup":
            self.outcome = "skipped"  # another plugin may be repeating the test
        if report.failed:
            self.outcome = "failed"
        elif report.when == "call" and report.passed and self.outcome != "failed":
            self.outcome = "passed"
        if report.when != "teardown" and self._fixtures.live:
            self._used.update(requested_names(self.item))
            used = [live for live in self._fixtures.live.values() if live.argname in self._used]
            self._fixture_bytes = max(on_each_card(used, "total").values(), default=0)

    def _own(self, field: str) -> Counter[str]:
        """Held by this test's fixtures that were there before it."""
        names = self._fixtures.used_by(self.item)
        static = getattr(self.item, "fixturenames", ())
        found = (
            live
            for live in self._found
            if live.name in names or (live.argname in self._used and live.argname not in static)
        )
        return on_each_card(found, field)

    def _activity(self) -> Activity:
        own = self._own("total") if self._found else Counter()
        return self._meter.activity(own, self._fixture_bytes)

    def measure(self) -> Usage:
        if self._meter.is_idle:
            return _NO_USE
        if self._tenant.is_forked:
            return Usage()
        try:
            return self._tenant.ask(MeasureCall(activity=self._activity()), Usage)
        except Unreachable:  # the release will report it
            return Usage()

    def figure(self, usage: Usage) -> int | None:
        """The peak as people know it."""
        if usage.peak_bytes and usage.allocator_only:
            return self._meter.allocated_peak(self._own("allocated"))
        return usage.peak_bytes

    def exceeds(self, figure: int | None, size: Size) -> bool:
        card = self._tenant.card(self.grant.order[0])
        return figure is not None and figure > size.on(card.capacity_bytes)

    def breach(self, options: Options) -> str:
        """Why a test that has passed must fail, if it must."""
        limit = None if self._is_sized else options.limit
        strict = options.strict and self.is_declared
        if not (limit or strict):
            return ""
        usage = self.measure()
        figure, marker = self.figure(usage), marker_for(usage)
        if strict and usage.overrun:
            return f"leased: the test {usage.overrun} (--leased-strict). Declare {marker}"
        if limit and self.exceeds(figure, limit):
            return (
                f"leased: the test peaked at {exact(figure or 0)}, over --leased-limit {limit}, "
                f"and declares no size. Add {marker}"
            )
        return ""

    def after_shortage(
        self, report: pytest.TestReport, call: pytest.CallInfo[None], number: int
    ) -> Demand | None:
        """The demand for another run, if this one lacked memory that it would have had alone."""
        if self._is_final or self._tenant.is_forked or self._meter.has_faulted():
            return None
        failed_on, count = self._meter.failed_ordinals(), len(self.grant.cards)
        children = self._meter.had_children()
        text = rerun.failure_text(report, call, with_output=children)
        # Under -s, what a child said as it failed is not ours to read.
        unheard = (
            children
            and not self.grant.exclusive
            and self.item.config.getoption("capture", "no") == "no"
        )
        if report.skipped and not failed_on:
            looked = number == 1 and not self.grant.exclusive and rerun.found_too_little(text)
            return Demand(exclusive=True, count=count or 1) if looked else None
        if not (failed_on or rerun.ran_out(text) or (unheard and self.measure().count)):
            return None
        capacity = max(self._tenant.card(uuid).capacity_bytes for uuid in self.grant.order)
        refused = rerun.refused_bytes(text)
        if refused > capacity > 0:
            return None
        wanted = max([self.measure().count, *(ordinal + 1 for ordinal in failed_on)])
        # The peak may lie before the refusal, so their sum could be too much to ask for.
        least = min(self._meter.allocated() + refused, capacity)
        return rerun.larger_demand(self.grant, number, least, wanted)

    def cap_note(self) -> str:
        failed_on, grant = self._meter.failed_ordinals() * self.is_capped, self.grant
        if grant.cards and max(failed_on, default=0) >= len(grant.cards):
            return f"PyTorch was kept off cuda:{max(failed_on)}, which this test had not leased."
        if grant.exclusive or not failed_on:
            return ""
        size = format_size(grant.memory_bytes)
        return f"PyTorch was capped at this test's lease: {size} ({grant.source})."

    def finish(self, forget: bool, another_follows: bool) -> Usage:
        """Hand back what the test has left, and end the lease. Returns its usage."""
        failed = self.outcome != "passed"
        if failed:  # pytest keeps the frames for a debugger, and with them their tensors
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
        uncounted = self.outcome == "failed" and not self._meter.allocator.is_started
        self._meter.hand_back(self._fixtures.allocated_bytes(), thorough=uncounted)
        outcome = "retried" if self.next_demand else self.outcome
        activity = self._activity()
        self._tenant.release_later(self.grant, outcome, activity, forget or self._meter.is_blind)
        if another_follows and activity.idle:  # the daemon has nothing to add
            return _NO_USE
        return self._tenant.send_release()
