"""Signs, in a test's own code, that PyTorch's cap would not hold it, or that it cannot run twice.

Such a test gets a whole card when it is new, whatever its relatives have shown. Only the names that
its function, its fixtures and their helpers in the repository mention are read. Nothing is run.
"""

import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from leased.client.compat import pytest as private

_CHILDREN = "subprocess multiprocessing Popen ProcessPoolExecutor fork spawn start_processes"
_LIBRARIES = "ctypes cudf cupy jax numba onnxruntime pycuda rmm tensorflow tensorrt vllm warp"
_SIGNS = frozenset(f"{_CHILDREN} {_LIBRARIES} init_process_group".split())
# Their names are too common to go by.
_STARTERS = {id(f) for f in (os.system, os.popen, os.posix_spawn, os.posix_spawnp, os.forkpty)}
_IMPORTERS = {"importorskip", "import_module", "__import__"}
_CALLED_UNNAMED = {"__init__", "__enter__", "__call__"}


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
        return found or any(mark.name == "forked" for mark in item.own_markers)

    def _shows(self, function: object, owner: type | None, depth: int = 0) -> bool:
        if type(function) is not FunctionType or depth > 8:
            return False
        if function not in self._by_function:
            self._by_function[function] = False  # it may call itself
            self._by_function[function] = any(
                _is_sign(thing) or self._shows(thing, its_owner, depth + 1)
                for thing, its_owner in self._mentions(function, owner)
            )
        return self._by_function[function]

    def _mentions(
        self, function: FunctionType, owner: type | None
    ) -> Iterator[tuple[object, type | None]]:
        """Each with the class that its `self` would be of."""
        yield vars(function).get("__wrapped__"), owner
        path = function.__code__.co_filename
        if not path.startswith(self._root) or "-packages/" in path:
            return
        codes = list(_codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if names & _IMPORTERS:
            names |= {text for code in codes for text in code.co_consts if type(text) is str}
        yield from ((name, owner) for name in names if name.partition(".")[0] in _SIGNS)
        found = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
        for module in [thing for thing in found if type(thing) is ModuleType]:
            members = map(vars(module).get, names)
            found += [member for member in members if type(member) is not ModuleType]
        yield from ((thing, owner) for thing in found if type(thing) is not str)
        for cls in (thing for thing in (owner, *found) if issubclass(type(thing), type)):
            yield from ((method, cls) for method in _methods(cls, names | _CALLED_UNNAMED))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _codes_in(constant)


def _methods(cls: Any, names: set[str]) -> Iterator[object]:
    for scope in map(vars, cls.__mro__):
        for member in map(scope.get, names & scope.keys()):
            if type(member) in (staticmethod, classmethod):
                yield member.__func__  # type: ignore[union-attr]
            elif type(member) is FunctionType:
                yield member


def _is_sign(thing: object) -> bool:
    """By types alone, since a lazy object does its work when it is first looked at."""
    if id(thing) in _STARTERS:
        return True
    if type(thing) is ModuleType:
        thing = thing.__name__
    elif type(thing) in (FunctionType, type):
        thing = thing.__module__
    return type(thing) is str and not _SIGNS.isdisjoint(thing.split(".")[:2])
