"""What an error's words say that a test lacked. They are the last resort, for what the meter cannot see."""

import fnmatch
import re
from collections.abc import Iterator, Sequence

from leased.client.ports import own_ports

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
_TAIL_CHARACTERS = 100_000


def text_of(error: BaseException, printed: Sequence[str]) -> str:
    """The exceptions, and what children printed. Not the traceback, which quotes the source."""
    parts = list(printed)
    for cause in _causes(error):
        try:
            parts += [f"{type(cause).__name__}: {cause}", str(getattr(cause, "stderr", ""))]
        except Exception:
            parts.append(type(cause).__name__)
    return "\n".join(part[-_TAIL_CHARACTERS:] for part in parts)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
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
    """Unless the error names the port, and this very process has it."""
    lines = [line for line in text.splitlines() if _PORT_IN_USE.search(line)]
    named = {int(number) for line in lines for number in re.findall(r"\b\d{4,5}\b", line)}
    return bool(lines) and not (named and named & own_ports())


def found_too_little(text: str) -> bool:
    """Some code looks at the card's free memory first."""
    return bool(_TOO_LITTLE_FREE.search(text))


def has_wording(text: str, wordings: Sequence[str]) -> bool:
    lines = [_plain(line) for line in text.splitlines()] if wordings else []
    patterns = (f"*{_plain(words).replace('[', '[[]')}*" for words in wordings)
    return any(fnmatch.filter(lines, pattern) for pattern in patterns)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
