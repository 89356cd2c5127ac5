"""Lists a request's candidates: the tests that it could be granted, each with its size, best first."""

from leased.core import ledger, placement, sizing
from leased.core.needs import Candidate, Need, Test
from leased.core.state import Blocked, Request, State, Tenant
from leased.terms import TOLERANCE_BYTES

UNKNOWN_SECONDS = 1.0  # assumed for a test never timed, so that such tests still rank by size
BASE_SHARE = 0.1  # added to each test's share of a card, so that tiny ones still rank by length


def need_of(tenant: Tenant, test: Test, repeats: bool) -> Need:
    """Size a test for this tenant. `repeats` says whether the test could run again."""
    cards = tenant.most_cards
    asker = sizing.Asker(tenant.default, cards, tenant.is_metered, repeats)
    need = sizing.need(test, tenant.record(test.name), asker)
    if need.total_bytes and need.source == "learned" and not tenant.is_counted(test.name):
        need = _with_missing_leftovers(need, tenant, test)
    ranks = min(tenant.joined.hello.ranks, cards)
    return need._replace(count=ranks) if 0 < need.count < ranks else need


def _with_missing_leftovers(need: Need, tenant: Tenant, test: Test) -> Need:
    """Add room for what an uncounted test once found left there, which may have been its pool."""
    present = max((ledger.kept_bytes(h, test) for h in tenant.holdings.values()), default=0)
    missing = need.total_bytes - present
    if missing <= need.bytes + TOLERANCE_BYTES:
        return need
    leaves = need.leaves_bytes + missing - need.bytes
    return need._replace(bytes=missing, count=need.count or 1, leaves_bytes=leaves)


def key_of(request: Request) -> object:
    """All that a request's candidates depend on. They are worked out again when it changes."""
    plan = request.test is None and request.tenant.job.plan
    return (
        request.tenant.project.version,
        len(request.tenant.job.file_sizes),
        request.takes_what_is_free,
        Blocked.OVERDUE in request.has_met,
        plan and (plan, len(plan.left)),
    )


def for_request(state: State, request: Request) -> list[Candidate]:
    tenant, plan = request.tenant, request.tenant.job.plan
    tests = [request.test] if request.test else []
    if plan and not tests:
        tests = plan.offers(_costly([tenant]), _costly(tenant.other_workers()))
    candidates = [(t, _relaxed(request, need_of(tenant, t, request.call.repeats))) for t in tests]
    if request.test:
        return candidates
    # What this worker cannot reach, another may. What none can is refused first.
    hopeless = [(test, need) for test, need in candidates if placement.is_too_big(tenant, need)]
    reachable = [(test, need) for test, need in candidates if placement.is_reachable(tenant, need)]
    return hopeless or _ranked(state, request, reachable) or candidates


def _relaxed(request: Request, need: Need) -> Need:
    """Lower a need to what its request settles for in a deadlock, or where no card will empty."""
    if request.call.optional:
        return need._replace(optional=True)
    is_metered = request.tenant.is_metered
    if request.takes_what_is_free and need.is_estimate:
        return need.sharing(0) if is_metered else need.whatever_is_left()
    if need.or_rest and is_metered and Blocked.OVERDUE in request.has_met:
        return need.sharing(need.bytes)
    return need


def _costly(tenants: list[Tenant]) -> frozenset[str]:
    """The names of these tenants' fixtures that are costly to build again."""
    return frozenset(f.name for tenant in tenants for f in tenant.footprint.fixtures if f.costly)


def _ranked(state: State, request: Request, candidates: list[Candidate]) -> list[Candidate]:
    """Put long and large tests first, so that a run does not end on one of them."""
    open_ = [(t, need) for t, need in candidates if not _awaits_resume(request.tenant, need)]
    urgent = _most_urgent(state, request, open_ or candidates)
    return sorted(urgent, key=lambda candidate: _merit(request.tenant, candidate), reverse=True)


def _awaits_resume(tenant: Tenant, need: Need) -> bool:
    """Whether a test needs a drained card. It must not be first, since only the first reserves room."""
    cards = placement.possible_cards(tenant, need)
    return sum(tenant.may_start_on(card, need.count) for card in cards) < need.count


def _most_urgent(state: State, request: Request, candidates: list[Candidate]) -> list[Candidate]:
    """Leave a job's first waiter only the tests that cannot run beside all its workers' contexts.

    While such a test is left, not all the workers can be admitted, so it must not wait.
    """
    tenant, job = request.tenant, request.tenant.job
    if any(other.request and other.request.id < request.id for other in job.workers):
        return candidates
    card = tenant.order[0]
    contexts = len(job.tenants) * ledger.grown_context_bytes(tenant, card)
    room = max(state.usable_bytes(card) - contexts, 0)
    large = [(test, need) for test, need in candidates if need.on(card.capacity_bytes) > room]
    return large or candidates


def _merit(tenant: Tenant, candidate: Candidate) -> tuple[float, int]:
    """A sort key for candidates. Size counts squared, since few others can run beside a large test."""
    (test, need), card = candidate, tenant.order[0]
    share = 1 if need.exclusive else need.on(card.capacity_bytes) / card.size_bytes
    seconds = UNKNOWN_SECONDS if need.seconds is None else need.seconds
    return seconds * (share + BASE_SHARE) ** 2, -(test.index or 0)
