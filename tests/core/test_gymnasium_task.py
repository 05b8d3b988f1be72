"""Gymnasium environments as tasks."""

import copy

import gymnasium
import numpy as np
import pytest
from fixtures.environments import ConstantEnv, LedgeEnv, make_image_space
from gymnasium import spaces, wrappers

import mbrl

SCALAR_SPACE = spaces.Box(-9, 9, (1,))


@pytest.mark.parametrize(
    ("space", "action", "expected_one_hot", "invalid_action"),
    [
        (spaces.Discrete(3), 2, [0, 0, 1], 3),
        (spaces.Discrete(3, start=-1), -1, [1, 0, 0], 0.5),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), [3, 0], [0, 0, 1, 1, 0], [0, 0]),
        (spaces.MultiDiscrete([[2], [2]]), [[1], [0]], [0, 1, 1, 0], 1),
        (spaces.MultiBinary(2), [1, 0], [0, 1, 1, 0], [2, 0]),
    ],
)
def test_discrete_actions_reach_the_environment_unchanged(
    space, action, expected_one_hot, invalid_action
):
    env = ConstantEnv(SCALAR_SPACE, np.zeros(1), space)
    task = mbrl.make_task(env, seed=0)
    task.reset()
    task.step(action)
    assert task.action_space == space
    assert [x.tolist() for x in env.actions] == [action]
    assert task.system.action_categories.encode(action).tolist() == expected_one_hot
    task.step(task.action_space.sample())
    with pytest.raises(mbrl.InputError, match="The action of ConstantEnv must be"):
        task.step(invalid_action)


def test_discrete_environment_steps_as_without_the_task():
    task, env = mbrl.make_task("gym:FrozenLake-v1"), gymnasium.make("FrozenLake-v1")
    task.reset(seed=1), env.reset(seed=1)
    assert task.step(2)[0].tolist() == np.eye(16)[env.step(2)[0]].tolist()


@pytest.mark.parametrize(
    ("space", "observation", "expected_names", "expected"),
    [
        (spaces.Discrete(2, start=5), 6, ("observation[0]", "observation[1]"), [0, 1]),
        (
            spaces.Tuple([SCALAR_SPACE, spaces.Discrete(2)]),
            (np.float32([7]), 0),
            ("observation/0", "observation/1[0]", "observation/1[1]"),
            [7, 1, 0],
        ),
        (
            spaces.Dict(x=SCALAR_SPACE, label=spaces.Text(2, charset="a")),
            {"label": "a", "x": np.float32([7])},
            ("x", "label[0]", "label[1]"),
            [7, 0, 1],
        ),
    ],
)
def test_observations_are_named_and_encoded(space, observation, expected_names, expected):
    task = mbrl.make_task(ConstantEnv(space, observation))
    assert (task.observation_names, task.reset()[0].tolist()) == (expected_names, expected)


def test_environment_without_render_mode_renders_its_observed_image():
    env = ConstantEnv(make_image_space(2, 2, 1), np.full((2, 2, 1), 7, np.uint8))
    env.metadata = {}
    task = mbrl.make_task(env)
    task.reset()
    assert np.array_equal(task.render(), np.full((2, 2, 3), 7))


def test_action_repeat_stops_at_a_termination():
    task = mbrl.make_task(LedgeEnv(), seed=0, action_repeat=50)
    task.reset()
    *_, terminated, truncated, info = task.step([3.0])
    assert (terminated, truncated) == (True, False)
    assert info["steps"] <= 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ConstantEnv(SCALAR_SPACE, 0, spaces.Box(0, 9, (1,), int)), "ConstantEnv.*float Box"),
        (ConstantEnv(SCALAR_SPACE, 0, spaces.Box(0, np.inf)), "ConstantEnv has unbounded actions"),
        (ConstantEnv(spaces.Sequence(SCALAR_SPACE), ()), "no fixed size"),
        ("gym:Pendulm-v1", "Pendulum"),
        ("gym:no_such_module:Thing-v0", "no_such_module"),
    ],
)
def test_unsupported_environments_are_refused(source, message):
    with pytest.raises(mbrl.InputError, match=message):
        mbrl.make_task(source)


def test_divergence_raises_and_ends_the_episode():
    task = mbrl.make_task("gym:InvertedPendulum-v5", seed=0)
    task.reset()
    task.env.unwrapped.data.qvel[:] = 1e12
    for message in ("physics of gym:InvertedPendulum-v5 diverged", "Call reset"):
        with pytest.raises(mbrl.InputError, match=message):
            task.step([0.0])
    task.reset(), task.step([0.0])


def test_non_finite_reward_is_reported():
    task = mbrl.make_task(wrappers.TransformReward(LedgeEnv(), lambda _: np.inf), seed=0)
    task.reset()
    with pytest.raises(mbrl.InputError, match="LedgeEnv gave the reward inf at step 1"):
        task.step([3.0])


def test_non_finite_observation_is_reported():
    task = mbrl.make_task(LedgeEnv(), seed=0)
    task.reset()
    task.env.x[:] = np.nan
    with pytest.raises(mbrl.InputError, match="LedgeEnv gave nan as x"):
        task.step([3.0])


def test_reward_may_be_an_array_of_one_element():
    task = mbrl.make_task(wrappers.TransformReward(LedgeEnv(), lambda _: np.ones(1)), seed=0)
    task.reset()
    assert task.step([2.0])[1] == 1


def test_task_adopts_time_limit_and_frame_rate():
    assert mbrl.make_task(wrappers.TimeLimit(LedgeEnv(), 2000)).episode_steps == 2000
    assert mbrl.make_task(gymnasium.make("Ledge-v0"), episode_steps=50).episode_steps == 30
    assert mbrl.make_task("gym:Ledge-v0", episode_steps=np.int64(50)).episode_steps == 50
    with pytest.raises(mbrl.InputError, match="episode_steps"):
        mbrl.make_task("gym:Ledge-v0", episode_steps=0)
    (env := LedgeEnv()).metadata = {"render_fps": 50}
    assert mbrl.make_task(env, action_repeat=5).metadata["render_fps"] == 10


def test_copied_task_renders_its_own_state():
    task = mbrl.make_task(gymnasium.make("InvertedPendulum-v5", width=32, height=32), seed=0)
    frames = []
    for member in (copy.deepcopy(task), task):
        with member:
            member.reset()
            initial_frame = member.render()
            for _ in range(3):
                member.step([3.0])
            frames.append(member.render())
            assert (frames[-1] != initial_frame).any()
    assert np.array_equal(*frames)
