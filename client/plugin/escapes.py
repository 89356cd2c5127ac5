"""Signs, in a test's own code, that it uses a GPU in a way that PyTorch's cap would not hold.

Such a test gets a whole card when it is new, whatever its relatives have shown. Only the names that
its function, its fixtures and their helpers in the repository mention are read. Nothing is run.
"""

from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

import pytest

from leased.client.compat import pytest as private

_CHILDREN = "subprocess multiprocessing Popen ProcessPoolExecutor fork spawn start_processes"
_LIBRARIES = "ctypes cudf cupy jax numba onnxruntime pycuda rmm tensorflow tensorrt vllm warp"
_SIGNS = frozenset(f"{_CHILDREN} {_LIBRARIES}".split())


class Escapes:
    def __init__(self, config: pytest.Config) -> None:
        self._root = f"{config.rootpath}/"
        self._by_test: dict[tuple[object, str], bool] = {}
        self._by_function: dict[FunctionType, bool] = {}

    def may_escape(self, item: pytest.Item) -> bool:
        key = item.parent, getattr(item, "originalname", "")
        if (found := self._by_test.get(key)) is None:
            info, owner = private.fixture_info(item), getattr(item, "cls", None)
            functions = [getattr(getattr(item.parent, "obj", None), key[1], None)]
            functions += [found.func for found in private.definitions_in(info)] if info else []
            found = self._by_test[key] = any(self._shows(function, owner) for function in functions)
        return found

    def _shows(self, function: object, owner: type | None, depth: int = 0) -> bool:
        if type(function) is not FunctionType or depth > 8:
            return False
        if function not in self._by_function:
            self._by_function[function] = False  # it may call itself
            self._by_function[function] = any(
                _is_sign(thing) or self._shows(thing, owner, depth + 1)
                for thing in self._mentions(function, owner)
            )
        return self._by_function[function]

    def _mentions(self, function: FunctionType, owner: type | None) -> Iterator[object]:
        yield vars(function).get("__wrapped__")
        path = function.__code__.co_filename
        if not path.startswith(self._root) or "-packages/" in path:
            return
        names = set(_names_in(function.__code__))
        found = [function.__globals__.get(name) for name in names]
        scopes = [*getattr(owner, "__mro__", ()), *(m for m in found if type(m) is ModuleType)]
        yield from names & _SIGNS
        yield from (thing for thing in found if type(thing) is not str)
        for scope in map(vars, scopes):
            yield from (scope[name] for name in names if type(scope.get(name)) is FunctionType)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (name.partition(".")[0] for name in code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _is_sign(thing: object) -> bool:
    """By types alone, since a lazy object does its work when it is first looked at."""
    if type(thing) is ModuleType:
        thing = thing.__name__
    elif type(thing) in (FunctionType, type):
        thing = thing.__module__
    return type(thing) is str and not _SIGNS.isdisjoint(thing.split(".")[:2])
