"""Tests of several cards under xdist, on hosts where some cards are busy or drained."""

from simulation.bench import Bench

from leased.core import events
from leased.core.needs import Test as Named
from leased.core.records import Record
from leased.core.state import Blocked
from leased.protocol import Demand, GrowCall, Held, PlanCall, Refusal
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


def test_a_worker_takes_what_fits_while_a_card_of_its_multi_gpu_test_is_busy():
    bench = host(24, 24, 24, 24)
    bench.ask("busy", 20, 5, cards=["c3"])
    job(bench, [FIRST], multi_gpu=(10, 4, 9), single=(4, 1, 1))
    assert asks(bench, FIRST, range(4)).lease.name == "single"


def test_a_new_worker_takes_the_four_cards_that_belong_together():
    bench = host(*[24] * 8)
    bench.ask("long", 20, 7200, cards=["c0"])
    job(bench, [FIRST, SECOND], one=(10, 4, 5), two=(10, 4, 5))
    asks(bench, FIRST, range(8), 4)
    assert sorted(asks(bench, SECOND).lease.cards) == ["c4", "c5", "c6", "c7"]


def test_a_multi_gpu_test_that_needs_a_drained_card_starves_no_other():
    bench = host(24, 24, 24, 24)
    bench.feed(events.Drained("c3", "root"))
    for number in range(9):
        bench.ask(f"running{number}", 7, 2 + number / 2)
    job(bench, [FIRST], multi_gpu=(20, 4, 60), large=(20, 1, 30))
    asks(bench, FIRST)
    bench.run(40, bench.stream(7, seconds=3))
    assert "large" in bench.started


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


def test_two_that_each_grow_into_the_others_unused_lease_are_found_deadlocked():
    bench = host(24, 24)
    tenants = [bench.ask(name, 3, 1e9, count=2, metered=True) for name in ("one", "other")]
    for tenant, card in zip(tenants, ("c0", "c1"), strict=True):
        held = Held(card=card, context=True)
        call = GrowCall(epoch=1, held=held, wanted_bytes=22 * GIB, timeout_ms=10**6, repeats=True)
        bench.feed(events.GrowthAsked(tenant, 100 + tenant, call))
    bench.run(5)
    assert [refusal.cause for t in tenants for refusal in bench.told(t, Refusal)] == ["deadlock"]
