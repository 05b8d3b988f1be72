"""The true physics as a `Model`. MuJoCo is imported only when a `Simulator` is built."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl.angles import encode_angles
from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, State, Step, Trajectory
from mbrl.spaces import Array
from mbrl.spec import Spec

# Several times the rounding error of float32.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-6, 1e-7
_CACHED_ATTRIBUTES = ("_backend", "_step_backend", "_estimator")


class Simulator(Model):
    """Plans on the state and the model that a live environment has at each `act`, changing neither.

    If `act` is given another observation than the environment's, it plans from the state that has
    that observation, and raises `InputError` if the observation does not determine one.

    Args:
        env: a dm_control environment, or the task that `make_task` builds from one or from a
            MuJoCo file. Of the wrappers that change a step, only `action_scale` is supported.
        action_repeat: the number of environment steps in one decision. By default it is the
            task's, and 1 for a dm_control environment.
    """

    spec: Spec
    follows_environment = True
    provides = frozenset({"rewards"})

    def __init__(self, env: Any, action_repeat: int | None = None) -> None:
        from mbrl.models.simulator import compatibility
        from mbrl.tasks import Task, dm_control_task, layers

        task = getattr(env, "unwrapped", env)
        self.reward = getattr(task, "reward_function", None)
        self._wrapped_env = task.env if isinstance(task, dm_control_task.DmControlTask) else env
        name = task.name if isinstance(task, Task) else type(task).__name__
        compatibility.require_standard_physics(self._wrapped_env, name)
        compatibility.require_passive_wrappers(env)
        self.env = layers.list_layers(self._wrapped_env)[-1]
        if isinstance(task, Task):
            self.spec = task.full_spec
            if action_repeat not in (None, task.action_repeat):
                raise InputError(
                    f"{task.name} has an action repeat of {task.action_repeat}, "
                    f"not {action_repeat}. Pass action_repeat to make_task."
                )
        else:
            self.spec = dm_control_task.describe_environment(
                env, 1 if action_repeat is None else action_repeat
            )
        if self.spec.image_shapes:
            raise InputError(
                "The simulator predicts only vectors, but the environment observes the images "
                f"{', '.join(self.spec.image_shapes)}. Remove them, and use make_task(pixels=)."
            )
        if self._backend.can_terminate:
            self.provides = self.provides | {"terminations"}

    def __getstate__(self) -> dict[str, Any]:
        from mbrl.tasks.copying import register_reducers

        register_reducers(self._wrapped_env)
        return {key: value for key, value in vars(self).items() if key not in _CACHED_ATTRIBUTES}

    @property
    def batched(self) -> bool:
        """Whether rewards and observations are computed for all plans at once."""
        return bool(self._backend.is_batched)

    def simulate(self, plans: Array) -> tuple[Array, Array]:
        """Simulate action sequences from the environment's current state, in float64.

        Args:
            plans: N sequences of H actions [N, H, A].

        Returns:
            The observations [N, H, S] after each action, and the rewards [N, H].
        """
        from mbrl.tasks.dm_control_task import compute_observation

        observation = torch.from_numpy(compute_observation(self.env, self.env.physics))
        actions = torch.tensor(plans, dtype=torch.float64).transpose(0, 1)[:, None]
        trajectory = self.rollout(self.start(observation[None]), actions, None)
        assert trajectory.rewards is not None
        observations, rewards = trajectory.observations[1:, 0, 0], trajectory.rewards[:, 0, 0]
        return observations.transpose(0, 1).numpy(), rewards.T.numpy()

    def start(self, observation: Tensor) -> State:
        from mbrl.tasks.dm_control_task import compute_observation
        from mbrl.tasks.physics_state import get_physics_state

        if observation.shape[0] != 1:
            raise InputError(
                "A Simulator follows one live environment. "
                f"Pass one observation, not {observation.shape[0]}."
            )
        self._discard_stale_caches()
        physics, actual = self.env.physics, observation[0].numpy(force=True).astype(np.float64)
        physics_state = get_physics_state(physics.model.ptr, physics.data.ptr)
        expected = compute_observation(self.env, physics)
        errors = np.abs(actual - expected) - _RELATIVE_TOLERANCE * np.abs(expected)
        if not errors.max() <= _ABSOLUTE_TOLERANCE:
            physics_state = self._estimator.estimate_state(actual, physics_state)
        if physics_state is None:
            index = errors.argmax()
            raise InputError(
                f"The observation has {self.spec.observation_names[index]}={actual[index]:.7g}, "
                f"but the simulator's environment has {expected[index]:.7g}, and the observation "
                "does not determine a state of its physics. Pass the environment's latest "
                "observation, or set the state of its physics first."
            )
        return observation, torch.from_numpy(physics_state[None])

    def features(self, state: State) -> Tensor:
        return encode_angles(state[0], self.spec.angles)

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        observation, physics_state = state[:2]
        result = self._simulate_plans(self._step_backend, physics_state, action[:, None])
        next_observation, reward, terminated = (
            torch.from_numpy(part[:, 0]).to(observation) for part in result[:3]
        )
        if self.reward is not None:
            transition = (x.float() for x in (observation, action, next_observation))
            context = state[2] if len(state) > 2 else None
            reward = self.reward((len(action),), *transition, context=context)
        next_state = (next_observation, torch.from_numpy(result.final_states), *state[2:])
        is_terminated = terminated.bool() if self._step_backend.can_terminate else None
        return Step(next_state, next_observation, reward, is_terminated)

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        if self.reward is None or not self.reward.reads_context:
            return state
        return *state[:2], dict(context)

    def rollout(self, state: State, actions: Tensor, noise: Any) -> Trajectory:
        self._discard_stale_caches()
        observation, physics_state = state[:2]
        plans = actions[:, 0].transpose(0, 1)
        observations, rewards, terminations = (
            torch.from_numpy(part).transpose(0, 1).to(actions)[:, None, None]
            for part in self._simulate_plans(self._backend, physics_state, plans)[:3]
        )
        observations = torch.cat([observation.expand_as(observations[:1]), observations])
        if self.reward is not None:
            states, context = observations.float(), state[2] if len(state) > 2 else None
            rewards = self.reward.apply_to_rows(
                states[:-1], actions[:, None].float(), states[1:], context=context
            )
        is_terminated = terminations.bool() if self._backend.can_terminate else None
        return Trajectory(observations, actions[:, None], rewards, is_terminated)

    def tuned(self, tuning: InferenceOptions) -> Simulator:
        clone = copy.copy(self)
        clone._backend = clone._build_backend()  # A backend is not thread-safe.
        return clone

    def gains_from_compiling(self, plans: int) -> bool:
        return False

    def _simulate_plans(self, backend: Any, physics_state: Tensor, plans: Tensor) -> Any:
        """Simulate `plans` [N, H, A] from `physics_state` [1, X] or [N, X]."""
        controls = plans.numpy(force=True)
        if self._wrapped_env is not self.env:
            from mbrl.models.simulator.compatibility import list_action_transforms

            for transform in list_action_transforms(self._wrapped_env):
                controls = transform(controls)
        return backend.simulate_plans(physics_state.numpy(force=True), controls)

    def _discard_stale_caches(self) -> None:
        if self._backend.model is not self.env.physics.model.ptr:  # The physics was reloaded.
            for name in _CACHED_ATTRIBUTES:
                vars(self).pop(name, None)

    def _build_backend(self) -> Any:
        from mbrl.models.simulator.backends import build_backend

        return build_backend(self.env, self.spec.action_repeat, torch.get_num_threads())

    @cached_property
    def _backend(self) -> Any:
        return self._build_backend()

    @cached_property
    def _step_backend(self) -> Any:
        from mbrl.models.simulator.backends import PerStepBackend

        return PerStepBackend(self.env, self.spec.action_repeat, torch.get_num_threads())

    @cached_property
    def _estimator(self) -> Any:
        from mbrl.models.simulator.state_estimation import StateEstimator

        return StateEstimator(self.env)
