"""Drives the scheduler: feeds it events, stores what must survive, and then tells the clients."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from leased.core import events, explain
from leased.core.memento import changed_by, memento_of
from leased.core.model import Blocked, Card, State, Tenant
from leased.core.scheduler import Scheduler
from leased.daemon import wire
from leased.daemon.driver import CardInfo
from leased.daemon.owners import GpuProcess
from leased.daemon.recall import Recall
from leased.daemon.sampler import Sample, Sampler
from leased.daemon.store import Store
from leased.daemon.wire import Reply
from leased.settings import Settings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0
FAILING_SECONDS = 5.0  # a card that gives only errors for this long is lost, until it answers
IDS_RESERVED = 1000  # at a time, so that a new daemon never repeats an id

Send = Callable[[Reply], None]


def _nobody(reply: Reply) -> None:
    pass


@dataclass
class Line:
    """How to reach a tenant."""

    identity: str  # as stored
    send: Send = _nobody
    heard_at: float = 0.0
    logged_request: int = 0


class Host:
    def __init__(
        self,
        cards: list[CardInfo],
        settings: Settings,
        store: Store,
        sampler: Sampler,
        simulated: bool,
    ) -> None:
        self.cards, self.settings, self.store, self.sampler = cards, settings, store, sampler
        self.simulated = simulated
        self.state = State({card.uuid: Card(*card) for card in cards}, settings.headroom_bytes)
        self.scheduler = Scheduler(self.state)
        self.recall = Recall(store)
        self.lines: dict[int, Line] = {}
        self.samples: dict[str, Sample] = {}
        self.observers: list[Callable[[events.Action], None]] = []
        self.started_at = time.monotonic()
        self._reserved_id = self.state.next_id = store.fact("next_id", 1)
        self._replacements = store.database.replacements
        self._failing_since: dict[str, float] = {}
        self._tick: asyncio.TimerHandle | None = None
        for uuid, by in store.fact("drained", {}).items():
            if uuid in self.state.cards:
                self.state.cards[uuid].drained_by = by

    def feed(self, *happened: events.Event) -> None:
        now = time.monotonic()
        actions = [action for event in happened for action in self.scheduler.handle(event, now)]
        replies = [self._perform(action, now) for action in actions]
        for tenant in changed_by(actions):
            self.remember(tenant)
        if self.state.next_id > self._reserved_id:
            self._reserved_id = self.state.next_id + IDS_RESERVED
            self.store.put_fact("next_id", self._reserved_id)
        self.store.database.commit()  # before anyone hears of a grant
        for tenant, reply in filter(None, replies):
            if tenant.id in self.lines:
                self.lines[tenant.id].send(reply)
        for observer in self.observers:
            for action in actions:
                observer(action)
        if self.state.leases or self.state.requests:
            self.sampler.stay_busy(now)
        if not self._tick and (self.state.requests or self.scheduler.readings):
            self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._ticked)

    def _perform(self, action: events.Action, now: float) -> tuple[Tenant, Reply] | None:
        match action:
            case events.Grant(lease):
                environment = self.settings.multi_gpu_environment
                return lease.tenant, {"grant": wire.grant_reply(lease, environment)}
            case events.Answer(tenant, usage):
                return tenant, {"usage": wire.usage_reply(usage)}
            case events.Finished(lease, outcome, usage):
                if usage.overrun:
                    log.warning("overrun: %s %s %s", _who(lease.tenant), lease.name, usage.overrun)
                if (lease.cards or usage.overrun) and not lease.is_startup and outcome != "unused":
                    self.store.put_finished(action, now, measured=not self.simulated)
            case events.Learned(project, name, record):
                self.store.put_learned(project, name, record)
            case events.Refuse(request, cause, message):
                if cause != "plan_empty":
                    log.warning(
                        "refused (%s): %s %s", cause, _who(request.tenant), _one_line(message)
                    )
                    self.store.put_refused(action, now)
                return request.tenant, {"refusal": wire.refusal_reply(action)}
            case events.AskToShed(tenant, level):
                log.info("asking %s to free its %s", _who(tenant), level.name.lower())
                return tenant, {"shed": {"level": int(level)}}
            case events.SampleSoon(cards):
                self.sampler.request(cards)
        return None

    def remember(self, tenant: Tenant) -> None:
        if tenant.id in self.lines:
            self.store.put_tenant(tenant.id, self.lines[tenant.id].identity, memento_of(tenant))

    def remember_drained(self) -> None:
        drained = {
            uuid: card.drained_by for uuid, card in self.state.cards.items() if card.drained_by
        }
        self.store.put_fact("drained", drained)
        self.store.database.commit()

    def sampled(self, sample: Sample) -> None:
        self.samples[sample.card] = sample
        card = self.state.cards[sample.card]
        if not (sample.error or sample.lost):
            self._failing_since.pop(card.uuid, None)
            return self.feed(_as_event(sample))
        if sample.error and card.uuid not in self._failing_since:
            log.error("cannot read card %d: %s", card.index, sample.error)
        failing = sample.began_at - self._failing_since.setdefault(card.uuid, sample.began_at)
        if not card.lost and (sample.lost or failing > FAILING_SECONDS):
            log.error("card %d is lost", card.index)
            self.feed(events.CardLost(sample.card))

    def processes(self, card: Card) -> tuple[GpuProcess, ...]:
        return self.samples[card.uuid].processes if card.uuid in self.samples else ()

    def _ticked(self) -> None:
        self._tick = None
        self.feed(events.Tick())
        now = time.monotonic()
        for request in list(self.state.requests.values()):
            line = self.lines[request.tenant.id]
            if line.logged_request != request.id and request.blocked is not Blocked.SAMPLE:
                line.logged_request = request.id
                words = explain.waited(self.state, request, now)
                log.info("waiting: %s %s", _who(request.tenant), _one_line(words))
            if now - line.heard_at >= HEARTBEAT_SECONDS and not request.asked_to_shed:
                line.heard_at = now
                line.send({"waiting": {"message": explain.waited(self.state, request, now)}})

    def tidy(self) -> None:
        """Work for every few seconds."""
        database = self.store.database
        if database.replacements != self._replacements:  # the new file knows nothing yet
            self._replacements, self._reserved_id = database.replacements, 0
            for tenant in self.state.tenants.values():
                self.remember(tenant)
            self.remember_drained()
        database.commit()
        self.store.prune_history(self.settings.history_seconds)


def _as_event(sample: Sample) -> events.Sampled:
    by_tenant: dict[int, events.Use] = {}
    listed = 0
    for process in sample.processes:
        size = process.used_bytes or 0
        listed += size
        if process.tenant and size:
            use = by_tenant.get(process.tenant, events.Use(0, 0))
            own = use.own_bytes + size * process.is_tenant
            by_tenant[process.tenant] = events.Use(use.total_bytes + size, own)
    return events.Sampled(
        sample.card, sample.began_at, sample.used_bytes, listed, by_tenant, sample.spike_bytes
    )


def _who(tenant: Tenant) -> str:
    return f"[{tenant.job.name}, {tenant.user}, pid {tenant.pid}]"


def _one_line(text: str) -> str:
    return " ".join(text.split())
