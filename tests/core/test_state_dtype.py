"""The dtype of a controller's states, together with users' code that computes in float32."""

import numpy as np
import pytest
import torch

import mbrl
from mbrl.models import FunctionModel
from mbrl.planners import ICEM, SamplingPlanner

NORTHING, LONGITUDE = 4e6, 122.0


def move_point(state, action):
    return state + 0.1 * action


def build_controller(model, objective, planner=None):
    return mbrl.MPC(model, planner or ICEM(horizon=3), objective, action_bounds=(-1, 1))


def run_steps(mpc, state, step_size=0.1, **arguments):
    state = np.array(state, float)
    for _ in range(15):
        state = state + step_size * mpc.act(state, **arguments).astype(float)
    return state


class Quadratic(mbrl.StepReward):
    def rewards(self, trajectory, context):
        return -((trajectory.observations[1:] - 0.5) @ torch.eye(1)).square().sum(-1)


class WeightedMean(SamplingPlanner):
    def refit(self, search, candidates, scores):
        return search._replace(mean=torch.einsum("en,enha->eha", scores.softmax(1), candidates))


def test_float32_objective_class_plans_on_float64_states_unless_it_loses_their_steps():
    mpc = build_controller(FunctionModel(move_point, numpy=True), Quadratic())
    assert run_steps(mpc, [0.0]) == pytest.approx([0.5], abs=0.05)
    assert mpc.last_plan.states.dtype == torch.float64
    mpc.reset()
    with pytest.raises(mbrl.InputError, match="the objective computes in float32"):
        mpc.act([NORTHING])


def test_float32_planner_plans_on_float64_states():
    model = FunctionModel(move_point, numpy=True)
    mpc = build_controller(model, mbrl.Goal(), WeightedMean(horizon=3))
    state = run_steps(mpc, [NORTHING], goal=[NORTHING + 0.4])
    assert state - NORTHING == pytest.approx([0.4], abs=0.05)


def test_partial_reset_to_an_offset_selects_float64():
    mpc = build_controller(FunctionModel(move_point), mbrl.Goal())
    mpc.act([[0.0], [0.0]], goal=[1.0])
    mpc.reset([False, True])
    goal = np.array([[0.4], [NORTHING + 0.4]])
    assert np.abs(run_steps(mpc, [[0.0], [NORTHING]], goal=goal) - goal).max() < 0.05


def test_model_with_a_context_keeps_small_steps():
    model = FunctionModel(lambda state, action, context: state + context["gain"][:, None] * action)
    mpc, expected = build_controller(model, mbrl.Goal(scale=1e-6)), LONGITUDE + 4e-6
    state = run_steps(mpc, [LONGITUDE], 1e-6, goal=[expected], context={"gain": 1e-6})
    assert abs(state[0] - expected) < 5e-7


@pytest.mark.parametrize("reader", ["model", "reward"])
def test_large_context_value_keeps_its_fraction(reader):
    start_time = 1.8e9

    def predict_state(state, action, context):
        return state + action - (context["time"][:, None] - start_time)

    def compute_reward(state, action, next_state, context):
        return -(action[:, 0] - (context["time"] - start_time)).square()

    if reader == "model":
        model, reward = predict_state, lambda s, a, n: -(n - s)[:, 0].square()
    else:
        model, reward = move_point, compute_reward
    planner = ICEM(horizon=1, iterations=6)
    mpc = build_controller(FunctionModel(model), mbrl.Reward(reward), planner)
    mpc.act([0.0], context={"time": 0.0})
    for expected in (0.25, -0.5):
        action = mpc.act([0.0], context={"time": start_time + expected})
        assert action == pytest.approx([expected], abs=0.05)


def test_float32_model_takes_a_large_constant_and_warns_about_lost_steps():
    def build_linear_controller(gains):
        model = FunctionModel(lambda s, a: s @ torch.eye(2) + a @ torch.tensor([gains]))
        return build_controller(model, mbrl.Reward(lambda s, a, n: n[:, 0]))

    assert build_linear_controller([0.1, 0.0]).act([0.0, 3e5])[0] > 0.5
    with pytest.warns(UserWarning, match="Feature 1 is about 122, where float32 loses its steps"):
        build_linear_controller([0.1, 1e-6]).act([0.0, LONGITUDE])
