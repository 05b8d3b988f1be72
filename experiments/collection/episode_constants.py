"""Detection of features that depend on a constant of the episode, such as its target.

A state that one episode visited may be unreachable in another if it has such a feature.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mbrl.experiments.user_code.probing import open_probe_scope
from mbrl.spaces import Array
from mbrl.tasks import Task
from mbrl.tasks.copying import copy_task

_RESET_COUNT, _DECISION_COUNT, _MAX_DEPTH = 8, 30, 16
_RELATIVE_TOLERANCE = 1e-4
_MUJOCO_DATA_FIELDS = ("qpos", "mocap_pos", "mocap_quat", "userdata")
"""The fields of `MjData` that can hold a target. The others are derived, or always change."""

_Key = tuple[Any, ...]


def has_conserved_quantity(trajectories: list[Array]) -> bool:
    """Return whether a weighted sum of features is constant in each episode, but differs between.

    A position plus the offset from it to the target is an example.

    Args:
        trajectories: the features [T, G] of each episode.
    """
    states = np.concatenate(trajectories, dtype=np.float64)
    is_varying = np.ptp(states, axis=0) > 0
    if not is_varying.any() or len(states) - len(trajectories) < 3 * is_varying.sum():
        return False
    deviations = np.concatenate([x - x.mean(0, dtype=np.float64) for x in trajectories])
    scale = states[:, is_varying].std(0)
    variances, directions = np.linalg.eigh(
        np.atleast_2d(np.cov(deviations[:, is_varying] / scale, rowvar=False))
    )
    sums = states[:, is_varying] / scale @ directions[:, variances < _RELATIVE_TOLERANCE**2]
    return bool((sums.std(0) > 100 * _RELATIVE_TOLERANCE).any())


def find_dependent_features(task: Task) -> Array:
    """Return whether each feature [S] of `Task.state` depends on a constant of the episode.

    The constants are the numbers in the environment that a reset changes and the steps do not. A
    copy of one episode is given those of another, and both get the same actions. If that fails, as
    for an environment that cannot be copied, every feature counts as dependent.
    """
    task = task.with_observation()
    snapshots = []
    for seed in range(_RESET_COUNT):
        task.reset(seed=seed)
        snapshots.append(_read_variables(task))
    with open_probe_scope(torch.device("cpu")):
        expected = _run_random_actions(clone := copy_task(task))
        initial, final = snapshots.pop(), _read_variables(clone)
        is_dependent = np.zeros(len(task.state), bool)
        for snapshot in snapshots:
            constants = {
                key: np.where(final[key] == value, snapshot[key], value)
                for key, value in initial.items()
                if all(key in x and x[key].shape == value.shape for x in (final, snapshot))
                and ((final[key] == value) & (snapshot[key] != value)).any()
            }
            if constants:
                _write_variables(clone := copy_task(task), constants)
                actual = _run_random_actions(clone)
                count = min(len(actual), len(expected))
                is_dependent |= ~np.isclose(actual[:count], expected[:count], atol=1e-6).all(0)
        return is_dependent
    return np.ones(len(task.state), bool)


def _run_random_actions(task: Task) -> Array:
    """Return the states [T, S] after seeded random actions."""
    states = []
    task.action_space.seed(0)
    with open_probe_scope(torch.device("cpu")):
        for _ in range(_DECISION_COUNT):
            _, _, terminated, truncated, _ = task.step(task.action_space.sample())
            states.append(task.state)
            if terminated or truncated:
                break
    return np.stack(states)


def _read_variables(task: Task) -> dict[_Key, Array]:
    return {key: np.array(value) for key, _, value in _iterate_variables(task, (), set())}


def _write_variables(task: Task, values: dict[_Key, Array]) -> None:
    for key, container, value in [*_iterate_variables(task, (), set())]:
        if key in values and isinstance(value, np.ndarray) and value.flags.writeable:
            value[...] = values[key]
        elif key in values:
            container[key[-1]] = type(value)(values[key].tolist())


def _iterate_variables(owner: Any, key: _Key, visited: set[int]) -> Iterator[tuple[_Key, Any, Any]]:
    """Yield the key, the container and the value of each number or numeric array in `owner`."""
    if id(owner) in visited or len(key) > _MAX_DEPTH or inspect.ismodule(owner) or callable(owner):
        return
    visited.add(id(owner))
    container: Any
    if isinstance(owner, dict | list):
        container = owner
    elif type(owner).__module__.startswith("mujoco."):
        names = {"MjModel": dir(owner), "MjData": _MUJOCO_DATA_FIELDS}.get(type(owner).__name__, ())
        container = {x: value for x in names if isinstance(value := getattr(owner, x), np.ndarray)}
    else:
        container = getattr(owner, "__dict__", {})
    for name, value in container.items() if isinstance(container, dict) else enumerate(container):
        if _is_numeric(value):
            yield (*key, name), container, value
        else:
            yield from _iterate_variables(value, (*key, name), visited)


def _is_numeric(value: Any) -> bool:
    if type(value) is tuple:
        return all(isinstance(item, int | float | np.number) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | np.number)
