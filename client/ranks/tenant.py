"""One rank's part in its group's tenant. Local rank 0 speaks to the daemon for them all.

Ranks that fall out of step (one has failed and the others hang, or they run different tests) go
their own ways, under one lease of whole cards for the rest of the run.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from leased.client.ranks import merge
from leased.client.ranks.group import Group, OutOfStep
from leased.client.ranks.launch import Launch
from leased.client.tenant import Tenant, Waiter
from leased.errors import Unreachable
from leased.protocol import (
    AcquireCall,
    Activity,
    Demand,
    Grant,
    Held,
    HelloCall,
    Refusal,
    ReleaseCall,
    Usage,
    Welcome,
)
from leased.structs import changed

# A rank that has failed may have left the others in a collective, which only its going on can end.
AFTER_FAILURE_SECONDS = 30.0

T = TypeVar("T")
R = TypeVar("R")


class _Request(NamedTuple):
    call: AcquireCall
    visible: list[str]
    is_fixed: bool


class _ForAll(Waiter):
    def __init__(self, own: Waiter) -> None:
        self._own = own

    def complete(self, call: AcquireCall) -> AcquireCall:
        self._own.complete(call)  # which sends the plan to a new daemon
        return call

    def tell(self, text: str) -> None:
        self._own.tell(text)


class Rank(Tenant):
    def __init__(self, hello: HelloCall, launch: Launch, require: bool, timeout: float) -> None:
        self._launch, self._timeout_seconds = launch, timeout
        self._group: Group | None = None
        self._order: list[str] | None = None
        self._others_held: list[Held] = []
        self._answer: Grant | Refusal = Grant()
        self._usage = Usage()
        self._own_call = AcquireCall()
        self.is_apart = self._others_run_on = False
        super().__init__(hello, require=require)

    def _introduce(self, hello: HelloCall) -> None:
        group = Group(self._launch)
        if not group.peers:
            return super()._introduce(hello)
        self._group, self.has_ranks, self.sends_plans = group, True, not group.rank
        self.can_repeat = not self._launch.spans_hosts  # the other hosts could not be told

        def for_all(allowed: list[Sequence[str]]) -> tuple[str, bool]:
            cards = list(dict.fromkeys(uuid for own in allowed for uuid in own))
            Tenant._introduce(self, changed(hello, cards=cards, ranks=len(allowed)))  # noqa: SLF001
            return hello.key, any(own != allowed[0] for own in allowed)

        try:
            key, differ = group.exchange("join", hello.cards, for_all)
        except OutOfStep:
            raise Unreachable("another rank could not start") from None
        if self.cards:
            self.cards.is_given = differ
        if group.rank:
            super()._introduce(HelloCall(rank=True, key=key))

    def _in_step(
        self, step: str, word: T, decide: Callable[[list[T]], R], patience: float | None = None
    ) -> R | None:
        assert self._group
        try:
            return None if self.is_apart else self._group.exchange(step, word, decide, patience)
        except OutOfStep as reason:
            self._go_apart(self._group, reason.last_word)
            return None

    def _go_apart(self, group: Group, last_word: object) -> None:
        self.is_apart, self.can_repeat = True, False
        if not group.rank:
            self._unsent_release = ReleaseCall(outcome="unused")
            super().send_release()
            demand = Demand(
                exclusive=True, count=min(len(group.peers) + 1, len(self.welcome.order))
            )
            call = changed(self._own_call, name="(ranks out of step)", demand=demand, startup=False)
            self._order = self._order or list(getattr(self._answer, "order", ()))
            self._answer = super().acquire(call, self._timeout_seconds, Waiter())
            group.tell("apart", self._answer)
        elif isinstance(last_word, Grant | Refusal):
            self._answer = last_word
        elif last_word is EOFError:
            self._answer = Refusal(
                cause="cancelled", message="local rank 0 has left, with the lease."
            )
        else:
            group.tell("apart", None)

    def pinned_order(self) -> list[str] | None:
        return self._order if self._group else super().pinned_order()

    def acquire(self, call: AcquireCall, timeout_seconds: float, waiter: Waiter) -> Grant | Refusal:
        if not self._group:
            return super().acquire(call, timeout_seconds, waiter)

        def for_all(requests: list[_Request]) -> Grant | Refusal:
            calls = [request.call for request in requests]
            self._own_call = merge.requests(calls)
            self._others_held = [entry for other in calls[1:] for entry in other.held]
            if any(request.is_fixed for request in requests):
                self._order = _order_of(requests)
            if len({call.name for call in calls}) > 1:
                self._others_run_on = True
                raise OutOfStep
            return Tenant.acquire(self, self._own_call, timeout_seconds, _ForAll(waiter))

        cards = self.cards
        view = (cards.visible(), cards.fixed() is not None) if cards else ([], False)
        if answer := self._in_step("acquire", _Request(waiter.complete(call), *view), for_all):
            self._answer = answer
        if self._group.rank:
            self.ask(self._hello, Welcome)  # a new daemon must hear whose this process is
        return self._answer

    def measure(self, activity: Activity) -> Usage:
        if self._group and (self._group.rank or self.is_apart):
            return Usage()
        return super().measure(
            changed(activity, held=merge.held([*activity.held, *self._others_held]))
        )

    def weigh(self, activity: Callable[[], Activity], in_doubt: bool, failed: bool) -> Usage:
        if not self._group:
            return super().weigh(activity, in_doubt, failed)

        def for_all(words: list[tuple[Activity, bool]]) -> Usage:
            runs, doubts = zip(*words, strict=True)
            return Tenant.measure(self, merge.activities(runs)) if any(doubts) else Usage()

        patience = AFTER_FAILURE_SECONDS if failed else None
        return self._in_step("weigh", (activity(), in_doubt), for_all, patience) or Usage()

    def agree(self, wish: T | None) -> T | None:
        if not self._group:
            return wish
        return self._in_step("agree", wish, lambda wishes: next(filter(None, wishes), None))

    def release_later(
        self, grant: Grant, outcome: str, activity: Activity | None, forget: bool = False
    ) -> None:
        super().release_later(grant, outcome, activity, forget)
        if self._group and (call := self._unsent_release):
            self._unsent_release = None
            self._usage = self._in_step("release", call, self._release_for_all) or Usage()

    def _release_for_all(self, calls: list[ReleaseCall]) -> Usage:
        self._unsent_release = merge.releases(calls)
        return super().send_release()

    def send_release(self) -> Usage:
        usage, self._usage = self._usage, Usage()
        return usage if self._group else super().send_release()

    def finish(self) -> None:
        """Rank 0 holds the lease, so it stays while others have tests left."""
        if not (group := self._group):
            return
        if group.rank:
            return group.tell("end", (group.rank, None))
        if not self.is_apart:
            self._others_run_on = True
            self._in_step("end", None, lambda words: None)
        if self.is_apart and self._others_run_on:
            group.await_all("end")

    def close(self) -> None:
        if self._group:
            self._group.close()
        super().close()


def _order_of(requests: list[_Request]) -> list[str]:
    """Each rank's own card, and then the rest."""
    own = [r.visible[rank % len(r.visible)] for rank, r in enumerate(requests) if r.visible]
    return list(dict.fromkeys([*own, *(uuid for r in requests for uuid in r.visible)]))
