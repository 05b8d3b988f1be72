"""Pickling of users' code by value, for workers that lack its files and for isolated copies."""

import contextlib
import functools
import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, override

import cloudpickle

import mbrl
from mbrl.errors import InputError

# In a checkout, the toolkit's packages are siblings of `mbrl` and not its subdirectories.
_LIBRARY_DIRECTORIES = (
    Path(sysconfig.get_path("stdlib")),
    Path(mbrl.__file__).parent,
    *(Path(__file__).parents[2] / name for name in ("planners", "models", "experiments")),
)
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


@functools.cache
def is_user_file(file: str) -> bool:
    """Return whether `file` is the user's, and not of Python, a package or this toolkit."""
    return Path(file).suffix == ".py" and not is_library_path(Path(file))


def is_library_path(path: Path) -> bool:
    """Return whether `path` belongs to Python, an installed package or this toolkit."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


def is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is the user's. That of a script or a notebook is."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return isinstance(file, str) and Path(file).is_absolute() and is_user_file(file)


def serialize_by_value(values: Iterable[Any]) -> list[bytes]:
    """Pickle each of `values` with the user's code itself, and not only its name.

    Raises:
        InputError: if a value cannot be pickled.
    """
    with _register_user_modules():
        return [_serialize_for_worker(value) for value in values]


def copy_by_value[T](value: T) -> T:
    """Copy `value` deeply, including the closures and globals of the user's functions.

    Classes and modules are shared with the original, because unpickling a class in the process
    that defined it would replace its methods.
    """
    shared: list[Any] = []

    class SharingPickler(_UserCodePickler):
        @override
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, type | ModuleType):
                return None
            shared.append(part)
            return len(shared) - 1

    class SharingUnpickler(pickle.Unpickler):
        @override
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    with _register_user_modules():
        SharingPickler(buffer := io.BytesIO()).dump(value)
    buffer.seek(0)
    clone: T = SharingUnpickler(buffer).load()
    return clone


@contextlib.contextmanager
def _register_user_modules() -> Iterator[None]:
    """Make cloudpickle pickle the user's modules by value within this context."""
    registered = cloudpickle.list_registry_pickle_by_value()
    user_modules = {
        module
        for name, module in sys.modules.copy().items()
        if is_user_module(name) and name not in registered and module.__name__ == name
    }
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)


def _serialize_for_worker(value: Any) -> bytes:
    try:
        _UserCodePickler(buffer := io.BytesIO()).dump(value)
    except Exception as error:  # The exception type depends on the object.
        raise InputError(
            f"Cannot pickle {type(value).__name__} for a worker process: {error}. Open files, "
            "locks and connections where they are used, or pass --workers 0 to run in this process."
        ) from error
    return buffer.getvalue()


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    @override
    def reducer_override(self, value: Any) -> Any:
        # A cached function pickles as its name, which a worker could not import.
        if type(value) is _CACHED_FUNCTION_TYPE and is_user_module(value.__module__):
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)
