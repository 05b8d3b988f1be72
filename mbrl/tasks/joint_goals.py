"""Conversion of joint positions to the observation features that they determine."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mbrl.errors import InputError
from mbrl.inputs import read_vectors
from mbrl.spaces import Array
from mbrl.validation import require_choice

_SAMPLE_COUNT = 4
_TOLERANCE = 1e-9


def list_joint_names(physics: Any) -> list[str]:
    """List the joints of dm_control's `physics` that have a name."""
    names = (physics.model.id2name(index, "joint") for index in range(physics.model.njnt))
    return [name for name in names if name]


def compute_pose_observation(
    physics: Any, observe: Callable[[Any], Array], joints: Mapping[str, Any]
) -> Array:
    """Compute the observation with `joints` at the specified positions.

    A feature is determined if it varies over random states, but not once `joints` are fixed.

    Args:
        physics: dm_control's physics, which is not modified.
        observe: the function from physics to an observation [S].
        joints: the position of each joint, by name.

    Returns:
        The observation [S], with NaN in each feature that `joints` alone do not determine.
    """
    physics, rng = physics.copy(share_model=True), np.random.default_rng(0)
    for name in joints:
        require_choice("joint", name, list_joint_names(physics))

    def sample_observation(fixed_joints: Mapping[str, Any]) -> Array:
        physics.data.qpos[:] = physics.model.qpos0 + rng.normal(0, 0.5, physics.model.nq)
        physics.data.qvel[:] = rng.normal(0, 1, physics.model.nv)
        for name, value in fixed_joints.items():
            qpos = physics.named.data.qpos[name]
            position = read_vectors(f"joint {name}", np.array(value, object).ravel())
            if len(position) != qpos.size:
                raise InputError(f"The joint {name} takes {qpos.size} numbers, not {value!r}.")
            qpos[:] = position
        physics.forward()
        return observe(physics)

    with physics.model.disable("contact"):
        fixed = np.array([sample_observation(joints) for _ in range(_SAMPLE_COUNT)])
        free = np.array([sample_observation({}) for _ in range(_SAMPLE_COUNT)])
    is_determined = (np.ptp(fixed, axis=0) < _TOLERANCE) & (np.ptp(free, axis=0) > _TOLERANCE)
    if not is_determined.any():
        raise InputError(
            f"No observation depends on {', '.join(joints)} alone. Name more of the joints "
            f"{', '.join(list_joint_names(physics))}, starting at the root."
        )
    return np.where(is_determined, fixed[0], np.nan)
