"""Drive the machine: feed it events, store what must survive, and then tell the clients."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from leased.core import events
from leased.core.events import CardFound
from leased.core.figures import Claim, Sample
from leased.core.machine import Machine
from leased.core.snapshot import Wait
from leased.daemon.claims import Claims
from leased.daemon.intervals import Intervals
from leased.daemon.job_logs import JobLogs
from leased.daemon.recorder import Recorder
from leased.daemon.sampler import Failure, Samplers
from leased.daemon.store import Store
from leased.protocol import Refusal, Reply, Waiting
from leased.terms import NOTICE_SECONDS

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1  # the machine has no clock, so this is how late it may see a time limit
HEARTBEAT_SECONDS = 1.0  # between `Waiting` replies, which show a waiter that the daemon lives
FAILING_SECONDS = 5.0  # a card that gives only errors for this long is lost, until it answers
IDS_RESERVED = 1000  # stored in one write, so that a new daemon never repeats an id

_ASKING = events.Requested | events.GrowthAsked

Send = Callable[[Reply], None]


@dataclass
class Connection:
    """How to reach a tenant, or a meter that waits to grow. A tenant's outlasts its socket."""

    send: Send = lambda reply: None
    heard_at: float = 0.0  # its last call or heartbeat
    logged_request: int = 0  # the last whose wait is in the daemon's log
    identity: str = ""  # a tenant's `Identity`, as stored
    # A meter cannot print, so the daemon writes to its job's log:
    notice_seconds: float = math.inf  # why it waits, once it has waited this long
    logs_refusal: bool = False  # a refusal, if that leads to no second run


class Host:
    """The machine, with its cards, its store and its clients. Only the loop's thread may use it."""

    def __init__(
        self, rules: events.Rules, store: Store, samplers: Samplers, claims: Claims | None = None
    ) -> None:
        self.rules, self.store, self.samplers = rules, store, samplers
        self.cards: dict[str, CardFound] = {}
        self.missing: dict[int, str] = {}  # cards that have never answered, with their errors
        self._claims = claims
        self._claimed: dict[str, Claim] = {}  # by other daemons, as the machine last heard
        self._machine = Machine(rules)
        self.view = self._machine.view
        self._recorder = Recorder(rules, self.view)
        self.intervals = Intervals(store)
        self.warnings: list[str] = []  # for `status`
        self.connections: dict[int, Connection] = {}  # by tenant
        self.growths: dict[int, Connection] = {}  # by request
        self.logs = JobLogs()
        self.observers: list[Callable[[events.Action], None]] = []
        self.answered_at: dict[str, float] = {}  # by card
        self.failures: dict[str, Failure] = {}  # by card, the first since its last good sample
        self._tick: asyncio.TimerHandle | None = None
        self._last_id = self._reserved_id = store.fact("next_id", int) or 0
        # By place, with slices that are gone, since the history has those too.
        self.ever_had = {c.place: c for c in store.fact("places", Sequence[CardFound]) or ()}
        self._places: dict[str, str] = {}  # by UUID
        # Who has drained each place. An empty name means that it has been resumed.
        self._drained: dict[str, str] = dict(store.fact("drained", Mapping[str, str]) or {})

    def add_card(self, card: CardFound) -> None:
        """Add a card, or bring a known one up to date."""
        self.cards[card.uuid] = self.ever_had[card.place] = card
        self.answered_at.setdefault(card.uuid, time.monotonic())
        self.store.put_fact("places", list(self.ever_had.values()))
        self._places[card.uuid] = card.place
        drained_by = self._drained.get(card.parent) or self._drained.get(card.place, "")
        self.feed(card, events.Drained(card.uuid, drained_by))

    def remove_card(self, uuid: str) -> None:
        self.samplers.forget(uuid)
        del self.cards[uuid], self.answered_at[uuid]
        self.failures.pop(uuid, None)
        self.feed(events.CardRemoved(uuid))

    def note_intervals(self) -> None:
        """Note the resident and outside memory on each card, for the history."""
        sizes = self.view.beside_leases().items()
        self.intervals.note({(self._places[uuid], owner): size for (uuid, owner), size in sizes})

    def _as_stored(self, ended: events.Ended, now: float) -> events.Ended:
        """Convert to the history's terms: Unix time, and places for UUIDs."""
        places = [self._places[uuid] for uuid in ended.cards]
        return ended._replace(ended_at=time.time() - (now - ended.ended_at), cards=places)

    def watch(self, card: CardFound) -> None:
        loop = asyncio.get_running_loop()
        self.samplers.watch(card, lambda sample: loop.call_soon_threadsafe(self._sampled, sample))

    def new_id(self, above: int = 0) -> int:
        """Return an id for a tenant or a request, which no earlier daemon has used."""
        self._last_id = max(self._last_id, above) + 1
        if self._last_id > self._reserved_id:
            self._reserved_id = self._last_id + IDS_RESERVED
            self.store.put_fact("next_id", self._reserved_id)
        return self._last_id

    def feed(self, *happened: events.Event) -> None:
        """Give the machine these events, and carry out the actions that it returns."""
        now = time.monotonic()
        with self._among_other_daemons(happened) as claims:
            actions = [a for event in (*claims, *happened) for a in self._handle(event, now)]
        for action in actions:
            self._perform(action, now)
        if not isinstance(happened[0], events.NextTestBegun):  # these come fast, and get no answer
            self.store.database.commit()  # before anyone hears of a grant
        for action in actions:
            if isinstance(action, events.Tell):
                self._tell(*action)
            for observer in self.observers:
                observer(action)
        if self.view.is_busy():
            self.samplers.stay_busy(now)
        if not self._tick and self.view.awaits_time():
            self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._ticked)

    @contextlib.contextmanager
    def _among_other_daemons(
        self, happened: Iterable[events.Event]
    ) -> Iterator[list[events.Claimed]]:
        """Yield the changes in other daemons' claims, and publish ours after the block.

        If the block may grant, it runs under the daemons' lock, so that no two grant the same room.
        """
        if not self._claims:
            yield []
            return
        may_grant = self.view.waiter_count() or any(isinstance(e, _ASKING) for e in happened)
        cards = [uuid for uuid in self.cards if self.view.has_card(uuid)]
        with contextlib.ExitStack() as turn:
            found = self._claimed
            if may_grant:
                found = turn.enter_context(self._claims.turn(cards))
            elif any(claim != Claim() for claim in found.values()):
                found = self._claims.read(cards)
            known, self._claimed = self._claimed, found
            yield [
                events.Claimed(card, claim)
                for card, claim in found.items()
                if claim != known.get(card, Claim())
            ]
            try:
                self._claims.publish(self.view.processes(), self.view.claims())
            except OSError as error:
                self.warn(
                    f"Other users' daemons cannot be told what this one grants: {error.strerror}."
                )

    def _tell(self, tenant: int, reply: Reply, growth: int) -> None:
        connection = self.growths.pop(growth, None) if growth else self.connections.get(tenant)
        if not connection:
            return
        if connection.logs_refusal and isinstance(reply, Refusal):
            self.logs.start_writing(tenant, f"an allocation is refused: {reply.message}")
        connection.send(reply)

    def _handle(self, event: events.Event, now: float) -> list[events.Action]:
        """Run one event through the machine. If that raises, write out the last events and exit."""
        try:
            self._recorder.note(event, now)
            return self._machine.handle(event, now)
        except Exception:
            path = self.store.database.path.with_name("last-events.jsonl")
            log.exception("the scheduler failed, so the daemon exits. Report this with %s", path)
            with contextlib.suppress(Exception):
                if isinstance(event, events.Adopted):  # or each new daemon would fail on it too
                    self.store.drop_tenant(event.tenant)
                    self.store.database.commit()
                self._recorder.write(path)
            os._exit(1)  # the state may be half written. The database has the last whole one

    def _perform(self, action: events.Action, now: float) -> None:
        match action:
            case events.Save(tenant, saved) if tenant in self.connections:
                self.store.put_tenant(tenant, self.connections[tenant].identity, saved)
            case events.Learned():
                self.store.put_learned(action)
            case events.Ended():
                self.store.put_history(self._as_stored(action, now))
            case events.Log(text):
                _log(text)
            case events.SampleSoon(cards, listed):
                self.samplers.request(cards, listed)

    def read_sizes(self, tenant: int, names: Iterable[str]) -> None:
        """Give the machine the stored sizes of these tests. A project's others are never read."""
        joined = self.view.joined(tenant)
        key = joined.uid, joined.hello.project
        if unread := self.view.unread_names(tenant, names):
            self.feed(events.SizesRead(*key, self.store.sizes_named(*key, unread)))

    def warn(self, text: str) -> None:
        """Log a problem once, and show it in `status` from now on."""
        if text not in self.warnings:
            log.warning("%s", text)
            self.warnings.append(text)

    def bring_history_up_to_date(self) -> list[events.Ended]:
        """Write all that has ended to the history. Return what it still lacks: the running leases."""
        self.note_intervals()
        self.intervals.write_all()
        self.store.database.commit()
        now = time.monotonic()
        return [self._as_stored(ended, now) for ended in self.view.running(now)]

    def drain(self, cards: Sequence[CardFound], is_whole: bool, by: str) -> None:
        """Drain a card or a slice, or resume it if `by` is empty.

        A drain of a whole card holds however the card is split.
        """
        whole = cards[0].parent or cards[0].uuid
        if is_whole:
            places = self._drained.items()
            self._drained = {place: user for place, user in places if not place.startswith(whole)}
        elif earlier := self._drained.pop(whole, ""):  # the card's other slices stay drained
            self._drained |= {c.place: earlier for c in self.cards.values() if c.parent == whole}
        self._drained[whole if is_whole else cards[0].place] = by
        self.store.put_fact("drained", {p: user for p, user in self._drained.items() if user})
        for card in cards:
            self.feed(events.Drained(card.uuid, by))
            if not by:
                self.feed(events.Recovered(card.uuid, by_operator=True))

    def _sampled(self, sample: Sample | Failure) -> None:
        if sample.card not in self.cards:
            return None
        if isinstance(sample, Sample):
            self.failures.pop(sample.card, None)
            self.answered_at[sample.card] = sample.began_at
            return self.feed(sample)
        first = self.failures.setdefault(sample.card, sample)
        if first is sample:
            log.error("cannot read card %s: %s", self.cards[sample.card].label, sample.cause)
        if sample.lost or sample.began_at - first.began_at > FAILING_SECONDS:
            self.feed(events.CardLost(sample.card))
        return None

    def _ticked(self) -> None:
        self._tick = None
        self.feed(events.Tick())
        now = time.monotonic()
        for waiter in self.view.waiters():
            self._explain_wait(waiter, now)

    def _explain_wait(self, waiter: Wait, now: float) -> None:
        """Say why a request waits: once in the daemon's log, and regularly to the client."""
        connection = self.growths[waiter.id] if waiter.grows else self.connections[waiter.tenant]
        if connection.logged_request != waiter.id and waiter.is_held_up:
            connection.logged_request = waiter.id
            who, why = self.view.why_waiting(waiter.id, now)
            _log(f"waiting: {who} {why}")
        if now - connection.heard_at >= HEARTBEAT_SECONDS and waiter.listens:
            connection.heard_at = now
            _, why = self.view.why_waiting(waiter.id, now)
            connection.send(Waiting(message=why))
            waited_seconds = now - waiter.arrived_at
            if waited_seconds >= connection.notice_seconds:
                connection.notice_seconds = waited_seconds + NOTICE_SECONDS
                self.logs.start_writing(waiter.tenant, why)


def _log(text: str) -> None:
    log.info("%s", " ".join(text.split()))  # on one line
