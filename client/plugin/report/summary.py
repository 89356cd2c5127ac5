"""The closing lines of a pytest run: notices, large tests, and counts of leases and waits."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from leased import structs
from leased.client import compat
from leased.client.plugin import bugs
from leased.protocol import Usage
from leased.text import plural, printable
from leased.units import GIB, MIB, Size, format_duration

NAMED_WAIT_SECONDS = 1.0  # the longest wait is named from here on. A shorter one is routine


class LargeTest(NamedTuple):
    """A line of `--leased-report`."""

    peak_bytes: int
    waited_seconds: float
    name: str
    marker: str


class _Export(NamedTuple):
    """An xdist worker's summary, on its way to the controller."""

    counts: Mapping[str, int]
    waited_seconds: float
    longest_seconds: float
    longest_name: str
    large: Sequence[LargeTest]
    notices: Sequence[str]


@bugs.caught_in_hooks
class Summary:
    """Collects what the closing lines say, and prints them."""

    def __init__(self, threshold: Size | None, limits_met: Collection[str]) -> None:
        self.threshold = threshold  # of `--leased-report`
        self._limits_met = limits_met  # the daemon's notices, which grow with the run
        self.counts: Counter[str] = Counter()
        self.large: list[LargeTest] = []
        self._waited_seconds = 0.0
        self._longest = 0.0, ""  # the longest wait, and whose it was
        self._notices: list[str] = []
        self._has_faulted = False

    def note_wait(self, name: str, seconds: float) -> None:
        self._waited_seconds += seconds
        self._longest = max(self._longest, (seconds, name))

    def note(self, notice: str) -> None:
        self._notices.append(notice)

    def note_fault(self, name: str, fault: str) -> None:
        if fault and not self._has_faulted:
            self._has_faulted = True
            self._notices.append(
                f"{name} broke its process with {fault}. All later CUDA work in that process "
                "fails, as it would without leased, and no size is learned from it."
            )

    def _all_notices(self) -> list[str]:
        found = [*compat.missing.values(), *bugs.noted[:1], *self._limits_met, *self._notices]
        return list(dict.fromkeys(found))

    def export(self) -> str:
        """Return a worker's summary as JSON, for its controller to `merge`."""
        longest_seconds, longest_name = self._longest
        export = _Export(
            counts=self.counts,
            waited_seconds=self._waited_seconds,
            longest_seconds=longest_seconds,
            longest_name=longest_name,
            large=self.large,
            notices=self._all_notices(),
        )
        return structs.to_json(export)

    def merge(self, exported: str) -> None:
        other = structs.read(_Export, json.loads(exported))
        self.counts.update(other.counts)
        self._waited_seconds += other.waited_seconds
        self._longest = max(self._longest, (other.longest_seconds, other.longest_name))
        self.large += other.large
        self._notices += other.notices

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self.counts
        longest, longest_name = self._longest
        for notice in self._all_notices():
            terminalreporter.write_line(f"leased: {printable(notice)}", yellow=True)
        if self.threshold:
            terminalreporter.section(
                f"leased: {plural(len(self.large), 'test')} over {self.threshold}"
            )
            for peak, waited, name, marker in sorted(self.large, reverse=True):
                figures = f"{exact_size(peak):>10}  waited {format_duration(waited):<5}"
                terminalreporter.write_line(f"{figures} {printable(name)}  {marker}")
            if counts["unmeasured"]:
                terminalreporter.write_line(
                    f"{plural(counts['unmeasured'], 'test')} could not be measured."
                )
        line = f"leased: {plural(counts['leases'], 'lease')}, {format_duration(self._waited_seconds)} spent waiting"
        if longest >= NAMED_WAIT_SECONDS:
            line += f" (longest: {format_duration(longest)}, {printable(longest_name)})"
        if counts["reruns"]:
            line += f", {counts['reruns']} run again"
        terminalreporter.write_line(line)
        if counts["too_big"]:
            terminalreporter.write_line(
                f"leased: {plural(counts['too_big'], 'test')} skipped as too big for this host. "
                "See -rs, or fail them with --leased-strict.",
                yellow=True,
            )


def exact_size(size_bytes: int) -> str:
    """Format a size with enough digits to compare it with a limit."""
    return (
        f"{size_bytes / GIB:.2f} GiB" if size_bytes >= GIB // 10 else f"{size_bytes / MIB:.1f} MiB"
    )


def marker_for(usage: Usage) -> str:
    """The `gpu` marker that covers this usage, rounded up to a tenth of a GiB."""
    peak_bytes, count = usage.peak_bytes or 0, usage.count
    memory = f"{math.ceil(peak_bytes / GIB * 10) / 10:g}GiB"
    return f'@pytest.mark.gpu(memory="{memory}"' + (f", count={count})" if count > 1 else ")")
