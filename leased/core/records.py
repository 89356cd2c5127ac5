"""What is remembered of a test and of a project, and how one more run changes that."""

from statistics import median_high
from typing import Literal, NamedTuple

from leased.core.figures import Measurement
from leased.core.lease import Lease
from leased.core.needs import Need
from leased.protocol import LearnedSize
from leased.terms import NEEDS

RUNS_KEPT = 5  # their median ignores two odd runs, and follows a lasting change after three
WEEK_SECONDS = 7 * 86400
# A test's `needs` expires, since it may have been mended. If not, that costs one second run.
NEEDS_WEEKS = 4
LEAST_MARGIN = 0.01  # over a learned peak, since even equal runs may differ a little next time
MOST_MARGIN = 0.10  # so that one odd run does not waste room on all the others


class Facts(NamedTuple):
    """What a project has shown on this host."""

    context_bytes: int = 0
    largest_bytes: int | None = None
    worker_card: Literal["unknown", "first", "nth"] = "unknown"  # what its xdist worker N uses
    # Whose numbers its suites have for the cards. A child that has lost the meter reads any as the
    # host's, so only a project that goes by numbers gets its own, until it shows such a child.
    numbers: Literal["unknown", "own", "host"] = "unknown"
    ram_bytes: int = 0  # the most that a process of its last suite had of the host's memory

    def with_largest(self, size_bytes: int) -> "Facts":
        return self._replace(largest_bytes=max(self.largest_bytes or 0, size_bytes))


class Most(NamedTuple):
    """The largest figures that some runs have shown. `LearnedSize` in proto/ says what each is."""

    peak_bytes: int = 0
    cards: int = 0
    pooled_bytes: int = 0
    served_bytes: int = 0
    total_bytes: int = 0
    leaves_bytes: int = 0

    def join(self, other: "Most") -> "Most":
        return Most._make(map(max, self, other))


class Record(NamedTuple):
    """The last few runs of one name, and its largest of the last two weeks in which it ran.

    The legs of a CI matrix share names, so any number of small runs may follow a large one.
    """

    peak_bytes: tuple[int, ...]
    counts: tuple[int, ...]
    seconds: float | None = None  # None until a run has passed
    fixture_bytes: int = 0
    is_counted: bool = False  # the meter's count explains its size
    week: int = 0  # 0 if it was imported or migrated, and has not run since
    this_week: Most = Most()
    week_before: Most = Most()
    needs: int = 0  # an index into NEEDS
    needs_since: int = 0  # a week

    def most(self) -> Most:
        last_runs = Most(peak_bytes=max(self.peak_bytes), cards=max(self.counts))
        return Most._make(map(max, last_runs, self.this_week, self.week_before))

    def _gpu_peaks(self) -> list[int]:
        return [peak for peak, cards in zip(self.peak_bytes, self.counts, strict=True) if cards]

    def expected(self, is_metered: bool = True, can_repeat: bool = True) -> Most:
        """What the next run is expected to need: more, where a wrong guess costs more.

        A lease that can grow follows the usual run, so one broken branch costs the others nothing.
        If a refused growth would fail the test, it gets the largest of the last runs. If the meter
        does not see all that it takes, it gets the largest of the last weeks.
        """
        most, peaks = self.most(), self._gpu_peaks()
        if not (peaks and is_metered and self.is_counted):
            return most
        pick = median_high if can_repeat else max
        peak, cards = pick(peaks), pick([cards for cards in self.counts if cards])
        total = max(most.total_bytes - (most.peak_bytes - peak), 0)
        return most._replace(peak_bytes=peak, cards=cards, total_bytes=total)

    def need(self, is_metered: bool = True, can_repeat: bool = True) -> Need:
        """The expected run, with a margin that is as wide as its runs have differed."""
        run = self.expected(is_metered, can_repeat)
        spread = max(run.peak_bytes, *self.peak_bytes) - min(self._gpu_peaks(), default=0)
        margin = min(max(spread, run.peak_bytes * LEAST_MARGIN), run.peak_bytes * MOST_MARGIN)
        return Need(
            bytes=run.peak_bytes + int(margin),
            count=run.cards,
            source="learned",
            seconds=self.seconds,
            fixture_bytes=self.fixture_bytes,
            total_bytes=max(run.total_bytes, run.pooled_bytes, run.served_bytes),
            leaves_bytes=run.leaves_bytes,
        )

    def as_message(self, project: str, name: str) -> LearnedSize:
        """The record as it is exported. The largest of the last weeks replaces the oldest run."""
        most, peaks, counts = self.most(), list(self.peak_bytes), list(self.counts)
        if most.peak_bytes > max(peaks) or most.cards > max(counts):
            peaks[0], counts[0] = most.peak_bytes, most.cards
        return LearnedSize(
            project=project,
            name=name,
            peak_bytes=tuple(peaks),
            counts=tuple(counts),
            seconds=self.seconds,
            fixture_bytes=self.fixture_bytes,
            allocator_only=self.is_counted,
            pooled_bytes=most.pooled_bytes,
            served_bytes=most.served_bytes,
            total_bytes=most.total_bytes,
            leaves_bytes=most.leaves_bytes,
            needs=NEEDS[self.needs],
        )

    def is_trusted(self) -> bool:
        """Whether the record may size a lease: a run has passed, or several have used no card.

        Without the second case, a test that never passes would empty a card on every run.
        """
        return self.seconds is not None or (len(self.counts) > 1 and not self.most().cards)

    def merged(self, imported: "Record") -> "Record":
        """Combine this record with one from another host. Nothing is lowered."""
        most, other, usual = self.most(), imported.most(), imported.expected()
        # It has outgrown a lease here, and must have a whole card to show by how much.
        is_in_doubt = self.seconds is None and most.cards and not self.is_counted
        users = [record for record in (self, imported) if record.most().cards] or [self]
        return self._replace(
            peak_bytes=tuple(max(peak, usual.peak_bytes) for peak in self.peak_bytes),
            counts=tuple(max(cards, usual.cards) for cards in self.counts),
            seconds=imported.seconds if self.seconds is None and not is_in_doubt else self.seconds,
            fixture_bytes=max(self.fixture_bytes, imported.fixture_bytes),
            is_counted=all(record.is_counted for record in users),
            this_week=self.this_week if most.join(other) == most else self.this_week.join(other),
            needs=max(self.needs, imported.needs),
        )

    def followed_by(self, run: "Record") -> "Record":
        """Add one more run, which is given as a record of its own."""
        seconds, most = run.seconds, self.most()
        [peak], [cards] = run.peak_bytes, run.counts
        if self.seconds is not None:
            is_covered = peak <= most.peak_bytes and cards <= most.cards
            if seconds is None and is_covered:  # it may have stopped short
                return self
            if seconds is None:  # it has used more cards, which says nothing against the usual size
                peak = max(peak, self.expected().peak_bytes)
            seconds = self.seconds if seconds is None else (self.seconds + seconds) / 2
        if run.week == self.week:
            this_week, week_before = self.this_week.join(run.this_week), self.week_before
        else:
            this_week, week_before = run.this_week, self.this_week if self.week else most
        # A leg that stays on the CPU says nothing of how the others use a card.
        habits = self if most.cards and not cards else run._replace(seconds=seconds)
        runs = list(zip(self.peak_bytes, self.counts, strict=True))
        if not cards and (this_week.cards or week_before.cards):  # nor does it push their runs out
            runs = [(size, count) for size, count in runs if count]
        peaks, counts = zip(*[*runs, (peak, cards)][-RUNS_KEPT:], strict=True)
        since = self.needs_since or run.week
        needs = self.needs if run.week - since <= NEEDS_WEEKS else 0
        return habits._replace(
            peak_bytes=peaks,
            counts=counts,
            week=run.week,
            this_week=this_week,
            week_before=week_before,
            needs=needs,
            needs_since=since if needs else 0,
        )


def record_after(known: Record | None, lease: Lease, used: Measurement, at: float) -> Record | None:
    """The test's record with one more run. `at` is Unix time."""
    activity, week = lease.activity, int(at // WEEK_SECONDS)
    has_passed = used.is_whole and lease.outcome == "passed"
    count = max(used.cards, 1) if lease.outcome == "retried" else used.cards
    most = Most(
        used.peak_bytes, count, total_bytes=used.total_bytes, leaves_bytes=used.leaves_bytes
    )
    if known and not used.is_counted:  # samples can miss a spike, so they only ever raise a size
        most = most.join(known.most())
    # A size that came from samples stays in doubt until a count accounts for nearly all of it.
    is_explained = not known or used.peak_bytes * (1 + MOST_MARGIN) >= known.most().peak_bytes
    run = Record(
        peak_bytes=(used.peak_bytes,),
        counts=(count,),
        seconds=lease.told_at - lease.granted_at if has_passed else None,
        fixture_bytes=activity.fixture_bytes,
        is_counted=used.is_counted and (is_explained or bool(known and known.is_counted)),
        week=week,
        this_week=most,
    )
    if known and lease.met_cap(used.is_counted) and lease.need.source != "declared":
        # Some tests cannot run twice, and they must not meet the same cap in every job.
        known = known._replace(seconds=None)
    if not (used.is_whole or known or activity.needs):
        return None
    record = known.followed_by(run) if known else run
    if activity.needs in NEEDS[1:]:
        return record._replace(needs=NEEDS.index(activity.needs), needs_since=week)
    return record
