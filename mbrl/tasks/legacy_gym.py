"""Support for the API of Gym before 0.26, and for environments that derive from `gym.Env`."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces

from mbrl.errors import InputError


def has_legacy_reset(env: Any) -> bool:
    """Return whether the `reset` of `env` takes no seed."""
    parameters = inspect.signature(env.reset).parameters.values()
    return not any(x.name == "seed" or x.kind is x.VAR_KEYWORD for x in parameters)


def reset_environment(env: Any, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
    """Reset an environment of either API, and return its observation and its info."""
    arguments = {"options": options} if options else {}
    unwrapped = getattr(env, "unwrapped", env)
    if not has_legacy_reset(unwrapped):
        arguments["seed"] = seed
    elif seed is not None:
        if isinstance(unwrapped, gymnasium.Env):
            gymnasium.Env.reset(unwrapped, seed=seed)  # This seeds `np_random`.
        if callable(getattr(unwrapped, "seed", None)):
            unwrapped.seed(seed)
    result = env.reset(**arguments)
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if has_info else (result, {})


def convert_step_result(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert Gym's `(observation, reward, done, info)` to Gymnasium's five values."""
    if len(result) != 4:
        raise InputError(
            "step must return (observation, reward, terminated, truncated, info), "
            f"not {len(result)} values."
        )
    observation, reward, is_done, info = result
    is_truncated = bool(is_done and info.get("TimeLimit.truncated"))
    return observation, reward, is_done and not is_truncated, is_truncated, info


def convert_space(space: Any) -> spaces.Space[Any]:
    """Convert a space of Gym to the one of Gymnasium with the same class name."""
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, dtype=space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(convert_space, space.spaces))
        case "Dict":
            return spaces.Dict(OrderedDict((k, convert_space(x)) for k, x in space.spaces.items()))
    raise InputError(f"The space {space!r} has no equivalent in Gymnasium.")


class GymAdapter(gymnasium.Env[Any, Any]):
    """An environment that does not derive from `gymnasium.Env`, as one that does."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.dt = getattr(env, "dt", None)
        self.max_episode_steps = getattr(getattr(env, "spec", None), "max_episode_steps", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return reset_environment(self.env, seed, options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return render_array(self.env) if hasattr(self.env, "render") else None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def render_array(env: Any) -> Any:
    """Call the `render` of `env`, with `mode="rgb_array"` if it has Gym's parameter `mode`."""
    has_mode = "mode" in inspect.signature(env.render).parameters
    return env.render(mode="rgb_array") if has_mode else env.render()
