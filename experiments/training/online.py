"""`train`: learn a model while controlling a task with it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mbrl.control.mpc import MPC
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import compile_if_amortized
from mbrl.experiments.config.online_setup import (
    OnlineCommand,
    read_online_request,
    resolve_online_setup,
)
from mbrl.experiments.config.request import Config
from mbrl.experiments.config.schedule import Schedule
from mbrl.experiments.reporting.plot_style import COLORS, create_figure, set_axis_labels
from mbrl.experiments.reporting.progress import show_progress
from mbrl.experiments.training.callbacks import Callback, ProgressCallback
from mbrl.experiments.training.checkpointing import Checkpointer
from mbrl.experiments.training.online_trainer import OnlineTrainer
from mbrl.models import ValueSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Training:
    """The result of `train`.

    Attributes:
        task: the name of the task.
        controller: the trained controller.
        episodes: all episodes of the run.
        metrics: one row for each episode, as in `metrics.csv`.
        out: the run directory, if there is one.
    """

    task: str
    controller: MPC
    episodes: Episodes
    metrics: list[dict[str, Any]]
    out: Path | None

    figure_file_name: ClassVar[str] = "learning_curve.png"

    def plot(self) -> Figure:
        """Plot the learning curve."""
        axes = (figure := create_figure()).subplots()
        rows = [row for row in self.metrics if row["complete"]] or self.metrics
        steps, returns = ([row[key] for row in rows] for key in ("env_steps", "return"))
        axes.plot(steps, returns, marker="o", markersize=4, color=COLORS[0])
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0 if min(returns) >= 0 else None)
        set_axis_labels(axes, self.task, "Environment steps", "Return of the training episode")
        return figure


def train(
    task: Any,
    model: Any = None,
    *,
    steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    value: bool | ValueSettings | None = None,
    bonus: str | None = None,
    schedule: Schedule | None = None,
    config: Config | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Training:
    """Learn to control `task` by alternating between collecting episodes and fitting a model.

    An argument that is None comes from `config`, else from the run in `out`, else from the default.

    Args:
        task: anything that `make_task` takes or returns, or `FILE.py:NAME`.
        model: `"ensemble"` (the default), `"rssm"`, `"value-latent"`, another registered name or
            `FILE.py:NAME`, each optionally followed by `:key=value,...`; or a `Model`, a module, a
            function, or a class or factory of one. `Trainable` describes how these are fitted.
        steps: the total number of environment steps; by default 10,000.
        out: a run directory, which is saved after each episode. The same call again resumes it,
            and a call with more `steps` continues it.
        value: whether to learn a value and a policy (the default), or their settings. They need a
            single `Reward`, and gradients through it and the model; otherwise they are left out.
        bonus: `"disagreement"` or `"novelty"`, optionally with `:key=value,...`. It is added to
            the reward during collection, as in `explore`.
        schedule: when and how much to update; by default the model's preset decides.
        config: a TOML file or a dict with any of these arguments, and the tables `model`,
            `planner`, `value`, `schedule` and `bonus`.
        callbacks: the objects to notify of every step, update and episode.
        options: the fields of `Options`.

    Returns:
        The controller, the episodes and the metrics.
    """
    options |= {
        "model": model,
        "steps": steps,
        "value": value,
        "bonus": bonus,
        "schedule": schedule,
    }
    return run_online_training("train", Training, task, options, config, out, callbacks)


def run_online_training[Result: Training](
    command: OnlineCommand,
    result_class: type[Result],
    task: Any,
    arguments: dict[str, Any],
    config: Config | None,
    output_directory: str | os.PathLike[str] | None,
    callbacks: Sequence[Callback],
) -> Result:
    """Start or resume a run of `command`, and save it after each episode."""
    if not isinstance(callbacks, Sequence) or not all(isinstance(x, Callback) for x in callbacks):
        raise InputError(f"callbacks must be a list of Callback instances, not {callbacks!r}.")
    request = read_online_request(arguments, config)
    checkpointer = Checkpointer(output_directory, command)
    setup = resolve_online_setup(
        command, task, request, checkpointer.stored, is_stored=output_directory is not None
    )
    assert setup.config.online is not None
    steps, task, value = setup.config.online.steps, setup.task, setup.value
    with (
        checkpointer.open_run(setup.config, setup.model, value=value, bonus=setup.bonus) as metrics,
        show_progress(task.name, steps, setup.options.progress) as update_progress,
    ):
        is_fitted = metrics and metrics[-1]["fitted_decisions"]
        if is_fitted and value and not value.is_trained_for(setup.objective):
            checkpointer.reject_run("its value was trained for another reward")
        callbacks = [ProgressCallback(update_progress), *callbacks]
        trainer = OnlineTrainer(setup, checkpointer.read_episodes(), metrics, callbacks)
        if trainer.uses_planner and trainer.env_steps < steps:
            # Compiled code rounds differently, so this must not depend on the remaining steps.
            compile_if_amortized(setup.collector, task, steps)
        while trainer.env_steps < steps:
            episode_count = len(trainer.buffer)
            row = trainer.train_episode(steps - trainer.env_steps)
            checkpointer.save_episodes(trainer.buffer[episode_count:], episode_count)
            checkpointer.save_checkpoint(
                metrics,
                budget=setup.controller.planner.budget,
                precision=setup.collector.precision,
                compile=setup.collector.compiled,
            )
            for callback in callbacks:
                callback.on_episode(dict(row))
        episodes = Episodes(trainer.buffer, trainer.buffer.spec)
        result = result_class(task.name, setup.controller, episodes, metrics, checkpointer.path)
        checkpointer.save_figure(result.figure_file_name, result.plot)
    setup.controller.reset(seed=setup.options.seed)
    return result
