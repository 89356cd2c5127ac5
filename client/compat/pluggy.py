"""pluggy has no way for a wrapper to stop a hook, so this stands in front of its dispatcher."""

from collections.abc import Callable, Mapping
from typing import Any

from leased.client.compat import Feature, probe

Arguments = Mapping[str, Any]


def probe_all(manager: object) -> None:
    probe(Feature.SECOND_RUNS, "pluggy", manager, "_inner_hookexec")


def intercept(
    manager: Any, edit: Callable[[str, Arguments], Arguments | None]
) -> Callable[[], None]:
    """`edit` gives each hook's arguments, or None to stop it. Returns the function that undoes this."""
    dispatch = manager._inner_hookexec

    def filtered(name: str, methods: object, arguments: Arguments, first_result: bool) -> object:
        edited = edit(name, arguments)
        return [] if edited is None else dispatch(name, methods, edited, first_result)

    manager._inner_hookexec = filtered
    return lambda: setattr(manager, "_inner_hookexec", dispatch)
