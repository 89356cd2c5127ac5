"""What holds after every event. The simulation and the tests check it; the daemon need not."""

from leased.core.model import State


def check(state: State) -> None:
    for card in state.cards.values():
        holdings = card.holdings.values()
        leases = [h.lease for h in holdings if h.lease and not h.lease.is_startup]
        assert len(leases) < 2 or not any(lease.exclusive for lease in leases), (
            "exclusive is shared"
        )
        promised = sum(holding.promised_bytes for holding in holdings)
        assert promised <= card.capacity_bytes, "more is promised than the card has"
        for tenant_id, holding in card.holdings.items():
            assert state.tenants[tenant_id].holdings[card.uuid] is holding
            assert holding.lease or not holding.promised_bytes, "a promise outlives its lease"
            assert not holding.lease or holding.lease.id in state.leases
    for lease in state.leases.values():
        for uuid in lease.cards:
            assert lease.tenant.holdings[uuid].lease is lease, "a lease lacks one of its cards"
        assert lease.ended_at is not None or lease.tenant.lease is lease
    ports = [lease.port for lease in state.leases.values()]
    assert len(ports) == len(set(ports)), "two leases share a port"
    for request in state.requests.values():
        assert request.tenant.request is request
        assert not request.tenant.gone, "a tenant that has gone still waits"
        assert not request.tenant.lease, "a tenant waits while it holds a lease"
    for tenant in state.tenants.values():
        assert tenant.gone != (tenant.id in tenant.job.tenants)
        assert len(set(tenant.order)) == len(tenant.order) > 0
