"""The identity of environments."""

import json
import runpy
import threading
import time

import gymnasium
import numpy as np
import pytest
from dm_control import suite
from dm_control.suite.wrappers import action_noise
from gymnasium import spaces, wrappers

import mbrl
from mbrl.experiments import train
from mbrl.experiments.user_code.task_identity import describe_task, find_task_difference


def describe_source(source, **options):
    return json.loads(json.dumps(describe_task(mbrl.make_task(source, **options))))


def test_used_environment_is_the_same_and_is_not_disturbed():
    task, expected = (
        mbrl.make_task(wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")), seed=3)
        for _ in range(2)
    )
    stored = describe_task(task)
    assert np.array_equal(task.reset()[0], expected.reset()[0])
    assert np.array_equal(task.step([1.0])[0], expected.step([1.0])[0])
    assert stored["responses"]
    assert find_task_difference(stored, describe_task(task)) is None


def test_arguments_attributes_and_wrappers_are_differences():
    stored = describe_source("gym:Pendulum-v1")
    moon = describe_source(gymnasium.make("Pendulum-v1", g=1.6))
    assert "PendulumEnv.g=10.0, not 1.6" in find_task_difference(stored, moon)
    for mass, is_same in ((1.1, False), (1 + 1e-7, True)):
        (env := gymnasium.make("Pendulum-v1")).unwrapped.m = mass
        assert (find_task_difference(stored, describe_source(env)) is None) == is_same
    env = suite.load("pendulum", "swingup")
    noisy = describe_source(action_noise.Wrapper(env))
    assert "other observations" in find_task_difference(describe_source(env), noisy)


@pytest.mark.parametrize(
    ("name", "attribute"), [("CartPole-v1", "x_threshold"), ("Acrobot-v1", "MAX_VEL_1")]
)
def test_constant_is_a_difference_although_no_probe_reaches_it(name, attribute):
    setattr((env := gymnasium.make(name)).unwrapped, attribute, 5.0)
    assert attribute in find_task_difference(describe_source(f"gym:{name}"), describe_source(env))


class Corridor(gymnasium.Env):
    observation_space = action_space = spaces.Box(-9, 9, (1,))

    def __init__(self, wall=5.0, bonus=1.0, target=(4.0,), start=(0.0,)):
        self.limit = wall
        self.position = np.array(start)
        self.rewards = {"bonus": bonus}
        self.target = np.array(target)
        self.creation_time = time.perf_counter_ns() % 1000

    def reset(self, *, seed=None, options=None):
        self.position[:] = 0
        return self.position.copy(), {}

    def step(self, action):
        self.position[:] = np.minimum(self.position + 0.01 * action, self.limit)
        reward = self.rewards["bonus"] * float(self.position[0] > self.target[0])
        return self.position.copy(), reward, False, False, {}


def test_arguments_are_differences_under_any_name_but_state_is_not():
    stored, used = describe_source(Corridor(), episode_steps=20), Corridor()
    used.step(np.ones(1))
    assert find_task_difference(stored, describe_source(used, episode_steps=20)) is None
    for arguments, expected in (
        ({"wall": 3.0}, "limit=5.0, not 3.0"),
        ({"bonus": 2.0}, "rewards['bonus']=1.0, not 2.0"),
        ({"target": [3.0]}, "target=[4.0], not [3.0]"),
    ):
        current = describe_source(Corridor(**arguments), episode_steps=20)
        assert expected in find_task_difference(stored, current)


def test_included_file_is_a_difference_although_no_probe_reaches_it(tmp_path):
    (tmp_path / "robot.xml").write_text(
        """<mujoco><include file="wall.xml"/><worldbody><body><joint name="x" type="slide"/>
        <geom size=".1"/></body></worldbody>
        <actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
    )
    descriptions = []
    for geom in ('pos="9 0 0"', 'pos="9 0 0" rgba="1 0 0 1"', 'pos="9.01 0 0"'):
        wall = f'<mujoco><worldbody><geom size="1" {geom}/></worldbody></mujoco>'
        (tmp_path / "wall.xml").write_text(wall)
        descriptions.append(describe_source(tmp_path / "robot.xml", reward=lambda s, a, n: n[:, 0]))
    assert find_task_difference(*descriptions[:2]) is None
    assert "geom_pos" in find_task_difference(*descriptions[1:])


def test_edited_code_is_a_difference_although_no_probe_reaches_it(tmp_path):
    descriptions = []
    for index, ending in enumerate(("1000", "1000  # A comment.", "2000")):
        (file := tmp_path / f"environment_{index}.py").write_text(
            "import gymnasium\n"
            "class Limit(gymnasium.RewardWrapper):\n"
            "    def reward(self, reward):\n"
            f"        return reward if reward < 1 else {ending}\n"
        )
        env = runpy.run_path(str(file))["Limit"](gymnasium.make("Pendulum-v1"))
        descriptions.append(describe_source(env))
    assert find_task_difference(*descriptions[:2]) is None
    assert "code" in find_task_difference(*descriptions[1:])


def test_data_files_of_an_environment_are_differences_although_no_probe_reaches_them(tmp_path):
    (tmp_path / "environment.py").write_text(
        "import pathlib, gymnasium, numpy\n"
        "DIRECTORY = pathlib.Path(__file__).parent\n"
        "LIMITS = numpy.loadtxt(DIRECTORY / 'limits.txt', ndmin=1)\n"
        "class Limit(gymnasium.RewardWrapper):\n"
        "    def __init__(self):\n"
        "        super().__init__(gymnasium.make('Pendulum-v1', max_episode_steps=5))\n"
        "        self.limit = float((DIRECTORY / 'limit.txt').read_text())\n"
        "    def reward(self, reward):\n"
        "        return min(reward, self.limit, LIMITS[0])\n"
    )
    files = [tmp_path / "limits.txt", tmp_path / "limit.txt"]
    for file in files:
        file.write_text("5")
    source, model = f"{tmp_path / 'environment.py'}:Limit", "ensemble:hidden=8x8,members=2"
    options = {"steps": 5, "value": False, "horizon": 2, "budget": 30, "out": tmp_path / "run"}
    train(source, model, **options)
    for file in files:
        file.write_text("6")
        with pytest.raises(mbrl.InputError, match=f"{file.name}, which has changed"):
            train(source, model, **options)
        file.write_text("5")
    assert len(train(source, model, **options).metrics) == 1


COMMANDS, GLOBAL_CONNECTION = [], threading.Lock()


class Robot(gymnasium.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, gain, position=0.0):
        self.gain, self.position, self.connection = gain, position, threading.Lock()

    def reset(self, *, seed=None, options=None):
        COMMANDS.append("reset")
        self.position = 0.5
        return np.zeros(1), {}


class GlobalRobot(Robot):
    def __init__(self, gain, position=0.0):
        self.gain, self.position = gain, position

    def step(self, action):
        with GLOBAL_CONNECTION:
            COMMANDS.append("step")


@pytest.mark.parametrize("robot_class", [Robot, GlobalRobot])
def test_environment_with_a_connection_is_identified_without_running_it(robot_class):
    stored = describe_source(robot_class(2.0))
    assert find_task_difference(stored, describe_source(robot_class(2.0, position=0.3))) is None
    assert "gain=2.0, not 3.0" in find_task_difference(stored, describe_source(robot_class(3.0)))
    assert not COMMANDS
