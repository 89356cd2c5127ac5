"""What a new daemon must know of a tenant, as plain data. Stored at each grant and release."""

from typing import Any

from leased.core.events import Action, Answer, Finished, Grant
from leased.core.model import Held, Lease, State, Tenant, Watch
from leased.core.needs import Need
from leased.units import Size


def changed_by(actions: list[Action]) -> set[Tenant]:
    """While the driver is silent, a release is answered before its lease has finished."""
    changed = {action.lease.tenant for action in actions if isinstance(action, Grant | Finished)}
    return changed | {a.tenant for a in actions if isinstance(a, Answer) and not a.tenant.lease}


def memento_of(tenant: Tenant) -> dict[str, Any]:
    lease = tenant.lease
    return {
        "order": tenant.order,
        "pinned": tenant.pinned,
        "claims": [[*need.memory, need.count] for need in tenant.job.claims()],
        "holdings": {
            uuid: [h.hidden_bytes, h.context_bytes, h.promised_bytes, h.reused_bytes]
            for uuid, h in tenant.holdings.items()
        },
        "lease": lease
        and {
            "need": [*lease.need.memory, lease.need.count, lease.need.source, lease.need.seconds],
            "watches": {uuid: [w.kept_bytes, w.start_bytes] for uuid, w in lease.watches.items()},
            **{name: getattr(lease, name) for name in _LEASE_FIELDS},
        },
    }


_LEASE_FIELDS = (
    "id", "sequence", "name", "index", "cards", "memory_bytes", "exclusive", "alone", "port",
    "granted_at", "waited_seconds",
)  # fmt: skip


def restore(state: State, tenant: Tenant, memento: Any) -> None:
    """Cards that this daemon does not manage are left out."""
    tenant.order = [uuid for uuid in memento["order"] if uuid in state.cards] or tenant.order
    tenant.pinned = memento["pinned"]
    tenant.job.adopted_claims += [
        Need(Size(size, fraction), count, "declared") for size, fraction, count in memento["claims"]
    ]
    lease = None
    if stored := memento["lease"]:
        size, fraction, count, source, seconds = stored["need"]
        need = Need(Size(size, fraction), count, source, seconds=seconds)
        fields = {name: stored[name] for name in _LEASE_FIELDS}
        lease = tenant.lease = Lease(tenant=tenant, need=need, adopted=True, **fields)
        lease.cards = [uuid for uuid in lease.cards if uuid in state.cards]
        lease.watches = {uuid: Watch(*figures) for uuid, figures in stored["watches"].items()}
        state.leases[lease.id] = lease
    for uuid, (hidden, context, promised, reused) in memento["holdings"].items():
        if uuid in state.cards:
            holding = tenant.holding(state.cards[uuid])
            holding.hidden_bytes, holding.context_bytes = hidden, context
            holding.held = Held(context=bool(context))  # a supervisor will not say so again
            if lease and uuid in lease.cards:
                holding.lease = lease
                holding.promised_bytes, holding.reused_bytes = promised, reused
