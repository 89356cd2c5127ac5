"""What happens to the scheduler, and what it asks the world to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from leased.core.model import Fixture, Held, Lease, Request, Tenant
from leased.core.needs import WHOLE_CARD, Demand, Need, Test
from leased.core.sizes import Project, Record
from leased.terms import Shed

Cause = Literal["too_big", "timeout", "deadlock", "card_lost", "cancelled", "plan_empty"]


@dataclass(slots=True)
class Joined:
    """A new tenant, or one that says hello again."""

    tenant: int
    project: Project
    user: str = ""
    pid: int = 0
    job_id: str = ""
    job_name: str = ""
    priority: int = 0
    cards: tuple[str, ...] = ()
    default: Demand = WHOLE_CARD
    supervisor: bool = False


@dataclass(slots=True)
class Adopted:
    """After a restart, what an earlier daemon knew of a tenant that has just joined again."""

    tenant: int
    memento: Mapping[str, object]


@dataclass(slots=True)
class Left:
    tenant: int


@dataclass(slots=True)
class Planned:
    tenant: int
    tests: list[Test]
    first: bool = True
    last: bool = True
    dispatch: bool = False
    keep_order: bool = False


@dataclass(slots=True)
class Requested:
    tenant: int
    test: Test | None
    sequence: int = 0
    timeout_seconds: float = 3600
    waited_seconds: float = 0
    pinned_order: tuple[str, ...] = ()
    held: Mapping[str, Held] = field(default_factory=dict)
    fixtures: tuple[Fixture, ...] = ()
    capped: bool = False
    sheds: bool = False
    shed: Shed = Shed.NOTHING


@dataclass(slots=True)
class Withdrawn:
    tenant: int


@dataclass(slots=True)
class Cancelled:
    request: int
    by: str


@dataclass(slots=True)
class Activity:
    """What the client saw while a lease ran. The defaults claim nothing."""

    held: Mapping[str, Held] = field(default_factory=dict)
    idle: bool = False
    children: bool = True
    allocator: bool = False
    fixture_bytes: int = 0


@dataclass(slots=True)
class Measuring:
    tenant: int
    activity: Activity


@dataclass(slots=True)
class Released:
    tenant: int
    outcome: str
    activity: Activity = field(default_factory=Activity)
    learn: bool = True
    answer: bool = True


@dataclass(frozen=True, slots=True)
class Use:
    total_bytes: int
    own_bytes: int


@dataclass(slots=True)
class Sampled:
    card: str
    began_at: float
    used_bytes: int
    listed_bytes: int  # by all the processes with a size, tenants or not
    by_tenant: Mapping[int, Use]
    spike_bytes: int = 0  # the most in use at any instant of the sampling


@dataclass(slots=True)
class CardLost:
    card: str


@dataclass(slots=True)
class Drained:
    card: str
    by: str  # empty to resume


@dataclass(slots=True)
class Tick:
    pass


Event = (
    Joined | Adopted | Left | Planned | Requested | Withdrawn | Cancelled | Measuring | Released
    | Sampled | CardLost | Drained | Tick
)  # fmt: skip


@dataclass(slots=True)
class Usage:
    peak_bytes: int | None = None
    count: int = 0
    allocator_only: bool = False
    overrun: str = ""
    other_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Grant:
    lease: Lease
    repeated: bool = False


@dataclass(slots=True)
class Refuse:
    request: Request
    cause: Cause
    message: str = ""
    test: Test | None = None
    need: Need | None = None


@dataclass(slots=True)
class AskToShed:
    tenant: Tenant
    level: Shed


@dataclass(slots=True)
class Answer:
    """To `Measuring` or `Released`."""

    tenant: Tenant
    usage: Usage


@dataclass(slots=True)
class Finished:
    lease: Lease
    outcome: str
    usage: Usage


@dataclass(slots=True)
class Learned:
    """Store the project's facts, and this record if there is one."""

    project: Project
    name: str = ""
    record: Record | None = None


@dataclass(slots=True)
class SampleSoon:
    cards: list[str]


Action = Grant | Refuse | AskToShed | Answer | Finished | Learned | SampleSoon
