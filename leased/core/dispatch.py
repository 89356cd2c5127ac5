"""Serve the queue once: grant what can start, refuse what never can, and break deadlocks."""

from dataclasses import replace

from leased.core import deadlock, explain, leases, placement, policy, stalls
from leased.core.events import Action, AskToShed, Cause, Grant, Refuse
from leased.core.model import FRESH_SECONDS, Blocked, Request, State, Tenant
from leased.core.needs import NO_CARD, STARTUP, Need, Option, Test
from leased.core.policy import Choice, Round
from leased.terms import Shed
from leased.units import Size

# A suite not known to use the GPU while it is collected gets a context if one is free now.
STARTUP_PATIENCE_SECONDS = 0.2
# After waiting this long for others' fixtures, a request has them torn down.
FIXTURE_PATIENCE_SECONDS = 300.0


def serve(state: State, now: float, unstick: bool) -> list[Action]:
    """The search for deadlocks costs more than the rest, and can wait for the next tick."""
    if not state.requests:
        return []
    actions: list[Action] = []
    round_ = Round(state, now)
    impatient = False
    for request in state.queue():
        _refresh_options(state, request)
        if verdict := _verdict(state, request, now):
            actions.append(verdict)
        elif request.options and not request.asked_to_shed:
            if impatient and deadlock.can_shed(request, Shed.FIXTURES):
                actions.append(_ask_to_shed(request, Shed.FIXTURES))
            elif choice := _choose(round_, request):
                actions.append(_grant(round_, request, choice))
            elif now >= request.deadline + FRESH_SECONDS * (request.blocked is Blocked.SAMPLE):
                actions.append(_time_out(state, request, now))
            elif request.blocked is Blocked.RESIDENTS:
                impatient |= now - request.arrived_at > FIXTURE_PATIENCE_SECONDS
        elif now >= request.deadline:
            actions.append(_time_out(state, request, now))
    return actions + _unstick(round_) if unstick else actions


def need_of(tenant: Tenant, test: Test, capped: bool) -> Need:
    return tenant.project.need(test.name, test.demand, tenant.default, len(tenant.order), capped)


def _refresh_options(state: State, request: Request) -> None:
    """Sizes are looked up again as they are learned, so a waiter gains from its siblings' runs."""
    tenant, backlog = request.tenant, request.tenant.job.backlog
    key = (tenant.project.version, backlog and request.test is None and (id(backlog), backlog.left))
    if key == request.options_key:
        return
    request.options_key = key
    if request.test:
        tests = [request.test]
    elif backlog:
        others = deadlock.colleagues(tenant)
        tests = backlog.offers(_costly([tenant]), _costly(others))
    else:
        tests = []
    options = [(test, need_of(tenant, test, request.capped)) for test in tests]
    if request.settles_for_less:
        options = [(test, _whatever_is_left(need)) for test, need in options]
    if request.test is None:
        # What this worker cannot reach, another may. What none can is refused first.
        hopeless = [o for o in options if placement.is_too_big(state, tenant, o[1])]
        reachable = [o for o in options if _is_reachable(state, tenant, o[1])]
        options = hopeless or policy.ranked(state, request, reachable) or options
    request.options = options


def _costly(tenants: list[Tenant]) -> frozenset[str]:
    return frozenset(f.name for tenant in tenants for f in tenant.fixtures if f.costly)


def _whatever_is_left(need: Need) -> Need:
    return need if need.source == "declared" else replace(need, memory=Size(), exclusive=True)


def _is_reachable(state: State, tenant: Tenant, need: Need) -> bool:
    return len(placement.candidates(state, tenant, need)) >= need.count


def _verdict(state: State, request: Request, now: float) -> Action | None:
    """The end of a request that waiting cannot help."""
    tenant = request.tenant
    if not request.options:
        request.blocked = Blocked.PLAN
        return None if tenant.job.uploader else refuse(state, request, "plan_empty", "")
    option = request.options[0]
    if (
        request.asked_to_shed
        or option[0].name == STARTUP
        or _is_reachable(state, tenant, option[1])
    ):
        return None
    if placement.is_too_big(state, tenant, option[1]):
        return refuse(state, request, "too_big", explain.too_big(state, tenant, option))
    others = deadlock.colleagues(tenant)
    if request.test is None and any(_is_reachable(state, other, option[1]) for other in others):
        return _ask_to_shed(request, Shed.PROCESS)
    return refuse(state, request, "card_lost", explain.out_of_reach(state, tenant, option))


def _choose(round_: Round, request: Request) -> Choice | None:
    choice = round_.choose(request)
    test, need = request.options[0]
    if choice or test.name != STARTUP:
        return choice
    patience = round_.now - request.arrived_at < STARTUP_PATIENCE_SECONDS
    must_wait = need.source == "learned" and _is_reachable(round_.state, request.tenant, need)
    if must_wait or (patience and request.blocked is Blocked.SAMPLE):
        return None
    return Choice(test, NO_CARD, [])


def _grant(round_: Round, request: Request, choice: Choice) -> Grant:
    _dequeue(round_.state, request, choice.test)
    lease = leases.grant(round_.state, round_.rooms, request, choice, round_.now)
    round_.recount(choice.cards)
    return Grant(lease)


def _time_out(state: State, request: Request, now: float) -> Refuse:
    return refuse(state, request, "timeout", explain.waited(state, request, now, "waited"))


def refuse(state: State, request: Request, cause: Cause, message: str) -> Refuse:
    option: Option | tuple[None, None] = request.options[0] if request.options else (None, None)
    _dequeue(state, request, option[0])
    return Refuse(request, cause, message, *option)


def _dequeue(state: State, request: Request, test: Test | None) -> None:
    del state.requests[request.id]
    request.tenant.request = None
    if test and request.tenant.job.backlog:
        request.tenant.job.backlog.take(test)


def _ask_to_shed(request: Request, level: Shed) -> AskToShed:
    request.asked_to_shed, request.blocked = True, Blocked.SHEDDING
    request.tenant.retiring |= level is Shed.PROCESS
    return AskToShed(request.tenant, level)


def _unstick(round_: Round) -> list[Action]:
    """Take one step toward ending a wait that would not end by itself, if there is one."""
    state, now = round_.state, round_.now
    settled = [r for r in state.requests.values() if r.blocked not in stalls.UNSURE]
    # On a quiet card, memory that belongs to no tenant is probably there to stay.
    outside = {
        uuid: room.outside_bytes
        for uuid, room in round_.rooms.items()
        if not room.leases
        and room.card.lingering_until <= now <= room.card.sampled_at + FRESH_SECONDS
    }
    crowded = deadlock.stuck(state, settled, outside)
    stuck = deadlock.stuck(state, crowded, None)
    shedders = [r for r in crowded if r in stuck or _shedding_may_help(state, r, outside)]
    if step := deadlock.next_to_shed(shedders):
        return [_ask_to_shed(*step)]
    for request in stuck:
        if not request.settles_for_less and any(n.source != "declared" for _, n in request.options):
            request.settles_for_less, request.options_key = True, None  # estimates err high
            return serve(state, now, unstick=True)
    if stuck:
        victim = next((request for request in stuck if request.tenant.has_residents()), stuck[0])
        return [refuse(state, victim, "deadlock", explain.deadlocked(state, victim, now))]
    found = stalls.way_on(round_)
    return [_grant(round_, *found)] if found else []


def _shedding_may_help(state: State, request: Request, outside: dict[str, int]) -> bool:
    unnamed = any(holding.hidden_bytes for holding in request.tenant.holdings.values())
    return unnamed or deadlock.fits_beside(state, request, [], outside)
