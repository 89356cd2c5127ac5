"""Who goes next.

Waiters are served by priority, then age, subject to `reservations.py`. A worker that offers a
choice of tests gets the longest that fits now.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from leased.core import accounting, deadlock, placement
from leased.core.model import FRESH_SECONDS, NOISE_BYTES, Blocked, Card, Request, State, Tenant
from leased.core.needs import Need, Option, Test
from leased.core.reservations import Reservations


class Caution(Enum):
    """What, besides a lack of room, may hold a request back."""

    FULL = auto()  # reservations, and a deadlock if outside memory were to stay
    ONLY_TENANTS = auto()  # a deadlock among tenants alone
    NONE = auto()


@dataclass(slots=True)
class Choice:
    test: Test
    need: Need
    cards: list[Card]


def ranked(state: State, request: Request, options: list[Option]) -> list[Option]:
    """Best first. Long and large tests lead, so that a run does not end on one of them."""
    tenant = request.tenant
    card = state.cards[tenant.order[0]]
    # While such a test is left, not all the job's workers can be admitted. So it cannot wait.
    crowding = state.usable_bytes(card) - len(tenant.job.tenants) * tenant.project.context_bytes
    workers = (t.request for t in tenant.job.tenants.values() if t.request)
    if not card.unmetered and min(workers, key=lambda other: other.id) is request:
        large = [o for o in options if o[1].memory.on(card.capacity_bytes) > max(crowding, 0)]
        options = large or options

    def merit(option: Option) -> tuple[float, float]:
        need = option[1]
        size = card.capacity_bytes if need.exclusive else need.memory.on(card.capacity_bytes)
        share = size / (card.capacity_bytes or 1)
        seconds = 1 if need.seconds is None else need.seconds
        # Size weighs more than length, since few others can run beside a large test.
        return seconds * (share + 0.1) ** 2, -(option[0].index or 0)

    return sorted(options, key=merit, reverse=True)


class Round:
    """One pass over the queue, in order."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.rooms = {uuid: accounting.room_on(state, card) for uuid, card in state.cards.items()}
        self._reservations = Reservations(state, self.rooms, now)
        self._admissions: dict[tuple[object, ...], bool] = {}

    def recount(self, cards: list[Card]) -> None:
        self._admissions.clear()
        for card in cards:
            self.rooms[card.uuid] = accounting.room_on(self.state, card)

    def choose(self, request: Request, caution: Caution = Caution.FULL) -> Choice | None:
        """What to grant now, if anything."""
        tenant = request.tenant
        reasons: list[Blocked] = []
        most = self._most_bytes(tenant) if len(request.options) > 1 else math.inf
        for test, need in request.options:
            if need.count == 0:
                return Choice(test, need, [])
            if reasons and need.memory.bytes >= most:
                continue
            possible = placement.candidates(self.state, tenant, need)
            obstacles = [self._obstacle(request, card, test, need, caution) for card in possible]
            if Blocked.SAMPLE in obstacles:  # moments away: do not settle for another card or test
                reasons = [Blocked.SAMPLE]
                break
            open_ = [card for card, found in zip(possible, obstacles, strict=True) if not found]
            while cards := placement.choose(tenant, need, possible, open_):
                if self._admits(tenant, need.fixture_bytes, cards, caution):
                    self._reservations.use_spare(tenant, test, need, cards)
                    return Choice(test, need, cards)
                obstacles.insert(0, Blocked.ADMISSION)
                open_.remove(cards[0])
            found = [obstacle for obstacle in obstacles if obstacle]
            reasons.append(next((o for o in found if o is not Blocked.DRAINED), Blocked.DRAINED))
        if caution is not Caution.FULL:
            return None
        request.blocked = reasons[0]
        if request.blocked in (Blocked.MEMORY, Blocked.SAMPLE, Blocked.TURN):
            self._reservations.reserve(request)
        return None

    def _most_bytes(self, tenant: Tenant) -> float:
        """No option this large can start now, which spares a closer look at most of them."""
        most = 0
        for uuid in tenant.order[:1] if tenant.pinned else tenant.order:
            room = self.rooms[uuid]
            within_reach = room.free_bytes + accounting.charged_bytes(tenant, room.card)
            if (
                within_reach >= accounting.whole_card_bytes(self.state, room.card)
                or room.card.unmetered
            ):
                return math.inf
            most = max(most, 0 if room.exclusive else within_reach)
        return most

    def _admits(
        self, tenant: Tenant, fixture_bytes: int, cards: list[Card], caution: Caution
    ) -> bool:
        if caution is Caution.NONE:
            return True
        key = tenant, fixture_bytes, caution, *cards
        if key not in self._admissions:
            # A busy card that names no processes shows its own leases as outside memory.
            outside = {
                uuid: room.outside_bytes
                for uuid, room in self.rooms.items()
                if caution is Caution.FULL
                and not (room.leases and room.card.unlisted_bytes > NOISE_BYTES)
            }
            self._admissions[key] = deadlock.may_admit(
                self.state, outside, tenant, fixture_bytes, cards
            )
        return self._admissions[key]

    def _obstacle(
        self, request: Request, card: Card, test: Test, need: Need, caution: Caution
    ) -> Blocked | None:
        if card.drained_by:
            return Blocked.DRAINED
        if self.now - max(card.sampled_at, request.sample_after) > FRESH_SECONDS:
            return Blocked.DRIVER
        tenant, room = request.tenant, self.rooms[card.uuid]
        own = tenant.holdings.get(card.uuid)
        stale = card.sampled_at < max(request.sample_after, self.now - FRESH_SECONDS)
        if stale or self.now < self.state.frozen_until or (own and own.lease):
            return Blocked.SAMPLE
        wanted = accounting.wanted_bytes(self.state, tenant, card, test, need)
        extra = wanted - (own.charged_bytes if own else 0)
        exclusive = accounting.is_exclusive(self.state, card, need, wanted)
        if room.exclusive or (exclusive and (room.leases or self.now < card.lingering_until)):
            return Blocked.MEMORY
        if not card.unmetered:
            if extra > room.free_bytes:
                return Blocked.MEMORY
            if need.alone and not accounting.is_alone(tenant, room, self.now):
                return Blocked.MEMORY
        if caution is Caution.FULL and not self._reservations.lets_pass(request, card, need, extra):
            return Blocked.TURN
        return None
