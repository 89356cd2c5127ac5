"""pluggy has no way for a wrapper to stop a hook, so this stands in front of its dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from leased.client.compat import Feature, probe


class Call(NamedTuple):
    hook: str
    implementations: Sequence[Any]
    arguments: Mapping[str, Any]


def probe_all(manager: object) -> None:
    probe(Feature.SECOND_RUNS, "pluggy", manager, "_inner_hookexec")


def dispatcher(manager: Any) -> Callable[[Call], object]:
    """What makes a call of a hook with one result, past any later `intercept`."""
    dispatch = manager._inner_hookexec
    return lambda call: dispatch(*call, True)


def intercept(manager: Any, edit: Callable[[Call], Call | None]) -> Callable[[], None]:
    """`edit` changes each call of a hook, or stops it with None. Returns the function that undoes this."""
    dispatch = manager._inner_hookexec

    def filtered(
        name: str, methods: Any, arguments: Mapping[str, Any], first_result: bool
    ) -> object:
        call = edit(Call(name, methods, arguments))
        return [] if call is None else dispatch(*call, first_result)

    manager._inner_hookexec = filtered
    return lambda: setattr(manager, "_inner_hookexec", dispatch)
