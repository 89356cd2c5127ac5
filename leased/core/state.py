"""The scheduler's state, which only `machine.py` writes. Times are on one monotonic clock."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from leased.core.events import Joined, Rules
from leased.core.lease import LONG_SECONDS, Lease
from leased.core.limits import UserLimits
from leased.core.load import Load, of_job
from leased.core.metering.figures import CardUse, Share, Watch
from leased.core.needs import Need, Option, Test
from leased.core.plan import Plan
from leased.core.sizing import Project
from leased.protocol import AcquireCall, Demand, Fixture, Refusal

FRESH_SECONDS = 1.0  # a card with no newer sample is granted to nobody
SILENT_SECONDS = 3.0  # even an idle card is sampled more often
PRIORITY_SECONDS = 60.0  # one step of priority is worth this much waiting
RETURN_SECONDS = 0.05  # a process that has ended one test asks for its next within this time
PATIENT_SHARE = 0.25  # of a request's time limit
DORMANT_SECONDS = 10.0  # a tenant that is idle this long is not expected to free anything


class Blocked(Enum):
    """Why a request still waits."""

    SAMPLE = "a fresh reading of the card"
    DRIVER = "the driver to answer"
    DRAINED = "a drained card"
    MEMORY = "running leases to end"
    OVERDUE = "a lease that is overdue"
    RESIDENTS = "memory that other jobs keep"
    OUTSIDE = "memory held outside any lease"
    TURN = "an earlier request to start"
    COLLEAGUE = "another worker of its job, which has contexts on these cards"
    ADMISSION = "other jobs to finish: starting now could deadlock them"
    SHEDDING = "its own process to free memory"
    PLAN = "its job's list of tests"
    CARD_LIMIT = "fewer leases on the card"
    USER_LIMIT = "its user to hold less, or others to stop waiting"


@dataclass(slots=True, eq=False)
class Card:
    uuid: str
    number: int
    name: str
    capacity_bytes: int
    unmetered: str
    workspace_bytes: int
    least_context_bytes: int
    # What there is to share out. Without figures all fits, and the ledger allows one lease.
    size_bytes: int
    lost: bool = False
    drained_by: str = ""
    use: CardUse = field(default_factory=CardUse)
    holdings: dict[int, Holding] = field(default_factory=dict)

    def is_silent(self, now: float) -> bool:
        return now - self.use.sampled_at > SILENT_SECONDS


@dataclass(slots=True, eq=False)
class Holding:
    """One tenant on one card."""

    tenant: Tenant
    card: Card
    since: float
    share: Share = field(default_factory=Share)
    watch: Watch = field(default_factory=Watch)
    # From a grant until a sample has shown what the lease left behind:
    lease: Lease | None = None
    promised_bytes: int = 0
    reused_bytes: int = 0  # residents that count toward the lease: its fixtures, the cache
    last_promised_bytes: int = 0

    @property
    def charged_bytes(self) -> int:
        return max(self.promised_bytes, self.share.named_bytes + self.share.guessed_bytes)


@dataclass(slots=True, eq=False)
class Request:
    id: int
    tenant: Tenant
    call: AcquireCall
    test: Test | None  # None: any test of the job's plan
    arrived_at: float
    deadline: float
    sample_after: float
    list_after: float  # for the cards on which its tenant holds memory
    queued_at: float  # each time that its job has had a turn, it goes to the back
    blocked: Blocked = Blocked.SAMPLE
    shed_at: float = math.inf
    makes_do: bool = False  # with what is left, in place of its estimated size
    options: Sequence[Option] = ()  # best first
    options_key: object = None
    has_met: frozenset[Blocked] = frozenset()

    def rank(self, now: float) -> float:
        """The lowest goes first."""
        return self.queued_at + self.tenant.handicap_seconds(now)

    @property
    def patient_until(self) -> float:
        """Until then, a worker may wait for what suits its job best. Afterwards any test will do."""
        seconds = min(LONG_SECONDS, (self.deadline - self.arrived_at) * PATIENT_SHARE)
        return -math.inf if self.test or self.call.impatient_seconds else self.arrived_at + seconds

    def awaits_list(self, card: Card) -> bool:
        own = card.holdings.get(self.tenant.id)
        return bool(own and own.share.resident_bytes and card.use.listed_at < self.list_after)

    def awaits_driver(self, card: Card, now: float) -> bool:
        overdue = now - max(card.use.sampled_at, self.sample_after) > FRESH_SECONDS
        return overdue or (card.is_silent(now) and card.use.sampled_at > -math.inf)


@dataclass(slots=True, eq=False)
class User:
    limits: UserLimits
    load: Load
    jobs: list[Job] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Job:
    key: tuple[int, str]
    user: User
    name: str
    workers: list[Tenant] = field(default_factory=list)
    # They take no leases, and keep their memory until the workers have finished.
    supervisors: list[Tenant] = field(default_factory=list)
    leavers: list[Tenant] = field(default_factory=list)  # workers that have gone, and left children
    numbering: Sequence[Card] = ()  # worker N has the Nth of these as its cuda:N
    plan: Plan | None = None
    uploader: Tenant | None = None
    draft: list[Option] = field(default_factory=list)
    saved_needs: Sequence[Need] = ()  # after a restart, until the plan is sent again
    load: Load = field(default_factory=of_job)

    def needs_ahead(self) -> Sequence[Need]:
        return self.plan.largest_needs() if self.plan else self.saved_needs


@dataclass(slots=True, eq=False)
class Tenant:
    id: int
    joined: Joined
    project: Project
    job: Job
    default: Demand | None  # for tests never seen: its own, or else the host's
    order: Sequence[Card]
    pinned: bool = False  # its order of cards can no longer change
    has_had_turn: bool = False  # on a card
    can_shed: bool = False
    has_allocator: bool = False
    most_seen_bytes: int = 0  # outside PyTorch: in one of its tests, or for a supervisor, ever
    retiring: bool = False
    gone: bool = False
    idle_since: float = -math.inf
    released_at: float = -math.inf
    fixtures: Sequence[Fixture] = ()
    holdings: dict[str, Holding] = field(default_factory=dict)
    request: Request | None = None
    lease: Lease | None = None  # unless that has ENDED
    # By sequence: for a request that ended while it was shedding, and so could not hear of it.
    refusal: tuple[int, Refusal] | None = None
    # The tests that may follow under its lease. None if a restart has lost track of them.
    following: Mapping[str, Option] | None = None
    may_go_on: bool = False  # there are such tests, and the lease has not been recalled
    recalled_at: float = -math.inf
    evicted_at: float = -math.inf
    streak: int = 0  # how many runs in a row could have gone without a round trip

    @property
    def priority(self) -> int:
        return min(self.joined.hello.priority, self.job.user.limits.max_priority)

    def handicap_seconds(self, now: float) -> float:
        had = self.job.load.handicap_seconds(now) + self.job.user.load.handicap_seconds(now)
        return had - self.priority * PRIORITY_SECONDS

    def has_residents(self) -> bool:
        return any(holding.share.resident_bytes for holding in self.holdings.values())

    def is_incumbent(self) -> bool:
        """Whether memory stays on a card until it has finished."""
        return any(tenant.has_residents() for tenant in (self, *self.job.supervisors))

    def is_dormant(self, now: float) -> bool:
        return not self.lease and not self.request and now - self.idle_since > DORMANT_SECONDS

    def is_returning(self, now: float) -> bool:
        is_between = not (self.request or self.lease or self.gone)
        return is_between and now - self.released_at < RETURN_SECONDS

    def colleagues(self) -> list[Tenant]:
        """The other workers of the job, which could take this one's tests."""
        return [other for other in self.job.workers if other is not self and not other.retiring]

    def cards_at_stake(self) -> list[Card]:
        """Those that a run may have used: with no lease and no context, its first."""
        return [holding.card for holding in self.holdings.values()] or list(self.order[:1])


@dataclass(slots=True)
class State:
    rules: Rules
    frozen_until: float = -math.inf  # after a restart, while waiters come back
    cards: dict[str, Card] = field(default_factory=dict)
    tenants: dict[int, Tenant] = field(default_factory=dict)
    users: dict[int, User] = field(default_factory=dict)
    jobs: dict[tuple[int, str], Job] = field(default_factory=dict)
    projects: dict[tuple[int, str], Project] = field(default_factory=dict)
    requests: dict[int, Request] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)

    def queue(self, now: float) -> list[Request]:
        return sorted(self.requests.values(), key=lambda request: (request.rank(now), request.id))

    def usable_bytes(self, card: Card) -> int:
        return max(card.size_bytes - self.rules.headroom_bytes, 0)
