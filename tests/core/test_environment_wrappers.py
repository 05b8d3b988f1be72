"""Wrapped, legacy and third-party environments as tasks."""

import copy
import pickle
from types import SimpleNamespace

import cloudpickle
import gymnasium
import numpy as np
import pytest
from dm_control import suite
from dm_control.suite.wrappers import action_noise, action_scale, pixels
from gymnasium import spaces, wrappers

import mbrl


class FrameSkip(gymnasium.Wrapper):
    def step(self, action):
        for _ in range(3):
            result = self.env.step(action)
        return result


class DmActionRepeat:
    """A wrapper that neither derives from `dm_env.Environment` nor delegates lookups."""

    def __init__(self, env):
        self.inner = env

    def reset(self):
        return self.inner.reset()

    def action_spec(self):
        return self.inner.action_spec()

    def observation_spec(self):
        return self.inner.observation_spec()

    def step(self, action):
        return [self.inner.step(action) for _ in range(4)][-1]


@pytest.mark.parametrize(
    ("wrap", "expected_seconds", "expected_steps"),
    [
        (lambda env: wrappers.RepeatAction(env, 4), 0.2, 50),
        (lambda env: wrappers.MaxAndSkipObservation(env, 2), 0.1, 100),
        (lambda env: wrappers.TimeLimit(FrameSkip(wrappers.RepeatAction(env, 2)), 40), 0.3, 33),
        (lambda env: wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 2), 0.05, 200),
        (wrappers.RecordEpisodeStatistics, 0.05, 200),
    ],
)
def test_wrappers_determine_the_decision_time(wrap, expected_seconds, expected_steps):
    task = mbrl.make_task(wrap(gymnasium.make("Pendulum-v1")), action_repeat=2)
    assert task.system.decision_seconds == pytest.approx(2 * expected_seconds)
    assert task.episode_steps == expected_steps


def test_dm_control_wrapper_determines_the_decision_time():
    env = suite.load("pendulum", "swingup")
    task = mbrl.make_task(DmActionRepeat(env), seed=0)
    task.reset()
    task.step([0.0])
    assert task.system.decision_seconds == pytest.approx(env.physics.time()) == 0.08
    assert task.episode_steps == 250


def test_action_bounds_are_those_of_the_wrappers():
    env = wrappers.ClipAction(wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), 0, 1))
    task = mbrl.make_task(wrappers.NormalizeObservation(env), seed=0)
    assert (task.system.action_low, task.system.action_high) == ((0,), (1,))
    task.reset()
    task.step([0.75])
    assert env.unwrapped.last_u == 1


def test_vector_environment_is_refused_by_name():
    with pytest.raises(mbrl.InputError, match="vector environment SyncVectorEnv"):
        mbrl.make_task(gymnasium.make_vec("Pendulum-v1", 2, vectorization_mode="sync"))


class Box(SimpleNamespace):
    """The attributes of `gym.spaces.Box`."""


class LegacyEnv:
    observation_space = action_space = Box(low=np.float32([-9]), high=np.float32([9]), dtype="f")

    def seed(self, seed):
        self.position = np.float32([seed])

    def reset(self):
        return self.position

    def step(self, action):
        self.position = self.position + action
        return self.position, 1.0, action[0] != 1, {"TimeLimit.truncated": action[0] == 0}

    def render(self, mode="human"):
        return np.ones((2, 2, 3), np.uint8) if mode == "rgb_array" else None


class LegacyGymnasiumEnv(LegacyEnv, gymnasium.Env):
    observation_space = action_space = spaces.Box(-9, 9, (1,))


@pytest.mark.parametrize("env_class", [LegacyEnv, LegacyGymnasiumEnv])
def test_old_gym_api_is_seeded_and_separates_truncation_from_termination(env_class):
    task = copy.deepcopy(mbrl.make_task(env_class()))
    assert task.reset(seed=3)[0] == 3
    assert task.step([1.0])[:4] == (4, 1, False, False)
    assert task.step([0.0])[2:4] == (False, True)
    task.reset()
    assert task.step([2.0])[2:4] == (True, False)
    assert task.render().shape == (2, 2, 3)


def test_old_gym_api_under_a_gymnasium_wrapper_is_refused():
    with pytest.raises(mbrl.InputError, match="old Gym API"):
        mbrl.make_task(wrappers.TimeLimit(LegacyGymnasiumEnv(), 5))


def test_copies_of_dm_control_wrappers_continue_the_episode():
    env = action_noise.Wrapper(action_scale.Wrapper(suite.load("cartpole", "swingup"), 0, 4), 0.1)
    task = mbrl.make_task(env, seed=0)
    assert task.pose(slider=0.5)["position[0]"] == 0.5
    task.reset()
    task.step([3.0])
    clones = copy.deepcopy(task), pickle.loads(pickle.dumps(task))
    expected = task.step([1.0])[0]
    assert all(np.array_equal(clone.step([1.0])[0], expected) for clone in clones)


def test_copy_of_the_pixels_wrapper_renders_its_own_state():
    env = pixels.Wrapper(suite.load("pendulum", "swingup"), True, {"height": 24, "width": 24})
    task = mbrl.make_task(env)
    clone, expected = copy.deepcopy(task), task.reset(seed=1)[0]
    assert not np.array_equal(task.reset(seed=0)[0], expected)
    assert np.array_equal(clone.reset(seed=1)[0], expected)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("name", ["cube-single-v0", "pointmaze-medium-v0"])
def test_ogbench_task_is_seeded_rendered_and_copied(name):
    task = mbrl.make_task(f"gym:ogbench:{name}")
    task.reset(seed=0)
    goal = task.goal
    quality = task.env.unwrapped.model.vis.quality
    quality.shadowsize, quality.offsamples = 0, 0
    assert task.render().shape == (200, 200, 3)
    clone, action = pickle.loads(cloudpickle.dumps(task)), task.action_space.sample()
    assert clone.step(action)[0] == pytest.approx(task.step(action)[0])
    clone.reset(seed=0)
    assert np.array_equal(clone.goal, goal)
    scaled = mbrl.make_task(wrappers.TransformObservation(task.env, lambda x: 2 * x, None))
    scaled.reset(seed=0)
    assert np.array_equal(scaled.goal, 2 * goal)
