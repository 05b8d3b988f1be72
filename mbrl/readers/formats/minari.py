"""Local Minari data sets. Nothing is downloaded, and no environment is imported."""

import json
import math
import os
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.errors import InputError, translate_read_errors
from mbrl.observations import convert_observation
from mbrl.readers.formats.limits import require_size
from mbrl.readers.formats.names import format_names, normalize_name
from mbrl.readers.formats.table import Column, LogTable
from mbrl.spaces import Array, find_nested_value, list_nested_spaces
from mbrl.spec import Spec, make_feature_names


def is_minari_directory(path: Path) -> bool:
    """Return whether `path` is the `data` directory of a Minari data set."""
    metadata = path / "metadata.json"
    return metadata.is_file() and (
        (path / "main_data.hdf5").is_file() or b'"minari_version"' in metadata.read_bytes()
    )


def find_minari_directory(path: str | os.PathLike[str]) -> Path | None:
    """Return the `data` directory of the data set with this `path` or local id, or None."""
    path = Path(path)
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    candidates = (path, path / "data") if path.exists() else (root / path / "data",)
    return next(filter(is_minari_directory, candidates), None)


def decode_minari(
    path: Path, observation_names: tuple[str, ...], action_names: tuple[str, ...]
) -> list[LogTable]:
    """Decode a Minari data set, converting its spaces as `make_task` does. See `decode_dataset`."""
    try:
        import minari
    except ImportError:
        raise InputError(f'Reading {path} needs minari: pip install "minari[hdf5]"') from None
    with translate_read_errors(path / "metadata.json") as file:
        metadata = json.loads(file.read_bytes())
    # To learn the spaces, minari would import and run the environment that the file names.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise InputError(f"{path} does not state its spaces. Save it again with a current minari.")
    dataset = minari.MinariDataset(path)
    observation_space = _restore_key_order(dataset.observation_space, metadata["observation_space"])
    observation_leaves = _select_leaves(path, "observation", observation_space, observation_names)
    action_leaves = _select_leaves(path, "action", dataset.action_space, action_names)
    spec = _build_spec(observation_leaves, action_leaves)
    row_bytes = 4 * (spec.observation_dim + spec.action_dim)
    row_bytes += sum(map(math.prod, spec.image_shapes.values()))
    require_size(path, row_bytes * int(dataset.total_steps))

    tables = []
    for episode in dataset.iterate_episodes():
        observations = _get_leaves(episode.observations, "observation", observation_leaves)
        actions = _get_leaves(episode.actions, "action", action_leaves)
        step_arrays = [*actions.values(), episode.rewards, episode.terminations]
        step_counts, row_counts = {*map(len, step_arrays)}, {*map(len, observations.values())}
        step_count, row_count = max(step_counts), max(row_counts)
        table = LogTable(path, {}, f"episode {episode.id}", metadata=metadata, spec=spec)
        if len(step_counts) > 1 or len(row_counts) > 1 or row_count - step_count not in (0, 1):
            # Which rows are missing is unknown, so no observation can be paired with an action.
            table.invalid_rows["an episode whose arrays differ in length"] = np.arange(step_count)
            step_count = row_count = 0
        arrays = _convert_observations(observations, row_count, spec) | {
            "actions": _convert_actions(actions, step_count, spec),
            "rewards": np.asarray(episode.rewards)[:step_count],
            "terminations": np.asarray(episode.terminations)[:step_count] != 0,
        }
        table.columns = {name: Column.from_array(array) for name, array in arrays.items()}
        tables.append(table)
    if not tables:
        raise InputError(f"{path} holds no episodes.")
    return tables


def _convert_observations(leaves: dict[str, Array], row_count: int, spec: Spec) -> dict[str, Array]:
    """Return an array [row_count, ...] for each key of `spec.observation_shapes`."""
    shapes = spec.observation_shapes
    if not row_count:
        return {name: np.zeros((0, *shape), np.uint8) for name, shape in shapes.items()}
    values = convert_observation(leaves, spec)
    parts: Any = values if isinstance(values, dict) else dict.fromkeys(shapes, values)
    return {name: np.reshape(parts[name], (-1, *shape)) for name, shape in shapes.items()}


def _convert_actions(leaves: dict[str, Array], step_count: int, spec: Spec) -> Array:
    """Return the actions [step_count, A], one-hot if they are discrete."""
    blocks = [np.reshape(x, (len(x), math.prod(x.shape[1:])))[:step_count] for x in leaves.values()]
    actions = np.hstack(blocks)
    if categories := spec.action_categories:
        return categories.encode(actions.reshape(step_count, *categories.shape))
    return actions


def _match_key(path: Path, name: str, keys: list[str]) -> str:
    matches = (
        [name] if name in keys else [x for x in keys if normalize_name(x) == normalize_name(name)]
    )
    if len(matches) != 1:
        raise InputError(f"{path} has no column {name!r}. It has {format_names(keys)}.")
    return matches[0]


def _restore_key_order(space: Any, description: Any) -> Any:
    """Order the keys of `Dict` spaces as the environment did. Minari sorts them when it reads."""
    from gymnasium import spaces

    description = json.loads(description) if isinstance(description, str) else description
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_restore_key_order, space, description["subspaces"], strict=True))
    if isinstance(space, spaces.Dict):
        children = description["subspaces"].items()
        return spaces.Dict(OrderedDict((k, _restore_key_order(space[k], x)) for k, x in children))
    return space


def _select_leaves(path: Path, kind: str, space: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the key and the space of each selected leaf of `space`, by its name."""
    from gymnasium import spaces

    leaves = list_nested_spaces(space, "" if isinstance(space, spaces.Dict) else kind)
    keys = {name: _match_key(path, name, list(leaves)) for name in names or leaves}
    for key in keys.values():
        # Discrete actions cannot be combined with other leaves.
        needs_box = kind == "action" and len(keys) > 1
        if leaves[key].shape is None or (needs_box and not isinstance(leaves[key], spaces.Box)):
            raise InputError(
                f"{path}: {key!r} is {leaves[key]}, not {'a Box' if needs_box else 'an array'}. "
                f"Choose among {', '.join(leaves)} with {kind}s=[...]."
            )
    return {name: (key, leaves[key]) for name, key in keys.items()}


def _build_spec(observation_leaves: dict[str, Any], action_leaves: dict[str, Any]) -> Spec:
    """Build the spec of the leaves from `_select_leaves`."""
    from gymnasium import spaces

    observation_space = spaces.Dict(
        OrderedDict((name, x) for name, (_, x) in observation_leaves.items())
    )
    leaves = {name: space for name, (_, space) in action_leaves.items()}
    action_space = next(iter(leaves.values()))
    if isinstance(action_space, spaces.Box):
        bounds = np.hstack([(x.low.ravel(), x.high.ravel()) for x in leaves.values()], dtype=float)
        action_space = spaces.Box(bounds[0], bounds[1], dtype=np.float64)
    names = [make_feature_names(name, math.prod(x.shape)) for name, x in leaves.items()]
    spec = Spec.from_spaces(observation_space, action_space)
    return spec if spec.action_categories else replace(spec, action_names=sum(names, ()))


def _get_leaves(values: Any, kind: str, leaves: dict[str, Any]) -> dict[str, Array]:
    """Return the arrays [T, ...] of the `leaves` from `_select_leaves`, by their names."""
    nest = values if isinstance(values, dict) else {kind: values}
    return {name: find_nested_value(nest, key) for name, (key, _) in leaves.items()}
