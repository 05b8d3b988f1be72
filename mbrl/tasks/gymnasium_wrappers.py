"""The effect of Gymnasium's wrappers on a task's timing, action bounds, goal and seeding."""

import contextlib
import copy
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mbrl.tasks.layers import convert_step_limit, count_inner_steps


class Timing(NamedTuple):
    """The timing of a wrapped environment.

    Attributes:
        step_seconds: the duration of one step, if it is known.
        step_limit: the number of steps after which an episode is truncated.
        wrapper_repeat: as for `Spec`.
    """

    step_seconds: float | None
    step_limit: float
    wrapper_repeat: int


def list_wrappers(env: Any) -> list[Any]:
    """List the wrappers of `env`, from the innermost to the outermost."""
    return [*list_wrappers(env.env), env] if isinstance(env, gymnasium.Wrapper) else []


def compute_timing(env: gymnasium.Env[Any, Any]) -> Timing:
    """Compute the timing of `env`, whose wrappers may repeat actions and skip frames."""
    step_seconds, step_limit, wrapper_repeat = _get_step_seconds(env.unwrapped), math.inf, 1
    for wrapper in list_wrappers(env):
        count = count_inner_steps(wrapper, wrapper.env, _describe_stub)
        step_limit = convert_step_limit(step_limit, count)
        wrapper_repeat *= count or 1
        step_seconds = step_seconds * count if step_seconds and count else None
        step_seconds = _get_step_seconds(wrapper) or step_seconds
        if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
            step_limit = min(step_limit, wrapper._max_episode_steps)
    return Timing(step_seconds, step_limit, wrapper_repeat)


def _get_step_seconds(layer: Any) -> float | None:
    is_own = "dt" in vars(layer) or hasattr(type(layer), "dt")  # A wrapper may delegate lookups.
    return float(layer.dt) if is_own and isinstance(layer.dt, float | np.floating) else None


def _describe_stub(wrapper: Any, inner_env: Any) -> tuple[dict[str, Any], Any, Any]:
    observation = copy.deepcopy(inner_env.observation_space).sample()
    attributes = {
        "reset": lambda **_: (observation, {}),
        "observation_space": inner_env.observation_space,
        "action_space": inner_env.action_space,
    }
    action = copy.deepcopy(wrapper.action_space).sample()
    return attributes, (observation, 0.0, False, False, {}), action


def get_action_space(env: Any) -> gymnasium.Space[Any]:
    """Return the action space of `env`. `ClipAction` declares none of the bounds it clips to."""
    for wrapper in list_wrappers(env)[::-1]:
        if isinstance(wrapper, gymnasium.wrappers.ClipAction):
            return get_action_space(wrapper.env)
        if wrapper.action_space != wrapper.env.action_space:
            break
    space: gymnasium.Space[Any] = env.action_space
    return space


def convert_goal(env: Any, goal: Any) -> Any:
    """Apply the observation wrappers of `env` to a `goal` observation, as they do not to `info`."""
    for wrapper in list_wrappers(env) if isinstance(goal, np.ndarray) else ():
        is_transform = type(wrapper).reset is gymnasium.ObservationWrapper.reset
        if is_transform and np.shape(goal) == wrapper.env.observation_space.shape:
            # A copy keeps the goal out of running statistics.
            goal = copy.deepcopy(wrapper, {id(wrapper.env): wrapper.env}).observation(goal)
    return goal


@contextlib.contextmanager
def replace_action_space(env: Any, space: gymnasium.Space[Any]) -> Iterator[None]:
    """Make the property `action_space` of `env` return `space`, and not a new, unseeded space."""
    env_class: Any = type(env)
    env.__class__ = types.new_class(env_class.__name__, (env_class,))
    type(env).action_space = space
    try:
        yield
    finally:
        env.__class__ = env_class
