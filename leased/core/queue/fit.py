"""Whether a request can start now, and on which cards."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from leased.core import ledger, placement
from leased.core.figures import NOISE_BYTES
from leased.core.needs import Need, Test
from leased.core.queue import deadlock, growth, limits, ports
from leased.core.queue.reservations import Reservations
from leased.core.state import FRESH_SECONDS, Blocked, Card, Request, State, Tenant

_RESERVING = (Blocked.MEMORY, Blocked.SAMPLE, Blocked.TURN, Blocked.CARD_LIMIT)


class Caution(Enum):
    """What, besides a lack of room, may hold a request back."""

    FULL = auto()  # reservations, and a deadlock if outside memory were to stay
    ONLY_TENANTS = auto()  # a deadlock among tenants alone
    NONE = auto()


class Choice(NamedTuple):
    test: Test
    need: Need
    cards: Sequence[Card]


class Round:
    """What one pass over the queue works out only once."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.rooms = {card: ledger.room_on(state, card) for card in state.cards.values()}
        self.reservations = Reservations(state, self.rooms, now)
        self._is_closed = all(
            room.exclusive and not card.drained_by and now - card.use.sampled_at <= FRESH_SECONDS
            for card, room in self.rooms.items()
        )
        self._banks: dict[tuple[Caution, bool], deadlock.Bank] = {}
        self._returning = {card: self._returning_to(card) for card in self.rooms}

    def _returning_to(self, card: Card) -> list[tuple[float, int]]:
        """The rank that each will have, and what it will probably want.

        Their places are kept, or a job with many workers would take each gap that a serial one leaves.
        """
        return [
            (self.now + tenant.handicap_seconds(self.now), extra)
            for holding in card.holdings.values()
            if (tenant := holding.tenant).is_returning(self.now)
            and tenant.job.plan
            and tenant.job.plan.left
            and (extra := holding.last_promised_bytes - holding.charged_bytes) > 0
        ]

    def recount(self, cards: Sequence[Card]) -> None:
        self._banks.clear()
        self.rooms.update({card: ledger.room_on(self.state, card) for card in cards})

    def shuts_out(self, request: Request) -> bool:
        """Whether every card is taken whole, and reserved for others after that."""
        is_behind = self._is_closed and self.reservations.are_all_made
        return is_behind and request.blocked is Blocked.MEMORY and not request.growth

    def choose(self, request: Request, caution: Caution = Caution.FULL) -> Choice | Blocked:
        """The first of its options that can start, or else why the best cannot."""
        tenant = request.tenant
        if self.shuts_out(request) and all(need.count for _, need in request.options):
            return Blocked.MEMORY
        reasons: list[Blocked] = []
        most = self._most_bytes(tenant) if len(request.options) > 1 else math.inf
        for test, need in request.options:
            if need.port_turn and ports.may_be_in_use(self.state, request, test, need, self.now):
                reasons.append(Blocked.PORT)
                continue
            if growth.could_cross(self.state, tenant, need):
                reasons.append(Blocked.FIRST_RUN)
                continue
            if need.count == 0:
                return Choice(test, need, [])
            if reasons and need.bytes >= most:
                continue
            possible = placement.candidates(tenant, need)
            obstacles = [self._obstacle(request, card, test, need, caution) for card in possible]
            if Blocked.SAMPLE in obstacles:  # moments away: do not take another card or test
                reasons = [Blocked.SAMPLE]
                break
            open_ = [card for card, found in zip(possible, obstacles, strict=True) if not found]
            while cards := placement.choose(tenant, need, possible, open_):
                if self._admits(request, need, cards, caution):
                    self.reservations.use_spare(tenant, test, need, cards)
                    return Choice(test, need, cards)
                obstacles.insert(0, Blocked.ADMISSION)
                open_.remove(cards[0])
            found = [obstacle for obstacle in obstacles if obstacle] or [Blocked.DRAINED]
            for outage in (Blocked.DRAINED, Blocked.DRIVER):
                if 0 < found.count(outage) > len(possible) - need.count:
                    found = [outage]
            # A card that is out of service is the reason only if no other could serve.
            reasons.append(min(found, key=lambda o: (o is Blocked.DRAINED, o is Blocked.DRIVER)))
        if caution is Caution.FULL and reasons[0] in _RESERVING:
            return self.reservations.reserve(request, reasons[0])
        return reasons[0]

    def _most_bytes(self, tenant: Tenant) -> float:
        """No option this large can start now, which spares a closer look at most of them."""
        most = 0
        for card in tenant.order[:1] if tenant.placement.pinned else tenant.order:
            within_reach = self.rooms[card].free_bytes + ledger.charged_bytes(tenant, card)
            if within_reach >= ledger.whole_card_bytes(self.state, card):
                return math.inf
            most = max(most, 0 if self.rooms[card].exclusive else within_reach)
        return most

    def _admits(self, request: Request, need: Need, cards: list[Card], caution: Caution) -> bool:
        if caution is Caution.NONE:
            return True
        # A risk is better than a wait that is sure to run out.
        wary = self.now < (request.arrived_at + request.deadline) / 2
        if request.growth and growth.is_beside_overdue(cards, self.now):
            wary = False
        if (caution, wary) not in self._banks:
            # A busy card that names no processes shows its own leases as outside memory.
            outside = {
                card: room.outside_bytes
                for card, room in self.rooms.items()
                if caution is Caution.FULL
                and not (room.leases and card.use.unnamed_bytes > NOISE_BYTES)
            }
            self._banks[caution, wary] = deadlock.Bank(self.state, outside, wary)
        return self._banks[caution, wary].may_admit(request, need, cards)

    def _obstacle(
        self, request: Request, card: Card, test: Test, need: Need, caution: Caution
    ) -> Blocked | None:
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
        stale = card.use.sampled_at < max(request.sample_after, self.now - FRESH_SECONDS)
        if (
            stale
            or request.awaits_list(card)
            or self.now < self.state.frozen_until
            or (own and own.lease and not is_there)
        ):
            return Blocked.SAMPLE
        if card.health.takes_one_process and _has_another_process(tenant, room, self.now):
            return Blocked.ONE_PROCESS
        wanted = ledger.wanted_bytes(self.state, tenant, card, test, need)
        extra = wanted - (own.charged_bytes if own else 0)
        exclusive = ledger.is_exclusive(self.state, card, need, wanted)
        is_limited = caution is Caution.FULL and test.kind.is_work
        taken = max(extra, room.free_bytes if exclusive and not card.unmetered else 0) * need.count
        if is_limited and limits.is_over_max_memory(self.state, request, card, taken, self.now):
            return Blocked.USER_LIMIT  # first, so that it reserves nothing
        if request.growth:
            room = ledger.without_own_lease(room, tenant)
            if growth.has_card_to_itself(tenant, room, self.now) or growth.serves_those_there(
                tenant, card, wanted, self.state.usable_bytes(card)
            ):
                return None
        if room.exclusive or (exclusive and (room.leases or self.now < card.use.lingering_until)):
            return Blocked.MEMORY
        if extra > room.free_bytes or (need.alone and not ledger.is_alone(tenant, room, self.now)):
            return Blocked.MEMORY
        if test.kind.is_work and room.leases >= self.state.rules.limits.max_leases:
            return Blocked.CARD_LIMIT
        if caution is not Caution.FULL:
            return None
        kept = sum(size for rank, size in self._returning[card] if rank < request.rank(self.now))
        if kept and (exclusive or extra + kept > room.free_bytes):
            return Blocked.TURN
        if request.growth and growth.yields_to_larger(tenant, room, extra, self.now):
            return Blocked.TURN
        if not self.reservations.lets_pass(request, card, need, extra):
            return Blocked.TURN
        return None


def _has_another_process(tenant: Tenant, room: ledger.Room, now: float) -> bool:
    """Or may have at any moment. One is there until it has exited, and its memory is back."""
    others = (holding for holding in room.card.holdings.values() if holding.tenant is not tenant)
    has_stranger = room.outside_bytes > NOISE_BYTES or now < room.card.use.lingering_until
    return has_stranger or any(holding.lease or holding.charged_bytes for holding in others)
