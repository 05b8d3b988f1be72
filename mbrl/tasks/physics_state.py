"""MuJoCo's integration state as a vector. MuJoCo is imported only by the calls."""

from typing import Any

import numpy as np

from mbrl.spaces import Array


def get_physics_state(model: Any, data: Any) -> Array:
    """Return the state [X] of `data`, with the solver's warm start, without which replays drift."""
    import mujoco

    signature = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(model, signature))
    mujoco.mj_getState(model, data, state, signature)
    return state


def set_physics_state(model: Any, data: Any, state: Array) -> None:
    """Write a result of `get_physics_state` to `data`, without computing the derived fields."""
    import mujoco

    mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)


def refresh_position_velocity(physics: Any) -> None:
    """Recompute the stages from which dm_control's `physics` takes its next step.

    After a reset they were computed with actuation disabled, but the discrete integrator
    includes the stiffness and damping of the actuators in them.
    """
    import mujoco

    mujoco.mj_step1(physics.model.ptr, physics.data.ptr)
