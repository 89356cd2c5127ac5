"""End a hung holder, with the caller's own right to signal it."""

import time
from collections.abc import Callable

from leased.errors import Denied, LeasedError
from leased.processes import Process, end_all, lives, with_descendants
from leased.protocol import Card, Holder, Status
from leased.terms import TOLERANCE_BYTES

RETURN_SECONDS = 30.0  # for the driver to free what the processes held


def end_holder(holder: Holder, before: Status, status: Callable[[], Status]) -> str:
    named = (Process(p.pid, 0, p.start_ticks, p.command) for p in holder.processes)
    if not (processes := with_descendants(list(filter(lives, named)))):
        raise Denied(
            f"the holder of lease {holder.id} cannot be seen from here: run this on the host"
        )
    try:
        have_gone = end_all(processes)
    except PermissionError:
        raise Denied(f"you may not signal {holder.user}'s pid {holder.pid}: use sudo") from None
    if not have_gone:
        pid = next(filter(lives, processes), processes[0]).pid
        raise LeasedError(f"pid {pid} survives SIGKILL, so it hangs in the driver: drain its card")
    _await_memory(holder, {process.pid for process in processes}, before, status)
    others = f" and {len(processes) - 1} more" if processes[1:] else ""
    return f"Ended pid {holder.pid}{others}, which held lease {holder.id}."


def _await_memory(
    holder: Holder, pids: set[int], before: Status, status: Callable[[], Status]
) -> None:
    unnamed = {
        card.uuid: _unnamed_bytes(card)
        for card in before.cards
        if any(other.pid in pids for other in card.holders)
    }

    def is_back(card: Card) -> bool:
        is_charged = any(other.id == holder.id or other.pid in pids for other in card.holders)
        return not is_charged and _unnamed_bytes(card) <= unnamed[card.uuid] + TOLERANCE_BYTES

    deadline = time.monotonic() + RETURN_SECONDS
    while waiting := [c for c in status().cards if c.uuid in unnamed and not is_back(c)]:
        if time.monotonic() > deadline:
            raise LeasedError(
                f"the processes of lease {holder.id} have ended, but their memory on card "
                f"{waiting[0].index} has not come back: see `leasectl status`"
            )
        time.sleep(0.05)


def _unnamed_bytes(card: Card) -> int:
    """A dead process's memory counts among this until the driver has freed it."""
    return card.outside_bytes - sum(process.used_bytes or 0 for process in card.outside)
