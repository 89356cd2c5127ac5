"""The scheduler's inputs (events) and outputs (actions). All are frozen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from leased.core.figures import Claim, Sample
from leased.core.lease import Lease
from leased.core.limits import Limits
from leased.core.needs import Test
from leased.core.records import Facts, Record
from leased.core.saved import Saved
from leased.protocol import (
    AcquireCall,
    Card,
    GoOnCall,
    GrowCall,
    HelloCall,
    MeasureCall,
    PlanCall,
    ReleaseCall,
    Reply,
)
from leased.terms import DEFAULT_CONTEXT_BYTES, DEFAULT_HEADROOM_BYTES
from leased.text import card_label


class Rules(NamedTuple):
    """The host's settings, which are fixed for the life of a machine."""

    headroom_bytes: int = DEFAULT_HEADROOM_BYTES
    multi_gpu_environment: Mapping[str, str] = {}
    simulated: bool = False  # the cards are imaginary, so nothing is measured or learned
    context_bytes: int = DEFAULT_CONTEXT_BYTES  # until a project has shown its own
    epoch: float = 0.0  # the Unix time at which the machine's clock read 0
    limits: Limits = Limits()


class CardFound(NamedTuple):
    """A card or a MIG slice, as the driver describes it."""

    uuid: str
    number: int  # as in nvidia-smi
    name: str
    capacity_bytes: int
    unmetered: str = ""  # why NVML gives no memory figures, if it gives none
    workspace_bytes: int = 0  # what cuBLAS may add to a process during any test
    least_context_bytes: int = 0  # what any context here may grow to, whatever it has shown so far
    distances: Mapping[str, int] = {}  # to other cards. The least is the closest
    # For a MIG slice, `number` is its card's:
    slice: int | None = None
    parent: str = ""
    other_uuids: Sequence[str] = ()

    @classmethod
    def shown_as(cls, card: Card) -> "CardFound":
        """The card that a status describes, as far as that says."""
        return cls(
            uuid=card.uuid,
            number=card.index,
            name=card.name,
            capacity_bytes=card.capacity_bytes,
            slice=card.slice,
            parent=card.parent,
            other_uuids=card.other_uuids,
        )

    @property
    def label(self) -> str:
        return card_label(self.number, self.slice)

    @property
    def place(self) -> str:
        """The key that it is stored under. A slice's UUID ends with a repartition or a reboot."""
        return self.uuid if self.slice is None else f"{self.parent}:{self.slice}"


class CardRemoved(NamedTuple):
    """A repartition has removed a card or a slice."""

    card: str


class Recovered(NamedTuple):
    """A card that was out of service may work again."""

    card: str
    by_operator: bool = False  # an operator has resumed it, which overrules the driver


class CardLost(NamedTuple):
    card: str


class Claimed(NamedTuple):
    """Other users' daemons have changed what they have granted on a card."""

    card: str
    claim: Claim


class Drained(NamedTuple):
    card: str
    by: str  # empty to resume


class Joined(NamedTuple):
    """A tenant has said hello, for the first time or again."""

    tenant: int
    hello: HelloCall
    facts: Facts = Facts()  # as stored for its project
    uid: int = 0
    user: str = ""
    pid: int = 0
    start_ticks: int = 0
    origin: int = 0  # these two stand for its CI run and its job in the history
    job_number: int = 0


class Adopted(NamedTuple):
    """After a restart, restore what an earlier daemon saved of a tenant that has joined again."""

    tenant: int
    saved: Saved


class Left(NamedTuple):
    tenant: int


class SizesRead(NamedTuple):
    """A project's sizes have been read from the database. A name with no size maps to None."""

    uid: int
    project: str
    records: Mapping[str, Record | None]
    facts: Facts | None = None


class FileSizesSent(NamedTuple):
    """A job has sent sizes from its repository's file."""

    tenant: int
    records: Mapping[str, Record]


class Planned(NamedTuple):
    """A job has sent one part of its list of tests."""

    tenant: int
    tests: Sequence[Test]
    call: PlanCall = PlanCall(first=True, last=True)  # without its batches


class Requested(NamedTuple):
    tenant: int
    id: int  # for the request, if it is new, and for its lease
    call: AcquireCall


class GrowthAsked(NamedTuple):
    tenant: int
    id: int  # for the request
    call: GrowCall


class Withdrawn(NamedTuple):
    """A caller no longer wants its request."""

    request: int


class CutShort(NamedTuple):
    """A lease's processes are about to be ended by force."""

    lease: int
    message: str


class Cancelled(NamedTuple):
    request: int
    by: str
    reason: str = ""


class Confirmed(NamedTuple):
    """A tenant has taken up a grant that it waited for."""

    tenant: int
    lease: int


class NextTestBegun(NamedTuple):
    """A tenant has begun its next test under the same lease."""

    tenant: int
    call: GoOnCall


class Measured(NamedTuple):
    """A tenant asks what its lease has used so far."""

    tenant: int
    call: MeasureCall


class Released(NamedTuple):
    tenant: int
    call: ReleaseCall


class Tick(NamedTuple):
    """Time has passed: check time limits, and look for deadlocks."""


Event = (
    CardFound | Sample | CardLost | CardRemoved | Recovered | Claimed | Drained | Joined | Adopted
    | Left | SizesRead | FileSizesSent | Planned | Requested | GrowthAsked | Withdrawn | Cancelled
    | CutShort | Confirmed | NextTestBegun | Measured | Released | Tick
)  # fmt: skip


class Tell(NamedTuple):
    """Send a reply to a tenant."""

    tenant: int
    reply: Reply
    growth: int = 0  # the request, if this answers one of the meter's on a connection of its own


class Granted(NamedTuple):
    lease: Lease


class Save(NamedTuple):
    tenant: int
    saved: Saved


class Learned(NamedTuple):
    """Store the project's facts, and this record if there is one."""

    uid: int
    project: str
    facts: Facts
    name: str = ""
    record: Record | None = None


class Owner(NamedTuple):
    """The job that some memory belongs to, as the history names it."""

    uid: int
    project: str
    job: str
    origin: int
    job_number: int


class Ended(NamedTuple):
    """A line for the history: a lease that has closed, or a request that was refused."""

    owner: Owner
    tenant: int
    priority: int
    name: str
    outcome: str
    ended_at: float
    waited_seconds: float
    wanted_cards: int
    memory_bytes: int
    cards: Sequence[str] = ()
    seconds: float = 0.0
    peak_bytes: int | None = None
    declared: bool = False
    overrun: bool = False
    exclusive: bool = False
    workers: int = 0  # if the daemon hands the job's tests to them


class Evict(NamedTuple):
    """End the tenant's processes, and tell its log why."""

    tenant: int
    text: str
    id: int  # of its lease, or its own if it is a finished job's leftover


class Log(NamedTuple):
    text: str


class SampleSoon(NamedTuple):
    """Sample these cards without waiting for the next poll."""

    cards: Sequence[str]
    listed: bool = False  # with their processes, since the total alone will not do


Action = Tell | Granted | Save | Learned | Ended | Evict | Log | SampleSoon
