"""The name under which a command is known. Its arguments may hold secrets, so it has none of them."""

import re
import shlex

from leased.processes import digest
from leased.terms import MAX_NAME_LENGTH
from leased.text import wire_name

_WORD = r"""(?:[\w@%+=:,./-]+|(?:'[^']*'|"'")+)"""  # as `shlex.join` writes one
_LINE = re.compile(rf"({_WORD})(?: {_WORD})+", re.ASCII)
_CUT_LINE = re.compile(rf"({_WORD}) .*", re.ASCII)  # `wire_name` has shortened it


def name_of(command: list[str]) -> str:
    """The program, and a digest that tells its uses apart."""
    line = wire_name(shlex.join(command))
    return _hidden(shlex.quote(command[0]), line) if command[1:] else line


def without_arguments(name: str) -> str:
    """What `name_of` gives for a name that may be a whole command line. Any other stays as it is.

    Releases up to database format 3 stored those. A `--name` of several plain words looks the same.
    """
    found = (_CUT_LINE if len(name) >= MAX_NAME_LENGTH - 1 else _LINE).fullmatch(name)
    return _hidden(found[1], name) if found and "::" not in found[1] else name


def _hidden(program: str, line: str) -> str:
    return wire_name(f"{program} #{digest(line)[:12]}")
