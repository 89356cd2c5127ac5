"""pluggy's private parts: its dispatcher, which is the only place where a hook can be stopped."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from leased.client.compat import Feature, probe


class Call(NamedTuple):
    """One call of a hook."""

    hook: str
    implementations: Sequence[Any]
    arguments: Mapping[str, Any]


def probe_all(manager: object) -> None:
    probe(Feature.SECOND_RUNS, "pluggy", manager, "_inner_hookexec")


def dispatcher(manager: Any) -> Callable[[Call], object]:
    """Return a function that calls a `firstresult` hook, unseen by any later `intercept`."""
    dispatch = manager._inner_hookexec
    return lambda call: dispatch(*call, True)


def intercept(manager: Any, edit: Callable[[Call], Call | None]) -> Callable[[], None]:
    """Let `edit` change each call of a hook, or stop it with None. Returns a function to undo this."""
    dispatch = manager._inner_hookexec

    def filtered(
        name: str, methods: Any, arguments: Mapping[str, Any], first_result: bool
    ) -> object:
        call = edit(Call(name, methods, arguments))
        return [] if call is None else dispatch(*call, first_result)

    manager._inner_hookexec = filtered
    return lambda: setattr(manager, "_inner_hookexec", dispatch)
