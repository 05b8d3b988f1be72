"""The files of a run: its configuration, checkpoint, episodes and metrics."""

import contextlib
import csv
import importlib.metadata
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

import mbrl
from mbrl.episodes import Episode
from mbrl.errors import InputError, translate_read_errors
from mbrl.spaces import Array
from mbrl.spec import Spec
from mbrl.storage.atomic_files import lock_directory, require_output_directory, write_atomically
from mbrl.storage.migrations import migrate_config
from mbrl.storage.run_config import FORMAT_VERSION, RunConfig

_OBSERVATION_PREFIX = "observations/"
"""The prefix of the arrays that hold the parts of dict observations."""


def get_package_versions() -> dict[str, str]:
    """Return the versions of the installed packages that results depend on."""
    versions = {
        name: distribution.version
        for name in ("torch", "numpy", "mujoco", "dm-control", "gymnasium")
        for distribution in importlib.metadata.distributions(name=name)
    }
    return {**versions, "mbrl-mpc": mbrl.__version__}


def _compute_checksum(weights: Mapping[str, Tensor], text: str) -> str:
    """Compute the CRC-32 of `weights`, in the order of their keys, followed by `text`."""
    checksum = 0
    for key in sorted(weights):
        if weights[key].numel():  # An empty tensor has no byte view.
            data = weights[key].cpu().flatten().view(torch.uint8).numpy().data
            checksum = zlib.crc32(data, checksum)
    return f"{zlib.crc32(text.encode(), checksum):08x}"


class RunDirectory:
    """Reads and writes the files of one run. None of them holds code or a pickle."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.weights_file = self.path / "model.safetensors"
        self.metrics_file = self.path / "metrics.csv"

    @property
    def has_checkpoint(self) -> bool:
        """Whether a checkpoint was written. Until then, any command may overwrite the run."""
        return self.weights_file.exists() or self.metrics_file.exists()

    def require_writable(self) -> None:
        """Raise `InputError` unless the directory is new, empty or a run directory."""
        require_output_directory(self.config_file, self.read_config)

    def lock_for_writing(self) -> contextlib.AbstractContextManager[None]:
        """Create and lock the directory, which must be new, empty or a run directory."""
        return lock_directory(self.config_file, self.read_config)

    def write_config(self, config: RunConfig) -> None:
        """Write `config.json` in the current format version."""
        header = {"format_version": FORMAT_VERSION, "versions": get_package_versions()}
        text = json.dumps(header | msgspec.to_builtins(config), indent=2)
        with write_atomically(self.config_file) as file:
            file.write_text(text + "\n", "utf-8")

    def read_config(self) -> RunConfig:
        """Read and validate `config.json`. An earlier format version is migrated in memory."""
        if not self.config_file.is_file():
            reason = "it has no config.json" if self.path.is_dir() else "it does not exist"
            raise InputError(f"{self.path} is not a run directory: {reason}.")
        with translate_read_errors(self.config_file) as file:
            values = json.loads(file.read_bytes())
            if not isinstance(values, dict) or "format_version" not in values:
                raise InputError(
                    f"{self.path} is not a run directory: its config.json has no format_version."
                )
            if (version := values["format_version"]) not in (1, FORMAT_VERSION):
                raise InputError(
                    f"{file} has format version {version}, but this release reads versions 1 to "
                    f"{FORMAT_VERSION}. Upgrade mbrl."
                )
            if missing := [
                x for x in ("spec", "model", "planner", "controller") if x not in values
            ]:
                raise InputError(f"{file} is damaged: it lacks {', '.join(missing)}.")
            values = migrate_config(values) if version == 1 else values
            return msgspec.convert(values | {"spec": Spec(**values["spec"])}, RunConfig)

    def write_checkpoint(
        self,
        weights: Mapping[str, Tensor],
        metrics: Sequence[Mapping[str, Any]] = (),
        model_outputs: list[list[float]] | None = None,
    ) -> None:
        """Save `weights` together with the `metrics` of the episodes that they were trained on.

        Replacing that one file commits an episode. `metrics.csv` is a readable copy.

        Args:
            model_outputs: the probe outputs of a user's model with these weights.
        """
        tensors = {key: weight.cpu().contiguous().clone() for key, weight in weights.items()}
        metadata = {"metrics": json.dumps(metrics), "model_outputs": json.dumps(model_outputs)}
        metadata["checksum"] = _compute_checksum(tensors, metadata["metrics"])
        with write_atomically(self.weights_file) as file:
            file.write_bytes(safetensors.torch.save(tensors, metadata))
        self.write_metrics(metrics)

    def write_metrics(self, metrics: Sequence[Mapping[str, Any]]) -> None:
        """Write `metrics.csv`, unless there are no rows."""
        if metrics:
            with (
                write_atomically(self.metrics_file, is_derived=True) as file,
                file.open("w", newline="") as text,
            ):
                writer = csv.DictWriter(text, list(metrics[0]))
                writer.writeheader()
                writer.writerows(metrics)

    def read_checkpoint(self) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Return the weights, under their stored keys, and the rows of metrics."""
        if not self.weights_file.exists():
            raise InputError(
                f"There is no {self.weights_file}. If the run was stopped before its first "
                "checkpoint, the same command resumes it."
            )
        with (
            translate_read_errors(self.weights_file) as path,
            safetensors.safe_open(path, "pt") as file,
        ):
            weights = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
            checksum = _compute_checksum(weights, metadata["metrics"])
            if metadata.get("checksum", checksum) != checksum:
                raise InputError(f"{path} is damaged: its checksum does not match.")
            return weights, json.loads(metadata["metrics"])

    def read_model_outputs(self) -> list[list[float]] | None:
        """Return the `model_outputs` of the checkpoint, if it has any."""
        with (
            translate_read_errors(self.weights_file) as path,
            safetensors.safe_open(path, "pt") as file,
        ):
            return json.loads(file.metadata().get("model_outputs", "null"))

    def write_episodes(self, episodes: Sequence[Episode], first_index: int = 0) -> None:
        """Concatenate `episodes`, which are the run's from `first_index` on, into one file."""
        fields = [_get_episode_arrays(episode) for episode in episodes]
        arrays: dict[str, Any] = {
            name: np.concatenate([episode[name] for episode in fields])
            for name in fields[0]
            if all(name in episode for episode in fields)
        }
        arrays["lengths"] = [len(episode) for episode in episodes]
        arrays["terminated"] = [episode.terminated for episode in episodes]
        arrays["has_final_observation"] = [episode.has_final_observation for episode in episodes]
        path = self._get_episode_file(first_index)
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path) as file:
            np.savez(file, **arrays)

    def read_episodes(self) -> list[Episode]:
        """Read the episodes that the checkpoint has committed."""
        episodes: list[Episode] = []
        episode_count = self.read_checkpoint()[1][-1]["stored_episodes"]
        while len(episodes) < episode_count:
            with translate_read_errors(self._get_episode_file(len(episodes))) as path:
                episodes += _read_episode_file(path)
        return episodes

    def _get_episode_file(self, index: int) -> Path:
        return self.path / "episodes" / f"{index + 1:06}.npz"


def _get_episode_arrays(episode: Episode) -> dict[str, Array]:
    if isinstance(episode.observations, Mapping):
        arrays = {_OBSERVATION_PREFIX + key: x for key, x in episode.observations.items()}
    else:
        arrays = {"observations": episode.observations}
    arrays["actions"] = episode.actions
    return arrays if episode.rewards is None else arrays | {"rewards": episode.rewards}


def _read_episode_file(path: Path) -> list[Episode]:
    with np.load(path) as file:
        lengths, terminated = file["lengths"], file["terminated"].tolist()
        if not len(lengths):
            raise InputError(f"{path} is damaged: it holds no episode.")

        def split_rows(name: str, row_counts: Array) -> list[Any]:
            return np.split(file[name], row_counts.cumsum()[:-1])

        parts = {
            name.removeprefix(_OBSERVATION_PREFIX): split_rows(name, lengths + 1)
            for name in file
            if name.startswith(_OBSERVATION_PREFIX)
        }
        if parts:
            observations = [{key: x[i] for key, x in parts.items()} for i in range(len(lengths))]
        else:
            observations = split_rows("observations", lengths + 1)
        rewards = split_rows("rewards", lengths) if "rewards" in file else [None] * len(lengths)
        actions = split_rows("actions", lengths)
        is_complete = file.get("has_final_observation", np.ones(len(lengths), bool)).tolist()
        fields = (observations, actions, rewards, terminated, is_complete)
        return list(map(Episode, *fields, strict=True))
