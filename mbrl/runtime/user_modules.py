"""Keeps the buffers of users' modules, such as batch-norm statistics, unchanged in rollouts."""

import contextlib
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

_LIBRARY_PACKAGES = frozenset({"mbrl", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"})
_MAX_OBJECT_COUNT = 20_000
"""The search is breadth-first, and stops here in a large object graph such as a data set."""
_MAX_CONTAINER_LENGTH = 256


def find_stateful_modules(*parts: Any) -> list[nn.Module]:
    """Return the users' modules that have buffers of their own and that `parts` can call.

    They are found through attributes, containers, bound methods, closures and the globals that
    users' functions and methods name.
    """
    pending = deque(parts)
    visited: dict[int, Any] = {}
    modules: dict[int, nn.Module] = {}
    while pending and len(visited) < _MAX_OBJECT_COUNT:
        if id(value := pending.popleft()) in visited:
            continue
        visited[id(value)] = value  # The reference keeps its id from being reused.
        if isinstance(value, nn.Module) and id(value) not in modules:
            modules |= {id(module): module for module in value.modules()}
        pending += _list_references(value)
    return [
        module
        for module in modules.values()
        if _get_package(type(module)) != "mbrl" and any(True for _ in module.buffers(recurse=False))
    ]


def freeze_buffers(modules: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `modules` are in evaluation mode. Their flags are then restored.

    Their submodules keep their modes, so dropout still samples.
    """
    return _disable_training(modules) if modules else contextlib.nullcontext()


@contextlib.contextmanager
def _disable_training(modules: Sequence[nn.Module]) -> Iterator[None]:
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def _get_package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _list_references(value: Any) -> Iterable[Any]:
    """Return the objects that `value` holds or, if it is a user's code, names."""
    match value:
        case dict():
            return itertools.islice(value.values(), _MAX_CONTAINER_LENGTH)
        case list() | tuple():
            return value[:_MAX_CONTAINER_LENGTH]
        case types.MethodType():
            return value.__self__, value.__func__
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.FunctionType():
            return _iterate_function_references(value)
        case type() if _get_package(value) not in _LIBRARY_PACKAGES:
            return *vars(value).values(), *value.__bases__
        case type() | types.ModuleType():
            return ()
    return type(value), *getattr(value, "__dict__", {}).values()


def _iterate_function_references(fn: types.FunctionType) -> Iterator[Any]:
    yield from (fn.__defaults__, fn.__kwdefaults__)
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    if _get_package(fn) not in _LIBRARY_PACKAGES:
        names = [*_iterate_names(fn.__code__)]
        for value in (fn.__globals__[name] for name in names if name in fn.__globals__):
            yield value
            if isinstance(value, types.ModuleType):  # As in `networks.dynamics(state, action)`.
                yield from map(vars(value).get, names)


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
