"""`mbrl run`: the returns and goal success of a controller."""

import contextlib
import functools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mbrl.control.mpc import MPC
from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import (
    EpisodeBuffer,
    collect_episode,
    compile_if_amortized,
    derive_episode_seed,
)
from mbrl.experiments.collection.goal_samplers import GoalSampler, build_goal_sampler
from mbrl.experiments.config.factories import (
    apply_default_goal,
    build_controller,
    build_objective,
    build_task_and_model,
    is_run_directory,
    require_learned_reward,
)
from mbrl.experiments.config.options import Options
from mbrl.experiments.config.presets import DEFAULT_PLANNER, make_simulator_planner
from mbrl.experiments.diagnostics.prediction_metrics import can_predict_vectors
from mbrl.experiments.evaluation.goal_figures import plot_goal_results
from mbrl.experiments.evaluation.goal_metrics import GoalResults
from mbrl.experiments.evaluation.plan_animation import PlanAnimation
from mbrl.experiments.reporting.plot_style import COLORS, create_figure, set_axis_labels
from mbrl.experiments.reporting.progress import show_progress
from mbrl.experiments.reporting.video import prepare_video_path, record_video
from mbrl.loading import describe_controller, load_planner, load_value, require_built_in
from mbrl.model import Model
from mbrl.planner import Planner
from mbrl.spec import Spec
from mbrl.storage.atomic_files import write_atomically
from mbrl.storage.run_directory import RunDirectory
from mbrl.tasks import Task
from mbrl.validation import require_choice, require_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        task: the name of the task.
        returns: the task's return in each episode, whatever objective the planner maximized.
        seconds_per_decision: the median duration of `MPC.act`.
        settings: the resolved model, planner, objective and options, as JSON values.
        episodes: the episodes, as the controller observed them.
        states: the episodes in the features by which goals are scored. For a model that predicts
            no observation vector, these are all features of the task, observed or not.
        attempts: with a goal, the result of each episode, and their success rates.
        random_attempts: the same for random actions, from the same starts to the same goals.
    """

    task: str
    returns: list[float]
    seconds_per_decision: float
    settings: dict[str, Any]
    episodes: Episodes
    states: Episodes
    attempts: GoalResults
    random_attempts: GoalResults

    @property
    def mean(self) -> float:
        """The mean return."""
        return statistics.fmean(self.returns)

    def plot(self) -> Figure:
        """Plot the cumulative rewards or, with a goal, the trajectories and success rates."""
        if self.attempts and self.episodes:
            return plot_goal_results(self.task, self.states, self.attempts, self.random_attempts)
        figure = create_figure()
        axes = figure.subplots()
        for episode in self.episodes:
            assert episode.rewards is not None
            axes.plot([0, *episode.rewards.cumsum()], color=COLORS[0], alpha=0.6)
        title = f"{self.task}: mean return {self.mean:.1f}"
        set_axis_labels(axes, title, "Decision", "Cumulative reward")
        return figure


def evaluate(
    task: Any,
    model: Any,
    *,
    episodes: int = 10,
    value: bool = True,
    video: str | os.PathLike[str] | None = None,
    foresight: str | os.PathLike[str] | None = None,
    foresight_states: Sequence[str | int] = (),
    plot: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Control `task` by planning with `model`, on episodes whose seeds training never uses.

    Args:
        task: anything that `make_task` takes or returns, or `FILE.py:NAME`.
        model: `"simulator"`, a run directory, `FILE.py:NAME`, a `Model`, a module or a function.
        episodes: the number of episodes.
        value: whether to use a run's value and policy, if they were learned for this objective.
        video: an MP4 or GIF file for a recording of the first episode.
        foresight: an MP4 or GIF file for an animation of the first episode, with each plan's
            prediction beside the realized trajectory.
        foresight_states: the features or groups in that animation; by default the first six that
            change.
        plot: a PNG, PDF or SVG file for `Evaluation.plot`.
        options: the fields of `Options`, such as `planner`, `reward`, `goal` and `context`.

    Returns:
        The returns, the episodes and, with a goal, the success rates.
    """
    require_count(episodes=episodes)
    settings = Options(**options)
    run_path = model if is_run_directory(model) else settings.weights
    settings = apply_default_goal(settings, [run_path])
    plot = None if plot is None else Path(plot).expanduser()
    _prepare_output_files(video, foresight, foresight_states, plot)
    task, model = build_task_and_model(task, model, settings)
    objective, sampler = build_objective(settings), None
    if settings.goal is not None:
        sampler = build_goal_sampler(settings.goal, task, objective, model, run_path)
    critic = load_value(run_path, model, objective) if run_path and value else None
    planner = _select_default_planner(task, model, run_path, settings, critic is not None)
    spread = sampler.spread if sampler else None
    mpc = build_controller(settings, task, model, planner, critic, spread=spread)
    compile_if_amortized(mpc, task, episodes * task.episode_steps, settings.context)
    animation = None
    if foresight is not None:
        first_seed = derive_episode_seed(settings.seed, "evaluate", 0)
        animation = PlanAnimation(
            foresight, foresight_states, task, mpc, first_seed, settings.context
        )
    buffers, results, random_results = _run_episodes(
        task, mpc, sampler, episodes, settings, video, animation
    )
    observed = states = _merge_buffers(buffers, task.system)
    if not can_predict_vectors(model, task.system):
        states = _merge_buffers([x.with_full_observations() for x in buffers], task.state_spec)
    evaluation = Evaluation(
        task=task.name,
        returns=[buffer.total for buffer in buffers],
        seconds_per_decision=statistics.median(
            seconds for buffer in buffers for seconds in buffer.planning_seconds
        ),
        settings={
            **describe_controller(mpc.model, mpc.planner, objective),
            "goal": sampler and sampler.settings,
            "value": critic is not None,
            "budget": mpc.planner.budget,
            "action_repeat": task.action_repeat,
            "decision_seconds": task.system.decision_seconds,
            "episode_steps": task.episode_steps,
            "seed": settings.seed,
            "device": str(mpc.device),
            "precision": mpc.precision,
            "compile": mpc.compiled,
        },
        episodes=observed,
        states=states,
        attempts=results,
        random_attempts=random_results,
    )
    if plot is not None:
        with write_atomically(plot, is_derived=True) as file:
            evaluation.plot().savefig(file)
    return evaluation


def _prepare_output_files(
    video: str | os.PathLike[str] | None,
    foresight: str | os.PathLike[str] | None,
    foresight_states: Sequence[str | int],
    plot: Path | None,
) -> None:
    """Validate the output arguments of `evaluate` before the work, and create directories."""
    if plot is not None:
        require_choice("plot format", plot.suffix.lower(), (".png", ".pdf", ".svg"))
        if plot.is_dir():
            raise InputError(f"plot must be a file, but {plot} is a directory.")
        plot.parent.mkdir(parents=True, exist_ok=True)
    if foresight is None and foresight_states:
        raise InputError("foresight_states selects features of an animation. Add --foresight FILE.")
    paths = [prepare_video_path(file).resolve() for file in (video, foresight) if file]
    if len(set(paths)) < len(paths):
        raise InputError(f"video and foresight must be different files, but both are {paths[0]}.")


def _select_default_planner(
    task: Task, model: Model, run_path: Any, options: Options, with_value: bool
) -> Planner:
    """Return the planner that `options` modify: the run's, or else the default for `model`."""
    if run_path is None:
        return make_simulator_planner(task) if model.follows_environment else DEFAULT_PLANNER
    run = RunDirectory(run_path)
    config = run.read_config()
    if options.reward is None and options.goal is None:
        require_built_in(run, "objective")
        require_learned_reward(run, task)
    if options.planner is not None and config.planner.user_defined:
        return DEFAULT_PLANNER
    return load_planner(run_path, with_value=with_value)


def _run_episodes(
    task: Task,
    mpc: MPC,
    sampler: GoalSampler | None,
    count: int,
    options: Options,
    video: str | os.PathLike[str] | None,
    animation: PlanAnimation | None,
) -> tuple[list[EpisodeBuffer], GoalResults, GoalResults]:
    """Run `count` episodes; return them, and the goal results of `mpc` and of random actions."""
    buffers: list[EpisodeBuffer] = []
    results, random_results = [], []
    act = functools.partial(mpc.act, context=options.context)

    def on_step(buffer: EpisodeBuffer) -> None:
        update_progress(len(buffers) * task.episode_steps + buffer.steps)
        if animation and not buffers:
            animation.record_step(buffer)

    with show_progress(task.name, count * task.episode_steps, options.progress) as update_progress:
        for index in range(count):
            seed = derive_episode_seed(options.seed, "evaluate", index)
            goal_index = options.seed + index
            mpc.reset(seed=seed)
            with record_video(task, video) if video and index == 0 else contextlib.nullcontext():
                if sampler:
                    buffer, result = sampler.run_episode(
                        task, mpc, seed, goal_index, on_step, context=options.context
                    )
                    results.append(result)
                else:
                    buffer = collect_episode(task, act, seed, on_step)
            buffers.append(buffer)
            if animation and index == 0:
                animation.write_video(buffer)
            message = f"episode {index + 1}: return {buffer.total:.1f}"
            if sampler:
                random_results.append(sampler.run_episode(task, None, seed, goal_index)[1])
                message += f", {results[-1]}"
            update_progress((index + 1) * task.episode_steps, message)
    return buffers, GoalResults(results), GoalResults(random_results)


def _merge_buffers(buffers: Sequence[EpisodeBuffer], spec: Spec) -> Episodes:
    return Episodes([episode for buffer in buffers for episode in buffer.to_episodes()], spec)
