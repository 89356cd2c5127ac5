"""The daemon's config file and options. `leasectl doctor` checks it too."""

import difflib
import math
import pwd
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from leased.core.limits import OTHER_USERS, Limits, UserLimits
from leased.defaults import parse_default
from leased.errors import BadInput
from leased.protocol import Demand
from leased.terms import DEFAULT_CONTEXT_BYTES, DEFAULT_HEADROOM_BYTES, PRIORITIES
from leased.text import printable
from leased.units import DAY_SECONDS, GIB, MIB, as_text, parse_duration, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HOST_CONFIG = Path("/etc/leased/config.toml")
MAX_CONFIG_BYTES = MIB  # a larger file has been named by mistake
MAX_CONTEXT_BYTES = 4 * GIB  # far above any measured context, so a slip
MIN_LISTING_SHARE = 0.01  # with less, leases would wait long for a list of processes
MIN_TIME_LIMIT_SECONDS = 1  # a shorter one is a slip, which would end nearly every test
MAX_LEASES = 1000  # on a card: more contexts than any card holds, so a slip
MIN_WEIGHT, MAX_WEIGHT = 0.01, 100  # they count as ratios, so none may be near 0

T = TypeVar("T")
Keys = Mapping[str, tuple[str, Callable[[Any], Any]]]  # by key: its field and its parser


@dataclass(frozen=True)
class Settings:
    """The config's values. examples/config.toml describes each key."""

    cards: tuple[str, ...] = ()  # indexes or UUIDs; none means all
    headroom_bytes: int = DEFAULT_HEADROOM_BYTES
    history_seconds: float = 30 * DAY_SECONDS  # enough for a monthly report
    multi_gpu_environment: dict[str, str] = field(default_factory=dict)
    keep_sizes_seconds: float = 90 * DAY_SECONDS  # a quarterly job still finds its sizes
    context_bytes: int = DEFAULT_CONTEXT_BYTES
    listing_share: float = 0.035  # at the usual cost, eight busy cards each get one a second
    max_hold_seconds: float = math.inf
    max_leftover_seconds: float = math.inf
    container_operators: bool = False
    max_leases: float = math.inf
    default: Demand | None = None
    users: Mapping[str, UserLimits] = field(default_factory=dict)

    @property
    def limits(self) -> Limits:
        return Limits(
            max_hold_seconds=self.max_hold_seconds,
            max_leases=self.max_leases,
            default=self.default,
            users={name.lower(): limits for name, limits in self.users.items()},
            max_leftover_seconds=self.max_leftover_seconds,
        )

    def unknown_users(self) -> Iterator[str]:
        """Yield the names in `users` that the host lacks. A removed user must not stop the daemon."""
        for name in self.users:
            is_name = name != OTHER_USERS and not name.isdecimal()
            if is_name and not (_exists(name) or _exists(name.lower())):
                yield printable(name)


def _exists(user: str) -> bool:
    try:
        return bool(pwd.getpwnam(user))
    except (KeyError, ValueError):
        return False


def load_settings(path: Path | None) -> Settings:
    """Read this config file, or with None the host's if there is one."""
    if path is None and not HOST_CONFIG.exists():
        return Settings()
    path = path or HOST_CONFIG
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise BadInput(f"{path} is over 1 MiB, so it is not a config file")
    try:
        table = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Text needs quotes, as in "1GiB" or [users."*"]'
        raise BadInput(f"{path} is not TOML: {error}. {hint}") from None
    except RecursionError:
        raise BadInput(f"{path} has brackets nested too deeply") from None
    except ValueError:
        raise BadInput(f"{path} has a number that is too long") from None
    try:
        return Settings(**_fields(table, _KEYS))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _fields(table: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """Parse a table's values, and return them by field. A key's case and hyphens do not matter."""
    values = {}
    for key, value in table.items():
        known = key.strip().lower().replace("-", "_")
        if known not in keys:
            raise BadInput(f"unknown key {key!r}: {_hint(known, keys)}")
        name, parse = keys[known]
        if name in values:
            raise BadInput(f"{known} is set twice")
        try:
            values[name] = parse(value)
        except (ValueError, RecursionError) as error:  # Python cannot even print some values
            cause = str(error) if isinstance(error, BadInput) else "the value is far too large"
            raise BadInput(f"{key}: {cause}") from None
    return values


def _hint(key: str, keys: Keys) -> str:
    if key in _KEYS:
        return "it is inside this table, so move it above the [table] line"
    if key in _USER_KEYS:
        return 'it belongs under a line such as [users.alice], or [users."*"] for everyone'
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"


def parse_address(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    if not (colon and host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise BadInput(f"--metrics {text!r} is not an address: write it like 127.0.0.1:9835")
    return host.strip("[]"), int(port)


def _cards(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list) and value and all(type(v) in (int, str) for v in value)):
        raise BadInput('write a list of indexes or UUIDs, as in [0, 1] or ["GPU-5e0d..."]')
    return tuple(str(card) for card in value)


def _parse_like(parse: Callable[[Any], T], value: Any, example: str) -> T:
    """Parse a value. An error shows `example`, since the usual ones are for tests' sizes and waits."""
    try:
        return parse(value)
    except BadInput as error:
        cause = re.split("[:.] [Ww]rite", str(error))[0]
        raise BadInput(f'{cause}: write it like "{example}"') from None


def _days(value: Any) -> float:
    if re.search(r"\d\s*M\b", str(value)):  # read as minutes, it would delete nearly everything
        raise BadInput(f'{value!r} could be months or minutes: write it like "180d" or "30min"')
    return _parse_like(parse_duration, value, "90d")


def _bytes(value: Any) -> int:
    size = _parse_like(parse_size, value, "512MiB")
    if size.fraction:
        raise BadInput("write bytes and not a share, as in 256MiB")
    return size.bytes


def _context(value: Any) -> int:
    if not 0 < (size := _bytes(value)) <= MAX_CONTEXT_BYTES:
        raise BadInput("write what `leasectl selftest` finds, which is at most 4GiB")
    return size


def _listing_share(value: Any) -> float:
    is_percentage = isinstance(value, str) and "%" in value
    share = _parse_like(parse_size, value, "3.5%").fraction if is_percentage else 0
    if share < MIN_LISTING_SHARE:
        raise BadInput('write a share of the time from 1% to 100%, as in "3.5%"')
    return share


def _keep_sizes(value: Any) -> float:
    if not (seconds := _days(value)):
        raise BadInput("0 would forget every size at once: to keep them, write 3650d")
    return seconds


def _environment(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise BadInput('write a table, with lines such as NCCL_P2P_DISABLE = "1"')
    for name, text in value.items():
        if name.lower() in _KEYS and name not in ("DEFAULT", "USERS"):  # which can be variables
            raise BadInput(f"{name} is inside this table: move it above the [table] line")
        if name in _USER_KEYS:
            raise BadInput(f"{name}: {_hint(name, {})}")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise BadInput(f"{name!r} is not the name of a variable")
        if name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_PORT"):
            raise BadInput(f"{name} is set by leased for each lease: remove it")
        if type(text) not in (int, str) or "\0" in str(text):
            raise BadInput(f'{name} needs text in quotes, as in "1"')
    return {name: str(text) for name, text in value.items()}


def _time_limit(value: Any) -> float:
    if (seconds := _parse_like(parse_duration, value, "2h")) < MIN_TIME_LIMIT_SECONDS:
        raise BadInput("write at least 1s, or remove the key for no limit")
    return seconds


def _yes_or_no(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise BadInput("write true or false")
    return word == "true"


def _number(value: Any, least: float, most: float) -> float:
    text = as_text(value, "number")
    if not (re.fullmatch(r"\d*\.?\d+", text, re.ASCII) and least <= float(text) <= most):
        raise BadInput(f"{value!r} is not a number from {least} to {most}")
    return float(text)


def _max_leases(value: Any) -> int:
    if (count := _number(value, 1, MAX_LEASES)) % 1:
        raise BadInput(f"{value!r} is not a whole number")
    return int(count)


def _priority(value: Any) -> int:
    if (word := as_text(value, "priority")) not in PRIORITIES:
        raise BadInput(f"{value!r} is not one of {', '.join(PRIORITIES)}")
    return PRIORITIES[word]


def _max_memory(value: Any) -> int:
    size = _parse_like(parse_size, value, "40GiB")
    if not size.bytes:
        raise BadInput('write a size above 0 for all cards together, as in "40GiB"')
    return size.bytes


def _users(value: Any) -> dict[str, UserLimits]:
    """Parse the [users.NAME] tables. Each inherits what [users."*"] sets."""
    if not (isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())):
        raise BadInput("write a table for each, with a line such as [users.alice] above its limits")
    users: dict[str, dict[str, Any]] = {}
    for key, table in value.items():
        name = str(int(key)) if key.strip().isdecimal() else key.strip()
        if name.lower() in map(str.lower, users):
            raise BadInput(f"{key!r} is there twice")
        if inner := [part for part, found in table.items() if isinstance(found, dict)]:
            raise BadInput(f'a name with a dot needs quotes, as in [users."{key}.{inner[0]}"]')
        try:
            users[name] = _fields(table, _USER_KEYS)
        except BadInput as error:
            raise BadInput(f"{key!r}: {error}") from None
    return {name: UserLimits(**users.get(OTHER_USERS, {}) | own) for name, own in users.items()}


_USER_KEYS: Keys = {
    "max_memory": ("max_bytes", _max_memory),
    "max_priority": ("max_priority", _priority),
    "weight": ("weight", lambda value: _number(value, MIN_WEIGHT, MAX_WEIGHT)),
}
_KEYS: Keys = {
    "cards": ("cards", _cards),
    "container_operators": ("container_operators", _yes_or_no),
    "context": ("context_bytes", _context),
    "default": ("default", parse_default),
    "headroom": ("headroom_bytes", _bytes),
    "history": ("history_seconds", _days),
    "keep_sizes": ("keep_sizes_seconds", _keep_sizes),
    "listing_share": ("listing_share", _listing_share),
    "max_hold": ("max_hold_seconds", _time_limit),
    "max_leases_per_card": ("max_leases", _max_leases),
    "max_leftover": ("max_leftover_seconds", _time_limit),
    "multi_gpu_environment": ("multi_gpu_environment", _environment),
    "users": ("users", _users),
}
