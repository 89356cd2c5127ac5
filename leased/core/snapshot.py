"""Frozen answers about the state, for the daemon and for `leasectl status`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from leased import protocol
from leased.core import events, explain, ledger, outputs, placement
from leased.core.figures import NOISE_BYTES, Claim, GpuProcess, all_stuck_since
from leased.core.needs import NO_CARD, title
from leased.core.queue import forecast, growth
from leased.core.records import Facts
from leased.core.state import Blocked, Card, Holding, Request, State, Tenant
from leased.structs import changed
from leased.terms import TOLERANCE_BYTES
from leased.text import plural

_FOR_MEMORY = (Blocked.MEMORY, Blocked.OUTSIDE, Blocked.RESIDENTS)


class Waiter(NamedTuple):
    """What the daemon needs to know of a request, to report on its wait."""

    tenant: int
    id: int
    uid: int
    is_held_up: bool  # by more than the next sample
    listens: bool  # its tenant is reading replies, and not busy freeing memory
    grows: bool
    arrived_at: float


class Snapshots:
    """A read-only view of the state. Tenants, requests and leases are given by their ids."""

    def __init__(self, state: State) -> None:
        self._state = state

    def is_busy(self) -> bool:
        return bool(self._state.leases or self._state.requests)

    def awaits_time(self) -> bool:
        """Whether anything could happen at a `Tick`."""
        return bool(self._state.requests) or any(
            x.owes_answer or x.is_unconfirmed for x in self._state.leases.values()
        )

    def outdated_lists(self, since: float) -> list[str]:
        """The cards whose total has changed, with no list of processes since then."""
        return [
            uuid
            for uuid, card in self._state.cards.items()
            if card.use.unlisted_bytes and card.use.listed_at < since <= card.use.sampled_at
        ]

    def order(self, tenant: int) -> list[str]:
        return [card.uuid for card in self._state.tenants[tenant].order if not card.is_removed]

    def facts(self, tenant: int) -> Facts:
        return self._state.tenants[tenant].project.facts

    def request_of(self, tenant: int) -> int | None:
        request = self._state.tenants[tenant].request
        return request.id if request else None

    def has_lease(self, tenant: int) -> bool:
        return self._state.tenants[tenant].running_lease is not None

    def enclosing_lease(self, tenant: int) -> protocol.Grant | None:
        """The grant that a process which the tenant has started may use as its enclosing lease."""
        owner = self._state.tenants[tenant]
        lease, hello = owner.lease, owner.joined.hello
        if not (lease and lease.cards and lease.need.count and lease.kind.is_work):
            return None
        grant = outputs.grant(self._state, owner, lease)
        return grant if hello.job_id or hello.may_use_any else changed(grant, order=grant.cards)

    def tenant_with(self, id_: int) -> int | None:
        """Find the tenant whose request, lease or leftover has this id."""
        request, lease = self._state.requests.get(id_), self._state.leases.get(id_)
        if (tenant := self._state.tenants.get(id_)) and tenant.is_leftover:
            return id_
        return request.tenant.id if request else lease.tenant if lease else None

    def joined(self, tenant: int) -> events.Joined:
        return self._state.tenants[tenant].joined

    def held_seconds(self, id_: int, now: float) -> float | None:
        """The time since a lease's test began, with any waits. None unless the lease is running."""
        lease = self._state.leases.get(id_)
        return now - lease.granted_at + lease.waited_seconds if lease and lease.is_running else None

    def out_for_contexts(self) -> list[str]:
        """The cards that are out of service because contexts have failed there."""
        return [
            uuid for uuid, card in self._state.cards.items() if card.trouble and card.context_error
        ]

    def has_card(self, uuid: str) -> bool:
        return uuid in self._state.cards

    def processes(self) -> list[tuple[int, int]]:
        """Each tenant's pid and start."""
        return [(t.joined.pid, t.joined.start_ticks) for t in self._state.tenants.values()]

    def claims(self) -> dict[str, Claim]:
        """What this daemon has granted, for other users' to count."""
        return {uuid: _claim(card) for uuid, card in self._state.cards.items() if card.holdings}

    def planned_so_far(self, tenant: int) -> int:
        return len(self._state.tenants[tenant].job.draft)

    def file_sizes_so_far(self, tenant: int) -> int:
        return len(self._state.tenants[tenant].job.file_sizes)

    def unread_names(self, tenant: int, names: Iterable[str]) -> list[str]:
        """Pick the names whose sizes the machine has not been given."""
        records = self._state.tenants[tenant].project.records
        return [name for name in names if name not in records]

    def waiter_count(self) -> int:
        return len(self._state.requests)

    def waiters(self) -> list[Waiter]:
        return [
            Waiter(
                tenant=r.tenant.id,
                id=r.id,
                uid=r.tenant.project.uid,
                is_held_up=r.blocked is not Blocked.SAMPLE,
                listens=r.blocked is not Blocked.SHEDDING,
                grows=bool(r.growth),
                arrived_at=r.arrived_at,
            )
            for r in self._state.requests.values()
        ]

    def why_waiting(self, request: int, now: float) -> tuple[str, str]:
        """Who waits, and for what."""
        found = self._state.requests[request]
        return explain.who(found.tenant), explain.waited(self._state, found, now)

    def gpu_pids(self, tenant: int) -> list[int]:
        cards = self._state.cards.values()
        return [p.pid for card in cards for p in card.use.processes if p.tenant == tenant]

    def lease_name(self, lease: int) -> str:
        return title(self._state.leases[lease].name)

    def running(self, now: float) -> list[events.Ended]:
        """The lines that the history would have for the current leases, if they ended now."""
        rows = []
        for lease in filter(outputs.is_reported, self._state.leases.values()):
            tenant = self._state.tenants[lease.tenant]
            peaks = (
                holding.sampled_bytes
                - ledger.context_bytes(tenant, holding.card)
                - lease.kept_bytes(uuid)
                for uuid, holding in tenant.holdings.items()
            )
            if lease.is_running:
                lease = replace(lease, outcome="running", told_at=now)
            rows.append(outputs.history(tenant, lease, max(0, *peaks)))
        return rows

    def beside_leases(self) -> Counter[tuple[str, events.Owner | None]]:
        """The bytes that each job keeps on each card. Outside memory has no owner."""
        found: Counter[tuple[str, events.Owner | None]] = Counter()
        for uuid, card in self._state.cards.items():
            outside = ledger.room_on(self._state, card).outside_bytes
            outside = min(outside, card.use.latest_bytes)  # another daemon's claim may be unused
            outside -= max(card.use.unlisted_bytes, 0)
            for holding in card.holdings.values():
                kept, lease = holding.use.resident_bytes, holding.lease
                if lease and outputs.is_reported(lease):
                    kept = holding.promised_bytes - lease.size_bytes
                    if not holding.use.named_bytes:  # the ledger has counted it twice
                        outside -= holding.promised_bytes
                found[uuid, outputs.owner(holding.tenant)] += max(kept, 0)
            found[uuid, None] = max(outside, ledger.known_outside_bytes(card))
        return +found

    def as_events(self, now: float) -> list[events.Event]:
        return list(outputs.as_events(self._state, now))

    def cards(self, now: float, fresh_after: float) -> list[protocol.Card]:
        """Describe each card. One with no sample since `fresh_after` is called silent."""
        return [
            _card(self._state, card, now, fresh_after)
            for card in self._state.cards.values()
            if not card.is_removed
        ]

    def queue(self, now: float) -> list[protocol.Waiter]:
        starts = forecast.expected_starts(self._state, now)
        queue = growth.in_order(self._state.queue(now))
        return [_waiter(self._state, r, starts.get(r.id), now) for r in queue]


def _claim(card: Card) -> Claim:
    def waits_since(tenant: Tenant) -> float | None:
        waits = (r for r in tenant.requests if r.blocked in _FOR_MEMORY)
        return max((r.arrived_at for r in waits if card in placement.wanted_cards(r)), default=None)

    holdings = card.occupants()
    times = [waits_since(h.tenant) for h in holdings if not h.tenant.is_supervisor]
    return Claim(
        charged_bytes=sum(holding.charged_bytes for holding in holdings),
        leases=sum(holding.has_work for holding in holdings),
        pids=tuple(p.pid for p in card.use.processes if p.tenant in card.holdings),
        stuck_since=all_stuck_since(times),
    )


def _finishing(state: State, card: Card) -> int:
    """How many jobs are on a drained card, or may yet have a test there."""
    jobs = {h.tenant.job for h in card.occupants()}
    for job in state.jobs.values():
        count = max((need.count for need in job.needs_ahead()), default=0)
        if any(count and worker.is_tied_to(card, count) for worker in job.workers):
            jobs.add(job)
        if not job.workers and any(tenant.is_tied_to(card) for tenant in job.supervisors):
            jobs.add(job)  # a run of ctest, between its tests
    return len({job.run or job for job in jobs})


def _condition(card: Card, fresh_after: float, finishing: int) -> tuple[str, str]:
    """A card's state as `status` names it, and a note on that."""
    if card.trouble:
        return "prohibited" if card.health.is_prohibited else "sick", card.trouble
    if card.lost:
        return "lost", "the driver has lost it, so it is out of service"
    if card.use.sampled_at < fresh_after:
        return "silent", ""
    if card.drained_by:
        return "drained", f"drained by {card.drained_by}, {_progress(card, finishing)}"
    if card.unmetered:
        return "unmetered", f"{card.unmetered}, so it takes one lease at a time"
    if card.health.takes_one_process:
        return "ok", "its compute mode allows one process at a time"
    return "ok", ""


def _progress(card: Card, finishing: int) -> str:
    if finishing:
        return f"with {plural(finishing, 'job')} still to finish"
    return "with only outside processes left" if card.use.processes else "and empty"


def _card(state: State, card: Card, now: float, fresh_after: float) -> protocol.Card:
    room, use = ledger.room_on(state, card), card.use
    holdings = sorted(card.occupants(), key=lambda h: (not h.lease, -h.charged_bytes))
    finishing = _finishing(state, card) if card.drained_by else 0
    condition, note = _condition(card, fresh_after, finishing)
    all_named = use.unnamed_bytes <= NOISE_BYTES
    measured = all_named and not (state.rules.simulated or card.unmetered)
    return protocol.Card(
        uuid=card.uuid,
        index=card.number,
        slice=card.slice,
        parent=card.parent,
        other_uuids=card.other_uuids,
        name=card.name,
        state=condition,
        note=note,
        capacity_bytes=card.capacity_bytes,
        used_bytes=use.latest_bytes,
        leased_bytes=sum(holding.charged_bytes for holding in holdings if holding.lease),
        resident_bytes=sum(holding.charged_bytes for holding in holdings if not holding.lease),
        outside_bytes=min(room.outside_bytes, card.size_bytes),
        free_bytes=max(min(room.free_bytes, card.capacity_bytes), 0),
        holders=[_holder(holding, measured, now) for holding in holdings],
        outside=[_process(p) for p in use.processes if p.tenant not in card.holdings],
        names_processes=all_named or use.named_bytes > 0,
        finishing=finishing,
    )


def _holder(holding: Holding, measured: bool, now: float) -> protocol.Holder:
    tenant, lease, named = holding.tenant, holding.lease, holding.use.named_bytes
    holder = protocol.Holder(
        id=tenant.id if tenant.is_leftover else 0,
        state="survivor" if tenant.gone or tenant.is_leftover else "resident",
        user=tenant.joined.user,
        pid=tenant.joined.pid,
        project=tenant.project.name,
        job=tenant.job.name,
        charged_bytes=holding.charged_bytes,
        used_bytes=named if named or measured else None,
        held_seconds=now - (lease.granted_at if lease else tenant.idle_since),
        processes=[_process(p) for p in holding.card.use.processes if p.tenant == tenant.id],
        metered=tenant.is_metered,
        fallback=tenant.joined.hello.fallback,
    )
    if lease is None:
        return holder
    is_held_to_size = lease.kind.is_work and not lease.exclusive
    has_outgrown = lease.need.source == "declared" and lease.size_bytes > lease.memory_bytes
    is_over = named > holding.promised_bytes + TOLERANCE_BYTES and not tenant.growths
    return changed(
        holder,
        id=lease.id,
        state="running" if lease.is_running else "ending",
        name=title(lease.name),
        memory_bytes=lease.size_bytes,
        usual_seconds=lease.need.seconds,
        exclusive=holding.is_exclusive,
        overrun=is_held_to_size and (has_outgrown or is_over),
    )


def _process(process: GpuProcess) -> protocol.Process:
    return protocol.Process(pid=process.pid, command=process.command, used_bytes=process.used_bytes)


def _waiter(state: State, request: Request, starts_at: float | None, now: float) -> protocol.Waiter:
    tenant = request.tenant
    test, need = request.candidates[0] if request.candidates else (None, NO_CARD)
    return protocol.Waiter(
        id=request.id,
        user=tenant.joined.user,
        pid=tenant.joined.pid,
        project=tenant.project.name,
        job=tenant.job.name,
        name=title(test.name) if test else "",
        memory_bytes=need.on(tenant.order[0].capacity_bytes),
        count=need.count,
        exclusive=need.exclusive,
        priority=tenant.priority,
        waited_seconds=now - request.arrived_at,
        reason=f"waits for {explain.cause(state, request, now)}",
        expected_seconds=None if starts_at is None else starts_at - now,
        grows=bool(request.growth),
    )
