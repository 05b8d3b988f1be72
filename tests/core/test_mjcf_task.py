"""MuJoCo XML files as tasks."""

import json
from pathlib import Path

import mujoco
import numpy as np
import pytest

import mbrl
from mbrl.experiments.cli.main import main
from mbrl.models import Simulator
from mbrl.planners import RandomShooting

EXAMPLES = Path(__file__).parents[2] / "examples"
ARM_FILE = EXAMPLES / "arm.xml"
ELBOW_MOTOR = '<motor name="elbow_torque"'


def get_first_feature(state, action, next_state):
    return next_state[:, 0]


def make_edited_arm(directory, old, new):
    (file := directory / "arm.xml").write_text(ARM_FILE.read_text().replace(old, new))
    task = mbrl.make_task(file, reward=get_first_feature, seed=0)
    task.reset()
    return task


def test_task_and_simulator_step_as_mujoco_does():
    task = mbrl.make_task(ARM_FILE, reward=lambda s, a, n: n[:, 0] - s[:, 0], seed=0)
    assert task.observation_names == ("shoulder", "elbow", "shoulder_velocity", "elbow_velocity")
    model = mujoco.MjModel.from_xml_path(str(ARM_FILE))
    data, start = mujoco.MjData(model), task.reset()[0]
    data.qpos, data.ctrl = start[:2], [1, -0.5]
    mujoco.mj_step(model, data, 4)
    simulator = Simulator(task)
    predicted, rewards = simulator.simulate([[[1, -0.5]]])
    observation, reward, *_ = task.step([1, -0.5])
    assert simulator.batched
    assert observation == pytest.approx([*data.qpos, *data.qvel], abs=1e-12)
    assert predicted[0, 0] == pytest.approx(observation, abs=1e-12)
    assert reward == rewards.item() == pytest.approx(data.qpos[0] - start[0], abs=1e-6)


def test_feature_kinds_follow_joint_types_and_not_names(tmp_path):
    (file := tmp_path / "robot.xml").write_text("""
        <mujoco><worldbody><body><freejoint name="root"/><geom size="1"/>
          <body><joint name="hip" type="ball"/><geom size="1"/></body>
          <body><joint name="speed_dial"/><geom size="1"/></body></body></worldbody>
        <actuator><motor joint="speed_dial" ctrlrange="-1 1"/></actuator></mujoco>""")
    features = mbrl.make_task(file, reward=get_first_feature).system.features
    assert [(x.kind, x.indices) for x in features] == [
        *(("scalar", (index,)) for index in range(3)),
        ("quaternion", (3, 4, 5, 6)),
        ("quaternion", (7, 8, 9, 10)),
        ("angle", (11,)),
        *(("velocity", (index,)) for index in range(12, 22)),
    ]


def test_reward_reads_the_context_in_task_and_simulator():
    task = mbrl.make_task(ARM_FILE, reward=lambda s, a, n, context: context["gain"] * a[:, 0])
    task.context = {"gain": 3.0}
    observation, _ = task.reset(seed=0)
    mpc = mbrl.MPC(Simulator(task), RandomShooting(horizon=1, population=50))
    assert mpc.act(observation, context={"gain": 1.0})[0] > 0.5
    assert mpc.act(observation, context={"gain": -1.0})[0] < -0.5
    assert task.step([0.5, 0])[1] == 1.5


def test_run_command_accepts_a_file(capsys):
    command = f"run {ARM_FILE} --model simulator --reward {EXAMPLES}/own_robot.py:reward"
    assert main([*command.split(), "--episodes=2", "--episode-steps=8", "--json"]) == 0
    # Two decisions, each at most as far from the target as the start: 1 + 0.8^2.
    assert [-3.3 < x < -2.8 for x in json.loads(capsys.readouterr().out)["returns"]] == [True] * 2


def test_file_without_reward_is_refused():
    with pytest.raises(mbrl.InputError, match="needs a goal or a reward"):
        mbrl.make_task("robot.xml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('ctrlrange="-1 1"', "", "shoulder_torque"), ("<worldbody>", "<wordbody>", "cannot read")],
)
def test_invalid_file_is_refused(tmp_path, old, new, message):
    with pytest.raises(mbrl.InputError, match=message):
        make_edited_arm(tmp_path, old, new)


def test_non_finite_reward_function_is_reported():
    task = mbrl.make_task(ARM_FILE, reward=lambda s, a, n: n[:, 0] / 0 * 0, seed=0)
    task.reset()
    with pytest.raises(mbrl.InputError, match=r"arm\.xml gave the reward nan"):
        task.step(task.action_space.high)


@pytest.mark.parametrize(
    ("old", "new", "action_names"),
    [
        (ELBOW_MOTOR, '<pid name="e" kp="1" posrange="-1 1" velrange="-2 2"', ("e[0]", "e[1]")),
        (ELBOW_MOTOR, '<general name="e" dyntype="filter" delay="0.012" nsample="4"', ("e",)),
        ('0.005"/>', '0.005"><flag sleep="enable"/></option>', ("elbow_torque",)),
    ],
    ids=["two inputs", "activation and delay", "sleep"],
)
def test_simulator_matches_task_with_uncommon_features(tmp_path, old, new, action_names):
    task = make_edited_arm(tmp_path, old, new)
    assert task.system.action_names[1:] == action_names
    plan = np.random.default_rng(0).uniform(-1, 1, (4, task.system.action_dim))
    task.step(plan[-1])
    predicted = Simulator(task).simulate(plan[None])[0][0]
    assert predicted == pytest.approx(np.array([task.step(action)[0] for action in plan]))


def make_two_hinge_task(directory, elements, joint_attributes=""):
    body = (
        '<body pos="{} 0 0"><joint name="{}" axis="0 1 0" {}/><geom size=".1" pos=".1 0 0"/></body>'
    )
    (file := directory / "hinges.xml").write_text(
        f"<mujoco><worldbody>{body.format(0, 'a', joint_attributes)}{body.format(1, 'b', '')}"
        f'</worldbody><actuator><motor joint="b" ctrlrange="-1 1"/></actuator>{elements}</mujoco>'
    )
    return mbrl.make_task(file, reward=get_first_feature, seed=0, action_repeat=1)


SERVO = '<actuator><position joint="a" kp="900" kv="20" ctrlrange="-1 1"/></actuator>'
TENDON = '<tendon><fixed {}><joint joint="a" coef="1"/></fixed></tendon>'


@pytest.mark.parametrize(
    ("elements", "joint_attributes", "expected_angles"),
    [
        ('<actuator><velocity joint="a" ctrlrange="-1 1"/></actuator>', 'damping="1"', (0, 1)),
        (TENDON.format('damping="1"'), 'frictionloss="1"', (0, 1)),
        (SERVO, "", (1,)),
        ("", 'stiffness="0.001"', (1,)),
        (TENDON.format('range="-50 50"'), "", (1,)),
        ('<equality><joint joint1="a" joint2="b"/></equality>', "", ()),
    ],
)
def test_unlimited_hinge_is_an_angle_only_if_periodic(
    tmp_path, elements, joint_attributes, expected_angles
):
    task = make_two_hinge_task(tmp_path, elements, joint_attributes)
    assert task.system.angles == expected_angles


def test_first_step_of_the_discrete_integrator_includes_the_actuators(tmp_path):
    task = make_two_hinge_task(tmp_path, SERVO + '<option integrator="discrete"/>')
    model = task.env.physics.model.ptr
    data = mujoco.MjData(model)
    data.qpos, data.ctrl = task.reset()[0][:2], [0.2, 0.7]
    mujoco.mj_step(model, data)
    assert task.step([0.2, 0.7])[0] == pytest.approx([*data.qpos, *data.qvel], abs=1e-9)


def test_simulator_plans_from_the_observed_state_of_a_file():
    task = mbrl.make_task(ARM_FILE, reward=get_first_feature, seed=0)
    task.reset()
    mpc = mbrl.MPC(Simulator(task), RandomShooting(horizon=1, population=4))
    model = task.env.physics.model.ptr
    data = mujoco.MjData(model)
    data.qpos, data.qvel = [0.5, -0.25], [1, 2]
    data.ctrl = mpc.act(np.array([0.5, -0.25, 1, 2]))
    mujoco.mj_step(model, data, 4)
    assert mpc.last_plan.states[1].numpy() == pytest.approx([*data.qpos, *data.qvel], abs=1e-5)
