"""The processors and the RAM that this process may use, within a container's limits too."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def peak_ram_bytes() -> int:
    """The most RAM that this process or a child has had. A child's figure starts at its parent's."""
    import resource  # not on Windows, where the plugin loads and does nothing

    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return max(usage.ru_maxrss for usage in usages) * 1024


def available_ram_bytes() -> float:
    found = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    limits = [limit for [limit] in _limits("", "memory.max")]
    limits += [limit for [limit] in _limits("memory", "memory.limit_in_bytes")]
    return min([int(found[1]) * 1024 if found else math.inf, *limits])


def cpu_quota() -> float:
    """How many processors' time this process may have. Infinite if there is no quota."""
    old_style = _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (quota / period for quota, period in (*_limits("", "cpu.max"), *old_style))
    return min(shares, default=math.inf)


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group above the process that sets a limit.

    Version 2 has one tree, whose `controller` is "". Version 1 has a tree for each.
    """
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (GROUPS / controller / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError):
                words = [word for name in names for word in (folder / name).read_text().split()]
                if all(word.isdecimal() for word in words):  # and not "max" or -1
                    yield [int(word) for word in words]
