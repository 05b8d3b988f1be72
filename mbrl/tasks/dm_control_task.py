"""The adapter for dm_control environments."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from mbrl.errors import InputError
from mbrl.spaces import Array, is_image, is_image_shape
from mbrl.spec import Spec
from mbrl.tasks.base import Task
from mbrl.tasks.copying import copy_task, register_reducers
from mbrl.tasks.joint_goals import compute_pose_observation
from mbrl.tasks.layers import convert_step_limit, count_inner_steps, list_layers
from mbrl.tasks.physics_state import refresh_position_velocity
from mbrl.tasks.rendering import render_physics

# By domain, the feature of the suite that is the raw angle of an unlimited joint.
_ANGLE_NAMES = {"cheetah": "position[1]", "hopper": "position[1]", "reacher": "position[0]"}
# An unlimited actuator, as in lqr, has a range of 1e10, which no planner can search.
_MAX_ACTION_BOUND = 1e9


def _describe_observation_space(env: Any) -> spaces.Space[Any]:
    """Build the Gymnasium space of the observations of `env`, in dm_control's order."""
    unwrapped = list_layers(env)[-1]
    try:
        try:
            return _convert_to_space(env.observation_spec())
        except AttributeError:  # dm_control cannot describe nested dicts or Python numbers.
            return _convert_to_space(unwrapped.task.get_observation(unwrapped.physics))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{type(unwrapped.task).__name__} must observe a dict of numbers, arrays or such "
            f"dicts: {error}"
        ) from error


def _convert_to_space(value: Any) -> spaces.Space[Any]:
    if isinstance(value, Mapping):
        return spaces.Dict(OrderedDict((key, _convert_to_space(x)) for key, x in value.items()))
    array = value if hasattr(value, "shape") else np.asarray(value, float)
    # Composer adds a leading axis for the observation buffer, which by default has length 1.
    shape = array.shape[1:] if array.shape[:-3] == (1,) else array.shape
    if is_image_shape(shape, array.dtype):
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape or (1,), np.float64)


def list_step_counts(env: Any) -> list[int | None]:
    """List for each wrapper of `env` the number of inner steps in its step, None if unknown."""
    pairs = itertools.pairwise(list_layers(env))
    return [count_inner_steps(wrapper, inner_env, _describe_stub) for wrapper, inner_env in pairs]


def _describe_stub(wrapper: Any, inner_env: Any) -> tuple[dict[str, Any], Any, Any]:
    import dm_env  # type: ignore[import-untyped]
    import tree  # type: ignore[import-untyped]

    register_reducers(wrapper)
    observation_spec, action_spec = inner_env.observation_spec(), inner_env.action_spec()
    observation = tree.map_structure(lambda spec: spec.generate_value(), observation_spec)
    attributes = {
        "reset": lambda: dm_env.restart(observation),
        "observation_spec": lambda: observation_spec,
        "action_spec": lambda: action_spec,
    }
    return attributes, dm_env.transition(0.0, observation), wrapper.action_spec().generate_value()


def describe_environment(env: Any, action_repeat: int) -> Spec:
    """Build the spec of a dm_control environment. Unlimited actions get the bounds -1 and 1."""
    actions = env.action_spec()
    low, high = (
        np.broadcast_to(np.where(np.abs(x) < _MAX_ACTION_BOUND, x, np.sign(x)), actions.shape)
        for x in (actions.minimum, actions.maximum)
    )
    action_space = spaces.Box(low.astype(float), high.astype(float), dtype=np.float64)
    spec = Spec.from_spaces(_describe_observation_space(env), action_space)
    unwrapped, names = list_layers(env)[-1], spec.observation_names
    angle_name = _ANGLE_NAMES.get(type(unwrapped.task).__module__.removeprefix("dm_control.suite."))
    step_count = math.prod(count or 0 for count in list_step_counts(env))
    return replace(
        spec,
        angles=(names.index(angle_name),) if angle_name in names else (),
        action_repeat=action_repeat,
        decision_seconds=unwrapped.control_timestep() * step_count * action_repeat or None,
        wrapper_repeat=step_count or 1,
    )


def flatten_dm_observation(observation: Mapping[str, Any]) -> Array:
    """Concatenate an observation without images to a vector [S], in the order of its keys.

    This equals `Spec.flatten` and skips its validation, because the simulator calls it for every
    step of every plan.
    """
    parts = [
        flatten_dm_observation(value) if isinstance(value, dict) else np.ravel(value)
        for value in observation.values()
    ]
    return np.concatenate(parts, dtype=np.float64)


def compute_observation(env: Any, physics: Any) -> Array:
    """Compute the vector [S] that `env`, which is not a Composer one, observes of `physics`."""
    observation = env.task.get_observation(physics)
    if env._flat_observation:  # dm_control's own flattening sorts the keys of a dict.
        from dm_control.rl.control import flatten_observation

        observation = flatten_observation(observation)
    return flatten_dm_observation(observation)


def _remove_buffer_axes(value: Any) -> Any:
    """Convert Composer's images [1, height, width, channels] to [height, width, channels]."""
    if isinstance(value, Mapping):
        return {key: _remove_buffer_axes(child) for key, child in value.items()}
    return value[0] if is_image(value) and value.shape[:-3] == (1,) else value


class DmControlTask(Task):
    """A dm_control environment as a task.

    Attributes:
        env: the dm_control environment, with its wrappers.
        unwrapped_env: the environment inside them, which has the `task` and the `physics`.
    """

    def __init__(
        self, name: str, env: Any, action_repeat: int, seed: int | None, episode_steps: int | None
    ) -> None:
        self.env = env
        self.unwrapped_env = unwrapped = list_layers(env)[-1]
        time_limit = getattr(unwrapped, "_time_limit", math.inf)  # Composer's is in seconds.
        step_limit = getattr(unwrapped, "_step_limit", time_limit / unwrapped.control_timestep())
        for step_count in list_step_counts(env)[::-1]:
            step_limit = convert_step_limit(step_limit, step_count)
        system = self._describe_system(action_repeat)
        super().__init__(name, system, seed, episode_steps, step_limit)
        if system.image_shapes:
            self.source_space = _describe_observation_space(env)

    def __getstate__(self) -> dict[str, Any]:
        register_reducers(self.env)
        return vars(self)

    def _describe_system(self, action_repeat: int) -> Spec:
        return describe_environment(self.env, action_repeat)

    def _read_observation(self, observation: Any) -> Any:
        if self.full_spec.image_shapes or not isinstance(observation, Mapping):
            return _remove_buffer_axes(observation)
        return flatten_dm_observation(observation)

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        # Composer keeps the generator in the environment, and the suite keeps it in the task.
        env = self.unwrapped_env
        generator = getattr(env, "random_state", getattr(env.task, "random", None))
        if seed is not None and generator is not None:
            generator.seed(seed)
        observation = self.env.reset().observation
        refresh_position_velocity(env.physics)
        return self._read_observation(observation)

    def _advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        from dm_control.rl.control import PhysicsError

        try:
            time_step = self.env.step(action)
        except PhysicsError as error:
            self._raise_divergence(error)
        terminated = time_step.last() and time_step.discount == 0
        truncated = time_step.last() and not terminated
        observation = self._read_observation(time_step.observation)
        return observation, float(time_step.reward), terminated, truncated

    def pose(self, **joints: Any) -> dict[str, float]:
        env = self.unwrapped_env
        if (
            not hasattr(env.task, "get_observation")
            or self.full_spec.image_shapes
            or self._has_observation_wrapper()
        ):
            raise InputError(
                "Composer's tasks, those with images of their own and those whose wrappers change "
                f"the observation take no joints as a goal. Name features of {self.name}."
            )
        observe = partial(compute_observation, env)
        values = compute_pose_observation(env.physics, observe, joints).tolist()
        return {
            name: value
            for name, value in zip(self.full_spec.observation_names, values, strict=True)
            if name in self.observation_names and not math.isnan(value)
        }

    def _has_observation_wrapper(self) -> bool:
        """Return whether the wrappers change the first observation of a copy of this task."""
        if self.env is self.unwrapped_env:
            return False
        (clone := copy_task(self)).reset(seed=0)
        env = clone.unwrapped_env
        expected = compute_observation(env, env.physics)
        return expected.shape != clone.state.shape or not np.allclose(clone.state, expected)

    def render(self) -> Any:
        return render_physics(self.unwrapped_env.physics)

    def _render_observation(self, height: int, width: int) -> Array:
        # Without shadows and reflections, a CPU renders five times as fast.
        flags = {"shadow": False, "reflection": False}
        physics = self.unwrapped_env.physics
        return render_physics(physics, height, width, render_flag_overrides=flags).copy()
