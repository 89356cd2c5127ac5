"""The machine's last events, to be written out if it raises. The simulator replays the file."""

from pathlib import Path

from leased.core.events import Event, FileSizesSent, Planned, Rules, SizesRead
from leased.core.snapshot import Snapshots
from leased.structs import to_json

EVENTS_KEPT = 5000  # at least, and at most twice as many. Each test or size in one counts too
# At most so many items of the state are copied for each event, or a large state would take all the time.
COPIES_FOR_EACH_EVENT = 10

Entry = tuple[float, Event | Rules]


class Recorder:
    """Keeps the last two stretches of events, each with events that rebuild the state at its start."""

    def __init__(self, rules: Rules, view: Snapshots) -> None:
        self._first: Entry = 0.0, rules
        self._view = view
        self._starts: list[list[Entry]] = [[]]
        self._stretches: list[list[Entry]] = [[]]
        self._room = EVENTS_KEPT  # in the latest stretch

    def note(self, event: Event, now: float) -> None:
        if self._room <= 0:
            self._starts = [self._starts[-1], [(now, step) for step in self._view.as_events(now)]]
            self._stretches = [self._stretches[-1], []]
            copied = sum(_weight(step) for _, step in self._starts[-1])
            self._room = max(EVENTS_KEPT, copied // COPIES_FOR_EACH_EVENT)
        self._room -= _weight(event)
        self._stretches[-1].append((now, event))

    def write(self, path: Path) -> None:
        with path.open("w") as file:
            for entries in ([self._first], self._starts[0], *self._stretches):
                file.writelines(to_json([at, type(e).__name__, e]) + "\n" for at, e in entries)


def _weight(event: Event | Rules) -> int:
    """Count an event as 1, plus 1 for each test or size in it."""
    if isinstance(event, FileSizesSent | SizesRead):
        return 1 + len(event.records)
    return 1 + len(event.tests) if isinstance(event, Planned) else 1
