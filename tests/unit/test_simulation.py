import dataclasses

import pytest
from simulation.scenario import simulate

from leased.core import lease, ledger, load, machine, outputs, plan, records, sizing, state
from leased.core.metering import samples
from leased.core.metering.figures import Doubts
from leased.core.queue import deadlock, keeping, patience, widths
from leased.structs import changed

SEEDS = range(60)


@pytest.mark.parametrize("first", SEEDS[::10])
def test_every_promise_holds(first):
    assert sum(simulate(seed) for seed in range(first, first + 10)) > 500


def test_room_is_kept_for_the_second_run_of_a_new_suites_last_test():
    assert simulate(169)


def test_a_siblings_second_card_does_not_deadlock_a_test_that_declared_one():
    assert simulate(380)


def test_no_test_is_failed_for_memory_that_was_only_guessed_to_be_its_neighbours():
    assert simulate(756)


def test_no_size_is_learned_from_a_process_that_went_before_its_context_was_measured():
    assert simulate(1440)


def test_a_new_parameter_of_a_large_test_runs_beside_one_that_hangs():
    assert simulate(2340)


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
    patch.setattr(deadlock.Bank, "may_admit", lambda *arguments: True)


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
    patch.setattr(samples, "gap", lambda *arguments: Doubts())


def new_suites_are_taken_to_be_small(patch):
    patch.setattr(plan, "NEW_SUITE_SHARE", 0.01)


def leftovers_are_forgotten(patch):
    need = records.Record.need
    patch.setattr(records.Record, "need", lambda r: need(r)._replace(total_bytes=0, leaves_bytes=0))


def nobody_sheds(patch):
    patch.setattr(deadlock, "next_to_shed", lambda requests: None)


def nothing_is_recalled(patch):
    patch.setattr(keeping, "recalled", lambda *arguments: ())


def any_test_may_follow(patch):
    patch.setattr(
        keeping, "_may_follow", lambda tenant, test, need, cards, size: need.count == cards
    )


def each_worker_has_a_turn(patch):
    patch.setattr(machine.Machine, "_count_turn", lambda *arguments: None)
    patch.setattr(load.Load, "handicap_seconds", lambda *arguments: 0)


def grants_never_lapse(patch):
    patch.setattr(machine, "CONFIRM_SECONDS", 1e9)


def a_lapsed_grant_is_confirmed(patch):
    def confirmed(self, event):
        self._actions.append(machine.Tell(event.tenant, machine.protocol.Done(count=1)))

    patch.setattr(machine.Machine, "_confirmed", confirmed)


def nothing_is_overdue(patch):
    patch.setattr(lease, "LONG_SECONDS", 1e9)


def children_get_estimates(patch):
    need = sizing.Project.need

    def as_if_capped(project, test, *rest):
        demand = changed(test.demand, uncappable=False) if test.demand.uncappable else test.demand
        return need(project, test._replace(demand=demand), *rest)

    patch.setattr(sizing.Project, "need", as_if_capped)


def any_worker_takes_a_wide_test(patch):
    patch.setattr(widths, "shared_out", lambda tenant, options: (options, 8))
    patch.setattr(patience.Patience, "leaves_to_colleague", lambda *arguments: False)


def nobody_holds_out(patch):
    patch.setattr(patience.Patience, "holds_out", lambda *arguments: False)


def every_wait_seems_short(patch):
    patch.setattr(patience.Patience, "_comes_soon", lambda *arguments: True)


# Each has the first seed that catches it. If the scenarios change, search from 0 for another.
@pytest.mark.parametrize(
    ("plant", "seed", "symptom"),
    [
        (unused_grants_are_free, 0, "oversubscribed|more is promised"),
        (contexts_are_free, 0, "oversubscribed|was refused"),
        (every_context_is_admitted, 0, "was refused"),
        (a_restart_forgets_leases, 3, "oversubscribed|exclusive lease is shared"),
        (nobody_sheds, 0, "was refused"),
        (a_test_that_is_too_big_hides_the_rest, 0, "was refused"),
        (new_suites_are_taken_to_be_small, 19, "ran out of memory twice"),
        (leftovers_are_forgotten, 29, "ran out of memory twice"),
        (gaps_go_unnoticed, 193, "learned too low"),
        (nothing_is_recalled, 7, "waits too long|most of the turns"),
        (any_test_may_follow, 0, "overran"),
        (each_worker_has_a_turn, 7, "most of the turns"),
        (grants_never_lapse, 2, "a grant lies unused"),
        (a_lapsed_grant_is_confirmed, 12, "overran"),
        (nothing_is_overdue, 9, "a card lies idle"),
        (children_get_estimates, 5, "learned too low"),
        (any_worker_takes_a_wide_test, 11, "too many workers"),
        (nobody_holds_out, 11, "left until last"),
        (every_wait_seems_short, 31, "narrow tests wait"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, seed, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        simulate(seed)
