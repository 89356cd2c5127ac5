"""One process's leases: it acquires one, may pass it on to its next test, and releases it."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import TypeVar

from leased import protocol
from leased.client.connection import Connection, ConnectionLost
from leased.client.link import Link
from leased.client.meter.page import Page
from leased.client.resources import peak_ram_bytes
from leased.client.unmocked import monotonic
from leased.errors import LeasedError, Refused, TooBig, Unreachable
from leased.protocol import (
    AcquireCall,
    Activity,
    ConfirmCall,
    Demand,
    Done,
    GoOnCall,
    Grant,
    GrantNext,
    LearnedSize,
    MeasureCall,
    Refusal,
    ReleaseCall,
    Usage,
)
from leased.structs import changed
from leased.terms import FIRST_NOTICE_SECONDS, NOTICE_SECONDS

T = TypeVar("T")
LEAST_TIMEOUT_SECONDS = 1e-3  # to the daemon, a limit of 0 would mean an hour


class WhileWaiting:
    """What a process does while its request waits. The plugin's subclass does more."""

    growth_seconds = math.inf  # the longest that a growth may wait, besides the request's own limit
    is_within_test = False  # a running test has given up its lease, and wants it back

    def complete(self, call: AcquireCall) -> AcquireCall:
        """Add what the process holds now to the call. This runs each time that the call is sent."""
        return call

    def shed(self, level: int) -> None:
        """Free memory, as far as this level of `Shed` says."""

    def still_waiting(self) -> None:
        """Runs about once a second during the wait, and may raise to end it."""

    def tell(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"leased: {text}\n".encode())


class Leasing:
    """One process's leases. `Ranks` has the same methods, for several that lease as one."""

    has_ranks = False
    leads = True  # this process speaks to the daemon
    can_repeat = True  # a test may run again
    is_outlived = False  # other ranks still work under its lease

    def __init__(self, link: Link) -> None:
        self._link = link
        self.page: Page | None = None  # the meter's, whose limits follow the leases
        self.notices: dict[str, None] = {}  # about the host's limits that requests have met
        self.next_tests: dict[str, GrantNext] = {}  # that may yet run under the last grant
        self.sizes: list[LearnedSize] = []  # as measured, if the job writes a file of sizes
        self.sized_on: set[str] = set()  # the cards on which those were measured
        self.may_hold = False  # the daemon may think that this process has a lease
        self._sequence = 0
        self._unsent_release: ReleaseCall | None = None
        self._last_grant = Grant()
        self._granted_on: Connection | None = None  # a restarted daemon allows no reuse
        self._repeats = False  # as in the call for that grant

    def acquire(
        self, call: AcquireCall, timeout_seconds: float, waiter: WhileWaiting
    ) -> Grant | Refusal:
        """Wait for a lease. The request carries any release that has not been sent."""
        self._link.hurry(False)  # a second run follows what seemed to be the last release
        began_at = monotonic()
        self._sequence += 1
        self.may_hold = True
        self.next_tests = {}
        previous, self._unsent_release = self._unsent_release, None
        call = changed(
            call,
            sequence=self._sequence,
            timeout_seconds=max(timeout_seconds, LEAST_TIMEOUT_SECONDS),
            previous=previous,
            confirms=True,
        )
        sent = call
        next_notice = began_at + FIRST_NOTICE_SECONDS
        growth_seconds = min(timeout_seconds, waiter.growth_seconds)

        def send(connection: Connection) -> None:
            nonlocal sent
            sent = changed(waiter.complete(call), waited_seconds=monotonic() - began_at)
            if connection is not self._link.connection:
                raise ConnectionLost("it restarted")
            if self.page:
                self.page.set_terms(growth_seconds, call.impatient_seconds, repeats=False)
                held, epoch = self.page.settle(sent.held)
                sent = changed(sent, held=held, epoch=epoch)
            connection.send(sent)

        def wait(connection: Connection) -> Grant | Refusal:
            nonlocal call, next_notice
            send(connection)
            while not isinstance(reply := connection.receive(), Refusal):
                if isinstance(reply, Grant):
                    if _confirm(reply, connection):
                        break
                    # The grant has expired, as this process was stopped. That time was no wait.
                    call = changed(call, timeout_seconds=monotonic() - began_at + timeout_seconds)
                    send(connection)
                elif isinstance(reply, protocol.Shed):
                    call = changed(call, shed=reply.level)
                    waiter.shed(reply.level)
                    send(connection)
                elif isinstance(reply, protocol.Waiting):
                    waiter.still_waiting()
                    if monotonic() >= next_notice:
                        next_notice = monotonic() + NOTICE_SECONDS
                        waiter.tell(reply.message)
            return reply

        try:
            reply = self._link.converse(wait)
        except BaseException:
            with contextlib.suppress(ConnectionLost, LeasedError):  # a grant may have been made
                if self._link.connection:
                    self._link.connection.ask(ReleaseCall(outcome="unused"), Usage)
            raise
        self.may_hold = isinstance(reply, Grant)
        if isinstance(reply, Grant):
            self._last_grant, self._granted_on = reply, self._link.connection
            self._repeats = sent.repeats
            self.notices.update(dict.fromkeys(reply.notices))
            self.next_tests = {test.name: test for test in reply.following}
            if self.page:
                self.page.set_terms(growth_seconds, call.impatient_seconds, repeats=sent.repeats)
                if not waiter.is_within_test:
                    self.page.begin_test()
                self.page.allow(reply.allowances)
        return reply

    def may_reuse_lease(self) -> bool:
        """Whether the last lease may be reused: it lists more tests, and has not been recalled."""
        connection = self._granted_on
        if not (self.next_tests and connection and connection is self._link.connection):
            return False
        return connection.recalled != self._last_grant.lease and not connection.has_news()

    def reuse_lease(self, name: str, demand: Demand, repeats: bool) -> Grant | None:
        """Reuse the last lease for this test, after `release_later`. None if that is not allowed."""
        test = self.next_tests.get(name)
        previous = self._unsent_release
        grant, connection = self._last_grant, self._granted_on
        if not (
            test and previous and connection and repeats == self._repeats and self.may_reuse_lease()
        ):
            return None
        planned = vars(test.demand) if test.demand else {}
        if vars(demand) != planned and demand != (test.demand or Demand()):
            return None
        try:
            connection.send(GoOnCall(previous=previous, name=name))
        except ConnectionLost:
            return None
        del self.next_tests[name]
        self._unsent_release = None
        if self.page:  # so that the daemon can take back the rest, should this test hang
            spare = grant.memory_bytes - test.memory_bytes
            leased = (allowed for allowed in grant.allowances if allowed.card in grant.cards)
            self.page.begin_test()
            self.page.allow(changed(a, limit_bytes=a.limit_bytes - spare) for a in leased)
        return changed(
            grant,
            cards=() if test.no_card else grant.cards,
            index=test.index,
            memory_bytes=test.memory_bytes,
            source=test.source,
        )

    def measure(self, activity: Activity) -> Usage:
        try:
            return self._link.ask(MeasureCall(activity=activity), Usage)
        except Unreachable:  # the release will report the daemon's absence
            return Usage()

    def give_up_unused(self) -> None:
        """Lower the meter's limits between leases, so that freed memory is no longer charged."""
        if self.page:
            held, epoch = self.page.settle([])
            self.measure(Activity(held=held, epoch=epoch))

    def measure_if_in_doubt(self, activity: Callable[[], Activity], in_doubt: bool) -> Usage:
        """Measure the run's use so far, but only if its outcome is in doubt."""
        return self.measure(activity()) if in_doubt else Usage()

    def meet(self, patience_seconds: float | None = None) -> None:
        """Wait until all ranks are at this point, since they share the meter's figures."""

    def agree(self, rerun: T | None) -> T | None:
        """Settle whether the test runs again. Under ranks, all run again if any asks to."""
        return rerun

    def finish(self) -> None:
        """Mark the end of this process's tests. A run that stops early does not call this."""

    def release_later(self, call: ReleaseCall) -> None:
        """Send this release with the next `acquire`. If none follows at once, call `send_release`."""
        self._unsent_release = call

    def send_release(self) -> Usage:
        call, self._unsent_release = self._unsent_release, None
        if call is None:
            return Usage()
        self.next_tests = {}
        if self.page and call.activity:
            self.page.make_final()
            held, epoch = self.page.settle(call.activity.held)
            call = changed(call, activity=changed(call.activity, held=held, epoch=epoch))
        if call.activity:
            call = changed(call, activity=changed(call.activity, ram_bytes=peak_ram_bytes()))
        usage = self._link.ask(call, Usage)
        self.may_hold = False
        if usage.size:
            self.sizes.append(usage.size)
            if any(usage.size.counts):
                self.sized_on.update(self._last_grant.cards or self._last_grant.order[:1])
        return usage


def _confirm(grant: Grant, connection: Connection) -> bool:
    """Confirm a grant that was waited for. Returns False if it has expired."""
    return not grant.unconfirmed or bool(connection.ask(ConfirmCall(lease=grant.lease), Done).count)


def refusal_error(refusal: Refusal) -> LeasedError:
    remedy = (
        "\nRaise the time limit, or see `leasectl status`." if refusal.cause == "timeout" else ""
    )
    return (TooBig if refusal.cause == "too_big" else Refused)(refusal.message + remedy)
