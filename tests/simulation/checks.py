"""The promises that a run must keep, judged from the simulated world and never by the scheduler.

An excuse is for one test, and rests on what was on its cards when it was refused.
"""

from collections import Counter

from leased.protocol import Refusal
from leased.terms import DEFAULT_CONTEXT_BYTES, TOLERANCE_BYTES
from leased.units import GIB
from simulation.suites import COLLECTION, NEVER

IDLE_SECONDS = 45.0  # longer than a card may be kept for a lease that is not yet overdue
MARGIN = GIB // 2  # the headroom, and the steps to which sizes are rounded
NEW_TEST_SHARE = 0.93  # docs/design.md: room for a new test of this much of a card is kept


class Judge:
    """Checks each size, refusal, eviction and wait of one run."""

    def __init__(self, daemon):
        self._daemon, self._clock = daemon, daemon.clock
        self.excused = Counter()  # the tests that failed, by why
        self._excuses = {}  # by worker: for its latest refusal, or shortage of the card itself
        self._clock.spawn(self._no_idle_card())

    def _others_on(self, worker, card):
        clients = self._daemon.clients.values()
        return [
            c for c in clients if c is not worker and (card.holds(c.id) or c.id in card.entitled)
        ]

    def _cards_of(self, worker, case):
        uuids = worker.order[: case.count or 1] if worker.memory.contexts else worker.order
        return [self._daemon.cards[uuid] for uuid in uuids]

    # Sizes

    def learned(self, worker_jobs, name, record):
        ending = [
            c for c in self._daemon.clients.values() if c.is_releasing and c.job in worker_jobs
        ]
        if sum(client.case.name == name for client in ending if client.case) > 1:
            return  # the run that has passed may be the other. The last of them is checked
        for job in worker_jobs:
            case = next((case for case in job.cases if case.name == name), None)
            if case and name in job.passed and record.is_trusted():
                peak = record.most().peak_bytes
                assert peak >= case.memory - TOLERANCE_BYTES, f"{case} was learned too low: {peak}"

    # Refusals

    def card_refused(self, worker, card):
        """Only outside memory, or a test that has its card to itself, may meet the card's end."""
        is_whole = card.entitled.get(worker.id, 0) >= card.capacity
        assert card.outside or is_whole, f"{worker.case} was hurt on {card.uuid}"
        self._excuses[worker] = "outside" if card.outside else self._unforeseen(worker, [card])

    def refused(self, worker, refusal):
        """Check a refusal as the daemon decides it. A test that is refused its lease has failed."""
        job, cause = worker.job, refusal.cause
        case = worker.case if refusal.index is None else job.cases[refusal.index]
        if cause == "plan_empty":
            return
        if cause == "deadlock":
            excuse = self._deadlock(worker, case)
        else:
            is_fair = {
                "too_big": case and case.too_big,
                "timeout": job.timeout < NEVER,
                "card_lost": any(card.lost for card in self._daemon.cards.values()),
            }
            assert is_fair[cause], f"{case} was refused: {refusal.message}"
            excuse = cause
        if worker.grows:
            self._excuses[worker] = excuse
            assert excuse or not worker.is_again, f"{case} ran out of memory twice"
        else:
            assert excuse, f"{case} was refused: {refusal.message}"
            self.excused[excuse] += 1

    def failed(self, worker, lack):
        """Check that a test which lacked memory in its last possible run has an excuse."""
        excuse = self._excuses.pop(worker, "")
        if not (excuse or worker.job.repeats):
            excuse = "no second run"
        what = lack.message if isinstance(lack, Refusal) else lack
        assert excuse, f"{worker.case} ran out of memory twice: {what}"
        self.excused[excuse] += 1

    def _deadlock(self, worker, case):
        """Check that a deadlock is real. Return why nobody could have foreseen it, or else ""."""
        cards = (
            [self._daemon.cards[worker.grows[0]]] if worker.grows else self._cards_of(worker, case)
        )
        open_cards = [c for c in cards if not (c.lost or self._is_stuck_on(worker, case, c))]
        wanted = 1 if worker.grows else case.count or 1
        assert len(open_cards) < wanted, f"{case} was refused, with no deadlock"
        if worker.grows and not worker.job.repeats:
            there = self._others_on(worker, cards[0])  # refusing one that holds no data frees none
            others = (o for o in there if o.grows and cards[0].holds(o.id) > o.memory.context)
            is_last = not any(o.job.repeats and o.grows[0] == cards[0].uuid for o in others)
            assert is_last, f"{case} was refused before a test that could run again"
        return self._unforeseen(worker, cards)

    def _is_stuck_on(self, worker, case, card):
        waiting = [
            o for o in self._others_on(worker, card) if o.grows or o.waits_since or o.supervises
        ]
        growing = [other for other in waiting if other.grows]
        if len(growing) >= self._daemon.limits.max_leases or any(o.is_exclusive for o in growing):
            return True
        if worker.grows:
            wanted = worker.grows[1]
        else:
            kept = worker.resident(card.uuid, case.fixture)
            wanted = DEFAULT_CONTEXT_BYTES + kept + max(case.memory, case.said_memory)
        contexts = sum(DEFAULT_CONTEXT_BYTES - other.memory.context for other in waiting)
        # One that waits to grow on another card may still take all that its meter allows here.
        allowed = {other: card.entitled.get(other.id, 0) for other in growing}
        taken = (
            sum(max(card.holds(other.id), allowed.get(other, 0)) for other in waiting) + contexts
        )
        return wanted + taken + MARGIN > card.capacity or bool(
            growing and not worker.job.is_metered
        )

    def _unforeseen(self, worker, cards):
        """Name what the daemon could not know in time, of these cards or this test. Empty if nothing."""
        if any(card.lost for card in self._daemon.cards.values()):
            return "card lost"
        there = {worker, *(other for card in cards for other in self._others_on(worker, card))}
        if any(w.leaked and (w.job.dispatched or not w.job.is_foreseen) for w in there):
            return "unforeseen leak"
        if worker.leaked + (worker.case or COLLECTION).memory > cards[0].capacity * NEW_TEST_SHARE:
            return "own leak"
        if any(w.job.conftest_starts_cuda for w in there):
            return "conftest"
        if any(w.job.timeout < NEVER and not all(c.declared for c in w.job.cases) for w in there):
            return "short time limit"
        return "outgrew its size" if any(w.case and w.case.overruns for w in there) else ""

    def evicted(self, victim):
        most = self._daemon.limits.max_hold_seconds
        has_hung = victim.mailbox.is_stopped
        assert has_hung or self._clock.now - victim.runs_since > most - 1, "a test was ended early"
        others = (c for c in self._daemon.clients.values() if c is not victim)
        assert any(c.waits_since or c.grows for c in others), "a test was ended for nothing"

    # Waits

    def _no_idle_card(self):
        """No card is mostly free for long while a test that fits it waits."""
        since = {}
        while True:
            yield 5
            waiting = [c for c in self._daemon.clients.values() if c.waits_since or c.grows]
            since = {
                key: since.get(key, self._clock.now)
                for worker in waiting
                for card in self._daemon.cards.values()
                if self._should_start(worker, card, waiting)
                for key in [(worker, worker.waits_since, card)]
            }
            for (worker, _, card), at in since.items():
                idle = self._clock.now - at
                assert idle < IDLE_SECONDS, f"a card lies idle: {card.uuid}, for {worker.id}"

    def _should_start(self, worker, card, waiting):
        free = card.capacity - card.committed(float("inf"))
        if not self._daemon.names_processes:  # docs/design.md: such memory is counted twice
            free -= sum(card.holds(tenant) for tenant in card.entitled)
        if card.lost or free < card.capacity * 0.75 or worker.mailbox.is_stopped:
            return False
        running = [c for c in self._others_on(worker, card) if c.runs_since is not None]
        if len(running) >= self._daemon.limits.max_leases or any(c.is_exclusive for c in running):
            return False
        if worker.grows:
            is_here = worker.grows[0] == card.uuid
        else:  # a new process starts on the largest kind of card
            is_largest = card.capacity == max(c.capacity for c in self._daemon.cards.values())
            is_here = (
                worker.memory.contexts[0] == card.uuid if worker.memory.contexts else is_largest
            )
        # A card may be kept for a larger test, for as long as those that run there may be healthy.
        is_kept = any(not self._is_small(w, free) for w in waiting if not w.mailbox.is_stopped)
        return is_here and not is_kept and self._all_can_finish(worker, card)

    def _is_small(self, worker, free):
        job, known = worker.job, self._daemon.records[worker.job.project]
        if worker.grows:
            return worker.grows[1] < free / 2
        may_grow = job.is_metered and job.repeats
        return not worker.is_again and all(
            case.count <= 1
            and case.memory + worker.leaked < free / 2
            and (may_grow or case.declared or case.name in job.passed or case.name in known)
            and not (
                case.name in known and (not job.is_metered or not known[case.name].is_trusted())
            )
            for case in ([worker.case] if worker.case else job.left())
        )

    def _all_can_finish(self, worker, card):
        """Whether each job there could run its largest test beside all that the others may keep."""
        there = [worker, *self._others_on(worker, card)]

        def most_kept(client):
            cases = [client.case or COLLECTION, *client.job.left()]
            own = max(case.fixture_memory for case in cases) + sum(case.leak for case in cases)
            is_new = client is not worker and not client.job.is_foreseen and client.runs_since
            held = card.entitled.get(client.id, 0) if is_new and not client.hangs else 0
            return max(DEFAULT_CONTEXT_BYTES + client.leaked + own, card.holds(client.id), held)

        def largest(client):
            cases = [client.case or COLLECTION, *client.job.left()]
            new = card.capacity * NEW_TEST_SHARE
            sizes = (c.said_memory if c.declared or c is COLLECTION else new for c in cases)
            return DEFAULT_CONTEXT_BYTES + client.leaked + sum(c.leak for c in cases) + max(sizes)

        kept = {client: most_kept(client) for client in there}
        room = card.capacity - MARGIN / 2 - sum(kept.values())
        if worker.grows:  # it may keep all that it asks for, and must then be able to finish first
            return largest(worker) - kept[worker] <= room
        return all(largest(client) - kept[client] <= room for client in there)
