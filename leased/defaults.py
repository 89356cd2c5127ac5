"""The lease for a test never seen, as a job or the host's config writes it."""

from leased.errors import BadInput
from leased.protocol import Demand
from leased.units import as_text, parse_size

WORDS: dict[str, Demand] = {
    "card": Demand(exclusive=True),
    "host": Demand(exclusive=True, all_cards=True),
    "none": Demand(count=0),
}


def parse_default(value: object) -> Demand | None:
    """Read one of `WORDS`, or a size. Return None for `auto`."""
    text = as_text(value, "default")
    if text in ("auto", *WORDS):
        return WORDS.get(text)
    if text.isalpha():
        raise BadInput(f"{value!r} is not one of auto, {', '.join(WORDS)}, a size such as 4GiB")
    size = parse_size(value)
    if size.fraction:
        return Demand(memory_fraction=size.fraction)
    return Demand(memory_bytes=size.bytes)
