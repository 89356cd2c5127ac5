"""Deadlock comes from residents: contexts and wide fixtures stay while their tenant waits.
So does all that a test holds while it waits to grow.

It is avoided where plans allow (`Bank`, after the banker's algorithm), and otherwise found
(`stuck`) and broken by the mildest step that is left (`next_to_shed`).
"""

import functools
from collections.abc import Iterable, Sequence

from leased.core import ledger, placement
from leased.core.figures import NOISE_BYTES
from leased.core.needs import Need, Option
from leased.core.state import Blocked, Card, Holding, Request, State, Tenant
from leased.terms import Shed

Bytes = dict[Card, int]


class Bank:
    """The banker's algorithm: a lease or a growth is admitted only if every job can still finish.

    It caches its answers, so it lasts until the next grant. If `wary`, it leaves room for new
    suites' tests to be huge.
    """

    def __init__(self, state: State, outside: Bytes, wary: bool) -> None:
        cards, self._wary = state.cards.values(), wary
        self._holders = {h.tenant for card in cards for h in card.holdings.values()}
        self._ceiling = {c: ledger.whole_card_bytes(state, c) - outside.get(c, 0) for c in cards}
        self._answers: dict[object, bool] = {}

    @functools.cached_property
    def _staying(self) -> dict[Tenant, Bytes]:
        return {holder: _staying(holder) for holder in self._holders if not holder.gone}

    @functools.cached_property
    def _ahead(self) -> dict[Tenant, Bytes]:
        return {t: self._most_ahead(t, t.order, self._staying) for t in self._staying}

    def may_admit(self, request: Request, need: Need, cards: list[Card]) -> bool:
        """Whether everyone can still finish, in some order, with what this lease leaves behind."""
        tenant, job, test = request.tenant, request.tenant.job, request.test
        if self._holders <= {tenant}:
            return True
        if test and not test.kind.is_work and any(map(_staying, job.workers + job.supervisors)):
            return True  # xdist runs nothing until every worker has collected
        if (after := _staying_after(request, need, cards)) is None:
            return True
        order = tenant.order if request.growth else placement.order_after(tenant, cards)
        ahead = self._most_ahead(tenant, order, self._staying)
        # Newcomers that are alike get the same answer.
        is_known = not self._holders.isdisjoint((*job.workers, *job.supervisors))
        key = is_known and tenant, *after.items(), None, *ahead.items()
        if key not in self._answers:
            staying = self._staying | {tenant: after}
            # It may become one more spare worker for them.
            colleagues = {
                t: self._most_ahead(t, t.order, staying)
                for t in job.workers
                if t is not tenant and t in self._staying
            }
            left = _unfinished(staying, self._ahead | colleagues | {tenant: ahead}, self._ceiling)
            # Whoever is left is no worse off for a tenant that can finish before them. And a job
            # that is only in its own supervisor's way gains nothing by waiting.
            self._answers[key] = tenant not in left or left <= {tenant, *job.supervisors}
        return self._answers[key]

    def _most_ahead(
        self, tenant: Tenant, order: Sequence[Card], staying: dict[Tenant, Bytes]
    ) -> Bytes:
        """The most that the tenant may yet be charged on each card."""
        needs = list(tenant.job.needs_ahead())
        if tenant.can_shed and not tenant.job.plan:  # a suite, and not collected yet
            needs.append(Need(tenant.project.facts.largest_bytes or 0, count=1, source="learned"))
        if tenant.request and tenant.request.test:
            needs += [need for _, need in tenant.request.options if need.source != "estimate"]
        most: Bytes = {}
        for need in needs:
            for card in order[: need.count]:
                if placement.holds(card, need):
                    size = max(need.on(card.capacity_bytes), need.total_bytes)
                    if need.source == "default" and need.exclusive and need.fraction:  # only a fear
                        size = max(size - _in_spare_workers(tenant, card, staying), 0) * self._wary
                    wanted = ledger.grown_context_bytes(tenant, card) + size
                    most[card] = max(most.get(card, 0), min(wanted, self._ceiling[card]))
        return most


def _staying_after(request: Request, need: Need, cards: list[Card]) -> Bytes | None:
    """None if the lease would add nothing that matters."""
    tenant = request.tenant
    before = _staying(tenant)
    after, found = dict(before), max(need.total_bytes - need.bytes, 0)
    for card in cards:
        holding, context = tenant.holdings.get(card.uuid), ledger.context_bytes(tenant, card)
        leftover = max(ledger.leftover_bytes(holding) if holding else 0, found)
        stays = max(after.get(card, 0), context + need.fixture_bytes + leftover)
        after[card] = stays + need.leaves_bytes
        if request.growth:
            stays = need.bytes if _may_keep_growth(tenant) else context
            after[card] = max(before.get(card, 0), stays)
    creeps = need.leaves_bytes or found > 2 * NOISE_BYTES  # small steps add up
    grows = any(c not in before or after[c] - before[c] >= 2 * NOISE_BYTES for c in after)
    return after if creeps or grows else None


def _may_keep_growth(tenant: Tenant) -> bool:
    """Until a test has been seen whole, what it grows by may be a model that it caches."""
    return not (tenant.lease and tenant.lease.need.seconds is not None)


def _staying(tenant: Tenant) -> Bytes:
    def staying_on(holding: Holding) -> int:
        grown = holding.floor_bytes if holding.has_grown and _may_keep_growth(tenant) else 0
        return max(ledger.staying_bytes(holding), grown)

    return {h.card: size for h in tenant.holdings.values() if (size := staying_on(h))}


def _in_spare_workers(tenant: Tenant, card: Card, staying: dict[Tenant, Bytes]) -> int:
    """What the job's other workers would free by leaving their tests to this one."""
    plan = tenant.job.plan
    spare = tenant.colleagues() if plan and plan.call.dispatch else ()
    return sum(staying.get(other, {}).get(card, 0) for other in spare)


def _unfinished(
    staying: dict[Tenant, Bytes], ahead: dict[Tenant, Bytes], ceiling: Bytes
) -> set[Tenant]:
    free = {card: size + ledger.WHOLE_CARD_SLACK_BYTES for card, size in ceiling.items()}
    for held in staying.values():
        for card, size in held.items():
            free[card] -= size
    left = set(staying)

    def can_finish(tenant: Tenant) -> bool:
        held = staying[tenant]
        if tenant in tenant.job.supervisors:  # it stays until its workers have met the job's needs
            if not left.isdisjoint(tenant.job.workers):
                return False
            held = {}
        return all(size - held.get(card, 0) <= free[card] for card, size in ahead[tenant].items())

    while finishing := [tenant for tenant in left if can_finish(tenant)]:
        for tenant in finishing:
            left.remove(tenant)
            for card, size in staying[tenant].items():
                free[card] += size
    return left


def stuck(state: State, requests: list[Request], outside: Bytes | None) -> list[Request]:
    """The waiters that could not start even if all the other tenants left, youngest first.

    Without `outside`, only what is certainly a tenant's counts: enough to fail a test for.
    """
    waiting = {request for request in requests if request.growth or request.tenant.is_incumbent()}
    while True:
        blockers = _blockers(waiting)
        hopeful = {
            request for request in waiting if _fits_beside(state, request, blockers, outside)
        }
        if not hopeful:
            return sorted(waiting, key=_seniority, reverse=True)
        waiting -= hopeful


def _blockers(waiting: Iterable[Request]) -> set[Tenant]:
    return {t for request in waiting for t in (request.tenant, *request.tenant.job.supervisors)}


def to_refuse(state: State, stuck: list[Request]) -> Request:
    """The stuck request whose refusal costs least, and among those the youngest that helps.

    A growth that can run again loses only time. One that cannot loses work that is under way.
    """

    def cost(request: Request) -> tuple[int, bool]:
        others = [other for other in stuck if other.tenant is not request.tenant]
        if not request.growth:
            return 1, not request.tenant.has_residents()
        helps = any(_fits_beside(state, other, _blockers(others), None) for other in others)
        return 0 if request.growth.call.repeats else 2, not helps

    return min(stuck, key=cost)


def _seniority(request: Request) -> tuple[int, float, int]:
    lease = request.tenant.lease  # a growth is as old as its test
    return -request.tenant.priority, lease.granted_at if lease else request.arrived_at, request.id


def _fits_beside(
    state: State, request: Request, blockers: Iterable[Tenant], outside: Bytes | None
) -> bool:
    tenant = request.tenant
    others = [other for other in blockers if other is not tenant]

    def fits(card: Card, option: Option) -> bool:
        test, need = option
        holdings = [t.holdings[card.uuid] for t in others if card.uuid in t.holdings]
        holdings = [holding for holding in holdings if holding.charged_bytes or holding.lease]
        if card.health.takes_one_process and holdings:
            return False
        if need.alone and any(h.tenant not in tenant.job.supervisors for h in holdings):
            return False
        wanted = ledger.wanted_bytes(state, tenant, card, test, need)
        leases = sum(bool(h.lease and h.lease.kind.is_work and h.tenant.growths) for h in holdings)
        most_leases = 1 if need.exclusive else state.rules.limits.max_leases
        if leases >= most_leases or any(h.is_exclusive and h.tenant.growths for h in holdings):
            return False
        if outside is None:
            taken = sum(h.floor_bytes or h.share.least_bytes for h in holdings)
        else:
            taken = outside.get(card, 0) + sum(holding.charged_bytes for holding in holdings)
        # Between two users' daemons, the one whose wait began later gives way.
        if (since := card.claim.stuck_since) is not None and since < request.arrived_at:
            if need.exclusive and card.claim.leases:
                return False
            taken += 0 if outside and card in outside else card.claim.charged_bytes
        return wanted + taken <= state.usable_bytes(card)

    return any(
        sum(fits(card, option) for card in placement.candidates(tenant, option[1]))
        >= option[1].count
        for option in request.options
    )


def shedding_may_help(state: State, request: Request, outside: Bytes) -> bool:
    return _has_unnamed(request.tenant) or _fits_beside(state, request, [], outside)


def _has_unnamed(tenant: Tenant) -> bool:
    """Whether it may hold more than anybody knows of."""
    return not tenant.is_metered and any(h.share.guessed_bytes for h in tenant.holdings.values())


def can_shed(request: Request, level: Shed) -> bool:
    tenant = request.tenant
    done = request.growth or request.call.shed >= level or request.blocked is Blocked.SHEDDING
    if done or not (tenant.can_shed and tenant.has_residents()):
        return False
    if level is Shed.FIXTURES:
        return any(_has_unnamed(tenant) or any(f.bytes.values()) for f in tenant.footprint.fixtures)
    is_spare = request.test is None and bool(tenant.colleagues()) and not tenant.serves
    return level is Shed.CACHES or is_spare


def next_to_shed(requests: list[Request], failing: list[Request]) -> tuple[Request, Shed] | None:
    """Only those that are otherwise `failing` lose their fixtures."""
    levels = (Shed.CACHES, requests), (Shed.FIXTURES, failing), (Shed.PROCESS, requests)
    return next(((r, level) for level, among in levels for r in among if can_shed(r, level)), None)
