"""A MuJoCo XML file with a reward function as a task. Importing this module imports MuJoCo."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import mujoco
import numpy as np
import torch
from dm_control.mujoco import Physics
from dm_control.rl.control import Environment
from dm_control.suite import base

from mbrl.errors import InputError
from mbrl.objectives.terms import NO_REWARD
from mbrl.runtime.user_function import UserFunction
from mbrl.spaces import Array, Observation
from mbrl.spec import Spec, make_feature_names
from mbrl.tasks.dm_control_task import DmControlTask
from mbrl.tasks.periodic_joints import find_periodic_hinges
from mbrl.tasks.views import View
from mbrl.validation import require_count

DECISION_SECONDS, EPISODE_SECONDS = 0.02, 5.0
_INITIAL_POSITION_NOISE = 0.01
_HINGE, _SLIDE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
# The offset of the quaternion among a joint's positions. A free joint starts with a translation.
_QUATERNION_OFFSETS = {int(mujoco.mjtJoint.mjJNT_FREE): 3, int(mujoco.mjtJoint.mjJNT_BALL): 0}


class JointState(base.Task):  # type: ignore[misc]
    """A dm_control task that observes the full state and starts near the first keyframe, if any."""

    def initialize_episode(self, physics: Any) -> None:
        model = physics.model.ptr
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, physics.data.ptr, 0)
        indices = model.jnt_qposadr[np.isin(model.jnt_type, (_HINGE, _SLIDE))]
        physics.data.qpos[indices] += self.random.uniform(
            -_INITIAL_POSITION_NOISE, _INITIAL_POSITION_NOISE, len(indices)
        )

    def get_observation(self, physics: Any) -> dict[str, Array]:
        return {field: getattr(physics.data, field).copy() for field in ("qpos", "qvel", "act")}

    def get_reward(self, physics: Any) -> float:
        return 0.0  # MjcfTask applies the user's reward, once for each decision.


class MjcfTask(DmControlTask):
    """A MuJoCo file as a task, in which an environment step is one step of the physics.

    Attributes:
        reward_function: the user's `fn(state, action, next_state)`.
    """

    def __init__(
        self,
        path: Path,
        reward: UserFunction,
        seed: int | None,
        action_repeat: int | None,
        episode_steps: int | None,
    ) -> None:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        try:
            physics = Physics.from_xml_path(str(path))
        except ValueError as error:
            raise InputError(f"MuJoCo cannot read {path}: {error}") from None
        _require_limited_actuators(physics.model.ptr, path)
        if action_repeat is None:
            action_repeat = max(1, round(DECISION_SECONDS / physics.timestep()))
        require_count(action_repeat=action_repeat)
        if episode_steps is None:
            step_count = round(EPISODE_SECONDS / physics.timestep())
            episode_steps = math.ceil(step_count / action_repeat) * action_repeat
        env = Environment(physics, JointState())
        super().__init__(path.name, env, action_repeat, seed, episode_steps)
        self.reward_function = reward
        self.physics_hash = hashlib.sha256(physics.model.to_bytes()).hexdigest()[:16]

    def _describe_system(self, action_repeat: int) -> Spec:
        model = self.env.physics.model.ptr
        position_names = _list_joint_features(model, "", model.jnt_qposadr, model.nq)
        velocity_names = _list_joint_features(model, "_velocity", model.jnt_dofadr, model.nv)
        activation_names = make_feature_names("activation", model.na)
        return Spec(
            observation_names=position_names + velocity_names + activation_names,
            action_names=_list_action_names(model),
            action_low=tuple(model.actuator_ctrlrange[:, 0].tolist()),
            action_high=tuple(model.actuator_ctrlrange[:, 1].tolist()),
            angles=find_periodic_hinges(model),
            action_repeat=action_repeat,
            decision_seconds=model.opt.timestep * action_repeat,
            velocities=velocity_names,
            quaternions=tuple(
                position_names[offset + _QUATERNION_OFFSETS[kind]]
                for kind, offset in zip(model.jnt_type.tolist(), model.jnt_qposadr, strict=True)
                if kind in _QUATERNION_OFFSETS
            ),
        )

    def _with_view(self, view: View) -> Self:
        if view.spec != self.full_spec and self.reward_function is not NO_REWARD.fn:
            raise InputError(
                f"The reward of {self.name} is a function of all its features, so none can be "
                "hidden. Explore it with no reward, or wrap it as a Gymnasium environment."
            )
        return super()._with_view(view)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        previous_state = self.state
        observation, _, terminated, truncated, info = super().step(action)
        transition = (previous_state, action, self.state)
        rows = (torch.tensor(np.asarray(x)[None], dtype=torch.float32) for x in transition)
        context = _convert_context(self.context or {})
        with torch.no_grad():
            reward = self.reward_function((1,), *rows, context=context).item()
        self._require_finite(reward)
        return observation, reward, terminated, truncated, info


def _convert_context(value: Any) -> Any:
    """Convert a nested dict of numbers and arrays to tensors [1, ...], with floats as float32."""
    if isinstance(value, Mapping):
        return {key: _convert_context(child) for key, child in value.items()}
    tensor = torch.tensor(np.asarray(value)[None])
    return tensor.float() if tensor.is_floating_point() else tensor


def _list_action_names(model: Any) -> tuple[str, ...]:
    return tuple(
        name
        for index, input_count in enumerate(model.actuator_ctrlnum)
        for name in make_feature_names(
            model.actuator(index).name or f"actuator{index}", input_count
        )
    )


def _list_joint_features(model: Any, suffix: str, offsets: Array, size: int) -> tuple[str, ...]:
    """Name the `size` values of `qpos` or `qvel`, in which each joint starts at its offset."""
    return tuple(
        name
        for index, count in enumerate(np.diff(offsets, append=size))
        for name in make_feature_names((model.joint(index).name or f"joint{index}") + suffix, count)
    )


def _require_limited_actuators(model: Any, path: Path) -> None:
    if not model.nu:
        raise InputError(f"{path} has no actuators, so there is nothing to control.")
    for name, is_limited in zip(_list_action_names(model), model.actuator_ctrllimited, strict=True):
        if not is_limited:
            raise InputError(
                f'The actuator {name} in {path} needs limits: ctrlrange="LOW HIGH", or a range '
                "for each of its inputs, such as velrange."
            )
