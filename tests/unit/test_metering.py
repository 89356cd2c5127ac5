"""What the core makes of samples that arrive at awkward moments."""

import pytest
from simulation.bench import Bench

from leased.core import events
from leased.core.figures import Sample
from leased.protocol import Activity, Held, MeasureCall, ReleaseCall, Usage
from leased.units import GIB, MIB

CONTEXT = 600 * MIB
RAW = Activity(held=[Held(card="c0", context=True)])


def in_second_test(neighbours):
    """Tenant 1 has a context and no PyTorch, and was granted a lease at 1.03."""
    bench = Bench(timed=False)
    bench.now = 1.0
    bench.ask("first", 8, seconds=99)
    bench.now = 1.01
    others = {bench.ask(f"other{n}", 4, seconds=99): CONTEXT + 2 * GIB for n in range(neighbours)}
    bench.show("c0", bench.now, {1: CONTEXT, **others})
    bench.now = 1.015
    bench.feed(events.Released(1, ReleaseCall(activity=RAW)))
    bench.show("c0", bench.now, {1: CONTEXT, **others})
    bench.now, bench.seconds["second"] = 1.03, 99
    bench.request(1, "second", 8, held=RAW.held)
    assert bench.started["second"] == 1.03
    return bench, others


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_list_that_began_just_before_the_grant_counts_for_the_test(neighbours):
    bench, others = in_second_test(neighbours)
    bench.now = 1.04
    bench.show("c0", 1.02, {1: CONTEXT + 3 * GIB, **others})
    bench.now = 1.3
    bench.feed(events.Released(1, ReleaseCall(activity=RAW)))
    bench.show("c0", bench.now, {1: CONTEXT, **others})
    assert bench.told(1, Usage)[-1].peak_bytes == 3 * GIB


def test_a_fixture_is_measured_although_a_neighbour_has_just_freed_as_much():
    bench, [neighbour] = in_second_test(neighbours=1)
    bench.now = 1.1
    bench.feed(events.Measured(1, MeasureCall(activity=RAW)))
    bench.feed(Sample("c0", bench.now, 2 * CONTEXT + 2 * GIB, processes=None))
    bench.show("c0", bench.now, {1: CONTEXT + 2 * GIB, neighbour: CONTEXT})
    assert bench.told(1, Usage)[-1].data_bytes == {"c0": 2 * GIB}


def test_a_shared_card_that_gains_memory_is_listed_though_nobody_waits():
    bench = Bench(timed=False)
    for name in ("one", "two"):
        bench.ask(name, 4, seconds=99)
    bench.now = 1.0
    assert events.SampleSoon(["c0"], listed=True) in bench.feed(Sample("c0", 1.0, 4 * GIB, None))


def test_what_a_thread_takes_between_a_count_and_a_list_is_not_learned_as_context():
    bench = Bench(timed=False)
    bench.ask("serves", 12, seconds=99, metered=True)
    bench.now = 0.5
    bench.feed(events.Measured(1, MeasureCall(activity=RAW)))
    bench.show("c0", bench.now, {1: CONTEXT + 10 * GIB})
    bench.now = 0.6
    bench.feed(events.Released(1, ReleaseCall(activity=RAW)))
    bench.feed(Sample("c0", bench.now, CONTEXT, processes=None))
    bench.now = 0.7
    bench.show("c0", bench.now, {1: CONTEXT})
    assert not bench.state.leases
    assert bench.state.tenants[1].project.facts.context_bytes == CONTEXT
