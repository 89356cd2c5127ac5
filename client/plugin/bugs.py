"""Catch the plugin's own bugs, so that none ends a user's run.

A bug is noted for the summary, and the run goes on without the step that raised it.
"""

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

QUOTED_CHARACTERS = 200  # of an error in a one-line message. Its text may hold a whole tensor

noted: list[str] = []


def note(error: Exception) -> str:
    """Record a bug with the last line of leased that it passed through, and return that message."""
    own = [frame for frame in _frames(error) if frame[0].startswith("leased.")]
    module, line = own[-1] if own else ("", 0)
    noted.append(
        f"a bug in the plugin, which is worth reporting: {quote(error)} at {module}:{line}"
    )
    return noted[-1]


def quote(error: BaseException) -> str:
    return repr(error)[:QUOTED_CHARACTERS]


def is_ours(error: Exception) -> bool:
    """Whether leased raised the error, itself or through the standard library."""
    packages = [module.partition(".")[0] for module, _ in _frames(error)]
    return [name for name in packages if name not in sys.stdlib_module_names][-1:] == ["leased"]


def _frames(error: Exception) -> list[tuple[str, int]]:
    """The module and line of each frame, the innermost last."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame.f_globals.get("__name__", ""), line) for frame, line in frames]


@contextlib.contextmanager
def caught() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        catch(error)


def catch(error: Exception) -> None:
    """Note a bug. The errors by which the plugin means to stop a run are raised again."""
    if isinstance(error, pytest.UsageError | pytest.exit.Exception):
        raise error
    note(error)


def caught_in_hooks(plugin: type[T]) -> type[T]:
    """Decorate a plugin class, so that a bug in any of its hooks is caught."""
    for name, hook in list(vars(plugin).items()):
        if name.startswith("pytest_") and not hasattr(hook, "catches_its_own"):
            guard = _guard_wrapper if inspect.isgeneratorfunction(hook) else _guard_plain
            setattr(plugin, name, guard(hook))
    return plugin


def catches_its_own(hook: T) -> T:
    """Mark a hook that `caught_in_hooks` must leave as it is."""
    vars(hook)["catches_its_own"] = True
    return hook


# These two run twenty times for each test, so they do without `caught`, which costs more.
def _guard_plain(hook: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(hook)
    def guarded(*arguments: object) -> object:
        try:
            return hook(*arguments)
        except Exception as error:
            catch(error)
            return None

    return guarded


def _guard_wrapper(hook: Callable[..., Generator[None, Any, Any]]) -> Callable[..., object]:
    """Guard a hook wrapper. What the inner hooks return or raise always passes through."""

    @functools.wraps(hook)
    def guarded(*arguments: object) -> Generator[None, object, object]:
        steps = hook(*arguments)
        try:
            next(steps)
        except Exception as error:
            catch(error)
        try:
            result = yield
        except BaseException as inner_error:
            try:
                steps.throw(inner_error)
            except Exception as error:
                if inner_error not in (error, error.__cause__):
                    note(error)
            raise
        try:
            steps.send(result)
        except StopIteration:
            pass
        except Exception as error:
            catch(error)
        return result

    return guarded
