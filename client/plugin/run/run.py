"""One run of one test under one lease: its cap, its measurements and its verdicts."""

import sys
from collections import Counter
from collections.abc import Sequence

import pytest

from leased.client.block import Lease, describe
from leased.client.compat.pytest import printed, requested_names
from leased.client.demand import has_size
from leased.client.footprint import Footprint
from leased.client.meter.page import Refuser
from leased.client.plugin.judge import shortage
from leased.client.plugin.judge.verdict import Again, Cause, Shortage
from leased.client.plugin.options import Options
from leased.client.plugin.report.summary import exact, marker_for
from leased.client.plugin.run.fixtures import WideFixtures, on_each_card
from leased.client.ports import free_port
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.protocol import Activity, Demand, Grant, Usage
from leased.structs import changed
from leased.terms import QUICK_SECONDS, TOLERANCE_BYTES
from leased.units import Size, format_size

LONG_WAIT_SECONDS = 1.0  # for growth. A shorter one is no more than a busy host's delays
_NO_USE = Usage(peak_bytes=0)


class Run:
    def __init__(
        self,
        item: pytest.Item,
        declared: Demand,
        grant: Grant,
        waited_seconds: float,
        tenant: Tenant,
        footprint: Footprint,
        fixtures: WideFixtures,
        can_repeat: bool,
        is_strict: bool,
    ) -> None:
        self.item, self.grant, self._waited_seconds = item, grant, waited_seconds
        self._is_sized = has_size(declared)
        self.is_declared = self._is_sized or declared.count == 0
        self.outcome = "skipped"  # until its body has passed
        self.again: Again | None = None
        self.needs = ""  # as in `Activity`
        self.has_grown = self.has_stepped_aside = False
        self.is_unchecked = False  # it has a limit, and no figure to compare with that
        self.is_final = not can_repeat
        self._tenant, self._footprint, self._fixtures = tenant, footprint, fixtures
        self._leasing, self._page = tenant.leasing, tenant.page
        self._port = tenant.enter(grant)
        self._found = list(fixtures.live.values())
        self._used = set(getattr(item, "fixturenames", ()))
        self._fixture_bytes, self.began_at = 0, monotonic()
        self._last_activity: Activity | None = None  # if it was measured after its teardown
        self.grown_seconds = 0.0  # how long it has waited to grow, as of its last report
        footprint.begin(grant)
        self._is_strict = is_strict and self.is_declared
        if self._page:  # a lease grows instead
            self.is_capped = self._is_strict and not grant.exclusive
        else:  # a cap on one rank would leave the others waiting for it in a collective
            may_cap = not (
                grant.exclusive or self._leasing.has_ranks or tenant.link.welcome.simulated
            )
            self.is_capped = may_cap and bool(grant.cards) and (can_repeat or self._is_sized)
        self._set_cap()

    def _set_cap(self) -> None:
        if self.is_capped:
            own = self._fixtures.among(self._fixtures.used_by(self.item))
            self._footprint.cap(
                self.grant, on_each_card(own, "total" if self._page else "allocated")
            )
        elif not self._page:
            self._footprint.lift_cap()

    def resume(self, grant: Grant, waited_seconds: float) -> None:
        """Go on under a new lease, having given up the first to wait for a lock."""
        self.grant, self.has_stepped_aside = grant, True
        self._waited_seconds += waited_seconds
        self._set_cap()

    @property
    def waited_seconds(self) -> float:
        """For its lease, and to grow."""
        return self._waited_seconds + self.grown_seconds

    def lease(self) -> Lease:
        port = self._port if len(self.grant.cards) > 1 else free_port(self._port)
        return describe(self._tenant, self.grant, self.waited_seconds, port)

    def make_final(self) -> None:
        """What other tests left in a wide fixture ends with it. So no second run, and no cap."""
        self.is_final = True
        self._footprint.lift_cap()

    def note(self, report: pytest.TestReport) -> None:
        if self._page:
            self.grown_seconds, self.has_grown = self._page.waited_seconds, self._page.has_asked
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
        activity, cards = (
            self._footprint.activity(own, self._fixture_bytes),
            self._tenant.visible.cards,
        )
        if cards and (picks := cards.picks()) is not None:
            activity = changed(activity, picks_cards=picks, pinned_order=cards.pinned() or ())
        if self._page and self._page.goes_by_numbers:
            activity = changed(activity, goes_by_numbers=True)
        return activity

    def measure(self, is_over: bool = False) -> Usage:
        """Its use so far. A process that cannot ask the daemon goes by its own figures."""
        activity = self.activity()
        self._last_activity = activity if is_over else None
        if activity.idle:
            return _NO_USE
        if not (self._tenant.is_forked or self._leasing.has_ranks or self._may_go_on(activity)):
            return self._leasing.measure(activity)
        peaks = [
            held.peak_bytes - held.estimated_bytes for held in activity.held if held.peak_bytes
        ]
        return Usage(peak_bytes=max(peaks, default=0 if self._page else None), count=len(peaks))

    def sampled_bytes(self) -> Counter[str]:
        """What NVML shows beside the context and PyTorch's cache, where the meter may miss some."""
        if self._footprint.is_idle or self._tenant.is_forked:
            return Counter()
        if self._page and not self._footprint.had_children():
            return Counter()
        activity = self.activity()
        cache = Counter({held.card: held.cache_bytes for held in activity.held})
        return Counter(self._leasing.measure(activity).data_bytes) - cache

    def _may_go_on(self, activity: Activity) -> bool:
        if not self._leasing.following or self.outcome == "failed" or self.again or self.needs:
            return False
        is_quick = activity.idle or monotonic() - self.began_at < QUICK_SECONDS
        has_same_fixtures = list(self._fixtures.live.values()) == self._found
        is_as_found = self._footprint.is_as_found and (self._page or activity.idle)
        return bool(is_quick and is_as_found and has_same_fixtures and self._leasing.may_go_on())

    def figure(self, usage: Usage) -> int | None:
        """The peak as people know it: PyTorch's own figure, where PyTorch is all that it used."""
        if usage.peak_bytes and self._footprint.allocator.is_started:
            reserved, allocated = self._footprint.pytorch_peaks(self._own("allocated"))
            if allocated and usage.peak_bytes <= reserved + TOLERANCE_BYTES:
                return allocated
        return usage.peak_bytes

    def exceeds(self, figure: int | None, size: Size) -> bool:
        card = self._tenant.card(self.grant.order[0])
        return figure is not None and figure > size.on(card.capacity_bytes)

    def breach(self, options: Options) -> str:
        """Why a test that has passed must fail, if it must."""
        limit = None if self._is_sized else options.limit
        if not (limit or self._is_strict):
            return ""
        usage = self.measure()
        figure, marker = self.figure(usage), marker_for(usage)
        self.is_unchecked = figure is None and not self._leasing.has_ranks
        if self._is_strict and usage.overrun:
            return f"leased: the test {usage.overrun} (--leased-strict). Declare {marker}"
        if limit and self.exceeds(figure, limit):
            return (
                f"leased: the test peaked at {exact(figure or 0)}, over --leased-limit {limit}, "
                f"and declares no size. Add {marker}"
            )
        return ""

    def _refusers(self) -> dict[str, Refuser]:
        """A doubt may cost the test a second run, but never a failure."""
        return self._footprint.refusers(gives_benefit=self.is_final or self.is_capped)

    def shortage(self, error: BaseException | None, wordings: Sequence[str]) -> Shortage | None:
        """What the run has lacked, if anything. It may have lacked that alone too."""
        footprint = self._footprint
        refusers = set((refused := self._refusers()).values())
        has_waited = self._page and self._page.waited_seconds >= LONG_WAIT_SECONDS
        met_cap = self.is_capped and not self._page and footprint.has_pytorch_run_out()
        if error is None and not refusers & {Refuser.DAEMON, Refuser.DRIVER}:
            # It may have backed off to a smaller batch, which is its right under its own size.
            return Shortage(Cause.REFUSED) if met_cap and not self.is_declared else None
        output = printed(self.item) if footprint.had_children() else []
        text = "" if error is None else shortage.text_of(error, output)
        ran_out = shortage.ran_out(text) and Refuser.CARD not in refusers
        if footprint.has_faulted() or Refuser.CAP in refusers:
            return None
        if met_cap or (ran_out and self.is_capped and not self._page):
            return None if self._is_strict else Shortage(Cause.REFUSED)
        is_blind = bool(text) and footprint.may_have_missed
        if Refuser.DAEMON in refusers:
            cause = Cause.REFUSED
        elif Refuser.DRIVER in refusers:
            cause = Cause.RAN_OUT
        elif has_waited and error is not None:
            cause = Cause.WAITED
        elif ran_out:
            cause = Cause.RAN_OUT
        elif shortage.has_wording(text, wordings) or (is_blind and shortage.found_too_little(text)):
            cause = Cause.TOO_LITTLE
        elif shortage.found_port_in_use(text) and not self._leasing.has_ranks:
            return Shortage(Cause.PORT)
        else:
            return None
        order = self._tenant.pinned_order() or self.grant.order
        used = {h.card: h.peak_bytes for h in self.activity().held if h.card in order}
        cards = (order.index(uuid) + 1 for uuid, size in used.items() if size or uuid in refused)
        capacity = max(self._tenant.card(uuid).capacity_bytes for uuid in self.grant.order)
        return Shortage(
            cause,
            least_bytes=min(max(used.values(), default=0), capacity),
            cards=max(cards, default=0),
            is_hearsay=cause is Cause.RAN_OUT and not (refusers or is_blind),
        )

    def cap_note(self) -> str:
        """What to say of a run that has met a cap."""
        if not self.is_capped:
            return ""
        size = f"{format_size(self.grant.memory_bytes)} ({self.grant.source})"
        if not self._page:
            has_met = self._footprint.has_pytorch_run_out()
            return f"PyTorch was capped at this test's lease: {size}." if has_met else ""
        for uuid, refuser in self._refusers().items():
            if refuser is Refuser.CAP and uuid in self.grant.cards:
                return f"the test met the cap of its lease, {size}, under --leased-strict."
            if refuser is Refuser.CAP:
                card = f"card {self._tenant.card(uuid).index}"
                return f"the test was kept off {card}, which it had not leased (--leased-strict)."
        return ""

    def finish(self, forget: bool, next_name: str | None, asks_at_once: bool) -> Usage:
        """Hand back what the test has left, and end the lease. Returns its usage.

        `next_name` is "" where any test will do, and None after the last.
        """
        failed = self.outcome != "passed"
        if failed:  # pytest keeps the frames for a debugger, and with them their tensors
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
        self._leasing.meet()
        uncounted = self.outcome == "failed" and not self._footprint.allocator.is_started
        has_freed = self._footprint.hand_back(self._fixtures.allocated_bytes(), thorough=uncounted)
        is_current = self._last_activity and not (has_freed or self._leasing.has_ranks)
        activity = (is_current and self._last_activity) or self.activity()
        outcome = "retried" if self.again else self.outcome
        if crowded_out := bool(self.again and self.again.cause is not Cause.REFUSED):
            activity = changed(activity, crowded_out=crowded_out)
        if self.needs:
            activity = changed(activity, needs=self.needs)
        forget |= self._footprint.is_blind
        self._tenant.release_later(self.grant, outcome, activity, forget)
        if forget or not self._may_go_on(activity):
            self._leasing.following.clear()
        following = self._leasing.following
        goes_on = following and (next_name == "" or next_name in following)
        if goes_on or (asks_at_once and activity.idle):  # the daemon has nothing to add
            return _NO_USE
        return self._leasing.send_release()
