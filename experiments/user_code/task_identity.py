"""The identity of an environment, which decides whether a run on it resumes.

Each part of a description shows changes that the others miss: the settings show a constructor
argument or a constant, the MuJoCo model an edited XML file, the source edited code, and the
responses to seeded actions anything that affects the first steps. Numbers are compared with a
tolerance, and only parts that both descriptions have, so that another CPU or an upgrade is no
difference.
"""

import contextlib
import dis
import inspect
import random
import types
from annotationlib import Format
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
import torch

from mbrl.experiments.user_code.data_files import FileHashes, find_changed_file
from mbrl.experiments.user_code.hashing import _list_definitions, compute_content_hash
from mbrl.experiments.user_code.importing import get_module_files
from mbrl.experiments.user_code.probing import ProbeOutputs, open_probe_scope
from mbrl.experiments.user_code.serialization import (
    copy_by_value,
    is_user_module,
    serialize_by_value,
)
from mbrl.spaces import Array
from mbrl.tasks import Task
from mbrl.tasks.copying import copy_task
from mbrl.tasks.layers import get_attributes, list_layers

_PROBE_DECISION_COUNT = 10
_MAX_SETTING_SIZE = 64
_SETTING_TOLERANCE, _RESPONSE_TOLERANCE = 1e-7, 1e-4
_IGNORED_SETTINGS = frozenset({"seed", "render_mode", "max_episode_steps"})
_MODEL_FIELDS = {
    "opt": "timestep gravity wind density viscosity impratio integrator cone",
    "body": "pos quat mass inertia ipos gravcomp",
    "jnt": "type pos axis range stiffness",
    "dof": "armature damping frictionloss",
    "geom": "type size pos quat friction solref solimp margin condim contype conaffinity",
    "tendon": "range stiffness damping",
    "eq": "type data",
    "actuator": "gear gainprm biasprm dynprm ctrlrange forcerange",
    "key": "qpos qvel",
    "site": "pos",
    "hfield": "size",
}


def describe_task(task: Task, constructor_files: FileHashes | None = None) -> dict[str, Any]:
    """Describe the environment of `task` as JSON values, for `find_task_difference`.

    Only a copy is reset and stepped. An environment that cannot be copied may be a real robot, and
    is described by its settings and its source alone.

    Args:
        constructor_files: the data files that were read while the environment was built.
    """
    clone = _copy_for_probing(task)
    responses = _probe_repeatably(clone) if clone else None
    definitions = [code for part in _list_parts(task) for code in _iterate_user_code(part)]
    files = dict(constructor_files or {})
    for code in definitions:
        files |= get_module_files(code.__module__)
    # A container may be state that is modified in place, which only the probed copy shows.
    settings = _read_settings(task, include_containers=clone is not None)
    probed = _read_settings(clone, include_containers=True) if clone else {}
    return {
        "settings": {key: x for key, x in settings.items() if probed.get(key, x) == x},
        # Resets may rewrite the model, so it is comparable only after a seeded one.
        "model": _summarize_model(clone) if clone and responses else {},
        "source": compute_content_hash(_list_definitions(definitions, has_outputs=True)),
        "files": files,
        "responses": responses,
    }


def find_task_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Compare two results of `describe_task`; return the first difference as a clause, or None."""
    for name, expected in stored["settings"].items():
        if not _is_same_setting(expected, actual := current["settings"].get(name, expected)):
            return f"its environment has {name}={expected!r}, not {actual!r}"
    for name, expected in stored["model"].items():
        if not _is_close(expected, current["model"].get(name, expected), _SETTING_TOLERANCE):
            return f"the physics of its environment has another {name}"
    if stored["source"] != current["source"]:
        return "the code of its environment is not the current code"
    if file := find_changed_file(stored.get("files", {}), current["files"]):
        return f"its environment reads {file}, which has changed"
    expected, actual = stored["responses"], current["responses"]
    if expected and actual and not _is_same_response(expected, actual):
        return "its environment gives other observations or rewards for the same seed and actions"
    return None


def probe_task(task: Task) -> ProbeOutputs | None:
    """Return the states and rewards of a copy of `task` under seeded random actions.

    Returns:
        One summary of the state for each step, and then the rewards. None if the environment
        cannot be copied, or if a seed does not determine its responses.
    """
    clone = _copy_for_probing(task)
    return _probe_repeatably(clone) if clone else None


def _copy_for_probing(task: Task) -> Task | None:
    """Copy `task` so that stepping the copy has no outside effect, or return None."""
    layers = list_layers(task)
    if any(isinstance(layer, gymnasium.wrappers.RecordVideo) for layer in layers) or any(
        getattr(layer, "render_mode", None) == "human" for layer in layers
    ):
        return None
    with open_probe_scope(torch.device("cpu")):
        source = task.with_observation()
        # This fails if the user's classes name a global connection, which a copy would share.
        serialize_by_value([type(layer) for layer in layers])
        clone = copy_task(source)
        if any(any(_iterate_user_code(layer)) for layer in layers):
            clone = copy_by_value(clone)  # `deepcopy` shares closures, which may hold the original.
        clone.on_step = None
        return clone
    return None


def _probe_repeatably(clone: Task) -> ProbeOutputs | None:
    first, second = (_record_responses(clone) for _ in range(2))
    return first if first and second and _is_same_response(first, second) else None


def _record_responses(clone: Task) -> ProbeOutputs | None:
    with open_probe_scope(torch.device("cpu")):
        for layer in list_layers(clone):
            _reset_private_state(layer)
        # Unlike `Generator`, `RandomState` gives the same numbers in every NumPy release.
        rng, spec = np.random.RandomState(0), clone.full_spec
        assert spec.action_bounds is not None
        clone.reset(seed=0)
        states, rewards = [_summarize_array(clone.state)], []
        for _ in range(_PROBE_DECISION_COUNT):
            action = rng.uniform(*spec.action_bounds)
            if spec.action_categories:
                action = spec.action_categories.decode(action)
            _, reward, terminated, truncated, _ = clone.step(action)
            states.append(_summarize_array(clone.state))
            rewards.append(float(reward))
            if terminated or truncated:
                break
        return [*states, rewards]
    return None


def _reset_private_state(layer: Any) -> None:
    """Reset the generators and running statistics of `layer`, which a seeded reset may not."""
    for name, value in get_attributes(layer).items():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(0).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(0)
        elif isinstance(value, gymnasium.wrappers.utils.RunningMeanStd):
            setattr(layer, name, type(value)(shape=np.shape(value.mean)))


def _is_same_response(expected: ProbeOutputs, actual: ProbeOutputs) -> bool:
    return len(expected) == len(actual) and all(
        _is_close(*pair, _RESPONSE_TOLERANCE) for pair in zip(expected, actual, strict=True)
    )


def _is_close(expected: Any, actual: Any, tolerance: float) -> bool:
    """Compare finite numbers, relative to the largest of `expected`."""
    if np.shape(expected) != np.shape(actual):
        return False
    scale = np.abs(np.asarray(expected, float)).max(initial=0)
    return np.allclose(expected, actual, rtol=0, atol=tolerance * (scale + 1e-5))


def _is_same_setting(expected: Any, actual: Any) -> bool:
    if isinstance(expected, str) or isinstance(actual, str):
        return bool(expected == actual)
    return _is_close(expected, actual, _SETTING_TOLERANCE)


def _summarize_array(values: Any) -> list[float]:
    """Reduce `values` to a few weighted sums, which additional columns of zeros do not change."""
    # asinh keeps one large value from hiding a change in the others.
    rows = np.arcsinh(np.nan_to_num(np.atleast_1d(np.asarray(values, float))))
    rows = rows.reshape(len(rows), -1)
    row_weights, column_weights = (
        np.random.RandomState(seed).uniform(-1, 1, (size, 4))
        for seed, size in enumerate(rows.shape)
    )
    sums: Array = ((rows @ column_weights) * row_weights).sum(0)
    return [*sums.tolist(), float(np.abs(rows).max())]


def _summarize_model(task: Task) -> dict[str, list[float]]:
    """Summarize the physical parameters of the task's MuJoCo model, if it has one."""
    for layer in list_layers(task)[::-1]:
        model = getattr(getattr(layer, "physics", layer), "model", None)
        if type(model).__name__ != "MjModel":
            continue
        values = {
            f"{group}_{name}": getattr(model.opt, name, ())  # type: ignore[union-attr]
            if group == "opt"
            else getattr(model, f"{group}_{name}", ())
            for group, names in _MODEL_FIELDS.items()
            for name in names.split()
        }
        return {name: _summarize_array(x) if np.size(x) else [] for name, x in values.items()}
    return {}


def _list_parts(task: Task) -> list[Any]:
    """List the layers of `task`, each followed by any dm_control task and physics that it holds."""
    parts = []
    for layer in list_layers(task):
        attributes = get_attributes(layer)
        parts += [layer, *(attributes[x] for x in ("_task", "_physics") if x in attributes)]
    return parts


def _iterate_user_code(layer: Any) -> Iterator[Any]:
    """Yield the user's class of `layer` and the user's functions that it holds."""
    if is_user_module(type(layer).__module__):
        yield type(layer)
    if not isinstance(layer, Task):  # A run describes the reward function of a task itself.
        for value in get_attributes(layer).values():
            if isinstance(value, types.FunctionType) and is_user_module(value.__module__):
                yield value


def _read_settings(task: Task, *, include_containers: bool) -> dict[str, Any]:
    """Return the settings of all parts of `task` as JSON values, by class and attribute."""
    return {
        key: setting
        for part in _list_parts(task)
        if not isinstance(part, Task) or is_user_module(type(part).__module__)
        for name, value in _select_setting_attributes(part).items()
        if include_containers or not isinstance(value, dict | list | np.ndarray)
        for key, setting in _flatten_setting(f"{type(part).__name__}.{name.lstrip('_')}", value)
    }


def _select_setting_attributes(part: Any) -> dict[str, Any]:
    """Return the constructor arguments and constants of `part` that no other method assigns."""
    arguments: set[str] = set()
    constants: set[str] = set()
    reassigned: set[str] = set()
    attributes: dict[str, Any] = {}
    for part_class in type(part).__mro__[::-1]:
        for name, member in vars(part_class).items():
            if isinstance(member, Real) and not name.startswith("_"):
                constants.add(name)
                attributes[name] = member
            elif isinstance(member, types.FunctionType) and name == "__init__":
                signature = inspect.signature(member, annotation_format=Format.FORWARDREF)
                parameters = set([*signature.parameters][1:]) - _IGNORED_SETTINGS
                arguments |= parameters
                for attribute, inputs in _iterate_assignments(member):
                    if inputs <= parameters:
                        (arguments if inputs else constants).add(attribute)
            elif isinstance(member, types.FunctionType):
                instructions = dis.get_instructions(member)
                reassigned.update(x.argval for x in instructions if x.opname == "STORE_ATTR")
    return {
        name: value
        for name, value in (attributes | get_attributes(part)).items()
        if name not in reassigned
        # A container of constants, such as `{"hit_count": 0}`, usually collects state.
        and (
            {name, name.lstrip("_")} & arguments or (name in constants and isinstance(value, Real))
        )
    }


def _iterate_assignments(constructor: types.FunctionType) -> Iterator[tuple[str, set[str]]]:
    """Yield each attribute that `constructor` assigns, with the local variables that it reads.

    A call that reads none, such as `time.time()`, may differ in each process, and is omitted.
    """
    variables: list[str] = []
    has_call = False
    for instruction in dis.get_instructions(constructor):
        opname, argument = instruction.opname, instruction.argval
        has_call |= opname.startswith("CALL")
        if opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            variables += [argument] if isinstance(argument, str) else argument
        inputs = set(variables[:-1])  # The last variable is the instance.
        if opname == "STORE_ATTR" and (inputs or not has_call):
            yield argument, inputs
        if opname.startswith("STORE_") or (opname == "POP_TOP" and has_call):
            variables, has_call = [], False


def _flatten_setting(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield numbers and the names of modes as JSON. Paths and addresses belong to a machine."""
    if isinstance(value, str) and value.isidentifier():
        yield key, value
    elif isinstance(value, Real):
        number = value.item() if isinstance(value, np.generic) else value
        yield key, number if np.isfinite(float(number)) else str(number)
    elif isinstance(value, dict) and len(value) <= _MAX_SETTING_SIZE:
        for name, item in value.items():
            if isinstance(name, str) and name not in _IGNORED_SETTINGS:
                yield from _flatten_setting(f"{key}[{name!r}]", item)
    elif isinstance(value, tuple | list | np.ndarray):
        with contextlib.suppress(TypeError, ValueError):  # It is ragged or not numeric.
            if (numbers := np.asarray(value)).dtype.kind in "biuf" and numbers.size:
                is_short = numbers.size <= _MAX_SETTING_SIZE and np.isfinite(numbers).all()
                numbers = numbers.astype(float).ravel()
                yield key, numbers.tolist() if is_short else _summarize_array(numbers)
