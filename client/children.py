"""Keep a child on its job's cards, if the job has its own numbers for them and the child has no meter.

Only the meter and the view know those numbers. Anything else would take them for the host's.
"""

import functools
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from leased.client.cards import VISIBLE

__tracebackhide__ = True


def watch(meter_folder: str, numbered: Sequence[str]) -> Callable[[], None]:
    """Make `subprocess` give such a child UUIDs in place of numbers. Returns a function to undo it."""
    original = subprocess.Popen.__init__
    uuids = {str(number): uuid for number, uuid in enumerate(numbered)}

    @functools.wraps(original)
    def start(process: Any, *arguments: Any, **options: Any) -> None:
        given: Mapping[str, Any] = os.environ if options.get("env") is None else options["env"]
        if VISIBLE in given and not str(given.get("LD_LIBRARY_PATH")).startswith(meter_folder):
            names = (name.strip() for name in str(given[VISIBLE]).split(","))
            options["env"] = {**given, VISIBLE: ",".join(uuids.get(name, name) for name in names)}
        original(process, *arguments, **options)

    setattr(subprocess.Popen, "__init__", start)  # noqa: B010
    return lambda: setattr(subprocess.Popen, "__init__", original)
