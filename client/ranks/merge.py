"""Several ranks' messages as one tenant's."""

from collections import Counter
from collections.abc import Iterable, Sequence

from leased.protocol import AcquireCall, Activity, Fixture, Held, ReleaseCall
from leased.structs import changed

_WORST_FIRST = ("retried", "failed", "passed", "skipped", "unused")


def held(entries: Iterable[Held]) -> list[Held]:
    """Merge holdings by taking the most of each figure, since every rank reads the same meter."""
    merged: dict[str, Held] = {}
    for entry in entries:
        so_far = merged.get(entry.card, entry)
        most = {name: max(size, getattr(so_far, name)) for name, size in vars(entry).items()}
        merged[entry.card] = changed(so_far, **most)
    return list(merged.values())


def requests(calls: Sequence[AcquireCall]) -> AcquireCall:
    """Merge requests into one that never sheds: a fixture ended on one rank would hang the rest."""
    fixtures: dict[str, Counter[str]] = {}
    for fixture in (fixture for call in calls for fixture in call.live):
        fixtures[fixture.name] = fixtures.get(fixture.name, Counter()) | Counter(fixture.bytes)
    return changed(
        next((call for call in calls if not call.demand or call.demand.count != 0), calls[0]),
        held=held(entry for call in calls for entry in call.held),
        live=[Fixture(name=name, bytes=sizes) for name, sizes in fixtures.items()],
        shed=max(call.shed for call in calls),
        repeats=False,  # one that is refused leaves the others in a collective
        sheds=False,
        keeps=False,
    )


def activities(runs: Sequence[Activity]) -> Activity:
    return Activity(
        held=held(entry for run in runs for entry in run.held),
        idle=all(run.idle for run in runs),
        children=any(run.children for run in runs),
        fixture_bytes=max(run.fixture_bytes for run in runs),
        crowded_out=any(run.crowded_out for run in runs),
        needs=next(filter(None, (run.needs for run in runs)), ""),
    )


def releases(calls: Sequence[ReleaseCall]) -> ReleaseCall:
    reported = [call.activity for call in calls if call.activity]
    return changed(
        calls[0],
        outcome=min((call.outcome for call in calls), key=_WORST_FIRST.index),
        activity=activities(reported) if len(reported) == len(calls) else None,
        forget=any(call.forget for call in calls),
    )
