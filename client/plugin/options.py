"""The command-line options, each of which is an ini key too."""

import argparse
import math
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from leased.client.block import MODES
from leased.defaults import parse_default
from leased.errors import BadInput
from leased.protocol import Demand
from leased.terms import PRIORITIES
from leased.text import wire_name
from leased.units import Size, parse_duration, parse_size

_MOST_DIGITS = 9  # in a number of reruns. `int` raises on thousands


class Options(NamedTuple):
    """The value of each `--leased-*` option. `_OPTIONS` and `_FLAGS` say what they mean."""

    mode: str
    default: Demand | None  # None leaves it to the daemon
    timeout: float
    priority: str
    limit: Size | None
    report: Size | None
    project: str
    reruns: float
    sizes: Path | None
    strict: bool
    sizes_update: bool
    grown: bool
    wordings: list[str]


def _one_of(words: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise BadInput(f"{text!r} is not one of {', '.join(words)}")
        return text.lower()

    return parse


def _reruns(text: str) -> float:
    if text.isdecimal() and len(text) <= _MOST_DIGITS:
        return int(text)
    return math.inf if _one_of(["off", "any", "a number such as 5"])(text) == "any" else 0


class _Option(NamedTuple):
    metavar: str
    parse: Callable[[str], Any]
    help: str
    default: str = ""


_OPTIONS = {
    "mode": _Option(
        "auto|require|off",
        _one_of(MODES),
        "require: the host's daemon or an error. off: markers only. Also LEASED_MODE.",
        default="auto",
    ),
    "default": _Option(
        "auto|card|host|none|SIZE",
        parse_default,
        "The lease for a test never seen before.",
        default="auto",
    ),
    "timeout": _Option("DURATION", parse_duration, "The longest wait for a lease.", default="1h"),
    "priority": _Option(
        "low|normal|high", _one_of(PRIORITIES), "Waiting raises it.", default="normal"
    ),
    "limit": _Option("SIZE", parse_size, "Fail tests that declare no size and peak above SIZE."),
    "report": _Option("SIZE", parse_size, "List the tests that peak above SIZE."),
    "project": _Option(
        "NAME", wire_name, "The namespace of learned sizes. Default: the repository."
    ),
    "reruns": _Option(
        "N|off|any", _reruns, "How many tests each process may run again.", default="any"
    ),
    "sizes": _Option("FILE", Path, "Start from the sizes in this file of the repository."),
}
_FLAGS = {
    "strict": "Fail a test that overruns its declared size, or is too big for this host.",
    "sizes_update": "Write what this run has learned to the file of --leased-sizes.",
    "grown": "List the tests whose size has grown, in $GITHUB_STEP_SUMMARY too.",
}


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("leased", "GPU leases")
    for name, option in _OPTIONS.items():
        text = f"{option.help} Default: {option.default}." if option.default else option.help
        group.addoption(f"--leased-{name}", metavar=option.metavar, help=text)
        parser.addini(f"leased_{name}", text)
    for name, text in _FLAGS.items():
        group.addoption(f"--leased-{name.replace('_', '-')}", action="store_true", help=text)
        parser.addini(f"leased_{name}", text, type="bool", default=False)
    parser.addini("leased_rules", "A node id pattern and a size on each line.", type="linelist")
    parser.addini("leased_wordings", "Words that mean a lack of GPU memory.", type="linelist")


def read(config: pytest.Config, given: argparse.Namespace) -> Options:
    """Read all options from the command line, which is `given`, and the ini file."""
    values = {name: _read_one(config, given, name) for name in _OPTIONS}
    for name in _FLAGS:
        values[name] = getattr(given, f"leased_{name}", False) or ini(config, f"leased_{name}")
    if values["sizes"]:
        is_typed = getattr(given, "leased_sizes", None) or not config.inipath
        folder = config.invocation_params.dir if is_typed else Path(str(config.inipath)).parent
        values["sizes"] = folder / os.path.expanduser(values["sizes"])
    elif values["sizes_update"]:
        raise BadInput("--leased-sizes-update needs a file: add --leased-sizes FILE")
    wordings = [str(line).strip().strip("\"'") for line in ini(config, "leased_wordings")]
    return Options(**values, wordings=[w for w in wordings if w.strip("*? ")])


def _read_one(config: pytest.Config, given: argparse.Namespace, name: str) -> Any:
    """Parse an option from the first source that gives it. None if there is no such source."""
    sources = {
        f"--leased-{name}": getattr(given, f"leased_{name}", None),
        "LEASED_MODE": os.environ.get("LEASED_MODE") if name == "mode" else None,
        f"leased_{name} in {config.inipath}": _bare(ini(config, f"leased_{name}")),
        "": _OPTIONS[name].default,
    }
    for source, value in sources.items():
        if text := str(value or "").strip():
            try:
                return _OPTIONS[name].parse(text)
            except BadInput as error:
                raise BadInput(f"{source}: {error}") from None
    return None


def _bare(value: object) -> str:
    """Strip quotes and a trailing comment, which an ini file keeps as part of the value."""
    return re.sub(r"\s+[#;].*", "", str(value or "")).strip().strip("\"'")


def ini(config: pytest.Config, key: str) -> Any:
    try:
        return config.getini(key)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise BadInput(f"{key} in {config.inipath}: {error}") from None
