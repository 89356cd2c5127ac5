"""The context of one event's handling, and the writes that every kind of transition makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from leased.core.events import Action, Tell
from leased.core.figures import NOTHING_HELD, MemoryUse
from leased.core.lease import Lease, Phase
from leased.core.metering import samples
from leased.core.state import Card, Holding, Request, State, Tenant
from leased.protocol import Held, Reply

# A tenant that asks this soon after its last lease needs no new sample, which would slow every
# short test. And one that is granted this soon has not been stopped, so it need not confirm.
RECENT_SECONDS = 0.1
RECENT_SAMPLE_SECONDS = 2 * RECENT_SECONDS  # the sample that ended that lease began earlier still


@dataclass(slots=True)
class Step:
    """The handling of one event: the state, the time, and the actions so far."""

    state: State
    now: float
    needs_scheduling: bool  # something has happened that matters to waiters
    actions: list[Action] = field(default_factory=list)
    unsaved: dict[int, Tenant] = field(default_factory=dict)

    def tell(self, tenant: Tenant, reply: Reply) -> None:
        self.actions.append(Tell(tenant.id, reply))

    def save(self, tenant: Tenant) -> None:
        """Have the tenant stored once the event has been handled."""
        self.unsaved[tenant.id] = tenant

    def open_holding(self, tenant: Tenant, card: Card) -> Holding:
        """Return the tenant's holding on a card, which is made if it has none."""
        if card.uuid not in tenant.holdings:
            tenant.holdings[card.uuid] = card.holdings[tenant.id] = Holding(tenant, card, self.now)
        return tenant.holdings[card.uuid]

    def put(self, lease: Lease) -> Lease:
        """Put a lease in the place of its earlier self."""
        tenant = self.state.tenants[lease.tenant]
        self.state.leases[lease.id] = lease
        for uuid in lease.cards:
            self.open_holding(tenant, self.state.cards[uuid]).lease = lease
        if lease.phase is not Phase.ENDED:
            tenant.lease = lease
        elif tenant.lease and tenant.lease.id == lease.id:
            tenant.lease = None
            self.save(tenant)
        return lease

    def withdraw(self, request: Request | None) -> None:
        """Take a request out of the queue, whether or not it has its answer."""
        if request is None:
            return
        tenant, lease = request.tenant, request.tenant.lease
        del self.state.requests[request.id]
        tenant.idle_since = self.now
        if not request.growth:
            tenant.request = None
            return
        tenant.growths.remove(request)
        if lease and lease.is_running and not tenant.growths:
            self.put(lease.after_wait(request.queued_at, self.now))

    def pin(self, tenant: Tenant, order: Sequence[str]) -> None:
        """Fix a tenant's order of cards as its CUDA has it, up to the first that is not managed."""
        cards = self.state.cards
        if managed := list(takewhile(cards.__contains__, dict.fromkeys(order))):
            tenant.placement.order = [cards[uuid] for uuid in managed]
            tenant.placement.pinned = True

    def note_held(self, tenant: Tenant, reported: Sequence[Held], epoch: int) -> None:
        """Take in a tenant's report of what it holds. With an `epoch`, its meter allows it no more."""
        held = {entry.card: entry for entry in reported if entry.card in self.state.cards}
        epochs = tenant.footprint.epochs
        for uuid in {**tenant.holdings, **held}:
            holding = self.open_holding(tenant, self.state.cards[uuid])
            floor = holding.floor_bytes
            if epoch > epochs.get(uuid, 0):  # or else a later growth has overtaken this report
                holding.has_grown = False
                holding.is_exclusive &= bool(holding.lease)
            set_use(holding, holding.use._replace(held=held.get(uuid, NOTHING_HELD)))
            if epoch and holding.floor_bytes < floor:  # before others are granted the difference
                self.save(tenant)
        if epoch:
            epochs.update({uuid: max(epoch, epochs.get(uuid, 0)) for uuid in self.state.cards})


def set_use(holding: Holding, use: MemoryUse) -> None:
    """Give a holding its figures, and the floor that follows from them."""
    holding.use = use
    if holding.tenant.is_metered and not holding.has_grown:
        holding.floor_bytes = holding.reported_context_bytes + use.held.counted_bytes


def measure_context(holding: Holding) -> None:
    """Measure a holding's context. The card's list and the tenant's count must be of one moment."""
    set_use(holding, use := samples.with_context(holding))
    if holding.tenant.is_metered:
        uncounted = use.data_bytes - use.held.counted_bytes
        holding.uncounted_bytes = uncounted if use.named_bytes else 0
