"""What a lease really used: the meter's count, or more where the samples have shown more."""

from leased.core.figures import NOTHING_HELD, UNSEEN_SECONDS, Measurement
from leased.core.lease import Lease
from leased.core.state import Card, Holding, Tenant
from leased.protocol import Held
from leased.terms import TOLERANCE_BYTES
from leased.units import format_size


def cards_to_sample(tenant: Tenant, lease: Lease) -> list[str]:
    """The cards that have yet to show what the tenant held when it made its report."""
    if _was_idle(tenant, lease):
        return []
    unlisted = cards_to_list(tenant, lease)
    leased = (tenant.holdings[uuid].card for uuid in lease.cards)
    unsampled = [c.uuid for c in leased if not c.lost and c.use.sampled_at < lease.told_at]
    return list(dict.fromkeys([*unlisted, *unsampled]))


def cards_to_list(tenant: Tenant, lease: Lease) -> list[str]:
    """The cards that need a list of processes, since the tenant's count may not explain the total."""
    return [
        card.uuid
        for card in ([] if _was_idle(tenant, lease) else tenant.possibly_used_cards())
        if not card.lost and card.use.listed_at < lease.told_at
        if not is_explained(tenant, lease, card)
    ]


def is_explained(tenant: Tenant, lease: Lease, card: Card) -> bool:
    """Whether the meter's count says all that a list would."""
    record, holding = tenant.record(lease.name), tenant.holdings.get(card.uuid)
    if not tenant.is_metered or lease.activity.children or (record and not record.is_counted):
        return False
    if holding is None:
        return True
    use = holding.use
    if use.child_bytes or use.held.child_bytes or holding.uncounted_bytes:
        return False
    is_context_known = use.held.context == bool(use.context_bytes)
    return is_context_known and not _beyond_count(holding, lease)


def _was_idle(tenant: Tenant, lease: Lease) -> bool:
    """Whether the run used no card. Graphics work shows only in the samples, so they must agree."""
    return lease.activity.idle and not any(h.sampled_bytes for h in tenant.holdings.values())


def _sampled_bytes(holding: Holding, lease: Lease) -> int:
    """The test's own part of the most that NVML has shown."""
    use, tenant = holding.use, holding.tenant
    # One that died in its first lease never showed how much of its memory was context.
    context = use.context_bytes or (tenant.project.context_bytes if tenant.gone else 0)
    return max(holding.sampled_bytes - context - lease.kept_bytes(holding.card.uuid), 0)


def _reported(holding: Holding, lease: Lease) -> Held:
    """What the tenant held at the run's end. Beside a silent driver, it may have moved on since."""
    return next((h for h in lease.activity.held if h.card == holding.card.uuid), NOTHING_HELD)


def _beyond_count(holding: Holding, lease: Lease) -> bool:
    counted = _reported(holding, lease).peak_bytes
    return _sampled_bytes(holding, lease) > counted + _tolerance(holding.card)


def measure(tenant: Tenant, lease: Lease) -> Measurement:
    """Sum up what a lease has used, and judge how far those figures can be trusted."""
    peaks: dict[Card, int] = {}
    certain: dict[Card, int] = {}  # without the estimates for children's contexts
    is_counted = tenant.is_metered or _was_idle(tenant, lease)
    for uuid, holding in tenant.holdings.items():
        held, sampled = _reported(holding, lease), _sampled_bytes(holding, lease)
        peak = held.peak_bytes
        certain[holding.card] = max(peak - held.estimated_bytes, sampled)
        if _beyond_count(holding, lease):
            peak, is_counted = sampled, False
        if peak or (held.context and not lease.resident_bytes(uuid)):
            peaks[holding.card] = peak
    peak = max(peaks.values(), default=0)
    # Unknown is never zero. A count of nothing needs samples too, since graphics work is not counted.
    sampled_at = min(card.use.sampled_at for card in tenant.possibly_used_cards())
    is_silent = lease.told_at - max(sampled_at, lease.granted_at) > UNSEEN_SECONDS
    is_seen = not (lease.was_unseen or is_silent)
    if tenant.is_metered or is_counted:
        is_whole = is_seen or bool(peaks) or not lease.kind.is_work
    else:
        is_named = any(holding.sampled_bytes for holding in tenant.holdings.values())
        is_whole = is_seen and is_named and (peak > 0 or not lease.kind.is_work)
    kept = max((found.kept_bytes for found in lease.before.values()), default=0)
    left = _left_bytes(tenant, lease)
    return Measurement(
        peak_bytes=peak,
        cards=max((tenant.order.index(c) + 1 for c in peaks if c in tenant.order), default=0),
        is_counted=is_counted,
        is_whole=is_whole,
        overrun=_overrun(lease, certain, is_counted),
        total_bytes=peak + kept if kept > TOLERANCE_BYTES else 0,
        leaves_bytes=left if left > TOLERANCE_BYTES else 0,
    )


def _left_bytes(tenant: Tenant, lease: Lease) -> int:
    """What the test has added to its tenant's residents, beside its fixtures."""
    added = (
        h.use.data_bytes - h.use.held.cache_bytes - lease.kept_bytes(uuid)
        for uuid, h in tenant.holdings.items()
    )
    return max(added, default=0) - lease.activity.fixture_bytes


def _tolerance(card: Card) -> int:
    return TOLERANCE_BYTES + card.workspace_bytes


def _overrun(lease: Lease, peaks: dict[Card, int], is_counted: bool) -> str:
    """Say how a run exceeded its lease, or return "". Outgrowing a size that leased chose is fine."""
    need = lease.need
    is_users_size = need.source == "declared" or (need.source == "default" and not need.count)
    if not lease.kind.is_work or (is_counted and not is_users_size):
        return ""
    for card, peak in peaks.items():
        if card.uuid not in lease.cards[: need.count] and peak > TOLERANCE_BYTES:
            return f"used {format_size(peak)} on card {card.label}, which it had not leased"
        if not lease.exclusive and peak > lease.memory_bytes + _tolerance(card):
            return f"used {format_size(peak)} under a lease of {format_size(lease.memory_bytes)}"
    if lease.met_cap(is_counted) and not lease.exclusive:
        return f"ran out of memory under a lease of {format_size(lease.memory_bytes)}"
    return ""
