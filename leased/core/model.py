"""The scheduler's state. Times are seconds on one monotonic clock; cards are keyed by UUID."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from leased.core.backlog import Backlog
from leased.core.needs import STARTUP, WHOLE_CARD, Demand, Need, Option, Test
from leased.core.sizes import Project
from leased.terms import Shed
from leased.units import MIB

FRESH_SECONDS = 1.0  # a card with no newer sample is granted to nobody
PRIORITY_SECONDS = 60.0  # one step of priority is worth this much waiting
DORMANT_SECONDS = 10.0  # a tenant that is idle this long is not expected to free anything
NOISE_BYTES = 128 * MIB  # below any context; NVML's figures need not add up more exactly


class Blocked(Enum):
    """Why a request still waits."""

    SAMPLE = "a fresh reading of the card"
    DRIVER = "the driver to answer"
    DRAINED = "a drained card"
    MEMORY = "running leases to end"
    RESIDENTS = "memory that other jobs keep"
    OUTSIDE = "memory held outside any lease"
    TURN = "an earlier request to start"
    ADMISSION = "other jobs to finish: starting now could deadlock them"
    SHEDDING = "its own process to free memory"
    PLAN = "its job's list of tests"


@dataclass(frozen=True, slots=True)
class Held:
    """What a tenant knows of its own use of one card."""

    context: bool = False
    allocator_bytes: int = 0
    cache_bytes: int = 0
    peak_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Fixture:
    name: str
    bytes: Mapping[str, int]
    costly: bool = False


@dataclass(slots=True, eq=False)
class Card:
    uuid: str
    index: int
    name: str
    capacity_bytes: int
    unmetered: str = ""  # why NVML gives no memory figures, if it gives none
    lost: bool = False
    drained_by: str = ""
    sampled_at: float = -math.inf  # when the newest sample began
    used_bytes: int = 0
    unlisted_bytes: int = 0  # in use, but by no process that NVML gives a size for
    unowned_bytes: int = 0  # in use, but by no process that is known to be a tenant's
    unowned_rose_at: float = -math.inf
    # A listed process has gone, and its memory has not come back yet.
    lingering_until: float = -math.inf
    lingering_above_bytes: int = 0
    holdings: dict[int, Holding] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Holding:
    """One tenant's memory on one card."""

    tenant: Tenant
    card: Card
    held: Held = field(default_factory=Held)
    seen_bytes: int = 0  # listed by NVML, children included
    own_bytes: int = 0  # the same without children
    hidden_bytes: int = 0  # credited to it, where NVML does not list it
    context_bytes: int = 0
    # From a grant until a sample has shown what the lease left behind:
    lease: Lease | None = None
    promised_bytes: int = 0
    reused_bytes: int = 0  # residents that count toward the lease: its fixtures, the cache

    @property
    def resident_bytes(self) -> int:
        return self.seen_bytes + self.hidden_bytes

    @property
    def certain_bytes(self) -> int:
        """Without what was credited to it only because the card gained it."""
        return self.seen_bytes or self.context_bytes + self.held.allocator_bytes

    @property
    def charged_bytes(self) -> int:
        return max(self.promised_bytes, self.seen_bytes + self.hidden_bytes)


@dataclass(slots=True)
class Watch:
    """What NVML showed of a tenant on one card while a lease ran."""

    kept_bytes: int = 0  # residents, beside the context, that are not this test's
    start_bytes: int = 0
    peak_bytes: int = 0
    children_seen: bool = False
    # While nothing else happens on the card, what it gains without a name is this tenant's.
    solitary: bool = False
    unlisted_start_bytes: int = 0
    spike_bytes: int = 0


@dataclass(slots=True, eq=False)
class Lease:
    id: int
    tenant: Tenant
    sequence: int
    name: str
    index: int | None
    need: Need
    cards: list[str]
    memory_bytes: int
    exclusive: bool
    alone: bool
    port: int
    granted_at: float
    waited_seconds: float
    watches: dict[str, Watch] = field(default_factory=dict)
    adopted: bool = False  # from an earlier daemon, so part of it went unwatched
    ended_at: float | None = None

    @property
    def is_startup(self) -> bool:
        return self.name == STARTUP

    @property
    def expected_end(self) -> float:
        if self.ended_at is not None:
            return self.ended_at
        return math.inf if self.need.seconds is None else self.granted_at + self.need.seconds


@dataclass(slots=True, eq=False)
class Request:
    id: int
    tenant: Tenant
    sequence: int
    test: Test | None  # None: any test of the job's plan
    arrived_at: float
    deadline: float
    sample_after: float
    capped: bool = False
    shed: Shed = Shed.NOTHING
    asked_to_shed: bool = False
    settles_for_less: bool = False
    options: list[Option] = field(default_factory=list)  # best first
    options_key: object = None
    blocked: Blocked = Blocked.SAMPLE

    @property
    def rank(self) -> tuple[float, int]:
        return self.arrived_at - self.tenant.priority * PRIORITY_SECONDS, self.id


@dataclass(slots=True, eq=False)
class Job:
    key: tuple[int, str]
    name: str
    tenants: dict[int, Tenant] = field(default_factory=dict)
    backlog: Backlog | None = None
    uploader: Tenant | None = None
    draft: list[Option] = field(default_factory=list)
    adopted_claims: list[Need] = field(default_factory=list)  # until the plan is sent again

    def claims(self) -> list[Need]:
        return self.backlog.claims() if self.backlog else self.adopted_claims


@dataclass(slots=True, eq=False)
class Tenant:
    id: int
    user: str
    pid: int
    project: Project
    job: Job
    order: list[str]
    priority: int = 0
    default: Demand = WHOLE_CARD
    supervisor: bool = False
    pinned: bool = False  # its order of cards can no longer change
    can_shed: bool = False
    has_allocator: bool = False
    retiring: bool = False
    gone: bool = False
    idle_since: float = -math.inf
    released_at: float = -math.inf
    fixtures: tuple[Fixture, ...] = ()
    holdings: dict[str, Holding] = field(default_factory=dict)
    request: Request | None = None
    lease: Lease | None = None

    def holding(self, card: Card) -> Holding:
        if card.uuid not in self.holdings:
            self.holdings[card.uuid] = card.holdings[self.id] = Holding(self, card)
        return self.holdings[card.uuid]

    def has_residents(self) -> bool:
        return any(holding.resident_bytes for holding in self.holdings.values())

    def is_incumbent(self) -> bool:
        """Whether memory stays on a card until it has finished: its own, or its supervisor's."""
        return self.has_residents() or any(
            other.supervisor and other.has_residents() for other in self.job.tenants.values()
        )

    def is_dormant(self, now: float) -> bool:
        return not self.lease and not self.request and now - self.idle_since > DORMANT_SECONDS


@dataclass(slots=True)
class State:
    cards: dict[str, Card]
    headroom_bytes: int = 256 * MIB
    next_id: int = 1
    frozen_until: float = -math.inf  # after a restart, while waiters come back
    tenants: dict[int, Tenant] = field(default_factory=dict)
    jobs: dict[tuple[int, str], Job] = field(default_factory=dict)
    projects: dict[tuple[int, str], Project] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def queue(self) -> list[Request]:
        return sorted(self.requests.values(), key=lambda request: request.rank)

    def usable_bytes(self, card: Card) -> int:
        return max(card.capacity_bytes - self.headroom_bytes, 0)
