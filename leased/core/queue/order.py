"""One pass over the queue, in the order of `Request.rank`, with growths near the front.

It grants what can start, refuses what never can, and breaks deadlocks. It does so by yielding
steps, each of which the machine carries out before the pass goes on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leased.core import explain, ledger, placement
from leased.core.needs import NO_CARD, Option
from leased.core.queue import deadlock, growth, options, stalls
from leased.core.queue.fit import Choice, Round
from leased.core.state import FRESH_SECONDS, Blocked, Card, Request, State
from leased.terms import Shed

OPTIONAL_PATIENCE_SECONDS = 0.2
# Tearing down a fixture loses its state, so a request has that done only as its time runs out.
FIXTURE_PATIENCE_SHARE = 0.8
# Admission is dear to decide, and seldom changes. So most passes look only at the first few.
HELD_BACK_LOOKED_AT = 6
# While every card is taken whole, the same goes for those who wait far back in the queue.
SHUT_OUT_LOOKED_AT = 32


class Options(NamedTuple):
    options: Sequence[Option]
    key: object


class Refuse(NamedTuple):
    cause: str
    message: str


class MakeDo(NamedTuple):
    pass


Step = tuple[Request, Options | Choice | Blocked | Refuse | Shed | MakeDo]


def serve(state: State, now: float, unstick: bool, thorough: bool) -> Iterator[Step]:
    """The search for deadlocks costs more than the rest, and can wait for the next tick."""
    round_, impatient, held_back = Round(state, now), False, 0
    for place, request in enumerate(growth.in_order(state.queue(now))):
        if not (thorough or request.growth) and (
            (request.blocked is Blocked.ADMISSION and held_back >= HELD_BACK_LOOKED_AT)
            or (place >= SHUT_OUT_LOOKED_AT and round_.shuts_out(request))
        ):
            continue
        if not request.growth and (key := options.key_of(request)) != request.options_key:
            yield request, Options(options.options_of(state, request), key)
        step = _hopeless(request)
        if step is None and impatient and deadlock.can_shed(request, Shed.FIXTURES):
            step = Shed.FIXTURES
        found = step or _choose(round_, request)
        if found is not request.blocked:
            yield request, found
        if isinstance(found, Choice):
            round_.recount(found.cards)
        elif isinstance(found, Blocked):
            held_back += found is Blocked.ADMISSION
            is_late = now >= request.deadline + FRESH_SECONDS * (found is Blocked.SAMPLE)
            if is_late or _gives_up(state, request, now):
                yield request, Refuse("timeout", explain.waited(state, request, now, "waited"))
            elif found is Blocked.RESIDENTS:
                impatient |= _is_running_out(request, now)
    if unstick:
        yield from _unstick(round_)


def _is_running_out(request: Request, now: float) -> bool:
    limit = request.deadline - request.arrived_at
    return now - request.arrived_at > limit * FIXTURE_PATIENCE_SHARE


def _gives_up(state: State, request: Request, now: float) -> bool:
    """Earlier waits have run out, and the host is still stuck rather than busy."""
    if not 0 < request.call.impatient_seconds <= now - request.arrived_at:
        return False
    if request.blocked in (Blocked.OUTSIDE, Blocked.DRAINED, Blocked.DRIVER):
        return True
    if request.blocked in stalls.UNSURE:
        return False
    tenant, (test, need) = request.tenant, request.options[0]
    long_ago = now - (request.deadline - request.arrived_at)

    def has_hope(card: Card) -> bool:
        holdings = card.holdings.values()
        hung = [h.charged_bytes for h in holdings if h.lease and h.lease.granted_at < long_ago]
        stuck = sum(hung)
        if len(hung) >= state.rules.limits.max_leases:
            return False
        if stuck and (need.exclusive or request.blocked in (Blocked.ADMISSION, Blocked.RESIDENTS)):
            return False
        return ledger.wanted_bytes(state, tenant, card, test, need) + stuck <= state.usable_bytes(
            card
        )

    return sum(map(has_hope, placement.candidates(tenant, need))) < need.count


def _hopeless(request: Request) -> Refuse | Shed | Blocked | None:
    """What becomes of a request for which there is no point in looking at the cards."""
    tenant = request.tenant
    if request.blocked is Blocked.SHEDDING:
        return Blocked.SHEDDING
    if not request.options:
        return Blocked.PLAN if tenant.job.uploader else Refuse("plan_empty", "")
    test, need = option = request.options[0]
    if not (test.kind.is_work or request.growth) or placement.is_reachable(tenant, need):
        return None
    if placement.is_too_big(tenant, need):
        return Refuse("too_big", explain.too_big(tenant, option))
    if request.test is None and any(placement.is_reachable(t, need) for t in tenant.colleagues()):
        return Shed.PROCESS
    return Refuse("card_lost", explain.out_of_reach(tenant, option))


def _choose(round_: Round, request: Request) -> Choice | Blocked:
    found, (test, need) = round_.choose(request), request.options[0]
    if isinstance(found, Choice) or (
        not need.optional and placement.is_reachable(request.tenant, need)
    ):
        return found
    if found is Blocked.SAMPLE and round_.now - request.arrived_at < OPTIONAL_PATIENCE_SECONDS:
        return found
    return Choice(test, NO_CARD, [])


def _unstick(round_: Round) -> Iterator[Step]:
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
        if not (request.makes_do or request.growth)
        and any(need.is_estimate for _, need in request.options)
    ]
    victim = deadlock.to_refuse(state, stuck) if stuck else None
    is_cheap = victim and victim.growth and victim.growth.call.repeats
    must_lose = [r for r in shedders if r in stuck or _is_running_out(r, now)]
    if step := deadlock.next_to_shed(shedders, must_lose):
        yield step
    elif estimated and not is_cheap:  # estimates err high
        yield estimated[0], MakeDo()
        yield from serve(state, now, unstick=True, thorough=True)
    elif victim:
        yield victim, Refuse("deadlock", explain.deadlocked(state, victim, now))
    elif found := stalls.way_on(round_):
        yield found
