"""The tenant for one test of ctest's: it waits for the lease, and holds it until the test ends."""

import contextlib
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from leased.client.block import leased
from leased.client.cards import VISIBLE, Local
from leased.client.ctest.running import RunningTest
from leased.client.ctest.sockets import Caller
from leased.client.leasing import WhileWaiting
from leased.client.meter import install
from leased.client.meter.page import Page
from leased.client.tenant import Tenant
from leased.errors import LeasedError, Refused
from leased.processes import Process, environment_of, lives
from leased.protocol import AcquireCall, Demand, HelloCall
from leased.structs import changed
from leased.text import wire_name

LOOK_SECONDS = 0.05  # how late a test's end or its TIMEOUT may be noticed
_ENDED = "the test's lease has been ended."
_GPU_RESOURCE = re.compile(r"CTEST_RESOURCE_GROUP_\d+_\w*(GPU|CUDA)\w*")


class CtestRun(NamedTuple):
    """What all the tests of a run have in common."""

    hello: HelloCall
    local: Local
    timeout_seconds: float
    ctest: Process


def await_caller(test: RunningTest, listener: socket.socket, run: CtestRun) -> bool:
    """Wait for the caller that the supervisor has sent on. It may be killed on its way here.

    Returns False if the test ends first.
    """
    while not select.select([listener], [], [], LOOK_SECONDS)[0]:
        if not _needs_tenant(test, run):
            return False
        test.enforce_timeout()
    return True


class CtestTenant(WhileWaiting):
    """Holds one test's lease, in a process of its own, and tells the test's meters of their page."""

    def __init__(self, test: RunningTest, listener: socket.socket, run: CtestRun) -> None:
        self._test, self._listener, self._run = test, listener, run
        self._began_at = time.monotonic()
        self._inherited = os.environ.get(VISIBLE)  # as ctest has it
        self._first = Caller(listener)  # it is answered once the lease is granted
        self._reserved = _reserved_by_ctest(environment_of(self._first.pid))

    def serve(self) -> None:
        """Lease for the test until it ends. A test that cannot have its lease is killed."""
        hello = changed(self._run.hello, may_use_any=not self._reserved)
        reason = _ENDED
        signal.signal(signal.SIGTERM, self._end)
        try:
            tenant = Tenant(hello, self._run.timeout_seconds, local=self._run.local)
            with contextlib.closing(tenant):
                if not tenant.page:
                    raise Refused(f"the test cannot be metered: {tenant.fallback}")
                self._hold(tenant, tenant.page)
                tenant.leave_children()
                if self._test.is_detached:
                    reason = ""
        except LeasedError as error:
            reason = str(error)
        finally:
            if reason:
                self._test.fail(reason)  # unless it is over, as is usual

    def _end(self, number: int, frame: object) -> NoReturn:
        """Kill the test before its lease ends, and before anything else can tell it to stop."""
        self._test.fail(_ENDED)
        sys.exit()

    def _hold(self, tenant: Tenant, page: Page) -> None:
        is_detached = self._test.is_detached
        chosen = self._chosen_cards(tenant)
        count = len(chosen) if self._reserved and len(chosen) > 1 else None
        call = AcquireCall(
            name=wire_name(self._test.name),
            demand=Demand(count=0 if is_detached else count),
            pinned_order=chosen and [*dict.fromkeys([*chosen, *tenant.link.welcome.order])],
        )
        with leased(tenant, call, self._run.timeout_seconds, self, only_leased=False) as block:
            self._show_cards(tenant, page, () if chosen else block.grant.order)
            block.outcome = "unused"
            if not is_detached:
                self._answer_callers(tenant, page)
                block.outcome = "passed" if page.has_passed else "failed"
        if is_detached:  # it only grows, since a lease could shut out the very tests that it serves
            self._answer_callers(tenant, page)

    def still_waiting(self) -> None:
        if not self._test.lives():
            raise Refused("the test has ended")

    def _chosen_cards(self, tenant: Tenant) -> list[str]:
        """The cards that the test names by number, and so must get, whichever are free."""
        if not (cards := tenant.visible.cards):
            return []
        visible = self._first.visible
        seen = cards.local if visible is None else cards.named(visible)
        if visible != self._inherited:
            return seen if visible is not None else seen[:1]
        return list(dict.fromkeys(seen[number] for number in self._reserved if number < len(seen)))

    def _show_cards(self, tenant: Tenant, page: Page, order: Sequence[str]) -> None:
        """Have the meter give the test `order`, since its variables were set before it had cards."""
        page.note_test(self._test.process.pid)
        if not (cards := tenant.visible.cards):
            return
        page.note_visible(self._inherited or "", cards.for_cuda(order))
        has_numbers = re.fullmatch(r"[\d, ]+", self._inherited or "0")
        if order and has_numbers and not cards.has_slices:  # then NVML and children can agree
            moved = dict(zip(cards.allowed, dict.fromkeys([*order, *cards.allowed]), strict=False))
            page.number(moved.get(uuid, uuid) for uuid in cards.local)

    def _answer_callers(self, tenant: Tenant, page: Page) -> None:
        """Give the page to each process that starts CUDA, and enforce the TIMEOUT, until the end."""
        answer = page.files.page, tenant.link.welcome.tenant
        waited_seconds = time.monotonic() - self._began_at
        daemon = tenant.link.connection
        self._first.answer(*answer)
        awaited = [self._listener.fileno()]
        with contextlib.suppress(OSError, AttributeError):  # without a pidfd, its end is seen later
            awaited.append(os.pidfd_open(self._test.process.pid))
        while _needs_tenant(self._test, self._run):
            if self._listener.fileno() in select.select(awaited, [], [], LOOK_SECONDS)[0]:
                Caller(self._listener).answer(*answer)
            self._test.enforce_timeout(waited_seconds + install.waited_seconds())
            if not daemon or daemon.has_news():  # it has gone
                tenant.link.revive_daemon()
                daemon = tenant.link.connection


def _needs_tenant(test: RunningTest, run: CtestRun) -> bool:
    """Whether the test is still running. A detached process has a tenant only until ctest ends."""
    return test.lives() and (not test.is_detached or lives(run.ctest))


def _reserved_by_ctest(environment: Mapping[str, str]) -> list[int]:
    """The numbers of the cards that a test's RESOURCE_GROUPS have been given."""
    groups = (text for name, text in sorted(environment.items()) if _GPU_RESOURCE.fullmatch(name))
    return [int(number) for text in groups for number in re.findall(r"\bid:(\d{1,3}),", text)]
