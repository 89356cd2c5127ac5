"""A test's wait for its lease: what it tells the daemon and the user, and what it gives up."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from leased.client.footprint import Footprint, may_serve
from leased.client.leasing import Waiter
from leased.client.plugin.queue.timers import Timers
from leased.client.plugin.run.fixtures import WideFixtures
from leased.client.tenant import Tenant
from leased.client.unmocked import monotonic
from leased.protocol import AcquireCall, Grant, Refusal
from leased.structs import changed
from leased.terms import Shed

# When this many waits in a row have run out, the rest of a suite must not take an hour a test.
# The daemon then refuses soon, unless the host has got well.
TIMEOUTS_BEFORE_GIVING_UP = 3
GIVEN_UP_SECONDS = 1.0


class Retire(Exception):
    """This worker is to stop, and leave its tests to the others."""


class Answer(NamedTuple):
    reply: Grant | Refusal
    waited_seconds: float


class Queueing(Waiter):
    def __init__(
        self,
        config: pytest.Config,
        tenant: Tenant,
        footprint: Footprint,
        fixtures: WideFixtures,
        timers: Timers,
        timeout: float,
        send_seeds: Callable[[], None],
    ) -> None:
        self._config, self._tenant, self._footprint = config, tenant, footprint
        self._fixtures, self._timeout_seconds, self._send_seeds = fixtures, timeout, send_seeds
        self._timers, self._timeouts_in_a_row = timers, 0
        self._has_freed = self._is_within_test = False
        self._send_plan: Callable[[], None] = lambda: None
        self._should_stop: Callable[[], bool] = lambda: False
        self._planned_on_connection, self._seeded_on_connection = 0, tenant.link.connections
        self.blamed: pytest.Item | None = None  # for errors in fixtures that are shed
        self.keeps = False  # it may run several tests under one lease

    def wait(self, call: AcquireCall, should_stop: Callable[[], bool] = lambda: False) -> Answer:
        """Raises `Retire` if `should_stop` says so meanwhile."""
        if self._timeouts_in_a_row >= TIMEOUTS_BEFORE_GIVING_UP:
            call = changed(call, impatient_seconds=GIVEN_UP_SECONDS)
        if self._has_freed:  # the daemon must look again at what this process holds
            call, self._has_freed = changed(call, shed=Shed.CACHES), False
        began_at, self._should_stop = monotonic(), should_stop
        with self._timers.stopped():
            reply = self._tenant.leasing.acquire(call, self._timeout_seconds, self)
        if isinstance(reply, Refusal):
            self.note_end(reply)
        return Answer(reply, monotonic() - began_at)

    def wait_within_test(self, call: AcquireCall) -> Answer:
        """Its fixtures are in use, so it can shed nothing."""
        self._is_within_test = True
        try:
            return self.wait(call)
        finally:
            self._is_within_test = False

    def note_end(self, refusal: Refusal | None) -> None:
        """A test has been refused a lease or a growth, or else has had all that it asked for."""
        if refusal is None:
            self._timeouts_in_a_row = 0
        elif refusal.cause == "timeout":
            self._timeouts_in_a_row += 1

    def fixtures_have_ended(self) -> None:
        self._footprint.hand_back(self._fixtures.allocated_bytes(), thorough=True)
        self._has_freed = True
        self._tenant.leasing.following.clear()

    def announce(self, send_plan: Callable[[], None]) -> None:
        """Send the plan now, and again to each new daemon."""
        self._send_plan, self._planned_on_connection = send_plan, 0
        self._keep_planned()

    def _keep_planned(self) -> None:
        if self._seeded_on_connection != self._tenant.link.connections:
            self._seeded_on_connection = self._tenant.link.connections
            self._send_seeds()
        if (
            self._planned_on_connection != self._tenant.link.connections
            and self._tenant.leasing.leads
        ):
            self._planned_on_connection = self._tenant.link.connections
            self._send_plan()

    def complete(self, call: AcquireCall) -> AcquireCall:
        self._keep_planned()
        return changed(
            call,
            held=self._footprint.held(),
            live=self._fixtures.as_messages(),
            pinned_order=self._tenant.pinned_order(),
            sheds=not self._is_within_test,
            keeps=self.keeps and not self._is_within_test,
            serves=call.from_plan and may_serve(),
        )

    def shed(self, level: int) -> None:
        if level >= Shed.PROCESS:
            raise Retire
        if level >= Shed.FIXTURES and self.blamed:
            self.tell(self._fixtures.shed(self.blamed))
        self._footprint.hand_back(self._fixtures.allocated_bytes(), thorough=True)

    def still_waiting(self) -> None:
        if self._should_stop():
            raise Retire

    def tell(self, text: str) -> None:
        terminal = self._config.pluginmanager.getplugin("terminalreporter")
        if terminal is None or hasattr(self._config, "workerinput"):
            return super().tell(text)
        terminal.write_line(f"\nleased: {text}")
        terminal.flush()
