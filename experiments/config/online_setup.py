"""Resolving the configuration of `train` and `explore`.

Each setting is the user's, or else that of the run that is resumed, or else a default.
"""

import warnings
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from mbrl.control.mpc import MPC
from mbrl.errors import InputError
from mbrl.experiments.config import presets
from mbrl.experiments.config.factories import (
    adapt_task,
    build_controller,
    build_objective,
    build_planner,
    select_run_spec,
)
from mbrl.experiments.config.model_factory import ModelSetup, build_learned_model
from mbrl.experiments.config.options import Options
from mbrl.experiments.config.presets import PresetContext
from mbrl.experiments.config.request import Config, Request, read_request
from mbrl.experiments.config.schedule import Schedule
from mbrl.experiments.config.settings import (
    Setting,
    convert_settings,
    list_settings,
    select_non_default,
)
from mbrl.experiments.user_code.data_files import record_data_files
from mbrl.experiments.user_code.hashing import describe_code
from mbrl.experiments.user_code.importing import import_reference, instantiate, is_code_reference
from mbrl.experiments.user_code.task_identity import describe_task
from mbrl.loading import assemble_controller, describe_objective, describe_planner, restore_planner
from mbrl.models import ActorCritic, Bonus, LearnedModel, ValueSettings
from mbrl.models.actor_critic.imagination import has_gradients
from mbrl.objectives.base import Objective
from mbrl.objectives.goal import Goal
from mbrl.objectives.terms import NO_REWARD, Reward
from mbrl.planner import Planner
from mbrl.storage.run_config import Component, ControllerConfig, OnlineConfig, RunConfig
from mbrl.tasks import Task
from mbrl.validation import require_choice, require_count

DEFAULT_STEP_COUNT = 10_000

OnlineCommand = Literal["train", "explore"]
_TABLE_NAMES = ("model", "planner", "value", "schedule", "bonus")
_INFERENCE_OPTIONS = ("goal", "tolerance", "goal_reward", "weights")


@dataclass(frozen=True)
class OnlineSetup:
    """The objects of an online run, and the configuration that describes them.

    Attributes:
        objective: what the model and the value are trained for.
        collector: the controller that collects episodes, with the bonus and the optimism.
        controller: the controller that the run returns.
    """

    config: RunConfig
    options: Options
    task: Task
    model: LearnedModel
    fit_arguments: dict[str, Any]
    objective: Objective
    value: ActorCritic | None
    bonus: Bonus | None
    schedule: Schedule
    collector: MPC
    controller: MPC


def read_online_request(arguments: dict[str, Any], config: Config | None) -> Request:
    """Merge the `arguments` of `train` or `explore` with `config`."""
    types = {"steps": Setting(int), "value": Setting(bool)}
    types |= dict.fromkeys(("model", "bonus"), Setting(str)) | list_settings(Options)
    option_types = {key: x for key, x in types.items() if key not in _INFERENCE_OPTIONS}
    return read_request(arguments, config, option_types, _TABLE_NAMES)


def resolve_online_setup(
    command: OnlineCommand,
    task: Any,
    request: Request,
    stored: RunConfig | None,
    *,
    is_stored: bool = False,
) -> OnlineSetup:
    """Build all objects of a run on `task`.

    Args:
        stored: the run that is resumed, if any.
        is_stored: whether the run has a directory, and so needs the identity of its environment.
    """
    stored_online = stored.online if stored else None
    steps = request.arguments.get(
        "steps", stored_online.steps if stored_online else DEFAULT_STEP_COUNT
    )
    require_count(steps=steps)
    options = _resolve_options(command, task, request, stored)
    objective = build_objective(options)
    # An observation that the caller selected for a task object must be the stored one.
    has_own_view = isinstance(task, Task) and task.system != task.with_observation().system
    is_reference = is_code_reference(task)
    with record_data_files() as constructor_files:
        task = adapt_task(options, task, stored.spec if stored and not has_own_view else None)
    spec = task.system
    if stored:
        _restore_inner_limit(task, options, stored)
        spec = select_run_spec(stored.spec, spec)
        task = task.with_observation_of(spec)

    context = PresetContext(command, spec)
    bonus, bonus_component = _build_bonus(request, context, options.seed, stored)
    has_planner = command == "train" or bonus is not None
    value_settings = _resolve_value_settings(request, stored) if has_planner else None
    context = replace(context, has_value=value_settings is not None)
    model_setup, context = _build_model(request, context, options, objective, stored)
    model = model_setup.model
    if command == "explore" and model.needs_rewards:
        raise InputError(f"{model.name} learns from rewards, and exploring has none. Use rssm.")
    if bonus:
        bonus.bind_model(model)
    components = {"bonus": bonus_component} if bonus_component else {}
    value = None
    if value_settings and context.has_value:
        value = ActorCritic(model, **asdict(value_settings), seed=options.seed)
        components["value"] = Component(type(value).__name__, settings=value.settings)
    schedule = _resolve_schedule(request, task, model_setup, context, stored_online)

    collection_planner, planner = _build_planners(
        request, options, task, model_setup, context, stored
    )
    base_options = replace(options, planner=None, horizon=None, budget=None, reward=objective)
    collector = build_controller(
        base_options, task, model, collection_planner, value, schedule.optimism, bonus
    )
    code, fallback_planner = dict(model_setup.code), None
    if command == "explore":
        objective_component = describe_objective(Goal())
        controller = assemble_controller(model, planner, Goal(), **options.controller)
    else:
        objective_component = describe_objective(objective)
        controller = build_controller(base_options, task, model, planner, value)
        if objective_component.user_defined:
            code["reward"] = describe_code(options.reward, spec)
        if value:
            default = describe_planner(presets.make_learning_planner(spec.action_dim))
            fallback_planner = (stored and stored.fallback_planner) or default

    config = RunConfig(
        command=command,
        task=task.name,
        seed=options.seed,
        spec=spec,
        **model_setup.get_config_fields(),
        objective=objective_component,
        components=components,
        planner=describe_planner(controller.planner),
        fallback_planner=fallback_planner,
        code=code,
        online=OnlineConfig(
            physics=task.physics_hash,
            environment=describe_task(task, constructor_files if is_reference else {})
            if is_stored
            else None,
            episode_steps=task.episode_steps,
            steps=steps,
            collector=describe_planner(collector.planner),
            schedule=asdict(schedule),
        ),
        controller=ControllerConfig(**options.controller),
    )
    return OnlineSetup(
        config=config,
        options=options,
        task=task,
        model=model,
        fit_arguments=model_setup.fit_arguments,
        objective=objective,
        value=value,
        bonus=bonus,
        schedule=schedule,
        collector=collector,
        controller=controller,
    )


def _restore_inner_limit(task: Task, options: Options, stored: RunConfig) -> None:
    """Give `task` the `episode_steps` of a run of format version 1 under a repeating wrapper.

    That is the time limit inside the wrapper, which still truncates each episode.
    """
    if stored.spec.wrapper_repeat is None and stored.online:
        limit, repeat = stored.online.episode_steps, task.full_spec.wrapper_repeat or 1
        if limit // repeat <= task.episode_steps < limit and options.episode_steps in (None, limit):
            task.episode_steps = limit


def _resolve_options(
    command: OnlineCommand, task: Any, request: Request, stored: RunConfig | None
) -> Options:
    values: dict[str, Any] = {}
    if stored and stored.online:
        # The device belongs to the machine and not to the run, so it is not restored.
        controller = stored.controller
        values = {"seed": stored.seed, "precision": controller.precision}
        values["compile"] = controller.compile
        if not isinstance(task, Task):
            values["episode_steps"] = stored.online.episode_steps
    command_arguments = ("steps", "model", "value", "bonus", "schedule")
    values |= {key: x for key, x in request.arguments.items() if key not in command_arguments}
    options = Options(**values)
    if command == "explore":
        if options.reward is not None:
            raise InputError("explore takes no reward. Pass it later, to `mbrl run` or mbrl.load.")
        options = replace(options, reward=NO_REWARD)
    elif isinstance(options.reward, str):
        options = replace(options, reward=instantiate(import_reference(options.reward)))
    if options.weights is not None:
        raise InputError(f"{command} takes no weights: it starts from the model that is passed.")
    if options.context is not None:
        raise InputError(f"{command} takes no context. Pass it later, to evaluate or MPC.act.")
    if "goal" in build_objective(options).needs:
        raise InputError(f"{command} takes no goal. Use `mbrl explore`, and pass it to `mbrl run`.")
    return options


def _build_planners(
    request: Request,
    options: Options,
    task: Task,
    model_setup: ModelSetup,
    context: PresetContext,
    stored: RunConfig | None,
) -> tuple[Planner, Planner]:
    """Build the planner that collects episodes, and that of the run's controller."""
    collection_default: Planner
    default: Planner
    if model_setup.preset and model_setup.preset.planner:
        collection_default = default = model_setup.preset.planner
    elif context.has_value:
        collection_default = presets.make_collection_planner(presets.count_episode_decisions(task))
        default = presets.make_value_planner(context.spec.action_dim)
    else:
        collection_default = default = presets.make_learning_planner(context.spec.action_dim)
    settings = request.tables["planner"]
    stored_collector = stored.online.collector if stored and stored.online else None
    collection_planner = build_planner(options, collection_default, settings, stored_collector)
    if context.command == "explore":  # The planner options apply only to its collection.
        goal_planner = restore_planner(stored.planner) if stored else presets.GOAL_PLANNER
        return collection_planner, goal_planner
    stored_planner = stored.planner if stored else None
    return collection_planner, build_planner(options, default, settings, stored_planner)


def _build_bonus(
    request: Request, context: PresetContext, seed: int, stored: RunConfig | None
) -> tuple[Bonus | None, Component | None]:
    is_exploring = context.command == "explore"
    stored_bonus = stored.components.get("bonus") if stored else None
    names = {cls.__name__: name for name, cls in presets.BONUSES.items()}
    default = "disagreement" if is_exploring and not stored else None
    name = request.arguments.get(
        "bonus", names.get(stored_bonus.class_name) if stored_bonus else default
    )
    if name is None or (is_exploring and name == "random"):
        if request.tables["bonus"]:
            raise InputError(f"There is no bonus for the settings {request.tables['bonus']}.")
        return None, None
    require_choice("bonus", name, [*presets.BONUSES, *(["random"] if is_exploring else [])])
    bonus_class: Any = presets.BONUSES[name]
    types = list_settings(bonus_class)
    seed_argument = {"seed": seed} if types.pop("seed", None) else {}
    settings = presets.get_bonus_settings(context) | (stored_bonus.settings if stored_bonus else {})
    settings |= convert_settings(request.tables["bonus"], types, name)
    bonus = bonus_class(context.spec, **settings, **seed_argument)
    return bonus, Component(bonus_class.__name__, settings=settings)


def _merge_settings[Settings: (Schedule, ValueSettings)](
    name: str,
    default: Settings,
    request: Request,
    stored: dict[str, Any] | None,
) -> Settings:
    """Resolve the argument `name` from its object and its table, `stored` and `default`."""
    cls, argument = type(default), request.arguments.get(name)
    types = list_settings(cls)
    changes = convert_settings(request.tables[name], types, name)
    stored = {key: x for key, x in (stored or {}).items() if key in types and key not in changes}
    if not isinstance(argument, cls):
        return replace(default, **stored | changes)
    # An object overrides the table where it differs from its class's defaults. Only a field that is
    # None, which stands for the command's default, takes the stored value.
    values = {key: x for key, x in asdict(argument).items() if x is not None}
    unset = {key: x for key, x in stored.items() if key not in values}
    return replace(argument, **changes | unset | select_non_default(values, cls))


def _resolve_value_settings(request: Request, stored: RunConfig | None) -> ValueSettings | None:
    stored_value = stored.components.get("value") if stored else None
    default = stored is None or stored_value is not None or bool(request.tables["value"])
    argument = request.arguments.get("value", default)
    if not isinstance(argument, bool | ValueSettings):
        raise InputError(f"value must be True, False or ValueSettings, not {argument!r}.")
    if not argument:
        return None
    stored_settings = stored_value.settings if stored_value else None
    return _merge_settings("value", ValueSettings(), request, stored_settings)


def _resolve_schedule(
    request: Request,
    task: Task,
    model_setup: ModelSetup,
    context: PresetContext,
    stored: OnlineConfig | None,
) -> Schedule:
    if not isinstance(argument := request.arguments.get("schedule"), Schedule | None):
        raise InputError(f"schedule must be a Schedule, not {argument!r}.")
    default = presets.make_default_schedule(task, model_setup.model, context)
    if model_setup.preset and (adjustment := model_setup.preset.schedule):
        default = (
            adjustment(default, model_setup.model, context) if callable(adjustment) else adjustment
        )
    schedule = _merge_settings("schedule", default, request, stored.schedule if stored else None)
    if schedule.final_updates is None:
        return replace(schedule, final_updates=presets.FINAL_UPDATE_COUNTS[context.command])
    return schedule


def _build_model(
    request: Request,
    context: PresetContext,
    options: Options,
    objective: Objective,
    stored: RunConfig | None,
) -> tuple[ModelSetup, PresetContext]:
    """Build the model, and clear `context.has_value` if no value can be learned in it."""

    def build_setup(context: PresetContext) -> ModelSetup:
        return build_learned_model(
            request.arguments.get("model"),
            request.tables["model"],
            context,
            seed=options.seed,
            learns_reward="rewards" in objective.needs,
            stored=stored,
        )

    setup = build_setup(context)
    if not context.has_value or (
        type(objective) is Reward and has_gradients(setup.model, objective.fn, options.torch_device)
    ):
        return setup, context
    warnings.warn(
        "No value is learned: that needs a single Reward as the objective, and gradients through "
        "it and through the unfitted model. Pass --no-value (value=False) to silence this.",
        stacklevel=4,
    )
    context = replace(context, has_value=False)
    return build_setup(context) if setup.preset else setup, context
