"""Checks that the simulator reproduces the wrappers and the overrides of an environment."""

import dis
import types
from collections.abc import Callable
from typing import Any, NoReturn

from gymnasium import Wrapper, wrappers

from mbrl.errors import InputError
from mbrl.spaces import Array
from mbrl.tasks.gymnasium_wrappers import list_wrappers
from mbrl.tasks.layers import get_own_attributes, list_layers
from mbrl.tasks.rendering import require_dm_control

# These wrappers pass actions, observations and rewards on unchanged.
_PASSIVE_WRAPPERS = (
    Wrapper,
    wrappers.Autoreset,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)


def require_passive_wrappers(env: Any) -> None:
    """Raise `InputError` if a Gymnasium wrapper of `env` may change what its step does."""
    for wrapper in list_wrappers(env):
        if not any(type(wrapper).step is passive.step for passive in _PASSIVE_WRAPPERS):
            _reject_wrapper(wrapper)


def require_standard_physics(env: Any, name: str) -> None:
    """Raise `InputError` unless a step of `env` only sets the scaled controls and simulates."""
    require_dm_control()
    from dm_control.mujoco import Physics
    from dm_control.rl import control
    from dm_control.suite import base
    from dm_control.suite.wrappers import action_scale

    *outer_layers, unwrapped = list_layers(env)
    if not (hasattr(env, "action_spec") and isinstance(unwrapped, control.Environment)):
        raise InputError(
            f"The simulator cannot plan on {name}: it takes a dm_control task or a MuJoCo XML "
            "file. Learn a model with `mbrl train`."
        )
    for wrapper in outer_layers:
        if _get_function(wrapper, "step") is not action_scale.Wrapper.step:
            _reject_wrapper(wrapper)
    task, physics = unwrapped.task, unwrapped.physics
    if not physics.legacy_step:
        raise InputError(
            "The simulator needs legacy_step=True, dm_control's default. Without it, observed "
            "positions and sensors are one step old."
        )
    for part, base_class, methods in (
        (unwrapped, control.Environment, ("step",)),
        (task, base.Task, ("before_step", "after_step")),
        (physics, Physics, ("step", "set_control", "_step_with_up_to_date_position_velocity")),
    ):
        for method in methods:
            if _get_function(part, method) is not getattr(base_class, method):
                raise InputError(f"The simulator cannot run the {method} of {type(part).__name__}.")
    for attribute, value in get_own_attributes(physics).items():
        if callable(value) and hasattr(type(physics), attribute):
            raise InputError(
                f"The simulator cannot run physics.{attribute}, which is set on the instance and "
                "reads the live state. Override it in a subclass of the Physics."
            )
    for method in ("get_observation", "get_reward", "get_termination"):
        if attributes := _list_assigned_attributes(_get_function(task, method)):
            raise InputError(
                f"The simulator cannot run the {method} of {type(task).__name__}: it assigns "
                f"{', '.join(attributes)}, so it is not a function of the physics alone."
            )


def list_action_transforms(env: Any) -> list[Callable[[Array], Array]]:
    """List the transforms of the `action_scale` wrappers of `env`, the outermost first."""
    return [wrapper._transform for wrapper in list_layers(env)[:-1]]


def has_overrides(part: Any) -> bool:
    """Return whether dm_control's task or physics `part` has a method from outside dm_control."""
    namespaces = (get_own_attributes(part), *map(vars, type(part).__mro__[:-1]))
    functions = (
        value.fget if isinstance(value, property) else value
        for namespace in namespaces
        for value in namespace.values()
    )
    return any(
        callable(function) and not getattr(function, "__module__", "").startswith("dm_control.")
        for function in functions
        if hasattr(function, "__module__") and function.__module__
    )


def _get_function(instance: Any, method: str) -> Any:
    """Return the function that `instance` runs as `method`, which may be set on the instance."""
    bound = getattr(instance, method)
    return getattr(bound, "__func__", bound)


def _list_assigned_attributes(function: Any) -> list[str]:
    if not isinstance(function, types.FunctionType):
        return []
    return sorted({x.argval for x in dis.get_instructions(function) if x.opname == "STORE_ATTR"})


def _reject_wrapper(wrapper: Any) -> NoReturn:
    raise InputError(
        f"The simulator cannot reproduce the wrapper {type(wrapper).__module__}."
        f"{type(wrapper).__name__}, which may change actions, observations or rewards. Learn a "
        "model with `mbrl train`, or plan without it by passing the environment inside it."
    )
