"""The promises that a whole run must keep."""

from leased.terms import TOLERANCE_BYTES

IDLE_SECONDS = 45.0
LAPSE_SECONDS = 5.0


def with_leftovers(cases):
    """Each case that can run, and what its process then holds if they run in order."""
    leaked = 0
    for case in (case for case in cases if not case.too_big):
        yield case, leaked + case.memory
        leaked += case.leak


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
            if _would_fit(daemon.clients[request.tenant.id], request, card)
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


def _would_fit(worker, request, card):
    free = card.capacity - card.committed(float("inf"))
    if card.lost or free < card.capacity * 0.75 or worker.contexts[:1] not in ([], [card.uuid]):
        return False
    if worker.mailbox.is_stopped:
        return False
    # Where a job may need most of the card, one more context or fixture could deadlock it.
    is_large = any(c.memory + c.leak > free / 2 or not c.declared for c in worker.job.cases)
    is_wary = is_large and sum(bool(n) for id_, n in card.held.items() if id_ != worker.id) > 1
    if is_wary and not worker.contexts:
        return False
    offered = {test.name for test, _ in request.options}
    cases = (case for case in worker.job.cases if case.name in offered and case.count == 1)
    cases = (case for case in cases if not (is_wary and (case.fixture or case.leak)))
    return any(case.memory + worker.context < free / 2 for case in cases)
