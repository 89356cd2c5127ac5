"""The state machine: `handle(event, now)` returns what to do."""

from typing import Any

from leased.core import accounting, dispatch, events, explain, leases, memento, placement, usage
from leased.core.backlog import Backlog
from leased.core.events import Action, Activity, Answer, Event, Grant, Learned, SampleSoon, Usage
from leased.core.leases import Reading
from leased.core.model import FRESH_SECONDS, Held, Job, Request, State, Tenant
from leased.terms import Shed

RESTART_GRACE_SECONDS = 0.5  # for waiters to come back, so that they keep their order
RECENT_SECONDS = 0.1  # the sample that ended a tenant's last lease serves its next for this long


class Scheduler:
    def __init__(self, state: State) -> None:
        self.state = state
        self.readings: list[Reading] = []
        self._handlers: dict[type, Any] = {
            events.Joined: self._joined,
            events.Adopted: self._adopted,
            events.Left: self._left,
            events.Planned: self._planned,
            events.Requested: self._requested,
            events.Withdrawn: self._withdrawn,
            events.Cancelled: self._cancelled,
            events.Measuring: self._measuring,
            events.Released: self._released,
            events.Sampled: self._sampled,
            events.CardLost: self._card_lost,
            events.Drained: self._drained,
            events.Tick: lambda event, now: None,
        }

    def handle(self, event: Event, now: float) -> list[Action]:
        before = self._prospects(event, now)
        actions: list[Action] = self._handlers[type(event)](event, now) or []
        actions += self._conclude_readings(now)
        if isinstance(event, events.Sampled | events.Left):
            self._sweep()
        freed = any(isinstance(action, events.Finished) for action in actions)
        if before and not freed and before == self._prospects(event, now):
            return actions
        return actions + dispatch.serve(self.state, now, unstick=isinstance(event, events.Tick))

    def _prospects(self, event: Event, now: float) -> object:
        """What matters to waiters, around an event that usually changes none of it."""
        if isinstance(event, events.Joined | events.Measuring | events.Released):
            return [len(self.state.requests)]
        if not isinstance(event, events.Sampled) or not self.state.requests:
            return None
        card = self.state.cards[event.card]
        unsure = sum(
            card.sampled_at < max(request.sample_after, now - FRESH_SECONDS)
            for request in self.state.requests.values()
        )
        return accounting.room_on(self.state, card), now < card.lingering_until, unsure

    def _joined(self, event: events.Joined, now: float) -> None:
        state = self.state
        if event.tenant in state.tenants:
            state.tenants[event.tenant].supervisor = event.supervisor
            return
        project = state.projects.setdefault((event.project.uid, event.project.name), event.project)
        key = (project.uid, event.job_id or f"tenant {event.tenant}")
        job = state.jobs.setdefault(key, Job(key, event.job_name))
        tenant = Tenant(
            id=event.tenant,
            user=event.user,
            pid=event.pid,
            project=project,
            job=job,
            order=[uuid for uuid in state.cards if not event.cards or uuid in event.cards],
            priority=event.priority,
            default=event.default,
            supervisor=event.supervisor,
            idle_since=now,
        )
        tenant.order = placement.first_order(state, tenant)
        state.tenants[tenant.id] = job.tenants[tenant.id] = tenant

    def _adopted(self, event: events.Adopted, now: float) -> None:
        memento.restore(self.state, self.state.tenants[event.tenant], event.memento)
        self.state.frozen_until = now + RESTART_GRACE_SECONDS

    def _left(self, event: events.Left, now: float) -> list[Action]:
        tenant = self.state.tenants[event.tenant]
        self._withdrawn(events.Withdrawn(tenant.id), now)
        tenant.gone, tenant.idle_since, tenant.fixtures = True, now, ()
        job = tenant.job
        del job.tenants[tenant.id]
        if job.uploader is tenant:
            job.uploader, job.draft = None, []
        if not job.tenants:
            job.backlog = None
            del self.state.jobs[job.key]
        actions = self._end_lease(tenant, "died", now)
        for uuid, holding in tenant.holdings.items():
            holding.held, holding.hidden_bytes = Held(), 0
            leases.disturb(tenant, uuid)
        return [*actions, SampleSoon(list(tenant.holdings))]

    def _planned(self, event: events.Planned, now: float) -> list[Action]:
        tenant = self.state.tenants[event.tenant]
        job, project = tenant.job, tenant.project
        if event.first and not job.uploader and not (job.backlog and job.backlog.left):
            job.uploader = tenant
        if job.uploader is not tenant:
            return []
        job.draft += [(test, dispatch.need_of(tenant, test, capped=False)) for test in event.tests]
        if not event.last:
            return []
        job.backlog = Backlog(job.draft, event.dispatch, event.keep_order)
        job.uploader, job.draft, job.adopted_claims = None, [], []
        for other in job.tenants.values():
            if other.request:
                other.request.options_key = None
        largest = max((need.memory.bytes for need in job.claims()), default=0)
        if project.largest_bytes is None and job.backlog.has_unknown:
            return []
        project.largest_bytes = max(project.largest_bytes or 0, largest)
        return [Learned(project)]

    def _requested(self, event: events.Requested, now: float) -> list[Action]:
        state, tenant = self.state, self.state.tenants[event.tenant]
        lease, earlier = tenant.lease, tenant.request
        if lease and lease.ended_at is None and event.sequence and lease.sequence == event.sequence:
            return [Grant(lease, repeated=True)]
        actions = self._end_lease(tenant, "unused", now)  # its release went missing
        if earlier and earlier.sequence != event.sequence:
            self._withdrawn(events.Withdrawn(tenant.id), now)
            earlier = None
        if event.pinned_order:
            tenant.order, tenant.pinned = list(event.pinned_order), True
        project, declared = tenant.project, event.test and event.test.demand.memory
        if (
            declared
            and project.largest_bytes is not None
            and declared.bytes > project.largest_bytes
        ):
            project.largest_bytes = declared.bytes
            actions.append(Learned(project))
        tenant.fixtures = event.fixtures
        tenant.can_shed = event.sheds
        usage.note_held(state, tenant, dict(event.held))
        recent = now - tenant.released_at < RECENT_SECONDS and event.shed is Shed.NOTHING
        for uuid, holding in tenant.holdings.items():
            if not recent:
                leases.disturb(tenant, uuid)
            if not holding.lease and not holding.own_bytes:
                if event.shed >= Shed.FIXTURES:
                    holding.hidden_bytes = 0
                usage.take_stock(holding)
        arrived_at = earlier.arrived_at if earlier else now - event.waited_seconds
        request = Request(
            id=earlier.id if earlier else state.new_id(),
            tenant=tenant,
            sequence=event.sequence,
            test=event.test,
            arrived_at=arrived_at,
            deadline=arrived_at + event.timeout_seconds,
            sample_after=now - 2 * RECENT_SECONDS if recent else now,
            capped=event.capped,
            shed=event.shed,
        )
        tenant.request = state.requests[request.id] = request
        stale = [
            uuid for uuid in tenant.order if state.cards[uuid].sampled_at < request.sample_after
        ]
        return [*actions, SampleSoon(stale)] if stale else actions

    def _withdrawn(self, event: events.Withdrawn, now: float) -> None:
        tenant = self.state.tenants[event.tenant]
        if tenant.request:
            del self.state.requests[tenant.request.id]
            tenant.request, tenant.idle_since = None, now

    def _cancelled(self, event: events.Cancelled, now: float) -> list[Action]:
        request = self.state.requests[event.request]
        name = explain.title(request.options[0][0].name) if request.options else "The request"
        message = f"{name} was cancelled by {event.by} while it waited."
        return [dispatch.refuse(self.state, request, "cancelled", message)]

    def _measuring(self, event: events.Measuring, now: float) -> list[Action]:
        return self._read(event.tenant, event.activity, now)

    def _released(self, event: events.Released, now: float) -> list[Action]:
        self._withdrawn(events.Withdrawn(event.tenant), now)
        actions = self._read(event.tenant, event.activity, now, event.outcome, event.learn)
        if not event.answer:
            self._await_no_answer(self.state.tenants[event.tenant])
        return actions

    def _read(
        self, tenant_id: int, activity: Activity, now: float, outcome: str = "", learn: bool = False
    ) -> list[Action]:
        tenant = self.state.tenants[tenant_id]
        if not tenant.lease or tenant.lease.ended_at is not None:
            return [Answer(tenant, Usage())]
        self.readings.append(Reading(tenant.lease, activity, now, outcome, learn))
        return leases.ask(self.state, self.readings[-1])

    def _end_lease(self, tenant: Tenant, outcome: str, now: float) -> list[Action]:
        """End a lease for which nobody awaits an answer."""
        lease, actions = tenant.lease, []
        if lease and lease.ended_at is None:
            held = {uuid: holding.held for uuid, holding in tenant.holdings.items()}
            actions = self._read(tenant.id, Activity(held), now, outcome)
        self._await_no_answer(tenant)
        return actions

    def _await_no_answer(self, tenant: Tenant) -> None:
        tenant.lease = None
        for reading in self.readings:
            reading.answered |= reading.lease.tenant is tenant

    def _sampled(self, event: events.Sampled, now: float) -> None:
        card = self.state.cards[event.card]
        if event.began_at < card.sampled_at:
            return
        if card.lost:
            self._reconsider_options()
        usage.apply_sample(self.state, event, now)
        for holding in card.holdings.values():
            request = holding.tenant.request
            if request and not holding.lease and event.began_at >= request.sample_after:
                usage.take_stock(holding)

    def _card_lost(self, event: events.CardLost, now: float) -> None:
        card = self.state.cards[event.card]
        card.lost, card.used_bytes, card.unlisted_bytes = True, 0, 0
        for holding in card.holdings.values():
            holding.seen_bytes = holding.own_bytes = holding.hidden_bytes = 0
        self._reconsider_options()
        self._sweep()

    def _drained(self, event: events.Drained, now: float) -> None:
        self.state.cards[event.card].drained_by = event.by

    def _reconsider_options(self) -> None:
        for request in self.state.requests.values():
            request.options_key = None

    def _conclude_readings(self, now: float) -> list[Action]:
        actions: list[Action] = []
        waiting = []
        for reading in self.readings:
            if not leases.cards_to_read(reading):
                actions += leases.conclude(self.state, reading, now)
                continue
            if not reading.answered and now - reading.asked_at > leases.ANSWER_SECONDS:
                actions += leases.give_up_waiting(reading)
            if reading.outcome or not reading.answered:
                waiting.append(reading)
        self.readings = waiting
        return actions

    def _sweep(self) -> None:
        """Forget empty holdings, then tenants that have gone, then projects with no tenant."""
        state = self.state
        for card in state.cards.values():
            for holding in list(card.holdings.values()):
                tenant = holding.tenant
                if not (
                    holding.charged_bytes or holding.lease or holding.held.context or tenant.lease
                ):
                    del card.holdings[tenant.id], tenant.holdings[card.uuid]
        gone = [tenant for tenant in state.tenants.values() if tenant.gone and not tenant.holdings]
        for tenant in gone:
            del state.tenants[tenant.id]
        if gone:
            in_use = {tenant.project for tenant in state.tenants.values()}
            state.projects = {key: p for key, p in state.projects.items() if p in in_use}
