"""Frozen answers about the state, for the daemon."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from leased import protocol
from leased.core import events, explain, ledger, outputs, placement, status
from leased.core.figures import Claim, all_stuck_since
from leased.core.needs import title
from leased.core.records import Facts
from leased.core.state import Blocked, Card, State, Tenant
from leased.structs import changed

_FOR_MEMORY = (Blocked.MEMORY, Blocked.OUTSIDE, Blocked.RESIDENTS)


class Wait(NamedTuple):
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

    def cancellation(self, tenant: int) -> str:
        lease = self._state.tenants[tenant].running_lease
        denial = lease.denial if lease else None
        return denial.message if denial and denial.cause == "cancelled" else ""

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

    def waiters(self) -> list[Wait]:
        return [
            Wait(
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
        return status.cards(self._state, now, fresh_after)

    def queue(self, now: float) -> list[protocol.Waiter]:
        return status.queue(self._state, now)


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
