"""What the daemon does around the core, with delays, silences and crashes."""

import json

from leased.core import events, invariants
from leased.core.memento import changed_by, memento_of
from leased.core.model import Card, State
from leased.core.scheduler import Scheduler
from leased.core.sizes import Project


class Daemon:
    def __init__(self, clock, random, cards, names_processes, trace):
        self.clock, self.random, self.cards, self.trace = clock, random, cards, trace
        self.names_processes = names_processes
        self.clients = {}  # by tenant id
        self.mementos, self.learned = {}, {}  # the database
        self.silent_until = 0.0
        self.scheduler, self.next_id, self.leases = None, 1, 0
        self._sampling = set()
        self.start()
        clock.spawn(self._poll())

    def start(self):
        cards = {
            c.uuid: Card(c.uuid, n, "card", c.capacity) for n, c in enumerate(self.cards.values())
        }
        self.scheduler = Scheduler(State(cards, next_id=self.next_id))
        for tenant, client in self.clients.items():
            self.feed(client.hello(self.project(client.job.project)))
            self.feed(events.Adopted(tenant, json.loads(self.mementos[tenant])))
        for client in list(self.clients.values()):
            client.mailbox.put("restarted")

    def crash(self):
        self.next_id, self.scheduler = self.scheduler.state.next_id, None

    def project(self, name):
        facts, records = self.learned.get(name, ((0, None), {}))
        project = Project(0, name, *facts)
        project.recall(records.items())
        return self.scheduler.state.projects.get((0, name), project)

    def join(self, client):
        client.id = self.scheduler.state.new_id()
        self.clients[client.id] = client
        self.feed(client.hello(self.project(client.job.project)))
        tenant = self.scheduler.state.tenants[client.id]
        self._remember(tenant)
        return list(tenant.order)

    def leave(self, client):
        if self.clients.pop(client.id, None):
            del self.mementos[client.id]
            self.feed(events.Left(client.id))

    def feed(self, event):
        scheduler = self.scheduler
        if not scheduler:
            return
        actions = scheduler.handle(event, self.clock.now)
        if self.trace and (actions or not isinstance(event, events.Tick | events.Sampled)):
            self.trace(self.clock.now, event, actions)
        invariants.check(scheduler.state)
        for tenant in changed_by(actions):
            self._remember(tenant)
        for action in actions:
            self._perform(action)

    def _perform(self, action):
        match action:
            case events.Grant(lease, repeated):
                self.leases += not (repeated or lease.is_startup)
                self.clients[lease.tenant.id].entitle(lease)
                self._reply(lease.tenant, action)
            case events.Learned(project, name, record):
                records = self.learned.get(project.name, (None, {}))[1]
                records.update({name: record} if record else {})
                self.learned[project.name] = (
                    (project.shown_context_bytes, project.largest_bytes),
                    records,
                )
            case events.SampleSoon(cards):
                for uuid in cards:
                    self.sample(uuid)
            case events.Refuse(request):
                self._reply(request.tenant, action)
            case events.Answer(tenant) | events.AskToShed(tenant):
                self._reply(tenant, action)

    def _remember(self, tenant):
        if tenant.id in self.clients:
            self.mementos[tenant.id] = json.dumps(memento_of(tenant))

    def _reply(self, tenant, action):
        client, sender = self.clients.get(tenant.id), self.scheduler
        if client:  # a reply dies with the daemon that was sending it
            self.clock.later(0.001, lambda: self.scheduler is sender and client.mailbox.put(action))

    def sample(self, uuid):
        if uuid not in self._sampling:
            self._sampling.add(uuid)
            self.clock.later(0.002, lambda: self._read(self.cards[uuid]))

    def _read(self, card):
        self._sampling.remove(card.uuid)
        held = {tenant: size for tenant, size in card.held.items() if size and self.names_processes}
        listed = sum(held.values()) + sum(card.outside.values()) * self.names_processes
        by_tenant = {tenant: events.Use(size, size) for tenant, size in held.items()}
        event = events.Sampled(card.uuid, self.clock.now, card.used, listed, by_tenant, card.used)
        if self.clock.now >= self.silent_until:
            late = self.random.random() < 0.02
            event = events.CardLost(card.uuid) if card.lost else event
            sender = self.scheduler
            delay = self.random.uniform(0.05, 2) if late else 0.003
            self.clock.later(delay, lambda: self.scheduler is sender and self.feed(event))

    def _poll(self):
        while True:
            yield 0.25
            self.feed(events.Tick())
            for uuid in self.cards:
                self.sample(uuid)
