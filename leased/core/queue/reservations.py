"""The first waiter that does not fit reserves its cards. Others pass if they will not delay it.

No card is kept empty for what may never come: an overdue lease's end, or soon, another job's. Each
newcomer that this lets in is waited for as long as the waiter had waited before it came. So the
waiter's patience grows until it outlasts them all, and it does not starve.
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
    starts_at: float  # infinite if a running lease's length is unknown
    spare_bytes: int  # what others may hold on the card even then
    exclusive: bool = False
    for_residents: bool = False
    has_lapsed: bool = False
    waiters_cards: Sequence[Card] = ()  # all that its waiter needs
    awaited: list[Tenant] = field(default_factory=list)  # whose leases must end first


class Reservations:
    """They last for one pass over the queue."""

    def __init__(self, state: State, rooms: dict[Card, ledger.Room], now: float) -> None:
        self._state, self._rooms, self._now = state, rooms, now
        self._made: dict[Card, Reservation] = {}

    @property
    def are_all_made(self) -> bool:
        return len(self._made) == len(self._rooms)

    def lets_pass(self, request: Request, card: Card, need: Need, extra: int) -> bool:
        reservation = self._made.get(card)
        if reservation is None or (request.growth and request.tenant in reservation.awaited):
            return True
        if reservation.for_residents:  # those must run on to their end, and no new ones come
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
        for card in cards:
            if card in self._made:
                wanted = ledger.wanted_bytes(self._state, tenant, card, test, need)
                extra = wanted - ledger.charged_bytes(tenant, card)
                self._made[card].spare_bytes -= self._in_the_way(tenant, card, need, extra)

    def reserve(self, request: Request, blocked: Blocked) -> Blocked:
        """Also says more exactly what the request waits for."""
        tenant, (test, need) = request.tenant, request.options[0]
        if self.are_all_made or need.optional:
            return blocked
        possible = placement.candidates(tenant, need)
        outlooks = {
            card: outlook
            for card in possible
            if not request.awaits_driver(card, self._now)
            and (not card.drained_by or tenant.is_tied_to(card, need.count))
            and card not in self._made
            and (outlook := self._outlook(request, card, test, need))
        }
        soonest = sorted(
            outlooks,
            key=lambda c: (
                outlooks[c].has_lapsed,
                outlooks[c].for_residents,
                outlooks[c].starts_at,
            ),
        )
        cards = placement.choose(tenant, need, possible, soonest)
        lapsed = [outlooks[card] for card in cards if outlooks[card].has_lapsed]
        if lapsed and blocked is not Blocked.SAMPLE:
            return Blocked.RESIDENTS if lapsed[0].for_residents else Blocked.OVERDUE
        if lapsed:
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
        room, awaited = ledger.without_own_lease(room, tenant) if request.growth else room, []
        wanted = ledger.wanted_bytes(self._state, tenant, card, test, need)
        exclusive = ledger.is_exclusive(self._state, card, need, wanted)
        spare = room.free_bytes - wanted + ledger.charged_bytes(tenant, card)
        others = [holding for holding in card.holdings.values() if holding.tenant is not tenant]
        running = sorted(
            ((_is_overdue(h.lease, request, now), h.lease, h) for h in others if h.lease),
            key=lambda entry: (entry[0], entry[1].expected_end, entry[1].id),
        )
        starts_at, places = now, self._state.rules.limits.max_leases - room.leases
        for is_overdue, lease, holding in running:
            must_end = lease.kind.is_work and (exclusive or holding.is_exclusive or places <= 0)
            if spare >= 0 and not must_end:
                continue
            places += lease.kind.is_work
            awaited.append(holding.tenant)
            if is_overdue:
                return Reservation(math.inf, 0, has_lapsed=True)
            spare += max(holding.charged_bytes - ledger.staying_bytes(holding), 0)
            starts_at = max(starts_at, lease.expected_end)
        active = [h for h in others if h.charged_bytes and not h.tenant.is_dormant(now)]
        if need.alone and active:
            has_lapsed = any(_has_outstayed(holding, request, now) for holding in active)
            return Reservation(math.inf, 0, for_residents=True, has_lapsed=has_lapsed)
        if need.alone and not ledger.is_alone(tenant, room, self._now):
            return None
        if spare >= 0:
            return Reservation(starts_at, spare, exclusive, awaited=awaited)
        unnamed = card.use.unnamed_bytes if running or self._now < card.use.lingering_until else 0
        unnamed += max(card.use.latest_bytes - card.use.used_bytes, 0) * bool(running)
        if spare + unnamed >= 0:  # probably the running leases' own memory, counted twice
            return Reservation(starts_at, 0, exclusive, awaited=awaited)
        lacking = wanted - ledger.charged_bytes(tenant, card) - room.free_bytes - unnamed
        if sum(holding.charged_bytes for holding in active) < lacking:
            return None
        is_lenient = (
            now - request.arrived_at < (request.deadline - request.arrived_at) * LENIENT_SHARE
        )
        coming = sum(
            h.charged_bytes - ledger.staying_bytes(h) * _has_outstayed(h, request, now)
            for h in active
        )
        return Reservation(
            math.inf, 0, for_residents=True, has_lapsed=is_lenient and coming < lacking
        )


def _is_overdue(lease: Lease, request: Request, now: float) -> bool:
    return lease.is_overdue(now) and now - lease.granted_at > lease.granted_at - request.arrived_at


def _has_outstayed(holding: Holding, request: Request, now: float) -> bool:
    waited_before = max(holding.since - request.arrived_at, 0)
    return now - request.arrived_at - waited_before > max(waited_before, LONG_SECONDS)
