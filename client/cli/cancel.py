"""End a hung holder, with the caller's own right to signal it."""

from leased.errors import Denied, LeasedError
from leased.processes import end_all, read_process, with_descendants
from leased.protocol import Holder


def end_holder(holder: Holder) -> str:
    process = read_process(holder.pid)
    if process is None or process.start_ticks != holder.start_ticks:
        raise Denied(
            f"the holder of lease {holder.id} cannot be seen from here: run this on the host"
        )
    try:
        have_gone = end_all(with_descendants([process]))
    except PermissionError:
        raise Denied(f"you may not signal {holder.user}'s pid {process.pid}: use sudo") from None
    if not have_gone:
        raise LeasedError(
            f"pid {process.pid} survives SIGKILL, so it hangs in the driver: drain its card"
        )
    return f"Ended pid {process.pid}, which held lease {holder.id}."
