"""The `context` argument of `MPC.act`."""

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_controller

import mbrl
from mbrl.control.context_values import read_context_values
from mbrl.planners import CEM, PolicyOnly

PLANNER = CEM(horizon=1, iterations=6, warm_start=False)


@pytest.mark.parametrize(
    ("value", "is_batched", "expected"),
    [
        (0.5, False, torch.tensor([0.5])),
        (np.array([1.0, 2.0]), False, torch.tensor([[1.0, 2.0]])),
        (3, True, torch.tensor([3, 3])),
        (True, True, torch.tensor([True, True])),
        ([1.0, 2.0], True, torch.tensor([1.0, 2.0])),
        (np.arange(2)[::-1], True, torch.tensor([1, 0])),
        (torch.tensor([[1.0, 2.0]]).double(), True, torch.tensor([[1.0, 2.0], [1.0, 2.0]])),
    ],
)
def test_value_gets_environment_axis_and_dtype(value, is_batched, expected):
    values = read_context_values({"task": {"x": value}}, len(expected), is_batched)
    torch.testing.assert_close(values, {"task": {"x": expected}}, check_stride=True)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ([1.0], "context must be a dict"),
        ({0: 1.0}, "context must be a dict"),
        ({"task": {"name": "walk"}}, r"context\['task'\]\['name'\] must be a number"),
        ({"x": None}, r"context\['x'\] must be a number"),
        ({"x": [[1], [1, 2]]}, r"context\['x'\] must be a number"),
        ({"x": [1, 2, 3]}, r"context\['x'\] has shape \[3\], but with 2 environments"),
    ],
)
def test_invalid_context_raises(context, message):
    with pytest.raises(mbrl.InputError, match=message):
        make_controller(PLANNER).act(np.zeros((2, 1)), context=context)


def test_objective_reads_context_of_each_environment_and_decision():
    def compute_reward(state, action, next_state, context):
        return -(next_state[:, 0] - context["task"]["target"]).square()

    mpc = make_controller(PLANNER, reward=compute_reward)
    for target in (np.float32([0.5, -0.3]), np.float32([-0.1, 0.2])):
        actions = mpc.act(np.zeros((2, 1)), context={"task": {"target": target}})
        assert actions[:, 0] == pytest.approx(target, abs=0.02)
    target += 10
    assert mpc.last_plan.score.tolist() == pytest.approx([0, 0], abs=1e-3)


class GainModel(mbrl.Model):
    """Adds the action, times the context's gain, to the state. It records the context's keys."""

    def start(self, observation):
        return (observation,)

    def apply_context(self, state, context):
        self.context_keys = sorted(context)
        return state[0], context["gain"][:, None]

    def step(self, state, action, noise):
        position = state[0] + state[1] * action
        return mbrl.Step((position, state[1]), position)


def test_model_reads_context_after_start_observe_and_masked_reset():
    objective = mbrl.Reward(compute_distance_reward)
    mpc = mbrl.MPC(GainModel(), PLANNER, objective, action_bounds=(-1, 1))
    for gain in ([2.0, 4.0], [-2.0, 5.0], [4.0, -4.0]):
        actions = mpc.act(np.zeros((2, 1)), context={"gain": gain})
        assert actions[:, 0] == pytest.approx(1 / np.array(gain), abs=0.02)
        mpc.reset([True, False])


def test_model_context_includes_goal():
    mpc = mbrl.MPC(GainModel(), PLANNER, mbrl.Goal(), action_bounds=(-1, 1))
    assert mpc.act([0.0], goal=[1.0], context={"gain": -2.0}) == pytest.approx([-0.5], abs=0.02)
    assert mpc.model.context_keys == ["gain", "goal"]
    with pytest.raises(mbrl.InputError, match="'goal', which is reserved"):
        mpc.act([0.0], goal=[1.0], context={"gain": 1.0, "goal": 2.0})


def test_apply_context_is_skipped_without_context():
    model = GainModel()
    model.start = lambda observation: (observation, torch.ones_like(observation))
    mpc = mbrl.MPC(model, PLANNER, mbrl.Reward(compute_distance_reward), action_bounds=(-1, 1))
    assert mpc.act([0.5]) == pytest.approx([0.5], abs=0.02)
    assert not hasattr(model, "context_keys")


def test_policy_reads_context_and_goal():
    def compute_action(features, noise, context):
        return context["gain"][:, None] * (context["goal"] - features)

    mpc = make_controller(PolicyOnly(horizon=2), policy=compute_action)
    mpc.act([[0.0], [0.5]], goal=[1.0], context={"gain": [0.5, -1.0]})
    assert mpc.last_plan.actions[..., 0].tolist() == [[0.5, 0.25], [-0.5, -1.0]]


def test_unread_goal_raises():
    with pytest.raises(mbrl.InputError, match="takes no goal"):
        make_controller(PLANNER).act([0.0], goal=[1.0])
