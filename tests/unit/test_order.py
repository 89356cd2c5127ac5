"""The queue's rules, on the core alone and in simulated time."""

import dataclasses
import functools

from simulation.bench import Bench

from leased.core import events
from leased.core.needs import Test as Named
from leased.core.queue import forecast
from leased.core.records import Record
from leased.protocol import Activity, Demand, Held, ReleaseCall, Usage
from leased.units import GIB


def planned(name, gib):
    return Named(name, Demand(memory_bytes=int(gib * GIB)), index=0)


def test_a_large_test_behind_an_endless_stream_starts_when_those_running_end():
    for cards, timed in ((1, True), (1, False), (2, True), (2, False)):
        bench = Bench(cards, timed)
        for number in range(4 * cards):
            bench.ask(f"running{number}", 4, seconds=1 + number % 4)
        bench.ask("large", 20, seconds=1, count=cards)
        bench.run(10, bench.stream(4, seconds=2))
        assert bench.started["large"] == 4


def test_a_card_that_has_emptied_for_a_test_of_two_is_not_filled_while_the_other_empties():
    for timed in (True, False):
        bench = Bench(2, timed)
        bench.ask("short", 20, seconds=1, cards=["c0"])
        bench.ask("long", 20, seconds=4, cards=["c1"])
        bench.ask("pair", 20, seconds=1, count=2)
        bench.ask("later", 20, seconds=9, cards=["c0"])
        bench.run(6)
        assert (bench.started["pair"], bench.started["later"]) == (4, 5)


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
    bench.feed(events.Released(1, ReleaseCall()))
    bench.show("c0", 0.4, {})
    assert "second" not in bench.started
    bench.show("c0", 0.5, {1: 20 * GIB})
    assert "second" not in bench.started
    bench.sample()
    assert "second" in bench.started


def test_the_margin_follows_the_spread_of_the_last_runs():
    def size_after(*peaks):
        runs = (Record((peak,), (1,), 1.0) for peak in peaks)
        return functools.reduce(Record.followed_by, runs).need().bytes

    assert size_after(1000, 1000) == 1010
    assert size_after(1000, 950) == 1050
    assert size_after(1000, 100) == 1100
    assert size_after(9000, *[1000] * 5) == 1010


def test_a_short_test_does_not_pass_if_its_fixture_would_stay_in_the_way():
    bench = Bench()
    bench.ask("running", 12, seconds=10)
    bench.ask("large", 20, seconds=1)
    bench.timed = False
    bench.records["builder"] = Record((6 * GIB,), (1,), 1.0, fixture_bytes=5 * GIB)
    bench.ask("builder", 6, seconds=1)
    bench.run(15)
    assert bench.started == {"running": 0, "large": 10, "builder": 11}


def test_a_stall_on_one_card_does_not_wait_for_work_on_another():
    bench = Bench(cards=2)
    bench.ask("elsewhere", 1, seconds=99)  # takes c0
    bench.records["builder"] = Record((3 * GIB,), (1,), 1.0, fixture_bytes=2 * GIB)
    bench.seconds["builder"] = 1
    for tenant in (101, 102):
        bench.join(tenant, cards=["c1"])
        bench.feed(events.Planned(tenant, [planned("later", 22.5)]))
    bench.show("c1", 0, {101: GIB // 2, 102: GIB // 2})
    for tenant in (101, 102):
        bench.request(tenant, "builder", pinned_order=["c1"])
    bench.feed(events.Tick())
    assert "builder" in bench.started


def test_a_worker_starts_if_only_the_end_of_its_job_frees_its_controllers_context():
    bench = Bench()
    bench.seconds["small"] = 1
    other, controller, worker = 101, 102, 103
    bench.join(other)
    bench.join(controller, job_id="xdist", supervisor=True)
    bench.join(worker, job_id="xdist")
    bench.feed(events.Planned(worker, [planned("large", 23)]))
    bench.show("c0", 0, {other: GIB // 2, controller: GIB // 2})
    bench.request(other, "large", 23, pinned_order=["c0"])
    bench.request(worker, "small", 1)
    bench.feed(events.Tick())
    assert list(bench.started) == ["small"]


def test_an_unnamed_context_stays_its_tenants_through_a_restart():
    def keeps_a_context(bench, tenant):
        bench.join(tenant)
        bench.now += 1
        bench.request(tenant, "waits", 23, held=[Held(card="c0", context=True)])

    before = Bench()
    keeps_a_context(before, 101)
    before.show("c0", before.now, {}, used=2 * GIB)
    after = before.restarted()
    keeps_a_context(after, 102)
    after.show("c0", after.now, {}, used=600 * 2**20)  # both are smaller than is assumed
    holdings = after.state.cards["c0"].holdings
    assert {tenant: h.charged_bytes >> 20 for tenant, h in holdings.items()} == {101: 600, 102: 600}


def test_a_restart_keeps_all_of_a_running_lease_and_its_fixtures_size():
    before = Bench(timed=False)
    before.records["builder"] = Record((6 * GIB,), (1,), 1.0, fixture_bytes=5 * GIB)
    before.ask("builder", 6, seconds=99)
    [was], [adopted] = before.state.leases.values(), before.restarted().state.leases.values()
    assert adopted.need.fixture_bytes == 5 * GIB
    assert adopted == dataclasses.replace(was, was_unseen=True)


def test_an_estimate_too_large_for_the_first_card_keeps_the_cards_in_cudas_order():
    bench = Bench(cards=2, gib=(24, 80))
    bench.records["pair"], bench.seconds["pair"] = Record((24 * GIB,), (2,), 1.0), 1
    bench.join(101)
    bench.request(101, "pair", pinned_order=["c0", "c1"])
    bench.sample()
    assert bench.state.tenants[101].lease.cards == ("c0", "c1")


def test_a_large_context_is_the_projects_and_no_overrun():
    bench, context = Bench(), 1300 * 2**20
    bench.ask("exact", 2, seconds=99, metered=True)
    bench.now = 0.5
    bench.show("c0", 0.2, {1: context + 2 * GIB})
    activity = Activity(held=[Held(card="c0", context=True, peak_bytes=2 * GIB)])
    bench.feed(events.Released(1, ReleaseCall(activity=activity)))
    replies = [a.reply for a in bench.show("c0", 0.5, {1: context}) if isinstance(a, events.Tell)]
    assert replies == [Usage(peak_bytes=2 * GIB, count=1, data_bytes={"c0": 0}, alone=True)]
    assert bench.state.tenants[1].project.context_bytes == context
