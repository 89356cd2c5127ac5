"""Messages that explain a wait or a refusal, with the holders' names."""

from collections.abc import Iterator

from leased.core import ledger, placement
from leased.core.needs import Candidate, Need, title
from leased.core.state import FRESH_SECONDS, Blocked, Card, Holding, Request, State, Tenant
from leased.terms import PRIORITIES
from leased.text import plural
from leased.units import format_duration, format_size

HOLDERS_NAMED = 6  # on each card, so that a message stays one readable line for each


def who(tenant: Tenant) -> str:
    return f"{tenant.job.name} ({tenant.joined.user}, pid {tenant.joined.pid})"


def wanted_in_words(need: Need) -> str:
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
    """Say how long a request has waited, for what, and who holds its cards."""
    elapsed = format_duration(now - request.arrived_at)
    if not request.candidates:
        return f"A worker {verb} {elapsed} for {request.blocked.value}."
    test, need = request.candidates[0]
    opening = f"{title(test.name)} {verb} {elapsed} for {wanted_in_words(need)}"
    return f"{opening}. It needs {cause(state, request, now)}.\n{cards(state, request, now)}"


def cause(state: State, request: Request, now: float) -> str:
    """Name what a request waits for, as a phrase that follows "waits for"."""
    text, tenant = request.blocked.value, request.tenant
    if request.blocked in (Blocked.SAMPLE, Blocked.SHEDDING, Blocked.PLAN, Blocked.ADMISSION):
        return text
    if limit := _limit(state, tenant, request.blocked):
        return f"{text} ({limit})"
    test, need = request.candidates[0]
    holdings = (h for card in placement.wanted_cards(request) for h in card.holdings.values())
    overdue = [h for h in holdings if h.lease and h.lease.is_overdue(now)]
    largest = max(overdue, key=lambda holding: holding.charged_bytes, default=None)
    if largest and (lease := largest.lease) and request.blocked is Blocked.OVERDUE:
        age, holder = format_duration(now - lease.granted_at), who(largest.tenant)
        text = f"overdue lease {lease.id} to end, held for {age} by {holder} {title(lease.name)}"
    if tenant.placement.pinned and need.count == 1 and not request.growth:
        for card in tenant.order[1:]:
            room = ledger.room_on(state, card)
            fits = ledger.wanted_bytes(state, tenant, card, test, need) <= room.free_bytes
            if fits and not (room.leases or card.lost or card.drained_by):
                tie = f"its process is tied to card {tenant.order[0].label}"
                return f"{text}; card {card.label} is idle, but {tie}"
    return text


def deadlocked(state: State, request: Request, now: float) -> str:
    test, need = request.candidates[0]
    return (
        f"{title(test.name)} needs {wanted_in_words(need)}, but the jobs that hold the memory wait too, "
        f"and none can free more.\n{cards(state, request, now)}\n"
        "Declare the sizes of the largest tests, so that fewer jobs start at once, "
        "or run fewer workers."
    )


def _limit(state: State, tenant: Tenant, blocked: Blocked) -> str:
    """Name the host's limit that `blocked` stands for. Empty if it stands for none."""
    if blocked is Blocked.CARD_LIMIT:
        return f"this host's max_leases_per_card is {state.rules.limits.max_leases}"
    if blocked is Blocked.USER_LIMIT:
        size = format_size(tenant.job.user.limits.max_bytes)
        return f"this host's max_memory for {tenant.joined.user} is {size}"
    return ""


def limits_met(state: State, request: Request, candidate: Candidate) -> Iterator[str]:
    """Yield a notice for each of the host's limits and defaults that has affected a grant."""
    tenant, (test, need) = request.tenant, candidate
    for blocked in (Blocked.CARD_LIMIT, Blocked.USER_LIMIT):
        if blocked in request.has_met:
            yield f"this job has waited because {_limit(state, tenant, blocked)}."
    if tenant.priority < tenant.joined.hello.priority:
        name = next(name for name, level in PRIORITIES.items() if level == tenant.priority)
        yield f"this job has {name} priority, which is this host's max_priority for {tenant.joined.user}."
    default = None if tenant.joined.hello.default else tenant.default
    if default and need.source == "default" and test.kind.is_work and test.demand.count != 0:
        gets = wanted_in_words(need) if need.count else "no lease"
        gets = "every card" if default.all_cards else gets
        yield f"a test never seen has had this host's default: {gets}."


def cancelled(request: Request, by: str, reason: str) -> str:
    name = title(request.candidates[0][0].name) if request.candidates else "The request"
    return f"{name} was cancelled by {by} while it waited{f': {reason}' if reason else '.'}"


def ended_for(state: State, holding: Holding, waiter: Request, now: float) -> str:
    """Say why a holder is being ended for a waiter's sake."""
    limits, waits = state.rules.limits, f"{who(waiter.tenant)} waits for its room"
    if not (lease := holding.lease):
        size = format_size(holding.charged_bytes)
        most = format_duration(limits.max_leftover_seconds)
        return f"the job has left {size} behind, and {waits} beyond this host's max_leftover of {most}."
    held, most = map(format_duration, (now - lease.granted_at, limits.max_hold_seconds))
    return (
        f"{title(lease.name)} has held its lease for {held}, over this host's max_hold of {most}, "
        f"and {waits}. It is being ended."
    )


def too_big(tenant: Tenant, candidate: Candidate) -> str:
    test, need = candidate
    sizes = ", ".join(map(_size_of, tenant.order))
    return (
        f"{title(test.name)} needs {wanted_in_words(need)}, and this job can use "
        f"{plural(len(tenant.order), 'card')} ({sizes}). Ask for less, or use a larger host."
    )


def _size_of(card: Card) -> str:
    size = "size unknown" if card.unmetered else format_size(card.capacity_bytes)
    return f"{size} as a MIG slice" if card.parent else size


def out_of_reach(tenant: Tenant, candidate: Candidate) -> str:
    """Say why a tenant cannot use cards that the host has."""
    test, need = candidate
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
    return f"{title(test.name)} needs {wanted_in_words(need)}, but {cause}."


def cards(state: State, request: Request, now: float) -> str:
    """Describe each card that a request could use, one to a line."""
    ordered = sorted(placement.wanted_cards(request), key=lambda card: card.number)
    return "\n".join(f"  card {card.label}: {_card(state, card, now)}" for card in ordered)


def _card(state: State, card: Card, now: float) -> str:
    if card.drained_by and not card.holdings:
        return f"drained by {card.drained_by}"
    if now - card.use.sampled_at > FRESH_SECONDS:
        return "the driver does not answer"
    room = ledger.room_on(state, card)
    holdings = sorted(card.occupants(), key=lambda holding: -holding.charged_bytes)
    parts = [] if card.unmetered else [f"{format_size(max(room.free_bytes, 0))} free"]
    parts += [_holder(holding, now) for holding in holdings[:HOLDERS_NAMED]]
    if len(holdings) > HOLDERS_NAMED:
        parts.append(f"{len(holdings) - HOLDERS_NAMED} more")
    claimed = min(card.claim.charged_bytes, card.capacity_bytes)
    if claimed:
        parts.append(f"{format_size(claimed)} granted by other users' own daemons")
    outside = min(room.outside_bytes, card.capacity_bytes) - claimed
    if outside > state.rules.headroom_bytes // 2:  # less is noise, which the headroom absorbs
        parts.append(f"{format_size(outside)} used outside any lease")
    return "; ".join(parts)


def _holder(holding: Holding, now: float) -> str:
    tenant, lease = holding.tenant, holding.lease
    size = format_size(holding.charged_bytes)
    if lease:
        age = format_duration(now - lease.granted_at)
        if tenant.growths:
            age += " (waits to grow)"
        elif lease.is_overdue(now):
            age += " (overdue)"
        return f"{size} held for {age} by {who(tenant)} {title(lease.name)}"
    return f"{size} {'left behind' if tenant.gone else 'kept'} by {who(tenant)}"
