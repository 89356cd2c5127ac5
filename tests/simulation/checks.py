"""The promises that a whole run must keep."""

from leased.core.queue.deadlock import Bank
from leased.terms import TOLERANCE_BYTES
from simulation.jobs import with_leftovers

IDLE_SECONDS = 45.0
LAPSE_SECONDS = 5.0


def learned_size(action, suites):
    case = next((case for case in suites[action.project] if case.name == action.name), None)
    if case and action.record and action.record.is_trusted():
        peak = max(action.record.peak_bytes)
        assert peak >= case.memory - TOLERANCE_BYTES, f"{case} was learned too low: {peak}"


def refusals(refused, jobs, lost_a_card, leaks_are_learned, capacity):
    # With a context made before any plan, or a card gone, there may be no way out.
    inevitable = lost_a_card or any(job.conftest_starts_cuda for job in jobs)
    # Nor for a job whose time limit makes it take a risk, or for leaks that nobody could foresee.
    inevitable |= any(job.timeout < 1000 and not all(c.declared for c in job.cases) for job in jobs)
    for job in (job for job in jobs if any(case.leak for case in job.cases)):
        totals = [total for _, total in with_leftovers(job.cases)]
        inevitable |= job.dispatched or not leaks_are_learned or max(totals) > capacity * 0.93
    for refusal, case, job in refused:
        excused = {
            "too_big": case.too_big,
            "timeout": job.timeout < 1000,
            "card_lost": lost_a_card,
            "deadlock": inevitable,
        }
        assert excused[refusal.cause], f"{case} was refused: {refusal.message}"


def no_idle_card(daemon):
    """No card is mostly free for long while a request that fits it waits."""
    since = {}
    while True:
        yield 1
        now, requests = daemon.clock.now, daemon.state.requests.values() if daemon.machine else ()
        since = {
            (request.id, card): since.get((request.id, card), now)
            for request in requests
            for card in daemon.cards.values()
            if _would_fit(daemon, request, card)
        }
        for (request, card), at in since.items():
            assert now - at < IDLE_SECONDS, f"a card lies idle: {card.uuid}, for request {request}"


def no_grant_lies_unused(daemon):
    """A process that was stopped as it waited does not keep a card."""
    while True:
        yield 1
        for lease in daemon.state.leases.values() if daemon.machine else ():
            worker = daemon.clients.get(lease.tenant)
            if worker and worker.mailbox.is_stopped and lease.is_unconfirmed and lease.is_running:
                assert daemon.clock.now - lease.granted_at < LAPSE_SECONDS, "a grant lies unused"


def _would_fit(daemon, request, card):
    worker, free = daemon.clients[request.tenant.id], card.capacity - card.committed(float("inf"))
    if not daemon.names_processes:  # docs/design.md: what such a driver shows is counted twice
        free -= sum(card.held[tenant] + card.children[tenant] for tenant in card.entitled)
    if card.lost or free < card.capacity * 0.75 or worker.contexts[:1] not in ([], [card.uuid]):
        return False
    # A job that may need most of a card starts on the largest kind, and only if all can finish.
    is_large = any(
        case.memory + case.leak > free / 2 or case.count > 1 or not case.declared
        for case in worker.job.cases
    )
    is_too_small = is_large and card.capacity < max(c.capacity for c in daemon.cards.values())
    if len(card.entitled) >= daemon.limits.max_leases:
        return False
    if worker.mailbox.is_stopped or (is_too_small and not worker.contexts):
        return False
    cases = {case.name: case for case in worker.job.cases if case.count == 1}
    bank, cards = Bank(daemon.state, {}, wary=True), [daemon.state.cards[card.uuid]]
    return any(
        cases[test.name].memory + worker.context < free / 2
        and (not is_large or bank.may_admit(request.tenant, need, cards))
        for test, need in request.options
        if test.name in cases
    )
