"""The tests that a request could be granted, each with its size, best first."""

from collections.abc import Sequence

from leased.core import ledger
from leased.core.metering import residents
from leased.core.needs import Need, Option, Test
from leased.core.queue import placement, widths
from leased.core.state import Card, Request, State, Tenant
from leased.terms import CONTROLLER

# An estimate is at least an equal part of the card, for up to so many processes.
MOST_PARTS = 8
PART_MARGIN, REST_MARGIN = 0.97, 0.9  # contexts grow, and others come and go
# A test that wants a card to itself makes do with this much of one, with a cap and without.
LEAST_CAPPED_REST, LEAST_REST = 0.25, 0.5
REST_STEP_BYTES = 2**28


def need_of(tenant: Tenant, test: Test, capped: bool) -> Need:
    default, project, cards = tenant.default, tenant.project, len(tenant.order)
    need = project.need(test, default, cards, capped)
    if (
        not test.kind.is_work
        and project.records.get(CONTROLLER)
        and tenant in tenant.job.supervisors
    ):
        servers = project.need(test._replace(name=CONTROLLER), default, cards, capped)
        need = servers if servers.bytes > need.bytes else need
    need = residents.with_missing_pools(need, tenant)
    ranks = min(tenant.joined.hello.ranks, cards)
    return need._replace(count=ranks) if 0 < need.count < ranks else need


def key_of(state: State, request: Request, now: float, has_long_leases: bool) -> object:
    """Sizes are looked up again as they are learned, so a waiter gains from its siblings' runs."""
    plan = request.test is None and request.tenant.job.plan
    pools = any(need.pooled_bytes or need.served_bytes for _, need in request.options)
    present = pools and residents.present_bytes(request.tenant)
    counts = {need.count for _, need in request.options if need.or_rest and has_long_leases}
    return (
        {_rest_bytes(state, request.tenant, count, now) // REST_STEP_BYTES for count in counts},
        request.tenant.project.version,
        request.makes_do,
        now < request.patient_until,
        plan and (plan, len(plan.left)),
        present,
    )


def options_of(state: State, request: Request, now: float) -> list[Option]:
    tenant, plan = request.tenant, request.tenant.job.plan
    tests = [request.test] if request.test else []
    if plan and not tests:
        tests = plan.offers(_costly([tenant]), _costly(tenant.colleagues()))
    options = [(test, need_of(tenant, test, request.call.capped)) for test in tests]
    options = [(test, _fitted(state, request, test, need, now)) for test, need in options]
    if request.makes_do:
        options = [(t, n.whatever_is_left() if n.is_estimate else n) for t, n in options]
    if request.test:
        return options
    # What this worker cannot reach, another may. What none can is refused first.
    hopeless = [option for option in options if placement.is_too_big(tenant, option[1])]
    reachable = [option for option in options if placement.is_reachable(tenant, option[1])]
    return hopeless or _ranked(state, request, reachable, now) or options


def _fitted(state: State, request: Request, test: Test, need: Need, now: float) -> Need:
    """The size of a test that has none of its own depends on who else is there."""
    tenant = request.tenant
    if need.source == "estimate":
        size = max(need.bytes, _part_bytes(state, tenant, test))
        if size <= tenant.order[0].size_bytes / 2:
            return need._replace(bytes=size)
        need = Need(count=1, source="default", exclusive=True, or_rest=True)
    if need.or_rest and (rest := _rest_bytes(state, tenant, need.count, now)):
        is_capped = request.call.capped and not test.demand.uncappable
        share = LEAST_CAPPED_REST if is_capped else LEAST_REST
        least = tenant.order[0].size_bytes * share
        if need.source == "sibling":  # only a guess, and the cap holds it
            return need._replace(bytes=rest) if least <= rest < need.bytes else need
        if rest >= max(need.bytes, least):
            return need._replace(bytes=rest, exclusive=False)
    return need


def _part_bytes(state: State, tenant: Tenant, test: Test) -> int:
    """What each process on the tenant's card could have, if they all ran at once."""
    card = tenant.order[0]
    there = {holding.tenant for holding in card.holdings.values() if not holding.tenant.gone}
    there |= {worker for worker in tenant.job.workers if worker.order[0] is card}
    parts = min(sum(other not in other.job.supervisors for other in there), MOST_PARTS)
    fixed = sum(ledger.charged_bytes(t, card) for t in there if t in t.job.supervisors)
    room = state.usable_bytes(card) - ledger.strangers_bytes(card) - fixed
    part = int(room * PART_MARGIN / max(parts, 1)) - ledger.base_bytes(tenant, card, test)
    return max(part, card.size_bytes // MOST_PARTS // 2)


def _rest_bytes(state: State, tenant: Tenant, count: int, now: float) -> int:
    """The most that long leases leave of so many cards. 0 if enough cards are free of any."""
    cards = tenant.order[:count] if tenant.pinned else tenant.order
    rests, clear = [], 0
    for card in placement.homes(tenant, cards) if count == 1 else cards:
        if not (card.lost or card.drained_by):
            rests.append(_rest_on(state, tenant, card, now))
            clear += not _is_held([card], now) and rests[-1] >= card.size_bytes * LEAST_REST
    return sorted(rests)[-count] if clear < count <= len(rests) and _is_held(cards, now) else 0


def _is_held(cards: Sequence[Card], now: float) -> bool:
    leases = (holding.lease for card in cards for holding in card.holdings.values())
    return any(lease and lease.kind.is_work and lease.is_long(now) for lease in leases)


def _rest_on(state: State, tenant: Tenant, card: Card, now: float) -> int:
    taken = sum(
        h.charged_bytes if h.lease and h.lease.is_long(now) else ledger.staying_bytes(h)
        for h in card.holdings.values()
    )
    taken += ledger.room_on(state, card).outside_bytes + ledger.grown_context_bytes(tenant, card)
    return max(int((state.usable_bytes(card) - taken) * REST_MARGIN), 0)


def _costly(tenants: list[Tenant]) -> frozenset[str]:
    return frozenset(f.name for tenant in tenants for f in tenant.fixtures if f.costly)


def _ranked(state: State, request: Request, options: list[Option], now: float) -> list[Option]:
    """Long and large tests lead, so that a run does not end on one of them."""
    tenant, job = request.tenant, request.tenant.job
    card, processes = tenant.order[0], len(job.workers) + len(job.supervisors)
    # While such a test is left, not all the job's workers can be admitted. So it cannot wait.
    crowding = max(
        state.usable_bytes(card) - processes * ledger.grown_context_bytes(tenant, card), 0
    )
    if not any(other.request and other.request.id < request.id for other in job.workers):
        options = [o for o in options if o[1].on(card.capacity_bytes) > crowding] or options
    options, own = (
        widths.shared_out(tenant, options) if now < request.patient_until else (options, 0)
    )

    def merit(option: Option) -> tuple[bool, float, float]:
        test, need = option
        share = 1 if need.exclusive else need.on(card.capacity_bytes) / card.size_bytes
        seconds = 1 if need.seconds is None else need.seconds
        # Size weighs more than length, since few others can run beside a large test.
        return (
            need.count == own >= widths.WIDE_CARDS,
            seconds * (share + 0.1) ** 2,
            -(test.index or 0),
        )

    return sorted(options, key=merit, reverse=True)
