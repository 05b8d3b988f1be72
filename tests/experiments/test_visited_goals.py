"""A visited goal can be reached in the episode that is evaluated."""

import gymnasium
import numpy as np
import pytest

import mbrl
from mbrl.experiments.collection.episode_constants import find_dependent_features
from mbrl.experiments.collection.goal_samplers import GoalSampler


class HiddenTarget(gymnasium.Env):
    """A position that is observed with its squared distance from a random target."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Box(-99, 99, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = 0.0, self.np_random.uniform(1, 3)
        return self.step([0.0])[0], {}

    def step(self, action):
        self.position += 0.2 * action[0]
        return np.array([self.position, (self.target - self.position) ** 2]), 0.0, False, False, {}

    @staticmethod
    def compute_target(state):
        return state[0] + state[1] ** 0.5


class ImplicitTarget(HiddenTarget):
    """Only the offset to the target is stored, so no variable is constant."""

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.values = np.array([0.0, self.np_random.uniform(1, 3)])
        return self.values, {}

    def step(self, action):
        self.values = self.values + action[0] * np.array([0.2, -0.2])
        return self.values, 0.0, False, False, {}

    compute_target = staticmethod(sum)


@pytest.mark.parametrize("env_class", [HiddenTarget, ImplicitTarget])
def test_goal_has_the_target_of_its_own_episode(env_class):
    task = mbrl.make_task(env_class(), episode_steps=10)
    sampler = GoalSampler.from_source("visited", task, mbrl.Goal(), None, None)
    for seed in range(3):
        buffer, result = sampler.run_episode(task, None, seed, seed)
        expected = env_class.compute_target(buffer.states[0])
        assert env_class.compute_target(result.goal) == pytest.approx(expected, abs=1e-4)
    sampler = GoalSampler.from_source("visited:0", task, mbrl.Goal(), None, None)
    assert not sampler.is_episodic


def test_only_the_offset_of_reacher_depends_on_its_target():
    task = mbrl.make_task("reacher-easy", action_repeat=1)
    actual = np.flatnonzero(find_dependent_features(task)).tolist()
    assert actual == task.system.indices(["to_target"])
