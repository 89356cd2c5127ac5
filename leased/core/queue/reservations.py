"""The first waiter that does not fit reserves its cards. Others pass if they will not delay it.

No card is kept empty for what may never come, such as the end of an overdue lease. The reservation
then expires, and others start ahead of the waiter. If it had waited two minutes when one of them
started, that one expires it only after running for two minutes. This allowance keeps growing, so
the waiter starts in the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from leased.core import ledger, placement
from leased.core.lease import LONG_SECONDS, Lease
from leased.core.needs import Need, Test
from leased.core.state import Blocked, Card, Holding, Request, State, Tenant

# After this much of its time limit, a waiter lets no more jobs in ahead of it.
LENIENT_SHARE = 0.25


@dataclass(slots=True)
class Reservation:
    """One card that is kept for a waiter."""

    starts_at: float  # infinite if a running lease's length is unknown
    spare_bytes: int  # what others may hold on the card even then
    exclusive: bool = False
    for_residents: bool = False  # the waiter needs other jobs to end, and not only their leases
    has_expired: bool = False  # that is taking too long, so the card is not kept
    waiters_cards: Sequence[Card] = ()  # all that its waiter needs
    awaited: list[Tenant] = field(default_factory=list)  # whose leases must end first


class Reservations:
    """The reservations made during one pass over the queue."""

    def __init__(self, state: State, rooms: dict[Card, ledger.Room], now: float) -> None:
        self._state, self._rooms, self._now = state, rooms, now
        self._made: dict[Card, Reservation] = {}

    @property
    def are_all_made(self) -> bool:
        return len(self._made) == len(self._rooms)

    def lets_pass(self, request: Request, card: Card, need: Need, extra: int) -> bool:
        """Whether a request may take `extra` bytes of a card ahead of whoever reserved it."""
        reservation = self._made.get(card)
        if reservation is None or (request.growth and request.tenant in reservation.awaited):
            return True
        if reservation.for_residents:  # the jobs there must run to their end, and no new one come
            return bool(request.growth) or request.tenant.has_residents()
        is_last = self._rooms[card].leases + 1 >= self._state.rules.limits.max_leases
        takes_it = need.exclusive or reservation.exclusive or is_last
        if takes_it and not self._ends_before(reservation, need):
            return False
        return self._in_the_way(request.tenant, card, need, extra) <= reservation.spare_bytes

    def _ends_before(self, reservation: Reservation, need: Need) -> bool:
        ends_at = math.inf if need.seconds is None else self._now + need.seconds
        return ends_at <= reservation.starts_at < math.inf

    def _in_the_way(self, tenant: Tenant, card: Card, need: Need, extra: int) -> int:
        """What a lease that is granted now will still hold when the reservation's time comes."""
        if not self._ends_before(self._made[card], need):
            return extra
        stays = ledger.context_bytes(tenant, card) + need.fixture_bytes + need.leaves_bytes
        return max(stays - ledger.charged_bytes(tenant, card), 0)

    def use_spare(self, tenant: Tenant, test: Test, need: Need, cards: list[Card]) -> None:
        """Take a lease that has passed out of what its cards' reservations have to spare."""
        for card in cards:
            if card in self._made:
                extra = ledger.extra_bytes(self._state, tenant, card, test, need)
                self._made[card].spare_bytes -= self._in_the_way(tenant, card, need, extra)

    def reserve(self, request: Request, blocked: Blocked) -> Blocked:
        """Reserve the cards that will have room soonest. Return more exactly what it waits for."""
        tenant, (test, need) = request.tenant, request.candidates[0]
        if self.are_all_made or need.optional:
            return blocked
        possible = placement.possible_cards(tenant, need)
        outlooks = {
            card: outlook
            for card in possible
            if not request.awaits_driver(card, self._now)
            and tenant.may_start_on(card, need.count)
            and card not in self._made
            and (outlook := self._outlook(request, card, test, need))
        }
        soonest = sorted(
            outlooks,
            key=lambda c: (
                outlooks[c].has_expired,
                outlooks[c].for_residents,
                outlooks[c].starts_at,
            ),
        )
        cards = placement.choose(tenant, need, possible, soonest)
        expired = [outlooks[card] for card in cards if outlooks[card].has_expired]
        if expired and blocked is not Blocked.SAMPLE:
            return Blocked.RESIDENTS if expired[0].for_residents else Blocked.OVERDUE
        if expired:
            return blocked
        if blocked is Blocked.MEMORY:
            if any(outlooks[card].for_residents for card in cards):
                blocked = Blocked.RESIDENTS
            elif not cards and not any(card in self._made for card in possible):
                blocked = Blocked.OUTSIDE
        starts_at = max((outlooks[card].starts_at for card in cards), default=0)
        for card in cards:
            outlooks[card].starts_at, outlooks[card].waiters_cards = starts_at, cards
            self._made[card] = outlooks[card]
        return blocked

    def awaited_with(self, card: Card) -> Sequence[Card]:
        """The cards of the waiter that has reserved this one, unless its start is far off."""
        made = self._made.get(card)
        if not made or made.for_residents or self._now + LONG_SECONDS < made.starts_at < math.inf:
            return ()
        return made.waiters_cards

    def _outlook(self, request: Request, card: Card, test: Test, need: Need) -> Reservation | None:
        """When the card will have room. None if that is up to nobody whom leased can hold back."""
        tenant, room, now = request.tenant, self._rooms[card], self._now
        if request.growth:
            room = ledger.without_own_lease(room, tenant)
        wanted = ledger.wanted_bytes(self._state, tenant, card, test, need)
        exclusive = ledger.is_exclusive(self._state, card, need, wanted)
        extra = wanted - ledger.charged_bytes(tenant, card)
        spare, awaited = room.free_bytes - extra, []
        others = [holding for holding in card.holdings.values() if holding.tenant is not tenant]
        running = [h.lease for h in others if h.lease]
        running.sort(key=lambda x: (_is_overdue(x, request, now), x.expected_end, x.id))
        starts_at = now
        places = self._state.rules.limits.max_leases - room.leases
        for lease in running:
            holding = card.holdings[lease.tenant]
            must_end = lease.kind.is_work and (exclusive or holding.is_exclusive or places <= 0)
            if spare >= 0 and not must_end:
                continue
            if lease.kind.is_work:
                places += 1
            awaited.append(holding.tenant)
            if _is_overdue(lease, request, now):
                return Reservation(math.inf, 0, has_expired=True)
            spare += max(holding.charged_bytes - ledger.staying_bytes(holding), 0)
            starts_at = max(starts_at, lease.expected_end)
        active = [h for h in others if h.charged_bytes and not h.tenant.is_long_idle(now)]
        if need.alone and active:
            has_expired = any(_has_outstayed(holding, request, now) for holding in active)
            return Reservation(math.inf, 0, for_residents=True, has_expired=has_expired)
        if need.alone and not ledger.is_alone(tenant, room, self._now):
            return None
        if spare >= 0:
            return Reservation(starts_at, spare, exclusive, awaited=awaited)
        unnamed = card.use.unnamed_bytes if running or self._now < card.use.lingering_until else 0
        if running:
            unnamed += max(card.use.unlisted_bytes, 0)
        if spare + unnamed >= 0:  # probably the running leases' own memory, counted twice
            return Reservation(starts_at, 0, exclusive, awaited=awaited)
        lacking = extra - room.free_bytes - unnamed
        if sum(holding.charged_bytes for holding in active) < lacking:
            return None
        is_lenient = now - request.arrived_at < request.limit_seconds * LENIENT_SHARE
        staying = sum(ledger.staying_bytes(h) for h in active if _has_outstayed(h, request, now))
        coming = sum(holding.charged_bytes for holding in active) - staying
        has_expired = is_lenient and coming < lacking
        return Reservation(math.inf, 0, for_residents=True, has_expired=has_expired)


def _is_overdue(lease: Lease, request: Request, now: float) -> bool:
    """Whether a lease is overdue, and has also run for longer than the waiter had waited before it."""
    return lease.is_overdue(now) and now - lease.granted_at > lease.granted_at - request.arrived_at


def _has_outstayed(holding: Holding, request: Request, now: float) -> bool:
    """Whether the waiter has waited for this holder's job as long as it would for a lease."""
    waited_before = max(holding.since - request.arrived_at, 0)
    return now - request.arrived_at - waited_before > max(waited_before, LONG_SECONDS)
