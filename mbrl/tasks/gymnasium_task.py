"""The adapter for Gymnasium environments."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from mbrl.errors import InputError
from mbrl.spaces import find_nested_value, list_nested_spaces
from mbrl.spec import Spec
from mbrl.tasks.base import DEFAULT_FRAME_RATE, Task
from mbrl.tasks.copying import register_reducers
from mbrl.tasks.gymnasium_wrappers import (
    compute_timing,
    convert_goal,
    get_action_space,
    list_wrappers,
    replace_action_space,
)
from mbrl.tasks.layers import is_mujoco_environment
from mbrl.tasks.legacy_gym import (
    GymAdapter,
    convert_step_result,
    has_legacy_reset,
    render_array,
    reset_environment,
)
from mbrl.tasks.rendering import choose_backend, translate_render_errors
from mbrl.validation import require_count

_GOAL_KEYS = {"achieved_goal", "desired_goal"}


def make_env(identifier: str, episode_steps: int | None) -> gymnasium.Env[Any, Any]:
    """Make the registered environment `[MODULE:]ID`, with `episode_steps` as its time limit."""
    if episode_steps is not None:
        require_count(episode_steps=episode_steps)
        episode_steps = int(episode_steps)  # Gymnasium refuses NumPy's integers.
    choose_backend()
    try:
        return gymnasium.make(identifier, max_episode_steps=episode_steps)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {identifier!r}: {error}") from error


class GymnasiumTask(Task):
    """A Gymnasium environment as a task.

    Attributes:
        env: the Gymnasium environment.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        seed: int | None,
        action_repeat: int,
        episode_steps: int | None,
    ) -> None:
        unwrapped = env.env if isinstance(env, GymAdapter) else env.unwrapped
        name = f"gym:{env.spec.id}" if env.spec else type(unwrapped).__name__
        if env is not env.unwrapped and has_legacy_reset(unwrapped):
            raise InputError(
                f"{name} has the old Gym API, whose reset takes no seed, and Gymnasium's wrappers "
                "do not support that. Pass the environment without wrappers."
            )
        action_space = get_action_space(env)
        try:
            system = Spec.from_spaces(env.observation_space, action_space)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        step_seconds, step_limit, wrapper_repeat = compute_timing(env)
        decision_seconds = step_seconds * action_repeat if step_seconds else None
        system = replace(
            system,
            action_repeat=action_repeat,
            decision_seconds=decision_seconds,
            wrapper_repeat=wrapper_repeat,
        )
        if isinstance(env, GymAdapter):
            step_limit = env.max_episode_steps or step_limit
        if episode_steps is None and env.spec:
            episode_steps = env.spec.max_episode_steps
        super().__init__(name, system, seed, episode_steps, step_limit)
        if not decision_seconds:
            frame_rate = env.metadata.get("render_fps") or DEFAULT_FRAME_RATE
            self.metadata["render_fps"] = frame_rate / action_repeat
        if system.action_categories:
            self.action_space = copy.deepcopy(env.action_space)
            self.action_space.seed(seed)
        self.env, self.source_space = env, env.observation_space
        self._source_action_space: Any = action_space
        self._leaf_spaces = list_nested_spaces(env.observation_space)
        self._has_only_arrays = all(x.shape is not None for x in self._leaf_spaces.values())
        self._global_rng_state: Any = None
        self._inner_action_space = env.unwrapped.action_space

    def __getstate__(self) -> dict[str, Any]:
        register_reducers(self.env)
        # `EzPickle` copies an environment by constructing it again, which loses edits.
        unwrapped = self.env.unwrapped
        attributes = {
            name: value
            for name, value in (vars(unwrapped) if isinstance(unwrapped, EzPickle) else {}).items()
            if isinstance(value, int | float | str | np.generic)
        }
        return {**vars(self), "_unwrapped_attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = state.pop("_unwrapped_attributes")
        vars(self).update(state)
        vars(self.env.unwrapped).update(attributes)

    def _read_observation(self, observation: Any) -> Any:
        """Update `goal`, and let Gymnasium encode leaves that are not arrays, such as `Text`."""
        if isinstance(observation, dict) and observation.keys() >= _GOAL_KEYS:
            self.goal = {"achieved_goal": np.ravel(observation["desired_goal"]).copy()}
        if self._has_only_arrays:
            return observation
        nest = observation if isinstance(observation, Mapping) else {"observation": observation}
        values = {path: find_nested_value(nest, path) for path in self._leaf_spaces}
        return values | {
            path: gymnasium.spaces.flatten(space, values[path])
            for path, space in self._leaf_spaces.items()
            if space.shape is None
        }

    @contextlib.contextmanager
    def _fork_global_rng(self) -> Iterator[None]:
        """Give the environment a private state of NumPy's global generator, which OGBench uses."""
        if self._global_rng_state is None:
            yield
            return
        caller_state = np.random.get_state()  # noqa: NPY002
        np.random.set_state(self._global_rng_state)  # noqa: NPY002
        try:
            yield
        finally:
            self._global_rng_state = np.random.get_state()  # noqa: NPY002
            np.random.set_state(caller_state)  # noqa: NPY002

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        unwrapped = self.env.unwrapped
        if seed is not None:
            self._global_rng_state = np.random.RandomState(np.random.MT19937(seed)).get_state()
            self._inner_action_space.seed(seed)
            for layer in (unwrapped, *list_wrappers(self.env)):
                layer.action_space.seed(seed)
        with self._fork_global_rng(), contextlib.ExitStack() as stack:
            if unwrapped.action_space is not unwrapped.action_space:  # OGBench samples from it.
                stack.enter_context(replace_action_space(unwrapped, self._inner_action_space))
            observation, info = reset_environment(self.env, seed, options)
        self.goal, self.success = convert_goal(self.env, info.get("goal")), None
        return self._read_observation(observation)

    def _advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        space = self._source_action_space
        action = action.astype(space.dtype)
        if not self.system.action_categories:
            action = action.reshape(space.shape).clip(space.low, space.high)
        with self._fork_global_rng():
            result: Any = self.env.step(action)
        if len(result) != 5:
            result = convert_step_result(result)
        observation, reward, terminated, truncated, info = result
        if is_mujoco_environment(self.env.unwrapped):
            self._require_stable_physics()
        success = info.get("success", info.get("is_success"))
        self.success = bool(success) if success is not None and np.size(success) == 1 else None
        observation = self._read_observation(observation)
        return observation, np.asarray(reward, float).item(), bool(terminated), bool(truncated)

    def _require_stable_physics(self) -> None:
        """Detect divergence, after which MuJoCo only warns and resets to a plausible state."""
        import mujoco

        unwrapped: Any = self.env.unwrapped
        for kind in ("mjWARN_BADQPOS", "mjWARN_BADQVEL", "mjWARN_BADQACC"):
            if (warning := unwrapped.data.warning[getattr(mujoco.mjtWarning, kind)]).number:
                warning.number = 0  # Not every environment's reset clears it.
                self._raise_divergence(f"MuJoCo raised {kind}.")

    def render(self) -> Any:
        unwrapped, modes = self.env.unwrapped, self.env.metadata.get("render_modes", ())
        if "rgb_array" in modes:
            # The mode is set only now, because some environments render at every step once it is.
            unwrapped.render_mode = "rgb_array"
        elif (frame := self._get_camera_frame()) is not None:
            return frame
        elif modes or type(unwrapped).render is gymnasium.Env.render:
            raise InputError(f"{self.name} cannot render: it has no render mode rgb_array.")
        try:
            with (
                translate_render_errors()
                if is_mujoco_environment(self.env.unwrapped)
                else contextlib.nullcontext()
            ):
                frame = render_array(unwrapped)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"{self.name} cannot render: {error}") from error
        if np.ndim(frame) != 3:
            raise InputError(
                f"{self.name} cannot render: its render() must return an rgb_array "
                f"[height, width, 3], not {type(frame).__name__} {list(np.shape(frame))}."
            )
        return frame

    def _get_camera_frame(self) -> Any:
        """Return the first observed grey or RGB image as the frame of a video, or None."""
        for name, shape in self.full_spec.image_shapes.items():
            if shape[2] in (1, 3):
                image = self.images.get(name, np.zeros(shape, np.uint8))  # Black before a reset.
                return np.repeat(image, 3 // shape[2], axis=2)
        return None

    def close(self) -> None:
        self.env.close()
