"""Selection of the episodes on which a model is evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.collection.collector import (
    collect_episode,
    derive_episode_seed,
    make_random_policy,
)
from mbrl.experiments.config.factories import build_objective, has_learned_reward
from mbrl.experiments.config.options import Options
from mbrl.experiments.diagnostics.prediction_metrics import MIN_START_COUNT
from mbrl.experiments.evaluation.evaluate import evaluate
from mbrl.model import Model
from mbrl.storage.run_directory import RunDirectory
from mbrl.storage.training_history import find_training_history, select_episodes
from mbrl.tasks import Task


@dataclass(frozen=True)
class ValidationData:
    """Episodes with which predictions are compared, and their origin.

    Attributes:
        description: the end of the sentence "Measured from 400 starts in 3 episodes ...".
        is_held_out: whether the model was not trained on them, or None if that is unknown.
        restore_environment: brings the task back to an episode index and a time.
        planner_horizon: the horizon of the controller that collected them, if one did.
    """

    episodes: Episodes
    description: str
    is_held_out: bool | None = True
    restore_environment: Callable[[int, int], None] | None = None
    planner_horizon: int | None = None


def collect_random_episodes(task: Task, count: int, seed: int) -> ValidationData:
    """Collect `count` new episodes with uniformly random actions."""
    episodes, seeds = Episodes(spec=task.system), []
    for index in range(count):
        episode_seed = derive_episode_seed(seed, "evaluate", index)
        for episode in collect_episode(task, make_random_policy(task), episode_seed).to_episodes():
            episodes.append(episode)
            seeds.append(episode_seed)
    if not episodes:
        raise InputError(
            f"The episodes of {task.name} end within the first decision: episode_steps is "
            f"{task.episode_steps}, and action_repeat is {task.action_repeat}."
        )
    categories = task.system.action_categories
    current_index, current_time = -1, 0

    def restore_environment(episode_index: int, time: int) -> None:
        nonlocal current_index, current_time
        if episode_index != current_index or time < current_time:
            task.reset(seed=seeds[episode_index])
            current_time = 0
        for action in episodes[episode_index].actions[current_time:time]:
            task.step(categories.decode(action) if categories else action)
        current_index, current_time = episode_index, time

    description = (
        f"of random actions on {task.name}. A controller may visit states where the model is less "
        "accurate."
    )
    return ValidationData(episodes, description, restore_environment=restore_environment)


def can_control(task: Task, model: Model, run: RunDirectory | None, options: Options) -> bool:
    """Return whether the `run` and the `options` provide a planner and an objective for `model`."""
    if run is None and options.reward is None and options.planner is None:
        return False
    if run is not None:
        config = run.read_config()
        lacks_reward = config.objective.user_defined or not has_learned_reward(run, task)
        if lacks_reward and options.reward is None:
            return False
        if config.planner.user_defined and options.planner is None:
            return False
    return build_objective(options).needs <= model.provides


def collect_controlled_episodes(
    task: Task, model: Any, count: int, options: Options
) -> ValidationData:
    """Collect `count` new episodes with a controller that plans with `model`."""
    evaluation = evaluate(task, model, episodes=count, **vars(options))
    description = (
        f"that its own controller collected on {task.name} for this report "
        f"(mean return {evaluation.mean:.1f})."
    )
    horizon = evaluation.settings["planner"]["settings"]["horizon"]
    return ValidationData(evaluation.episodes, description, planner_horizon=horizon)


def select_logged_episodes(logs: Episodes, model: Model) -> ValidationData:
    """Select the episodes of `logs` that `model` was not trained on or, if they are few, all."""
    assert model.spec is not None
    for field in ("observation_names", "action_names"):
        expected, actual = getattr(model.spec, field), getattr(logs.spec, field)
        if expected != actual and sorted(expected) == sorted(actual):
            raise InputError(
                f"The model takes these columns in the order {', '.join(expected)}, "
                f"but data has the order {', '.join(actual)}."
            )
    if not logs.spec.is_named:
        logs = Episodes(logs, replace(logs.spec, observation_names=model.spec.observation_names))
    history = find_training_history(model)
    if history is None or not history.is_complete:
        description = "of the logs. If the model was trained on them, the results are optimistic."
        return ValidationData(logs, description, is_held_out=None)

    lengths, is_held_out = np.array([*map(len, logs)]), history.find_held_out(logs)
    if is_held_out.all():
        return ValidationData(logs, "of the logs, which are all held out from training.")
    if lengths[is_held_out].sum() >= MIN_START_COUNT:
        description = (
            "of the logs that are held out from training. "
            f"Training episodes are excluded: {(~is_held_out).sum():,} of {len(logs):,}."
        )
        return ValidationData(select_episodes(logs, is_held_out), description)
    overlap = np.average(history.measure_overlaps(logs), weights=lengths)
    description = (
        f"of the logs. The model was trained on {overlap:.0%} of their transitions, so the "
        "results are optimistic: check it on a held-out log."
    )
    return ValidationData(logs, description, is_held_out=False)
