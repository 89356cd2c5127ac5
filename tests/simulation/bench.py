"""The core alone, in simulated time, for tests that script each step."""

import json

from leased import structs
from leased.core import events, outputs
from leased.core.figures import GpuProcess, Sample
from leased.core.machine import Machine
from leased.core.records import Record
from leased.core.saved import Saved
from leased.protocol import AcquireCall, Demand, HelloCall
from leased.units import GIB
from simulation import invariants


class Bench:
    """A machine with idle cards and a clock that the test moves.

    With `timed`, each test's size and length have been learned already.
    """

    def __init__(self, cards=1, timed=True, gib=(24, 24), **rules):
        self.machine, self.timed, self.last_id = Machine(events.Rules(**rules)), timed, 0
        self.state, self.records = self.machine._state, {}
        self.now, self.started, self.seconds, self._ends = 0.0, {}, {}, {}
        self.actions = []
        for n in range(cards):
            self.feed(events.CardFound(f"c{n}", n, "card", gib[n] * GIB))

    def feed(self, event):
        actions = self.machine.handle(event, self.now)
        self.actions += actions
        for action in actions:
            if isinstance(action, events.Granted):
                self.started[action.lease.name] = self.now
                self._ends[action.lease.tenant] = self.now + self.seconds[action.lease.name]
        invariants.check(self.state)
        return actions

    def told(self, tenant, kind):
        """The replies of this kind that a tenant has been sent."""
        told = (a.reply for a in self.actions if isinstance(a, events.Tell) and a.tenant == tenant)
        return [reply for reply in told if isinstance(reply, kind)]

    def join(self, tenant, uid=0, **hello):
        self.feed(events.Joined(tenant, HelloCall(project="p", **hello), uid=uid))
        self.feed(events.SizesRead(uid, "p", self.records))

    def request(self, tenant, name="", gib=None, count=None, demand=None, **call):
        self.last_id += 1
        demand = demand or Demand(memory_bytes=gib and int(gib * GIB), count=count)
        return self.feed(
            events.Requested(tenant, self.last_id, AcquireCall(name=name, demand=demand, **call))
        )

    def ask(self, name, gib, seconds, count=1, **hello):
        """Add a tenant that asks for one test, and leaves once that has run for `seconds`."""
        tenant, self.seconds[name] = self.last_id + 1, seconds
        if self.timed:
            self.records[name] = Record((gib * GIB,), (count,), seconds)
        self.join(tenant, **hello)
        self.request(tenant, name, gib, count)
        self.sample()
        return tenant

    def show(self, card, began_at, sizes, used=None):
        """Feed a sample in which each of these tenants holds so much."""
        processes = [GpuProcess(tenant, "", size, tenant, True) for tenant, size in sizes.items()]
        used = sum(sizes.values()) if used is None else used
        return self.feed(Sample(card, began_at, used, processes))

    def sample(self):
        for uuid in self.state.cards:
            self.show(uuid, self.now, {})

    def restarted(self):
        """A new bench that has adopted this one's tenants."""
        new = Bench()
        for id_, tenant in self.state.tenants.items():
            new.join(id_)
            saved = json.loads(structs.to_json(outputs.saved(tenant)))
            new.feed(events.Adopted(id_, structs.read(Saved, saved)))
        return new

    def run(self, seconds, each_step=lambda: None):
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            for tenant in [tenant for tenant, end in self._ends.items() if end <= self.now]:
                del self._ends[tenant]
                self.feed(events.Left(tenant))
            self.sample()
            self.feed(events.Tick())
            each_step()

    def stream(self, gib, seconds, **hello):
        """Return a step for `run` that keeps three small tests waiting."""

        def top_up():
            while len(self.state.requests) < 3:
                self.ask(f"small{self.last_id}", gib, seconds, **hello)

        return top_up
