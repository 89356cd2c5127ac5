"""The one writer of the scheduler's state: `handle(event, now)` returns what to do.

What to write is decided elsewhere, by functions that only read: `sizing.py`, `queue/`,
`ledger.py` and `metering/`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from leased import protocol
from leased.core import events, explain, ledger, load, outputs
from leased.core.events import Action, Event, Learned, SampleSoon, Tell
from leased.core.lease import UNTOLD, Before, Lease, Phase, free_port
from leased.core.metering import residents, runs, samples
from leased.core.metering.figures import (
    NOISE_BYTES,
    NOTHING_HELD,
    CardUse,
    GpuProcess,
    Measurement,
    Sample,
    Share,
)
from leased.core.needs import Test, asked_for
from leased.core.plan import Plan
from leased.core.queue import keeping, limits, options, order, placement
from leased.core.queue.fit import Choice
from leased.core.records import WEEK_SECONDS, Facts, Most, Record, record_after
from leased.core.sizing import Project
from leased.core.snapshot import Snapshots
from leased.core.state import (
    FRESH_SECONDS,
    Blocked,
    Card,
    Holding,
    Job,
    Request,
    State,
    Tenant,
    User,
)
from leased.protocol import Activity, Held, Refusal, ReleaseCall, Usage
from leased.structs import changed
from leased.terms import CONTROLLER, Shed
from leased.units import MAX_BYTES

RESTART_GRACE_SECONDS = 0.5  # for waiters to come back, so that they keep their order
RECENT_SECONDS = 0.1  # the sample that ended a tenant's last lease serves its next for this long
ANSWER_SECONDS = 2.0  # a tenant does not wait longer than this for a silent driver
# A tenant that takes longer than this has probably been stopped. If not, it only asks again.
CONFIRM_SECONDS, SHED_SECONDS = 2.0, 15.0
THOROUGH_SECONDS = 1.0
DEFAULT_TIMEOUT_SECONDS = 3600.0
# These matter to waiters only where their handler says so.
_QUIET = (
    Sample | events.Joined | events.SizesRead | events.Seeded | events.Requested | events.Confirmed
    | events.WentOn | events.Measured | events.Released
)  # fmt: skip


class Machine:
    def __init__(self, rules: events.Rules) -> None:
        self._state = State(rules)
        self.view = Snapshots(self._state)
        self._now = self._thorough_at = 0.0
        self._is_stirred = False  # something has happened that matters to waiters
        self._actions: list[Action] = []
        self._unsaved: set[int] = set()
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.CardFound: self._card_found,
            Sample: self._sampled,
            events.CardLost: self._card_lost,
            events.Drained: self._drained,
            events.Joined: self._joined,
            events.Adopted: self._adopted,
            events.Left: self._left,
            events.SizesRead: self._sizes_read,
            events.Seeded: self._seeded,
            events.Planned: self._planned,
            events.Requested: self._requested,
            events.Withdrawn: lambda event: self._withdraw(self._state.tenants[event.tenant]),
            events.Cancelled: self._cancelled,
            events.Confirmed: self._confirmed,
            events.WentOn: self._went_on,
            events.Measured: self._measured,
            events.Released: self._released,
            events.Tick: self._ticked,
        }

    def handle(self, event: Event, now: float) -> list[Action]:
        state, self._now, self._actions = self._state, now, []
        self._is_stirred = not isinstance(event, _QUIET)
        before = self._prospects(event)
        self._handlers[type(event)](event)
        for lease in [lease for lease in state.leases.values() if lease.phase is not Phase.RUNNING]:
            self._answer_if_sampled(state.tenants[lease.tenant], lease)
        if isinstance(event, Sample | events.Left | events.CardLost):
            self._sweep()
        if self._is_stirred or before != self._prospects(event):
            self._serve(is_tick=isinstance(event, events.Tick))
        if isinstance(event, Sample) and event.processes is None and self._wants_list(event.card):
            self._actions.append(SampleSoon([event.card], listed=True))
        while self._unsaved:
            tenant = state.tenants.get(self._unsaved.pop())
            if tenant and not tenant.gone:
                self._actions.append(events.Save(tenant.id, outputs.saved(tenant)))
        return self._actions

    def _serve(self, is_tick: bool) -> None:
        state, now = self._state, self._now
        if thorough := is_tick and now - self._thorough_at >= THOROUGH_SECONDS:
            self._thorough_at = now
        for request, step in order.serve(state, now, is_tick, thorough) if state.requests else ():
            self._carry_out(request, step)
        for tenant in keeping.recalled(state, state.requests.values(), now):
            self._recall(tenant)

    def _ticked(self, tick: events.Tick) -> None:
        state = self._state
        for lease in [lease for lease in state.leases.values() if lease.is_unconfirmed]:
            if lease.is_running and self._now - lease.granted_at > CONFIRM_SECONDS:
                self._actions.append(outputs.lapsed(state.tenants[lease.tenant], lease))
                self._abandon(state.tenants[lease.tenant], "unused")
        for request in [r for r in state.requests.values() if self._now - r.shed_at > SHED_SECONDS]:
            self._withdraw(request.tenant)
        for holding, size_bytes in keeping.oversized(state, self._now):
            holding.promised_bytes = size_bytes
            self._unsaved.add(holding.tenant.id)
        for lease, waiter in limits.over_max_hold(state, self._now):
            state.tenants[lease.tenant].evicted_at = self._now
            self._actions += outputs.evicted(state, lease, waiter, self._now)

    def _prospects(self, event: Event) -> object:
        """What matters to waiters of a sample, which usually changes none of it."""
        state = self._state
        if not isinstance(event, Sample) or not state.requests:
            return None
        card, oldest = state.cards[event.card], self._now - FRESH_SECONDS
        unsure = sum(
            card.use.sampled_at < max(r.sample_after, oldest) or r.awaits_list(card)
            for r in state.requests.values()
        )
        return ledger.room_on(state, card), self._now < card.use.lingering_until, unsure

    # Cards

    def _card_found(self, found: events.CardFound) -> None:
        size = MAX_BYTES if found.unmetered else max(found.capacity_bytes, 1)
        card = self._state.cards.setdefault(found.uuid, Card(*found, size))
        card.number, card.name, card.capacity_bytes, card.unmetered = found[1:5]
        card.workspace_bytes, card.least_context_bytes = found[5:]
        card.size_bytes = size

    def _sampled(self, sample: Sample) -> None:
        state, card = self._state, self._state.cards[sample.card]
        if sample.began_at < card.use.sampled_at:
            return
        self._set_lost(card, False)
        card.use = before = samples.with_total(card.use, sample)
        if sample.processes is not None:
            self._listed(card, sample.processes)
        strangers = ledger.strangers_bytes(card)
        for lease in list(state.leases.values()):
            tenant = state.tenants[lease.tenant]
            doubts = [samples.gap(tenant, lease, card, sample)]
            if card.use is not before:
                doubts.append(samples.doubts(tenant, lease, card, before))
            if card in tenant.cards_at_stake():
                doubts.append(ledger.company(tenant, card, strangers, self._now))
            if (doubted := lease.doubt(*doubts)) is not lease:
                self._put(doubted)
            if tenant.may_go_on and keeping.shows_too_much(tenant, lease):
                self._recall(tenant)

    def _listed(self, card: Card, processes: Sequence[GpuProcess]) -> None:
        named = {process.tenant for process in processes if process.used_bytes}
        for tenant_id in named & self._state.tenants.keys():
            self._holding(self._state.tenants[tenant_id], card)
        use = samples.with_list(card.use, processes, self._now)
        for holding, share, watch in samples.shares(card, use):
            holding.share, holding.watch, tenant = share, watch, holding.tenant
            if tenant in tenant.job.supervisors:
                tenant.most_seen_bytes = max(tenant.most_seen_bytes, share.child_bytes)
        card.use = use
        for holding in card.holdings.values():
            request = holding.tenant.request
            if request and not holding.lease and use.listed_at >= request.sample_after:
                holding.share = samples.with_context(holding)

    def _wants_list(self, uuid: str) -> bool:
        """Whether the card's total is not enough for a running test, or for somebody who waits."""
        state, card = self._state, self._state.cards[uuid]
        told = (x for x in state.leases.values() if x.phase is not Phase.RUNNING)
        unexplained = abs(card.use.latest_bytes - card.use.used_bytes) > runs.DRIFT_BYTES
        if runs.has_unseen_use(card):
            return True
        return any(uuid in runs.cards_to_sample(state.tenants[x.tenant], x) for x in told) or any(
            request.awaits_list(card) or (unexplained and card in request.tenant.order)
            for request in state.requests.values()
        )

    def _card_lost(self, event: events.CardLost) -> None:
        card = self._state.cards[event.card]
        self._set_lost(card, True)
        card.use = CardUse(card.use.sampled_at)
        for holding in card.holdings.values():
            holding.share = Share(holding.share.held, context_bytes=holding.share.context_bytes)

    def _set_lost(self, card: Card, lost: bool) -> None:
        if card.lost != lost:
            card.lost = lost
            for request in self._state.requests.values():
                request.options_key = None

    def _drained(self, event: events.Drained) -> None:
        self._state.cards[event.card].drained_by = event.by

    # Tenants

    def _joined(self, event: events.Joined) -> None:
        state, hello = self._state, event.hello
        if tenant := state.tenants.get(event.tenant):
            self._leave_job(tenant)
            tenant.joined = event
        else:
            key = event.uid, hello.project
            project = state.projects.setdefault(
                key, Project(*key, event.facts, state.rules.context_bytes)
            )
            job, default = self._job_of(event), hello.default or state.rules.limits.default
            cards = [c for c in state.cards.values() if not hello.cards or c.uuid in hello.cards]
            tenant = Tenant(event.tenant, event, project, job, default, cards, idle_since=self._now)
            if hello.worker is not None and not job.numbering:
                job.numbering = placement.numbering(state, tenant, self._now)
            tenant.order = placement.first_order(state, tenant, self._now)
            state.tenants[tenant.id] = tenant
        (tenant.job.supervisors if hello.supervisor else tenant.job.workers).append(tenant)
        self._unsaved.add(tenant.id)

    def _job_of(self, event: events.Joined) -> Job:
        state, hello, house = self._state, event.hello, self._state.rules.limits
        if event.uid not in state.users:
            own = house.of(event.uid, event.user)
            state.users[event.uid] = User(own, load.of_user(house.relative_weight(own)))
        key, user = (event.uid, hello.job_id or f"#{event.tenant}"), state.users[event.uid]
        if key not in state.jobs:
            state.jobs[key] = Job(key, user, hello.job_name or hello.project)
            user.jobs.append(state.jobs[key])
        return state.jobs[key]

    def _adopted(self, event: events.Adopted) -> None:
        """Cards that this daemon does not manage are left out."""
        state, saved, tenant = self._state, event.saved, self._state.tenants[event.tenant]
        tenant.order = [state.cards[u] for u in saved.order if u in state.cards] or tenant.order
        tenant.pinned, tenant.fixtures = saved.pinned, saved.fixtures
        tenant.has_allocator = saved.has_allocator
        tenant.job.saved_needs = [*tenant.job.saved_needs, *saved.needs_ahead]
        leased = [uuid for uuid in saved.lease.cards if uuid in state.cards] if saved.lease else []
        for uuid, kept in saved.holdings.items():
            if uuid in state.cards:
                holding = self._holding(tenant, state.cards[uuid])
                held = Held(context=bool(kept.context_bytes), allocator_bytes=kept.allocator_bytes)
                holding.share = Share(held, 0, 0, kept.guessed_bytes, kept.context_bytes)
                if uuid in leased:
                    holding.promised_bytes, holding.reused_bytes = kept[2:4]
        if saved.lease:
            self._put(saved.lease.adopt(tenant.id, leased))
        state.frozen_until = self._now + RESTART_GRACE_SECONDS
        self._unsaved.add(tenant.id)

    def _left(self, event: events.Left) -> None:
        tenant = self._state.tenants[event.tenant]
        self._withdraw(tenant)
        self._abandon(tenant, "died")
        if tenant in tenant.job.supervisors:
            self._learn_servers(tenant)
        else:
            tenant.job.leavers.append(tenant)
        self._leave_job(tenant)
        tenant.gone, tenant.idle_since, tenant.fixtures, job = True, self._now, (), tenant.job
        if job.uploader is tenant:
            job.uploader, job.draft = None, []
        if not (job.workers or job.supervisors):
            job.plan = None
            job.user.jobs.remove(self._state.jobs.pop(job.key))
            tenant.project.unseed(job.key)
        for holding in tenant.holdings.values():
            holding.share = holding.share._replace(held=NOTHING_HELD, guessed_bytes=0)
            self._disturb(holding)
        self._actions.append(SampleSoon(list(tenant.holdings)))

    def _leave_job(self, tenant: Tenant) -> None:
        job = tenant.job
        (job.workers if tenant in job.workers else job.supervisors).remove(tenant)

    def _holding(self, tenant: Tenant, card: Card) -> Holding:
        if card.uuid not in tenant.holdings:
            tenant.holdings[card.uuid] = card.holdings[tenant.id] = Holding(tenant, card, self._now)
        return tenant.holdings[card.uuid]

    def _note_held(self, tenant: Tenant, told: Sequence[Held]) -> None:
        held = {entry.card: entry for entry in told if entry.card in self._state.cards}
        for uuid in {**tenant.holdings, **held}:
            holding = self._holding(tenant, self._state.cards[uuid])
            holding.share = holding.share._replace(held=held.get(uuid, NOTHING_HELD))

    def _disturb(self, holding: Holding) -> None:
        """Its tenant may change its use of the card, so others cannot claim what the card gains."""
        for other in holding.card.holdings.values():
            if other.watch.undisturbed and other is not holding:
                other.watch = other.watch._replace(undisturbed=False)

    def _sweep(self) -> None:
        """Forget empty holdings, then tenants that have gone, then projects with no tenant."""
        state = self._state
        for card in state.cards.values():
            for holding in list(card.holdings.values()):
                tenant, has_context = holding.tenant, holding.share.held.context
                if not (holding.charged_bytes or holding.lease or has_context or tenant.lease):
                    del card.holdings[tenant.id], tenant.holdings[card.uuid]
        leasing = {lease.tenant for lease in state.leases.values()}
        gone = [t for t in state.tenants.values() if t.gone and not (t.holdings or t.id in leasing)]
        for tenant in gone:
            del state.tenants[tenant.id]
        if gone:
            projects = {tenant.project for tenant in state.tenants.values()}
            state.projects = {key: p for key, p in state.projects.items() if p in projects}

    # Sizes and plans

    def _sizes_read(self, event: events.SizesRead) -> None:
        if project := self._state.projects.get((event.uid, event.project)):
            project.keep(event.records)
            project.facts = event.facts or project.facts

    def _seeded(self, event: events.Seeded) -> None:
        tenant = self._state.tenants[event.tenant]
        tenant.project.seed(tenant.job.key, event.records)
        self._actions.append(Tell(tenant.id, protocol.Done(count=len(event.records))))

    def _learn(
        self, project: Project, facts: Facts, name: str = "", record: Record | None = None
    ) -> None:
        if record or facts != project.facts:
            project.facts = facts
            project.keep({name: record} if record else {})
            self._actions.append(Learned(project.uid, project.name, facts, name, record))

    def _learn_servers(self, supervisor: Tenant) -> None:
        """They may come up at any time, so this waits for the job's end."""
        project, size = supervisor.project, supervisor.most_seen_bytes
        known = project.learned(CONTROLLER)
        if size or known:
            week = int((self._state.rules.epoch + self._now) // WEEK_SECONDS)
            most = Most(size, 1, leaves_bytes=size)
            run = Record((size,), (1,), 0.0, week=week, this_week=most)
            self._learn(
                project, project.facts, CONTROLLER, known.followed_by(run) if known else run
            )

    def _planned(self, event: events.Planned) -> None:
        tenant = self._state.tenants[event.tenant]
        job, project = tenant.job, tenant.project
        if event.call.first and not job.uploader and not (job.plan and job.plan.left):
            job.uploader = tenant
        self._actions.append(Tell(tenant.id, protocol.Done(count=int(job.uploader is tenant))))
        if job.uploader is tenant:
            job.draft += [(test, options.need_of(tenant, test, False)) for test in event.tests]
            if event.call.last:
                job.plan = Plan(job.draft, event.call, [card.size_bytes for card in tenant.order])
                job.uploader, job.draft, job.saved_needs = None, [], ()
                if project.facts.largest_bytes is not None or not job.plan.has_unknown:
                    sizes = [need.bytes for need in job.needs_ahead()]
                    self._learn(project, project.facts.raised(largest=max(sizes, default=0)))

    # Requests

    def _requested(self, event: events.Requested) -> None:
        state, call, now = self._state, event.call, self._now
        tenant = state.tenants[event.tenant]
        lease, earlier = tenant.lease, tenant.request
        if lease and call.previous and call.previous.lease == lease.id:
            self._release(tenant, call.previous)
        elif lease and lease.is_running and 0 < call.sequence == lease.sequence:
            return self._actions.append(Tell(tenant.id, outputs.grant(state, tenant, lease)))
        self._abandon(tenant, "unused")  # if one still runs, its release went missing
        owed, tenant.refusal = tenant.refusal, None
        if owed and owed[0] == call.sequence:
            return self._actions.append(Tell(tenant.id, owed[1]))
        if earlier and earlier.call.sequence != call.sequence:
            earlier = None
            self._withdraw(tenant)
        recent = now - tenant.released_at < RECENT_SECONDS and not call.shed
        self._note_call(tenant, call, recent)
        arrived_at = earlier.arrived_at if earlier else now - call.waited_seconds
        deadline = arrived_at + (call.timeout_seconds or DEFAULT_TIMEOUT_SECONDS)
        after = now - 2 * RECENT_SECONDS if recent else now
        request = Request(
            (earlier or event).id, tenant, call, asked_for(call), arrived_at, deadline, after,
            -math.inf if recent else now, earlier.queued_at if earlier else arrived_at,
        )  # fmt: skip
        tenant.request = state.requests[request.id] = request
        test = request.test
        if test and not (need := options.need_of(tenant, test, call.capped)).count:
            self._grant(request, Choice(test, need, []))  # the queue is none of its concern
            return None
        self._is_stirred = True
        if stale := [card.uuid for card in tenant.order if card.use.sampled_at < after]:
            self._actions.append(SampleSoon(stale))

    def _pin(self, tenant: Tenant, order: Sequence[str]) -> None:
        cards = self._state.cards
        if managed := list(itertools.takewhile(cards.__contains__, dict.fromkeys(order))):
            tenant.order, tenant.pinned = [cards[uuid] for uuid in managed], True

    def _note_call(self, tenant: Tenant, call: protocol.AcquireCall, recent: bool) -> None:
        self._pin(tenant, call.pinned_order)
        project, declared = tenant.project, (call.demand and call.demand.memory_bytes) or 0
        fits = any(declared <= card.size_bytes for card in tenant.order)
        if fits and project.facts.largest_bytes is not None:
            self._learn(project, project.facts.raised(largest=declared))
        tenant.fixtures, tenant.can_shed = call.live, call.sheds
        self._note_held(tenant, call.held)
        for holding in tenant.holdings.values():
            if not recent:
                self._disturb(holding)
            if not holding.lease and not holding.share.process_bytes:
                if call.shed >= Shed.FIXTURES:
                    holding.share = holding.share._replace(guessed_bytes=0)
                holding.share = samples.with_context(holding)

    def _withdraw(self, tenant: Tenant) -> None:
        if tenant.request:
            del self._state.requests[tenant.request.id]
            tenant.request, tenant.idle_since = None, self._now

    def _cancelled(self, event: events.Cancelled) -> None:
        if request := self._state.tenants[event.tenant].request:
            self._refuse(request, "cancelled", explain.cancelled(request, event.by, event.reason))

    def _carry_out(self, request: Request, step: object) -> None:
        match step:
            case order.Options():
                request.options, request.options_key = step
            case Blocked():
                request.blocked, request.has_met = step, request.has_met | {step}
            case Choice():
                self._grant(request, step)
            case order.Refuse(cause, message):
                self._refuse(request, cause, message)
            case order.MakeDo():
                request.makes_do = True
            case Shed():
                tenant, request.blocked, request.shed_at = (
                    request.tenant,
                    Blocked.SHEDDING,
                    self._now,
                )
                tenant.retiring |= step is Shed.PROCESS
                self._actions += outputs.shed(tenant, step)

    def _dequeue(self, request: Request, test: Test | None) -> None:
        self._withdraw(request.tenant)
        if test and request.tenant.job.plan:
            request.tenant.job.plan.take(test, request.tenant.id)

    def _refuse(self, request: Request, cause: str, message: str) -> None:
        test = request.options[0][0] if request.options else None
        refusal = Refusal(cause=cause, message=message, index=test.index if test else None)
        self._dequeue(request, test)
        self._actions += outputs.refused(request, refusal, self._now)
        if request.blocked is Blocked.SHEDDING:  # each call has one answer, and this has had it
            request.tenant.refusal = request.call.sequence, refusal
        else:
            self._actions.append(Tell(request.tenant.id, refusal))

    # Leases

    def _grant(self, request: Request, choice: Choice) -> None:
        state, tenant, (test, need, cards) = self._state, request.tenant, choice
        self._dequeue(request, test)
        terms = ledger.terms(state, tenant, test, need, cards, self._now)
        for card in cards:
            holding = self._holding(tenant, card)
            holding.promised_bytes = terms.promised_bytes[card]
            holding.reused_bytes = ledger.reused_bytes(holding, test)
            holding.watch = samples.first_watch(holding, leased=True)
            if test.kind.is_work:  # most collections use nothing. The others disturb as they end
                self._disturb(holding)
        for holding in tenant.holdings.values():
            if holding.card not in cards and not holding.lease:
                holding.watch = samples.first_watch(holding, leased=False)
        before = {
            uuid: Before(
                ledger.kept_bytes(holding, test),
                holding.share.resident_bytes,
                residents.leftover_bytes(holding),
                residents.pool_bytes(holding),
            )
            for uuid, holding in tenant.holdings.items()
        }
        port = free_port(request.id, {other.port for other in state.leases.values()})
        is_plain = not terms.exclusive and len(cards) == need.count
        following = list(keeping.following(request, test, need, terms.memory_bytes)) * is_plain
        waited = self._now - request.arrived_at
        lease = Lease(
            request.id, request.call.sequence, test.name, test.index, need,
            tuple(card.uuid for card in cards), terms.memory_bytes, terms.exclusive, terms.alone, port,
            self._now, waited, before, tenant.id, test.kind,
            residents.served_bytes(tenant), is_kept=bool(following),
            is_unconfirmed=bool(cards) and request.call.confirms and waited > RECENT_SECONDS,
        )  # fmt: skip
        for card in cards or tenant.cards_at_stake():
            outside = ledger.room_on(state, card).outside_bytes
            lease = lease.doubt(ledger.company(tenant, card, outside, self._now))
        tenant.order = placement.order_after(tenant, cards)
        tenant.following = {option[0].name: option for option in following}
        tenant.may_go_on = bool(following)
        self._put(lease)
        if cards and test.kind.is_work:
            self._count_turn(request)
        self._unsaved.add(tenant.id)
        notices = explain.limits_met(state, request, (test, need))
        self._actions.append(
            Tell(tenant.id, outputs.grant(state, tenant, lease, following, notices))
        )
        self._actions.append(events.Granted(lease))

    def _count_turn(self, granted: Request) -> None:
        """Its job's later requests go to the back. Those that it has passed keep their place."""
        job, granted.tenant.has_had_turn = granted.tenant.job, True
        self._weigh(job)
        for request in (worker.request for worker in job.workers):
            if request and (request.queued_at, request.id) > (granted.queued_at, granted.id):
                request.queued_at = self._now

    def _weigh(self, job: Job) -> None:
        share = sum(
            max(holding.promised_bytes / holding.card.size_bytes, load.LEAST_SHARE)
            for worker in job.workers
            for holding in worker.holdings.values()
            if holding.lease and holding.lease.kind.is_work
        )
        job.load = job.load.changed(share / len(self._state.cards), self._now)
        if job.user.load.full_seconds:
            shares = (other.load.share for other in job.user.jobs)
            job.user.load = job.user.load.changed(sum(shares), self._now)

    def _confirmed(self, event: events.Confirmed) -> None:
        lease = self._state.tenants[event.tenant].lease
        if stands := bool(lease and lease.is_running and lease.id == event.lease):
            assert lease
            self._put(lease.confirm())
        self._actions.append(Tell(event.tenant, protocol.Done(count=int(stands))))

    def _recall(self, tenant: Tenant) -> None:
        tenant.may_go_on, tenant.streak, tenant.recalled_at = False, 0, self._now
        if tenant.lease:
            self._actions.append(Tell(tenant.id, protocol.Recall(lease=tenant.lease.id)))

    def _went_on(self, event: events.WentOn) -> None:
        """The tenant may be several tests ahead by now, so samples say nothing of any one of them."""
        tenant, call = self._state.tenants[event.tenant], event.call.previous
        lease, option = tenant.lease, (tenant.following or {}).get(event.call.name)
        if not (lease and lease.is_running and option and call and call.lease == lease.id):
            return
        is_sure = keeping.is_counted(tenant, lease.name) or not (
            keeping.shows_too_much(tenant, lease)
            or any(h.card.use.unlisted.risen_bytes > NOISE_BYTES for h in tenant.holdings.values())
        )
        ended = self._released_lease(tenant, lease, call if is_sure else changed(call, forget=True))
        self._note_held(tenant, ended.activity.held)
        for holding in tenant.holdings.values():
            holding.watch = samples.next_watch(holding)
        used = runs.measure(tenant, ended)  # it goes on only if it has left nothing
        self._conclude(
            tenant, ended, used._replace(residents=used.residents._replace(leaves_bytes=0))
        )
        test, need = option
        if tenant.job.plan:
            tenant.job.plan.take(test, tenant.id)
        size = need.on(tenant.order[0].capacity_bytes)
        self._put(lease.go_on(test, need, size, self._now))

    def _put(self, lease: Lease) -> Lease:
        """A lease takes the place of its earlier self."""
        tenant = self._state.tenants[lease.tenant]
        self._state.leases[lease.id] = lease
        for uuid in lease.cards:
            self._holding(tenant, self._state.cards[uuid]).lease = lease
        if lease.phase is not Phase.ENDED:
            tenant.lease = lease
        elif tenant.lease and tenant.lease.id == lease.id:
            tenant.lease = None
            self._unsaved.add(tenant.id)
        return lease

    def _measured(self, event: events.Measured) -> None:
        tenant = self._state.tenants[event.tenant]
        if tenant.lease and tenant.lease.is_running:
            self._ask(tenant, tenant.lease.measure(event.call.activity or UNTOLD, self._now))
        else:
            self._actions.append(Tell(tenant.id, Usage()))

    def _released(self, event: events.Released) -> None:
        tenant, call = self._state.tenants[event.tenant], event.call
        if not call.lease:
            self._is_stirred |= bool(tenant.request)
            self._withdraw(tenant)
        if tenant.lease and tenant.lease.is_running and call.lease in (0, tenant.lease.id):
            self._release(tenant, call)
        elif not (tenant.lease and tenant.lease.phase is Phase.ENDING):  # which will be answered
            self._actions.append(Tell(tenant.id, Usage()))

    def _release(self, tenant: Tenant, call: ReleaseCall) -> None:
        if tenant.lease and tenant.lease.is_running:
            tenant.idle_since, tenant.may_go_on = self._now, False
            self._ask(tenant, self._released_lease(tenant, tenant.lease, call))

    def _released_lease(self, tenant: Tenant, lease: Lease, call: ReleaseCall) -> Lease:
        outcome = call.outcome or "passed"
        is_of_unknown_test = lease.is_kept and tenant.following is None
        misleads = call.forget or outcome == "unused" or is_of_unknown_test
        teaches = not (misleads or self._state.rules.simulated)
        return lease.release(outcome, call.activity or UNTOLD, teaches, self._now)

    def _abandon(self, tenant: Tenant, outcome: str) -> None:
        """End its lease, if it has one, with nobody waiting to hear what it used."""
        if tenant.lease:
            held = [holding.share.held for holding in tenant.holdings.values()]
            activity = Activity(held=held, children=True)
            self._release(tenant, ReleaseCall(outcome=outcome, activity=activity, forget=True))
            self._answer_if_sampled(tenant, self._put(tenant.lease.answer()))

    def _ask(self, tenant: Tenant, lease: Lease) -> None:
        self._note_held(tenant, self._put(lease).activity.held)
        self._pin(tenant, lease.activity.pinned_order)
        tenant.has_allocator |= lease.activity.allocator
        if lease.activity.held and not lease.kind.is_work:
            for holding in tenant.holdings.values():
                self._disturb(holding)
        if cards := runs.cards_to_sample(tenant, lease):
            self._actions.append(SampleSoon(cards))

    def _answer_if_sampled(self, tenant: Tenant, lease: Lease) -> None:
        sampled, used = not runs.cards_to_sample(tenant, lease), Measurement()
        if sampled:
            for holding in tenant.holdings.values():
                if told := runs.as_told(holding, lease):
                    holding.share, holding.watch, holding.card.use = told
                holding.share = samples.with_context(holding)
            used = runs.measure(tenant, lease)
        if lease.owes_answer and (sampled or self._now - lease.told_at > ANSWER_SECONDS):
            self._actions.append(Tell(tenant.id, outputs.usage(tenant, lease, used)))
            self._put(lease.answer() if sampled else lease.give_up())
        if sampled and not lease.is_running:
            self._close(tenant, lease, used)

    def _conclude(self, tenant: Tenant, lease: Lease, used: Measurement) -> None:
        """Learn from a run, and report it."""
        project = tenant.project
        facts, record = project.facts, None
        if lease.teaches:
            at = self._state.rules.epoch + self._now
            record = record_after(project.learned(lease.name), lease, used, at)
        if lease.kind.is_work and not used.allocator_only:
            tenant.most_seen_bytes = max(tenant.most_seen_bytes, used.peak_bytes)
        if lease.activity.picks_cards is not None:
            facts = facts._replace(worker_card="nth" if lease.activity.picks_cards else "first")
        if record and lease.kind.is_work:
            facts = facts.raised(largest=record.peak_bytes[-1])
        self._learn(project, facts, lease.name, record)
        tenant.streak = (
            (tenant.streak + 1) * keeping.could_have_gone_on(lease, used) * lease.kind.is_work
        )
        self._actions += outputs.closed(self._state, tenant, lease, used)

    def _close(self, tenant: Tenant, lease: Lease, used: Measurement) -> None:
        if any(held.context for held in lease.activity.held):  # else data would pass for context
            context = max(map(samples.shown_context_bytes, tenant.holdings.values()), default=0)
            self._learn(tenant.project, tenant.project.facts.raised(context=context))
        self._conclude(tenant, lease, used)
        for holding in tenant.holdings.values():
            holding.last_promised_bytes = holding.promised_bytes * lease.kind.is_work
        for holding in (tenant.holdings[uuid] for uuid in lease.cards):
            guess = samples.guess_left_behind(holding, lease)
            holding.share = holding.share._replace(guessed_bytes=guess)
            holding.lease, holding.promised_bytes, holding.reused_bytes = None, 0, 0
        del self._state.leases[lease.id]
        tenant.released_at = self._now
        self._unsaved.add(tenant.id)
        if lease.cards:
            self._is_stirred = True
            self._weigh(tenant.job)
