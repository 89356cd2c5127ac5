"""The name under which a command is known. The name omits the arguments, which may hold secrets."""

import re
import shlex

from leased.processes import digest
from leased.terms import MAX_NAME_LENGTH
from leased.text import wire_name

_WORD = r"""(?:[\w@%+=:,./-]+|(?:'[^']*'|"'")+)"""  # as `shlex.join` writes one
_LINE = re.compile(rf"({_WORD})(?: {_WORD})+", re.ASCII)
_CUT_LINE = re.compile(rf"({_WORD}) .*", re.ASCII)  # a command line that `wire_name` has shortened


def name_of(command: list[str]) -> str:
    """Return the program's name, with a digest that tells its command lines apart."""
    line = wire_name(shlex.join(command))
    return _hidden(shlex.quote(command[0]), line) if len(command) > 1 else line


def without_arguments(name: str) -> str:
    """Turn a whole command line into what `name_of` gives. Any other name stays as it is.

    Releases up to database format 3 stored whole command lines. A `--name` of several plain words
    cannot be told from one.
    """
    is_shortened = len(name) >= MAX_NAME_LENGTH - 1
    found = (_CUT_LINE if is_shortened else _LINE).fullmatch(name)
    return _hidden(found[1], name) if found and "::" not in found[1] else name


def _hidden(program: str, line: str) -> str:
    return wire_name(f"{program} #{digest(line)[:12]}")
