"""A model of what the daemon does around the machine, with delays, silences and crashes."""

import itertools
import json
from collections import defaultdict

from leased import structs
from leased.core import events
from leased.core.figures import GpuProcess, Sample
from leased.core.limits import Limits
from leased.core.machine import Machine
from leased.core.records import Facts
from leased.core.saved import Saved
from leased.protocol import Refusal
from simulation import invariants
from simulation.checks import Judge

MOST_SAVED_CHARACTERS = 5000  # of one tenant


class Daemon:
    late_share = 0.005  # of its samples

    def __init__(self, clock, random, cards, names_processes, trace, limits=None):
        self.limits = limits or Limits()
        self.clock, self.random, self.cards, self.trace = clock, random, cards, trace
        self.names_processes = names_processes
        self.clients = {}  # by tenant id
        self.granted_at = {}  # by lease. A new daemon may repeat a grant long after it was made
        # The database:
        self.saved, self.facts, self.records = {}, defaultdict(Facts), defaultdict(dict)
        self.judge, self.on_evicted = Judge(self), lambda victim: None
        self._growing = {}  # by request: the worker, and where its meter hears the answer
        self._busy_at = 0.0
        self.silent_until = 0.0
        self.machine, self.ids, self.leases = None, itertools.count(1), 0
        self._sampling = set()
        # As on a busy host, where the listings' budget is spent.
        self.list_seconds = random.choice([0, 0, 0.3, 0.9])
        self._listed_at, self._insisted = defaultdict(lambda: -1.0), set()
        self._delivered_at = defaultdict(float)
        self.start()
        clock.spawn(self._poll())

    @property
    def state(self):
        return self.machine._state

    def start(self):
        self._listed_at.clear()
        self.machine, self._gone = Machine(events.Rules(limits=self.limits)), set()
        for number, card in enumerate(self.cards.values()):
            self.feed(events.CardFound(card.uuid, number, "card", card.capacity))
        for tenant, client in self.clients.items():
            saved = structs.read(Saved, json.loads(self.saved[tenant]))
            self._announce(client)
            self.feed(events.Adopted(tenant, saved))
        for client in list(self.clients.values()):
            client.mailbox.restart()
        growing, self._growing = self._growing, {}
        for _, mailbox in growing.values():
            mailbox.restart()

    def crash(self):
        self.machine = None

    def _announce(self, client):
        project = client.job.project
        uid = 0 if project == "p0" else 1  # so that a user has several projects
        self.feed(events.Joined(client.id, client.hello(), self.facts[project], uid, start_ticks=2))
        self.feed(events.SizesRead(uid, project, self.records[project]))

    def join(self, client):
        client.id = next(self.ids)
        self.clients[client.id] = client
        self._announce(client)
        return self.machine.view.order(client.id)

    def leave(self, client):
        if self.clients.pop(client.id, None):
            del self.saved[client.id]
            self.feed(events.Left(client.id))

    def grow(self, client, call, mailbox):
        """Pass on a meter's call. Return the mailbox, for the client to wait on."""
        self._growing[request := next(self.ids)] = client, mailbox
        self.feed(events.GrowthAsked(client.id, request, call))
        return mailbox

    def feed(self, event):
        if not self.machine:
            return
        actions = self.machine.handle(event, self.clock.now)
        if self.trace and (actions or not isinstance(event, events.Tick | Sample)):
            self.trace(self.clock.now, event, actions)
        if not isinstance(event, events.Tick | Sample):
            self._busy_at = self.clock.now
        invariants.check(self.state)
        self._gone = invariants.check_exits(self._gone, self.state)
        for action in actions:
            self._perform(action)

    def _perform(self, action):
        match action:
            case events.Granted(lease):
                self.leases += lease.kind.is_work
                self.granted_at[lease.id] = self.clock.now
            case events.Learned(_, project, facts, name, record):
                self.facts[project] = facts
                if record:
                    self.records[project][name] = record
                    jobs = [c.job for c in self.clients.values() if c.job.project == project]
                    self.judge.learned(jobs, name, record)
            case events.Evict(tenant):
                self.judge.evicted(self.clients[tenant])
                self.on_evicted(self.clients[tenant])
            case events.Save(tenant, saved):
                self.saved[tenant] = structs.to_json(saved)
                assert len(self.saved[tenant]) < MOST_SAVED_CHARACTERS, "what is saved swells"
            case events.SampleSoon(cards, listed):
                for uuid in cards:
                    self._insist(uuid) if listed else self.sample(uuid)
            case events.Tell(tenant, reply, growth) if tenant in self.clients:
                client, sender, now = self.clients[tenant], self.machine, self.clock.now
                mailbox = self._growing[growth][1] if growth else client.mailbox
                if isinstance(reply, Refusal):
                    self.judge.refused(client, reply)

                def deliver():  # a reply dies with the daemon that was sending it
                    if self.machine is sender:
                        self._growing.pop(growth, None)
                        mailbox.put(reply, now)

                self.clock.later(0.001, deliver)

    def _insist(self, uuid):
        """List a card's processes at its next turn."""
        if uuid not in self._insisted:
            self._insisted.add(uuid)
            turn = max(self._listed_at[uuid] + self.list_seconds / 2 - self.clock.now, 0)
            self.clock.later(turn, lambda: self._take_turn(uuid))

    def _take_turn(self, uuid):
        self._insisted.remove(uuid)
        self._listed_at[uuid] = -1.0
        self.sample(uuid)

    def sample(self, uuid):
        if uuid not in self._sampling:
            self._sampling.add(uuid)
            self.clock.later(0.002, lambda: self._read(self.cards[uuid]))

    def _read(self, card):
        now, sender = self.clock.now, self.machine
        self._sampling.remove(card.uuid)
        if now < self.silent_until or not sender:
            return
        processes = [
            GpuProcess(id_, "", size, id_, True) for id_, size in card.held.items() if size
        ]
        processes += [
            GpuProcess(-id_, "", size, id_) for id_, size in card.children.items() if size
        ]
        processes += [GpuProcess(0, "", size) for size in card.outside.values()]
        began_at = now - 1e-9  # or it would pass for later than a release of this same instant
        event = Sample(card.uuid, began_at, card.used, processes if self.names_processes else [])
        if now < self._listed_at[card.uuid] + self.list_seconds:
            event = event._replace(processes=None)
        else:
            self._listed_at[card.uuid] = now
        event = events.CardLost(card.uuid) if card.lost else event
        delay = self.random.uniform(0.05, 2) if self.random.random() < self.late_share else 0.003
        # One thread reads a card, so a late sample holds up those behind it.
        due = self._delivered_at[card.uuid] = max(self._delivered_at[card.uuid] + 1e-6, now + delay)
        self.clock.later(due - now, lambda: self.machine is sender and self.feed(event))

    def _poll(self):
        while True:
            yield 0.25 if self.clock.now < self._busy_at + 5 else 0.9  # long tests cost less so
            self.feed(events.Tick())
            for uuid in self.cards:
                self.sample(uuid)
