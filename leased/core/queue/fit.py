"""Decides whether a request can start now, and on which cards."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from leased.core import ledger, placement
from leased.core.figures import NOISE_BYTES
from leased.core.needs import Need, Test
from leased.core.queue import enforcement, growth, ports
from leased.core.queue.admission import AdmissionCheck
from leased.core.queue.reservations import Reservations
from leased.core.state import FRESH_SECONDS, Blocked, Card, Request, State, Tenant

_RESERVING = (Blocked.MEMORY, Blocked.SAMPLE, Blocked.TURN, Blocked.CARD_LIMIT)


class Checks(Enum):
    """Which checks, besides that for room, may hold a request back."""

    ALL = auto()  # turns, reservations, max_memory, and a deadlock if outside memory were to stay
    DEADLOCK_ONLY = auto()  # a deadlock among tenants alone
    NONE = auto()


class Choice(NamedTuple):
    """A test that can start now, with its size and its cards."""

    test: Test
    need: Need
    cards: Sequence[Card]


class Round:
    """One pass over the queue, with the figures and reservations that its requests share."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.rooms = {card: ledger.room_on(state, card) for card in state.cards.values()}
        self.reservations = Reservations(state, self.rooms, now)
        self._is_closed = all(
            room.exclusive and not card.drained_by and now - card.use.sampled_at <= FRESH_SECONDS
            for card, room in self.rooms.items()
        )
        self._admissions: dict[tuple[Checks, bool], AdmissionCheck] = {}
        self._kept_places = {card: self._places_kept_on(card) for card in self.rooms}

    def _places_kept_on(self, card: Card) -> list[tuple[float, int]]:
        """The rank and the probable size of each tenant that is between two tests on this card.

        Their places are kept, or a job of many workers would take each gap that a serial one left.
        """
        return [
            (self.now + tenant.penalty_seconds(self.now), extra)
            for holding in card.holdings.values()
            if (tenant := holding.tenant).is_between_tests(self.now)
            and tenant.job.plan
            and tenant.job.plan.left
            and (extra := holding.last_promised_bytes - holding.charged_bytes) > 0
        ]

    def recount(self, cards: Sequence[Card]) -> None:
        """Bring the figures up to date after a grant of these cards."""
        self._admissions.clear()
        self.rooms.update({card: ledger.room_on(self.state, card) for card in cards})

    def shuts_out(self, request: Request) -> bool:
        """Whether every card is taken whole, and reserved for others after that."""
        is_behind = self._is_closed and self.reservations.are_all_made
        return is_behind and request.blocked is Blocked.MEMORY and not request.growth

    def choose(self, request: Request, checks: Checks = Checks.ALL) -> Choice | Blocked:
        """Choose the first candidate that can start. If none can, reserve room and say why."""
        tenant = request.tenant
        if self.shuts_out(request) and all(need.count for _, need in request.candidates):
            return Blocked.MEMORY
        reasons: list[Blocked] = []
        most = self._most_bytes(tenant) if len(request.candidates) > 1 else math.inf
        for test, need in request.candidates:
            if need.port_turn and ports.possible_users(self.state, request, test, need, self.now):
                reasons.append(Blocked.PORT)
                continue
            if growth.could_cross_with(self.state, tenant, need):
                reasons.append(Blocked.FIRST_RUN)
                continue
            if need.count == 0:
                return Choice(test, need, [])
            if reasons and need.bytes >= most:
                continue
            possible = placement.possible_cards(tenant, need)
            obstacles = [self._obstacle(request, card, test, need, checks) for card in possible]
            if Blocked.SAMPLE in obstacles:  # moments away: do not take another card or test
                reasons = [Blocked.SAMPLE]
                break
            open_ = [card for card, found in zip(possible, obstacles, strict=True) if not found]
            while cards := placement.choose(tenant, need, possible, open_):
                admission = self._prepare_admission(request, cards, checks)
                if admission is None or admission.may_admit(request, need, cards):
                    self.reservations.use_spare(tenant, test, need, cards)
                    return Choice(test, need, cards)
                obstacles.insert(0, Blocked.ADMISSION)
                open_.remove(cards[0])
            reasons.append(_main_obstacle(obstacles, len(possible) - need.count))
        if checks is Checks.ALL and reasons[0] in _RESERVING:
            return self.reservations.reserve(request, reasons[0])
        return reasons[0]

    def _most_bytes(self, tenant: Tenant) -> float:
        """A size at which no candidate can start now. It spares a closer look at most of them."""
        most = 0
        for card in tenant.order[:1] if tenant.placement.pinned else tenant.order:
            within_reach = self.rooms[card].free_bytes + ledger.charged_bytes(tenant, card)
            if within_reach >= ledger.whole_card_bytes(self.state, card):
                return math.inf
            most = max(most, 0 if self.rooms[card].exclusive else within_reach)
        return most

    def _prepare_admission(
        self, request: Request, cards: list[Card], checks: Checks
    ) -> AdmissionCheck | None:
        """Make or reuse the admission check that applies to this request, if one does."""
        if checks is Checks.NONE:
            return None
        is_pessimistic = self.now < request.urgent_at
        if request.growth and growth.is_beside_overdue(cards, self.now):
            is_pessimistic = False
        if (key := (checks, is_pessimistic)) not in self._admissions:
            # A busy card that names no processes shows its own leases as outside memory.
            outside = {
                card: room.outside_bytes
                for card, room in self.rooms.items()
                if checks is Checks.ALL
                and not (room.leases and card.use.unnamed_bytes > NOISE_BYTES)
            }
            self._admissions[key] = AdmissionCheck(self.state, outside, is_pessimistic)
        return self._admissions[key]

    def _obstacle(
        self, request: Request, card: Card, test: Test, need: Need, checks: Checks
    ) -> Blocked | None:
        """What keeps this test off this card now, if anything does."""
        tenant, room = request.tenant, self.rooms[card]
        own = tenant.holdings.get(card.uuid)
        is_there = bool(request.growth and own and own.lease and own.lease.is_running)
        is_finishing = (
            card in tenant.job.began_on if request.growth else tenant.is_tied_to(card, need.count)
        )
        if card.drained_by and not (is_there or is_finishing):
            return Blocked.DRAINED
        if request.awaits_driver(card, self.now):
            return Blocked.DRIVER
        is_closing = own and own.lease and not is_there  # its last lease awaits a sample
        is_restarting = self.now < self.state.frozen_until
        if request.awaits_sample(card, self.now) or is_restarting or is_closing:
            return Blocked.SAMPLE
        if ledger.must_be_only_process(tenant, card) and _has_another_process(
            tenant, room, self.now
        ):
            return Blocked.ONE_PROCESS
        wanted = ledger.wanted_bytes(self.state, tenant, card, test, need)
        extra = wanted - (own.charged_bytes if own else 0)
        exclusive = ledger.is_exclusive(self.state, card, need, wanted)
        is_limited = checks is Checks.ALL and test.kind.is_work
        taken = max(extra, room.free_bytes if exclusive and not card.unmetered else 0) * need.count
        if is_limited and enforcement.is_over_max_memory(
            self.state, request, card, taken, self.now
        ):
            return Blocked.USER_LIMIT  # first, so that it reserves nothing
        if request.growth:
            room = ledger.without_own_lease(room, tenant)
            if growth.has_card_to_itself(tenant, room, self.now):
                return None
            if growth.serves_own_workers(tenant, card, wanted, self.state.usable_bytes(card)):
                return None
        if room.exclusive or (exclusive and (room.leases or self.now < card.use.lingering_until)):
            return Blocked.MEMORY
        if extra > room.free_bytes or (need.alone and not ledger.is_alone(tenant, room, self.now)):
            return Blocked.MEMORY
        if test.kind.is_work and room.leases >= self.state.rules.limits.max_leases:
            return Blocked.CARD_LIMIT
        if checks is not Checks.ALL:
            return None
        kept = sum(size for rank, size in self._kept_places[card] if rank < request.rank(self.now))
        if kept and (exclusive or extra + kept > room.free_bytes):
            return Blocked.TURN
        if request.growth and growth.yields_to_larger(tenant, room, extra, self.now):
            return Blocked.TURN
        if not self.reservations.lets_pass(request, card, need, extra):
            return Blocked.TURN
        return None


def _main_obstacle(obstacles: list[Blocked | None], spare_cards: int) -> Blocked:
    """Pick the reason to give. A card that is out of service is one only if no other could serve."""
    found = [obstacle for obstacle in obstacles if obstacle] or [Blocked.DRAINED]
    for outage in (Blocked.DRAINED, Blocked.DRIVER):
        if found.count(outage) > max(spare_cards, 0):
            return outage
    return min(found, key=lambda o: (o is Blocked.DRAINED, o is Blocked.DRIVER))


def _has_another_process(tenant: Tenant, room: ledger.Room, now: float) -> bool:
    """Whether another process is on the card, may open it now, or has memory lingering there."""
    has_outsider = room.outside_bytes > NOISE_BYTES or now < room.card.use.lingering_until
    return has_outsider or any(holding.tenant is not tenant for holding in room.card.occupants())
