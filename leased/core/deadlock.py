"""Deadlock comes from residents: contexts and wide fixtures stay while their tenant waits.

It is avoided where plans allow (`may_admit`, after the banker's algorithm), and otherwise found
(`stuck`) and broken by the mildest step that is left (`next_to_shed`).
"""

from collections.abc import Iterable

from leased.core import accounting, placement
from leased.core.model import NOISE_BYTES, Card, Request, State, Tenant
from leased.core.needs import STARTUP, Need, Option
from leased.terms import Shed
from leased.units import Size

Bytes = dict[str, int]  # by card


def may_admit(
    state: State, outside: Bytes, tenant: Tenant, fixture_bytes: int, cards: list[Card]
) -> bool:
    """Whether everyone can still finish, in some order, with what this lease leaves behind."""
    holders = {h.tenant for card in state.cards.values() for h in card.holdings.values()}
    if holders <= {tenant}:
        return True
    test = tenant.request and tenant.request.test
    if test and test.name == STARTUP and any(map(_staying, tenant.job.tenants.values())):
        return True  # xdist runs nothing until every worker has collected
    before = _staying(tenant)
    after = dict(before)
    for card in cards:
        stays = accounting.context_bytes(tenant, card) + fixture_bytes
        after[card.uuid] = max(after.get(card.uuid, 0), stays)
    if all(uuid in before and after[uuid] - before[uuid] < 2 * NOISE_BYTES for uuid in after):
        return True
    staying = {other: _staying(other) for other in holders if not other.gone}
    staying[tenant] = after
    orders = {other: other.order for other in staying}
    if not tenant.pinned:
        orders[tenant] = placement.order_after(cards, [state.cards[u] for u in tenant.order])
    ceiling = {
        uuid: accounting.whole_card_bytes(state, card) - outside.get(uuid, 0)
        for uuid, card in state.cards.items()
    }
    claims = {other: _claim(state, other, orders[other], ceiling) for other in staying}
    unfinished = _unfinished(staying, claims, ceiling)
    # Whoever is left is no worse off for a tenant that can finish before them. And a job that is
    # only in its own supervisor's way gains nothing by waiting.
    alone = (
        all(other.job is tenant.job for other in unfinished)
        and sum(not other.supervisor for other in unfinished) <= 1
    )
    return tenant not in unfinished or alone


def _staying(tenant: Tenant) -> Bytes:
    """What the tenant will hold once its lease has ended."""
    staying = {}
    for uuid, holding in tenant.holdings.items():
        if holding.lease:
            context = accounting.context_bytes(tenant, holding.card)
            kept = holding.lease.watches[uuid].kept_bytes
            staying[uuid] = context + kept + holding.lease.need.fixture_bytes
        elif holding.resident_bytes:
            staying[uuid] = holding.resident_bytes
    return staying


def _claim(state: State, tenant: Tenant, order: list[str], ceiling: Bytes) -> Bytes:
    """The most that the tenant may yet be charged on each card."""
    needs = list(tenant.job.claims())
    if tenant.can_shed and not tenant.job.backlog:  # a suite, and not collected yet
        needs.append(Need(Size(tenant.project.largest_bytes or 0), 1, "learned"))
    if tenant.request and tenant.request.test:
        needs += [need for _, need in tenant.request.options]
    claim: Bytes = {}
    for need in needs:
        for card in map(state.cards.__getitem__, order[: need.count]):
            if need.source != "declared" or placement.holds(card, need):
                wanted = accounting.context_bytes(tenant, card) + need.memory.on(
                    card.capacity_bytes
                )
                claim[card.uuid] = max(claim.get(card.uuid, 0), min(wanted, ceiling[card.uuid]))
    return claim


def _unfinished(
    staying: dict[Tenant, Bytes], claims: dict[Tenant, Bytes], ceiling: Bytes
) -> set[Tenant]:
    free = {uuid: size + accounting.WHOLE_CARD_SLACK_BYTES for uuid, size in ceiling.items()}
    for held in staying.values():
        for uuid, size in held.items():
            free[uuid] -= size
    left = set(staying)

    def can_finish(tenant: Tenant) -> bool:
        held = staying[tenant]
        if tenant.supervisor:  # it stays until its workers have met the job's claim
            if any(other.job is tenant.job and not other.supervisor for other in left):
                return False
            held = {}
        return all(size - held.get(u, 0) <= free[u] for u, size in claims[tenant].items())

    while finishing := [tenant for tenant in left if can_finish(tenant)]:
        for tenant in finishing:
            left.remove(tenant)
            for uuid, size in staying[tenant].items():
                free[uuid] += size
    return left


def stuck(state: State, requests: list[Request], outside: Bytes | None) -> list[Request]:
    """The waiters that could not start even if all the other tenants left, youngest first.

    Without `outside`, only what is certainly a tenant's counts: enough to fail a test for.
    """
    waiting = {request.tenant for request in requests if request.tenant.is_incumbent()}
    while True:
        jobs = {tenant.job for tenant in waiting}
        blockers = waiting | {t for job in jobs for t in job.tenants.values() if t.supervisor}
        hopeful = {
            t for t in waiting if t.request and fits_beside(state, t.request, blockers, outside)
        }
        if not hopeful:
            break
        waiting -= hopeful
    return sorted((r for r in requests if r.tenant in waiting), key=lambda r: r.rank, reverse=True)


def fits_beside(
    state: State, request: Request, blockers: Iterable[Tenant], outside: Bytes | None
) -> bool:
    tenant = request.tenant
    others = [other for other in blockers if other is not tenant]

    def fits(card: Card, option: Option) -> bool:
        test, need = option
        holders = [other for other in others if accounting.charged_bytes(other, card)]
        if need.alone and any(not (o.supervisor and o.job is tenant.job) for o in holders):
            return False
        holdings = [other.holdings[card.uuid] for other in holders]
        if outside is None:
            taken = sum(h.certain_bytes for h in holdings)
        else:
            taken = outside.get(card.uuid, 0) + sum(h.charged_bytes for h in holdings)
        wanted = accounting.wanted_bytes(state, tenant, card, test, need)
        return bool(card.unmetered) or wanted + taken <= state.usable_bytes(card)

    return any(
        sum(fits(card, option) for card in placement.candidates(state, tenant, option[1]))
        >= option[1].count
        for option in request.options
    )


def can_shed(request: Request, level: Shed) -> bool:
    tenant = request.tenant
    if not tenant.can_shed or request.shed >= level or not tenant.has_residents():
        return False
    if level is Shed.FIXTURES:
        unmeasured = any(holding.hidden_bytes for holding in tenant.holdings.values())
        return any(unmeasured or any(fixture.bytes.values()) for fixture in tenant.fixtures)
    if level is Shed.PROCESS:
        return request.test is None and bool(colleagues(tenant))
    return True


def colleagues(tenant: Tenant) -> list[Tenant]:
    """The other workers of the job, which could take this one's tests."""
    return [
        other
        for other in tenant.job.tenants.values()
        if other is not tenant and not (other.supervisor or other.retiring)
    ]


def next_to_shed(requests: list[Request]) -> tuple[Request, Shed] | None:
    for level in (Shed.CACHES, Shed.FIXTURES, Shed.PROCESS):
        for request in requests:
            if can_shed(request, level):
                return request, level
    return None
