"""The observations and rewards of the dm_control suite, vectorized over batches.

dm_control computes them for one state at a time, which takes longer than the physics. Each
function here takes `BatchedData` and dm_control's task. An observation is a list of arrays in the
order of dm_control's dict. The tests compare every function with `env.step`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mujoco
import numpy as np
from dm_control import suite
from dm_control.utils.rewards import tolerance
from numpy.linalg import norm

from mbrl.models.simulator.batched_data import BatchedData
from mbrl.spaces import Array
from mbrl.tasks.mjcf_task import JointState

XX, XZ, ZZ = 0, 2, 8  # Indices in a flattened rotation matrix.
XZ_AXES = [0, 2]


class TaskFunctions(NamedTuple):
    """The vectorized observation and reward of one class of dm_control tasks."""

    observation: Callable[[BatchedData, Any], list[Array]]
    reward: Callable[[BatchedData, Any], Array]


def _compute_ramp(x: Array, target: float, margin: float, value_at_margin: float) -> Array:
    """Return 1 from `target` up, falling linearly to `value_at_margin` at `margin` below it."""
    return np.clip(1 - (1 - value_at_margin) * (target - x) / margin, 0, 1)


def _compute_control_factor(data: BatchedData) -> Array:
    """Return the factor on the reward: 1 with zero controls, and 0.8 with saturated ones."""
    return 1 - np.minimum(data.ctrl**2, 1).mean(-1) / 5


def _read_forward_speed(data: BatchedData) -> Array:
    return data.read_sensors("torso_subtreelinvel")[..., 0]


def get_joint_state(data: BatchedData, task: Any) -> list[Array]:
    return [data.qpos, data.qvel]


def _compute_link_directions(angles: Array) -> tuple[Array, Array]:
    """Compute the sines and cosines of a chain's links, which Runge-Kutta does not record."""
    absolute_angles = angles.cumsum(-1)
    return np.sin(absolute_angles), np.cos(absolute_angles)


def compute_acrobot_observation(data: BatchedData, task: Any) -> list[Array]:
    return [*_compute_link_directions(data.qpos), data.qvel]


def compute_acrobot_reward(data: BatchedData, task: Any) -> Array:
    model, (sines, cosines) = data.model, _compute_link_directions(data.qpos)
    lengths = np.array([model.body("lower_arm").pos[2], model.site("tip").pos[2]])
    x, y, z = model.site("target").pos - model.body("upper_arm").pos
    distance = np.sqrt((sines @ lengths - x) ** 2 + y**2 + (cosines @ lengths - z) ** 2)
    return tolerance(distance, (0, model.site("target").size[0]), margin=1 - task._sparse)


def compute_ball_in_cup_reward(data: BatchedData, task: Any) -> Array:
    clearance = data.model.site("target").size[XZ_AXES] - data.model.geom("ball").size[0]
    return (
        abs(data.get_site_position("target") - data.get_body_position("ball"))[..., XZ_AXES]
        < clearance
    ).all(-1)


def compute_cartpole_observation(data: BatchedData, task: Any) -> list[Array]:
    sines, cosines = _compute_link_directions(data.qpos[..., 1:])
    return [data.qpos[..., 0], np.stack([cosines, sines], axis=-1), data.qvel]


def compute_cartpole_reward(data: BatchedData, task: Any) -> Array:
    cart, cosines = data.qpos[..., 0], np.cos(data.qpos[..., 1:].cumsum(-1))
    if task._sparse:
        upright = tolerance(cosines, task._ANGLE_COSINE_RANGE).prod(-1)
        return upright * tolerance(cart, task._CART_RANGE)
    small_velocity = tolerance(abs(data.qvel[..., 1:]).max(-1), margin=5)
    return (
        (1 + cosines.mean(-1))
        * (1 + tolerance(cart, margin=2))
        * (1 + small_velocity)
        * _compute_control_factor(data)
        / 8
    )


def compute_cheetah_observation(data: BatchedData, task: Any) -> list[Array]:
    return [data.qpos[..., 1:], data.qvel]


def compute_cheetah_reward(data: BatchedData, task: Any) -> Array:
    return _compute_ramp(_read_forward_speed(data), 10, 10, 0)


def _compute_spinner_offset(data: BatchedData, sensor: str) -> Array:
    return (data.read_sensors(sensor) - data.read_sensors("spinner"))[..., XZ_AXES]


def _compute_tip_distance(data: BatchedData) -> Array:
    distance = norm(
        _compute_spinner_offset(data, "target") - _compute_spinner_offset(data, "tip"), axis=-1
    )
    return distance - data.model.site("target").size[0]


def compute_spin_observation(data: BatchedData, task: Any) -> list[Array]:
    velocities = data.read_sensors("proximal_velocity", "distal_velocity", "hinge_velocity")
    touch = np.log1p(data.read_sensors("touchtop", "touchbottom"))
    return [
        data.read_sensors("proximal", "distal"),
        _compute_spinner_offset(data, "tip"),
        velocities,
        touch,
    ]


def compute_spin_reward(data: BatchedData, task: Any) -> Array:
    return data.read_sensors("hinge_velocity")[..., 0] <= -15


def compute_turn_observation(data: BatchedData, task: Any) -> list[Array]:
    return [
        *compute_spin_observation(data, task),
        _compute_spinner_offset(data, "target"),
        _compute_tip_distance(data),
    ]


def compute_turn_reward(data: BatchedData, task: Any) -> Array:
    return _compute_tip_distance(data) <= 0


def compute_hopper_observation(data: BatchedData, task: Any) -> list[Array]:
    return [data.qpos[..., 1:], data.qvel, np.log1p(data.read_sensors("touch_toe", "touch_heel"))]


def compute_hopper_reward(data: BatchedData, task: Any) -> Array:
    torso, foot = (data.xipos[..., data.model.body(name).id, 2] for name in ("torso", "foot"))
    motion_factor = (
        _compute_ramp(_read_forward_speed(data), 2, 1, 0.5)
        if task._hopping
        else _compute_control_factor(data)
    )
    return tolerance(torso - foot, (0.6, 2)) * motion_factor


def compute_humanoid_observation(data: BatchedData, task: Any) -> list[Array]:
    if task._pure_state:
        return get_joint_state(data, task)
    torso, limbs = (
        data.get_body_rotation("torso"),
        ("left_hand", "left_foot", "right_hand", "right_foot"),
    )
    extremities = (
        np.stack(
            [data.get_body_position(limb) - data.get_body_position("torso") for limb in limbs],
            axis=-2,
        )
        @ torso
    )
    velocity = data.read_sensors("torso_subtreelinvel")
    return [
        data.qpos[..., 7:],
        data.get_body_position("head")[..., 2],
        extremities,
        torso[..., 2, :],
        velocity,
        data.qvel,
    ]


def compute_humanoid_reward(data: BatchedData, task: Any) -> Array:
    height_factor = tolerance(data.get_body_position("head")[..., 2], (1.4, np.inf), margin=0.35)
    upright = _compute_ramp(data.get_body_rotation("torso")[..., 2, 2], 0.9, 1.9, 0)
    velocity, speed = data.read_sensors("torso_subtreelinvel")[..., :2], task._move_speed
    if speed:
        motion = (1 + 5 * _compute_ramp(norm(velocity, axis=-1), speed, speed, 0)) / 6
    else:
        motion = tolerance(velocity, margin=2).mean(-1)
    return height_factor * upright * motion * _compute_control_factor(data)


def compute_pendulum_observation(data: BatchedData, task: Any) -> list[Array]:
    return [data.xmat[..., 1, [ZZ, XZ]], data.qvel]


def compute_pendulum_reward(data: BatchedData, task: Any) -> Array:
    return tolerance(data.xmat[..., 1, ZZ], (np.cos(np.radians(8)), 1))


def compute_point_mass_reward(data: BatchedData, task: Any) -> Array:
    distance = norm(data.get_geom_position("target") - data.get_geom_position("pointmass"), axis=-1)
    radius = data.model.geom("target").size[0]
    return tolerance(distance, (0, radius), margin=radius) * _compute_control_factor(data)


def compute_quadruped_observation(data: BatchedData, task: Any) -> list[Array]:
    is_hinge, types = data.model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE), mujoco.mjtSensor
    return [
        data.qpos[..., data.model.jnt_qposadr[is_hinge]],
        data.qvel[..., data.model.jnt_dofadr[is_hinge]],
        data.act,
        data.read_sensors("velocimeter"),
        data.get_body_rotation("torso")[..., 2, 2],
        data.read_sensors_of_type(types.mjSENS_GYRO, types.mjSENS_ACCELEROMETER),
        np.arcsinh(data.read_sensors_of_type(types.mjSENS_FORCE, types.mjSENS_TORQUE)),
    ]


def compute_quadruped_reward(data: BatchedData, task: Any) -> Array:
    speed = task._desired_speed
    moving = _compute_ramp(data.read_sensors("velocimeter")[..., 0], speed, speed, 0.5)
    return moving * _compute_ramp(data.get_body_rotation("torso")[..., 2, 2], 1, 2, 0)


def _compute_target_offset(data: BatchedData) -> Array:
    return (data.get_geom_position("target") - data.get_geom_position("finger"))[..., :2]


def compute_reacher_observation(data: BatchedData, task: Any) -> list[Array]:
    return [data.qpos, _compute_target_offset(data), data.qvel]


def compute_reacher_reward(data: BatchedData, task: Any) -> Array:
    radii = data.model.geom("target").size[0] + data.model.geom("finger").size[0]
    return norm(_compute_target_offset(data), axis=-1) <= radii


def compute_walker_observation(data: BatchedData, task: Any) -> list[Array]:
    return [data.xmat[..., 1:, [XX, XZ]], data.get_body_position("torso")[..., 2], data.qvel]


def compute_walker_reward(data: BatchedData, task: Any) -> Array:
    height_factor = tolerance(data.get_body_position("torso")[..., 2], (1.2, np.inf), margin=0.6)
    standing = (6 * height_factor + 1 + data.get_body_rotation("torso")[..., 2, 2]) / 8
    if not (speed := task._move_speed):
        return standing
    return standing * (1 + 5 * _compute_ramp(_read_forward_speed(data), speed, speed / 2, 0.5)) / 6


def get_full_state(data: BatchedData, task: Any) -> list[Array]:
    return [data.qpos, data.qvel, data.act]


def compute_zero_reward(data: BatchedData, task: Any) -> Array:
    return np.zeros(data.qpos.shape[:-1])


_TASK_FUNCTIONS = {
    suite.acrobot.Balance: TaskFunctions(compute_acrobot_observation, compute_acrobot_reward),
    suite.ball_in_cup.BallInCup: TaskFunctions(get_joint_state, compute_ball_in_cup_reward),
    suite.cartpole.Balance: TaskFunctions(compute_cartpole_observation, compute_cartpole_reward),
    suite.cheetah.Cheetah: TaskFunctions(compute_cheetah_observation, compute_cheetah_reward),
    suite.finger.Spin: TaskFunctions(compute_spin_observation, compute_spin_reward),
    suite.finger.Turn: TaskFunctions(compute_turn_observation, compute_turn_reward),
    suite.hopper.Hopper: TaskFunctions(compute_hopper_observation, compute_hopper_reward),
    suite.humanoid.Humanoid: TaskFunctions(compute_humanoid_observation, compute_humanoid_reward),
    suite.pendulum.SwingUp: TaskFunctions(compute_pendulum_observation, compute_pendulum_reward),
    suite.point_mass.PointMass: TaskFunctions(get_joint_state, compute_point_mass_reward),
    suite.quadruped.Move: TaskFunctions(compute_quadruped_observation, compute_quadruped_reward),
    suite.reacher.Reacher: TaskFunctions(compute_reacher_observation, compute_reacher_reward),
    suite.walker.PlanarWalker: TaskFunctions(compute_walker_observation, compute_walker_reward),
    # A MuJoCo file. The simulator applies the user's reward function, once for each decision.
    JointState: TaskFunctions(get_full_state, compute_zero_reward),
}


def find_task_functions(task: Any) -> TaskFunctions | None:
    """Find the functions of dm_control's `task`. A subclass may override them, so it has none."""
    return _TASK_FUNCTIONS.get(type(task))
