"""Find what a run has lacked.

The meter's page says who refused an allocation. An error's words are the last resort, for what the
meter cannot see.
"""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence

from leased.client.compat.pytest import printed_by
from leased.client.meter.page import Refuser
from leased.client.plugin.judge.verdict import Cause, Shortage
from leased.client.plugin.run.single_run import Run
from leased.client.ports import own_ports

# A wait to grow of this length may have run out a test's own timer. A shorter one is no more than
# a busy host's delays.
LONG_WAIT_SECONDS = 1.0
# Only the end of each text is searched. The error is there, and a child may print gigabytes.
TAIL_CHARACTERS = 100_000
_OUT_OF_MEMORY = re.compile(
    r"(cuda|gpu|device)\W.{0,80}out[ _]of[ _]memory|out[ _]of[ _]memory.{0,80}\b(cuda|gpu)"
    r"|OutOfMemoryError|_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED: out of memory|OOM when allocating"  # JAX, TensorFlow
    r"|Cuda failure 2\b|Failed to CUDA calloc"  # NCCL
    r"|Failed to allocate memory for requested buffer"  # ONNX Runtime
    r"|NVML_SUCCESS == .{1,80} INTERNAL ASSERT"  # PyTorch, on a MIG slice
    r"|std::bad_alloc: out_of_memory",  # RMM
    re.I,
)
_TOO_LITTLE_FREE = re.compile(
    r"(insufficient|not enough) .{0,20}(cuda|gpu|device|free).{0,20} memory"
    r"|Free memory on device|No available memory for the cache blocks"  # vLLM
    r"|available KV cache memory",
    re.I,
)
_PORT_IN_USE = re.compile(r"address already in use|EADDRINUSE", re.I)


def find(run: Run, error: BaseException | None, wordings: Sequence[str]) -> Shortage | None:
    """What the run has lacked, if anything. `wordings` are the suite's words for too little."""
    footprint, page = run.footprint, run.tenant.page
    refused = run.refusers()
    refusers = set(refused.values())
    has_pytorch_cap = run.is_capped and not page
    met_cap = has_pytorch_cap and footprint.has_pytorch_run_out()
    if error is None and Refuser.DAEMON not in refusers and Refuser.DRIVER not in refusers:
        # It may have backed off to a smaller batch, which is its right under its own size.
        return Shortage(Cause.REFUSED) if met_cap and not run.is_declared else None
    has_waited = page and page.waited_seconds >= LONG_WAIT_SECONDS
    output = printed_by(run.item) if footprint.had_children() else []
    text = "" if error is None else text_of(error, output)
    says_ran_out = ran_out(text) and Refuser.CARD not in refusers
    if footprint.check_for_fault() or Refuser.CAP in refusers:
        return None
    if met_cap or (says_ran_out and has_pytorch_cap):
        return None if run.is_strict else Shortage(Cause.REFUSED)
    may_be_missed = bool(text) and footprint.meter_may_have_missed
    if Refuser.DAEMON in refusers:
        cause = Cause.REFUSED
    elif Refuser.DRIVER in refusers:
        cause = Cause.RAN_OUT
    elif has_waited and error is not None:
        cause = Cause.WAITED
    elif says_ran_out:
        cause = Cause.RAN_OUT
    elif has_wording(text, wordings) or (may_be_missed and found_too_little(text)):
        cause = Cause.TOO_LITTLE
    elif found_port_in_use(text) and not run.tenant.leasing.has_ranks:
        return Shortage(Cause.PORT)
    else:
        return None
    least_bytes, cards = _known_need(run, refused)
    is_unconfirmed = cause is Cause.RAN_OUT and not (refusers or may_be_missed)
    return Shortage(cause, least_bytes=least_bytes, cards=cards, is_unconfirmed=is_unconfirmed)


def _known_need(run: Run, refused_cards: Collection[str]) -> tuple[int, int]:
    """The bytes on each card, and the count of cards, that the run has shown that it needs."""
    order = run.tenant.pinned_order() or run.grant.order
    peaks = {held.card: held.peak_bytes for held in run.activity().held if held.card in order}
    used = (uuid for uuid, peak in peaks.items() if peak or uuid in refused_cards)
    count = max((order.index(uuid) + 1 for uuid in used), default=0)
    capacity = max(run.tenant.card(uuid).capacity_bytes for uuid in run.grant.order)
    return min(max(peaks.values(), default=0), capacity), count


def text_of(error: BaseException, printed: Sequence[str]) -> str:
    """Join the exceptions' texts to what children printed. A traceback would quote the source."""
    parts = list(printed)
    for cause in _causes(error):
        try:
            parts += [f"{type(cause).__name__}: {cause}", str(getattr(cause, "stderr", ""))]
        except Exception:
            parts.append(type(cause).__name__)
    return "\n".join(part[-TAIL_CHARACTERS:] for part in parts)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and once each all that are chained to it or grouped in it."""
    left, seen = [error], set()
    while left:
        if isinstance(error := left.pop(), BaseException) and id(error) not in seen:
            seen.add(id(error))
            yield error
            members = getattr(error, "exceptions", ())
            left += [error.__context__, error.__cause__]
            left += members if isinstance(members, list | tuple) else ()


def ran_out(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def found_port_in_use(text: str) -> bool:
    """Whether the text says that a port was in use, and names none that this process has."""
    lines = [line for line in text.splitlines() if _PORT_IN_USE.search(line)]
    named = {int(number) for line in lines for number in re.findall(r"\b\d{4,5}\b", line)}
    return bool(lines) and not (named and named & own_ports())


def found_too_little(text: str) -> bool:
    """Whether the text comes from code that looked at the card's free memory, and gave up."""
    return bool(_TOO_LITTLE_FREE.search(text))


def has_wording(text: str, wordings: Sequence[str]) -> bool:
    """Whether a line has one of `leased_wordings`, in which `*` and `?` are wildcards."""
    lines = [_normalized(line) for line in text.splitlines()] if wordings else []
    patterns = (f"*{_normalized(words).replace('[', '[[]')}*" for words in wordings)
    return any(fnmatch.filter(lines, pattern) for pattern in patterns)


def _normalized(text: str) -> str:
    return " ".join(text.casefold().split())
