"""Each timing and threshold of the scheduler, pinned from both sides in simulated time."""

from collections import defaultdict

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.figures import GpuProcess, Sample
from leased.core.limits import Limits, UserLimits
from leased.core.needs import Need
from leased.core.needs import Test as Named
from leased.core.plan import Plan
from leased.core.records import Facts, Record
from leased.core.state import Blocked
from leased.protocol import (
    Activity,
    Demand,
    Fixture,
    Grant,
    GrowCall,
    Grown,
    Held,
    HelloCall,
    PlanCall,
    Recall,
    Refusal,
    ReleaseCall,
    Shed,
    Usage,
)
from leased.units import GIB, MIB

FOR_EVER = 1e9
CONTEXT = 600 * MIB
OUTSIDER = GpuProcess(9999, "python", start_ticks=1)


def host(*gib, **rules):
    """A bench on which nothing has been learned, and tests run until they are released."""
    bench = Bench(len(gib) or 1, timed=False, gib=gib or [24], **rules)
    bench.seconds = defaultdict(lambda: FOR_EVER)
    return bench


def asks(bench, tenant, gib, **call):
    bench.join(tenant)
    bench.request(tenant, f"t{tenant}", gib, **call)


def tick(bench, now):
    bench.now = now
    bench.sample()
    bench.feed(events.Tick())


def plans(bench, tenant, sizes, dispatch=False):
    demands = {name: Demand(memory_bytes=gib and int(gib * GIB)) for name, gib in sizes.items()}
    tests = [Named(name, demands[name], index=index) for index, name in enumerate(sizes)]
    bench.feed(events.Planned(tenant, tests, PlanCall(first=True, last=True, dispatch=dispatch)))


def releases(bench, tenant):
    bench.feed(events.Released(tenant, ReleaseCall(activity=Activity())))
    bench.sample()


def grows(bench, tenant, size_bytes, epoch=1):
    held = Held(card="c0", context=True)
    call = GrowCall(epoch=epoch, held=held, wanted_bytes=size_bytes, timeout_ms=10**6)
    bench.last_id += 1
    bench.feed(events.GrowthAsked(tenant, bench.last_id, call))
    bench.sample()


def blocked(bench, tenant):
    request = bench.state.tenants[tenant].request
    return request and request.blocked


def beside_outside_memory(size_bytes):
    bench, processes = host(), [OUTSIDER._replace(used_bytes=size_bytes)]
    bench.sample = lambda: bench.feed(Sample("c0", bench.now, size_bytes, processes))
    return bench


# Room


@pytest.mark.parametrize(("free_mib", "fits"), [(256, True), (255, False)])
def test_256_mib_of_a_card_are_never_granted(free_mib, fits):
    bench = host()
    bench.ask("first", 12, FOR_EVER)
    bench.ask("second", 12 - (1200 + free_mib) / 1024, FOR_EVER)
    assert ("second" in bench.started) is fits


@pytest.mark.parametrize(("spare_mib", "is_whole"), [(96, True), (97, False)])
def test_a_lease_that_leaves_96_mib_or_less_gets_the_whole_card(spare_mib, is_whole):
    bench = host()
    tenant = bench.ask("large", 24 - (256 + 600 + spare_mib) / 1024, FOR_EVER)
    assert bench.told(tenant, Grant)[0].exclusive is is_whole


@pytest.mark.parametrize(("gib", "starts_at"), [(2.3, 3), (2.5, None)])
def test_a_tenth_of_a_card_in_outside_use_is_taken_as_permanent_after_3_s(gib, starts_at):
    bench = beside_outside_memory(int(gib * GIB))
    bench.ask("large", 21, FOR_EVER)
    bench.run(5)
    assert bench.started.get("large") == starts_at


@pytest.mark.parametrize(("spare_mib", "starts"), [(250, True), (249, False)])
def test_beside_a_display_a_test_gets_what_is_left_if_that_holds_a_context_of_250_mib(
    spare_mib, starts
):
    bench = beside_outside_memory(2 * GIB)
    bench.ask("large", 22 - spare_mib / 1024, FOR_EVER)
    bench.run(5)
    assert ("large" in bench.started) is starts


def test_a_test_never_seen_starts_with_a_sixteenth_of_a_card():
    bench = host()
    bench.join(1, metered=True)
    bench.request(1, "new", repeats=True)
    bench.sample()
    assert bench.told(1, Grant)[0].memory_bytes == 1.5 * GIB


@pytest.mark.parametrize(("mib", "starts_at"), [(129, 5), (128, 0)])
def test_a_whole_card_waits_5_s_for_more_than_128_mib_of_a_dead_process(mib, starts_at):
    bench = host()
    bench.feed(Sample("c0", 0, mib * MIB, [OUTSIDER._replace(used_bytes=mib * MIB)]))
    bench.sample = lambda: bench.feed(Sample("c0", bench.now, mib * MIB))
    bench.sample()
    asks(bench, 1, None, demand=Demand(exclusive=True))
    bench.run(6)
    assert bench.started["t1"] == starts_at


@pytest.mark.parametrize(("mib", "is_named"), [(128, False), (129, True)])
def test_a_wait_names_outside_memory_of_over_half_the_headroom(mib, is_named):
    bench = beside_outside_memory(mib * MIB)
    bench.ask("holder", 20, FOR_EVER)
    waiter = bench.ask("waiter", 20, 1)
    assert ("outside any lease" in bench.machine.view.why_waiting(waiter, 0)[1]) is is_named


def test_a_wait_names_six_holders_of_a_card():
    bench = host()
    for number in range(8):
        bench.ask(f"t{number}", 1, FOR_EVER)
    _, text = bench.machine.view.why_waiting(bench.ask("waiter", 20, 1), 0)
    assert text.count(" held for ") == 6 and text.endswith("2 more")


# Samples


@pytest.mark.parametrize(("age", "starts"), [(0.9, True), (1.1, False)])
def test_nothing_is_granted_on_a_sample_over_a_second_old(age, starts):
    bench = host()
    asks(bench, 1, 1)
    bench.now = age
    bench.show("c0", 0, {})
    assert ("t1" in bench.started) is starts


@pytest.mark.parametrize(("age", "reason"), [(2.9, Blocked.SAMPLE), (3.1, Blocked.DRIVER)])
def test_the_driver_is_silent_after_3_s_without_a_sample(age, reason):
    bench = host()
    bench.sample()
    bench.now = age
    asks(bench, 1, 1)
    assert blocked(bench, 1) is reason


@pytest.mark.parametrize(
    ("sample_age", "pause", "starts"), [(0.1, 0.09, True), (0, 0.11, False), (0.12, 0.09, False)]
)
def test_the_sample_that_ended_a_lease_serves_the_next_if_it_is_recent(sample_age, pause, starts):
    bench = host()
    tenant = bench.ask("first", 1, FOR_EVER)
    bench.now = 1
    bench.feed(events.Released(tenant, ReleaseCall()))
    bench.now += sample_age
    bench.show("c0", 1, {})
    bench.now += pause
    bench.request(tenant, "second", 1)
    assert ("second" in bench.started) is starts


@pytest.mark.parametrize(("gap", "peak"), [(0.4, GIB), (0.6, None)])
def test_without_a_meter_a_peak_is_unknown_after_half_a_second_with_no_sample(gap, peak):
    bench = host()
    tenant = bench.ask("test", 2, FOR_EVER)
    bench.now = gap
    bench.show("c0", gap, {tenant: CONTEXT + GIB})
    bench.feed(events.Released(tenant, ReleaseCall()))
    bench.now += 0.01
    bench.show("c0", bench.now, {tenant: CONTEXT})
    assert bench.told(tenant, Usage)[0].peak_bytes == peak


@pytest.mark.parametrize(("gib", "was_full"), [(21.5, False), (21.7, True)])
def test_a_run_hears_that_its_card_was_over_90_percent_full(gib, was_full):
    bench = host()
    tenant = bench.ask("test", 2, FOR_EVER)
    bench.show("c0", 0, {}, used=int(gib * GIB))
    releases(bench, tenant)
    assert bench.told(tenant, Usage)[0].was_full is was_full


@pytest.mark.parametrize(("mib", "is_listed"), [(8, False), (9, True)])
def test_a_waiters_card_is_listed_once_its_total_has_moved_by_over_8_mib(mib, is_listed):
    bench = host()
    bench.ask("holder", 20, FOR_EVER)
    bench.ask("waiter", 20, 1)
    actions = bench.feed(Sample("c0", 0, mib * MIB, processes=None))
    assert (events.SampleSoon(["c0"], listed=True) in actions) is is_listed


@pytest.mark.parametrize(("now", "is_answered"), [(2.9, False), (3.1, True)])
def test_a_release_waits_2_s_for_a_silent_driver(now, is_answered):
    bench = host()
    tenant = bench.ask("test", 1, FOR_EVER)
    bench.now = 1
    bench.feed(events.Released(tenant, ReleaseCall()))
    bench.now = now
    bench.feed(events.Tick())
    assert bool(bench.told(tenant, Usage)) is is_answered


# Waits


@pytest.mark.parametrize(("learned", "overdue_at"), [(None, 30), (10, 30), (100, 130)])
def test_a_lease_is_overdue_after_30_s_and_5_s_beyond_a_quarter_over_its_length(
    learned, overdue_at
):
    bench = host()
    bench.records["hung"] = Record((GIB,), (1,), learned)
    bench.ask("hung", 10, FOR_EVER)
    waiter = bench.ask("waiter", 20, 1)
    tick(bench, overdue_at - 0.1)
    assert blocked(bench, waiter) is Blocked.MEMORY
    tick(bench, overdue_at + 0.1)
    assert blocked(bench, waiter) is Blocked.OVERDUE


def test_a_request_that_names_no_time_limit_is_refused_after_an_hour():
    bench = host()
    bench.ask("holder", 20, FOR_EVER)
    waiter = bench.ask("waiter", 20, 1)
    tick(bench, 3599)
    assert not bench.told(waiter, Refusal)
    tick(bench, 3600)
    assert bench.told(waiter, Refusal)[0].cause == "timeout"


@pytest.mark.parametrize(("now", "starts"), [(0.19, False), (0.21, True)])
def test_a_collection_waits_a_fifth_of_a_second_for_a_sample(now, starts):
    bench = host()
    asks(bench, 1, None, startup=True)
    bench.now = now
    bench.feed(events.Tick())
    assert ("t1" in bench.started) is starts


@pytest.mark.parametrize(("waited", "must_confirm"), [(0.09, False), (0.11, True)])
def test_a_grant_that_was_waited_for_must_be_confirmed_within_2_s(waited, must_confirm):
    bench = host()
    asks(bench, 1, 1, confirms=True)
    tick(bench, waited)
    tick(bench, waited + 1.9)
    assert bench.machine.view.has_lease(1)
    tick(bench, waited + 2.1)
    assert bench.machine.view.has_lease(1) is not must_confirm


@pytest.mark.parametrize(("now", "starts"), [(0.4, False), (0.5, True)])
def test_nothing_is_granted_for_half_a_second_after_a_restart(now, starts):
    before = host()
    before.join(1)
    bench = before.restarted()
    bench.seconds["t2"] = 1
    asks(bench, 2, 1)
    tick(bench, now)
    assert ("t2" in bench.started) is starts


def beside_residents(limit):
    """Tenant 1 holds 10 GiB between leases, and tenant 2 asks for 20 with this time limit."""
    bench = host()
    bench.sample = lambda: bench.show("c0", bench.now, {1: 10 * GIB + CONTEXT})
    bench.join(1)
    bench.sample()
    asks(bench, 2, 20, timeout_seconds=limit)
    return bench


@pytest.mark.parametrize(("now", "reason"), [(9.9, Blocked.RESIDENTS), (10.1, Blocked.OUTSIDE)])
def test_nobody_reserves_for_the_memory_of_a_tenant_that_has_been_idle_for_10_s(now, reason):
    bench = beside_residents(limit=1000)
    tick(bench, now)
    assert blocked(bench, 2) is reason


@pytest.mark.parametrize(("now", "starts"), [(249, True), (251, False)])
def test_a_waiter_for_other_jobs_lets_new_ones_in_for_a_quarter_of_its_time(now, starts):
    bench = beside_residents(limit=1000)
    bench.now = bench.state.tenants[1].idle_since = now
    asks(bench, 3, 1)
    bench.sample()
    assert ("t3" in bench.started) is starts


def asking_with_a_fixture(now):
    bench = beside_residents(limit=100)
    bench.now = now
    held = Held(card="c0", context=True, counted_bytes=10 * GIB)
    fixture = Fixture(name="model", bytes={"c0": 10 * GIB})
    bench.request(1, "next", 1, held=[held], live=[fixture], sheds=True)
    bench.sample()
    return bench


@pytest.mark.parametrize(("now", "levels"), [(79.9, []), (80.1, [2])])
def test_a_fixture_is_shed_for_a_waiter_at_80_percent_of_its_time(now, levels):
    assert [shed.level for shed in asking_with_a_fixture(now).told(1, Shed)] == levels


def test_a_tenant_has_15_s_to_shed():
    bench = asking_with_a_fixture(80.1)
    tick(bench, 95)
    assert blocked(bench, 1) is Blocked.SHEDDING
    tick(bench, 95.2)
    assert blocked(bench, 1) is None


def test_max_hold_ends_a_lease_after_a_wait_of_1_s_and_no_other_for_30_s():
    bench = host(limits=Limits(max_hold_seconds=5))
    bench.ask("one", 10, FOR_EVER)
    bench.ask("two", 10, FOR_EVER)
    bench.now = 10
    bench.ask("waiter", 20, 1)
    for now, ended in ((10.9, 0), (11, 1)):
        tick(bench, now)
        assert sum(isinstance(action, events.Evict) for action in bench.actions) == ended
    bench.sample = lambda: bench.show("c0", bench.now, {1: GIB})  # its memory is slow to go
    bench.sample()
    bench.feed(events.Left(1))
    for now, ended in ((40.9, 1), (41, 2)):
        tick(bench, now)
        assert sum(isinstance(action, events.Evict) for action in bench.actions) == ended


# Turns


def test_the_whole_host_costs_a_job_30_s_of_its_turn_averaged_over_10_s():
    bench = host()
    tenant = bench.state.tenants[bench.ask("whole", 23.5, FOR_EVER)]
    assert tenant.penalty_seconds(10) == pytest.approx(30 * 0.63, rel=0.02)


def test_where_users_have_weights_their_usage_is_averaged_over_five_minutes():
    bench = host(limits=Limits(users={"7": UserLimits(weight=2)}))
    tenant = bench.state.tenants[bench.ask("whole", 23.5, FOR_EVER, uid=7)]
    assert tenant.job.user.usage.penalty_seconds(300) == pytest.approx(300 / 2 * 0.63, rel=0.02)


def test_a_tiny_lease_counts_as_a_tenth_of_a_card():
    bench = host()
    tenant = bench.state.tenants[bench.ask("tiny", 0.125, FOR_EVER)]
    assert tenant.penalty_seconds(1000) == pytest.approx(3)


@pytest.mark.parametrize(("pause", "starts"), [(0.04, False), (0.06, True)])
def test_a_process_keeps_its_place_for_50_ms_between_tests(pause, starts):
    bench = host()
    bench.sample = lambda: bench.show("c0", bench.now, {1: CONTEXT})
    bench.join(1, priority=1)
    plans(bench, 1, {"first": 14, "second": 14})
    bench.request(1, "first", 14)
    bench.sample()
    asks(bench, 2, 14)
    releases(bench, 1)
    tick(bench, pause)
    assert ("t2" in bench.started) is starts


def first_of(**tests):
    """The test that a worker is given first. Each is its GiB and its seconds."""
    bench = host()
    for name, (gib, seconds) in tests.items():
        bench.records[name] = Record((int(gib * GIB),), (1,), seconds)
    bench.join(1)
    plans(bench, 1, {name: gib for name, (gib, _) in tests.items()}, dispatch=True)
    bench.request(1, from_plan=True)
    bench.sample()
    return bench.state.tenants[1].lease.name


def test_tests_are_handed_out_by_length_times_the_square_of_their_share_plus_a_tenth():
    assert first_of(small=(2.4, 8.9), large=(12, 1)) == "large"
    assert first_of(small=(2.4, 9.1), large=(12, 1)) == "small"


def test_a_test_never_timed_ranks_as_if_it_took_a_second():
    assert first_of(timed=(4, 0.9), new=(4, None)) == "new"
    assert first_of(new=(4, None), timed=(4, 1.1)) == "timed"


def offered(*tests):
    """How many of these, each its MiB and its fixture, a plan offers at once."""
    candidates = [
        (Named(f"t{n}", fixtures=frozenset([fixture]), index=n), Need(mib * MIB, count=1))
        for n, (mib, fixture) in enumerate(tests)
    ]
    plan = Plan(candidates, PlanCall(dispatch=True), [24 * GIB])
    return len(plan.offers(frozenset(), frozenset()))


def test_a_plan_offers_one_test_for_each_size_class_of_eight_fixture_groups():
    assert offered(*[(mib, "") for mib in range(1, 129)]) == 5
    assert offered(*[(mib, "") for mib in range(4096, 8192)]) == 5
    assert offered(*[(1, f"fixture{n}") for n in range(20)]) == 8


# Admission


@pytest.mark.parametrize(("new", "fraction"), [(5, 0), (6, 0.93)])
def test_a_suite_of_mostly_new_tests_is_taken_to_need_93_percent_of_a_card(new, fraction):
    needs = [Need(count=1, source="default", exclusive=True)] * new
    needs += [Need(GIB, count=1, source="learned", seconds=1)] * (10 - new)
    candidates = [(Named(f"t{n}", index=n), need) for n, need in enumerate(needs)]
    plan = Plan(candidates, PlanCall(), [24 * GIB])
    assert max(need.fraction for need in plan.largest_needs()) == fraction


def held_back(count, limit, gib=None):
    """So many suites with a test of `gib` ahead wait for one that will need the whole card."""
    bench = host()
    bench.sample = lambda: bench.show("c0", bench.now, {100: 2 * GIB})
    bench.join(100)
    plans(bench, 100, {"large": 23})
    bench.request(100, "running", 1)
    bench.sample()
    for tenant in range(1, count + 1):
        bench.join(tenant)
        plans(bench, tenant, {"later": gib})
        bench.request(tenant, f"t{tenant}", 1, timeout_seconds=limit)
    bench.sample()
    return bench


def test_room_is_kept_for_the_worst_case_for_half_of_a_requests_time():
    bench = held_back(1, limit=100)
    tick(bench, 49)
    assert blocked(bench, 1) is Blocked.ADMISSION
    tick(bench, 51)
    assert "t1" in bench.started


def test_waiters_behind_six_that_are_held_back_are_looked_at_once_a_second():
    bench = held_back(7, limit=20, gib=23)
    bench.state.tenants[7].request.deadline = 10.1
    for now, is_refused in ((10, False), (10.9, False), (11, True)):
        tick(bench, now)
        assert bool(bench.told(7, Refusal)) is is_refused
    bench.state.tenants[6].request.deadline = 11.1
    tick(bench, 11.2)
    assert bench.told(6, Refusal)


def test_waiters_behind_32_for_a_card_that_is_taken_whole_are_looked_at_once_a_second():
    bench = host()
    bench.ask("whole", 23.5, FOR_EVER)
    for tenant in range(101, 134):
        asks(bench, tenant, 1, timeout_seconds=10.1 if tenant >= 132 else 100)
    for now, refused in ((10, []), (10.9, [132]), (11, [132, 133])):
        tick(bench, now)
        assert [tenant for tenant in (132, 133) if bench.told(tenant, Refusal)] == refused


@pytest.mark.parametrize(("mib", "starts"), [(255, True), (256, False)])
def test_a_fixture_of_under_256_mib_needs_no_admission(mib, starts):
    bench = host()
    bench.records["builder"] = Record((GIB,), (1,), 1.0, fixture_bytes=mib * MIB)
    for tenant in (1, 2):
        bench.join(tenant)
        plans(bench, tenant, {"large": 23})
    bench.now = 1
    bench.request(1, "builder", 1, held=[Held(card="c0", context=True)])
    bench.show("c0", 1, {1: CONTEXT, 2: CONTEXT})
    assert ("builder" in bench.started) is starts


# Growth


def test_a_growth_is_rounded_up_to_128_mib():
    bench = host()
    grows(bench, bench.ask("test", 1, FOR_EVER, metered=True), 2 * GIB + 1)
    assert bench.told(1, Grown)[0].limit_bytes == 2 * GIB + 128 * MIB


@pytest.mark.parametrize(("gib", "now", "waits"), [(3, 0, False), (4, 1.9, True), (4, 2.1, False)])
def test_on_a_half_full_card_a_growth_waits_2_s_for_a_larger_one(gib, now, waits):
    bench = host()
    large, small = (bench.ask(name, 1, FOR_EVER, metered=True) for name in ("large", "small"))
    grows(bench, small, 2 * GIB)
    grows(bench, large, 8 * GIB)
    bench.now = now
    grows(bench, small, gib * GIB, epoch=2)
    assert bool(bench.state.tenants[small].growths) is waits


# Reuse


def reusing(sizes, quick_tests, seconds=0.01):
    """Tenant 1 has been granted the first of these tests."""
    bench = host()
    for number, gib in enumerate(sizes):
        runs = (int(gib * GIB),), (1 if gib else 0,)
        bench.records[f"t{number}"] = Record(*runs, seconds, is_counted=True)
    bench.join(1, metered=True)
    bench.state.tenants[1].reuse.quick_tests = quick_tests
    tests = [Named(name, index=index) for index, name in enumerate(bench.records)]
    bench.feed(events.Planned(1, tests))
    bench.request(1, "t0", demand=None if sizes[0] else Demand(count=0), keeps=True)
    bench.sample()
    return bench


@pytest.mark.parametrize(
    ("gib", "quick_tests", "listed"), [(1, 0, 0), (1, 3, 12), (0, 0, 8), (1, 70, 256)]
)
def test_a_grant_lists_four_tests_for_each_quick_one_so_far(gib, quick_tests, listed):
    assert len(reusing([gib] * 300, quick_tests).told(1, Grant)[0].following) == listed


@pytest.mark.parametrize(("gib", "follows"), [(8.1, True), (7.9, False)])
def test_a_slow_test_follows_only_if_it_uses_80_percent_of_the_lease(gib, follows):
    assert bool(reusing([10, gib], 1, seconds=5).told(1, Grant)[0].following) is follows


@pytest.mark.parametrize(("seconds", "follows"), [(0.24, True), (0.26, False)])
def test_a_small_test_follows_a_large_one_if_it_takes_under_250_ms(seconds, follows):
    assert bool(reusing([10, 1], 1, seconds).told(1, Grant)[0].following) is follows


def test_a_lease_is_recalled_for_any_waiter_once_its_test_has_taken_2_s():
    bench = reusing([10, 10], 1)
    bench.join(2, priority=-1)
    bench.request(2, "waiter", 20)
    tick(bench, 1.9)
    assert not bench.told(1, Recall)
    tick(bench, 2.1)
    assert bench.told(1, Recall)


# Placement


@pytest.mark.parametrize(("spare_mib", "home"), [(1200, "c0"), (1199, "c1")])
def test_a_home_holds_the_largest_test_and_two_contexts(spare_mib, home):
    bench = host(24, 80)
    bench.feed(events.Joined(1, HelloCall(), Facts(largest_bytes=24 * GIB - spare_mib * MIB)))
    assert bench.machine.view.order(1)[0] == home


@pytest.mark.parametrize(("neighbours", "home"), [(1, "c1"), (2, "c0")])
def test_a_worker_keeps_to_its_jobs_numbering_beside_one_more_neighbour(neighbours, home):
    bench = host(24, 24)
    bench.sample()
    bench.join(1, job_id="job", worker=0)
    for tenant in range(10, 10 + neighbours):
        bench.join(tenant, cards=["c1"])
    bench.join(2, job_id="job", worker=1)
    assert bench.machine.view.order(2)[0] == home


def test_no_lease_gets_pytorchs_default_port():
    bench = host()
    bench.last_id = (29500 - 12000) // 4 - 1
    assert bench.told(bench.ask("test", 1, 1), Grant)[0].port == 29504


def test_growths_that_lack_only_the_headroom_of_their_many_leases_are_a_deadlock():
    bench, tenants = host(), range(1, 10)
    for tenant in tenants:
        bench.join(tenant, metered=True)
        bench.request(tenant, f"t{tenant}", 1)
        bench.sample()
    # All hold a context, and each would fit beside 256 MiB of headroom, but not beside ten times 32.
    held = 24 * GIB - 300 * MIB - 15 * GIB
    for tenant in tenants:
        data = held - 8 * CONTEXT if tenant == 1 else 0
        call = GrowCall(
            epoch=1,
            held=Held(card="c0", context=True, counted_bytes=data),
            wanted_bytes=15 * GIB if tenant > 1 else 24 * GIB,
            timeout_ms=10**6,
        )
        bench.feed(events.GrowthAsked(tenant, 100 + tenant, call))
    tick(bench, 1)
    refusals = [refusal for tenant in tenants for refusal in bench.told(tenant, Refusal)]
    assert [refusal.cause for refusal in refusals] == ["deadlock"]
