"""The host's limits, on the core alone."""

from collections import Counter

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.figures import GpuProcess
from leased.core.limits import Limits, UserLimits
from leased.protocol import Grant
from leased.units import GIB

FOR_EVER = 1e9
OUTSIDER = GpuProcess(1, "python", 10 * GIB)


def evicted(bench):
    return [action.tenant for action in bench.actions if isinstance(action, events.Evict)]


def test_max_hold_ends_only_a_lease_that_is_in_a_waiters_way():
    bench = Bench(limits=Limits(max_hold_seconds=60))
    bench.ask("small", 1, FOR_EVER)
    large = bench.ask("large", 12, FOR_EVER)
    bench.run(100)
    bench.ask("busy", 8, 5)
    bench.ask("fits after the busy one, as it would without the others", 4, 1)
    bench.run(0.75)
    assert not evicted(bench)
    bench.ask("waiter", 15, 1)
    bench.run(20)
    assert evicted(bench) == [large]


def test_max_hold_spares_a_lease_whose_end_would_not_help():
    bench = Bench(limits=Limits(max_hold_seconds=60))
    holder = bench.ask("holder", 4, FOR_EVER)
    bench.sample = lambda: bench.feed(events.Sample("c0", bench.now, 10 * GIB, [OUTSIDER]))
    bench.ask("too large beside the outsider", 20, 1)
    bench.run(100)
    assert not evicted(bench)
    bench.ask("waiter", 12, 1)
    bench.run(2)
    assert evicted(bench) == [holder]


@pytest.mark.parametrize("waiter", ["new", "behind a young lease", "of two cards"])
def test_max_hold_spares_a_small_lease_beside_which_the_waiter_fits(waiter):
    bench = Bench(
        cards=2 if waiter == "of two cards" else 1, timed=False, limits=Limits(max_hold_seconds=10)
    )
    bench.ask("small", 0.25, FOR_EVER, cards=["c0"])
    bench.run(15)
    if waiter == "new":  # which would like a card to itself
        bench.join(99, metered=True)
        bench.seconds["new"] = 1
        bench.request(99, "new")
    else:
        bench.ask("young", 20, 8, cards=list(bench.state.cards)[-1:])
        bench.ask("new", 12, 1, count=len(bench.state.cards))
    bench.run(40)
    assert not evicted(bench) and "new" in bench.started


def test_max_memory_holds_while_another_waits_behind_a_long_lease():
    bench = Bench(timed=False, limits=Limits(users={"7": UserLimits(max_bytes=10 * GIB)}))
    bench.ask("long", 8, FOR_EVER, uid=7)
    bench.run(60)
    bench.ask("other", 20, 1, uid=8)
    bench.run(1)
    bench.ask("more", 8, FOR_EVER, uid=7)
    bench.ask("within", 0.5, FOR_EVER, uid=7)
    bench.run(10)
    assert list(bench.started) == ["long", "within"]


def test_a_card_takes_no_more_leases_than_the_limit_and_the_job_hears_of_it():
    bench = Bench(limits=Limits(max_leases=2))
    tenants = [bench.ask(f"t{n}", 1, 2) for n in range(3)]
    [waiter] = bench.machine.view.queue(bench.now)
    assert "max_leases_per_card is 2" in waiter.reason
    bench.run(3)
    assert bench.started == {"t0": 0, "t1": 0, "t2": 2}
    assert [len(bench.told(t, Grant)[0].notices) for t in tenants] == [0, 0, 1]


@pytest.mark.parametrize("most", [1, 2])
def test_a_test_of_two_cards_does_not_starve_under_that_limit(most):
    bench = Bench(cards=2, timed=False, limits=Limits(max_leases=most))
    for number in range(2 * most):
        bench.ask(f"running{number}", 1, 1 + number)
    bench.ask("pair", 1, 1, count=2)
    bench.run(20, bench.stream(1, seconds=3))
    assert bench.started["pair"] <= 4


def test_a_priority_above_the_users_limit_counts_as_that_limit():
    bench = Bench(limits=Limits(users={"7": UserLimits(max_priority=0)}))
    bench.ask("running", 20, 1)
    bench.ask("earlier", 20, 1)
    eager = bench.ask("eager", 20, 1, uid=7, priority=1)
    bench.ask("allowed", 20, 1, uid=8, priority=1)
    bench.run(5)
    assert list(bench.started) == ["running", "allowed", "earlier", "eager"]
    assert "max_priority" in bench.told(eager, Grant)[0].notices[0]


def test_max_memory_holds_a_user_back_only_while_another_waits():
    bench = Bench(limits=Limits(users={"7": UserLimits(max_bytes=8 * GIB)}))
    for name, seconds in (("first", 10), ("second", 2), ("third", 10), ("held", 1)):
        held = bench.ask(name, 7, seconds, uid=7)
    bench.ask("other", 7, 3, uid=8)
    bench.run(1)
    assert "max_memory" in bench.machine.view.queue(bench.now)[0].reason
    bench.run(6)
    assert bench.started == {"first": 0, "second": 0, "third": 0, "other": 2, "held": 5}
    assert "max_memory" in bench.told(held, Grant)[0].notices[0]


def test_users_who_are_all_over_max_memory_still_go_on():
    bench = Bench(limits=Limits(users={"*": UserLimits(max_bytes=GIB)}))
    for number in range(6):
        bench.ask(f"t{number}", 20, 1, uid=number % 3)
    bench.run(10)
    assert len(bench.started) == 6


@pytest.mark.parametrize("seconds", [1, 10])
def test_weights_set_the_users_shares(seconds):
    bench, owners = Bench(limits=Limits(users={"7": UserLimits(weight=3)})), {}

    def top_up():
        for uid in {7, 8} - {r.tenant.project.uid for r in bench.state.requests.values()}:
            owners[name := f"t{bench.last_id}"] = uid
            bench.ask(name, 22, seconds, uid=uid)

    bench.run(900, top_up)
    turns = Counter(owners[name] for name, at in bench.started.items() if at > 300)
    assert 2 <= turns[7] / turns[8] <= 3.5
