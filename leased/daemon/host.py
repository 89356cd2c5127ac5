"""Drives the machine: feeds it events, stores what must survive, and then tells the clients."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from leased import __version__
from leased.core import events
from leased.core.events import CardFound
from leased.core.figures import Claim, Sample
from leased.core.machine import Machine
from leased.daemon.claims import Claims
from leased.daemon.job_logs import JobLogs
from leased.daemon.recorder import Recorder
from leased.daemon.sampler import Failure, Samplers
from leased.daemon.stays import Stays
from leased.daemon.store import Store
from leased.protocol import Card, Refusal, Reply, Status, Waiting
from leased.structs import changed
from leased.terms import FIRST_NOTICE_SECONDS, NOTICE_SECONDS
from leased.text import card_label
from leased.units import format_duration

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0
FAILING_SECONDS = 5.0  # a card that gives only errors for this long is lost, until it answers
IDS_RESERVED = 1000  # at a time, so that a new daemon never repeats an id

_ASKING = events.Requested | events.GrowthAsked

Send = Callable[[Reply], None]


@dataclass
class Line:
    """How to reach a tenant."""

    identity: str  # as stored
    uid: int
    project: str
    send: Send = lambda reply: None
    heard_at: float = 0.0
    logged_request: int = 0
    job_number: int = 0


@dataclass
class GrowthLine:
    """How to reach a meter that waits to grow."""

    send: Send
    heard_at: float
    is_final: bool  # a refusal leads to no second run, so only the job's log can tell of it
    logged_request: int = 0
    notice_seconds: float = FIRST_NOTICE_SECONDS  # when the job's log next hears of the wait


class Host:
    def __init__(
        self, rules: events.Rules, store: Store, samplers: Samplers, claims: Claims | None = None
    ) -> None:
        self.cards: dict[str, CardFound] = {}
        self.missing: dict[int, str] = {}  # cards that have never answered, with their errors
        self.rules, self.store, self.samplers = rules, store, samplers
        self._claims, self._claimed = claims, dict[str, Claim]()
        self._machine = Machine(rules)
        self.view = self._machine.view
        self._recorder = Recorder(rules, self.view)
        self.stays = Stays(store)
        self._warnings: list[str] = []
        self.lines: dict[int, Line] = {}
        self.growths: dict[int, GrowthLine] = {}  # by request
        self.logs = JobLogs()
        self.observers: list[Callable[[events.Action], None]] = []
        self.answered_at: dict[str, float] = {}
        self.failures: dict[str, Failure] = {}  # the first of those in a row
        self._tick: asyncio.TimerHandle | None = None
        self._last_id = self._reserved_id = store.fact("next_id", int) or 0
        # By place, with slices that are gone, since the history has those too.
        self.ever_had = {c.place: c for c in store.fact("places", Sequence[CardFound]) or ()}
        self._places: dict[str, str] = {}  # by UUID
        self._drained: dict[str, str] = dict(store.fact("drained", Mapping[str, str]) or {})

    def add_card(self, card: CardFound) -> None:
        """Or bring it up to date."""
        self.cards[card.uuid] = self.ever_had[card.place] = card
        self.answered_at.setdefault(card.uuid, time.monotonic())
        self.store.put_fact("places", list(self.ever_had.values()))
        self._places[card.uuid] = card.place
        self.feed(card, events.Drained(card.uuid, self._drained_by(card)))

    def remove_card(self, uuid: str) -> None:
        self.samplers.forget(uuid)
        del self.cards[uuid], self.answered_at[uuid]
        self.failures.pop(uuid, None)
        self.feed(events.CardRemoved(uuid))

    def _drained_by(self, card: CardFound) -> str:
        return self._drained.get(card.parent) or self._drained.get(card.place, "")

    def note_stays(self) -> None:
        kept = self.view.beside_leases().items()
        self.stays.note({(self._places[uuid], owner): size for (uuid, owner), size in kept})

    def _as_stored(self, ended: events.Ended, now: float) -> events.Ended:
        places = [self._places[uuid] for uuid in ended.cards]
        return ended._replace(ended_at=time.time() - (now - ended.ended_at), cards=places)

    def watch(self, card: CardFound) -> None:
        loop = asyncio.get_running_loop()
        self.samplers.watch(card, lambda sample: loop.call_soon_threadsafe(self._sampled, sample))

    def new_id(self, above: int = 0) -> int:
        self._last_id = max(self._last_id, above) + 1
        if self._last_id > self._reserved_id:
            self._reserved_id = self._last_id + IDS_RESERVED
            self.store.put_fact("next_id", self._reserved_id)
        return self._last_id

    def feed(self, *happened: events.Event) -> None:
        now = time.monotonic()
        with self._among_other_daemons(happened) as news:
            actions = [
                action for event in (*news, *happened) for action in self._handle(event, now)
            ]
        for action in actions:
            self._perform(action, now)
        if not isinstance(happened[0], events.WentOn):  # those come in runs, and need no answer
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
        """Gives what has changed in their claims. Ours are published before they can add to theirs."""
        may_grant = self.view.waiter_count() or any(isinstance(e, _ASKING) for e in happened)
        if not self._claims:
            yield []
            return
        cards = [uuid for uuid in self.cards if self.view.has_card(uuid)]
        with contextlib.ExitStack() as turn:
            found = self._claimed
            if may_grant:
                found = turn.enter_context(self._claims.turn(cards))
            elif any(claim != Claim() for claim in found.values()):
                found = self._claims.read(cards)
            known, self._claimed = self._claimed, found
            yield [
                events.Claimed(*entry)
                for entry in found.items()
                if entry[1] != known.get(entry[0], Claim())
            ]
            try:
                self._claims.publish(self.view.processes(), self.view.claims())
            except OSError as error:
                self.warn(
                    f"Other users' daemons cannot be told what this one grants: {error.strerror}."
                )

    def _tell(self, tenant: int, reply: Reply, growth: int) -> None:
        line = self.growths.pop(growth, None) if growth else self.lines.get(tenant)
        if isinstance(line, GrowthLine) and line.is_final and isinstance(reply, Refusal):
            self.logs.start_writing(tenant, f"an allocation is refused: {reply.message}")
        if line:
            line.send(reply)

    def _handle(self, event: events.Event, now: float) -> list[events.Action]:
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
            os._exit(1)  # its state may be half written. The database has the last whole one

    def _perform(self, action: events.Action, now: float) -> None:
        match action:
            case events.Save(tenant, saved) if tenant in self.lines:
                self.store.put_tenant(tenant, self.lines[tenant].identity, saved)
            case events.Learned():
                self.store.put_learned(action)
            case events.Ended():
                self.store.put_history(self._as_stored(action, now))
            case events.Log(text):
                log.info("%s", " ".join(text.split()))
            case events.SampleSoon(cards, listed):
                self.samplers.request(cards, listed)

    def read_sizes(self, tenant: int, names: Iterable[str]) -> None:
        """Only for tests that are to run."""
        key = self.lines[tenant].uid, self.lines[tenant].project
        if unread := self.view.unread_names(tenant, names):
            self.feed(events.SizesRead(*key, self.store.sizes_named(*key, unread)))

    def warn(self, text: str) -> None:
        """In the log, and in `status` from now on."""
        if text not in self._warnings:
            log.warning("%s", text)
            self._warnings.append(text)

    def bring_history_up_to_date(self) -> list[events.Ended]:
        """Returns what it still lacks: the running leases."""
        self.note_stays()
        self.stays.write_all()
        self.store.database.commit()
        now = time.monotonic()
        return [self._as_stored(ended, now) for ended in self.view.running(now)]

    def drain(self, cards: Sequence[CardFound], is_whole: bool, by: str) -> None:
        """With an empty `by`, resume. A drain of a whole card holds however it is split."""
        whole = cards[0].parent or cards[0].uuid
        if not is_whole and (earlier := self._drained.pop(whole, "")):  # its other slices stay so
            self._drained |= {c.place: earlier for c in self.cards.values() if c.parent == whole}
        if is_whole:
            self._drained = {
                key: user for key, user in self._drained.items() if not key.startswith(whole)
            }
        self._drained[whole if is_whole else cards[0].place] = by
        self.store.put_fact(
            "drained", {place: user for place, user in self._drained.items() if user}
        )
        for card in cards:
            self.feed(events.Drained(card.uuid, by))
            if not by:
                self.feed(events.Recovered(card.uuid, is_told=True))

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

    def status(self, fresh_after: float) -> Status:
        """A card with no sample since `fresh_after` is called silent."""
        now, database = time.monotonic(), self.store.database
        cards = [self._explained(card, now) for card in self.view.cards(now, fresh_after)]
        cards += [_missing_card(number, error) for number, error in self.missing.items()]
        cards.sort(key=lambda card: (card.index, card.slice or 0))
        problems = [
            f"Card {card_label(c.index, c.slice)}: {c.note}."
            for c in cards
            if c.state in ("lost", "silent", "sick")
        ]
        return Status(
            version=__version__,
            simulated=self.rules.simulated,
            cards=cards,
            waiting=self.view.queue(now),
            headroom_bytes=self.rules.headroom_bytes,
            context_bytes=self.rules.context_bytes,
            listing_share=self.samplers.budget.share,
            problems=[
                *problems,
                *filter(None, (database.failure, database.damage)),
                *self._warnings,
            ],
        )

    def _explained(self, card: Card, now: float) -> Card:
        if card.state != "silent":
            return card
        age, failure = (
            format_duration(now - self.answered_at[card.uuid]),
            self.failures.get(card.uuid),
        )
        cause = f" ({failure.cause})" if failure else ""
        return changed(
            card, note=f"the driver has not answered for {age}{cause}, so it is granted to nobody"
        )

    def _ticked(self) -> None:
        self._tick = None
        self.feed(events.Tick())
        now = time.monotonic()
        for waiter in self.view.waiters():
            line = self.growths[waiter.id] if waiter.grows else self.lines[waiter.tenant]
            if line.logged_request != waiter.id and waiter.is_held_up:
                line.logged_request = waiter.id
                self._perform(
                    events.Log("waiting: {} {}".format(*self.view.why_waiting(waiter.id, now))), now
                )
            if now - line.heard_at >= HEARTBEAT_SECONDS and waiter.listens:
                line.heard_at = now
                line.send(Waiting(message=(why := self.view.why_waiting(waiter.id, now)[1])))
                if isinstance(line, GrowthLine) and now - waiter.arrived_at >= line.notice_seconds:
                    line.notice_seconds = now - waiter.arrived_at + NOTICE_SECONDS
                    self.logs.start_writing(waiter.tenant, why)


def _missing_card(number: int, error: str) -> Card:
    note = f"it has not answered yet ({error or 'it hangs'}), and joins when it does"
    uuid = f"unknown-{number}"
    return Card(
        uuid=uuid, index=number, name="unknown", state="lost", note=note, names_processes=True
    )
