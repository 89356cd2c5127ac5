"""What holds of the machine's state after every event."""

from leased.core.lease import Phase


def check(state):
    for card in state.cards.values():
        holdings = card.holdings.values()
        leases = [h.lease for h in holdings if h.lease and h.lease.kind.is_work]
        assert len(leases) < 2 or not any(h.is_exclusive for h in holdings), "exclusive is shared"
        assert len(leases) <= state.rules.limits.max_leases, "a card has too many leases"
        promised = sum(holding.promised_bytes for holding in holdings)
        assert promised <= card.size_bytes, "more is promised than the card has"
        for tenant_id, holding in card.holdings.items():
            assert state.tenants[tenant_id].holdings[card.uuid] is holding
            assert holding.lease or not holding.promised_bytes, "a promise outlives its lease"
            assert not holding.lease or state.leases[holding.lease.id] is holding.lease
    for lease in state.leases.values():
        tenant = state.tenants[lease.tenant]
        for uuid in lease.cards:
            assert tenant.holdings[uuid].lease is lease, "a lease lacks one of its cards"
        assert (lease.phase is Phase.ENDED) != (tenant.lease is lease)
    ports = [lease.port for lease in state.leases.values()]
    assert len(ports) == len(set(ports)), "two leases share a port"
    for request in state.requests.values():
        tenant = request.tenant
        assert request in tenant.growths if request.growth else tenant.request is request
        assert not tenant.gone, "a tenant that has gone still waits"
        assert request.growth or not tenant.lease, "a tenant waits while it holds a lease"
    for tenant in state.tenants.values():
        assert tenant.gone != (tenant in tenant.job.workers or tenant in tenant.job.supervisors)
        assert len(set(tenant.order)) == len(tenant.order) > 0
        assert len(tenant.job.saved_needs) <= 32, "what is saved swells"


def check_exits(gone_before, state):
    """Check that no tenant that had exited has come back. Returns those that have exited."""
    gone = {id_ for id_, tenant in state.tenants.items() if tenant.gone}
    assert gone_before & state.tenants.keys() <= gone, "a tenant has come back"
    return gone
