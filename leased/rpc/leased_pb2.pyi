from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Call(_message.Message):
    __slots__ = ("hello", "plan", "acquire", "measure", "release", "status", "sizes", "import_sizes", "forget", "report", "drain", "cancel")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    ACQUIRE_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    IMPORT_SIZES_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    hello: HelloCall
    plan: PlanCall
    acquire: AcquireCall
    measure: MeasureCall
    release: ReleaseCall
    status: StatusCall
    sizes: SizesCall
    import_sizes: ImportCall
    forget: ForgetCall
    report: ReportCall
    drain: DrainCall
    cancel: CancelCall
    def __init__(self, hello: _Optional[_Union[HelloCall, _Mapping]] = ..., plan: _Optional[_Union[PlanCall, _Mapping]] = ..., acquire: _Optional[_Union[AcquireCall, _Mapping]] = ..., measure: _Optional[_Union[MeasureCall, _Mapping]] = ..., release: _Optional[_Union[ReleaseCall, _Mapping]] = ..., status: _Optional[_Union[StatusCall, _Mapping]] = ..., sizes: _Optional[_Union[SizesCall, _Mapping]] = ..., import_sizes: _Optional[_Union[ImportCall, _Mapping]] = ..., forget: _Optional[_Union[ForgetCall, _Mapping]] = ..., report: _Optional[_Union[ReportCall, _Mapping]] = ..., drain: _Optional[_Union[DrainCall, _Mapping]] = ..., cancel: _Optional[_Union[CancelCall, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("error", "done", "welcome", "waiting", "shed", "grant", "refusal", "usage", "status", "sizes", "report", "holder")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    SHED_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    error: Error
    done: Done
    welcome: Welcome
    waiting: Waiting
    shed: Shed
    grant: Grant
    refusal: Refusal
    usage: Usage
    status: Status
    sizes: Sizes
    report: Report
    holder: Holder
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., shed: _Optional[_Union[Shed, _Mapping]] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., sizes: _Optional[_Union[Sizes, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., holder: _Optional[_Union[Holder, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class HelloCall(_message.Message):
    __slots__ = ("observer", "key", "project", "job_id", "job_name", "priority", "cards", "default", "parent", "supervisor", "heir")
    OBSERVER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    JOB_NAME_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    SUPERVISOR_FIELD_NUMBER: _ClassVar[int]
    HEIR_FIELD_NUMBER: _ClassVar[int]
    observer: bool
    key: str
    project: str
    job_id: str
    job_name: str
    priority: int
    cards: _containers.RepeatedScalarFieldContainer[str]
    default: Demand
    parent: int
    supervisor: bool
    heir: bool
    def __init__(self, observer: bool = ..., key: _Optional[str] = ..., project: _Optional[str] = ..., job_id: _Optional[str] = ..., job_name: _Optional[str] = ..., priority: _Optional[int] = ..., cards: _Optional[_Iterable[str]] = ..., default: _Optional[_Union[Demand, _Mapping]] = ..., parent: _Optional[int] = ..., supervisor: bool = ..., heir: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("version", "token", "tenant", "order", "cards", "simulated", "shared", "sees_caller")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    SIMULATED_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SEES_CALLER_FIELD_NUMBER: _ClassVar[int]
    version: str
    token: str
    tenant: int
    order: _containers.RepeatedScalarFieldContainer[str]
    cards: _containers.RepeatedCompositeFieldContainer[Card]
    simulated: bool
    shared: Grant
    sees_caller: bool
    def __init__(self, version: _Optional[str] = ..., token: _Optional[str] = ..., tenant: _Optional[int] = ..., order: _Optional[_Iterable[str]] = ..., cards: _Optional[_Iterable[_Union[Card, _Mapping]]] = ..., simulated: bool = ..., shared: _Optional[_Union[Grant, _Mapping]] = ..., sees_caller: bool = ...) -> None: ...

class Demand(_message.Message):
    __slots__ = ("memory_bytes", "memory_fraction", "count", "exclusive", "all_cards", "alone")
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FRACTION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    ALL_CARDS_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    memory_bytes: int
    memory_fraction: float
    count: int
    exclusive: bool
    all_cards: bool
    alone: bool
    def __init__(self, memory_bytes: _Optional[int] = ..., memory_fraction: _Optional[float] = ..., count: _Optional[int] = ..., exclusive: bool = ..., all_cards: bool = ..., alone: bool = ...) -> None: ...

class PlanCall(_message.Message):
    __slots__ = ("batches", "first", "last", "dispatch", "keep_order")
    class Batch(_message.Message):
        __slots__ = ("demand", "fixtures", "names", "indexes")
        DEMAND_FIELD_NUMBER: _ClassVar[int]
        FIXTURES_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        INDEXES_FIELD_NUMBER: _ClassVar[int]
        demand: Demand
        fixtures: _containers.RepeatedScalarFieldContainer[str]
        names: _containers.RepeatedScalarFieldContainer[str]
        indexes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, demand: _Optional[_Union[Demand, _Mapping]] = ..., fixtures: _Optional[_Iterable[str]] = ..., names: _Optional[_Iterable[str]] = ..., indexes: _Optional[_Iterable[int]] = ...) -> None: ...
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    DISPATCH_FIELD_NUMBER: _ClassVar[int]
    KEEP_ORDER_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.RepeatedCompositeFieldContainer[PlanCall.Batch]
    first: bool
    last: bool
    dispatch: bool
    keep_order: bool
    def __init__(self, batches: _Optional[_Iterable[_Union[PlanCall.Batch, _Mapping]]] = ..., first: bool = ..., last: bool = ..., dispatch: bool = ..., keep_order: bool = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("card", "context", "allocator_bytes", "cache_bytes", "peak_bytes")
    CARD_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    card: str
    context: bool
    allocator_bytes: int
    cache_bytes: int
    peak_bytes: int
    def __init__(self, card: _Optional[str] = ..., context: bool = ..., allocator_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ...) -> None: ...

class Fixture(_message.Message):
    __slots__ = ("name", "bytes", "costly")
    class BytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    COSTLY_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes: _containers.ScalarMap[str, int]
    costly: bool
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[_Mapping[str, int]] = ..., costly: bool = ...) -> None: ...

class AcquireCall(_message.Message):
    __slots__ = ("sequence", "name", "demand", "timeout_seconds", "waited_seconds", "pinned_order", "held", "live", "fixtures", "capped", "from_plan", "startup", "sheds", "shed", "previous")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEMAND_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PINNED_ORDER_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    FIXTURES_FIELD_NUMBER: _ClassVar[int]
    CAPPED_FIELD_NUMBER: _ClassVar[int]
    FROM_PLAN_FIELD_NUMBER: _ClassVar[int]
    STARTUP_FIELD_NUMBER: _ClassVar[int]
    SHEDS_FIELD_NUMBER: _ClassVar[int]
    SHED_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    name: str
    demand: Demand
    timeout_seconds: float
    waited_seconds: float
    pinned_order: _containers.RepeatedScalarFieldContainer[str]
    held: _containers.RepeatedCompositeFieldContainer[Held]
    live: _containers.RepeatedCompositeFieldContainer[Fixture]
    fixtures: _containers.RepeatedScalarFieldContainer[str]
    capped: bool
    from_plan: bool
    startup: bool
    sheds: bool
    shed: int
    previous: ReleaseCall
    def __init__(self, sequence: _Optional[int] = ..., name: _Optional[str] = ..., demand: _Optional[_Union[Demand, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., waited_seconds: _Optional[float] = ..., pinned_order: _Optional[_Iterable[str]] = ..., held: _Optional[_Iterable[_Union[Held, _Mapping]]] = ..., live: _Optional[_Iterable[_Union[Fixture, _Mapping]]] = ..., fixtures: _Optional[_Iterable[str]] = ..., capped: bool = ..., from_plan: bool = ..., startup: bool = ..., sheds: bool = ..., shed: _Optional[int] = ..., previous: _Optional[_Union[ReleaseCall, _Mapping]] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class Shed(_message.Message):
    __slots__ = ("level",)
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    level: int
    def __init__(self, level: _Optional[int] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("lease", "cards", "order", "memory_bytes", "exclusive", "alone", "source", "port", "environment", "index")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    lease: int
    cards: _containers.RepeatedScalarFieldContainer[str]
    order: _containers.RepeatedScalarFieldContainer[str]
    memory_bytes: int
    exclusive: bool
    alone: bool
    source: str
    port: int
    environment: _containers.ScalarMap[str, str]
    index: int
    def __init__(self, lease: _Optional[int] = ..., cards: _Optional[_Iterable[str]] = ..., order: _Optional[_Iterable[str]] = ..., memory_bytes: _Optional[int] = ..., exclusive: bool = ..., alone: bool = ..., source: _Optional[str] = ..., port: _Optional[int] = ..., environment: _Optional[_Mapping[str, str]] = ..., index: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("cause", "message", "index")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    cause: str
    message: str
    index: int
    def __init__(self, cause: _Optional[str] = ..., message: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("held", "idle", "children", "allocator", "fixture_bytes")
    HELD_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_FIELD_NUMBER: _ClassVar[int]
    FIXTURE_BYTES_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedCompositeFieldContainer[Held]
    idle: bool
    children: bool
    allocator: bool
    fixture_bytes: int
    def __init__(self, held: _Optional[_Iterable[_Union[Held, _Mapping]]] = ..., idle: bool = ..., children: bool = ..., allocator: bool = ..., fixture_bytes: _Optional[int] = ...) -> None: ...

class MeasureCall(_message.Message):
    __slots__ = ("activity",)
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    activity: Activity
    def __init__(self, activity: _Optional[_Union[Activity, _Mapping]] = ...) -> None: ...

class ReleaseCall(_message.Message):
    __slots__ = ("lease", "outcome", "activity", "forget")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    lease: int
    outcome: str
    activity: Activity
    forget: bool
    def __init__(self, lease: _Optional[int] = ..., outcome: _Optional[str] = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., forget: bool = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("peak_bytes", "count", "allocator_only", "overrun", "other_bytes")
    class OtherBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_ONLY_FIELD_NUMBER: _ClassVar[int]
    OVERRUN_FIELD_NUMBER: _ClassVar[int]
    OTHER_BYTES_FIELD_NUMBER: _ClassVar[int]
    peak_bytes: int
    count: int
    allocator_only: bool
    overrun: str
    other_bytes: _containers.ScalarMap[str, int]
    def __init__(self, peak_bytes: _Optional[int] = ..., count: _Optional[int] = ..., allocator_only: bool = ..., overrun: _Optional[str] = ..., other_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class StatusCall(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Card(_message.Message):
    __slots__ = ("uuid", "index", "name", "state", "note", "capacity_bytes", "used_bytes", "leased_bytes", "resident_bytes", "outside_bytes", "free_bytes", "holders", "outside", "names_processes")
    UUID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTSIDE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    OUTSIDE_FIELD_NUMBER: _ClassVar[int]
    NAMES_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    index: int
    name: str
    state: str
    note: str
    capacity_bytes: int
    used_bytes: int
    leased_bytes: int
    resident_bytes: int
    outside_bytes: int
    free_bytes: int
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    outside: _containers.RepeatedCompositeFieldContainer[Process]
    names_processes: bool
    def __init__(self, uuid: _Optional[str] = ..., index: _Optional[int] = ..., name: _Optional[str] = ..., state: _Optional[str] = ..., note: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., leased_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., outside_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ..., outside: _Optional[_Iterable[_Union[Process, _Mapping]]] = ..., names_processes: bool = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("pid", "command", "used_bytes")
    PID_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    pid: int
    command: str
    used_bytes: int
    def __init__(self, pid: _Optional[int] = ..., command: _Optional[str] = ..., used_bytes: _Optional[int] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("id", "state", "user", "pid", "project", "job", "name", "memory_bytes", "charged_bytes", "used_bytes", "held_seconds", "usual_seconds", "exclusive", "overrun", "processes", "start_ticks")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHARGED_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    USUAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    OVERRUN_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    START_TICKS_FIELD_NUMBER: _ClassVar[int]
    id: int
    state: str
    user: str
    pid: int
    project: str
    job: str
    name: str
    memory_bytes: int
    charged_bytes: int
    used_bytes: int
    held_seconds: float
    usual_seconds: float
    exclusive: bool
    overrun: bool
    processes: _containers.RepeatedCompositeFieldContainer[Process]
    start_ticks: int
    def __init__(self, id: _Optional[int] = ..., state: _Optional[str] = ..., user: _Optional[str] = ..., pid: _Optional[int] = ..., project: _Optional[str] = ..., job: _Optional[str] = ..., name: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., charged_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., held_seconds: _Optional[float] = ..., usual_seconds: _Optional[float] = ..., exclusive: bool = ..., overrun: bool = ..., processes: _Optional[_Iterable[_Union[Process, _Mapping]]] = ..., start_ticks: _Optional[int] = ...) -> None: ...

class Waiter(_message.Message):
    __slots__ = ("id", "user", "pid", "project", "job", "name", "memory_bytes", "count", "exclusive", "priority", "waited_seconds", "reason", "expected_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIVE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    user: str
    pid: int
    project: str
    job: str
    name: str
    memory_bytes: int
    count: int
    exclusive: bool
    priority: int
    waited_seconds: float
    reason: str
    expected_seconds: float
    def __init__(self, id: _Optional[int] = ..., user: _Optional[str] = ..., pid: _Optional[int] = ..., project: _Optional[str] = ..., job: _Optional[str] = ..., name: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., count: _Optional[int] = ..., exclusive: bool = ..., priority: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., reason: _Optional[str] = ..., expected_seconds: _Optional[float] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("version", "simulated", "cards", "waiting", "problems")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SIMULATED_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    version: str
    simulated: bool
    cards: _containers.RepeatedCompositeFieldContainer[Card]
    waiting: _containers.RepeatedCompositeFieldContainer[Waiter]
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[str] = ..., simulated: bool = ..., cards: _Optional[_Iterable[_Union[Card, _Mapping]]] = ..., waiting: _Optional[_Iterable[_Union[Waiter, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ...) -> None: ...

class SizesCall(_message.Message):
    __slots__ = ("user", "project")
    USER_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    user: str
    project: str
    def __init__(self, user: _Optional[str] = ..., project: _Optional[str] = ...) -> None: ...

class LearnedSize(_message.Message):
    __slots__ = ("project", "name", "peak_bytes", "counts", "seconds", "fixture_bytes", "allocator_only")
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIXTURE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_ONLY_FIELD_NUMBER: _ClassVar[int]
    project: str
    name: str
    peak_bytes: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    seconds: float
    fixture_bytes: int
    allocator_only: bool
    def __init__(self, project: _Optional[str] = ..., name: _Optional[str] = ..., peak_bytes: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., seconds: _Optional[float] = ..., fixture_bytes: _Optional[int] = ..., allocator_only: bool = ...) -> None: ...

class Sizes(_message.Message):
    __slots__ = ("sizes", "more")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedCompositeFieldContainer[LearnedSize]
    more: bool
    def __init__(self, sizes: _Optional[_Iterable[_Union[LearnedSize, _Mapping]]] = ..., more: bool = ...) -> None: ...

class ImportCall(_message.Message):
    __slots__ = ("user", "sizes", "more")
    USER_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    user: str
    sizes: _containers.RepeatedCompositeFieldContainer[LearnedSize]
    more: bool
    def __init__(self, user: _Optional[str] = ..., sizes: _Optional[_Iterable[_Union[LearnedSize, _Mapping]]] = ..., more: bool = ...) -> None: ...

class ForgetCall(_message.Message):
    __slots__ = ("user", "project", "pattern")
    USER_FIELD_NUMBER: _ClassVar[int]
    PROJECT_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    user: str
    project: str
    pattern: str
    def __init__(self, user: _Optional[str] = ..., project: _Optional[str] = ..., pattern: _Optional[str] = ...) -> None: ...

class DrainCall(_message.Message):
    __slots__ = ("card", "resume")
    CARD_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    card: str
    resume: bool
    def __init__(self, card: _Optional[str] = ..., resume: bool = ...) -> None: ...

class CancelCall(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class ReportCall(_message.Message):
    __slots__ = ("since_seconds", "timeline")
    SINCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    since_seconds: float
    timeline: bool
    def __init__(self, since_seconds: _Optional[float] = ..., timeline: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("start", "end", "requests", "projects", "jobs", "cards", "largest", "oversized", "overruns")
    class Group(_message.Message):
        __slots__ = ("name", "multi_gpu", "requests", "passed", "failed", "refused", "success_rate", "wait_median_seconds", "wait_p95_seconds")
        NAME_FIELD_NUMBER: _ClassVar[int]
        MULTI_GPU_FIELD_NUMBER: _ClassVar[int]
        REQUESTS_FIELD_NUMBER: _ClassVar[int]
        PASSED_FIELD_NUMBER: _ClassVar[int]
        FAILED_FIELD_NUMBER: _ClassVar[int]
        REFUSED_FIELD_NUMBER: _ClassVar[int]
        SUCCESS_RATE_FIELD_NUMBER: _ClassVar[int]
        WAIT_MEDIAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
        WAIT_P95_SECONDS_FIELD_NUMBER: _ClassVar[int]
        name: str
        multi_gpu: bool
        requests: int
        passed: int
        failed: int
        refused: int
        success_rate: float
        wait_median_seconds: float
        wait_p95_seconds: float
        def __init__(self, name: _Optional[str] = ..., multi_gpu: bool = ..., requests: _Optional[int] = ..., passed: _Optional[int] = ..., failed: _Optional[int] = ..., refused: _Optional[int] = ..., success_rate: _Optional[float] = ..., wait_median_seconds: _Optional[float] = ..., wait_p95_seconds: _Optional[float] = ...) -> None: ...
    class Block(_message.Message):
        __slots__ = ("start", "seconds", "memory_bytes", "name", "job", "outcome", "merged")
        START_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        JOB_FIELD_NUMBER: _ClassVar[int]
        OUTCOME_FIELD_NUMBER: _ClassVar[int]
        MERGED_FIELD_NUMBER: _ClassVar[int]
        start: float
        seconds: float
        memory_bytes: int
        name: str
        job: str
        outcome: str
        merged: int
        def __init__(self, start: _Optional[float] = ..., seconds: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., name: _Optional[str] = ..., job: _Optional[str] = ..., outcome: _Optional[str] = ..., merged: _Optional[int] = ...) -> None: ...
    class CardUse(_message.Message):
        __slots__ = ("index", "name", "capacity_bytes", "leased_share", "used_share", "blocks")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        LEASED_SHARE_FIELD_NUMBER: _ClassVar[int]
        USED_SHARE_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        index: int
        name: str
        capacity_bytes: int
        leased_share: float
        used_share: float
        blocks: _containers.RepeatedCompositeFieldContainer[Report.Block]
        def __init__(self, index: _Optional[int] = ..., name: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., leased_share: _Optional[float] = ..., used_share: _Optional[float] = ..., blocks: _Optional[_Iterable[_Union[Report.Block, _Mapping]]] = ...) -> None: ...
    class Test(_message.Message):
        __slots__ = ("project", "name", "memory_bytes", "peak_bytes", "runs")
        PROJECT_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
        RUNS_FIELD_NUMBER: _ClassVar[int]
        project: str
        name: str
        memory_bytes: int
        peak_bytes: int
        runs: int
        def __init__(self, project: _Optional[str] = ..., name: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., runs: _Optional[int] = ...) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROJECTS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    OVERSIZED_FIELD_NUMBER: _ClassVar[int]
    OVERRUNS_FIELD_NUMBER: _ClassVar[int]
    start: float
    end: float
    requests: int
    projects: _containers.RepeatedCompositeFieldContainer[Report.Group]
    jobs: _containers.RepeatedCompositeFieldContainer[Report.Group]
    cards: _containers.RepeatedCompositeFieldContainer[Report.CardUse]
    largest: _containers.RepeatedCompositeFieldContainer[Report.Test]
    oversized: _containers.RepeatedCompositeFieldContainer[Report.Test]
    overruns: _containers.RepeatedCompositeFieldContainer[Report.Test]
    def __init__(self, start: _Optional[float] = ..., end: _Optional[float] = ..., requests: _Optional[int] = ..., projects: _Optional[_Iterable[_Union[Report.Group, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[Report.Group, _Mapping]]] = ..., cards: _Optional[_Iterable[_Union[Report.CardUse, _Mapping]]] = ..., largest: _Optional[_Iterable[_Union[Report.Test, _Mapping]]] = ..., oversized: _Optional[_Iterable[_Union[Report.Test, _Mapping]]] = ..., overruns: _Optional[_Iterable[_Union[Report.Test, _Mapping]]] = ...) -> None: ...
