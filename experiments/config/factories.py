"""Building the task, model, planner, objective and controller that a command's options name."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mbrl import planners
from mbrl.control.mpc import MPC
from mbrl.errors import InputError
from mbrl.experiments.config import presets
from mbrl.experiments.config.model_factory import build_user_model
from mbrl.experiments.config.options import Options
from mbrl.experiments.config.settings import (
    convert_settings,
    list_settings,
    split_settings,
)
from mbrl.experiments.user_code.importing import import_reference, instantiate, is_code_reference
from mbrl.loading import (
    assemble_controller,
    is_goal_run,
    load_model,
    restore_planner,
)
from mbrl.model import Model
from mbrl.models import ActorCritic, Bonus, GoalGuide
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner
from mbrl.spec import Spec
from mbrl.storage.run_config import Component
from mbrl.storage.run_directory import RunDirectory
from mbrl.tasks import Task, is_mjcf_file, make_task
from mbrl.tasks.rendering import choose_backend
from mbrl.validation import require_choice

PLANNERS: dict[str, type[Planner]] = {
    "random-shooting": planners.RandomShooting,
    "cem": planners.CEM,
    "icem": planners.ICEM,
    "mppi": planners.MPPI,
    "gradient": planners.Gradient,
    "policy": planners.PolicyOnly,
}


def is_run_directory(model: object) -> bool:
    """Return whether `model` is the path of a run, as opposed to an object, code or a simulator."""
    is_path = isinstance(model, str | os.PathLike)
    return is_path and not presets.is_simulator(model) and not is_code_reference(model)


def apply_default_goal(options: Options, directories: Sequence[Any]) -> Options:
    """Select the environment's goal if none is specified, but the objective or a run needs one."""
    if options.goal is not None:
        return options
    if options.reward is None:
        needs_goal = any(directory and is_goal_run(directory) for directory in directories)
    else:
        needs_goal = "goal" in build_objective(options).needs
    return replace(options, goal="env") if needs_goal else options


def has_learned_reward(run: RunDirectory, task: Task) -> bool:
    """Return False if `run` learned the rewards of another task than `task`."""
    return run.read_config().task in (None, task.name)


def require_learned_reward(run: RunDirectory, task: Task) -> None:
    """Raise `InputError` unless the rewards that `run` predicts may be those of `task`."""
    if not has_learned_reward(run, task):
        raise InputError(
            f"The run in {run.path} learned the reward of {run.read_config().task}, not of "
            f"{task.name}. Pass --reward or --goal or, if both tasks have the same reward, "
            "reward=mbrl.Reward() (on the command line, as --reward FILE.py:NAME)."
        )


def build_simulator(task: Task) -> Model:
    """Build the simulator of `task`. It observes the full state, whatever `task` observes."""
    return presets.wrap_task(task)


def build_task_and_model(task: Any, model: Any, options: Options) -> tuple[Task, Model]:
    """Build the task with the model's observation and timing, and the model with its spec."""
    spec = getattr(model, "spec", None)
    if directory := model if is_run_directory(model) else options.weights:
        spec = RunDirectory(directory).read_config().spec
    if presets.is_simulator(model):
        # A simulator must follow this very environment, so one that was passed is replaced.
        task = build_task(replace(options, hide=(), pixels=False, observe=()), task, spec)
        return task.with_observation(), build_simulator(task)
    task = build_task(options, task, spec)
    built_model = attach_spec(build_model(options, model, task.system), task.system)
    assert built_model.spec is not None
    built_model.spec.require_match(task.system, task.name)
    return task, built_model


def build_task(options: Options, task: Any, spec: Spec | None = None) -> Task:
    """Build `task` as `adapt_task` does, and require it to be the system of `spec`."""
    task = adapt_task(options, task, spec)
    if spec:
        spec.require_match(task.system, task.name)
    return task


def adapt_task(options: Options, task: Any, spec: Spec | None) -> Task:
    """Build `task`. Unless `options` set them, its action repeat and observation are `spec`'s."""
    if is_code_reference(task):
        choose_backend()  # The file may import MuJoCo.
        task = instantiate(import_reference(task))
    if isinstance(task, Task):
        for name in ("action_repeat", "episode_steps"):
            if (requested := getattr(options, name)) not in (None, actual := getattr(task, name)):
                raise InputError(
                    f"This task is already made with {name}={actual}, not {requested}. "
                    f"Pass {name} to make_task."
                )
    else:
        action_repeat = options.action_repeat
        if spec and action_repeat is None:
            action_repeat = spec.action_repeat
        task = make_task(
            task,
            action_repeat=action_repeat,
            episode_steps=options.episode_steps,
            pixels=options.pixels,
            reward=build_objective(options) if is_mjcf_file(task) else None,
        )
    if options.hide or options.pixels or options.observe:
        task = task.with_observation(options.hide, options.pixels, options.observe)
    else:
        task = task.with_observation_of(spec)
    if options.context:  # A MuJoCo file's reward reads it when the task scores its own steps.
        task.context = options.context
    return task


def build_model(options: Options, model: Any, spec: Spec) -> Model:
    """Load a run's model, or build a user-defined one for `spec` and load `options.weights`."""
    if is_run_directory(model):
        if options.weights is not None:
            raise InputError(
                f"The run directory {model} has its own weights. Pass either it or --weights."
            )
        config = RunDirectory(model).read_config()
        preset = presets.MODEL_PRESETS.get(config.preset or "")
        if preset and "model" in config.code:  # A user's preset, registered in this process.
            return load_model(model, build_user_model(preset.constructor, config.spec, config))
        return load_model(model)
    if options.weights is None:
        return build_user_model(model, spec)
    config = RunDirectory(options.weights).read_config()
    return load_model(options.weights, build_user_model(model, spec, config))


def attach_spec(model: Model, spec: Spec) -> Model:
    """Return `model` if it has a spec, and otherwise a shallow copy of it with `spec`."""
    if model.spec is None:
        model = copy.copy(model)
        model.adopt(spec)
    return model


def build_planner(
    options: Options,
    default: Planner,
    settings: Mapping[str, Any] | None = None,
    stored: Component | None = None,
) -> Planner:
    """Build the planner of `options`. One that is named has the horizon and budget of `default`.

    Args:
        settings: further settings of the planner, unconverted.
        stored: the planner of a run that is resumed, which replaces the defaults.
    """
    source, settings = options.planner, dict(settings or {})
    if (
        stored
        and stored.user_defined
        and source is None
        and type(default).__name__ != stored.class_name
    ):
        raise InputError(
            f"The output directory holds another run, whose planner {stored.class_name} is "
            "user-defined. To continue it, pass that planner again: planner=... or "
            "--planner FILE.py:NAME."
        )
    if stored and not stored.user_defined:
        default = restore_planner(stored)
    if isinstance(source, str):
        source, inline_settings = split_settings(source)
        settings |= inline_settings
    if source is None or (isinstance(source, str) and not is_code_reference(source)):
        planner = _build_named_planner(source, settings, default)
    else:
        planner = instantiate(import_reference(source)) if isinstance(source, str) else source
        if not isinstance(planner, Planner):
            raise InputError(f"{options.planner} is not a Planner, but a {type(planner).__name__}.")
        changes = convert_settings(settings, list_settings(type(planner)), type(planner).__name__)
        planner = replace(planner, **changes) if changes else planner
    if options.horizon is not None:
        planner = replace(planner, horizon=options.horizon)
    return planner if options.budget is None else planner.with_budget(options.budget)


def _build_named_planner(name: str | None, settings: dict[str, Any], default: Planner) -> Planner:
    """Apply `settings` to the planner `name`, or to `default` if there is no name."""
    base = default
    if name is not None:
        name = name.lower().replace("_", "-")
        require_choice("planner", name, PLANNERS)
        if type(default) is not (planner_class := PLANNERS[name]):
            base = (
                planner_class(horizon=default.horizon)
                if planner_class.searches
                else planner_class()
            )
    elif not settings:
        return default
    owner = name or type(default).__name__
    planner = replace(base, **convert_settings(settings, list_settings(type(base)), owner))
    if planner == default or "population" in settings or base.gradients:
        return planner
    return planner.with_budget(max(default.budget, planner.iterations))


def build_objective(options: Options) -> Objective:
    """Build the objective of `options`: its reward, its `Goal`, or the model's rewards."""
    reward = options.reward
    if reward is None and options.goal is not None:
        return Goal(None, options.goal_reward, options.tolerance)
    if options.tolerance is not None or options.goal_reward != "dense":
        raise InputError("--tolerance and --goal-reward go with --goal, and with no --reward.")
    if isinstance(reward, str):
        reward = instantiate(import_reference(reward))
    return reward if isinstance(reward, Objective) else Reward(reward)


def build_controller(
    options: Options,
    task: Task,
    model: Model,
    default: Planner,
    value: ActorCritic | GoalGuide | None = None,
    optimism: float = 0,
    bonus: Bonus | None = None,
    spread: torch.Tensor | None = None,
) -> MPC:
    """Build a controller for `task`, within the action bounds of both the task and the model.

    Args:
        default: the default of `build_planner`.
        value, optimism: as for `assemble_controller`.
        bonus: a term that is added to the objective.
        spread: the standard deviation [S] of each feature, which scales goals.
    """
    objective = build_objective(options)
    for component in (model, value, bonus):
        if isinstance(component, torch.nn.Module):
            component.to(options.torch_device)
    if isinstance(model, torch.nn.Module) and model.particles == 1:
        model.eval()  # With one particle, dropout would only add noise to the scores.
    categories = task.system.action_categories
    bounds = None if categories else task.system.action_bounds
    if bounds and model.spec and (model_bounds := model.spec.action_bounds):
        bounds = np.maximum(bounds[0], model_bounds[0]), np.minimum(bounds[1], model_bounds[1])
    return assemble_controller(
        model,
        build_planner(options, default),
        objective if bonus is None else objective + bonus,
        value,
        optimism,
        action_bounds=bounds,
        action_categories=categories,
        spread=spread if model.decodes else None,
        **options.controller,
    )


def select_run_spec(stored: Spec, current: Spec, *compared_fields: str) -> Spec:
    """Return the spec with which a run continues on a system that now has the spec `current`.

    The run keeps its `stored` names and feature kinds. The action bounds and `compared_fields` are
    taken from `current`, as is everything for another system, so that a difference is refused.
    """
    try:
        stored.require_match(current, "the system")
    except InputError:
        return current
    names = ("action_low", "action_high", *compared_fields)
    return replace(stored, **{name: getattr(current, name) for name in names})
