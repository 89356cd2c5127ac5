"""`leasectl cancel`: end a hung holder, with the caller's own right to signal it."""

import contextlib
import time
from collections.abc import Callable

from leased.ending import end_holder
from leased.errors import Denied, LeasedError, Unreachable
from leased.processes import Process, lives, with_descendants
from leased.protocol import Card, Holder, Status
from leased.terms import TOLERANCE_BYTES
from leased.text import card_label

RETURN_SECONDS = 30.0  # for the driver to free what the processes held
LOOK_SECONDS = 0.05  # between requests for the status, each of which samples the cards


def cancel_holder(holder: Holder, before: Status, status: Callable[[], Status]) -> str:
    """End the holder's test or processes, and wait for their memory. Returns what to print."""
    named = (Process(p.pid, 0, p.start_ticks, p.command) for p in holder.processes)
    members = list(filter(lives, named))
    if not members:
        raise Denied(f"the holder of {holder.id} cannot be seen from here: run this on the host")

    def still_holds() -> bool:
        if holder.state == "survivor":
            return True
        with contextlib.suppress(Unreachable):
            holders = (other for card in status().cards for other in card.holders)
            return any(other.id == holder.id and other.state == "running" for other in holders)
        return True

    interrupt = holder.interrupt_signal if members[0].pid == holder.pid else 0
    try:
        ended = end_holder(members, with_descendants, holder.began_ticks, interrupt, still_holds)
    except PermissionError:
        raise Denied(f"you may not signal {holder.user}'s pid {holder.pid}: use sudo") from None
    for process in filter(lives, ended):
        raise LeasedError(
            f"pid {process.pid} survives SIGKILL, so it hangs in the driver: drain its card"
        )
    _await_memory(holder, {process.pid for process in ended}, before, status)
    if members[0] not in ended:
        return f"Lease {holder.id} has ended. Its job, pid {holder.pid}, goes on."
    others = f" and {len(ended) - 1} more" if len(ended) > 1 else ""
    return f"Ended pid {members[0].pid}{others}, which held {holder.id}."


def _await_memory(
    holder: Holder, pids: set[int], before: Status, status: Callable[[], Status]
) -> None:
    """Wait until the driver has freed what the ended processes held."""

    def is_charged(card: Card) -> bool:
        return any(other.id == holder.id or other.pid in pids for other in card.holders)

    unnamed = {card.uuid: _unnamed_bytes(card) for card in before.cards if is_charged(card)}

    def is_back(card: Card) -> bool:
        return not is_charged(card) and _unnamed_bytes(card) <= unnamed[card.uuid] + TOLERANCE_BYTES

    deadline = time.monotonic() + RETURN_SECONDS
    while waiting := [c for c in status().cards if c.uuid in unnamed and not is_back(c)]:
        if time.monotonic() > deadline:
            raise LeasedError(
                f"the processes of {holder.id} have ended, but their memory on card "
                f"{card_label(waiting[0].index, waiting[0].slice)} has not come back: see `leasectl status`"
            )
        time.sleep(LOOK_SECONDS)


def _unnamed_bytes(card: Card) -> int:
    """The outside memory of no listed process. A dead process's is part of it until it is freed."""
    return card.outside_bytes - sum(process.used_bytes or 0 for process in card.outside)
