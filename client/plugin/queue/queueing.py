"""A test's wait for its lease: what it tells the daemon and the user, and what it gives up."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from leased.client.footprint import Footprint, may_serve
from leased.client.leasing import WhileWaiting
from leased.client.plugin.queue.timers import Timers
from leased.client.plugin.run.fixtures import SharedFixtures
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.protocol import AcquireCall, Fixture, Grant, Refusal
from leased.structs import changed
from leased.terms import Shed

# Once this many waits in a row have run out, later tests wait only GIVEN_UP_SECONDS while the
# host is still stuck. Otherwise the rest of the suite would take an hour a test.
TIMEOUTS_BEFORE_GIVING_UP = 3
GIVEN_UP_SECONDS = 1.0
_SO_FAR = "(the test so far)"


class StopWaiting(Exception):
    """Raised out of a wait: this worker is to stop, and leave its tests to the others."""


class Answer(NamedTuple):
    reply: Grant | Refusal
    waited_seconds: float


class Queueing(WhileWaiting):
    """Waits for leases. `Leasing.acquire` calls back the methods of `WhileWaiting`, from `complete` on."""

    def __init__(
        self,
        config: pytest.Config,
        tenant: Tenant,
        footprint: Footprint,
        fixtures: SharedFixtures,
        timers: Timers,
        timeout_seconds: float,
        send_file_sizes: Callable[[], None],
    ) -> None:
        self._config, self._tenant, self._footprint = config, tenant, footprint
        self._fixtures, self._timers = fixtures, timers
        self._timeout_seconds = timeout_seconds
        self._timeouts_in_a_row = 0
        self._has_freed = False  # fixtures have ended since the last request
        self._should_stop: Callable[[], bool] = lambda: False
        self._send_file_sizes = send_file_sizes
        self._send_plan: Callable[[], None] = lambda: None
        # The numbers of the connections on which each was last sent. A new daemon needs both again.
        self._sizes_connection = tenant.link.connections
        self._plan_connection = 0
        self.item: pytest.Item | None = None  # the latest test. It gets a shed fixture's error
        self.reuses_leases = False  # this process may run several tests under one lease

    def wait(self, call: AcquireCall, should_stop: Callable[[], bool] = lambda: False) -> Answer:
        """Ask for a lease, and wait for the answer. Raises `StopWaiting` once `should_stop`."""
        if self._timeouts_in_a_row >= TIMEOUTS_BEFORE_GIVING_UP:
            call = changed(call, impatient_seconds=GIVEN_UP_SECONDS)
        if self._has_freed:  # the daemon must look again at what this process holds
            call = changed(call, shed=Shed.CACHES)
            self._has_freed = False
        self._should_stop = should_stop
        began_at = monotonic()
        with self._timers.stopped():
            reply = self._tenant.leasing.acquire(call, self._timeout_seconds, self)
        if isinstance(reply, Refusal):
            self.count_timeouts(reply)
        return Answer(reply, monotonic() - began_at)

    def wait_within_test(self, call: AcquireCall) -> Answer:
        """Wait in the middle of a test, whose fixtures are in use and so cannot be shed."""
        self.is_within_test = True
        try:
            return self.wait(call)
        finally:
            self.is_within_test = False

    def count_timeouts(self, refusal: Refusal | None) -> None:
        """Count a refused lease or growth. None means that a test has had all that it asked for."""
        if refusal is None:
            self._timeouts_in_a_row = 0
        elif refusal.cause == "timeout":
            self._timeouts_in_a_row += 1

    def note_fixtures_ended(self) -> None:
        """Free what the fixtures held. The last lease was sized with them, so none may reuse it."""
        self._footprint.hand_back(self._fixtures.allocated_bytes(), thorough=True)
        self._has_freed = True
        self._tenant.leasing.next_tests.clear()

    def announce(self, send_plan: Callable[[], None]) -> None:
        """Send the plan now, and again to each new daemon."""
        self._send_plan = send_plan
        self._plan_connection = 0
        self._update_daemon()

    def _update_daemon(self) -> None:
        """Send the file's sizes and the plan, unless this connection has had them."""
        link = self._tenant.link
        if self._sizes_connection != link.connections:
            self._sizes_connection = link.connections
            self._send_file_sizes()
        if self._plan_connection != link.connections and self._tenant.leasing.leads:
            self._plan_connection = link.connections
            self._send_plan()

    def complete(self, call: AcquireCall) -> AcquireCall:
        self._update_daemon()
        live = self._fixtures.as_messages()
        if self.is_within_test:  # what it holds is part of its size, as its fixtures are
            live.append(Fixture(name=_SO_FAR, bytes=self._footprint.gained_bytes()))
            call = changed(call, fixtures=[*call.fixtures, _SO_FAR])
        return changed(
            call,
            held=self._footprint.held(),
            live=live,
            pinned_order=self._tenant.pinned_order(),
            sheds=not self.is_within_test,
            keeps=self.reuses_leases and not self.is_within_test,
            serves=call.from_plan and may_serve(),
        )

    def shed(self, level: int) -> None:
        if level >= Shed.PROCESS:
            raise StopWaiting
        if level >= Shed.FIXTURES and self.item:
            self.tell(self._fixtures.shed(self.item))
        self._footprint.hand_back(self._fixtures.allocated_bytes(), thorough=True)

    def still_waiting(self) -> None:
        if self._should_stop():
            raise StopWaiting

    def tell(self, text: str) -> None:
        terminal = self._config.pluginmanager.getplugin("terminalreporter")
        if terminal is None or hasattr(self._config, "workerinput"):
            return super().tell(text)
        terminal.write_line(f"\nleased: {text}")
        terminal.flush()
