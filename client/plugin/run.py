"""One run of one test under one lease: its cap, its measurements and its verdicts."""

import sys
from collections import Counter
from collections.abc import Sequence

import pytest

from leased.client.api import Lease, describe
from leased.client.compat.pytest import requested_names
from leased.client.demand import has_size, says_anything
from leased.client.meter import Meter
from leased.client.plugin import shortage
from leased.client.plugin.fixtures import WideFixtures, on_each_card
from leased.client.plugin.options import Options
from leased.client.plugin.summary import exact, marker_for
from leased.client.plugin.verdict import Again, Cause, Evidence
from leased.client.ports import free_port
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.protocol import Activity, Demand, Grant, Usage
from leased.structs import changed
from leased.terms import QUICK_SECONDS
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
        can_repeat: bool,
    ) -> None:
        self.item, self.grant, self.waited_seconds = item, grant, waited_seconds
        self._is_sized = has_size(declared)
        self.is_declared = self._is_sized or declared.count == 0
        self.outcome = "skipped"  # until its body has passed
        self.again: Again | None = None
        self.needs = ""  # as in `Activity`
        self.child_peak_bytes = 0
        self.is_unchecked = False  # it has a limit, and no figure to compare with that
        self.is_final = not can_repeat
        self._tenant, self._meter, self._fixtures = tenant, meter, fixtures
        self._port = tenant.enter(grant)
        self._found = list(fixtures.live.values())
        self._used = set(getattr(item, "fixturenames", ()))
        self._fixture_bytes, self._began_at = 0, monotonic()
        meter.begin(grant.workspace_bytes)
        unguarded = not grant.cards and grant.source == "default" and not says_anything(declared)
        # A cap on one rank would leave the others waiting for it in a collective.
        may_cap = not (unguarded or tenant.has_ranks or tenant.welcome.simulated)
        self.is_capped = may_cap and (can_repeat or (self._is_sized and not grant.exclusive))
        if self.is_capped:
            own = on_each_card(fixtures.among(fixtures.used_by(item)), "allocated")
            # One that has its cards to itself is kept only off the others.
            visible = tenant.cards.visible() if tenant.cards else []
            ordinals = [at for at, uuid in enumerate(visible) if uuid in grant.cards]
            meter.cap(ordinals, MAX_BYTES if grant.exclusive else grant.memory_bytes, own)
        else:
            meter.allocator.limit(None)

    def lease(self) -> Lease:
        port = self._port if len(self.grant.cards) > 1 else free_port(self._port)
        return describe(self._tenant, self.grant, self.waited_seconds, port)

    def make_final(self) -> None:
        """What other tests left in a wide fixture ends with it. So no second run, and no cap."""
        self.is_final = True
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

    def activity(self) -> Activity:
        own = self._own("total") if self._found else Counter()
        activity, cards = self._meter.activity(own, self._fixture_bytes), self._tenant.cards
        if cards and (picks := cards.picks()) is not None:
            activity = changed(activity, picks_cards=picks, pinned_order=cards.pinned() or ())
        return (
            changed(activity, child_peak_bytes=self.child_peak_bytes)
            if self.child_peak_bytes
            else activity
        )

    def measure(self) -> Usage:
        if self._meter.is_idle:
            return _NO_USE
        usage = Usage() if self._tenant.is_forked else self._tenant.measure(self.activity())
        if (self._tenant.is_forked or self._tenant.has_ranks) and (peak := self.counted_bytes()):
            return changed(usage, peak_bytes=peak, count=usage.count or 1, allocator_only=True)
        return usage

    def reported_figure(self) -> int | None:
        """Without asking the daemon, where it would only repeat PyTorch's figure."""
        if (
            self._tenant.following
            and (activity := self.activity()).allocator
            and self._may_go_on(activity)
        ):
            return self._meter.allocated_peak(self._own("allocated"))
        return self.figure(self.measure())

    def _may_go_on(self, activity: Activity) -> bool:
        is_quick = activity.idle or monotonic() - self._began_at < QUICK_SECONDS
        is_plain = self.outcome != "failed" and not (self.again or self.needs)
        is_as_found = (
            self._meter.is_as_found() and list(self._fixtures.live.values()) == self._found
        )
        return is_quick and is_plain and is_as_found and self._tenant.may_go_on()

    def counted_bytes(self) -> int:
        """The peak so far in this process's PyTorch."""
        return max((held.peak_bytes for held in self.activity().held), default=0)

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
        self.is_unchecked = figure is None and not self._tenant.has_ranks
        if strict and usage.overrun:
            return f"leased: the test {usage.overrun} (--leased-strict). Declare {marker}"
        if limit and self.exceeds(figure, limit):
            return (
                f"leased: the test peaked at {exact(figure or 0)}, over --leased-limit {limit}, "
                f"and declares no size. Add {marker}"
            )
        return ""

    def evidence(
        self, report: pytest.TestReport, error: BaseException | None, wordings: Sequence[str]
    ) -> Evidence | None:
        """None where the outcome stands, whoever else was on the card."""
        meter, cards = self._meter, self._tenant.cards
        refusals = meter.allocator.refusals
        if report.passed and not refusals:
            return None
        if self.is_final or self._tenant.is_forked or not cards or meter.has_faulted():
            return None
        children = meter.had_children()
        text = "" if report.passed else shortage.text_of(report, error, with_output=children)
        least = max((refusal.wanted_bytes for refusal in refusals), default=0)
        least = least or shortage.refused_bytes(text)
        # PyTorch's own error, with no refusal noted, is one that an empty card would have given.
        is_hopeless = least > self.capacity_bytes > 0 or (
            meter.allocator.is_observed
            and not (refusals or children)
            and shortage.refused_bytes(text) > 0
        )
        if is_hopeless:
            return None
        visible, order = cards.visible(), cards.pinned() or self.grant.order
        tried = [visible[r.ordinal] for r in refusals if visible[r.ordinal] in order]
        met_cap = any(refusal.by_cap for refusal in refusals) or shortage.met_a_cap(text)
        held_to_its_word = self.is_declared and set(tried) <= set(self.grant.cards)
        if report.passed and held_to_its_word and not self.grant.exclusive:
            return None
        return Evidence(
            outcome="passed" if report.passed else "failed" if report.failed else "skipped",
            met_cap=met_cap and self.is_capped,
            ran_out=bool(refusals) or shortage.ran_out(text),
            looked=bool(meter.allocator.looks) or shortage.found_too_little(text, wordings),
            asserted=isinstance(error, AssertionError | pytest.fail.Exception),
            children=children,
            least_bytes=least,
            cards=max((order.index(uuid) + 1 for uuid in tried), default=0),
        )

    @property
    def capacity_bytes(self) -> int:
        return max(
            card.capacity_bytes
            for card in self._tenant.welcome.cards
            if card.uuid in self.grant.order
        )

    def cap_note(self) -> str:
        failed_on, grant = (
            [r.ordinal for r in self._meter.allocator.refusals if r.by_cap],
            self.grant,
        )
        if grant.cards and max(failed_on, default=0) >= len(grant.cards):
            return f"PyTorch was kept off cuda:{max(failed_on)}, which this test had not leased."
        if grant.exclusive or not failed_on:
            return ""
        size = format_size(grant.memory_bytes)
        return f"PyTorch was capped at this test's lease: {size} ({grant.source})."

    def finish(self, forget: bool, next_name: str | None, asks_at_once: bool) -> Usage:
        """Hand back what the test has left, and end the lease. Returns its usage.

        `next_name` is "" where any test will do, and None after the last.
        """
        failed = self.outcome != "passed"
        if failed:  # pytest keeps the frames for a debugger, and with them their tensors
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
        uncounted = self.outcome == "failed" and not self._meter.allocator.is_started
        self._meter.hand_back(self._fixtures.allocated_bytes(), thorough=uncounted)
        outcome, activity = "retried" if self.again else self.outcome, self.activity()
        if crowded_out := bool(self.again and self.again.cause is not Cause.LEASE):
            activity = changed(activity, crowded_out=crowded_out)
        if self.needs:
            activity = changed(activity, needs=self.needs)
        forget |= self._meter.is_blind
        self._tenant.release_later(self.grant, outcome, activity, forget)
        if forget or not self._may_go_on(activity):
            self._tenant.following = {}
        following = self._tenant.following
        goes_on = following and (next_name == "" or next_name in following)
        if goes_on or (asks_at_once and activity.idle):  # the daemon has nothing to add
            return _NO_USE
        return self._tenant.send_release()
