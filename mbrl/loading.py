"""Describing a controller's parts for `config.json`, and building a controller from a run."""

import importlib
import os
import warnings
from dataclasses import fields
from typing import Any, Literal

import msgspec
import torch
from torch import nn

from mbrl.control.mpc import MPC
from mbrl.errors import InputError, translate_read_errors
from mbrl.inputs import read_device
from mbrl.model import Model
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import Reward
from mbrl.planner import Planner
from mbrl.spec import Spec
from mbrl.storage.checkpoints import MODEL, restore_components
from mbrl.storage.run_config import Component, select_json_settings
from mbrl.storage.run_directory import RunDirectory

DirectoryPath = str | os.PathLike[str]
Package = Literal["models", "planners"]


def assemble_controller(
    model: Model,
    planner: Planner,
    objective: Objective,
    critic: Any = None,
    optimism: float = 0.0,
    /,
    **arguments: Any,
) -> MPC:
    """Build an `MPC`.

    Args:
        critic: an `ActorCritic` or a `GoalGuide`, which adds its terminal value to `objective` and
            supplies a policy or subgoals.
        optimism: the standard deviations of the particles' returns that are added to a score.
        arguments: the keyword arguments of `MPC`. They override those of `critic`.
    """
    guidance = {} if critic is None else critic.arguments(objective)
    objective = guidance.pop("objective", objective)
    if optimism:
        objective = objective.optimistic(optimism)
    return MPC(model, planner, objective, **guidance | arguments)


def describe_controller(model: Model, planner: Planner, objective: Objective) -> dict[str, Any]:
    """Describe the three parts of a controller as JSON values."""
    parts = {
        "model": describe_model(model),
        "planner": describe_planner(planner),
        "objective": describe_objective(objective),
    }
    return msgspec.to_builtins(parts)


def describe_model(model: Model) -> Component:
    """Describe `model` by its nearest built-in base class, which restores it, and its settings."""
    base = next((cls for cls in type(model).__mro__ if is_built_in(cls, "models")), None)
    settings = select_json_settings(getattr(model, "settings", {})) if base else {}
    return Component((base or type(model)).__name__, _has_user_code(model), settings)


def describe_planner(planner: Planner) -> Component:
    """Describe `planner` by its class and its fields."""
    settings = {field.name: getattr(planner, field.name) for field in fields(planner) if field.init}
    user_defined = not is_built_in(type(planner), "planners")
    return Component(type(planner).__name__, user_defined, select_json_settings(settings))


def describe_objective(objective: Objective) -> Component:
    """Describe `objective`. Any other than `Reward()` and `Goal()` counts as user-defined."""
    is_default = type(objective) in (Reward, Goal) and vars(objective) == vars(type(objective)())
    return Component(type(objective).__name__, user_defined=not is_default)


def load_spec(directory: DirectoryPath) -> Spec:
    """Read the spec of the run in `directory`."""
    return RunDirectory(directory).read_config().spec


@torch.inference_mode(False)
def load_model(directory: DirectoryPath, model: Any = None) -> Model:
    """Load the model of a run. A user-defined one is passed as `model`, and gets its weights."""
    run = RunDirectory(directory)
    config = run.read_config()
    if model is None:
        require_built_in(run, "model")
    elif isinstance(model, type):
        raise InputError(
            f"model must be an instance, not the class {model.__name__}. Build it as the run did: "
            f"mbrl.load(directory, model={model.__name__}(...))."
        )
    elif config.model.user_defined != _has_user_code(model):
        kinds = ("user-defined", "built-in")
        stored_kind, passed_kind = kinds if config.model.user_defined else reversed(kinds)
        raise InputError(
            f"The model in {run.path} is {stored_kind}, but the one passed is {passed_kind}."
        )
    with translate_read_errors(run.config_file):
        model_class = find_built_in_class(config.model, "models")
        model = model_class.restore(config.spec, config.model.settings, model)
    model.adopt(config.spec)
    restore_components(run, {MODEL: model})
    return model


@torch.inference_mode(False)
def load_value(directory: DirectoryPath, model: Model, objective: Objective) -> Any:
    """Load the run's `ActorCritic` or `GoalGuide`. Return None if it has none for `objective`."""
    run = RunDirectory(directory)
    config = run.read_config()
    # The value of an exploration run estimates the bonus, and serves only to continue exploring.
    if "value" not in config.components or config.command == "explore":
        return None
    component = config.components["value"]
    with translate_read_errors(run.config_file):
        value = find_built_in_class(component, "models")(model, **component.settings)
    restore_components(run, {"value": value})
    if value.is_trained_for(objective):
        return value
    if not is_goal_run(directory) and "goal" not in objective.needs:
        warnings.warn(
            f"The value and the policy in {run.path} are for another reward, and are not used.",
            stacklevel=3,
        )
    return None


def is_goal_run(directory: DirectoryPath) -> bool:
    """Return whether the objective of the run in `directory` is a `Goal`."""
    return RunDirectory(directory).read_config().objective.class_name == Goal.__name__


def load_planner(directory: DirectoryPath, *, with_value: bool = True) -> Planner:
    """Load the run's planner or, unless `with_value`, one whose horizon needs no terminal value."""
    run = RunDirectory(directory)
    require_built_in(run, "planner")
    config = run.read_config()
    component = config.planner if with_value else config.fallback_planner or config.planner
    with translate_read_errors(run.config_file):
        return restore_planner(component)


def restore_planner(component: Component) -> Planner:
    """Build the built-in planner that `component` describes."""
    return find_built_in_class(component, "planners")(**component.settings)


@torch.inference_mode(False)
def load(folder: str | os.PathLike[str], **overrides: Any) -> MPC:
    """Load the controller of a run directory. No code is run from the directory.

    The run's value and policy are used for the reward that they were trained for, and its learned
    distance is used for any `Goal`.

    Args:
        folder: a directory that `train`, `explore` or `fit` wrote.
        overrides: arguments of `MPC`. A user-defined model, planner or objective must be passed
            again as `model=`, `planner=` or `objective=`; such a model gets the stored weights.
            Passing `policy=`, even None, disables the stored value and policy.

    Returns:
        The controller.
    """
    run = RunDirectory(folder)
    stored = run.read_config().controller
    model = load_model(folder, overrides.pop("model", None))
    if "objective" not in overrides:
        require_built_in(run, "objective")
    if (objective := overrides.pop("objective", None)) is None:
        objective = Goal() if is_goal_run(folder) else Reward()
    value = None if "policy" in overrides else load_value(folder, model, objective)
    for component in (model, value):
        if "device" in overrides and isinstance(component, nn.Module):
            component.to(read_device(overrides["device"]))
    if (planner := overrides.pop("planner", None)) is None:
        planner = load_planner(folder, with_value=bool(value or overrides.get("policy")))
    arguments = {"seed": stored.seed, "precision": stored.precision} | overrides
    return assemble_controller(model, planner, objective, value, **arguments)


def require_built_in(run: RunDirectory, part: Literal["model", "planner", "objective"]) -> None:
    """Raise `InputError` if the `part` of `run` is user-defined, and so cannot be loaded."""
    if getattr(run.read_config(), part).user_defined:
        flags = {
            "model": f"--model FILE.py:NAME --weights {run.path}",
            "planner": "--planner FILE.py:NAME",
            "objective": "--reward FILE.py:NAME",
        }
        raise InputError(
            f"The run in {run.path} has a user-defined {part}, and run directories hold no code. "
            f"Pass it again: mbrl.load(directory, {part}=...), or {flags[part]}."
        )


def is_built_in(definition: Any, package: Package) -> bool:
    """Return whether the class or function `definition` belongs to `mbrl.PACKAGE`."""
    return definition.__module__.startswith(f"mbrl.{package}.")


def find_built_in_class(component: Component, package: Package) -> Any:
    """Return the class of `component`. This is the core's only import of a higher layer."""
    module = importlib.import_module(f"mbrl.{package}")
    if component.class_name not in module.__all__:
        kind = package.removesuffix("s")
        raise InputError(f"The configuration names an unknown {kind}, {component.class_name!r}.")
    return getattr(module, component.class_name)


def _has_user_code(model: object) -> bool:
    if not is_built_in(type(model), "models"):
        return True
    return getattr(model, "holds_code", not getattr(model, "follows_environment", False))
