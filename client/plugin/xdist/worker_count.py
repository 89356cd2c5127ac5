"""`-n auto`: as many workers as the processors, the RAM and the cards can all keep busy.

xdist counts only cores. But each worker costs a context on a card, and one that can only wait takes
that room from the tests.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from statistics import median_high

import pytest

from leased.client import resources
from leased.client.connection import Connection
from leased.client.plugin import bugs
from leased.client.tenant import Tenant
from leased.protocol import LearnedSize, Sizes, SizesCall
from leased.terms import STARTING_SHARE
from leased.text import plural
from leased.units import GIB, format_size

# The RAM for each worker until the project has shown its own: about what PyTorch with CUDA takes.
UNKNOWN_RAM_BYTES = 2 * GIB


@bugs.caught_in_hooks
class WorkerCount:
    def __init__(
        self, tenant: Tenant, file_sizes: Sequence[LearnedSize], say: Callable[[str], None]
    ) -> None:
        """`say` adds a line to pytest's header."""
        self._tenant, self._file_sizes, self._say = tenant, file_sizes, say

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_auto_num_workers(self, config: pytest.Config) -> int | None:
        def ask_plugins(*without: object) -> int | None:
            call = config.pluginmanager.subset_hook_caller("pytest_xdist_auto_num_workers", without)
            count: int | None = call(config=config)
            return count

        plugins = config.pluginmanager.get_plugins()
        xdist = next(p for p in plugins if getattr(p, "__name__", "") == "xdist.plugin")
        suites_own = ask_plugins(self, xdist)
        if suites_own is not None or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
            return suites_own
        limits = self._limits(cores=ask_plugins(self) or 1)
        reason = min(limits, key=limits.__getitem__)
        count = max(int(limits[reason]), 1)
        self._say(f"leased: -n {config.option.numprocesses} is {plural(count, 'worker')}, {reason}")
        return count

    def _limits(self, cores: int) -> dict[str, float]:
        """The most workers that each thing allows, by the words that explain it."""
        welcome = self._tenant.link.welcome
        limits: dict[str, float] = {"one for each core": cores}
        if (quota := resources.cpu_quota()) < cores:
            limits[f"for a CPU quota of {quota:g}"] = math.ceil(quota)
        ram = resources.available_ram_bytes()
        each = welcome.ram_bytes or UNKNOWN_RAM_BYTES
        limits[f"for {format_size(ram)} of RAM at {format_size(each)} each"] = ram / each

        capacities = [self._tenant.card(uuid).capacity_bytes for uuid in welcome.order]
        known = sorted([*self._file_sizes, *self._tenant.link.converse(self._learned)], key=_bytes)
        sizes = {size.name: size for size in known}  # the larger, where both have the test
        mean = _mean_bytes(sizes.values()) if sizes else max(capacities) * STARTING_SHARE
        if mean and all(capacities):
            each = int(welcome.context_bytes + mean)
            kind = "usual" if sizes else "new"
            reason = (
                f"for {format_size(sum(capacities))} of GPU memory at {format_size(each)} each "
                f"(a context and a {kind} test)"
            )
            limits[reason] = math.ceil(sum(capacities) / each)
        return limits

    def _learned(self, connection: Connection) -> list[LearnedSize]:
        pages = [connection.ask(SizesCall(project=self._tenant.link.hello.project), Sizes)]
        while pages[-1].more:
            pages.append(connection.await_answer(Sizes))
        return [size for page in pages for size in page.sizes]


def _bytes(size: LearnedSize) -> int:
    """What a test usually holds on all its cards, in the runs that use any."""
    runs = zip(size.peak_bytes, size.counts, strict=True)
    return median_high([peak * cards for peak, cards in runs if cards] or [0])


def _mean_bytes(sizes: Iterable[LearnedSize]) -> float:
    """What a worker's test holds, on average over the time of the suite."""
    byte_seconds = seconds = 0.0
    for size in sizes:
        length = size.seconds or 1  # as the daemon ranks a test that has never passed
        byte_seconds += _bytes(size) * length
        seconds += length
    return byte_seconds / seconds
