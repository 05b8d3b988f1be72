"""`fit`: learn a model from logs, without an environment."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mbrl.control.mpc import MPC
from mbrl.episodes import Episodes
from mbrl.experiments.config.offline_setup import (
    OfflineSetup,
    read_offline_request,
    resolve_offline_setup,
)
from mbrl.experiments.config.presets import DEFAULT_PLANNER
from mbrl.experiments.config.request import Config
from mbrl.experiments.diagnostics.figures import plot_predictions
from mbrl.experiments.evaluation.goal_figures import plot_distances
from mbrl.experiments.reporting.progress import show_progress
from mbrl.experiments.training.checkpointing import Checkpointer
from mbrl.loading import assemble_controller, is_built_in
from mbrl.models import GoalGuide, LearnedModel
from mbrl.models.common.learned_model import get_default_update_count
from mbrl.models.goals.distance import DISTANCE_UPDATE_COUNT
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner
from mbrl.storage.training_history import (
    TrainingHistory,
    find_training_history,
    record_training_split,
    select_episodes,
)
from mbrl.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECKPOINT_INTERVAL = 8000
"""The maximum number of updates between checkpoints. The learning rate decays to 0 in each."""


@dataclass(frozen=True)
class Fit:
    """The result of `fit`.

    Attributes:
        model: the fitted model.
        planner: the default planner of `controller`.
        episodes: all episodes of the logs, including the held-out ones.
        metrics: the row of `metrics.csv`. Its errors are one-step mean squared errors, for which
            predicting the mean gives 1.
        out: the run directory, if there is one.
        guide: the learned distance and subgoals, if `goals` was set.
        device: the device of the model.
    """

    model: LearnedModel
    planner: Planner
    episodes: Episodes
    metrics: dict[str, Any]
    out: Path | None
    guide: GoalGuide | None = None
    device: str = "cpu"

    def controller(
        self, reward: Callable[..., Any] | Objective | None = None, **options: Any
    ) -> MPC:
        """Build a controller on the fitted model.

        Args:
            reward: a function or an objective. By default it is a `Goal` if there is a `guide`,
                and otherwise the model's predicted reward.
            options: the arguments of `MPC`.

        Returns:
            The controller.
        """
        reward = options.pop("objective", reward)
        if reward is None and self.guide:
            reward = Goal()
        objective = reward if isinstance(reward, Objective) else Reward(reward)
        guide, planner = self.guide, self.planner
        if guide and not guide.is_trained_for(objective):
            guide, planner = None, DEFAULT_PLANNER
        planner = options.pop("planner", planner)
        options = {"device": self.device} | options
        return assemble_controller(self.model, planner, objective, guide, **options)

    def plot(self) -> Figure:
        """Plot an open-loop prediction of a held-out episode, or say that there is none."""
        history = find_training_history(self.model) or TrainingHistory(is_complete=False)
        held_out = select_episodes(self.episodes, history.find_held_out(self.episodes))
        episodes = held_out or self.episodes
        figure = plot_predictions(self.model, episodes, self.planner.horizon, self.device)
        note = "Held-out data" if held_out else "Training data: there is no held-out episode"
        figure.supxlabel(f"{figure.get_supxlabel()}\n{note}", fontsize="medium")
        return figure


def fit(
    logs: Episodes | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    model: Any = None,
    *,
    delay: int | None = None,
    history: int | None = None,
    prior: str | Callable[..., Any] | None = None,
    updates: int | None = None,
    hold_out: float | None = None,
    goals: bool | None = None,
    distance: str | None = None,
    out: str | os.PathLike[str] | None = None,
    planner: str | Planner | None = None,
    horizon: int | None = None,
    budget: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    progress: bool | None = None,
    config: Config | None = None,
    **columns: Any,
) -> Fit:
    """Fit a model to logged episodes.

    An argument that is None comes from `config`, else from the run in `out`, else from the default.

    Args:
        logs: episodes, or anything that `Episodes.load` reads.
        model: as for `train`; or a run directory, whose model is trained further and whose planner
            becomes the default.
        delay: the ensemble's actuator delay, in decisions. By default it is the one with a clearly
            lowest validation error.
        history: the past observations among the ensemble's inputs, for logs without velocities.
            By default it is estimated together with `delay`, and 0 if `delay` is given.
        prior: known physics, `fn(state, action) -> next_state`. The ensemble learns its residual.
        updates: the number of updates of the model, and of the distance. For the model, the
            default is about 100 epochs, limited to between 2,000 and 8,000.
        hold_out: the fraction of the episodes that is used only for validation; by default 0.1.
            They are chosen among those that `model` has never been trained on.
        goals: whether to also fit a `GoalGuide`, so that the run's controller takes goals.
        distance: the guide's distance; by default `"quasimetric"`.
        out: a run directory. The same call again resumes it.
        planner, horizon, budget, seed, device, progress: as in `Options`.
        config: a TOML file or a dict with any of these arguments, and the tables `model`,
            `planner` and `value`, which holds the settings of the `GoalGuide`.
        columns: the keyword arguments of `Episodes.load`.

    Returns:
        The model, its errors and the episodes.
    """
    arguments = {
        **{"model": model, "delay": delay, "history": history, "prior": prior},
        **{"updates": updates, "hold_out": hold_out, "goals": goals, "distance": distance},
        **{"planner": planner, "horizon": horizon, "budget": budget},
        **{"seed": seed, "device": device, "progress": progress},
    }
    request = read_offline_request(arguments | columns, config)
    checkpointer = Checkpointer(out, "fit")

    def print_message(message: str) -> None:
        if request.arguments.get("progress"):
            print(escape_control_characters(message), file=sys.stderr)

    setup = resolve_offline_setup(logs, request, checkpointer.stored, print_message)
    episodes, guide, options = setup.episodes, setup.guide, setup.options
    for component in filter(None, (setup.model, guide)):
        component.to(options.torch_device)
    with checkpointer.open_run(setup.config, setup.model, value=guide) as stored_rows:
        metrics = OfflineTrainer(setup, checkpointer).run_updates(stored_rows)
        result = Fit(
            setup.model, setup.planner, episodes, metrics, checkpointer.path, guide, options.device
        )
        checkpointer.save_figure("prediction.png", result.plot)
        if guide:
            checkpointer.save_figure("distance.png", lambda: plot_distances(guide, episodes))
    return result


class OfflineTrainer:
    """Fits the model and then the guide, with a checkpoint after each stage."""

    def __init__(self, setup: OfflineSetup, checkpointer: Checkpointer) -> None:
        assert setup.config.offline is not None
        self._setup, self._checkpointer, self._settings = setup, checkpointer, setup.config.offline
        self._update_count = self._settings.updates or get_default_update_count(setup.episodes)

    def run_updates(self, stored_rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Run the stages that the checkpoint with `stored_rows` lacks, and return the metrics."""
        setup = self._setup
        if stored_rows:
            metrics = stored_rows[-1]
        else:
            self._checkpointer.save_episodes(setup.episodes)
            metrics = {
                "episodes": len(setup.episodes),
                "transitions": setup.episodes.transitions,
                "delay": setup.model.settings.get("delay", 0),
                "updates": 0,
                "seconds": 0.0,
                "stored_episodes": len(setup.episodes),
            }
        start_time = time.perf_counter() - metrics["seconds"]
        with show_progress("fit", self._update_count, setup.options.progress) as update_progress:
            for changes in self._run_stages(metrics["updates"], is_fitted="error" in metrics):
                metrics |= {**changes, "seconds": round(time.perf_counter() - start_time, 2)}
                self._checkpointer.save_checkpoint([metrics])
                update_progress(metrics["updates"])
        return metrics

    def _run_stages(self, completed: int, *, is_fitted: bool) -> Iterator[dict[str, Any]]:
        """Continue after `completed` updates, and yield the changed metrics after each stage."""
        setup, total = self._setup, self._update_count
        episodes, seed, arguments = setup.episodes, setup.options.seed, setup.fit_arguments
        if not is_fitted:
            hold_out = self._settings.hold_out
            # The model's own `fit` draws the same split from `seed`.
            rng = np.random.default_rng(seed)
            training, validation = record_training_split(setup.model, episodes, hold_out, rng)
            while total - completed > CHECKPOINT_INTERVAL:
                completed += CHECKPOINT_INTERVAL
                setup.model.fit(
                    training,
                    steps=CHECKPOINT_INTERVAL,
                    hold_out=0,
                    seed=seed + completed,
                    **arguments,
                )
                yield {"updates": completed}
            if not is_built_in(type(setup.model).fit, "models"):
                # A user's `fit` may call `Episodes.split`, which knows nothing of earlier fits.
                default_validation = episodes.split(hold_out, np.random.default_rng(seed))[1]
                if [*default_validation] != [*validation]:
                    episodes, hold_out = training, 0
            report = setup.model.fit(
                episodes, steps=total - completed, hold_out=hold_out, seed=seed, **arguments
            )
            if report.held_out_error is None and not is_built_in(type(setup.model).fit, "models"):
                record_training_split(setup.model, episodes, 0, rng)  # It may ignore `hold_out`.
            yield {"updates": total, "error": report.error, "held_out_error": report.held_out_error}
        if setup.guide and not setup.guide.max_edge_length:
            setup.guide.fit(setup.episodes, steps=self._settings.updates or DISTANCE_UPDATE_COUNT)
            yield {}
