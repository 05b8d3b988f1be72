"""The episode loop."""

import numpy as np
import pytest
from fixtures.environments import make_camera_env
from fixtures.systems import make_controller
from gymnasium import spaces

import mbrl
from mbrl.experiments.collection.collector import (
    collect_episode,
    collect_episodes,
    make_random_policy,
)
from mbrl.planners import CEM
from mbrl.tasks import Task


class CountdownTask(Task):
    """Starts at x = seed, adds the action, rewards 1, and terminates at x <= 0."""

    def __init__(self, action_repeat=1, episode_steps=None):
        spec = mbrl.Spec(("x",), ("push",), (-1.0,), (1.0,), action_repeat=action_repeat)
        super().__init__("countdown", spec, episode_steps=episode_steps)

    def _begin(self, seed, options):
        return np.array([seed], float)

    def _advance(self, action):
        x = self.state + action
        return x, 1.0, x.item() <= 0, False


def count_down(observation):
    return -np.ones_like(observation)


def test_collect_episode_records_transitions_and_calls_back():
    step_counts = []
    buffer = collect_episode(CountdownTask(), count_down, 3, lambda x: step_counts.append(x.steps))
    (episode,) = buffer.to_episodes()
    assert episode.observations.ravel().tolist() == [3, 2, 1, 0]
    assert (episode.terminated, buffer.total, len(buffer.planning_seconds)) == (True, 3, 3)
    assert step_counts == [1, 2]


def test_truncated_decision_counts_in_the_return_but_is_not_stored():
    buffer = collect_episode(CountdownTask(action_repeat=2), count_down, 9, max_steps=3)
    assert (buffer.total, buffer.steps, buffer.rewards, buffer.terminated) == (3, 3, [2], False)
    assert not collect_episode(CountdownTask(2), count_down, 9, max_steps=1).to_episodes()


def test_collect_episodes_starts_the_next_seed_in_a_finished_environment():
    batches, masks, returns = [], [], []
    buffers = collect_episodes(
        [CountdownTask(), CountdownTask()],
        lambda batch: batches.append(batch.ravel().tolist()) or count_down(batch),
        [4, 1, 2],
        on_episode_end=lambda buffer: returns.append(buffer.total),
        on_reset=lambda mask: masks.append(mask.tolist()),
    )
    assert batches == [[4, 1], [3, 2], [2, 1], [1, 0]]
    assert (masks, returns) == ([[False, True]], [1, 2, 4])
    assert [buffer.steps for buffer in buffers] == [4, 1, 2]


def test_batched_random_episodes_equal_single_ones():
    tasks, seeds = [CountdownTask(episode_steps=6) for _ in range(2)], [1, 2, 3, 4]
    buffers = collect_episodes(tasks, make_random_policy(tasks), seeds)
    for seed, buffer in zip(seeds, buffers, strict=True):
        expected = collect_episode(tasks[0], make_random_policy(tasks[0]), seed)
        assert np.array_equal(buffer.observations, expected.observations)


def test_collect_episodes_runs_one_controller_on_all_environments():
    mpc = make_controller(CEM(horizon=2, population=50))
    tasks = [CountdownTask(episode_steps=5) for _ in range(2)]
    buffers = collect_episodes(tasks, mpc.act, [2, 3, 4], on_reset=mpc.reset)
    assert [buffer.observations[-1].item() for buffer in buffers] == pytest.approx([1] * 3, abs=0.1)


def test_buffer_stacks_dict_observations_and_encodes_discrete_actions():
    env = make_camera_env()
    env.action_space = spaces.Discrete(3, start=-1)
    task, actions = mbrl.make_task(env, episode_steps=2, observe=["gear"]), iter([1, -1])
    buffer = collect_episode(task, lambda _: next(actions), 0)
    (episode,) = mbrl.Episodes(buffer.to_episodes(), task.system)
    assert episode.actions.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert np.array_equal(episode.observations["camera"], [env.observation["camera"]] * 3)
    assert episode.vectors.tolist() == [[0, 0, 1]] * 3
    (states,) = mbrl.Episodes(buffer.with_full_observations().to_episodes(), task.state_spec)
    assert states.observations.tolist() == [[1, 2, 3, 0, 0, 1]] * 3


def test_collect_episodes_refuses_invalid_arguments():
    task = CountdownTask()
    with pytest.raises(mbrl.InputError, match="2 environments and 1 seeds"):
        collect_episodes([task, CountdownTask()], count_down, [1])
    with pytest.raises(mbrl.InputError, match="one environment twice"):
        collect_episodes([task, task], count_down, [1, 2])
    with pytest.raises(mbrl.InputError, match=r"each of 2 environments, not shape \[1\]"):
        collect_episodes([task, CountdownTask()], lambda _: np.zeros(1), [1, 2])
