"""The base class of tasks: named observations, an action repeat and a time limit."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from mbrl.errors import InputError
from mbrl.observations import convert_observation
from mbrl.spaces import PIXELS_KEY, VECTOR_KEY, Array, Observation, assemble_observation
from mbrl.spec import Spec
from mbrl.tasks.views import (
    FeatureNames,
    View,
    build_observation_space,
    build_view,
    remove_images,
    resize_image,
    restore_view,
)
from mbrl.validation import require_count

DEFAULT_EPISODE_STEPS = 1000
DEFAULT_FRAME_RATE = 30


class Task(gymnasium.Env[Observation, Any]):
    """A Gymnasium environment whose `step` is one decision, with the rewards of its repeats summed.

    `make_task` builds one from a name, a file or an environment. To connect another simulator,
    subclass it, call this constructor, and implement `_begin`, `_advance` and, for videos and
    `pixels`, `render`.

    Args:
        name: the name that messages, reports and run directories show.
        system: the spec of what `_begin` and `_advance` return and take. It needs action bounds or
            discrete actions, and holds the action repeat.
        seed: the seed of `action_space`, and of the first `reset` that is given none.
        episode_steps: the number of environment steps after which an episode is truncated. By
            default it is `max_episode_steps` or, if that is infinite, 1,000.
        max_episode_steps: the environment's own time limit, which `episode_steps` cannot exceed.

    Attributes:
        system: the spec of what the task observes. (Gymnasium uses the name `spec`.)
        full_spec: the spec of all the environment's features and images, observed or not.
        state_spec: the spec of `state`, which is `full_spec` without its images.
        state: the current values [S] of all features; one zero if there are only images.
        images: the environment's own current images, by name.
        source_space: the Gymnasium space that `full_spec` was built from, if there is one.
        goal: the environment's own goal in this episode, as `MPC.act` takes it, or None.
        success: whether the environment reported success at its last step; None if it reports none.
        first_success: the number of environment steps until this episode's first success, or None.
        physics_hash: a content hash of physics that a user can edit without changing the name.
        context: numbers or arrays by name, for a MuJoCo file's reward function that takes them.
        on_step: a callback that runs after each environment step, for example to record a frame.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode: str | None = "rgb_array"
    source_space: spaces.Space[Any] | None = None
    physics_hash: str | None = None
    context: Mapping[str, Any] | None = None
    goal: Any = None
    success: bool | None = None
    first_success: int | None = None

    def __init__(
        self,
        name: str,
        system: Spec,
        seed: int | None = None,
        episode_steps: int | None = None,
        max_episode_steps: float = math.inf,
    ) -> None:
        if episode_steps is None:
            has_limit = max_episode_steps < math.inf
            episode_steps = math.ceil(max_episode_steps) if has_limit else DEFAULT_EPISODE_STEPS
        require_count(episode_steps=episode_steps)
        self.name, self.episode_steps = name, math.ceil(min(episode_steps, max_episode_steps))
        self.full_spec, self.state_spec = system, remove_images(system)
        self.state = np.zeros(system.observation_dim)
        self.images: dict[str, Array] = {}
        self._set_view(View(system, image_sources={key: key for key in system.image_shapes}))
        frame_seconds = system.decision_seconds or 1 / DEFAULT_FRAME_RATE
        self.metadata = {**self.metadata, "render_fps": 1 / frame_seconds}
        self.action_space = _build_action_space(name, system, seed)
        self.on_step: Callable[[], None] | None = None
        self._first_seed = seed
        self._remaining_steps = self._elapsed_steps = 0

    @property
    def observation_names(self) -> tuple[str, ...]:
        """The names of the observed features."""
        return self.system.observation_names

    @property
    def action_repeat(self) -> int:
        """The number of environment steps in one decision."""
        return self.system.action_repeat

    @property
    def feature_indices(self) -> list[int]:
        """The indices in `state` of the features that the observation vector holds.

        Indices from `len(state)` on are pixels, which a run of format version 1 has in its vector.
        """
        indices = self._view.feature_indices
        return list(range(len(self.state))) if indices is None else indices

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Reset the environment. `self.np_random` is already seeded.

        Args:
            seed: the episode's seed, or None to continue the random sequence.
            options: the argument of `reset`.

        Returns:
            The first observation: a vector [S], an image, or a dict with the groups and images
            that `system` names.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement _begin(seed, options).")

    def _advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        """Take one environment step. `step` handles the action repeat and the time limit.

        Args:
            action: a float64 vector [A] or, for discrete actions, the environment's integers.

        Returns:
            The observation as for `_begin`, the reward, whether the task terminated, and whether
            the environment truncated the episode.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement _advance(action).")

    def render(self) -> Any:
        """Render the current state as a uint8 image [height, width, 3]."""
        raise NotImplementedError(f"{type(self).__name__} must implement render() for images.")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: the episode's seed. The first episode's default is the seed of the task.
            options: passed on to the environment.

        Returns:
            The first observation, and an empty dict.
        """
        seed, self._first_seed = self._first_seed if seed is None else seed, None
        super().reset(seed=seed)
        self._remaining_steps, self._elapsed_steps = self.episode_steps, 0
        self.first_success = None
        self._store_observation(self._begin(seed, options))
        self._require_finite()
        return self.get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply `action` for `action_repeat` environment steps, or until the episode ends.

        Args:
            action: a vector [A] or, for discrete actions, the environment's own integers.

        Returns:
            The observation, the sum of the rewards, `terminated`, `truncated` and `info`.
            `info["steps"]` is the number of environment steps that were taken. If the environment
            reports success, `info["success"]` is whether any of these steps was one.
        """
        if not self._remaining_steps:
            raise InputError("No episode is running. Call reset() first.")
        action = self._read_action(action)
        total_reward, step_count, is_done, has_succeeded = 0.0, 0, False, False
        while step_count < self.action_repeat and not is_done:
            observation, reward, terminated, truncated = self._advance(action)
            total_reward += reward
            step_count += 1
            self._remaining_steps -= 1
            self._elapsed_steps += 1
            truncated = truncated or not self._remaining_steps
            is_done = terminated or truncated
            self._store_observation(observation)
            self._require_finite(reward)
            if self.success:
                has_succeeded = True
                self.first_success = self.first_success or self._elapsed_steps
            if self.on_step:
                self.on_step()
        if is_done:
            self._remaining_steps = 0
        info = {"steps": step_count}
        if self.success is not None:
            info["success"] = has_succeeded
        return self.get_observation(), total_reward, terminated, truncated, info

    def limit_steps(self, steps: int) -> None:
        """Truncate the running episode after at most `steps` more environment steps."""
        self._remaining_steps = min(self._remaining_steps, steps)

    def pose(self, **joints: Any) -> dict[str, float]:
        """Convert joint positions to a goal.

        Args:
            joints: the position of each joint, by name.

        Returns:
            The values of the observed features that these joints alone determine, by name.
        """
        raise InputError(
            "Only dm_control tasks and MuJoCo files take joints as a goal. "
            f"Name observation features of {self.name}."
        )

    def get_observation(self) -> Observation:
        """Return the observation of the current state, as `reset` and `step` do."""
        view, vector = self._view, self.state
        if view.flattens_images:
            vector = np.concatenate([vector, *(image.ravel() for image in self.images.values())])
        if view.feature_indices is not None:
            vector = vector[view.feature_indices]
        if not view.image_sources:
            return vector
        images = {}
        for name, (height, width, _) in view.spec.image_shapes.items():
            if (source := view.image_sources[name]) is None:
                images[name] = self._render_observation(height, width)
            else:
                images[name] = resize_image(self.images[source], height, width)
        return assemble_observation(images, vector if view.spec.has_vector else None)

    def with_observation(
        self, hide: FeatureNames = None, pixels: bool | int = False, observe: FeatureNames = None
    ) -> Self:
        """Return a task that shares this environment and observes it differently.

        Args:
            hide, pixels, observe: as for `make_task`. By default everything is observed.
        """
        return self._with_view(build_view(self.full_spec, hide, pixels, observe))

    def with_observation_of(self, spec: Spec | None) -> Self:
        """Return a task that shares this environment and observes it as a model of `spec` does.

        Args:
            spec: the model's system. If it is None or does not fit the environment, this task is
                returned, and `spec.require_match` names the difference.
        """
        view = restore_view(self.full_spec, self.source_space, spec) if spec else None
        return self._with_view(view) if view else self

    def _with_view(self, view: View) -> Self:
        if view == self._view:
            return self
        task = object.__new__(type(self))  # copy.copy would run the subclass's pickling hooks.
        vars(task).update(vars(self))
        task._set_view(view)
        return task

    def _set_view(self, view: View) -> None:
        self._view, self.system = view, view.spec
        self.observation_space = build_observation_space(view.spec)

    def _render_observation(self, height: int, width: int) -> Array:
        """Render the image [height, width, 3] that a task with `pixels` observes."""
        return resize_image(np.array(self.render())[..., :3], height, width)

    def _store_observation(self, observation: Any) -> None:
        """Copy `observation` to `state` and `images`. The environment may reuse its arrays."""
        spec = self.full_spec
        vector = convert_observation(observation, spec)
        if spec.image or spec.images:
            parts = vector if spec.images else {PIXELS_KEY: vector}
            self.images = {name: parts[name].copy() for name in spec.image_shapes}
            vector = parts.get(VECTOR_KEY, self.state)
        self.state = np.array(vector, np.float64).ravel()
        if len(self.state) != len(spec.observation_names):
            self._raise_episode_error(
                f"{self.name} must observe {spec.observation_dim} features, "
                f"but returned {len(self.state)} at step {self._elapsed_steps}."
            )

    def _read_action(self, action: Any) -> Any:
        if categories := self.system.action_categories:
            if np.size(action) != len(categories.counts):
                raise InputError(
                    f"The action of {self.name} must be in {self.action_space}, not {action!r}."
                )
            integers = np.reshape(action, categories.shape)
            categories.encode(integers, f"action of {self.name}")  # Validates the values.
            return integers.astype(np.int64)[()]
        action = np.asarray(action, np.float64)
        if action.shape != self.action_space.shape or not np.isfinite(action).all():
            raise InputError(
                f"The action of {self.name} must be {self.system.action_dim} finite numbers, "
                f"not {action!r}."
            )
        return action

    def _raise_episode_error(self, message: str) -> NoReturn:
        self._remaining_steps = 0  # Further steps would not be the system's behaviour.
        raise InputError(message) from None

    def _raise_divergence(self, cause: object) -> NoReturn:
        self._raise_episode_error(
            f"The physics of {self.name} diverged. Lower its time step or its gains. {cause}"
        )

    def _require_finite(self, reward: float = 0.0) -> None:
        is_finite = np.isfinite(self.state)
        if not is_finite.all():
            index = is_finite.argmin()
            value = f"{self.state[index]} as {self.full_spec.observation_names[index]}"
        elif not math.isfinite(reward):
            value = f"the reward {reward}"
        else:
            return
        self._raise_episode_error(
            f"{self.name} gave {value} at step {self._elapsed_steps}. It must be finite."
        )


def _build_action_space(name: str, spec: Spec, seed: int | None) -> spaces.Space[Any]:
    if categories := spec.action_categories:
        if not categories.shape:
            return spaces.Discrete(categories.size, seed=seed, start=categories.offsets[0])
        counts = np.reshape(categories.counts, categories.shape)
        offsets = np.reshape(categories.offsets, categories.shape)
        return spaces.MultiDiscrete(counts, seed=seed, start=offsets)
    if spec.action_bounds is None:
        raise InputError(
            f"{name} has unbounded actions. Give its action space or its Spec finite bounds."
        )
    low, high = (bound.astype(np.float32) for bound in spec.action_bounds)
    return spaces.Box(low, high, seed=seed)
