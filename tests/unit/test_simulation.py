"""The simulation keeps every promise, and each of its checks fails on a bug that is planted."""

import dataclasses
import math

import pytest
from simulation.meter import Memory
from simulation.scenario import simulate
from simulation.standoffs import STANDOFFS, standoff

from leased.core import (
    lease,
    ledger,
    machine,
    outputs,
    placement,
    plan,
    recent_usage,
    records,
    state,
)
from leased.core.events import Confirmed
from leased.core.metering import runs
from leased.core.queue import (
    admission,
    candidates,
    deadlock,
    enforcement,
    growth,
    reservations,
    reuse,
)
from leased.core.transitions import grants, requests, scheduling, tenants
from leased.protocol import Done
from leased.structs import changed

SEEDS = range(40)  # `make simulate` runs thousands


@pytest.mark.parametrize("first", SEEDS[::10])
def test_every_promise_holds(first):
    assert sum(simulate(seed) for seed in range(first, first + 10)) > 500


@pytest.mark.parametrize("name", STANDOFFS)
def test_each_standoff_ends_well(name):
    assert all(standoff(name, seed) for seed in range(2))


@pytest.mark.parametrize("seed", [121])
def test_a_tenants_own_count_hides_no_outsider_where_no_process_is_named(seed):
    assert simulate(seed)


def test_a_seed_replays_exactly():
    def replay():
        steps = []
        simulate(5, lambda now, event, actions: steps.append((now, type(event), len(actions))))
        return steps

    assert replay() == replay()


def unused_grants_are_free(patch):
    patch.setattr(state.Holding, "charged_bytes", property(lambda h: h.use.resident_bytes))


def the_meter_allows_too_much(patch):
    allowance = ledger.allowance

    def generous(tenant, card):
        allowed = allowance(tenant, card)
        return changed(allowed, limit_bytes=allowed.limit_bytes * 3 // 2)

    patch.setattr(ledger, "allowance", generous)


def a_growth_ignores_its_neighbours(patch):
    patch.setattr(growth, "has_card_to_itself", lambda *arguments: True)


def the_meter_holds_nobody(patch):
    patch.setattr(Memory, "limit", lambda memory, uuid: math.inf)


def contexts_are_free(patch):
    patch.setattr(ledger, "grown_context_bytes", lambda tenant, card: 0)


def any_own_count_is_credited(patch):
    patch.setattr(
        ledger, "_surely_held_bytes", lambda h: max(h.use.guessed_bytes - h.reused_bytes, 0)
    )


def a_restart_forgets_leases(patch):
    saved = outputs.saved
    patch.setattr(
        outputs, "saved", lambda t: dataclasses.replace(saved(t), lease=None, holdings={})
    )


def a_restart_multiplies_needs(patch):
    saved = outputs.saved
    patch.setattr(
        outputs,
        "saved",
        lambda t: dataclasses.replace(saved(t), needs_ahead=[*saved(t).needs_ahead] * 40),
    )


def peaks_are_halved(patch):
    measure = runs.measure

    def halved(tenant, run):
        used = measure(tenant, run)
        return used._replace(peak_bytes=used.peak_bytes // 2)

    patch.setattr(runs, "measure", halved)


def every_context_is_admitted(patch):
    patch.setattr(admission.AdmissionCheck, "may_admit", lambda *arguments: True)


def no_newcomer_is_admitted(patch):
    def may_admit(check, request, *arguments):
        return check._holders <= {request.tenant} or request.tenant.has_residents()

    patch.setattr(admission.AdmissionCheck, "may_admit", may_admit)


def what_is_too_big_is_granted(patch):
    patch.setattr(placement, "holds", lambda card, need: True)


def cards_are_renumbered(patch):
    patch.setattr(placement, "order_after", lambda tenant, cards: tenant.order)


def new_suites_are_taken_to_be_small(patch):
    patch.setattr(plan, "NEW_SUITE_SHARE", 0.01)


def leftovers_are_forgotten(patch):
    need = records.Record.need
    patch.setattr(
        records.Record, "need", lambda *a: need(*a)._replace(total_bytes=0, leaves_bytes=0)
    )


def nobody_sheds(patch):
    patch.setattr(deadlock, "next_to_shed", lambda *requests: None)


def any_wait_is_a_deadlock(patch):
    patch.setattr(deadlock, "_fits_beside", lambda *arguments: False)


def no_deadlock_is_found(patch):
    patch.setattr(deadlock, "stuck", lambda *arguments: [])


def the_youngest_is_refused(patch):
    patch.setattr(deadlock, "to_refuse", lambda state, stuck: stuck[0])


def growers_climb_side_by_side(patch):
    patch.setattr(growth, "yields_to_larger", lambda *arguments: False)
    every_context_is_admitted(patch)


def growth_passes_reservations(patch):
    patch.setattr(growth, "_has_reserved", lambda *arguments: False)
    patch.setattr(reservations.Reservations, "lets_pass", lambda *arguments: True)


def tenants_are_never_forgotten(patch):
    patch.setattr(tenants, "sweep", lambda state: None)


def a_refusal_is_sent_twice(patch):
    refuse = requests.refuse

    def twice(step, request, *arguments):
        refuse(step, request, *arguments)
        step.actions.append(step.actions[-1])

    patch.setattr(requests, "refuse", twice)


def nothing_is_recalled(patch):
    patch.setattr(reuse, "to_recall", lambda *arguments: ())


def each_worker_has_a_turn(patch):
    patch.setattr(grants, "count_turn", lambda *arguments: None)
    patch.setattr(recent_usage.RecentUsage, "penalty_seconds", lambda *arguments: 0)


def priority_is_ignored(patch):
    patch.setattr(state, "PRIORITY_SECONDS", 0)


def grants_never_expire(patch):
    patch.setattr(scheduling, "CONFIRM_SECONDS", math.inf)


def an_expired_grant_is_confirmed(patch):
    def confirmed(step, event):
        step.tell(step.state.tenants[event.tenant], Done(count=1))

    patch.setitem(machine._TRANSITIONS, Confirmed, confirmed)


def nothing_is_overdue(patch):
    patch.setattr(lease, "LONG_SECONDS", math.inf)


def max_hold_is_ignored(patch):
    patch.setattr(enforcement, "to_end", lambda *arguments: ())


def max_hold_ends_a_bystander(patch):
    def oldest(state, request, card, now):
        return [
            h for h in card.holdings.values() if enforcement._may_be_ended(state, h, request, now)
        ]

    patch.setattr(enforcement, "_in_the_way", oldest)


def max_hold_ends_too_soon(patch):
    over = enforcement.to_end
    patch.setattr(enforcement, "to_end", lambda state, now: over(state, now + 15))


def max_memory_is_ignored(patch):
    patch.setattr(enforcement, "is_over_max_memory", lambda *arguments: False)


def a_worker_waits_for_its_best_test(patch):
    ranked = candidates._ranked
    patch.setattr(candidates, "_ranked", lambda *arguments: ranked(*arguments)[:1])


# Each bug, the seed or the standoff that shows it, and what the check must then say.
PLANTED = [
    (unused_grants_are_free, 1, "more is promised"),
    (the_meter_allows_too_much, 1, "an exclusive lease is shared"),
    (the_meter_holds_nobody, "tests_that_have_grown", "was hurt on"),
    (a_growth_ignores_its_neighbours, 1, "exclusive is shared"),
    (contexts_are_free, 3, "oversubscribed"),
    (any_own_count_is_credited, 121, "oversubscribed"),
    (a_restart_forgets_leases, 13, "oversubscribed"),
    (a_restart_multiplies_needs, 1, "swells"),
    (peaks_are_halved, 1, "learned too low"),
    (every_context_is_admitted, "cached_models", "a test was refused"),
    (no_newcomer_is_admitted, 3, "a card lies idle: "),
    (no_newcomer_is_admitted, "beside_a_long_test", "a card lies idle"),
    (what_is_too_big_is_granted, 1, "too big was granted"),
    (cards_are_renumbered, 5, "not cuda:0"),
    (new_suites_are_taken_to_be_small, "new_projects", "ran out of memory twice"),
    (leftovers_are_forgotten, "leaky_suites", "ran out of memory twice"),
    (nobody_sheds, 1, "was refused"),
    (any_wait_is_a_deadlock, "tests_that_have_grown", "with no deadlock"),
    (no_deadlock_is_found, "growers_in_a_deadlock", "never ends"),
    (the_youngest_is_refused, "growers_in_a_deadlock", "before a test that could run again"),
    (growers_climb_side_by_side, "tests_that_have_grown", "a test was refused"),
    (growth_passes_reservations, "a_stream_of_growers", "a large test starves"),
    (tenants_are_never_forgotten, 1, "something leaks"),
    (a_refusal_is_sent_twice, 1, "an answer was left behind"),
    (nothing_is_recalled, 7, "waits too long"),
    (each_worker_has_a_turn, 7, "most of the turns"),
    (priority_is_ignored, "priorities", "priority counts for nothing"),
    (grants_never_expire, "a_stopped_job", "lies unused"),
    (an_expired_grant_is_confirmed, 8, "oversubscribed"),
    (nothing_is_overdue, "behind_a_hung_test", "idle behind a hung"),
    (max_hold_is_ignored, "max_hold", "ends nothing"),
    (max_hold_ends_a_bystander, "max_hold", "for nothing"),
    (max_hold_ends_too_soon, "max_hold", "ended early"),
    (max_memory_is_ignored, "max_memory", "holds nobody back"),
    (a_worker_waits_for_its_best_test, 31, "small tests wait"),
]


@pytest.mark.parametrize(("plant", "where", "complaint"), PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, plant, where, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        standoff(where, 0) if where in STANDOFFS else simulate(where)
