"""Decides whom a test that binds a fixed TCP port must wait for.

Nobody says which port, or who has it. So the test first waits for those who are likeliest to, and
for more of them each time that it finds the port in use.
"""

from leased.core.needs import Need, Test
from leased.core.state import Blocked, Request, State, Tenant
from leased.terms import PortTurn

# Such a waiter may be waiting for the memory of the very job that would wait for its port.
_FOR_OTHER_JOBS = (Blocked.PORT, Blocked.RESIDENTS, Blocked.ADMISSION)


def possible_users(
    state: State, request: Request, test: Test, need: Need, now: float
) -> list[Tenant]:
    """The workers of other jobs that may have the port that this test binds."""

    def may_have_it(other: Tenant) -> bool:
        if any(own.blocked in _FOR_OTHER_JOBS for own in other.requests):
            return False
        if need.port_turn >= PortTurn.AFTER_JOBS and other.id < request.id:
            return not other.is_long_idle(now)
        if not (lease := other.lease):
            return False
        was_running = lease.granted_at < request.arrived_at and not lease.is_overdue(now)
        is_alike = lease.name == test.name or bool(lease.need.port_turn)
        return is_alike or (need.port_turn >= PortTurn.AFTER_TESTS and was_running)

    jobs = (job for job in state.jobs.values() if job is not request.tenant.job)
    return [worker for job in jobs for worker in job.workers if may_have_it(worker)]
