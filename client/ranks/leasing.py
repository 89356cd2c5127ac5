"""One rank's part in its group's leases. Local rank 0 speaks to the daemon for them all.

Ranks that fall out of step (one has failed and the others hang, or they run different tests) go
their own ways, under one lease that lasts until the last of them has exited.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from leased.client.leasing import Leasing, WhileWaiting
from leased.client.link import Link
from leased.client.ranks import merge
from leased.client.ranks.group import Group, OutOfStep
from leased.client.ranks.launch import Launch
from leased.client.visible import Visible
from leased.errors import Unreachable
from leased.protocol import (
    AcquireCall,
    Activity,
    Demand,
    Grant,
    GrantNext,
    Held,
    HelloCall,
    Refusal,
    ReleaseCall,
    Usage,
)
from leased.structs import changed

T = TypeVar("T")
R = TypeVar("R")


class _Request(NamedTuple):
    call: AcquireCall
    visible: list[str]  # the rank's cards, by ordinal
    is_fixed: bool  # that order can no longer change


class _ForAll(WhileWaiting):
    """Rank 0's waiter for the merged request, which its own holdings must not overwrite."""

    def __init__(self, own: WhileWaiting) -> None:
        self._own = own
        self.growth_seconds = own.growth_seconds

    def complete(self, call: AcquireCall) -> AcquireCall:
        self._own.complete(call)  # which sends the plan to a new daemon
        return call

    def tell(self, text: str) -> None:
        self._own.tell(text)


class Ranks:
    """Has `Leasing`'s methods for one rank. Only rank 0 passes them on to its own `Leasing`."""

    has_ranks = True

    def __init__(self, group: Group, own: Leasing, link: Link, visible: Visible) -> None:
        self._group, self._own, self._link, self._visible = group, own, link, visible
        self.leads = group.rank == 0
        self.can_repeat = True
        self.notices = own.notices
        self.next_tests: dict[str, GrantNext] = {}  # always empty: ranks never reuse a lease
        self._order: Sequence[str] = ()
        self._others_held: list[Held] = []
        self._answer: Grant | Refusal = Grant()
        self._usage = Usage()
        self._call = AcquireCall()  # the latest, merged
        self._timeout_seconds = 0.0
        self._is_apart = False  # the ranks have fallen out of step
        self._others_run_on = False  # they have tests left, which rank 0 must stay for
        self._has_cards = False  # under a lease that has not been released

    @classmethod
    def gather(
        cls, launch: Launch, own: Leasing, link: Link, visible: Visible, hello: HelloCall
    ) -> "Ranks | None":
        """Meet the other ranks, and join the daemon as one tenant. None if none of them came."""
        group = Group(launch)
        if not group.peers:
            return None
        ranks = cls(group, own, link, visible)
        ranks.can_repeat = not launch.spans_hosts  # the other hosts could not be told

        def for_all(allowed: list[Sequence[str]]) -> tuple[str, bool]:
            cards = list(dict.fromkeys(uuid for own in allowed for uuid in own))
            link.say_hello(changed(hello, cards=cards, ranks=len(allowed)))
            return hello.key, any(own != allowed[0] for own in allowed)

        key, differ = ranks._at_start("join", hello.cards, for_all)
        visible.has_launcher = True
        if visible.cards:
            visible.cards.is_given = differ
        if group.rank:
            link.say_hello(HelloCall(joins_as="rank", key=key))
        return ranks

    def start_meter(self, is_too_late: bool, start: Callable[[bool], R]) -> R:
        """Have rank 0 start one meter for all ranks, unless it is too late for any of them."""
        return self._at_start("meter", is_too_late, lambda messages: start(any(messages)))

    def _at_start(self, step: str, message: T, decide: Callable[[list[T]], R]) -> R:
        try:
            return self._group.exchange(step, message, decide)
        except OutOfStep:
            raise Unreachable("another rank could not start") from None

    def _in_step(
        self,
        step: str,
        message: T,
        decide: Callable[[list[T]], R],
        patience_seconds: float | None = None,
    ) -> R | None:
        """Take a step with the other ranks. Returns None if they are, or now fall, out of step."""
        try:
            return (
                None
                if self._is_apart
                else self._group.exchange(step, message, decide, patience_seconds)
            )
        except OutOfStep as reason:
            self._go_apart(reason.last_message)
            return None

    def _go_apart(self, last_message: object) -> None:
        """Stop taking steps together. If the ranks have no lease, rank 0 takes whole cards for them."""
        group = self._group
        self._is_apart = True
        self.can_repeat = False
        if self._has_cards:  # others may be at work, so the lease must not end even for a moment
            group.tell("apart", self._answer)
        elif self.leads:
            self._own.release_later(ReleaseCall(outcome="unused"))
            self._own.send_release()
            count = min(len(group.peers) + 1, len(self._link.welcome.order))
            call = changed(
                self._call,
                name="(ranks out of step)",
                demand=Demand(exclusive=True, count=count),
                startup=False,
                pinned_order=self._order or getattr(self._answer, "order", ()),
            )
            self._answer = self._own.acquire(call, self._timeout_seconds, WhileWaiting())
            group.tell("apart", self._answer)
        elif isinstance(last_message, Grant | Refusal):
            self._answer = last_message
        elif last_message is EOFError:
            self._answer = Refusal(
                cause="cancelled", message="local rank 0 has left, with the lease."
            )
        else:
            group.tell("apart", None)

    def acquire(
        self, call: AcquireCall, timeout_seconds: float, waiter: WhileWaiting
    ) -> Grant | Refusal:
        def for_all(requests: list[_Request]) -> Grant | Refusal:
            calls = [request.call for request in requests]
            if any(request.is_fixed for request in requests):
                self._order = _order_of(requests)
            self._call = changed(merge.requests(calls), pinned_order=self._order)
            self._others_held = [entry for other in calls[1:] for entry in other.held]
            is_suite = self._link.hello.job_id  # a command's name varies with its arguments
            if is_suite and len({call.name for call in calls}) > 1:
                self._others_run_on = True
                raise OutOfStep
            return self._own.acquire(self._call, timeout_seconds, _ForAll(waiter))

        self._timeout_seconds = timeout_seconds
        cards = self._visible.cards
        visible = cards.visible() if cards else []
        is_fixed = cards is not None and cards.fixed() is not None
        request = _Request(waiter.complete(call), visible, is_fixed)
        if answer := self._in_step("acquire", request, for_all):
            self._answer = answer
            self._has_cards = isinstance(answer, Grant) and bool(answer.cards)
        if not self.leads:
            self._link.say_hello(self._link.hello)  # a new daemon must hear whose this process is
        return self._answer

    def may_reuse_lease(self) -> bool:
        return False

    def reuse_lease(self, name: str, demand: Demand, repeats: bool) -> None:
        return None

    def measure(self, activity: Activity) -> Usage:
        if self._is_apart or not self.leads:
            return Usage()
        held = merge.held([*activity.held, *self._others_held])
        return self._own.measure(changed(activity, held=held))

    def measure_if_in_doubt(self, activity: Callable[[], Activity], in_doubt: bool) -> Usage:
        def for_all(messages: list[tuple[Activity, bool]]) -> Usage:
            runs, doubts = zip(*messages, strict=True)
            return self._own.measure(merge.activities(runs)) if any(doubts) else Usage()

        return self._in_step("weigh", (activity(), in_doubt), for_all) or Usage()

    def meet(self, patience_seconds: float | None = None) -> None:
        self._in_step("meet", None, lambda messages: None, patience_seconds)

    def agree(self, rerun: T | None) -> T | None:
        return self._in_step("agree", rerun, lambda reruns: next(filter(None, reruns), None))

    def release_later(self, call: ReleaseCall) -> None:
        def for_all(calls: list[ReleaseCall]) -> Usage:
            self._own.release_later(merge.releases(calls))
            return self._own.send_release()

        self._usage = self._in_step("release", call, for_all) or Usage()
        if not self._is_apart:
            self._has_cards = False

    def send_release(self) -> Usage:
        usage, self._usage = self._usage, Usage()
        return usage

    def finish(self) -> None:
        """Mark the end of this rank's tests. Rank 0 has the lease, so it waits for the others'."""
        if not self.leads:
            return self._group.tell("end", (self._group.rank, None))
        if not self._is_apart:
            self._others_run_on = True
            self._in_step("end", None, lambda messages: None)
        if self._is_apart and self._others_run_on:
            self._group.await_all("end")
        return None

    @property
    def is_outlived(self) -> bool:
        return self.leads and self._is_apart and not self._group.have_all_left()

    def close(self) -> None:
        self._group.close()


def _order_of(requests: list[_Request]) -> list[str]:
    """Order the cards: each rank's own, and then the rest."""
    own = [r.visible[rank % len(r.visible)] for rank, r in enumerate(requests) if r.visible]
    return list(dict.fromkeys([*own, *(uuid for r in requests for uuid in r.visible)]))
