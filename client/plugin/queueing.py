"""A test's wait for its lease: what it tells the daemon and the user, and what it gives up."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest

from leased.client.meter import Meter
from leased.client.plugin.fixtures import WideFixtures
from leased.client.tenant import Tenant, Waiter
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
        meter: Meter,
        fixtures: WideFixtures,
        timeout: float,
    ) -> None:
        self._config, self._tenant, self._meter, self._fixtures = config, tenant, meter, fixtures
        self._timeout_seconds = timeout
        self._timeouts_in_a_row = 0
        self._has_freed = False
        self._planned_on_connection = 0
        self.blamed: pytest.Item | None = None  # for errors in fixtures that are shed
        self.keeps = False  # it may run several tests under one lease
        self.can_repeat: Callable[[], bool] = lambda: False
        self.send_plan: Callable[[], None] = lambda: None
        self.send_seeds: Callable[[], None] = lambda: None
        self._seeded_on_connection = tenant.connections
        self.should_stop: Callable[[], bool] = lambda: False

    def wait(self, call: AcquireCall, at_most_seconds: float = math.inf) -> Answer:
        timeout = self._timeout_seconds
        if self._timeouts_in_a_row >= TIMEOUTS_BEFORE_GIVING_UP:
            call = changed(call, impatient_seconds=GIVEN_UP_SECONDS)
        if self._has_freed:  # the daemon must look again at what this process holds
            call, self._has_freed = changed(call, shed=Shed.CACHES), False
        began_at = monotonic()
        reply = self._tenant.acquire(call, min(timeout, at_most_seconds), self)
        if isinstance(reply, Refusal):
            self._timeouts_in_a_row += reply.cause == "timeout" and timeout < at_most_seconds
        elif reply.cards:
            self._timeouts_in_a_row = 0
        return Answer(reply, monotonic() - began_at)

    def fixtures_have_ended(self) -> None:
        self._meter.hand_back(self._fixtures.allocated_bytes(), thorough=True)
        self._has_freed, self._tenant.following = True, {}

    def announce(self, send_plan: Callable[[], None]) -> None:
        """Send the plan now, and again to each new daemon."""
        self.send_plan, self._planned_on_connection = send_plan, 0
        self._keep_planned()

    def _keep_planned(self) -> None:
        if self._seeded_on_connection != self._tenant.connections:
            self._seeded_on_connection = self._tenant.connections
            self.send_seeds()
        if self._planned_on_connection != self._tenant.connections and self._tenant.sends_plans:
            self._planned_on_connection = self._tenant.connections
            self.send_plan()

    def complete(self, call: AcquireCall) -> AcquireCall:
        self._keep_planned()
        capped = self._meter.allocator.is_loaded and self.can_repeat()
        return changed(
            call,
            held=self._meter.held(),
            live=self._fixtures.as_messages(),
            capped=capped,
            sheds=True,
            keeps=self.keeps,
        )

    def shed(self, level: int) -> None:
        if level >= Shed.PROCESS:
            raise Retire
        if level >= Shed.FIXTURES and self.blamed:
            self._fixtures.shed(self.blamed)
        self._meter.hand_back(self._fixtures.allocated_bytes(), thorough=True)

    def still_waiting(self) -> None:
        if self.should_stop():
            raise Retire

    def tell(self, text: str) -> None:
        terminal = self._config.pluginmanager.getplugin("terminalreporter")
        if terminal is None or hasattr(self._config, "workerinput"):
            return super().tell(text)
        terminal.write_line(f"\nleased: {text}")
        terminal.flush()
