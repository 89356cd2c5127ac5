"""The queue's rules, on the core alone and in simulated time."""

from leased.core import events, forecast, invariants
from leased.core.memento import memento_of
from leased.core.model import Card, Held, State
from leased.core.needs import Demand
from leased.core.needs import Test as Named
from leased.core.scheduler import Scheduler
from leased.core.sizes import Project, Record
from leased.units import GIB, Size


class Bench:
    """Each request is a tenant of its own, which leaves when its time is up."""

    def __init__(self, cards=1, timed=True):
        self.state = State({f"c{n}": Card(f"c{n}", n, "card", 24 * GIB) for n in range(cards)})
        self.scheduler, self.project, self.timed = Scheduler(self.state), Project(0, "p"), timed
        self.now, self.started, self.seconds, self._ends = 0.0, {}, {}, {}

    def feed(self, event):
        for action in self.scheduler.handle(event, self.now):
            if isinstance(action, events.Grant):
                self.started[action.lease.name] = self.now
                self._ends[action.lease.tenant.id] = self.now + self.seconds[action.lease.name]
        invariants.check(self.state)

    def ask(self, name, gib, seconds, count=1, priority=0):
        tenant, self.seconds[name] = self.state.new_id(), seconds
        if self.timed:
            self.project.learn(name, Record((gib * GIB,), (count,), seconds))
        self.feed(events.Joined(tenant, self.project, priority=priority))
        self.feed(events.Requested(tenant, Named(name, Demand(Size(gib * GIB), count))))
        self.sample()

    def sample(self):
        for uuid in self.state.cards:
            self.feed(events.Sampled(uuid, self.now, 0, 0, {}))

    def run(self, seconds, each_step=lambda: None):
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            for tenant in [tenant for tenant, end in self._ends.items() if end <= self.now]:
                del self._ends[tenant]
                self.feed(events.Left(tenant))
            self.sample()
            each_step()

    def stream(self, gib, seconds, priority=0):
        def top_up():
            while len(self.state.requests) < 3:
                self.ask(f"small{self.state.next_id}", gib, seconds, priority=priority)

        return top_up


def test_a_large_test_behind_an_endless_stream_starts_when_those_running_end():
    for cards, timed in ((1, True), (1, False), (2, True), (2, False)):
        bench = Bench(cards, timed)
        for number in range(4 * cards):
            bench.ask(f"running{number}", 4, seconds=1 + number % 4)
        bench.ask("large", 20, seconds=1, count=cards)
        bench.run(10, bench.stream(4, seconds=2))
        assert bench.started["large"] == 4


def test_a_small_test_passes_only_if_it_will_not_delay_the_first():
    bench = Bench()
    bench.ask("running", 12, seconds=10)
    bench.ask("large", 20, seconds=1)
    bench.ask("long", 6, seconds=11)
    bench.ask("short", 6, seconds=9)
    bench.ask("tiny", 1, seconds=100)
    expected = forecast.expected_starts(bench.state, bench.now)
    bench.run(15)
    assert bench.started == {"running": 0, "short": 0, "tiny": 0, "large": 10, "long": 11}
    assert list(expected.values()) == [10, 11]


def test_low_priority_yields_but_gets_its_turn():
    bench = Bench()
    bench.ask("running", 20, seconds=1)
    bench.ask("low", 20, seconds=1, priority=-1)
    bench.run(130, bench.stream(20, seconds=1, priority=1))
    assert 120 <= bench.started["low"] <= 125


def test_a_released_lease_is_charged_until_a_later_sample():
    bench = Bench()
    bench.ask("first", 20, seconds=99)
    bench.ask("second", 20, seconds=1)
    bench.now = 0.5
    bench.feed(events.Released(1, "passed"))
    bench.feed(events.Sampled("c0", 0.4, 0, 0, {}))
    assert "second" not in bench.started
    bench.feed(events.Sampled("c0", 0.5, 20 * GIB, 20 * GIB, {1: events.Use(20 * GIB, 0)}))
    assert "second" not in bench.started
    bench.sample()
    assert "second" in bench.started


def test_the_margin_follows_the_spread_of_the_last_runs():
    def size_after(*peaks):
        project = Project(0, "p")
        for peak in peaks:
            record = project.learn("t", Record((peak,), (1,), 1.0))
        return record.need.memory.bytes

    assert size_after(1000, 1000) == 1010
    assert size_after(1000, 950) == 1050
    assert size_after(1000, 100) == 1100
    assert size_after(9000, *[1000] * 5) == 1010


def test_a_short_test_does_not_pass_if_its_fixture_would_stay_in_the_way():
    bench = Bench()
    bench.ask("running", 12, seconds=10)
    bench.ask("large", 20, seconds=1)
    bench.timed = False
    bench.project.learn("builder", Record((6 * GIB,), (1,), 1.0, fixture_bytes=5 * GIB))
    bench.ask("builder", 6, seconds=1)
    bench.run(15)
    assert bench.started == {"running": 0, "large": 10, "builder": 11}


def test_caution_on_one_card_does_not_wait_for_work_on_another():
    bench = Bench(cards=2)
    bench.ask("elsewhere", 1, seconds=99)  # takes c0
    bench.project.learn("builder", Record((3 * GIB,), (1,), 1.0, fixture_bytes=2 * GIB))
    bench.seconds["builder"] = 1
    context = events.Use(GIB // 2, GIB // 2)
    for tenant in (101, 102):
        bench.feed(events.Joined(tenant, bench.project, cards=("c1",)))
        bench.feed(events.Planned(tenant, [Named("later", Demand(Size(int(22.5 * GIB))), index=0)]))
    bench.feed(events.Sampled("c1", 0, GIB, GIB, {101: context, 102: context}))
    bench.feed(events.Requested(101, Named("builder", Demand()), pinned_order=("c1",)))
    bench.feed(events.Requested(102, Named("builder", Demand()), pinned_order=("c1",)))
    bench.feed(events.Tick())
    assert "builder" in bench.started


def test_a_worker_starts_if_only_the_end_of_its_job_frees_its_controllers_context():
    bench, large = Bench(), Named("large", Demand(Size(23 * GIB)), index=0)
    bench.seconds["small"] = 1
    other, controller, worker = 101, 102, 103
    bench.feed(events.Joined(other, bench.project))
    bench.feed(events.Joined(controller, bench.project, job_id="xdist", supervisor=True))
    bench.feed(events.Joined(worker, bench.project, job_id="xdist"))
    bench.feed(events.Planned(worker, [large]))
    context = events.Use(GIB // 2, GIB // 2)
    bench.feed(events.Sampled("c0", 0, GIB, GIB, {other: context, controller: context}))
    bench.feed(events.Requested(other, large, pinned_order=("c0",)))
    bench.feed(events.Requested(worker, Named("small", Demand(Size(GIB)))))
    bench.feed(events.Tick())
    assert list(bench.started) == ["small"]


def test_an_unnamed_context_stays_its_tenants_through_a_restart():
    def keeps_a_context(bench, tenant):
        bench.feed(events.Joined(tenant, bench.project))
        bench.feed(events.Requested(tenant, None, held={"c0": Held(context=True)}))

    before, after = Bench(), Bench()
    keeps_a_context(before, 101)
    after.feed(events.Joined(101, after.project))
    after.feed(events.Adopted(101, memento_of(before.state.tenants[101])))
    keeps_a_context(after, 102)
    after.feed(events.Sampled("c0", 0, 600 * 2**20, 0, {}))  # both are smaller than is assumed
    holdings = after.state.cards["c0"].holdings
    assert {tenant: h.charged_bytes >> 20 for tenant, h in holdings.items()} == {101: 600, 102: 600}


def test_an_estimate_too_large_for_the_first_card_keeps_the_cards_in_cudas_order():
    bench = Bench(cards=2)
    bench.state.cards["c1"].capacity_bytes = 80 * GIB
    bench.project.learn("pair", Record((24 * GIB,), (2,), 1.0))
    bench.seconds["pair"] = 1
    bench.feed(events.Joined(101, bench.project))
    bench.feed(events.Requested(101, Named("pair", Demand()), pinned_order=("c0", "c1")))
    bench.sample()
    assert bench.state.tenants[101].lease.cards == ["c0", "c1"]


def test_a_large_pytorch_context_is_the_projects_and_no_overrun():
    bench, context = Bench(), 1300 * 2**20
    bench.ask("exact", 2, seconds=99)
    bench.now = 0.5
    held = {"c0": Held(True, peak_bytes=2 * GIB)}
    bench.feed(
        events.Sampled("c0", 0.2, 0, 0, {1: events.Use(context + 2 * GIB, context + 2 * GIB)})
    )
    bench.feed(events.Released(1, "passed", events.Activity(held, children=False, allocator=True)))
    sample = events.Sampled("c0", 0.5, context, context, {1: events.Use(context, context)})
    answer = bench.scheduler.handle(sample, 0.5)[-1]
    assert (answer.usage.peak_bytes, answer.usage.overrun) == (2 * GIB, "")
    assert bench.project.context_bytes == context
