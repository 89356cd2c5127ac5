"""Words and names that are safe to show and to send."""

import fnmatch
import re

from leased.terms import MAX_NAME_LENGTH

COMMIT_DIGITS = 12  # enough to find a commit in any repository


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def card_label(index: int, slice_: int | None) -> str:
    """Name a card by its index, and a MIG slice by that and its GPU instance's id, as in 0:3."""
    return str(index) if slice_ is None else f"{index}:{slice_}"


def printable(text: str) -> str:
    """Escape whatever could drive a terminal or forge a line of a log."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wire_name(text: str) -> str:
    """Make a name printable, and shorten it to the daemon's limit. Long names that differ stay different."""
    text = printable(text)
    if len(text) <= MAX_NAME_LENGTH:
        return text
    import hashlib  # rarely needed, and slow to load

    return f"{text[: MAX_NAME_LENGTH - 20]}...{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def name_pattern(glob: str) -> re.Pattern[str]:
    """Compile a glob for test names. Brackets are literal, and a name also matches all within it."""
    glob = glob.replace("[", "[[]")
    return re.compile("|".join(fnmatch.translate(glob + end) for end in ("", "/*", "::*", "[[]*")))
