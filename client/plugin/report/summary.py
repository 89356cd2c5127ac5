"""What the run's closing lines say. Workers send theirs to the controller."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pytest

from leased import structs
from leased.client import compat
from leased.client.plugin import shield
from leased.protocol import Usage
from leased.text import plural, printable
from leased.units import GIB, MIB, Size, format_duration


class Large(NamedTuple):
    peak_bytes: int
    waited_seconds: float
    name: str
    marker: str


class _Export(NamedTuple):
    counts: Mapping[str, int]
    waited_seconds: float
    longest_seconds: float
    longest_name: str
    large: Sequence[Large]
    notices: Sequence[str]


@shield.shielded
class Summary:
    def __init__(self, threshold: Size | None, limits_met: Collection[str]) -> None:
        self._threshold, self._limits_met = threshold, limits_met
        self.counts: Counter[str] = Counter()
        self.large: list[Large] = []
        self._waited_seconds, self._longest = 0.0, (0.0, "")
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

    def notices(self) -> list[str]:
        return list(
            dict.fromkeys(
                [*compat.missing.values(), *shield.bugs[:1], *self._limits_met, *self._notices]
            )
        )

    def export(self) -> str:
        return structs.to_json(
            _Export(self.counts, self._waited_seconds, *self._longest, self.large, self.notices())
        )

    def merge(self, exported: str) -> None:
        other = structs.read(_Export, json.loads(exported))
        self.counts.update(other.counts)
        self._waited_seconds += other.waited_seconds
        self._longest = max(self._longest, (other.longest_seconds, other.longest_name))
        self.large += other.large
        self._notices += other.notices

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts, (longest, longest_name) = self.counts, self._longest
        for notice in self.notices():
            terminalreporter.write_line(f"leased: {printable(notice)}", yellow=True)
        if self._threshold:
            terminalreporter.section(
                f"leased: {plural(len(self.large), 'test')} over {self._threshold}"
            )
            for peak, waited, name, marker in sorted(self.large, reverse=True):
                figures = f"{exact(peak):>10}  waited {format_duration(waited):<5}"
                terminalreporter.write_line(f"{figures} {printable(name)}  {marker}")
            if counts["unmeasured"]:
                terminalreporter.write_line(
                    f"{plural(counts['unmeasured'], 'test')} could not be measured."
                )
        line = f"leased: {plural(counts['leases'], 'lease')}, {format_duration(self._waited_seconds)} spent waiting"
        if longest >= 1:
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


def exact(size_bytes: int) -> str:
    return (
        f"{size_bytes / GIB:.2f} GiB" if size_bytes >= GIB // 10 else f"{size_bytes / MIB:.1f} MiB"
    )


def marker_for(usage: Usage) -> str:
    peak_bytes, count = usage.peak_bytes or 0, usage.count
    memory = f"{math.ceil(peak_bytes / GIB * 10) / 10:g}GiB"
    return f'@pytest.mark.gpu(memory="{memory}"' + (f", count={count})" if count > 1 else ")")


def warn(item: pytest.Item, text: str) -> None:
    """Into the warnings summary without being raised, so that `-W error` changes no outcome."""
    path, line, _ = item.location
    category = pytest.PytestWarning
    message = warnings.WarningMessage(category(f"leased: {text}"), category, path, (line or 0) + 1)
    details = {
        "warning_message": message,
        "when": "runtest",
        "nodeid": item.nodeid,
        "location": None,
    }
    item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
