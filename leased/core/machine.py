"""The scheduler: `handle(event, now)` changes the state, and returns what to do.

Each event goes to one function of `transitions/`. What those write is decided by functions that only
read: `sizing.py`, `queue/`, `ledger.py` and `metering/`.
"""

from collections.abc import Callable
from typing import Any

from leased.core import events, ledger, outputs
from leased.core.events import Action, Event, SampleSoon
from leased.core.figures import Sample
from leased.core.queue.decisions import Effort
from leased.core.snapshot import Snapshots
from leased.core.state import State
from leased.core.transitions import cards, growth, learning, leases, requests, scheduling, tenants
from leased.core.transitions.step import Step

THOROUGH_SECONDS = 1.0  # between passes that look at every waiter, which are slow in a long queue
_TRANSITIONS: dict[type, Callable[[Step, Any], None]] = {
    events.CardFound: cards.found,
    Sample: cards.sampled,
    events.CardLost: cards.lost,
    events.CardRemoved: cards.removed,
    events.Recovered: cards.recovered,
    events.Claimed: cards.claimed,
    events.Drained: cards.drained,
    events.Joined: tenants.joined,
    events.Adopted: tenants.adopted,
    events.Left: tenants.left,
    events.SizesRead: learning.sizes_read,
    events.FileSizesSent: learning.file_sizes_sent,
    events.Planned: learning.planned,
    events.Requested: requests.requested,
    events.Withdrawn: requests.withdrawn,
    events.Cancelled: requests.cancelled,
    events.Released: requests.released,
    events.GrowthAsked: growth.asked,
    events.CutShort: requests.cut_short,
    events.Confirmed: leases.confirmed,
    events.NextTestBegun: leases.next_test_begun,
    events.Measured: leases.measured,
    events.Tick: scheduling.ticked,
}
# These events lead to a pass over the queue only if their transition asks for one.
_QUIET = (
    Sample | events.Joined | events.SizesRead | events.FileSizesSent | events.Requested | events.Confirmed
    | events.NextTestBegun | events.Measured | events.Released
)  # fmt: skip


class Machine:
    """Owns the scheduler's state. Others read that through `view`."""

    def __init__(self, rules: events.Rules) -> None:
        self._state = State(rules)
        self.view = Snapshots(self._state)
        self._thorough_at = 0.0

    def handle(self, event: Event, now: float) -> list[Action]:
        state = self._state
        step = Step(state, now, needs_scheduling=not isinstance(event, _QUIET))
        before = self._prospects(event, now)
        _TRANSITIONS[type(event)](step, event)
        leases.answer_those_sampled(step)
        if isinstance(event, Sample | events.Left | events.CardLost | events.CardRemoved):
            tenants.sweep(state)
        if step.needs_scheduling or before != self._prospects(event, now):
            effort = Effort.TICK if isinstance(event, events.Tick) else Effort.QUICK
            if effort is Effort.TICK and now - self._thorough_at >= THOROUGH_SECONDS:
                effort, self._thorough_at = Effort.THOROUGH, now
            scheduling.serve(step, effort)
        if isinstance(event, Sample) and cards.wants_list(state, event):
            step.actions.append(SampleSoon([event.card], listed=True))
        unsaved = (tenant for tenant in step.unsaved.values() if not tenant.gone)
        return step.actions + [events.Save(t.id, outputs.saved(t)) for t in unsaved]

    def _prospects(self, event: Event, now: float) -> object:
        """All that a sample could change for waiters. Most change none of it, and need no pass."""
        state = self._state
        if not isinstance(event, Sample) or not state.requests:
            return None
        card = state.cards[event.card]
        unsure = sum(request.awaits_sample(card, now) for request in state.requests.values())
        is_lingering = now < card.use.lingering_until
        return ledger.room_on(state, card), is_lingering, unsure, card.health, card.lost
