"""A bug in the plugin must not end a user's run. It is noted, and the run goes on without that step."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import pytest

__tracebackhide__ = True
T = TypeVar("T")

bugs: list[str] = []


def note(error: Exception) -> str:
    frames = [
        (f.f_globals.get("__name__", ""), n) for f, n in traceback.walk_tb(error.__traceback__)
    ]
    module, line = next(
        (frame for frame in reversed(frames) if frame[0].startswith("leased.")), ("", 0)
    )
    bugs.append(f"a bug in the plugin, which is worth reporting: {error!r:.200} at {module}:{line}")
    return bugs[-1]


def is_ours(error: Exception) -> bool:
    packages = [
        f.f_globals.get("__name__", "").partition(".")[0]
        for f, _ in traceback.walk_tb(error.__traceback__)
    ]
    return [name for name in packages if name not in sys.stdlib_module_names][-1:] == ["leased"]


@contextlib.contextmanager
def contained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _contain(error)


def _contain(error: Exception) -> None:
    """Note a bug. The errors by which the plugin means to stop a run are raised again."""
    if isinstance(error, pytest.UsageError | pytest.exit.Exception):
        raise error
    note(error)


def shielded(plugin: type[T]) -> type[T]:
    """Contain the errors of each of a class's hooks."""
    for name, hook in list(vars(plugin).items()):
        if name.startswith("pytest_") and not hasattr(hook, "exempt"):
            guard = _wrapper if inspect.isgeneratorfunction(hook) else _plain
            setattr(plugin, name, guard(hook))
    return plugin


def exempt(hook: T) -> T:
    vars(hook)["exempt"] = True
    return hook


# These two run twenty times for each test, so they do without `contained`, which costs more.
def _plain(hook: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(hook)
    def guarded(*arguments: object) -> object:
        try:
            return hook(*arguments)
        except Exception as error:
            _contain(error)
            return None

    return guarded


def _wrapper(hook: Callable[..., Generator[None, Any, Any]]) -> Callable[..., object]:
    """What the hooks inside it return or raise passes through, whatever `hook` does."""

    @functools.wraps(hook)
    def guarded(*arguments: object) -> Generator[None, object, object]:
        steps = hook(*arguments)
        try:
            next(steps)
        except Exception as error:
            _contain(error)
        try:
            result = yield
        except BaseException as theirs:
            try:
                steps.throw(theirs)
            except Exception as error:
                if theirs not in (error, error.__cause__):
                    note(error)
            raise
        try:
            steps.send(result)
        except StopIteration:
            pass
        except Exception as error:
            _contain(error)
        return result

    return guarded
