import pytest
from simulation.scenario import simulate

from leased.core import accounting, deadlock, memento, model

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
    patch.setattr(model.Holding, "charged_bytes", model.Holding.resident_bytes)


def contexts_are_free(patch):
    patch.setattr(accounting, "context_bytes", lambda tenant, card: 0)


def every_context_is_admitted(patch):
    patch.setattr(deadlock, "may_admit", lambda *arguments: True)


def a_restart_forgets_leases(patch):
    restore = memento.restore
    patch.setattr(
        memento, "restore", lambda s, tenant, kept: restore(s, tenant, {**kept, "lease": None})
    )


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
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            simulate(seed)
