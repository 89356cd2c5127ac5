"""A wait or a refusal in words, with the holders' names."""

from collections.abc import Iterator

from leased.core import ledger, placement
from leased.core.needs import Need, Option, title
from leased.core.state import FRESH_SECONDS, Blocked, Card, Holding, Request, State, Tenant
from leased.terms import PRIORITIES
from leased.text import plural
from leased.units import format_duration, format_size

HOLDERS_NAMED = 6


def who(tenant: Tenant) -> str:
    return f"{tenant.job.name} ({tenant.joined.user}, pid {tenant.joined.pid})"


def wish(need: Need) -> str:
    cards = plural(need.count, "card")
    if need.port_turn and not need.count:
        return "its turn"
    if need.grows_on:
        return f"room to grow to {need.size}" + (f" on {cards}" if need.count > 1 else "")
    if need.alone:
        return f"{cards} free of other jobs"
    if need.exclusive:
        return f"{cards} to itself" + (f" with {need.size}" if any(need.size) else "")
    if not any(need.size):
        return f"a context on {cards}"
    return f"{cards} with {need.size}" + (" each" if need.count > 1 else "")


def waited(state: State, request: Request, now: float, verb: str = "has waited") -> str:
    elapsed = format_duration(now - request.arrived_at)
    if not request.options:
        return f"A worker {verb} {elapsed} for {request.blocked.value}."
    test, need = request.options[0]
    opening = f"{title(test.name)} {verb} {elapsed} for {wish(need)}"
    return f"{opening}. It needs {cause(state, request, now)}.\n{cards(state, request, now)}"


def cause(state: State, request: Request, now: float) -> str:
    text, tenant = request.blocked.value, request.tenant
    if request.blocked in (Blocked.SAMPLE, Blocked.SHEDDING, Blocked.PLAN, Blocked.ADMISSION):
        return text
    if limit := _limit(state, tenant, request.blocked):
        return f"{text} ({limit})"
    test, need = request.options[0]
    possible = placement.candidates(tenant, need)
    holdings = [h for card in possible for h in card.holdings.values()]
    overdue = [
        (h.charged_bytes, h.lease, h.tenant)
        for h in holdings
        if h.lease and h.lease.is_overdue(now)
    ]
    if overdue and request.blocked is Blocked.OVERDUE:
        _, lease, holder = max(overdue, key=lambda entry: entry[0])
        age = format_duration(now - lease.granted_at)
        text = (
            f"overdue lease {lease.id} to end, held for {age} by {who(holder)} {title(lease.name)}"
        )
    if tenant.placement.pinned and need.count == 1 and not request.growth:
        for card in tenant.order[1:]:
            room, wanted = (
                ledger.room_on(state, card),
                ledger.wanted_bytes(state, tenant, card, test, need),
            )
            if not (room.leases or card.lost or card.drained_by) and wanted <= room.free_bytes:
                tie = f"its process is tied to card {tenant.order[0].label}"
                return f"{text}; card {card.label} is idle, but {tie}"
    return text


def deadlocked(state: State, request: Request, now: float) -> str:
    test, need = request.options[0]
    return (
        f"{title(test.name)} needs {wish(need)}, but the jobs that hold the memory wait too, "
        f"and none can free more.\n{cards(state, request, now)}\n"
        "Declare the sizes of the largest tests, so that fewer jobs start at once, "
        "or run fewer workers."
    )


def _limit(state: State, tenant: Tenant, blocked: Blocked) -> str:
    if blocked is Blocked.CARD_LIMIT:
        return f"this host's max_leases_per_card is {state.rules.limits.max_leases}"
    if blocked is Blocked.USER_LIMIT:
        size = format_size(tenant.job.user.limits.max_bytes)
        return f"this host's max_memory for {tenant.joined.user} is {size}"
    return ""


def limits_met(state: State, request: Request, option: Option) -> Iterator[str]:
    tenant, (test, need) = request.tenant, option
    for blocked in (Blocked.CARD_LIMIT, Blocked.USER_LIMIT):
        if blocked in request.has_met:
            yield f"this job has waited because {_limit(state, tenant, blocked)}."
    if tenant.priority < tenant.joined.hello.priority:
        word = next(word for word, level in PRIORITIES.items() if level == tenant.priority)
        yield f"this job has {word} priority, which is this host's max_priority for {tenant.joined.user}."
    default = None if tenant.joined.hello.default else tenant.default
    if default and need.source == "default" and test.kind.is_work and test.demand.count != 0:
        gets = "every card" if default.all_cards else wish(need) if need.count else "no lease"
        yield f"a test never seen has had this host's default: {gets}."


def cancelled(request: Request, by: str, reason: str) -> str:
    name = title(request.options[0][0].name) if request.options else "The request"
    return f"{name} was cancelled by {by} while it waited{f': {reason}' if reason else '.'}"


def ended_for(state: State, holding: Holding, waiter: Request, now: float) -> str:
    limits, waits = state.rules.limits, f"{who(waiter.tenant)} waits for its room"
    if not (lease := holding.lease):
        size, most = (
            format_size(holding.charged_bytes),
            format_duration(limits.max_leftover_seconds),
        )
        return f"the job has left {size} behind, and {waits} beyond this host's max_leftover of {most}."
    held, most = map(format_duration, (now - lease.granted_at, limits.max_hold_seconds))
    return (
        f"{title(lease.name)} has held its lease for {held}, over this host's max_hold of {most}, "
        f"and {waits}. It is being ended."
    )


def too_big(tenant: Tenant, option: Option) -> str:
    test, need = option
    sizes = ", ".join(map(_size_of, tenant.order))
    return (
        f"{title(test.name)} needs {wish(need)}, and this job can use "
        f"{plural(len(tenant.order), 'card')} ({sizes}). Ask for less, or use a larger host."
    )


def _size_of(card: Card) -> str:
    size = "size unknown" if card.unmetered else format_size(card.capacity_bytes)
    return f"{size} as a MIG slice" if card.parent else size


def out_of_reach(tenant: Tenant, option: Option) -> str:
    test, need = option
    lost = [card for card in tenant.order if card.lost]
    if lost and lost[0].trouble:
        cause = f"card {lost[0].label} is out of service: {lost[0].trouble}"
    elif lost:
        labels = ", ".join(card.label for card in lost)
        cause = f"card {labels} is lost. See `leasectl doctor`, and run the job again"
    else:
        cause = (
            "its process started CUDA on a smaller card before that was known. "
            "The next run will start on a larger one"
        )
    return f"{title(test.name)} needs {wish(need)}, but {cause}."


def cards(state: State, request: Request, now: float) -> str:
    possible = placement.candidates(request.tenant, request.options[0][1])
    ordered = sorted(possible, key=lambda card: card.number)
    return "\n".join(f"  card {card.label}: {_card(state, card, now)}" for card in ordered)


def _card(state: State, card: Card, now: float) -> str:
    if card.drained_by and not card.holdings:
        return f"drained by {card.drained_by}"
    if now - card.use.sampled_at > FRESH_SECONDS:
        return "the driver does not answer"
    room = ledger.room_on(state, card)
    holdings = [h for h in card.holdings.values() if h.charged_bytes or h.lease]
    holdings.sort(key=lambda holding: -holding.charged_bytes)
    parts = [] if card.unmetered else [f"{format_size(max(room.free_bytes, 0))} free"]
    parts += [_holder(holding, now) for holding in holdings[:HOLDERS_NAMED]]
    if len(holdings) > HOLDERS_NAMED:
        parts.append(f"{len(holdings) - HOLDERS_NAMED} more")
    claimed = min(card.claim.charged_bytes, card.capacity_bytes)
    if claimed:
        parts.append(f"{format_size(claimed)} granted by other users' own daemons")
    if (
        outside := min(room.outside_bytes, card.capacity_bytes) - claimed
    ) > state.rules.headroom_bytes // 2:
        parts.append(f"{format_size(outside)} used outside any lease")
    return "; ".join(parts)


def _holder(holding: Holding, now: float) -> str:
    tenant, lease = holding.tenant, holding.lease
    size = format_size(holding.charged_bytes)
    if lease:
        note = " (overdue)" if lease.is_overdue(now) else ""
        age = format_duration(now - lease.granted_at) + (
            " (waits to grow)" if tenant.growths else note
        )
        return f"{size} held for {age} by {who(tenant)} {title(lease.name)}"
    return f"{size} {'left behind' if tenant.gone else 'kept'} by {who(tenant)}"
