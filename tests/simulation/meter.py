"""One tenant's memory, and its meter as native/ has it: a limit on each card, with an epoch."""

from collections import Counter

from leased.protocol import Held
from leased.terms import DEFAULT_CONTEXT_BYTES


class Memory:
    def __init__(self, cards, context):
        self.cards, self.context, self.tenant = cards, context, 0
        self.contexts = []  # the cards on which its own process has one
        self.own, self.child = Counter(), Counter()  # data, by card. A child has a context too
        self.epoch, self._limits, self._estimates = 0, {}, {}

    def estimate(self, uuid):
        return self._estimates.get(uuid, DEFAULT_CONTEXT_BYTES)

    def counted(self, uuid, own, child):
        """What the meter would count, with this much data and a context of its own."""
        return own + child + self.estimate(uuid) * (2 if child else 1)

    def limit(self, uuid):
        return self._limits.get(uuid, (0, 0))[1]

    def held(self, uuid, is_metered):
        child = self.child[uuid] and self.child[uuid] + self.estimate(uuid) if is_metered else 0
        return Held(
            card=uuid,
            context=uuid in self.contexts,
            counted_bytes=self.own[uuid] + child,
            child_bytes=child,
        )

    def hold(self, uuid, own, child=0):
        """Set what the tenant holds on a card. Return False if the card refuses."""
        card, in_child = self.cards[uuid], child and child + self.context
        had = card.held[self.tenant] + card.children[self.tenant]
        if card.used - had + self.context + own + in_child > max(card.capacity, card.used):
            return False
        self.contexts += [] if uuid in self.contexts else [uuid]
        self.own[uuid], self.child[uuid] = own, child
        card.held[self.tenant], card.children[self.tenant] = self.context + own, in_child
        return True

    def lower(self, uuids):
        """Lower these limits to what is held. Returns the epoch that this begins."""
        self.epoch += 1
        for uuid in uuids:
            held = self.counted(uuid, self.own[uuid], self.child[uuid])
            self._limits[uuid] = (
                self.epoch,
                min(self.limit(uuid), held if uuid in self.contexts else 0),
            )
            self.cards[uuid].entitled.pop(self.tenant, None)
        return self.epoch

    def allow(self, uuid, epoch, limit, granted_at, estimate=None):
        self._estimates[uuid] = estimate or self.estimate(uuid)
        if self._limits.get(uuid, (0, 0))[0] == epoch:
            self._limits[uuid] = epoch, limit
            if limit >= self.estimate(uuid):
                size = limit - self.estimate(uuid) + self.context
                self.cards[uuid].entitle(self.tenant, size, granted_at)
