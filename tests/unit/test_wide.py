"""Tests of several cards under xdist: which worker gets them, and how long any waits for that."""

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.needs import Test as Named
from leased.core.records import Record
from leased.core.state import Blocked
from leased.protocol import Demand, Held, PlanCall
from leased.units import GIB

FIRST, SECOND = 1001, 1002


def host(*gib):
    bench = Bench(len(gib), gib=gib)
    bench.sample()
    return bench


def job(bench, workers, **shapes):
    """Each test is its GiB, cards and seconds."""
    tests = []
    for name, (gib, count, seconds) in shapes.items():
        bench.records[name], bench.seconds[name] = Record((gib * GIB,), (count,), seconds), 1e9
        tests.append(Named(name, Demand(memory_bytes=gib * GIB, count=count), index=len(tests)))
    for number, tenant in enumerate(workers):
        bench.join(tenant, job_id="job", worker=number)
    bench.feed(events.Planned(workers[0], tests, PlanCall(first=True, last=True, dispatch=True)))


def asks(bench, tenant, order=(), contexts=0):
    order = [f"c{number}" for number in order]
    held = [Held(card=card, context=True) for card in order[:contexts]]
    bench.request(tenant, from_plan=True, pinned_order=order, held=held)
    bench.sample()
    return bench.state.tenants[tenant]


@pytest.mark.parametrize(("busy_seconds", "started"), [(5, {"wide": 5}), (60, {"narrow": 0})])
def test_a_worker_holds_out_for_a_wide_test_only_if_its_cards_come_soon(busy_seconds, started):
    bench = host(24, 24, 24, 24)
    bench.ask("busy", 20, busy_seconds, cards=["c3"])
    job(bench, [FIRST], wide=(10, 4, 1), narrow=(20, 1, 9))
    asks(bench, FIRST, range(4))
    bench.run(10)
    assert bench.started == {"busy": 0, **started}


def test_nobody_holds_out_for_a_lease_that_is_late():
    bench = host(24, 24, 24, 24)
    bench.ask("late", 20, 400, cards=["c3"])
    bench.now = 410
    job(bench, [FIRST], wide=(10, 4, 1), narrow=(4, 1, 1))
    assert asks(bench, FIRST, range(4)).lease.name == "narrow"


def test_a_wide_test_goes_to_the_worker_that_has_the_contexts_though_another_asked_first():
    bench = host(24, 24, 24, 24)
    bench.ask("busy", 20, 2, cards=["c3"])
    job(bench, [FIRST, SECOND], wide=(15, 4, 1))
    bare, equipped = asks(bench, FIRST, range(4), 1), asks(bench, SECOND, range(4), 4)
    bench.run(1)
    assert bare.request.blocked is Blocked.COLLEAGUE
    bench.run(2)
    assert equipped.lease.name == "wide"


def test_no_test_is_left_to_a_worker_whose_own_cards_are_busy():
    bench = host(*[24] * 8)
    bench.ask("long", 20, 7200, cards=["c0"])
    job(bench, [FIRST, SECOND], one=(10, 4, 5), two=(10, 4, 5))
    asks(bench, FIRST, range(8), 4)
    assert sorted(asks(bench, SECOND).lease.cards) == ["c4", "c5", "c6", "c7"]


def test_what_was_left_to_a_worker_that_never_asks_is_taken_in_the_end():
    bench = host(24, 24)
    for card in ("c0", "c1"):
        bench.ask(f"long on {card}", 12, 7200, cards=[card])
    job(bench, [FIRST, SECOND], large=(16, 1, 60), pair=(2, 2, 5))
    asks(bench, SECOND)
    bench.run(31)
    assert bench.started["pair"] == 30


def test_a_wide_test_that_needs_a_drained_card_starves_no_other():
    bench = host(24, 24, 24, 24)
    bench.feed(events.Drained("c3", "root"))
    for number in range(9):
        bench.ask(f"running{number}", 7, 2 + number / 2)
    job(bench, [FIRST], wide=(1, 4, 1), large=(20, 1, 30))
    assert asks(bench, FIRST).request.blocked is Blocked.DRAINED
    bench.run(40, bench.stream(7, seconds=3))
    assert "large" in bench.started


@pytest.mark.parametrize(("busy_seconds", "card"), [(2, "c1"), (60, "c0")])
def test_a_new_worker_waits_a_moment_for_a_card_that_has_no_other(busy_seconds, card):
    bench = host(24, 24)
    bench.ask("busy", 22, busy_seconds, cards=["c1"])
    job(bench, [FIRST, SECOND], **{f"t{n}": (5, 1, 10) for n in range(8)})
    bench.join(1003, job_id="another")
    bench.seconds["neighbour"] = 1e9
    bench.request(1003, "neighbour", 1, pinned_order=["c0", "c1"])
    asks(bench, FIRST, [0, 1], 1)
    worker = asks(bench, SECOND)
    bench.run(3)
    assert worker.lease.cards == (card,)


def test_workers_for_wide_tests_spread_over_the_fours_though_one_four_has_more_processes():
    bench = host(*[24] * 8)
    for number in range(4, 8):
        bench.join(2000 + number, job_id="another")
        bench.seconds[f"narrow{number}"] = 1e9
        order = [f"c{number ^ other}" for other in range(8)]
        bench.request(2000 + number, f"narrow{number}", 1, pinned_order=order)
    job(bench, [FIRST, SECOND], **{f"t{n}": (2, 4, 10) for n in range(8)})
    assert sorted(asks(bench, FIRST).lease.cards) == ["c0", "c1", "c2", "c3"]
    assert sorted(asks(bench, SECOND).lease.cards) == ["c4", "c5", "c6", "c7"]


def test_a_drained_card_is_not_awaited_as_a_home():
    bench = host(24, 24, 24)
    bench.ask("finishing", 1, 600, cards=["c0"])
    bench.feed(events.Drained("c0", "root"))
    job(bench, [FIRST, SECOND], **{f"t{n}": (10, 2, 60) for n in range(6)})
    assert sorted(asks(bench, FIRST).lease.cards) == ["c1", "c2"]


def test_a_small_card_is_no_home_while_the_large_one_is_drained():
    bench = host(80, 24)
    bench.feed(events.Drained("c0", "root"))
    job(bench, [FIRST, SECOND], small=(8, 1, 300), large=(40, 1, 2))
    assert asks(bench, FIRST).request.blocked is Blocked.DRAINED
