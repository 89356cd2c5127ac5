import dataclasses

import pytest
from simulation import checks
from simulation.scenario import simulate

from leased.core import ledger, outputs, plan, records, state
from leased.core.metering import samples
from leased.core.queue import deadlock

SEEDS = range(60)


@pytest.mark.parametrize("first", SEEDS[::10])
def test_every_promise_holds(first):
    assert sum(simulate(seed) for seed in range(first, first + 10)) > 500


def test_a_seed_replays_exactly():
    def replay():
        steps = []
        simulate(5, lambda now, event, actions: steps.append((now, type(event), len(actions))))
        return steps

    assert replay() == replay()


def unused_grants_are_free(patch):
    patch.setattr(state.Holding, "charged_bytes", property(lambda h: h.share.resident_bytes))


def contexts_are_free(patch):
    patch.setattr(ledger, "context_bytes", lambda tenant, card: 0)


def every_context_is_admitted(patch):
    patch.setattr(deadlock, "may_admit", lambda *arguments: True)


def a_restart_forgets_leases(patch):
    saved = outputs.saved
    patch.setattr(
        outputs, "saved", lambda t: dataclasses.replace(saved(t), lease=None, holdings={})
    )


def a_test_that_is_too_big_hides_the_rest(patch):
    largest_first = plan._largest_first
    patch.setattr(
        plan, "_largest_first", lambda options, sizes: largest_first(options, [2**50] * 8)
    )


def gaps_go_unnoticed(patch):
    patch.setattr(samples, "gap", lambda *arguments: ())


def new_suites_are_taken_to_be_small(patch):
    patch.setattr(plan, "NEW_SUITE_SHARE", 0.01)


def leftovers_are_forgotten(patch):
    need = records.Record.need
    patch.setattr(records.Record, "need", lambda r: need(r)._replace(total_bytes=0, leaves_bytes=0))


def nobody_sheds(patch):
    patch.setattr(deadlock, "next_to_shed", lambda requests: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (unused_grants_are_free, "oversubscribed|more is promised"),
        (contexts_are_free, "oversubscribed|was refused"),
        (every_context_is_admitted, "was refused"),
        (a_restart_forgets_leases, "oversubscribed|exclusive lease is shared"),
        (nobody_sheds, "was refused"),
        (a_test_that_is_too_big_hides_the_rest, "was refused"),
        (new_suites_are_taken_to_be_small, "was refused"),
        (leftovers_are_forgotten, "was refused"),
        (gaps_go_unnoticed, "learned too low"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            simulate(seed)


@pytest.mark.parametrize("check", sorted(checks.PENDING))
def test_a_check_is_off_only_while_the_scheduler_fails_it(check):
    with pytest.raises(AssertionError, match=r"a card lies idle|was refused"):
        for seed in SEEDS:
            simulate(seed, off=checks.PENDING - {check})
