"""Opening, resuming and saving the run directory of `train`, `explore` and `fit`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from msgspec.structs import replace

from mbrl.episodes import Episode
from mbrl.errors import InputError
from mbrl.experiments.config.offline_setup import summarize_weights
from mbrl.experiments.config.presets import require_storable
from mbrl.experiments.user_code.data_files import find_changed_file
from mbrl.experiments.user_code.hashing import is_same_code
from mbrl.experiments.user_code.probing import ProbeOutputs, is_same_behaviour, probe_behaviour
from mbrl.experiments.user_code.task_identity import find_task_difference
from mbrl.models import LearnedModel
from mbrl.storage.atomic_files import write_atomically
from mbrl.storage.checkpoints import (
    MODEL,
    Components,
    collect_weights,
    restore_components,
    select_weights,
)
from mbrl.storage.run_config import RunConfig, find_differences
from mbrl.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metrics = list[dict[str, Any]]


class Checkpointer:
    """Saves a run to a directory. Without a directory, its methods do nothing.

    Attributes:
        path: the directory, or None.
        stored: the configuration of the run that is resumed, or None for a new run.
    """

    def __init__(self, output_directory: str | os.PathLike[str] | None, command: str) -> None:
        """Inspect `output_directory` for a run of `command`, without creating or modifying it."""
        self._run = None if output_directory is None else RunDirectory(output_directory)
        self.path: Path | None = self._run.path if self._run else None
        self.stored: RunConfig | None = None
        if self._run:
            self._run.require_writable()
            self.stored = self._run.read_config() if self._run.has_checkpoint else None
        if self.stored and self.stored.command != command:
            self.reject_run(f"its command is {self.stored.command!r}, not {command!r}")

    @contextlib.contextmanager
    def open_run(
        self, config: RunConfig, model: LearnedModel, **components: Any
    ) -> Iterator[Metrics]:
        """Lock the directory, and start or resume the run. Yield its stored rows of metrics.

        Args:
            config: the run's configuration, which must agree with any stored one.
            model, components: the modules that checkpoints hold. Those that are None are skipped.
        """
        self._config = config
        self._components: Components = {MODEL: model} | {
            name: component for name, component in components.items() if component is not None
        }
        if self._run is None:
            yield []
            return
        require_storable(model)
        with self._run.lock_for_writing():
            metrics = []
            if self._run.has_checkpoint:
                # It is read again, because another process may have written it before the lock.
                self._require_same_run(self._run, self._run.read_config())
                metrics = restore_components(self._run, self._components)
                self._require_same_outputs(self._run.read_model_outputs())
                self._run.write_metrics(metrics)
            else:
                self._run.write_config(config)
            yield metrics

    def read_episodes(self) -> list[Episode]:
        """Read the episodes of the run that is resumed."""
        return self._run.read_episodes() if self._run and self._run.has_checkpoint else []

    def save_episodes(self, episodes: Sequence[Episode], first_index: int = 0) -> None:
        """Write `episodes`. They belong to the run once a checkpoint counts them."""
        if self._run and episodes:
            self._run.write_episodes(episodes, first_index)

    def save_checkpoint(self, metrics: Metrics, **resolved: Any) -> None:
        """Write the weights with `metrics`, and then the configuration with `resolved`."""
        if self._run:
            weights = collect_weights(self._components)
            self._run.write_checkpoint(weights, metrics, self._probe_model())
            self._run.write_config(replace(self._config, resolved=resolved))

    def save_figure(self, file_name: str, plot_figure: Callable[[], Figure]) -> None:
        """Write the result of `plot_figure`, which is called only if there is a directory."""
        if self.path:
            with write_atomically(self.path / file_name, is_derived=True) as file:
                plot_figure().savefig(file)

    def reject_run(self, reason: str) -> NoReturn:
        """Raise `InputError` because the directory holds a run that differs by `reason`."""
        raise InputError(
            f"{self.path} holds another run: {reason}. Nothing was changed; choose a new directory."
        )

    def _probe_model(self) -> ProbeOutputs | None:
        """Return the outputs of a user's model with its present weights."""
        if "model" not in self._config.code:
            return None
        return probe_behaviour(self._components[MODEL], self._config.spec)

    def _require_same_outputs(self, stored_outputs: ProbeOutputs | None) -> None:
        """Require the restored model to predict as it did when it was saved."""
        outputs = stored_outputs and self._probe_model()
        if outputs and not is_same_behaviour(stored_outputs, outputs):
            self.reject_run(
                "its model code gives other predictions with the stored weights, so a constant, an "
                "attribute outside state_dict or a data file has changed"
            )

    def _require_same_run(self, run: RunDirectory, stored: RunConfig) -> None:
        config = self._config
        if "reward" in stored.code and "reward" not in config.code:
            raise InputError(
                f"{self.path} holds another run, whose reward is user-defined. To continue it, "
                "pass that reward again: reward=... or --reward FILE.py:NAME."
            )
        for key, stored_value, requested_value in find_differences(stored, config):
            self.reject_run(f"its {key} is {stored_value!r}, not {requested_value!r}")
        task_difference = None
        if stored.online and config.online and stored.online.environment:
            assert config.online.environment is not None
            task_difference = find_task_difference(
                stored.online.environment, config.online.environment
            )
            if task_difference and stored.online.physics != config.online.physics:
                self.reject_run(f"its physics is not that of the file, as {task_difference}")
        # A prior that is an argument in one call may be part of the model object in another.
        if (stored_names := sorted(stored.code)) != sorted(config.code):
            self.reject_run(f"its user code is passed as {stored_names}, not {sorted(config.code)}")
        for name, description in config.code.items():
            assert isinstance(description, dict)
            if not is_same_code(stored_code := stored.code[name], description):
                reason = f"its {name} code is not the current code of {description['name']}"
                files = {} if isinstance(stored_code, str) else stored_code.get("files", {})
                file = find_changed_file(files, description["files"])
                self.reject_run(f"{reason}, because {file} has changed" if file else reason)
        if task_difference:  # It comes second, because a MuJoCo file's rewards are the user's code.
            self.reject_run(task_difference)
        if stored.offline and config.offline:
            expected, actual = stored.offline.first_weights, config.offline.first_weights
            if expected is not None and actual is not None and not _is_close(expected, actual):
                # In a notebook, the same call again passes the model that the first one fitted.
                fitted = summarize_weights(select_weights(run.read_checkpoint()[0], MODEL))
                if not _is_close(fitted, actual):
                    self.reject_run("its first_weights is not the weights of the model passed")
            self._config = replace(config, offline=replace(config.offline, first_weights=expected))


def _is_close(first: list[float], second: list[float]) -> bool:
    """Compare two results of `summarize_weights`, allowing for another CPU's rounding."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-6, atol=1e-9)
