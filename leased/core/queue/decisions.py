"""One pass over the queue, in the order of `Request.rank`, with growths near the front.

It grants what can start, refuses what never can, and breaks deadlocks. It does so by yielding
decisions, each of which `transitions/scheduling.py` carries out before the pass goes on.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from leased.core import explain, ledger, placement
from leased.core.needs import NO_CARD, Candidate
from leased.core.queue import candidates, deadlock, growth, stalls
from leased.core.queue.fit import Choice, Round
from leased.core.state import FRESH_SECONDS, Blocked, Card, Request, State
from leased.terms import Shed

OPTIONAL_PATIENCE_SECONDS = 0.2  # a lease that is taken only if free waits this long for a sample
# Tearing down a fixture loses its state, so a request has that done only as its time runs out.
FIXTURE_PATIENCE_SHARE = 0.8
# Admission is dear to decide, and seldom changes. So most passes look only at the first few.
HELD_BACK_LOOKED_AT = 6
# While every card is taken whole, the same goes for those who wait far back in the queue.
SHUT_OUT_LOOKED_AT = 32


class Effort(Enum):
    """How much one pass does."""

    QUICK = auto()  # it leaves the costly search for deadlocks to the next tick
    TICK = auto()
    THOROUGH = auto()  # it also looks at every waiter


class Candidates(NamedTuple):
    """Give a request these candidates."""

    candidates: Sequence[Candidate]
    key: object


class Refuse(NamedTuple):
    cause: str
    message: str


class TakeWhatIsFree(NamedTuple):
    """Let a request run with what is free, in place of its estimated size."""


Decision = Candidates | Choice | Blocked | Refuse | Shed | TakeWhatIsFree


def for_queue(state: State, now: float, effort: Effort) -> Iterator[tuple[Request, Decision]]:
    round_, held_back = Round(state, now), 0
    needs_fixtures = False  # an earlier waiter is running out of time for what others keep
    for place, request in enumerate(growth.in_order(state.queue(now))):
        if not (effort is Effort.THOROUGH or request.growth) and (
            (request.blocked is Blocked.ADMISSION and held_back >= HELD_BACK_LOOKED_AT)
            or (place >= SHUT_OUT_LOOKED_AT and round_.shuts_out(request))
        ):
            continue
        if not request.growth and (key := candidates.key_of(request)) != request.candidates_key:
            yield request, Candidates(candidates.for_request(state, request), key)
        early = _without_cards(request)
        if early is None and needs_fixtures and deadlock.can_shed(request, Shed.FIXTURES):
            early = Shed.FIXTURES
        found = early or _choose(round_, request)
        if found is not request.blocked:
            yield request, found
        if isinstance(found, Choice):
            round_.recount(found.cards)
        elif isinstance(found, Blocked):
            if found is Blocked.ADMISSION:
                held_back += 1
            grace = FRESH_SECONDS if found is Blocked.SAMPLE else 0  # it gets one look at the card
            if now >= request.deadline + grace or _gives_up(state, request, now):
                yield request, Refuse("timeout", explain.waited(state, request, now, "waited"))
            elif found is Blocked.RESIDENTS:
                needs_fixtures |= _is_running_out(request, now)
    if effort is not Effort.QUICK:
        yield from _unstick(round_)


def _is_running_out(request: Request, now: float) -> bool:
    return now - request.arrived_at > request.limit_seconds * FIXTURE_PATIENCE_SHARE


def _gives_up(state: State, request: Request, now: float) -> bool:
    """Whether to refuse early: its job's earlier waits ran out, and the host is stuck, not busy."""
    if not 0 < request.call.impatient_seconds <= now - request.arrived_at:
        return False
    if request.blocked in (Blocked.OUTSIDE, Blocked.DRAINED, Blocked.DRIVER):
        return True
    if request.blocked in stalls.UNSURE:
        return False
    tenant, (test, need) = request.tenant, request.candidates[0]
    long_ago = now - request.limit_seconds

    def has_hope(card: Card) -> bool:
        holdings = card.holdings.values()
        hung = [h.charged_bytes for h in holdings if h.lease and h.lease.granted_at < long_ago]
        stuck = sum(hung)
        if len(hung) >= state.rules.limits.max_leases:
            return False
        if stuck and (need.exclusive or request.blocked in (Blocked.ADMISSION, Blocked.RESIDENTS)):
            return False
        wanted = ledger.wanted_bytes(state, tenant, card, test, need)
        return wanted + stuck <= state.usable_bytes(card)

    return sum(map(has_hope, placement.possible_cards(tenant, need))) < need.count


def _without_cards(request: Request) -> Refuse | Shed | Blocked | None:
    """Decide a request for which what is free makes no difference. None for any other."""
    tenant = request.tenant
    if request.blocked is Blocked.SHEDDING:
        return Blocked.SHEDDING
    if not request.candidates:
        return Blocked.PLAN if tenant.job.uploader else Refuse("plan_empty", "")
    test, need = candidate = request.candidates[0]
    if not (test.kind.is_work or request.growth) or placement.is_reachable(tenant, need):
        return None
    if placement.is_too_big(tenant, need):
        return Refuse("too_big", explain.too_big(tenant, candidate))
    if request.test is None and any(
        placement.is_reachable(t, need) for t in tenant.other_workers()
    ):
        return Shed.PROCESS
    return Refuse("card_lost", explain.out_of_reach(tenant, candidate))


def _choose(round_: Round, request: Request) -> Choice | Blocked:
    """Choose cards for a request. One that can do without them starts with none, and waits for none."""
    found = round_.choose(request)
    test, need = request.candidates[0]
    if isinstance(found, Choice):
        return found
    if not need.optional and placement.is_reachable(request.tenant, need):
        return found
    if found is Blocked.SAMPLE and round_.now - request.arrived_at < OPTIONAL_PATIENCE_SECONDS:
        return found
    return Choice(test, NO_CARD, [])


def _unstick(round_: Round) -> Iterator[tuple[Request, Decision]]:
    """Take one step toward ending a wait that would not end by itself, if there is one."""
    state, now = round_.state, round_.now
    sure = [request for request in state.requests.values() if request.blocked not in stalls.UNSURE]
    # On a quiet card, memory that belongs to no tenant is probably there to stay.
    outside = {
        card: room.outside_bytes
        for card, room in round_.rooms.items()
        if not room.leases
        and card.use.lingering_until <= now <= card.use.sampled_at + FRESH_SECONDS
    }
    crowded = deadlock.stuck(state, sure, outside)
    stuck = deadlock.stuck(state, crowded, None)
    shedders = [r for r in crowded if r in stuck or deadlock.shedding_may_help(state, r, outside)]
    estimated = [
        request
        for request in stuck
        if not (request.takes_what_is_free or request.growth)
        and any(need.is_estimate for _, need in request.candidates)
    ]
    victim = deadlock.to_refuse(state, stuck) if stuck else None
    is_cheap = victim and victim.growth and victim.growth.call.repeats
    must_lose = [r for r in shedders if r in stuck or _is_running_out(r, now)]
    if step := deadlock.next_to_shed(shedders, must_lose):
        yield step
    elif estimated and not is_cheap:  # estimates err high
        yield estimated[0], TakeWhatIsFree()
        yield from for_queue(state, now, Effort.THOROUGH)
    elif victim:
        yield victim, Refuse("deadlock", explain.deadlocked(state, victim, now))
    elif found := stalls.find_start(round_):
        yield found
