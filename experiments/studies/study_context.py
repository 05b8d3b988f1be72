"""The task, models and goals that all trials of a study share."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mbrl.control.context_values import read_context_values
from mbrl.errors import InputError
from mbrl.experiments.collection.goal_samplers import GoalSampler, build_shared_goal_sampler
from mbrl.experiments.config.factories import (
    apply_default_goal,
    build_objective,
    build_simulator,
    build_task_and_model,
    is_run_directory,
    require_learned_reward,
)
from mbrl.experiments.config.options import Options
from mbrl.experiments.user_code.hashing import hash_toolkit_source
from mbrl.experiments.user_code.importing import is_code_reference
from mbrl.experiments.user_code.serialization import is_user_module
from mbrl.loading import load_spec, load_value
from mbrl.model import Model
from mbrl.runtime.seeding import fork_global_rng
from mbrl.storage.run_directory import RunDirectory
from mbrl.tasks import Task

_VALUE_SUFFIX = "+value"


@dataclass(frozen=True)
class StudyContext:
    """Everything that the trials share. Each worker receives a copy.

    Attributes:
        task: the task, with the action repeat that the models were built for.
        models: by name. None is the simulator, which is built for each worker's copy of the task.
        options: with the resolved objective as `reward`.
        critics: the value and policy of each model that plans with those of its run.
        goal_sampler: the source of goals, in a goal study.
        toolkit_hash: the hash of the toolkit's source in the process that built this context.
    """

    task: Task
    models: dict[str, Model | None]
    options: Options
    critics: dict[str, Any] = field(default_factory=dict)
    goal_sampler: GoalSampler | None = None
    toolkit_hash: str = field(default_factory=hash_toolkit_source)

    @property
    def context_values(self) -> dict[str, Any]:
        """`Options.context` as `MPC.act` reads it: a nested dict of tensors [1, ...]."""
        return read_context_values(self.options.context or {}, 1, is_batched=False)

    @property
    def decision_count(self) -> int:
        """The number of decisions in an episode that runs to its time limit."""
        return math.ceil(self.task.episode_steps / self.task.action_repeat)


def build_study_context(task: Any, models: Any, options: Options) -> StudyContext:
    """Resolve the arguments `task` and `models` of `study`, and its objective and goals."""
    sources = convert_to_named_items("model", models)
    critic_names = [
        name
        for name, source in sources.items()
        if isinstance(source, str) and source.endswith(_VALUE_SUFFIX)
    ]
    sources |= {name: sources[name].removesuffix(_VALUE_SUFFIX) for name in critic_names}
    if options.weights is not None and not any(map(is_code_reference, sources.values())):
        raise InputError("--weights needs a user-defined model, given as FILE.py:NAME.")
    directories = {name: _get_run_directory(source, options) for name, source in sources.items()}
    options = apply_default_goal(options, list(directories.values()))
    task, built_models = _build_task_and_models(task, sources, options)
    objective = build_objective(options)
    if options.reward is None and options.goal is None:
        for directory in filter(None, directories.values()):
            require_learned_reward(RunDirectory(directory), task)

    critics: dict[str, Any] = {}
    for name in critic_names:
        directory, model = directories[name], built_models[name]
        critics[name] = directory and model and load_value(directory, model, objective)
        if not critics[name]:
            raise InputError(
                f"{sources[name]} has no value function for this objective. `mbrl train` learns "
                "one for a reward, and `mbrl fit --goals` for goals."
            )

    goal_sampler = None
    if options.goal is not None:
        # The first suitable model supplies the scales and visited states, so runs come first.
        names = sorted(sources, key=lambda x: (directories[x] is None, built_models[x] is None))
        participants = []
        for name in names:
            model = built_models[name] or build_simulator(task)
            participants.append((task.with_observation_of(model.spec), model, directories[name]))
        goal_sampler = build_shared_goal_sampler(options.goal, objective, participants)
    options = replace(options, reward=objective, goal=None, tolerance=None, goal_reward="dense")
    return StudyContext(task, built_models, options, critics, goal_sampler)


def convert_to_named_items(kind: str, items: Any) -> dict[str, Any]:
    """Convert one model or planner, a list or a dict of them to a dict by name.

    Args:
        kind: `"model"` or `"planner"`, for error messages.
    """
    if isinstance(items, Mapping):
        pairs = [(str(name), item) for name, item in items.items()]
    else:
        sequence = items if isinstance(items, list | tuple) else [items]
        pairs = [(_get_default_name(item), item) for item in sequence]
    if not pairs or not all(name for name, _ in pairs):
        raise InputError(f"A study needs at least one {kind}, and a name for each.")
    items_by_name: dict[str, Any] = {}
    for name, item in pairs:
        if items_by_name.setdefault(name, item) != item:
            raise InputError(f"Two {kind}s are called {name}. Pass {kind}s as a dict by name.")
    return items_by_name


def _get_run_directory(source: Any, options: Options) -> Any:
    """Return the run that holds the weights of the model `source`, or None."""
    if is_code_reference(source):
        return options.weights
    return source if is_run_directory(source) else None


def _get_default_name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "__name__", type(source).__name__)


def _build_task_and_models(
    task: Any, sources: dict[str, Any], options: Options
) -> tuple[Task, dict[str, Model | None]]:
    """Build the task once, and each model for the observation that it takes."""
    specs = {}
    for name, source in sources.items():
        directory = _get_run_directory(source, options)
        specs[name] = load_spec(directory) if directory else getattr(source, "spec", None)
    models: dict[str, Model | None] = dict.fromkeys(sources)
    # The first model decides the task's action repeat, so those that have a spec come first.
    for name in sorted(sources, key=lambda name: specs[name] is None):
        source, spec = sources[name], specs[name]
        model_options = options if is_code_reference(source) else replace(options, weights=None)
        if options.pixels and spec and not spec.image_shapes:
            # A model of the state keeps it, so that it can be compared with models of images.
            model_options = replace(model_options, pixels=False, observe=())
        # Modules initialize their weights globally, and a resumed study needs the same weights.
        with fork_global_rng(0):
            model_task, model = build_task_and_model(task, source, model_options)
        # The task keeps the observation that the caller gave it, and not that of this model.
        if isinstance(task, Task):
            task = model_task.with_observation_of(task.system)
        else:
            task = model_task.with_observation()
        is_simulator = model.follows_environment and not is_user_module(type(model).__module__)
        models[name] = None if is_simulator else model
    return task, models
