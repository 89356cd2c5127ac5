"""The tests that a request could be granted, each with its size, best first."""

from leased.core import ledger, placement, sizing
from leased.core.needs import Need, Option, Test
from leased.core.state import Blocked, Request, State, Tenant
from leased.terms import TOLERANCE_BYTES


def need_of(tenant: Tenant, test: Test, repeats: bool) -> Need:
    cards = tenant.most_cards
    asker = sizing.Asker(tenant.default, cards, tenant.is_metered, repeats)
    need = sizing.need(test, tenant.record(test.name), asker)
    if need.total_bytes and need.source == "learned" and not is_counted(tenant, test.name):
        need = _with_missing_leftovers(need, tenant, test)
    ranks = min(tenant.joined.hello.ranks, cards)
    return need._replace(count=ranks) if 0 < need.count < ranks else need


def is_counted(tenant: Tenant, name: str) -> bool:
    """Whether the meter is known to see all that this test uses."""
    record = tenant.record(name)
    return bool(tenant.is_metered and record and record.is_counted)


def _with_missing_leftovers(need: Need, tenant: Tenant, test: Test) -> Need:
    """A test that cannot grow gets room for what it once found there. That may have been a pool."""
    present = max((ledger.kept_bytes(h, test) for h in tenant.holdings.values()), default=0)
    missing = need.total_bytes - present
    if missing <= need.bytes + TOLERANCE_BYTES:
        return need
    leaves = need.leaves_bytes + missing - need.bytes
    return need._replace(bytes=missing, count=need.count or 1, leaves_bytes=leaves)


def key_of(request: Request) -> object:
    """All that a request's options depend on. They are worked out again when it changes."""
    plan = request.test is None and request.tenant.job.plan
    return (
        request.tenant.project.version,
        len(request.tenant.job.file_sizes),
        request.makes_do,
        Blocked.OVERDUE in request.has_met,
        plan and (plan, len(plan.left)),
    )


def options_of(state: State, request: Request) -> list[Option]:
    tenant, plan = request.tenant, request.tenant.job.plan
    tests = [request.test] if request.test else []
    if plan and not tests:
        tests = plan.offers(_costly([tenant]), _costly(tenant.colleagues()))
    options = [(t, _relaxed(request, need_of(tenant, t, request.call.repeats))) for t in tests]
    if request.test:
        return options
    # What this worker cannot reach, another may. What none can is refused first.
    hopeless = [option for option in options if placement.is_too_big(tenant, option[1])]
    reachable = [option for option in options if placement.is_reachable(tenant, option[1])]
    return hopeless or _ranked(state, request, reachable) or options


def _relaxed(request: Request, need: Need) -> Need:
    """What a request settles for in a deadlock, or where a card is not going to empty."""
    if request.call.optional:
        return need._replace(optional=True)
    is_metered = request.tenant.is_metered
    if request.makes_do and need.is_estimate:
        return need.sharing(0) if is_metered else need.whatever_is_left()
    if need.or_rest and is_metered and Blocked.OVERDUE in request.has_met:
        return need.sharing(need.bytes)
    return need


def _costly(tenants: list[Tenant]) -> frozenset[str]:
    return frozenset(f.name for tenant in tenants for f in tenant.footprint.fixtures if f.costly)


def _ranked(state: State, request: Request, options: list[Option]) -> list[Option]:
    """Put long and large tests first, so that a run does not end on one of them."""
    open_ = [option for option in options if not _awaits_resume(request.tenant, option[1])]
    urgent = _most_urgent(state, request, open_ or options)
    return sorted(urgent, key=lambda option: _merit(request.tenant, option), reverse=True)


def _awaits_resume(tenant: Tenant, need: Need) -> bool:
    """Whether it needs a drained card. A request reserves room only for its first option."""
    cards = placement.candidates(tenant, need)
    return sum(not c.drained_by or tenant.is_tied_to(c, need.count) for c in cards) < need.count


def _most_urgent(state: State, request: Request, options: list[Option]) -> list[Option]:
    """Leave a job's first waiter only the tests that cannot run beside all its workers' contexts.

    While such a test is left, not all the workers can be admitted, so it must not wait.
    """
    tenant, job = request.tenant, request.tenant.job
    if any(other.request and other.request.id < request.id for other in job.workers):
        return options
    card, processes = tenant.order[0], len(job.workers) + len(job.supervisors)
    room = max(state.usable_bytes(card) - processes * ledger.grown_context_bytes(tenant, card), 0)
    return [
        (test, need) for test, need in options if need.on(card.capacity_bytes) > room
    ] or options


def _merit(tenant: Tenant, option: Option) -> tuple[float, int]:
    """Size weighs more than length, since few others can run beside a large test."""
    (test, need), card = option, tenant.order[0]
    share = 1 if need.exclusive else need.on(card.capacity_bytes) / card.size_bytes
    seconds = 1 if need.seconds is None else need.seconds
    return seconds * (share + 0.1) ** 2, -(test.index or 0)
