"""What the run's closing lines say. Workers send theirs to the controller."""

import math
import warnings
from typing import Any

import pytest

from leased.client.connection import Message
from leased.text import plural, printable
from leased.units import GIB, MIB, Size, format_duration


class Summary:
    def __init__(self, threshold: Size | None) -> None:
        self._threshold = threshold
        # Plain data, which xdist can carry.
        self.counts = {"leases": 0, "waited": 0.0, "reruns": 0, "too_big": 0, "unmeasured": 0}
        self.longest: list[Any] = [0.0, ""]
        self.large: list[list[Any]] = []

    def note_wait(self, name: str, seconds: float) -> None:
        self.counts["waited"] += seconds
        self.longest = max(self.longest, [seconds, name])

    def export(self) -> list[Any]:
        return [self.counts, self.longest, self.large]

    def merge(self, exported: list[Any]) -> None:
        counts, longest, large = exported
        for name, value in counts.items():
            self.counts[name] += value
        self.longest = max(self.longest, longest)
        self.large += large

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self.counts
        if self._threshold:
            terminalreporter.section(
                f"leased: {plural(len(self.large), 'test')} over {self._threshold}"
            )
            for peak, waited, name, marker in sorted(self.large, reverse=True):
                figures = f"{exact(peak):>10}  waited {format_duration(waited):<5}"
                terminalreporter.write_line(f"{figures} {printable(name)}  {marker}")
            if counts["unmeasured"]:
                terminalreporter.write_line(
                    f"{plural(int(counts['unmeasured']), 'test')} could not be measured."
                )
        line = f"leased: {plural(int(counts['leases']), 'lease')}, {format_duration(counts['waited'])} spent waiting"
        if self.longest[0] >= 1:
            line += f" (longest: {format_duration(self.longest[0])}, {printable(self.longest[1])})"
        if counts["reruns"]:
            line += f", {counts['reruns']} run again with more memory"
        terminalreporter.write_line(line)
        if counts["too_big"]:
            terminalreporter.write_line(
                f"leased: {plural(int(counts['too_big']), 'test')} skipped as too big for this host. "
                "See -rs, or fail them with --leased-strict.",
                yellow=True,
            )


def exact(size_bytes: int) -> str:
    return (
        f"{size_bytes / GIB:.2f} GiB" if size_bytes >= GIB // 10 else f"{size_bytes / MIB:.1f} MiB"
    )


def marker_for(usage: Message) -> str:
    peak_bytes, count = usage["peak_bytes"] or 0, usage["count"]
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
