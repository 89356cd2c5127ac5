"""The first waiter that does not fit reserves its cards. Others pass if they will not delay it."""

import math
from dataclasses import dataclass

from leased.core import ledger
from leased.core.needs import Need, Test
from leased.core.queue import placement
from leased.core.state import Blocked, Card, Request, State, Tenant


@dataclass(slots=True)
class Reservation:
    starts_at: float  # infinite if a running lease's length is unknown
    spare_bytes: int  # what others may hold on the card even then
    exclusive: bool = False
    for_residents: bool = False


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
        if reservation is None:
            return True
        if reservation.for_residents:  # those must run on to their end, and no new ones come
            return request.tenant.has_residents()
        if not self._ends_before(reservation, need) and (need.exclusive or reservation.exclusive):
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
            if not (card.drained_by or request.awaits_driver(card, self._now))
            and card not in self._made
            and (outlook := self._outlook(tenant, card, test, need))
        }
        soonest = sorted(outlooks, key=lambda c: (outlooks[c].for_residents, outlooks[c].starts_at))
        cards = placement.choose(tenant, need, possible, soonest)
        if blocked is Blocked.MEMORY:
            if any(outlooks[card].for_residents for card in cards):
                blocked = Blocked.RESIDENTS
            elif not cards and not any(card in self._made for card in possible):
                blocked = Blocked.OUTSIDE
        starts_at = max((outlooks[card].starts_at for card in cards), default=0)
        for card in cards:
            outlooks[card].starts_at = starts_at
            self._made[card] = outlooks[card]
        return blocked

    def _outlook(self, tenant: Tenant, card: Card, test: Test, need: Need) -> Reservation | None:
        """When the card will have room. None if that is up to nobody whom leased can hold back."""
        room = self._rooms[card]
        wanted = ledger.wanted_bytes(self._state, tenant, card, test, need)
        exclusive = ledger.is_exclusive(self._state, card, need, wanted)
        spare = room.free_bytes - wanted + ledger.charged_bytes(tenant, card)
        others = [holding for holding in card.holdings.values() if holding.tenant is not tenant]
        running = sorted(
            ((holding.lease, holding) for holding in others if holding.lease),
            key=lambda pair: (pair[0].expected_end, pair[0].id),
        )
        starts_at = self._now
        for lease, holding in running:
            if spare >= 0 and not exclusive and not room.exclusive:
                break
            spare += max(holding.charged_bytes - ledger.staying_bytes(holding), 0)
            starts_at = max(starts_at, lease.expected_end)
        active = [h for h in others if h.charged_bytes and not h.tenant.is_dormant(self._now)]
        if need.alone and active:
            return Reservation(math.inf, 0, for_residents=True)
        if need.alone and not ledger.is_alone(tenant, room, self._now):
            return None
        if spare >= 0:
            return Reservation(starts_at, spare, exclusive)
        unnamed = card.use.unnamed_bytes if running or self._now < card.use.lingering_until else 0
        if spare + unnamed >= 0:  # probably the running leases' own memory, counted twice
            return Reservation(starts_at, 0, exclusive)
        held = sum(holding.charged_bytes for holding in active)
        if room.free_bytes + held + unnamed >= wanted - ledger.charged_bytes(tenant, card):
            return Reservation(math.inf, 0, for_residents=True)
        return None
