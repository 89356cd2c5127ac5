"""This process as the daemon's tenant: it joins, gets its cards and its meter, and leaves."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from leased.client import cards
from leased.client.cuda import Cuda, CudaError
from leased.client.discovery import LEAST_SILENCE_SECONDS, Daemon
from leased.client.leasing import Leasing, WhileWaiting
from leased.client.link import Link
from leased.client.meter import check, install
from leased.client.meter.install import Files, Unmetered
from leased.client.meter.page import Page
from leased.client.origin import origin
from leased.client.unmocked import getpid
from leased.client.visible import OWN_NUMBERS, Visible
from leased.errors import LeasedError, NoDriver, Unreachable
from leased.processes import leave_exit_marker
from leased.protocol import (
    AcquireCall,
    Activity,
    Card,
    Demand,
    Grant,
    HelloCall,
    ReleaseCall,
    Usage,
)
from leased.structs import changed

if TYPE_CHECKING:
    from leased.client.ranks.launch import Launch
    from leased.client.ranks.leasing import Ranks

_CHECK = AcquireCall(
    name="(the meter's check)", demand=Demand(memory_bytes=0), startup=True, optional=True
)
_MAX_ID_DIGITS = 18  # a longer LEASED_TENANT might not fit the protocol's 64 bits


class NoGpu(NoDriver):
    """There is nothing to lease here, which for a test suite is no error."""


class Tenant:
    """This process's membership of the daemon, with its link, cards, meter and leases."""

    def __init__(
        self,
        hello: HelloCall,
        timeout_seconds: float,
        require: bool = False,
        local: cards.Local | None = None,
        launch: "Launch | None" = None,
    ) -> None:
        """Join the daemon. An xdist worker is given what its controller has found, as `local`."""
        if sys.platform != "linux":
            raise NoGpu(f"leased manages GPUs on Linux only, and this is {sys.platform}")
        if cards.hidden_by_user():
            raise NoGpu(f"{cards.VISIBLE} hides every GPU")
        daemon = Daemon(timeout_seconds)
        if require and daemon.is_personal:
            raise Unreachable(
                "the mode is `require`, and no daemon is set up: /run/leased does not exist and "
                "LEASED_SOCKET is not set. Start it (systemctl start leased), or mount its folder."
            )
        self._pid = getpid()
        self.cuda = Cuda()
        self.visible = Visible()
        parent = _enclosing_tenant()
        self.local = local or _look_for_cards(daemon)
        self.link = _link_for(daemon, self.local)
        self._own = Leasing(self.link)
        self.leasing: Leasing | Ranks = self._own
        self.measured_sizes, self.measured_on = self._own.sizes, self._own.sized_on
        self.page: Page | None = None
        self.fallback = ""  # why it has no meter
        try:
            hello = changed(hello, key=os.urandom(16).hex(), parent=parent, origin=origin())
            self._join(hello, launch)
        except BaseException:
            self.close()
            raise

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy of the tenant, which must leave the socket alone."""
        return getpid() != self._pid

    def _join(self, hello: HelloCall, launch: "Launch | None") -> None:
        link, visible = self.link, self.visible
        link.connect()
        if not (link.welcome.simulated or self.local.cards):
            raise NoGpu("the daemon has GPUs, but this process can see none")
        if not (link.welcome.simulated and self.local.cards):  # or real cards would be renumbered
            hello = changed(hello, cards=self._find_allowed_cards(is_suite=bool(hello.job_id)))
        ranks = None
        if launch:
            from leased.client.ranks.leasing import Ranks

            ranks = Ranks.gather(launch, self._own, link, visible, hello)
        if ranks:
            self.leasing = ranks
            self._use_leaders_meter(*ranks.start_meter(self._is_too_late(), self._start_meter))
        else:
            link.say_hello(hello)
            if link.welcome.shared:  # the enclosing lease's meter counts this process
                return self._enter_enclosing(link.welcome.shared, link.welcome.meter_folder)
            self._start_meter(self._is_too_late())
        visible.page = self.page
        is_suite = hello.job_id and not (ranks or hello.supervisor)
        if (is_suite and link.welcome.own_numbers) or OWN_NUMBERS in os.environ:
            visible.take_own_numbers(link.welcome.order)
        visible.show(link.welcome.tenant, link.welcome.order)
        if visible.cards and hello.worker is not None:
            visible.cards.worker = hello.worker
            visible.cards.expects_pick = link.welcome.picks_cards

    def _find_allowed_cards(self, is_suite: bool) -> list[str]:
        """Set up `visible.cards`, and return the cards that this process may use, its cuda:0 first."""
        welcome = self.link.welcome
        known = self.local._replace(cards=self.local.cards or [card.uuid for card in welcome.cards])
        own = cards.Cards(known, welcome.cards, self.visible.environment, self.cuda)
        self.visible.cards = own
        if len({card.name for card in welcome.cards}) > 1 and not self.local.is_checked:
            self.local = self.local._replace(first=cards.first_without_leased())
        allowed = sorted(own.allowed, key=lambda uuid: uuid != self.local.first)
        if welcome.lacks_cards and is_suite:
            own.unmanaged = [uuid for uuid in allowed if uuid not in self._capacities()]
        return allowed

    def _enter_enclosing(self, lease: Grant, meter_folder: str) -> None:
        """Use the enclosing lease, and put back its variables if a wrapper such as tox dropped them."""
        if meter_folder and not self._is_too_late():
            with contextlib.suppress(Unmetered, OSError):
                if os.stat(meter_folder).st_uid == os.getuid():
                    install.load(Files(meter_folder, ""))
                    self.visible.show_meter(meter_folder)
        if self.visible.cards:
            names = self.visible.cards.for_cuda(lease.order)
            self.visible.environment.set_default(cards.VISIBLE, ",".join(names))

    def _is_too_late(self) -> bool:
        """Whether CUDA has started without a meter, so that libraries may bypass one."""
        try:
            return not install.is_loaded() and self.cuda.devices() is not None
        except CudaError:
            return True

    def _start_meter(self, is_too_late: bool) -> tuple[Files | None, str]:
        """Start the meter, and tell the daemon. Returns its files, or else why there is none."""
        files = None
        try:
            check.require_wanted()
            if self.link.welcome.simulated:
                raise Unmetered("the cards are simulated")
            if is_too_late or self.local.fallback:
                raise Unmetered(self.local.fallback or "CUDA had started before leased did")
            if not self.local.is_checked:
                check.require_working(self.local.driver, self._borrow_card())
            files = install.write(self.local.driver, self.local.nvml)
            self.page = self._own.page = Page(files, self._capacities(), names=self._cuda_names())
            daemon = self.link.daemon
            self.page.guard(
                socket=str(daemon.socket),
                key=self.link.hello.key,
                absence_seconds=max(daemon.patience_seconds, LEAST_SILENCE_SECONDS),
                silence_seconds=daemon.silence_seconds,
            )
        except Unmetered as reason:
            self.fallback = str(reason)
            if files:
                install.remove(files)
        self.link.say_hello(
            changed(
                self.link.hello,
                metered=bool(self.page),
                fallback=self.fallback,
                meter_folder=self.page.files.folder if self.page else "",
            )
        )
        return self.page.files if self.page else None, self.fallback

    def _use_leaders_meter(self, files: Files | None, fallback: str) -> None:
        """Count this rank on rank 0's page. If that fails, the daemon's samples still show it."""
        self.fallback = fallback
        if files and not self.page:
            with contextlib.suppress(Unmetered):
                self.page = Page(files, self._capacities(), is_new=False)

    def _cuda_names(self) -> dict[str, str]:
        return self.visible.cards.names if self.visible.cards else {}

    def _capacities(self) -> dict[str, int]:
        return {card.uuid: card.capacity_bytes for card in self.link.welcome.cards}

    @contextlib.contextmanager
    def _borrow_card(self) -> Iterator[str]:
        """Lease room for the meter's check. Yields the card, or "" if none has room at once."""
        grant = self._own.acquire(_CHECK, cards.PROBE_SECONDS, WhileWaiting())
        try:
            card = grant.cards[0] if isinstance(grant, Grant) and grant.cards else ""
            yield self._cuda_names().get(card, card)
        finally:
            self._own.release_later(ReleaseCall(outcome="unused", activity=Activity(children=True)))
            self._own.send_release()

    def pinned_order(self) -> list[str]:
        """The order of this process's cards once that can no longer change. Until then, empty."""
        return (self.visible.cards and self.visible.cards.pinned()) or []

    def enter(self, grant: Grant, only_leased: bool = False) -> int:
        """Set the variables for a lease, and return its port."""
        return self.visible.enter(self.link.welcome.tenant, grant, only_leased)

    def release_later(
        self, grant: Grant, outcome: str, activity: Activity | None, forget: bool = False
    ) -> None:
        self.visible.leave()
        self.leasing.release_later(
            ReleaseCall(lease=grant.lease, outcome=outcome, activity=activity, forget=forget)
        )

    def release(
        self, grant: Grant, outcome: str, activity: Activity, forget: bool = False
    ) -> Usage:
        self.release_later(grant, outcome, activity, forget)
        return self.leasing.send_release()

    def card(self, uuid: str) -> Card:
        return next(card for card in self.link.welcome.cards if card.uuid == uuid)

    def leave_children(self) -> None:
        """Keep the children that still use a card metered as this tenant, after its last lease."""
        has_children = self.page and any(r.child_contexts for r in self.page.read().values())
        if has_children and self.leasing.leads:
            with contextlib.suppress(LeasedError):
                self.link.say_hello(changed(self.link.hello, leaves_children=True))

    def close(self) -> None:
        is_outlived = self.link.hello.leaves_children or self.leasing.is_outlived
        if self._own.may_hold and not (self.is_forked or is_outlived):
            leave_exit_marker(self.link.hello.key)  # or a new daemon would adopt the lease
        if self.page and not is_outlived:
            self.page.close()
        if not isinstance(self.leasing, Leasing):
            self.leasing.close()
        self.link.close()
        self.visible.close()


def _enclosing_tenant() -> int:
    """The number of the tenant that this process runs in, if its variables tell."""
    if "LEASED_TENANT" not in os.environ and (path := os.environ.get("LEASED_CTEST")):
        from leased.client.ctest.sockets import ask_for_tenant

        return ask_for_tenant(path)
    number = os.environ.get("LEASED_TENANT", "")
    return int(number) if number.isdecimal() and len(number) <= _MAX_ID_DIGITS else 0


def _link_for(daemon: Daemon, local: cards.Local) -> Link:
    """Link to the daemon that has this process's cards."""
    if daemon.has_others() and (other := daemon.for_cards(local.cards)).is_running():
        return Link(other)
    link = Link(daemon)
    if daemon.is_personal and local.cards:
        try:
            link.connect()
        except BaseException:
            link.close()
            raise
        own = set(local.as_managed(link.welcome.cards).values())
        has_any = any(card.uuid in own for card in link.welcome.cards)
        if not (has_any or link.welcome.simulated or link.welcome.lacks_cards):
            link.close()
            return Link(daemon.for_cards(local.cards))
    return link


def _look_for_cards(daemon: Daemon) -> cards.Local:
    """Find the cards. A broken driver is an error only where a daemon is set up or running."""
    has_no_daemon = daemon.is_personal and not daemon.is_running()
    try:
        local = cards.probe()
    except NoDriver as error:
        raise NoGpu(str(error)) if has_no_daemon else error from None
    if has_no_daemon and not local.cards:
        raise NoGpu("no NVIDIA GPU or driver was found")
    return local
