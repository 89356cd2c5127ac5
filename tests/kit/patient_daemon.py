"""`patient_daemon.py SECONDS [OPTIONS]` is `leased`, except that it waits so long for a sample.

The daemon cannot tell a stall of a loaded host from a driver that hangs. After either it learns
nothing from a test, prefers another card, or answers with old figures, and most tests expect none of
that. No rule changes while samples come on time. Unit tests hold each limit to its real value.
"""

import importlib
import sys

LIMITS = {
    "core.metering.runs": ["UNSEEN_SECONDS"],
    "core.transitions.cards": ["UNSEEN_SECONDS"],
    "core.transitions.leases": ["ANSWER_SECONDS"],
    "core.queue.decisions": ["OPTIONAL_PATIENCE_SECONDS"],
    "core.state": ["SILENT_SECONDS"],
    "daemon.operations": ["SAMPLE_WAIT_SECONDS", "LISTING_WAIT_SECONDS"],
}

if __name__ == "__main__":
    from leased.daemon.main import main

    seconds = float(sys.argv.pop(1))
    for place, names in LIMITS.items():
        module = importlib.import_module(f"leased.{place}")
        for name in names:
            setattr(module, name, max(getattr(module, name), seconds))
    main(prog_name="leased")
