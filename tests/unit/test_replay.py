"""The replay behind `leasectl report --what-if`, on too few cards for its load."""

import pytest

from leased.core.events import CardFound, Rules, Tick
from leased.core.machine import Machine
from leased.daemon.reports import replay
from leased.units import GIB


def job(asked_at, uid=0, priority=0, workers=0):
    """Two tests of 10 s in one process. No other fits beside either."""
    steps = [
        replay.RecordedLease(
            process=1,
            asked_at=asked_at + 10 * test,
            seconds=10,
            pause_seconds=0,
            memory_bytes=15 * GIB,
            least_bytes=15 * GIB,
            cards=1,
            exclusive=False,
        )
        for test in range(2)
    ]
    return replay.RecordedJob(
        uid=uid,
        user=f"u{uid}",
        priority=priority,
        context_bytes=2 * GIB,
        workers=workers,
        steps=steps,
    )


def on_one_card(jobs):
    return replay.Replay(Rules(), [CardFound("a", 0, "", 24 * GIB)]).run(jobs)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_schedulers_queue_does_not_grow_with_the_history(monkeypatch, workers):
    lengths, handle = [], Machine.handle

    def counting(machine, event, now):
        lengths.append(machine.view.waiter_count())
        return handle(machine, event, now)

    monkeypatch.setattr(Machine, "handle", counting)
    results = on_one_card([job(n, workers=workers) for n in range(40)])
    assert max(lengths) < 2 * replay.NEWCOMERS_PER_CARD
    assert [(len(result.waits), result.refused) for result in results] == [(2, 0)] * 40
    assert max(n + r.seconds for n, r in enumerate(results)) == pytest.approx(800, rel=0.02)


def test_a_wait_outside_the_schedulers_queue_counts_in_full(monkeypatch):
    jobs = [job(n) for n in range(20)]
    found = [sum(result.waits) for result in on_one_card(jobs)]
    monkeypatch.setattr(replay, "NEWCOMERS_PER_CARD", len(jobs))
    assert found == pytest.approx([sum(result.waits) for result in on_one_card(jobs)], abs=1)


def test_a_higher_priority_passes_those_outside_the_queue():
    *_, before, urgent = on_one_card([*map(job, range(20)), job(20, priority=5)])
    assert urgent.seconds < before.seconds / 2


def ticks_in(monkeypatch, jobs):
    """The times at which the replay wakes the scheduler."""
    times, handle = [], Machine.handle

    def noting(machine, event, now):
        if isinstance(event, Tick):
            times.append(round(now, 2))
            assert len(times) < 100
        return handle(machine, event, now)

    monkeypatch.setattr(Machine, "handle", noting)
    on_one_card(jobs)
    return times


def test_a_wait_behind_a_long_test_costs_ever_fewer_ticks(monkeypatch):
    long = job(0)._replace(steps=[job(0).steps[0]._replace(seconds=40)])
    assert ticks_in(monkeypatch, [long, job(0)])[:6] == [1, 3, 7, 15, 25, 35]


def test_while_no_lease_runs_a_tick_comes_as_soon_as_the_daemons_would(monkeypatch):
    """The first job keeps its context over a pause, and the second needs that room."""
    first, second = job(0).steps
    pausing = job(0)._replace(steps=[first._replace(pause_seconds=5), second])
    large = job(11)._replace(steps=[job(11).steps[0]._replace(memory_bytes=21 * GIB)])
    assert ticks_in(monkeypatch, [pausing, large])[:3] == [11.1, 11.3, 11.7]
