"""The scheduler's state, which only `transitions/` writes. Times are on one monotonic clock."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from leased.core.events import Joined, Rules
from leased.core.figures import CardUse, Claim, Health, MemoryUse
from leased.core.lease import Lease
from leased.core.limits import UserLimits
from leased.core.needs import Candidate, Need, Test
from leased.core.plan import Plan
from leased.core.recent_usage import RecentUsage, of_job
from leased.core.records import Record
from leased.core.sizing import Project
from leased.protocol import AcquireCall, Demand, Fixture, GrowCall, Refusal
from leased.text import card_label

FRESH_SECONDS = 1.0  # a card with no newer sample is granted to nobody
SILENT_SECONDS = 3.0  # with no sample. Even an idle card is sampled more often, so the driver hangs
PRIORITY_SECONDS = 60.0  # one step of priority is worth this much waiting
BETWEEN_TESTS_SECONDS = 0.05  # a process that has ended one test asks for its next within this time
LONG_IDLE_SECONDS = 10.0  # a tenant that is idle this long is not expected to free anything
URGENT_SHARE = 0.5  # of a request's time limit, which leaves it the rest to get its room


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
    ADMISSION = "other jobs to finish: starting now could deadlock them"
    SHEDDING = "its own process to free memory"
    PLAN = "its job's list of tests"
    PORT = "other jobs to be done with a fixed port that it binds"
    ONE_PROCESS = "another process to exit, since the card's compute mode allows only one"
    FIRST_RUN = "another new test to end, since each may need the other's card"
    CARD_LIMIT = "fewer leases on the card"
    USER_LIMIT = "its user to hold less, or others to stop waiting"


@dataclass(slots=True, eq=False)
class Card:
    """A card or a MIG slice. Its first fields are those of `CardFound`."""

    uuid: str
    number: int
    name: str
    capacity_bytes: int
    unmetered: str
    workspace_bytes: int
    least_context_bytes: int
    distances: Mapping[str, int]
    slice: int | None
    parent: str
    other_uuids: Sequence[str]
    # What there is to share out. Without figures all fits, and the ledger allows one lease.
    size_bytes: int
    lost: bool = False  # it is out of service: the driver has lost it, or it has `trouble`
    is_removed: bool = False
    health: Health = field(default_factory=Health)
    trouble: str = ""  # as `health.py` has judged it
    excused: str = ""  # a sickness in spite of which an operator has resumed it
    context_error: int = 0  # with which the latest new context failed
    has_worked: bool = False  # a context has opened there
    drained_by: str = ""
    use: CardUse = field(default_factory=CardUse)
    claim: Claim = field(default_factory=Claim)
    holdings: dict[int, Holding] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return card_label(self.number, self.slice)

    def distance(self, other: Card) -> tuple[int, int]:
        """A sort key for closeness: by the driver, then by number, as pairs and fours are wired."""
        return self.distances.get(other.uuid, 0), self.number ^ other.number

    def is_silent(self, now: float) -> bool:
        return now - self.use.sampled_at > SILENT_SECONDS

    def occupants(self) -> list[Holding]:
        """The holdings that have a lease or a charge."""
        return [h for h in self.holdings.values() if h.charged_bytes or h.lease]


@dataclass(slots=True, eq=False)
class Holding:
    """One tenant's account on one card."""

    tenant: Tenant
    card: Card
    since: float
    use: MemoryUse = field(default_factory=MemoryUse)
    sampled_bytes: int = 0  # the most that NVML has shown during the running test
    # From a grant until a sample has shown what the lease left behind:
    lease: Lease | None = None
    promised_bytes: int = 0
    reused_bytes: int = 0  # residents that count toward the lease: its fixtures, the cache
    last_promised_bytes: int = 0  # by its last lease, and so probably wanted by its next
    is_exclusive: bool = False  # nobody else is granted anything on the card, or grows there
    # What the meter lets the tenant have even without a lease: its last report, or a later growth.
    floor_bytes: int = 0
    has_grown: bool = False  # since its last report, so it may hold more than `use.held`
    asked_at: float = -math.inf  # of its last growth, whose count earlier samples may not show
    uncounted_bytes: int = 0  # residents that NVML shows and the meter does not count

    @property
    def charged_bytes(self) -> int:
        use = self.use
        return max(self.promised_bytes, self.floor_bytes, use.named_bytes + use.guessed_bytes)

    @property
    def has_work(self) -> bool:
        """Whether a test's lease is on the card, running or just ended."""
        return self.lease is not None and self.lease.kind.is_work

    @property
    def reported_context_bytes(self) -> int:
        """The size of its context, measured or assumed. 0 unless the tenant reports one."""
        size = self.use.context_bytes or self.tenant.project.context_bytes
        return size if self.use.held.context else 0


class Growth(NamedTuple):
    """The part of a request that makes it the meter's call for more memory."""

    call: GrowCall
    lease: int  # under which it was made; 0 between leases


@dataclass(slots=True, eq=False)
class Request:
    """A tenant's place in the queue, for a lease or for a growth."""

    id: int
    tenant: Tenant
    call: AcquireCall
    test: Test | None  # None: any test of the job's plan
    arrived_at: float
    deadline: float
    sample_after: float  # it is granted only on a sample that began after this
    list_after: float  # likewise for a list of processes, where its tenant holds memory
    queued_at: float  # each time that its job has had a turn, it goes to the back
    blocked: Blocked = Blocked.SAMPLE
    shed_at: float = math.inf  # when its tenant was asked to free memory
    takes_what_is_free: bool = False  # in place of its estimated size, to end a deadlock
    candidates: Sequence[Candidate] = ()  # best first
    candidates_key: object = None  # what the candidates were worked out from
    has_met: frozenset[Blocked] = frozenset()  # every reason that it has waited for
    growth: Growth | None = None

    @property
    def need(self) -> Need:
        """The need of its best candidate."""
        _, need = self.candidates[0]
        return need

    @property
    def limit_seconds(self) -> float:
        return self.deadline - self.arrived_at

    @property
    def urgent_at(self) -> float:
        """When it stops waiting for precautions: a risk is better than a wait that runs out."""
        return self.arrived_at + self.limit_seconds * URGENT_SHARE

    def rank(self, now: float) -> float:
        """A sort key for the queue. The lowest goes first."""
        return self.queued_at + self.tenant.penalty_seconds(now)

    def awaits_sample(self, card: Card, now: float) -> bool:
        """Whether the card's figures are too old to grant this request on."""
        is_stale = card.use.sampled_at < max(self.sample_after, now - FRESH_SECONDS)
        return is_stale or self.awaits_list(card)

    def awaits_list(self, card: Card) -> bool:
        own = card.holdings.get(self.tenant.id)
        return bool(own and own.use.resident_bytes and card.use.listed_at < self.list_after)

    def awaits_driver(self, card: Card, now: float) -> bool:
        """Whether the card's sample is so late that the driver must be hanging."""
        overdue = now - max(card.use.sampled_at, self.sample_after) > FRESH_SECONDS
        return overdue or (card.is_silent(now) and card.use.sampled_at > -math.inf)


@dataclass(slots=True, eq=False)
class User:
    limits: UserLimits
    usage: RecentUsage
    jobs: list[Job] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Job:
    """The tenants of one pytest run, or one command."""

    key: tuple[int, str]
    user: User
    name: str
    workers: list[Tenant] = field(default_factory=list)
    # Of xdist or ctest. They take no leases, and keep their memory until the workers have finished.
    supervisors: list[Tenant] = field(default_factory=list)
    numbering: Sequence[Card] = ()  # worker N has the Nth of these as its cuda:N
    plan: Plan | None = None
    uploader: Tenant | None = None  # the tenant that is sending the plan
    draft: list[Candidate] = field(default_factory=list)  # what it has sent so far
    saved_needs: Sequence[Need] = ()  # after a restart, until the plan is sent again
    usage: RecentUsage = field(default_factory=of_job)
    file_sizes: dict[str, Record] = field(default_factory=dict)  # from its repository
    context_bytes: int = 0  # these two are the largest that its processes have shown
    ram_bytes: int = 0
    run: Job | None = None  # for a test of ctest's: the job that stands for its whole run
    began_on: set[Card] = field(default_factory=set)  # its cards that were in service at a grant

    @property
    def tenants(self) -> list[Tenant]:
        return self.workers + self.supervisors

    @property
    def is_dispatched(self) -> bool:
        """Whether the daemon hands the job's tests to its workers."""
        return self.plan is not None and self.plan.call.dispatch

    def needs_ahead(self) -> Sequence[Need]:
        return self.plan.largest_needs() if self.plan else self.saved_needs


@dataclass(slots=True)
class Placement:
    """Which cards a tenant uses."""

    order: Sequence[Card]
    pinned: bool = False  # the order can no longer change


@dataclass(slots=True)
class Footprint:
    """What a tenant holds."""

    holdings: dict[str, Holding] = field(default_factory=dict)
    fixtures: Sequence[Fixture] = ()
    epochs: dict[str, int] = field(default_factory=dict)  # of its meter's limit on each card


@dataclass(slots=True)
class Reuse:
    """How a tenant runs several tests under one lease."""

    # The tests that may follow under its lease. None if a restart has lost track of them.
    following: Mapping[str, Candidate] | None = None
    is_allowed: bool = False  # there are such tests, and the lease has not been recalled
    recalled_at: float = -math.inf
    quick_tests: int = 0  # how many in a row could have gone without a round trip


@dataclass(slots=True, eq=False)
class Tenant:
    """One connected process and its descendants."""

    id: int
    joined: Joined
    project: Project
    job: Job
    default: Demand | None  # for tests never seen: its own, or else the host's
    placement: Placement
    footprint: Footprint = field(default_factory=Footprint)
    reuse: Reuse = field(default_factory=Reuse)
    request: Request | None = None  # for a lease
    growths: list[Request] = field(default_factory=list)  # one for each thread that waits
    lease: Lease | None = None  # unless that has ENDED
    # By sequence: for a request that ended while it was shedding, and so could not hear of it.
    refusal: tuple[int, Refusal] | None = None
    can_shed: bool = False
    serves: bool = False  # as in `AcquireCall`
    retiring: bool = False  # it has been asked to exit
    gone: bool = False  # it has exited, and is remembered until its memory is back
    idle_since: float = -math.inf
    released_at: float = -math.inf
    evicted_at: float = -math.inf

    @property
    def running_lease(self) -> Lease | None:
        return self.lease if self.lease and self.lease.is_running else None

    @property
    def requests(self) -> list[Request]:
        """All that it waits for: a lease, and its growths."""
        return [self.request, *self.growths] if self.request else self.growths

    @property
    def is_supervisor(self) -> bool:
        return self in self.job.supervisors

    @property
    def order(self) -> Sequence[Card]:
        return self.placement.order

    @property
    def holdings(self) -> dict[str, Holding]:
        return self.footprint.holdings

    @property
    def is_metered(self) -> bool:
        return self.joined.hello.metered

    @property
    def priority(self) -> int:
        return min(self.joined.hello.priority, self.job.user.limits.max_priority)

    def record(self, name: str) -> Record | None:
        """What is known of a test: the larger of the host's size and that in its job's file.

        A size that fits none of its cards is from a larger runner, so the host's own then stands.
        """
        own, imported = self.project.records.get(name), self.job.file_sizes.get(name)
        if not (own and imported):
            return own or imported
        fits = any(imported.most().peak_bytes <= card.size_bytes for card in self.order)
        return own.merged(imported) if fits or not own.is_trusted() else own

    def is_counted(self, name: str) -> bool:
        """Whether the meter is known to see all that this test uses."""
        record = self.record(name)
        return bool(self.is_metered and record and record.is_counted)

    def penalty_seconds(self, now: float) -> float:
        """How much later than it arrives a request of this tenant's counts in the queue."""
        had = self.job.usage.penalty_seconds(now) + self.job.user.usage.penalty_seconds(now)
        return had - self.priority * PRIORITY_SECONDS

    @property
    def is_leftover(self) -> bool:
        """Whether its job has finished, and only processes that it had started are left."""
        cards = (holding.card for holding in self.holdings.values())
        own = [p for card in cards for p in card.use.processes if p.tenant == self.id]
        has_gone = self.gone and not any(process.is_tenant for process in own)
        if self.job.run and self.job.run.supervisors:  # a fixture's server, for the tests to come
            return False
        return bool(own) and (has_gone or self.joined.hello.leaves_children)

    @property
    def most_cards(self) -> int:
        """The most cards that one lease can have. A process can use only one slice, and no more."""
        return max(sum(not card.parent for card in self.order), min(len(self.order), 1))

    def is_tied_to(self, card: Card, count: int = 1) -> bool:
        """Whether its job began before the card was drained, and needs it for a lease of `count`."""
        if card not in self.job.began_on:
            return False
        if self.placement.pinned:
            return card in self.order[:count]
        return sum(not (other.drained_by or other.lost) for other in self.order) < count

    def may_start_on(self, card: Card, count: int) -> bool:
        """Whether no drain keeps a lease of `count` cards off this one."""
        return not card.drained_by or self.is_tied_to(card, count)

    def has_residents(self) -> bool:
        return any(h.use.resident_bytes or h.floor_bytes for h in self.holdings.values())

    def holds_memory(self) -> bool:
        """Whether it, or its job's controller, keeps memory on a card until it has finished."""
        return any(tenant.has_residents() for tenant in (self, *self.job.supervisors))

    def is_long_idle(self, now: float) -> bool:
        is_quiet = not (self.lease or self.request or self.growths)
        return is_quiet and now - self.idle_since > LONG_IDLE_SECONDS

    def is_between_tests(self, now: float) -> bool:
        is_recent = now - self.released_at < BETWEEN_TESTS_SECONDS
        return is_recent and not (self.gone or self.request or self.lease)

    def other_workers(self) -> list[Tenant]:
        """The other workers of the job, which could take this one's tests."""
        return [other for other in self.job.workers if other is not self and not other.retiring]

    def possibly_used_cards(self) -> list[Card]:
        """The cards that a run may have used: with no lease and no context, the first."""
        return [holding.card for holding in self.holdings.values()] or list(self.order[:1])


@dataclass(slots=True)
class State:
    rules: Rules
    frozen_until: float = -math.inf  # after a restart, while waiters come back
    job_ended_at: float = -math.inf  # when a job last ended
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
