"""Every message, typed, for both ends. `make proto` generates this from proto/, which explains them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from leased.structs import Message


class Error(Message):
    kind: str = ""
    message: str = ""


class Done(Message):
    count: int = 0


class HelloCall(Message):
    observer: bool = False
    key: str = ""
    project: str = ""
    job_id: str = ""
    job_name: str = ""
    priority: int = 0
    cards: Sequence[str] = ()
    default: Demand | None = None
    parent: int = 0
    supervisor: bool = False
    worker: int | None = None
    ranks: int = 0
    origin: Origin | None = None
    protocol: int = 0
    metered: bool = False
    fallback: str = ""
    meter_folder: str = ""
    joins_as: str = ""
    leaves_children: bool = False
    interrupt_signal: int = 0
    writes_sizes: bool = False
    may_use_any: bool = False
    is_command: bool = False


class Origin(Message):
    run_id: str = ""
    commit: str = ""
    branch: str = ""
    pull_request: str = ""
    link: str = ""


class SeedCall(Message):
    sizes: Sequence[LearnedSize] = ()


class Welcome(Message):
    version: str = ""
    token: str = ""
    tenant: int = 0
    order: Sequence[str] = ()
    cards: Sequence[Card] = ()
    simulated: bool = False
    shared: Grant | None = None
    sees_caller: bool = False
    picks_cards: bool = False
    protocol: int = 0
    lacks_cards: bool = False
    own_numbers: bool = False
    meter_folder: str = ""
    context_bytes: int = 0
    ram_bytes: int = 0
    cancellation: str = ""


class Demand(Message):
    memory_bytes: int | None = None
    memory_fraction: float | None = None
    count: int | None = None
    exclusive: bool = False
    all_cards: bool = False
    alone: bool = False
    or_rest: bool = False
    if_used: bool = False
    port_turn: int = 0


class PlanCallBatch(Message):
    demand: Demand | None = None
    fixtures: Sequence[str] = ()
    names: Sequence[str] = ()
    indexes: Sequence[int] = ()


class PlanCall(Message):
    batches: Sequence[PlanCallBatch] = ()
    first: bool = False
    last: bool = False
    dispatch: bool = False
    keep_order: bool = False


class Held(Message):
    card: str = ""
    context: bool = False
    counted_bytes: int = 0
    cache_bytes: int = 0
    peak_bytes: int = 0
    child_bytes: int = 0
    estimated_bytes: int = 0
    context_error: int = 0


class Fixture(Message):
    name: str = ""
    bytes: Mapping[str, int] = {}
    costly: bool = False


class AcquireCall(Message):
    sequence: int = 0
    name: str = ""
    demand: Demand | None = None
    timeout_seconds: float = 0.0
    waited_seconds: float = 0.0
    pinned_order: Sequence[str] = ()
    held: Sequence[Held] = ()
    live: Sequence[Fixture] = ()
    fixtures: Sequence[str] = ()
    repeats: bool = False
    from_plan: bool = False
    startup: bool = False
    sheds: bool = False
    shed: int = 0
    previous: ReleaseCall | None = None
    keeps: bool = False
    confirms: bool = False
    impatient_seconds: float = 0.0
    epoch: int = 0
    optional: bool = False
    serves: bool = False


class GrowCall(Message):
    key: str = ""
    epoch: int = 0
    held: Held | None = None
    wanted_bytes: int = 0
    timeout_ms: int = 0
    waited_ms: int = 0
    impatient_ms: int = 0
    repeats: bool = False


class Grown(Message):
    limit_bytes: int = 0
    epoch: int = 0


class Allowance(Message):
    card: str = ""
    epoch: int = 0
    limit_bytes: int = 0
    context_bytes: int = 0
    outside_bytes: int = 0


class Waiting(Message):
    message: str = ""


class Shed(Message):
    level: int = 0


class GrantNext(Message):
    name: str = ""
    index: int = 0
    demand: Demand | None = None
    no_card: bool = False
    memory_bytes: int = 0
    source: str = ""


class Grant(Message):
    lease: int = 0
    cards: Sequence[str] = ()
    order: Sequence[str] = ()
    memory_bytes: int = 0
    exclusive: bool = False
    alone: bool = False
    source: str = ""
    port: int = 0
    environment: Mapping[str, str] = {}
    index: int | None = None
    workspace_bytes: int = 0
    following: Sequence[GrantNext] = ()
    unconfirmed: bool = False
    notices: Sequence[str] = ()
    allowances: Sequence[Allowance] = ()


class ConfirmCall(Message):
    lease: int = 0


class GoOnCall(Message):
    previous: ReleaseCall | None = None
    name: str = ""


class Recall(Message):
    lease: int = 0


class Refusal(Message):
    cause: str = ""
    message: str = ""
    index: int | None = None


class Activity(Message):
    held: Sequence[Held] = ()
    idle: bool = False
    children: bool = False
    fixture_bytes: int = 0
    crowded_out: bool = False
    needs: str = ""
    picks_cards: bool | None = None
    pinned_order: Sequence[str] = ()
    epoch: int = 0
    goes_by_numbers: bool = False
    ram_bytes: int = 0


class MeasureCall(Message):
    activity: Activity | None = None


class ReleaseCall(Message):
    lease: int = 0
    outcome: str = ""
    activity: Activity | None = None
    forget: bool = False


class Usage(Message):
    peak_bytes: int | None = None
    count: int = 0
    overrun: str = ""
    data_bytes: Mapping[str, int] = {}
    alone: bool | None = None
    denial: Refusal | None = None
    other_jobs: bool = False
    was_full: bool = False
    size: LearnedSize | None = None


class StatusCall(Message):
    pass


class Card(Message):
    uuid: str = ""
    index: int = 0
    name: str = ""
    state: str = ""
    note: str = ""
    capacity_bytes: int = 0
    used_bytes: int = 0
    leased_bytes: int = 0
    resident_bytes: int = 0
    outside_bytes: int = 0
    free_bytes: int = 0
    holders: Sequence[Holder] = ()
    outside: Sequence[Process] = ()
    names_processes: bool = False
    slice: int | None = None
    parent: str = ""
    other_uuids: Sequence[str] = ()
    finishing: int = 0


class Process(Message):
    pid: int = 0
    command: str = ""
    used_bytes: int | None = None
    start_ticks: int = 0


class Holder(Message):
    id: int = 0
    state: str = ""
    user: str = ""
    pid: int = 0
    project: str = ""
    job: str = ""
    name: str = ""
    memory_bytes: int = 0
    charged_bytes: int = 0
    used_bytes: int | None = None
    held_seconds: float = 0.0
    usual_seconds: float | None = None
    exclusive: bool = False
    overrun: bool = False
    processes: Sequence[Process] = ()
    metered: bool = False
    fallback: str = ""
    interrupt_signal: int = 0
    began_ticks: int = 0


class Waiter(Message):
    id: int = 0
    user: str = ""
    pid: int = 0
    project: str = ""
    job: str = ""
    name: str = ""
    memory_bytes: int = 0
    count: int = 0
    exclusive: bool = False
    priority: int = 0
    waited_seconds: float = 0.0
    reason: str = ""
    expected_seconds: float | None = None
    grows: bool = False


class Status(Message):
    version: str = ""
    simulated: bool = False
    cards: Sequence[Card] = ()
    waiting: Sequence[Waiter] = ()
    problems: Sequence[str] = ()
    headroom_bytes: int = 0
    context_bytes: int = 0
    listing_share: float = 0.0


class SizesCall(Message):
    user: str = ""
    project: str = ""


class LearnedSize(Message):
    project: str = ""
    name: str = ""
    peak_bytes: Sequence[int] = ()
    counts: Sequence[int] = ()
    seconds: float | None = None
    fixture_bytes: int = 0
    allocator_only: bool = False
    pooled_bytes: int = 0
    served_bytes: int = 0
    total_bytes: int = 0
    leaves_bytes: int = 0
    needs: str = ""


class Sizes(Message):
    sizes: Sequence[LearnedSize] = ()
    more: bool = False


class ImportCall(Message):
    user: str = ""
    sizes: Sequence[LearnedSize] = ()
    more: bool = False
    replace: bool = False


class ForgetCall(Message):
    user: str = ""
    project: str = ""
    pattern: str = ""


class DrainCall(Message):
    card: str = ""
    resume: bool = False


class CancelCall(Message):
    id: int = 0
    reason: str = ""


class ReportCall(Message):
    since_seconds: float = 0.0
    timeline: bool = False
    run_id: str = ""
    what_if: str = ""
    own_growth: bool = False
    user: str = ""
    project: str = ""


class ReportGroup(Message):
    name: str = ""
    multi_gpu: bool = False
    requests: int = 0
    passed: int = 0
    failed: int = 0
    refused: int = 0
    success_rate: float | None = None
    wait_median_seconds: float = 0.0
    wait_p95_seconds: float = 0.0
    user: str = ""
    project: str = ""


class ReportBlock(Message):
    start: float = 0.0
    seconds: float = 0.0
    memory_bytes: int = 0
    name: str = ""
    job: str = ""
    outcome: str = ""
    merged: int = 0
    user: str = ""
    project: str = ""


class ReportCardUse(Message):
    index: int = 0
    name: str = ""
    capacity_bytes: int = 0
    leased_share: float = 0.0
    used_share: float | None = None
    blocks: Sequence[ReportBlock] = ()
    resident_share: float = 0.0
    outside_share: float = 0.0
    columns: Sequence[ReportColumn] = ()
    slice: int | None = None


class ReportColumn(Message):
    start: float = 0.0
    seconds: float = 0.0
    resident_bytes: int = 0
    outside_bytes: int = 0


class ReportAccount(Message):
    name: str = ""
    gib_hours: float = 0.0
    leased_gib_hours: float = 0.0
    resident_gib_hours: float = 0.0
    user: str = ""
    project: str = ""


class ReportRun(Message):
    origin: Origin | None = None
    start: float = 0.0
    end: float = 0.0
    requests: int = 0
    waited_seconds: float = 0.0
    leased_gib_hours: float = 0.0
    user: str = ""
    project: str = ""


class ReportRunJob(Message):
    name: str = ""
    seconds: float = 0.0
    processes: int = 0
    waited_seconds: float = 0.0
    leased_seconds: float = 0.0
    other_seconds: float = 0.0


class ReportRunWait(Message):
    job: str = ""
    name: str = ""
    waited_seconds: float = 0.0


class ReportRunHolder(Message):
    kind: str = ""
    user: str = ""
    job: str = ""
    run_id: str = ""
    name: str = ""
    waited_seconds: float = 0.0
    project: str = ""


class ReportRunDetail(Message):
    jobs: Sequence[ReportRunJob] = ()
    longest_waits: Sequence[ReportRunWait] = ()
    holders: Sequence[ReportRunHolder] = ()


class ReportGrowth(Message):
    project: str = ""
    name: str = ""
    before_bytes: int = 0
    after_bytes: int = 0
    commit: str = ""
    at: float = 0.0
    user: str = ""


class ReportTiming(Message):
    wait_median_seconds: float = 0.0
    wait_p95_seconds: float = 0.0
    waited_seconds: float = 0.0
    job_seconds: float | None = None
    refused: int = 0


class ReportForecast(Message):
    name: str = ""
    runs: int = 0
    recorded: ReportTiming | None = None
    replayed: ReportTiming | None = None
    forecast: ReportTiming | None = None
    user: str = ""
    project: str = ""


class ReportWhatIf(Message):
    cards: str = ""
    leases: int = 0
    left_out: int = 0
    overall: ReportForecast | None = None
    jobs: Sequence[ReportForecast] = ()


class ReportTest(Message):
    project: str = ""
    name: str = ""
    memory_bytes: int = 0
    peak_bytes: int = 0
    runs: int = 0
    user: str = ""


class Report(Message):
    start: float = 0.0
    end: float = 0.0
    requests: int = 0
    projects: Sequence[ReportGroup] = ()
    jobs: Sequence[ReportGroup] = ()
    cards: Sequence[ReportCardUse] = ()
    largest: Sequence[ReportTest] = ()
    oversized: Sequence[ReportTest] = ()
    overruns: Sequence[ReportTest] = ()
    user_accounts: Sequence[ReportAccount] = ()
    project_accounts: Sequence[ReportAccount] = ()
    job_accounts: Sequence[ReportAccount] = ()
    runs: Sequence[ReportRun] = ()
    grown: Sequence[ReportGrowth] = ()
    run: ReportRunDetail | None = None
    what_if: ReportWhatIf | None = None


Call = HelloCall | PlanCall | AcquireCall | MeasureCall | ReleaseCall | StatusCall | SizesCall | ImportCall | ForgetCall | ReportCall | DrainCall | CancelCall | ConfirmCall | GoOnCall | SeedCall | GrowCall
CALLS: dict[str, type[Call]] = {"hello": HelloCall, "plan": PlanCall, "acquire": AcquireCall, "measure": MeasureCall, "release": ReleaseCall, "status": StatusCall, "sizes": SizesCall, "import_sizes": ImportCall, "forget": ForgetCall, "report": ReportCall, "drain": DrainCall, "cancel": CancelCall, "confirm": ConfirmCall, "go_on": GoOnCall, "seed": SeedCall, "grow": GrowCall}

Reply = Error | Done | Welcome | Waiting | Shed | Grant | Refusal | Usage | Status | Sizes | Report | Holder | Recall | Grown
REPLIES: dict[str, type[Reply]] = {"error": Error, "done": Done, "welcome": Welcome, "waiting": Waiting, "shed": Shed, "grant": Grant, "refusal": Refusal, "usage": Usage, "status": Status, "sizes": Sizes, "report": Report, "holder": Holder, "recall": Recall, "grown": Grown}
FIELD_OF = {kind: field for table in (CALLS, REPLIES) for field, kind in table.items()}
