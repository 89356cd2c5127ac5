"""A new suite keeps room for a test of 93% of a card, less what its spare workers would free."""

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.needs import Test as Named
from leased.core.state import Blocked
from leased.protocol import Activity, Demand, GrowCall, Grown, Held, PlanCall, ReleaseCall
from leased.units import GIB, MIB

FIRST, WORKERS, NEIGHBOURS = 1001, range(1001, 1007), range(2001, 2004)
CONTEXT = 600 * MIB


def planned(bench, tenant, sizes, dispatch=False):
    tests = [
        Named(name, Demand(memory_bytes=gib and int(gib * GIB)), index=index)
        for index, (name, gib) in enumerate(sizes.items())
    ]
    bench.seconds.update(dict.fromkeys(sizes, 1e9))
    bench.feed(events.Planned(tenant, tests, PlanCall(first=True, last=True, dispatch=dispatch)))


def new_suite(bench):
    for number, tenant in enumerate(WORKERS):
        bench.join(tenant, job_id="new", worker=number)
    planned(bench, FIRST, {"never seen": None, **{f"small{n}": 1 for n in range(9)}}, dispatch=True)


@pytest.mark.parametrize("waiting", [0, 1, 5])
def test_workers_without_a_context_would_free_nothing(waiting):
    bench = Bench()
    for tenant in NEIGHBOURS:  # each can finish beside the other two, and not beside a third
        bench.join(tenant)
        planned(bench, tenant, {"large": 21.5})
    new_suite(bench)
    for tenant in WORKERS[: 1 + waiting]:
        bench.request(tenant, "small0", 1)
    bench.show("c0", 0, dict.fromkeys(NEIGHBOURS, CONTEXT))
    assert not bench.started
    assert {request.blocked for request in bench.state.requests.values()} == {Blocked.ADMISSION}


def test_a_new_suites_workers_do_not_keep_each_other_out():
    bench = Bench()
    new_suite(bench)
    for number, tenant in enumerate(WORKERS):
        bench.request(tenant, f"small{number}", 1)
    bench.sample()
    assert len(bench.started) == len(WORKERS)


def test_a_model_counts_as_staying_from_the_moment_that_its_test_is_released():
    bench = Bench()
    for tenant in (1, 2):
        bench.join(tenant, metered=True, job_id=str(tenant))
        planned(bench, tenant, {"loads": None, "uses": None})
        bench.request(tenant, "loads", repeats=True)
        bench.sample()

    def grow(tenant):
        call = GrowCall(
            epoch=1, held=Held(card="c0", context=True), wanted_bytes=11 * GIB, timeout_ms=10**6
        )
        bench.feed(events.GrowthAsked(tenant, 50 + tenant, call))

    grow(1), grow(2)
    held = Held(card="c0", context=True, counted_bytes=10 * GIB)
    bench.now += 0.01
    bench.feed(
        events.Released(1, ReleaseCall(activity=Activity(held=[held], epoch=2, children=True)))
    )
    bench.feed(events.Tick())
    assert [len(bench.told(tenant, Grown)) for tenant in (1, 2)] == [1, 0]
