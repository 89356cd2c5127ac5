"""`--leased-sizes-update`: write what the job has measured to the repository's file of sizes.

Figures are rounded, and change only when a test really has, so that the file makes few diffs.
"""

import fcntl
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from leased import structs
from leased.client.naming import CONTROLLER
from leased.client.plugin import bugs
from leased.client.plugin.declare import sizes_file
from leased.client.plugin.declare.sizes_file import FIGURES, HostCards, larger
from leased.client.tenant import Tenant
from leased.errors import BadInput, LeasedError
from leased.protocol import LearnedSize, Sizes
from leased.structs import changed
from leased.terms import TOLERANCE_BYTES
from leased.text import plural, printable
from leased.units import advertised_bytes

SHRUNK_SHARE = 0.75  # a size is lowered only below this share of the file's. Less is noise
SIZE_BITS = 4  # a size is rounded up to so many significant bits, so by an eighth at most
# Durations only order the tests, and differ from host to host. So each is rounded to one of these,
# and is rewritten only if it has changed both by this ratio and by this many seconds.
DURATIONS = (sizes_file.DEFAULT_SECONDS, 0.5, 2, 5, 20, 60, 300, 1200, 3600)
CHANGED_RATIO = 4
CHANGED_SECONDS = 3


@bugs.caught_in_hooks
class Updater:
    """Updates the file as the session ends. xdist's workers send their sizes to the controller."""

    def __init__(self, tenant: Tenant, path: Path) -> None:
        self._tenant, self._path = tenant, path
        self._sizes, self._measured_on = tenant.measured_sizes, tenant.measured_on
        self._outcome = ""

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent, cards = getattr(node, "workeroutput", {}).pop("leased_sizes", ("{}", ()))
        self._measured_on.update(cards)
        self._sizes += structs.read(Sizes, json.loads(sent)).sizes

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["leased_sizes"] = structs.to_json(Sizes(sizes=self._sizes)), [*self._measured_on]
            return
        # A collection has no name, and a controller matters only if it has servers on a card.
        tests = [s for s in self._sizes if s.name and (s.name != CONTROLLER or any(s.counts))]
        cards = [self._tenant.card(uuid) for uuid in self._tenant.link.welcome.order]
        used = [card for card in cards if card.uuid in self._measured_on] or cards
        sizes = [advertised_bytes(card.capacity_bytes) for card in used]
        host = HostCards(max(sum(card.slice is None for card in cards), 1), card_bytes=max(sizes))
        try:
            count = update(self._path, tests, host, is_mixed=min(sizes) < max(sizes))
            self._outcome = f"{plural(count, 'size')} changed in {self._path}"
        except LeasedError as error:
            self._outcome = f"the sizes were not written: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"leased: {printable(self._outcome)}")


def update(
    path: Path, measured: Iterable[LearnedSize], host: HostCards, is_mixed: bool = False
) -> int:
    """Write a job's sizes to the file. Returns how many entries have changed.

    With `is_mixed`, some tests ran on smaller cards than `host` says, so no size is lowered.
    """
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # shards of one suite may end together
            return _update_locked(path, measured, host, is_mixed)
        finally:
            os.close(folder)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _update_locked(
    path: Path, measured: Iterable[LearnedSize], host: HostCards, is_mixed: bool
) -> int:
    file = sizes_file.read(path, may_be_missing=True)
    runs: dict[str, LearnedSize] = {}
    for run in measured:  # under --dist each, a test has several
        runs[run.name] = larger(runs.get(run.name, run), run)
    changes = {}
    for name, run in runs.items():
        old = file.sizes.get(name)
        new = _updated(old, run)
        if old and (is_mixed or not _may_lower(old, host, file.largest_host)):
            new = larger(old, new)
        if new != old:
            changes[name] = sizes_file.line_for(new)
    largest = file.largest_host.join(host)
    if changes or largest != file.largest_host or not path.exists():
        file.lines.update(changes)
        file.largest_host = largest
        sizes_file.write(path, file)
    return len(changes)


def _updated(old: LearnedSize | None, new: LearnedSize) -> LearnedSize:
    """Return a test's new entry. Each figure stays, unless the last run has really changed it."""
    was = old or LearnedSize(peak_bytes=(0,), counts=(0,))
    count = new.counts[-1]
    if old and old.counts[0] and not count:  # a leg of a matrix that stays on the CPU
        return old
    seconds = _steady_seconds(was.seconds, new.seconds or 0)
    needs = new.needs or was.needs  # a run that is given what it needs does not show it again
    if not count:
        return changed(was, name=new.name, seconds=seconds, needs=needs, allocator_only=True)
    peak = _steady(was.peak_bytes[0], new.peak_bytes[-1]) if old else _rounded(new.peak_bytes[-1])
    figures = {name: _steady(getattr(was, name), getattr(new, name)) for name in FIGURES.values()}
    if peak == was.peak_bytes[0]:  # the other figures depend on which tests came before
        figures = {name: max(size, getattr(was, name)) for name, size in figures.items()}
    return changed(
        LearnedSize(name=new.name, peak_bytes=(peak,), counts=(count,), seconds=seconds),
        allocator_only=True,
        needs=needs,
        **figures,
    )


def _may_lower(old: LearnedSize, host: HostCards, largest: HostCards) -> bool:
    """Whether this host's cards are as good as any that the size could have been measured on."""
    is_large = host.card_bytes >= max(largest.card_bytes, old.peak_bytes[0])
    [count] = old.counts
    return is_large and (count <= 1 or host.cards >= max(largest.cards, count))


def _steady_seconds(old: float | None, new: float) -> float:
    """The old duration if the new one is near it, or else the nearest of `DURATIONS` by ratio."""
    if old is not None:
        shorter, longer = sorted((old, new))
        if longer < max(shorter * CHANGED_RATIO, shorter + CHANGED_SECONDS):
            return old
    return min(DURATIONS, key=lambda usual: abs(math.log(usual / max(new, DURATIONS[0]))))


def _steady(old: int, new: int) -> int:
    """The old size if the new one is near it, or else the new one rounded."""
    is_same = old * SHRUNK_SHARE - TOLERANCE_BYTES <= new <= old + TOLERANCE_BYTES
    return old if is_same else _rounded(new)


def _rounded(size_bytes: int) -> int:
    """Round a size up to a figure that prints exactly."""
    step = max(2 ** (size_bytes.bit_length() - SIZE_BITS), TOLERANCE_BYTES)
    return math.ceil(size_bytes / step) * step
