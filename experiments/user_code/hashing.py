"""The identity of code: one description decides whether a run resumes and a trial is reused.

A description has the code's source and its behaviour, because each shows edits that the other
misses. The source shows a changed threshold that no probe input reaches. The behaviour shows a
changed attribute, or a setting of a built-in objective. It also has the data files that were read.
"""

import copyreg
import dataclasses
import functools
import hashlib
import inspect
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import mbrl
from mbrl import models, planners
from mbrl.experiments.user_code.data_files import find_changed_file, record_data_files
from mbrl.experiments.user_code.definitions import read_closure, read_definition
from mbrl.experiments.user_code.importing import (
    get_module_files,
    import_reference,
    is_code_reference,
)
from mbrl.experiments.user_code.probing import (
    count_positional_inputs,
    instantiate_for_probing,
    is_same_behaviour,
    probe_behaviour,
)
from mbrl.experiments.user_code.serialization import is_user_module
from mbrl.objectives.base import Objective
from mbrl.planner import Planner
from mbrl.runtime.pytree import list_leaves
from mbrl.spec import Spec

_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str)
# Attributes that Python adds to a class or a module.
_GENERATED_ATTRIBUTES = frozenset(
    f"__{name}__"
    for name in (
        *("annotate", "annotate_func", "annotations", "annotations_cache", "builtins", "cached"),
        *("conditional_annotations", "dataclass_fields", "dict", "doc", "file", "firstlineno"),
        *("loader", "module", "path", "slotnames", "spec", "warningregistry", "weakref"),
    )
) | {"_abc_impl"}
# The subpackages of `experiments` that cannot affect the result of a trial.
_REPORTING_PACKAGES = ("cli", "diagnostics", "evaluation", "reporting")
_REWARD_INPUT_COUNT = 3


def describe_code(
    source: Any,
    spec: Spec,
    *,
    context: Mapping[str, Any] | None = None,
    include_weights: bool = False,
) -> dict[str, Any] | None:
    """Describe `source` as JSON values, for `is_same_code` or `compute_content_hash`.

    Args:
        source: `FILE.py:NAME`, a function, module, class, `Model`, `Objective` or `Planner`, the
            name of a built-in model, or None. A factory function is identified by its source alone.
        spec: the system from which the probe inputs are made.
        context: the constant context that the code will be given.
        include_weights: whether weights, all other data that the code holds or names, and the
            versions of installed packages are part of the identity, as in a study. Without it, the
            description outlasts training and upgrades, and a trainable model has no `outputs`.

    Returns:
        None for None. Otherwise the `name`, the `source` hash, the probe `outputs`, the hashes of
        the data `files` that the code read, and the `text` hash by which format version 1
        identified a function or a class.
    """
    code = import_reference(source) if is_code_reference(source) else source
    if code is None:
        return None
    if isinstance(code, str):
        return {"name": code, "source": None, "outputs": None, "text": None}
    with record_data_files() as files:
        instance = instantiate_for_probing(code)
        # Probing comes first, so that the modules which a function imports lazily are loaded.
        outputs = None if instance is None else probe_behaviour(instance, spec, context)
    if outputs and not include_weights and _is_trainable(instance):
        outputs = None
    content = code if include_weights else _list_definitions(code, has_outputs=outputs is not None)
    return {
        "name": _get_name(code),
        "source": compute_content_hash(content),
        "outputs": outputs,
        "files": get_module_files(getattr(code, "__module__", "")) | files,
        "text": None if include_weights else _hash_source_text(code),
    }


def is_same_code(stored: Mapping[str, Any] | str | None, current: Mapping[str, Any] | None) -> bool:
    """Return whether two results of `describe_code` describe the same code.

    Args:
        stored: the earlier description, or the string `"NAME TEXT_HASH"` of format version 1.
        current: the description to compare with it. Outputs may differ by the rounding errors of
            another processor.
    """
    if stored is None or current is None:
        return stored is None and current is None
    if isinstance(stored, str):
        name, _, text_hash = stored.partition(" ")
        # Version 1 stored the private class name of a combined objective.
        names = (name, "Objective") if name.startswith("_") else (name,)
        return current["name"] in names and current["text"] in (None, text_hash)
    is_same_source = all(stored.get(key) == current[key] for key in ("name", "source"))
    if find_changed_file(stored.get("files", {}), current.get("files", {})):
        return False
    return is_same_source and is_same_behaviour(stored.get("outputs"), current["outputs"])


def compute_content_hash(*values: Any) -> str:
    """Hash plain data, tensors, descriptions and objects, with the user's code that they hold.

    An object that cannot be pickled gives a new hash each time, so it is never taken as unchanged.
    """
    hasher = hashlib.sha256()
    # Each object is stored beside its index so that its id is not reused.
    visited: dict[int, tuple[int, Any]] = {}
    stack: list[Any] = [values]
    while stack:
        value = stack.pop()
        if isinstance(value, bytes):
            hasher.update(b"%d:" % len(value) + value)
        elif type(value) in _SCALAR_TYPES:
            stack.append(repr(value).encode())
        elif id(value) in visited:
            hasher.update(b"reference %d" % visited[id(value)][0])
        else:
            if type(value) is not tuple:  # Python may or may not intern equal tuples.
                visited[id(value)] = len(visited), value
            parts = list(_iterate_parts(value))
            hasher.update(b"(%d" % len(parts))
            stack += reversed(parts)
    return hasher.hexdigest()[:24]


@functools.cache
def hash_toolkit_source() -> str:
    """Hash the toolkit's source files that can affect a trial, which a checkout may edit."""
    experiments_directory = Path(__file__).parents[1]
    directories = [Path(str(package.__file__)).parent for package in (mbrl, planners, models)]
    files = {file for root in (*directories, experiments_directory) for file in root.rglob("*.py")}
    for name in _REPORTING_PACKAGES:
        files -= set((experiments_directory / name).rglob("*.py"))
    return compute_content_hash(sorted(file.read_bytes() for file in files))


def _get_name(code: Any) -> str:
    name = getattr(code, "__name__", type(code).__name__)
    return "Objective" if isinstance(code, Objective) and name.startswith("_") else name


def _hash_source_text(code: Any) -> str | None:
    """Hash the verbatim source of a user's function or class, as format version 1 did."""
    definition = (
        code
        if hasattr(code, "__name__") and (inspect.isroutine(code) or inspect.isclass(code))
        else type(code)
    )
    if definition.__name__ == "<lambda>" or not is_user_module(definition.__module__):
        return None
    try:
        return hashlib.sha256(inspect.getsource(definition).encode()).hexdigest()[:8]
    except OSError, TypeError:
        return None


def _is_trainable(code: Any) -> bool:
    """Return whether a run may change the outputs of `code`, or they depend on random weights."""
    if isinstance(code, Objective):
        return any(isinstance(term, nn.Module) for term in code.iterate_terms())
    if isinstance(code, Planner) or count_positional_inputs(code) == _REWARD_INPUT_COUNT:
        return False
    return any(
        (isinstance(value, Tensor) and value.requires_grad)
        or (isinstance(value, nn.Module) and bool(value.state_dict()))
        or (not inspect.ismodule(value) and hasattr(type(value), "fit"))
        for value in _iterate_reachable(code)
    )


def _list_definitions(code: Any, has_outputs: bool) -> list[str]:
    """List the source of the user's functions that `code` reaches, and the numbers they name.

    The list is sorted and has nothing of the toolkit's own structure, so it outlasts an upgrade.

    Args:
        has_outputs: whether probe outputs cover the settings of built-in objectives.
    """
    texts: set[str] = set()
    for value in _iterate_reachable(code):
        constants: dict[str, Any] = {}
        if isinstance(value, types.FunctionType) and _is_user_function(value):
            text, constants, assigned_names = read_definition(value)
            constants = {name: constants[name] for name in constants.keys() - assigned_names}
            if text or not value.__name__.startswith("__"):  # Dataclasses generate such methods.
                texts.add(text or compute_content_hash(value.__code__))
        elif isinstance(value, type) and is_user_module(value.__module__):
            constants = _get_declared_attributes(value)
        elif isinstance(value, Objective) and not is_user_module(type(value).__module__):
            # Tensors always count, since the probes cannot reach every row of a reference.
            kinds = Tensor if has_outputs else Tensor | float | int
            settings = () if isinstance(value, nn.Module) else list_leaves(vars(value))
            texts.update(compute_content_hash(x) for x in settings if isinstance(x, kinds))
        texts.update(
            f"{name} = {number!r}"
            for name, number in constants.items()
            if type(number) in (int, float)
        )
    return sorted(texts)


def _iterate_reachable(root: Any) -> Iterator[Any]:
    """Iterate over the objects that `root` holds or names, without entering modules or tensors."""
    visited: dict[int, Any] = {}
    stack = [root]
    while stack:
        value = stack.pop()
        if type(value) in _SCALAR_TYPES or isinstance(value, bytes) or id(value) in visited:
            continue
        visited[id(value)] = value
        yield value
        if not isinstance(value, Tensor | types.ModuleType):
            stack += _iterate_parts(value)


def _iterate_parts(value: Any) -> Iterator[Any]:
    """Iterate over the direct components of `value`."""
    if type(value) in (tuple, list):
        yield from (type(value).__name__, *value)
    elif type(value) in (dict, types.MappingProxyType):
        yield from value.items()
    elif type(value) in (set, frozenset):
        yield from sorted(map(compute_content_hash, value))
    elif isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        yield from (str(dense.dtype), tuple(dense.shape))
        yield dense.flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Spec):  # Its cached properties are left out.
        yield dataclasses.astuple(value)
    elif type(value).__name__ == "MjData":  # Its timers and buffers differ between equal states.
        yield from (value.qpos, value.qvel, value.act, value.mocap_pos, value.mocap_quat)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
        yield from (value.co_varnames, value.co_argcount, value.co_kwonlyargcount)
    elif isinstance(value, types.FunctionType):
        yield from _iterate_function_parts(value)
    elif isinstance(value, type):
        if is_user_module(value.__module__):
            yield from (value.__bases__, _get_declared_attributes(value))
        else:
            yield from (value.__qualname__, _hash_installed_module(value.__module__))
    elif isinstance(value, types.ModuleType):
        if is_user_module(value.__name__):
            yield _get_declared_attributes(value)
        else:
            yield _hash_installed_module(value.__name__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, functools.cached_property):
        yield value.func
    else:
        yield from _list_pickled_parts(value)


def _is_user_function(function: types.FunctionType) -> bool:
    return is_user_module(function.__globals__.get("__name__"))


def _iterate_function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    if _is_user_function(function):
        yield read_definition(function).values
    else:
        # Torch renames its wrappers, so only the code object has the true name.
        yield from (code.co_qualname, _hash_installed_module(function.__globals__["__name__"]))
        if not function.__closure__ and "<locals>" not in code.co_qualname:
            return
        yield read_closure(function)
    yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))


def _list_pickled_parts(value: Any) -> list[Any]:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Its state is unknown, so it counts as changed.
        return [type(value), os.urandom(16)]
    if isinstance(reduced, str):  # A built-in or a wrapped function.
        return [reduced, getattr(value, "__wrapped__", getattr(value, "__module__", None))]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _get_declared_attributes(namespace: Any) -> dict[str, Any]:
    attributes = vars(namespace)
    return {name: attributes[name] for name in sorted(attributes.keys() - _GENERATED_ATTRIBUTES)}


@functools.cache
def _hash_installed_module(name: str) -> str:
    """Hash the version of the package of the module `name`, and the module's own file."""
    version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", None)
    file = Path(getattr(sys.modules[name], "__file__", None) or "")
    content = file.read_bytes() if file.suffix == ".py" and file.is_file() else None
    return compute_content_hash(name, str(version), content)
