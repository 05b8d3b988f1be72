"""The episodes of a run directory."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mbrl.episodes import Episode
from mbrl.errors import InputError
from mbrl.readers.formats.table import Column, LogTable
from mbrl.spaces import VECTOR_KEY
from mbrl.spec import Spec


def is_run_directory(path: Path) -> bool:
    """Return whether `path` has a run's configuration, and its model or episodes."""
    contents = (path / "model.safetensors", path / "episodes")
    return (path / "config.json").is_file() and any(part.exists() for part in contents)


def decode_run(
    path: Path, observation_names: tuple[str, ...], action_names: tuple[str, ...]
) -> list[LogTable]:
    """Decode the episodes of a run's last checkpoint. See `decode_dataset`."""
    from mbrl.storage.run_directory import RunDirectory  # It imports torch.

    run = RunDirectory(path)
    spec, episodes = run.read_config().spec, run.read_episodes()
    if not episodes:
        raise InputError(f"The run in {path} holds no episodes.")
    if action_names not in ((), spec.action_names):
        raise InputError(f"The run in {path} has the actions {', '.join(spec.action_names)}.")
    indices: list[int] | slice = slice(None)
    keys = [x for x in spec.image_shapes if x in observation_names or not observation_names]
    if observation_names:
        spec, indices = _select_observations(spec, observation_names)

    def build_table(index: int, episode: Episode) -> LogTable:
        row_count = len(episode) + episode.has_final_observation
        # The spec renames an image that is the whole observation.
        images = (episode.observation_parts[key][:row_count] for key in keys)
        arrays = dict(zip(spec.image_shapes, images, strict=True))
        if spec.has_vector:
            arrays[VECTOR_KEY] = episode.vectors[:row_count, indices]
        arrays["actions"] = episode.actions
        arrays["terminations"] = (np.arange(len(episode)) == len(episode) - 1) & episode.terminated
        if episode.rewards is not None:
            arrays["rewards"] = episode.rewards
        columns = {name: Column.from_array(array) for name, array in arrays.items()}
        return LogTable(path, columns, f"episode {index}", spec=spec)

    return [build_table(index, episode) for index, episode in enumerate(episodes)]


def _select_observations(spec: Spec, names: tuple[str, ...]) -> tuple[Spec, list[int]]:
    """Return the spec of the images and features called `names`, and the features' indices."""
    image_shapes = {name: shape for name, shape in spec.image_shapes.items() if name in names}
    indices = spec.indices(name for name in names if name not in image_shapes)
    if not indices:
        selected = replace(spec.with_pixels(), observation_names=(), image=None)
    else:
        selected = spec.hide_features({*range(spec.observation_dim)} - {*indices})
        is_in_order = indices == sorted(indices)
        selected = replace(
            selected,
            observation_names=tuple(spec.observation_names[index] for index in indices),
            angles=tuple(indices.index(angle) for angle in spec.angles if angle in indices),
            images=(),
            # A task can hide the other features, but not change the order.
            hidden=selected.hidden if is_in_order else None,
            quaternions=selected.quaternions if is_in_order else (),
        )
    selected = replace(selected, is_rendered=spec.is_rendered and bool(image_shapes))
    return selected.with_images(image_shapes), indices
