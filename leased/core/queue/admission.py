"""Avoids deadlock, by the banker's algorithm.

Contexts and shared fixtures stay on a card while their tenant waits, as does all that a test holds
while it waits to grow. Jobs' plans say what each will still need, so new ones can be held back.
"""

import functools
from collections.abc import Sequence

from leased.core import ledger, placement
from leased.core.figures import NOISE_BYTES
from leased.core.needs import Need
from leased.core.state import Card, Holding, Request, State, Tenant

# A lease that adds less to what stays is not checked, since figures differ so much from run to run.
NOTABLE_BYTES = 2 * NOISE_BYTES

BytesByCard = dict[Card, int]


class AdmissionCheck:
    """Admits a lease or a growth only if its tenant can still finish, and so free what it holds.

    Answers are cached, so make a new one after each grant. A pessimistic check leaves room for the
    worst case, in which a new suite has a test of nearly a whole card.
    """

    def __init__(self, state: State, outside: BytesByCard, is_pessimistic: bool) -> None:
        cards = state.cards.values()
        self._is_pessimistic = is_pessimistic
        self._holders = {h.tenant for card in cards for h in card.holdings.values()}
        self._ceiling = {c: ledger.whole_card_bytes(state, c) - outside.get(c, 0) for c in cards}
        self._answers: dict[object, bool] = {}

    @functools.cached_property
    def _staying(self) -> dict[Tenant, BytesByCard]:
        return {holder: _staying_bytes(holder) for holder in self._holders if not holder.gone}

    @functools.cached_property
    def _ahead(self) -> dict[Tenant, BytesByCard]:
        return {t: self._most_ahead(t, t.order, self._staying) for t in self._staying}

    def may_admit(self, request: Request, need: Need, cards: list[Card]) -> bool:
        """Whether the tenants can finish in some order as far as this one, after this lease."""
        tenant, job, test = request.tenant, request.tenant.job, request.test
        if self._holders <= {tenant}:
            return True
        if test and not test.kind.is_work and any(map(_staying_bytes, job.tenants)):
            return True  # xdist runs nothing until every worker has collected
        if (after := _staying_after(request, need, cards)) is None:
            return True
        order = tenant.order if request.growth else placement.order_after(tenant, cards)
        ahead = self._most_ahead(tenant, order, self._staying)
        # Tenants of jobs that hold nothing yet get the same answer if their figures are the same.
        job_holds_memory = not self._holders.isdisjoint(job.tenants)
        key = tenant if job_holds_memory else None, tuple(after.items()), tuple(ahead.items())
        if key not in self._answers:
            staying = self._staying | {tenant: after}
            # This worker could exit for the job's others, so what they may need is worked out again.
            others = {
                t: self._most_ahead(t, t.order, staying)
                for t in job.workers
                if t is not tenant and t in self._staying
            }
            left = _unfinished(staying, self._ahead | others | {tenant: ahead}, self._ceiling)
            # Whoever is left is no worse off for a tenant that can finish before them. And a job
            # that is only in its own supervisor's way gains nothing by waiting.
            self._answers[key] = tenant not in left or left <= {tenant, *job.supervisors}
        return self._answers[key]

    def _most_ahead(
        self, tenant: Tenant, order: Sequence[Card], staying: dict[Tenant, BytesByCard]
    ) -> BytesByCard:
        """The most that the tenant may yet be charged on each card."""
        needs = list(tenant.job.needs_ahead())
        if tenant.can_shed and not tenant.job.plan:  # only suites shed, and this has yet to collect
            needs.append(Need(tenant.project.facts.largest_bytes or 0, count=1, source="learned"))
        if tenant.request and tenant.request.test:
            needs += [need for _, need in tenant.request.candidates if need.source != "estimate"]
        most: BytesByCard = {}
        for need in needs:
            for card in order[: need.count]:
                if placement.holds(card, need):
                    size = max(need.on(card.capacity_bytes), need.total_bytes)
                    if need.source == "default" and need.exclusive and need.fraction:  # worst case
                        spare = _in_spare_workers(tenant, card, staying)
                        size = max(size - spare, 0) if self._is_pessimistic else 0
                    wanted = ledger.grown_context_bytes(tenant, card) + size
                    most[card] = max(most.get(card, 0), min(wanted, self._ceiling[card]))
        return most


def _staying_after(request: Request, need: Need, cards: list[Card]) -> BytesByCard | None:
    """What the tenant would keep on each card after this lease. None if that is hardly more."""
    tenant = request.tenant
    before = _staying_bytes(tenant)
    after = dict(before)
    found = max(need.total_bytes - need.bytes, 0)  # what earlier tests have left before it
    for card in cards:
        holding, context = tenant.holdings.get(card.uuid), ledger.context_bytes(tenant, card)
        leftover = max(ledger.leftover_bytes(holding) if holding else 0, found)
        stays = max(after.get(card, 0), context + need.fixture_bytes + leftover)
        after[card] = stays + need.leaves_bytes
        if request.growth:
            stays = need.bytes if _may_keep_growth(tenant) else context
            after[card] = max(before.get(card, 0), stays)
    creeps = need.leaves_bytes or found > NOTABLE_BYTES  # small steps add up
    grows = any(c not in before or after[c] - before[c] >= NOTABLE_BYTES for c in after)
    return after if creeps or grows else None


def _may_keep_growth(tenant: Tenant) -> bool:
    """Whether a growth may stay. Until a test has been seen whole, it may be caching a model."""
    return not (tenant.lease and tenant.lease.need.seconds is not None)


def _staying_bytes(tenant: Tenant) -> BytesByCard:
    """What the tenant will keep on each card once its lease has ended."""

    def staying_on(holding: Holding) -> int:
        grown = holding.floor_bytes if holding.has_grown and _may_keep_growth(tenant) else 0
        return max(ledger.staying_bytes(holding), grown)

    return {h.card: size for h in tenant.holdings.values() if (size := staying_on(h))}


def _in_spare_workers(tenant: Tenant, card: Card, staying: dict[Tenant, BytesByCard]) -> int:
    """What the job's other workers would free by leaving their tests to this one."""
    spare = tenant.other_workers() if tenant.job.is_dispatched else ()
    return sum(staying.get(other, {}).get(card, 0) for other in spare)


def _unfinished(
    staying: dict[Tenant, BytesByCard], ahead: dict[Tenant, BytesByCard], ceiling: BytesByCard
) -> set[Tenant]:
    """Let each tenant that can finish do so and free its memory. Return those that are left."""
    free = {card: size + ledger.WHOLE_CARD_SLACK_BYTES for card, size in ceiling.items()}
    for held in staying.values():
        for card, size in held.items():
            free[card] -= size
    left = set(staying)

    def can_finish(tenant: Tenant) -> bool:
        held = staying[tenant]
        if tenant.is_supervisor:  # it stays until its workers have met the job's needs
            if not left.isdisjoint(tenant.job.workers):
                return False
            held = {}
        return all(
            size - held.get(card, 0) <= free[card] and not is_shut_out(tenant, card)
            for card, size in ahead[tenant].items()
        )

    def is_shut_out(tenant: Tenant, card: Card) -> bool:
        others = (staying[other] for other in left if other is not tenant)
        return ledger.must_be_only_process(tenant, card) and any(card in held for held in others)

    while finishing := [tenant for tenant in left if can_finish(tenant)]:
        for tenant in finishing:
            left.remove(tenant)
            for card, size in staying[tenant].items():
                free[card] += size
    return left
