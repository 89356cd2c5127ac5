"""`lease()`, for a block of Python."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from leased.client.block import Lease, hello_for, holding
from leased.client.demand import demand_of
from leased.client.leasing import WhileWaiting
from leased.client.unmocked import monotonic
from leased.errors import LeasedError
from leased.text import wire_name
from leased.units import format_duration, parse_duration

# A process has one lease at a time: a nested block shares it, and another thread waits for it.
_turn = threading.RLock()
_open_blocks: list[object] = []
_enclosing_block = ContextVar[object]("enclosing_block", default=None)


@contextlib.contextmanager
def lease(
    memory: str | None = None,
    *,
    count: int | None = None,
    exclusive: bool = False,
    name: str | None = None,
    timeout: str = "1h",
) -> Iterator[Lease]:
    """Wait for `memory` on each of `count` cards, and hold it for the block.

    Without `memory`, the size is learned under `name`, which defaults to the calling line.
    Raises `LeasedError` if there is no GPU or daemon, or the request is refused.
    """
    caller = sys._getframe(2)  # noqa: SLF001 (frame 1 is contextlib's)
    name = str(name or f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")
    demand = demand_of(memory, count, exclusive)
    with (
        _taking_turn(parse_duration(timeout)) as seconds_left,
        holding(name, demand, seconds_left, hello_for()) as block,
    ):
        yield block.lease
    if block.overrun:
        WhileWaiting().tell(f"{wire_name(name)} {block.overrun}")


@contextlib.contextmanager
def _taking_turn(timeout_seconds: float) -> Iterator[float]:
    """Wait until no other thread has the process's lease. Gives what is left of the time limit.

    Raises if another task in this thread has it, since that can be neither shared nor waited for.
    """
    began_at = monotonic()
    if not _turn.acquire(timeout=timeout_seconds):
        raise LeasedError(
            f"waited {format_duration(timeout_seconds)} for another thread, which holds the "
            "process's lease: take one around both"
        )
    with contextlib.ExitStack() as on_exit:
        on_exit.callback(_turn.release)
        enclosing = _enclosing_block.get()
        if _open_blocks and enclosing not in _open_blocks:
            raise LeasedError(
                "another task in this thread holds the process's lease: take one around both"
            )
        block = object()
        _open_blocks.append(block)
        on_exit.callback(_open_blocks.remove, block)
        _enclosing_block.set(block)
        on_exit.callback(_enclosing_block.set, enclosing)
        yield max(timeout_seconds - (monotonic() - began_at), 0.0)
