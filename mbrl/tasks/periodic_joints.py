"""Detection of the hinges in which a MuJoCo model's dynamics are periodic."""

import copy
from typing import Any

import mujoco
import numpy as np

from mbrl.spaces import Array

# Many turns reach the limit of a tendon, and both directions leave the range of a clamped force.
_TURN_COUNTS = (1, -1, 100, -100)
_TOLERANCE = 1e-8


def find_periodic_hinges(model: Any) -> tuple[int, ...]:
    """Find the indices in `qpos` of the unlimited hinges whose whole turns change no force.

    A position servo, a spring, a fixed tendon and an equality are linear in `qpos`, so a hinge
    under one of them is not an angle.
    """
    is_hinge = model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)
    indices = model.jnt_qposadr[is_hinge & ~model.jnt_limited.astype(bool)].tolist()
    if not indices:
        return ()
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    position = model.qpos0 + rng.uniform(-0.1, 0.1, model.nq)
    data.qvel[:], data.act[:] = rng.uniform(0.1, 1, model.nv), rng.uniform(0.1, 0.2, model.na)
    low, high = model.actuator_ctrlrange.T
    data.ctrl[:] = low + 0.6 * (high - low)

    def compute_forces(index: int, turn_count: int) -> Array:
        data.qpos[:] = position
        data.qpos[index] += 2 * np.pi * turn_count
        mujoco.mj_forward(model, data)
        return np.concatenate([data.qfrc_smooth, data.act_dot, data.efc_pos])

    expected = compute_forces(0, 0)
    return tuple(
        index
        for index in indices
        if all(
            actual.shape == expected.shape and np.allclose(actual, expected, _TOLERANCE, _TOLERANCE)
            for actual in (compute_forces(index, turn_count) for turn_count in _TURN_COUNTS)
        )
    )
