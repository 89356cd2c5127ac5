"""The tests that a request could be granted, each with its size, best first."""

from leased.core.metering import residents
from leased.core.needs import CONTROLLER, WHOLE_CARD, Need, Option, Test
from leased.core.queue import placement
from leased.core.state import Request, State, Tenant


def need_of(tenant: Tenant, test: Test, capped: bool) -> Need:
    default = tenant.joined.hello.default or WHOLE_CARD
    project, cards = tenant.project, len(tenant.order)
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


def key_of(request: Request) -> object:
    """Sizes are looked up again as they are learned, so a waiter gains from its siblings' runs."""
    plan = request.test is None and request.tenant.job.plan
    pools = any(need.pooled_bytes or need.served_bytes for _, need in request.options)
    present = pools and residents.present_bytes(request.tenant)
    return (
        request.tenant.project.version,
        request.makes_do,
        plan and (plan, len(plan.left)),
        present,
    )


def options_of(state: State, request: Request) -> list[Option]:
    tenant, plan = request.tenant, request.tenant.job.plan
    tests = [request.test] if request.test else []
    if plan and not tests:
        tests = plan.offers(_costly([tenant]), _costly(tenant.colleagues()))
    options = [(test, need_of(tenant, test, request.call.capped)) for test in tests]
    if request.makes_do:
        options = [(t, n.whatever_is_left() if n.is_estimate else n) for t, n in options]
    if request.test:
        return options
    # What this worker cannot reach, another may. What none can is refused first.
    hopeless = [option for option in options if placement.is_too_big(tenant, option[1])]
    reachable = [option for option in options if placement.is_reachable(tenant, option[1])]
    return hopeless or _ranked(state, request, reachable) or options


def _costly(tenants: list[Tenant]) -> frozenset[str]:
    return frozenset(f.name for tenant in tenants for f in tenant.fixtures if f.costly)


def _ranked(state: State, request: Request, options: list[Option]) -> list[Option]:
    """Long and large tests lead, so that a run does not end on one of them."""
    tenant, job = request.tenant, request.tenant.job
    card, processes = tenant.order[0], len(job.workers) + len(job.supervisors)
    # While such a test is left, not all the job's workers can be admitted. So it cannot wait.
    crowding = max(state.usable_bytes(card) - processes * tenant.project.context_bytes, 0)
    if not any(other.request and other.request.id < request.id for other in job.workers):
        options = [o for o in options if o[1].on(card.capacity_bytes) > crowding] or options

    def merit(option: Option) -> tuple[float, float]:
        test, need = option
        share = 1 if need.exclusive else need.on(card.capacity_bytes) / card.size_bytes
        seconds = 1 if need.seconds is None else need.seconds
        # Size weighs more than length, since few others can run beside a large test.
        return seconds * (share + 0.1) ** 2, -(test.index or 0)

    return sorted(options, key=merit, reverse=True)
