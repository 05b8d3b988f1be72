"""Model presets and the default planners. No other module here names a concrete model class."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.config.schedule import Schedule
from mbrl.experiments.config.settings import Setting, list_settings
from mbrl.model import Model
from mbrl.models import (
    RSSM,
    Bonus,
    Curiosity,
    Ensemble,
    FunctionModel,
    LearnedModel,
    Novelty,
    Simulator,
    Trainable,
    ValueLatent,
)
from mbrl.models.ensemble.delay_estimation import estimate_memory
from mbrl.planner import Planner
from mbrl.planners import ICEM
from mbrl.spec import Spec
from mbrl.tasks import Task

DEFAULT_MODEL = "ensemble"
SIMULATOR = "simulator"


@dataclass(frozen=True)
class PresetContext:
    """The run for which a `ModelPreset` is resolved.

    Attributes:
        command: the command that trains the model.
        spec: the system.
        has_value: whether a value and a policy are learned in the model.
    """

    command: Literal["train", "explore", "fit"]
    spec: Spec
    has_value: bool = False


PresetSettings = Mapping[str, Any] | Callable[[PresetContext], Mapping[str, Any]]
ScheduleFunction = Callable[[Schedule, Any, PresetContext], Schedule]
SettingsEstimator = Callable[
    [Episodes, Mapping[str, Any], Callable[[str], None]], Mapping[str, Any]
]


@dataclass(frozen=True)
class ModelPreset:
    """How `train`, `explore` and `fit` build and train one kind of model.

    A model that is passed as an object uses the preset of its class, except for `settings`.

    Attributes:
        constructor: a class or a factory function. It receives the `spec`, `observation_dim`,
            `action_dim` and `image_shape` that it requires, and the run's `seed` if it has that
            parameter. Its other parameters are settings, typed by their annotations.
        settings: defaults for those settings, or a function of a `PresetContext` that returns them.
        fit_arguments: likewise, for the keyword arguments of a `LearnedModel`'s `fit`.
        planner: the default planner, or None for the command's.
        schedule: the default schedule, or a function `(schedule, model, context)` that adjusts the
            command's.
        estimate_settings: for `fit`, a function `(episodes, settings, print_message)` that returns
            further settings from the data. It is called once, for a new run, with the run's `seed`
            and the settings that the user gave.
    """

    constructor: Callable[..., Any]
    settings: PresetSettings = field(default_factory=dict)
    fit_arguments: PresetSettings = field(default_factory=dict)
    planner: Planner | None = None
    schedule: Schedule | ScheduleFunction | None = None
    estimate_settings: SettingsEstimator | None = None

    def __post_init__(self) -> None:
        if not callable(self.constructor):
            raise InputError(f"constructor must be a class or function, not {self.constructor!r}.")


MODEL_PRESETS: dict[str, ModelPreset] = {}


def register_model(name: str, preset: ModelPreset) -> None:
    """Make `preset` available to `train`, `explore` and `fit` as the model `name`.

    Args:
        name: letters, digits, `-` and `_`. Registering it again replaces its preset.
        preset: the constructor and the defaults.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or name == SIMULATOR:
        raise InputError(
            f"name must consist of letters, digits, - and _, and differ from {SIMULATOR!r}, "
            f"not {name!r}."
        )
    if not isinstance(preset, ModelPreset):
        raise InputError(f"preset must be a ModelPreset, not {type(preset).__name__}.")
    MODEL_PRESETS[name] = preset


def find_preset(*constructors: Any) -> ModelPreset | None:
    """Return the first registered preset of the first of `constructors` that has one."""
    presets = MODEL_PRESETS.values()
    return next((x for item in constructors for x in presets if x.constructor is item), None)


def evaluate_settings(settings: PresetSettings, context: PresetContext) -> dict[str, Any]:
    """Return the `settings` or `fit_arguments` of a preset for `context`."""
    return dict(settings(context) if callable(settings) else settings)


def wrap_task(task: Task) -> Model:
    """Wrap the physics of `task` as a model."""
    return Simulator(task)


def is_simulator(model: object) -> bool:
    """Return whether `model` is a simulator or its name."""
    return isinstance(model, Simulator) or (isinstance(model, str) and model == SIMULATOR)


def wrap_function(function: Callable[..., Any]) -> Model:
    """Wrap a function or module of `(state, action)` as a model."""
    return FunctionModel(function)


def list_wrapper_settings() -> dict[str, Setting]:
    """List the settings of `wrap_model` that a user can set."""
    settings = list_settings(Trainable)
    return {key: x for key, x in settings.items() if key not in ("reward", "seed")}


def wrap_model(model: Model, spec: Spec, **settings: Any) -> LearnedModel:
    """Wrap a model that is not a `LearnedModel`, so that commands can fit it."""
    return Trainable(model, spec, **settings)


def require_storable(model: LearnedModel) -> None:
    """Raise `InputError` if `model` learns something that its `state_dict` does not hold."""
    if isinstance(model, Trainable) and model.user_fit and not model.has_weights:
        raise InputError(
            f"A run directory cannot store what {model.name} learns. Make it an nn.Module, and "
            "keep the learned values in parameters or buffers."
        )


def _get_history_length(spec: Spec) -> int:
    """Return 1 if features are hidden: the previous observation then reveals velocities."""
    return int(bool(spec.hidden))


def _get_ensemble_settings(context: PresetContext) -> dict[str, Any]:
    spec = context.spec
    if spec.image_shapes:
        raise InputError("The ensemble cannot learn from images. Add --model rssm.")
    settings: dict[str, Any] = {"particles": 5, "history": _get_history_length(spec)}
    if context.command == "fit":
        # One particle follows each member's mean, which holds a setpoint most accurately.
        return settings | {"noise": False}
    width = 32 * min(max(2, round(0.8 * (spec.observation_dim + spec.action_dim) ** 0.5)), 8)
    if context.command == "explore":
        # With one particle, disagreement costs one more pass through the members instead of five.
        return settings | {"hidden": (width,) * 3, "noise": False, "propagation": "mean"}
    # Sampling keeps the planner away from what an early model cannot predict, such as collisions.
    settings["propagation"] = "ts-1"
    if context.has_value:
        # The value is trained under the model's noise, so short plans need none.
        return settings | {"hidden": (width,) * 3, "noise": False, "reward_head": True}
    return settings


def _get_ensemble_fit_arguments(context: PresetContext) -> dict[str, Any]:
    """Raise the learning rate beside a value, so that contacts are learned in fewer updates."""
    return {"learning_rate": 1e-2, "weight_decay": 0.1} if context.has_value else {}


def _scale_updates(schedule: Schedule, factor: float) -> Schedule:
    updates, value_updates = (round(factor * x) for x in (schedule.updates, schedule.value_updates))
    return replace(schedule, updates=updates, value_updates=value_updates)


def _adjust_ensemble_schedule(schedule: Schedule, model: Any, context: PresetContext) -> Schedule:
    """Double the updates at medium widths. Narrow networks need fewer, and wide ones are slow."""
    is_medium_width = 64 < max(model.hidden, default=0) <= 160
    is_doubled = context.command == "train" and context.has_value and is_medium_width
    return _scale_updates(schedule, 2 if is_doubled else 1)


def _estimate_memory(
    episodes: Episodes, settings: Mapping[str, Any], print_message: Callable[[str], None]
) -> dict[str, Any]:
    """Select the actuator delay and the history from the data, unless a delay is specified."""
    if "delay" in settings:
        return {}
    history = settings.get("history", _get_history_length(episodes.spec) or None)
    estimate = estimate_memory(episodes, settings["seed"], history, prior=settings.get("prior"))
    if estimate.history and history is None:
        print_message(
            "The observations omit part of the state, such as velocities, so a history of "
            f"{estimate.history} is used."
        )
    if estimate.delay:
        print_message(f"Actions take effect late, so a delay of {estimate.delay} is used.")
    return estimate._asdict()


_ENSEMBLE = ModelPreset(
    Ensemble,
    settings=_get_ensemble_settings,
    fit_arguments=_get_ensemble_fit_arguments,
    schedule=_adjust_ensemble_schedule,
    estimate_settings=_estimate_memory,
)
_VALUE_LATENT = ModelPreset(ValueLatent, schedule=lambda default, *_: _scale_updates(default, 1.5))
# The large presets are meant for a GPU.
_LARGE = {
    "width": 512,
    "channels": (64, 128, 256),
    "resolution": 64,
    "blur": 0.0,
    "learning_rate": 6e-4,
}
_LARGE_RSSM = _LARGE | {"deterministic": 512, "stochastic": 32, "batch_size": 32, "length": 32}
_LARGE_VALUE_LATENT = _LARGE | {"code": 256, "batch_size": 512}

register_model(DEFAULT_MODEL, _ENSEMBLE)
register_model("rssm", ModelPreset(RSSM))
register_model("rssm-large", ModelPreset(RSSM, _LARGE_RSSM))
register_model("value-latent", _VALUE_LATENT)
register_model("value-latent-large", replace(_VALUE_LATENT, settings=_LARGE_VALUE_LATENT))

BONUSES: dict[str, type[Bonus]] = {"disagreement": Curiosity, "novelty": Novelty}


def get_bonus_settings(context: PresetContext) -> dict[str, Any]:
    """Return a bonus's defaults. Without a reward, it must outweigh the policy's entropy bonus."""
    return {
        "strength": 2.0 if context.command == "explore" else 1.0,
        "floor": 0.1,
        "calm": 0.0 if context.spec.image_shapes else 3.0,
    }


def count_episode_decisions(task: Task) -> float:
    """Count the decisions of an episode, whose length is clipped to 200 to 1,000 steps."""
    return min(max(task.episode_steps, 200), 1000) / task.action_repeat


def make_default_schedule(task: Task, model: Model, context: PresetContext) -> Schedule:
    """Return the command's schedule, before a preset adjusts it."""
    schedule = Schedule.with_value(count_episode_decisions(task))
    if context.command == "explore":
        return replace(schedule, optimism=0.0, value_updates=40)
    if not (context.has_value or model.is_latent):
        return Schedule()
    if context.spec.image_shapes:
        # Five episodes are random, as in PlaNet. A policy from fewer may leave the camera's view,
        # and then never observe the reward for returning.
        return replace(schedule, random_decisions=10 * schedule.random_decisions)
    return schedule


FINAL_UPDATE_COUNTS = {"train": 0, "explore": 4000}
"""The default of `Schedule.final_updates` by command."""

DEFAULT_PLANNER = ICEM(horizon=20, population=128, beta=1.0, execute="mean")
"""The planner for models that are fitted to logs, and for user-defined models."""

GOAL_PLANNER = ICEM(horizon=12, population=160, iterations=6, beta=0.25, spread=0.6, execute="mean")
"""The planner for a model from `explore`, which has no value."""

GUIDED_PLANNER = ICEM(horizon=6, population=32, iterations=2, elites=4, spread=0.8, execute="mean")
"""The planner for a model with a learned distance."""

_VALUE_PLANNER = ICEM(iterations=2, elites=6, beta=0.0, spread=0.4, execute="mean")
"""A small search suffices where a value extends the horizon and a policy proposes plans."""

_SIMULATOR_PLANNER = ICEM(horizon=20, beta=2.0, iterations=4).with_budget(300)
_SIMULATOR_SETTINGS_BY_DOMAIN: dict[str, tuple[int, dict[str, Any]]] = {
    "ball_in_cup": (40, {"beta": 2.5, "spread": 1.0}),
    "cartpole": (120, {"beta": 0.25}),
    "cheetah": (60, {"beta": 0.25}),
    "finger": (12, {"beta": 2.5, "spread": 2.0}),
    "reacher": (48, {"beta": 2.5, "spread": 1.0}),
    "walker": (24, {"beta": 2.5, "spread": 0.8}),
}
"""The horizon in environment steps, which is independent of the action repeat, and settings."""


def make_learning_planner(action_dim: int) -> ICEM:
    """Return the planner for online training without a value.

    It executes the elite mean, which exploits model errors less than the best sample does. That
    mean converges more slowly with more action dimensions, so the initial std grows with them.
    """
    initial_std = min(40 + 5 * action_dim, 70) / 100
    return ICEM(horizon=15, population=128, beta=0.25, spread=initial_std, execute="mean")


def make_collection_planner(decision_count: float) -> ICEM:
    """Return the planner that collects episodes of `decision_count` decisions with a value.

    Short episodes can afford a longer horizon, which compensates for an inaccurate early value.
    """
    horizon = min(max(3, round(1000 / decision_count)), 10)
    return replace(_VALUE_PLANNER, horizon=horizon, population=24 + 4 * horizon)


def make_value_planner(action_dim: int) -> ICEM:
    """Return the planner for a trained value. One iteration suffices for one action dimension."""
    horizon, iterations = (3, 1) if action_dim == 1 else (5, 2)
    return replace(_VALUE_PLANNER, horizon=horizon, iterations=iterations, population=48)


def make_simulator_planner(task: Task) -> ICEM:
    """Return the planner for the simulator of `task`."""
    if (domain := task.name.partition("-")[0]) not in _SIMULATOR_SETTINGS_BY_DOMAIN:
        return _SIMULATOR_PLANNER
    step_count, settings = _SIMULATOR_SETTINGS_BY_DOMAIN[domain]
    return replace(_SIMULATOR_PLANNER, horizon=-(-step_count // task.action_repeat), **settings)
