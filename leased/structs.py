"""Typed values as JSON and back: messages, stored rows and recorded events.

The test process uses this too, so it has the standard library only.
"""

import functools
import json
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options: object) -> Callable[[type], type]:
        return lambda kind: kind


T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Message:
    """The base of the protocol's messages, which act as frozen dataclasses.

    Real dataclasses are slow to define, and would double the time that the plugin takes to load.
    """

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a message is frozen")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        return vars(other) == vars(self) or _fields(other) == _fields(self)  # the first is quicker

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


M = TypeVar("M", bound=Message)


def changed(message: M, **fields: object) -> M:
    """Return a copy of the message with these fields replaced."""
    return type(message)(**{**vars(message), **fields})


_hints = functools.cache(typing.get_type_hints)


def _fields(value: Any) -> object:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, frozenset):
        return sorted(value)
    return {name: getattr(value, name) for name in _hints(value.__class__)}


def to_json(value: object, indent: int | None = None) -> str:
    """Write a value as JSON, with default fields too. A named tuple becomes a list."""
    return json.dumps(value, default=_fields, indent=indent)


def read(kind: type[T], data: object) -> T:
    """Build a `kind` from parsed JSON, ignoring unknown fields. Raise TypeError on a wrong shape."""
    return cast(T, _reader(cast(Any, kind))(data))


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Make the function that turns parsed JSON into a value of this type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal or (not origin and issubclass(kind, Enum)):
        known = {part: part for part in parts} or kind.__members__
        return lambda data: known[data] if data in known else _wrong(data)
    if origin:
        inner = _reader(parts[1] if origin is Mapping else parts[0])
        if type(None) in parts:
            return lambda data: None if data is None else inner(data)
        if origin is Mapping:
            return lambda data: {key: inner(value) for key, value in _expect(dict, data).items()}
        collect = frozenset if origin is frozenset else tuple
        return lambda data: collect(map(inner, _expect(list, data)))
    if kind in (str, int, float, bool):
        return functools.partial(_expect, (int, float) if kind is float else kind)
    fields = {name: _reader(hint) for name, hint in _hints(kind).items()}
    if issubclass(kind, tuple):
        readers = fields.values()
        return lambda data: kind(
            *(r(v) for r, v in zip(readers, _expect(list, data), strict=False))
        )
    return lambda data: kind(
        **{k: fields[k](v) for k, v in _expect(dict, data).items() if k in fields}
    )


def _expect(kind: Any, data: Any) -> Any:
    return data if isinstance(data, kind) else _wrong(data)


def _wrong(data: object) -> Any:
    raise TypeError(f"{ascii(data)[:40]} is out of place")
