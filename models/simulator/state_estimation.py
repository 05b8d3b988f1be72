"""Recovery of the physics state from an observation that is not the live environment's."""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from mbrl.spaces import Array
from mbrl.tasks.dm_control_task import compute_observation
from mbrl.tasks.layers import get_own_attributes
from mbrl.tasks.mjcf_task import JointState
from mbrl.tasks.physics_state import get_physics_state, set_physics_state

_START_COUNT, _MAX_ITERATION_COUNT = 6, 30
_DIFFERENCE_STEP = 1e-6
_MIN_SINGULAR_VALUE = 1e-4
_RESIDUAL_TOLERANCE, _SOLUTION_TOLERANCE = 1e-5, 1e-3


class StateEstimator:
    """Inverts the observation function of dm_control's `env`, which it reads and never writes.

    A solution is an offset [2 x nv + na] of the positions, velocities and activations from the live
    state. The time, the controls and the model remain the live ones.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.model = env, env.physics.model.ptr
        self.physics = env.physics.copy(share_model=True)

    def estimate_state(self, observation: Array, live_state: Array) -> Array | None:
        """Return the integration state that has `observation` [S], or None if it is not unique."""
        model, data = self.model, self.physics.data.ptr
        vars(self.physics).update(get_own_attributes(self.env.physics))
        self._live_state = live_state
        if type(self.env.task) is JointState:
            set_physics_state(model, data, live_state)
            parts = np.split(observation, [model.nq, model.nq + model.nv])
            data.qpos[:], data.qvel[:], data.act[:] = parts
        elif (offset := self._find_unique_offset(observation)) is None:
            return None
        else:
            self._set_offset(offset)
        data.qacc_warmstart[:] = 0
        return get_physics_state(model, data)

    def _find_unique_offset(self, observation: Array) -> Array | None:
        solutions = self._iterate_solutions(observation)
        if (offset := next(solutions, None)) is None:
            return None
        # The suite observes an angle as itself or as a sine and a cosine. Another task may observe
        # it ambiguously, which shows as a second solution with other poses.
        if not type(self.env.task).__module__.startswith("dm_control.suite."):
            expected = self._compute_poses(offset)
            for other in solutions:
                if not np.allclose(self._compute_poses(other), expected, atol=_SOLUTION_TOLERANCE):
                    return None
        return offset

    def _iterate_solutions(self, observation: Array) -> Iterator[Array]:
        """Run Gauss-Newton from the live state, and then from random positions."""
        rng, nv = np.random.default_rng(0), self.model.nv
        tolerance = _RESIDUAL_TOLERANCE * (1 + np.abs(observation))
        for start_index in range(_START_COUNT):
            offset = np.zeros(2 * nv + self.model.na)
            if start_index:
                offset[:nv] = rng.uniform(-np.pi, np.pi, nv)
            for _ in range(_MAX_ITERATION_COUNT):
                residual = observation - (predicted := self._compute_observation(offset))
                steps = offset + _DIFFERENCE_STEP * np.eye(len(offset))
                differences = np.array([self._compute_observation(x) - predicted for x in steps])
                if not np.isfinite(differences).all():
                    break
                update, _, _, singular_values = np.linalg.lstsq(
                    differences.T / _DIFFERENCE_STEP, residual
                )
                if (singular_values > _MIN_SINGULAR_VALUE).sum() < len(offset):
                    return  # The observation does not depend on some part of the state.
                offset = offset + update
                if np.abs(update).max() < _RESIDUAL_TOLERANCE:
                    break
            for candidate in (self._wrap_limited_hinges(offset), offset):
                if (np.abs(observation - self._compute_observation(candidate)) <= tolerance).all():
                    yield candidate
                    break

    def _wrap_limited_hinges(self, offset: Array) -> Array:
        """Move each limited hinge by whole turns towards the middle of its range."""
        model, wrapped = self.model, offset.copy()
        is_hinge = model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)
        joints = np.flatnonzero(is_hinge & model.jnt_limited.astype(bool))
        self._set_offset(offset)
        angles = self.physics.data.qpos[model.jnt_qposadr[joints]] - model.jnt_range[joints].mean(1)
        wrapped[model.jnt_dofadr[joints]] -= 2 * np.pi * np.round(angles / (2 * np.pi))
        return wrapped

    def _set_offset(self, offset: Array) -> None:
        model, data = self.model, self.physics.data.ptr
        set_physics_state(model, data, self._live_state)
        mujoco.mj_integratePos(model, data.qpos, offset[: model.nv], 1.0)
        data.qvel += offset[model.nv : 2 * model.nv]
        data.act += offset[2 * model.nv :]
        mujoco.mj_forward(model, data)

    def _compute_observation(self, offset: Array) -> Array:
        self._set_offset(offset)
        return compute_observation(self.env, self.physics)

    def _compute_poses(self, offset: Array) -> Array:
        self._set_offset(offset)
        data = self.physics.data
        return np.concatenate([data.xpos, data.xmat, data.qvel, data.act], axis=None)
