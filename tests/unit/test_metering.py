"""What the core makes of samples that arrive at awkward moments."""

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.metering.figures import Sample
from leased.protocol import Activity, Held, MeasureCall, ReleaseCall, Usage
from leased.units import GIB

CONTEXT = GIB // 2


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_list_that_began_just_before_the_grant_counts_for_the_test(neighbours):
    bench = Bench(timed=False)
    bench.now = 1.0
    tenant = bench.ask("raw", 8, seconds=99)
    bench.now = 1.01
    for number in range(neighbours):
        bench.ask(f"neighbour{number}", 1, seconds=99)
    activity = Activity(held=[Held(card="c0", context=True)])
    bench.show("c0", bench.now, {tenant: CONTEXT})
    bench.feed(events.Released(tenant, ReleaseCall(activity=activity)))
    bench.show("c0", bench.now, {tenant: CONTEXT})

    bench.now, bench.seconds["next"] = 1.03, 99
    bench.request(tenant, "next", 8, held=activity.held)
    assert bench.started["next"] == 1.03
    bench.now = 1.04
    bench.show("c0", 1.02, {tenant: CONTEXT + 3 * GIB})
    bench.now = 1.3
    bench.feed(events.Released(tenant, ReleaseCall(activity=activity)))
    bench.show("c0", bench.now, {tenant: CONTEXT})
    assert bench.told(tenant, Usage)[-1].peak_bytes == 3 * GIB


def test_a_fixture_is_measured_although_a_neighbour_has_just_freed_as_much():
    bench = Bench(timed=False)
    builder, leaver = bench.ask("builder", 8, seconds=99), bench.ask("leaver", 8, seconds=99)
    bench.now = 0.1
    bench.show("c0", bench.now, {builder: CONTEXT, leaver: CONTEXT + 2 * GIB})
    measure = MeasureCall(activity=Activity(held=[Held(card="c0", context=True)]))
    bench.feed(events.Measured(builder, measure))
    bench.show("c0", bench.now, {builder: CONTEXT, leaver: CONTEXT + 2 * GIB})

    bench.now = 0.2
    bench.feed(events.Measured(builder, measure))
    bench.feed(Sample("c0", bench.now, 2 * CONTEXT + 2 * GIB, processes=None))
    bench.show("c0", bench.now, {builder: CONTEXT + 2 * GIB, leaver: CONTEXT})
    before, after = (usage.other_bytes["c0"] for usage in bench.told(builder, Usage))
    assert after - before == 2 * GIB
