"""No card stays empty behind something that is not coming."""

from simulation.bench import Bench

from leased.core import events
from leased.core.needs import Test as Named
from leased.core.records import Record
from leased.protocol import (
    Activity,
    Demand,
    Fixture,
    GoOnCall,
    Grant,
    Held,
    PlanCall,
    Recall,
    Refusal,
    ReleaseCall,
    Shed,
)
from leased.units import GIB

FOR_EVER = 1e9


def behind_a_hung_test():
    bench = Bench(gib=[80])
    bench.timed = False
    bench.ask("hung", 1, FOR_EVER)
    return bench


def test_a_new_test_that_cannot_run_again_starts_beside_a_hung_one_and_others_get_in():
    bench = behind_a_hung_test()
    bench.seconds["new"] = 1
    bench.join(101, metered=True)
    bench.request(101, "new")
    bench.ask("small", 2, 1)
    bench.run(25)
    assert list(bench.started) == ["hung"]
    bench.run(20)
    assert set(bench.started) == {"hung", "new", "small"}
    [grant] = bench.told(101, Grant)
    assert not grant.exclusive


def test_a_new_test_without_a_meter_waits_for_a_whole_card_and_blocks_nobody():
    bench = behind_a_hung_test()
    bench.join(101)
    bench.request(101, "new", repeats=True)
    bench.ask("small", 2, 1)
    bench.run(45)
    assert list(bench.started) == ["hung", "small"]


def test_a_test_that_needs_the_whole_card_names_the_overdue_holder_and_blocks_nobody():
    bench = behind_a_hung_test()
    bench.ask("whole", 79, 1)
    bench.ask("small", 2, 1)
    bench.run(45)
    assert list(bench.started) == ["hung", "small"]
    [waiter] = bench.machine.view.queue(bench.now)
    assert "overdue lease 1 to end, held for 45s" in waiter.reason and "hung" in waiter.reason
    assert waiter.expected_seconds is None


def test_a_large_test_does_not_starve_behind_a_stream_of_long_ones():
    bench = Bench(timed=False)
    bench.ask("running", 8, 100)
    bench.ask("large", 20, 1)
    bench.run(600, bench.stream(8, seconds=100))
    assert bench.started["large"] < 500


def test_a_third_run_that_waits_for_an_empty_card_does_not_keep_new_jobs_out():
    bench = Bench(timed=False)
    bench.seconds.update(neighbour=FOR_EVER, leaker=1)
    bench.join(101)
    bench.request(101, "neighbour", 1)
    bench.join(102)
    bench.request(102, "leaker", demand=Demand(exclusive=True, alone=True))
    bench.ask("newcomer", 1, 1)
    bench.run(45)
    assert list(bench.started) == ["neighbour", "newcomer"]


def test_a_waiter_that_is_tied_to_a_busy_card_says_so():
    bench = Bench(cards=2)
    bench.ask("running", 20, 99)
    bench.join(101)
    bench.request(101, "tied", 10, pinned_order=["c0", "c1"])
    bench.sample()
    [waiter] = bench.machine.view.queue(bench.now)
    assert waiter.reason.endswith("card 1 is idle, but its process is tied to card 0")


def test_a_suite_whose_waits_have_run_out_gives_up_on_a_stuck_host_but_not_on_a_busy_one():
    for seconds, outcome in ((FOR_EVER, Refusal), (105, Grant)):
        bench = Bench(timed=False)
        bench.seconds["impatient"] = 1
        bench.run(100 if outcome is Grant else 0)
        bench.ask("holder", 20, seconds - bench.now)
        bench.run(100 - bench.now)
        bench.join(101)
        bench.request(101, "impatient", 20, timeout_seconds=60, impatient_seconds=1)
        bench.run(6)
        assert [type(reply) for reply in bench.told(101, Grant | Refusal)] == [outcome]


def test_a_job_that_is_stopped_as_it_gives_up_its_fixtures_loses_its_place():
    bench = Bench(timed=False)
    bench.seconds.update(test101=1, test102=1, small=1)
    bench.sample = lambda: bench.show("c0", bench.now, {101: 9 * GIB, 102: 9 * GIB})
    for tenant in (101, 102):
        bench.join(tenant)
        bench.feed(events.Planned(tenant, [Named("later", Demand(memory_bytes=GIB), index=0)]))
        held = Held(card="c0", context=True, counted_bytes=17 * GIB // 2)
        fixture = Fixture(name="model", bytes={"c0": held.counted_bytes})
        bench.request(tenant, f"test{tenant}", 10, held=[held], live=[fixture], sheds=True, shed=1)
    bench.run(1)
    assert [shed.level for shed in bench.told(102, Shed)] == [2]
    bench.run(20)
    assert not bench.state.tenants[102].request
    assert not bench.told(102, Grant | Refusal)


def test_a_new_test_of_two_cards_also_starts_beside_a_hung_one():
    bench = Bench(cards=2, gib=[80, 80], timed=False)
    bench.ask("hung", 1, FOR_EVER)
    bench.seconds["pair"] = 1
    bench.join(101, metered=True)
    bench.request(101, "pair", count=2)
    bench.run(45)
    [grant] = bench.told(101, Grant)
    assert len(grant.cards) == 2 and not grant.exclusive


def reusing(sizes, dispatch=False):
    """Tenant 101 has asked by name for the first of these quick tests, and may reuse its lease."""
    bench, names = Bench(gib=[80], timed=False), [f"test{n}" for n in range(len(sizes))]
    bench.seconds.update(dict.fromkeys(names, FOR_EVER))
    for name, gib in zip(names, sizes, strict=True):
        bench.records[name] = Record((gib * GIB,), (1,), 0.01, is_counted=True)
    bench.join(101, metered=True)
    bench.state.tenants[101].reuse.quick_tests = 5
    tests = [Named(name, index=index) for index, name in enumerate(names)]
    bench.feed(events.Planned(101, tests, PlanCall(first=True, last=True, dispatch=dispatch)))
    bench.request(101, names[0], keeps=True)
    bench.sample()
    [grant] = bench.told(101, Grant)
    return bench, grant


def test_a_worker_that_asks_for_a_test_by_name_may_reuse_its_lease_too():
    _, grant = reusing([1, 1, 1], dispatch=True)
    assert {test.name for test in grant.following} == {"test1", "test2"}


def test_a_small_test_that_hangs_under_a_large_ones_lease_keeps_only_its_own_size():
    bench, grant = reusing([70, 1, 70])
    ended = ReleaseCall(lease=grant.lease, activity=Activity())
    bench.feed(events.NextTestBegun(101, GoOnCall(previous=ended, name="test1")))
    bench.ask("neighbour", 60, 1)
    bench.run(1.5)
    assert bench.told(101, Recall) and "neighbour" not in bench.started
    bench.run(5)
    assert "neighbour" in bench.started
