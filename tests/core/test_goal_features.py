"""The order of a goal's features, and the comparison of orientations."""

import numpy as np
import pytest
import torch
from fixtures.systems import integrate_action

import mbrl
from mbrl.models import FunctionModel
from mbrl.objectives.goal import ObservationGoal
from mbrl.planners import CEM

PLANE = mbrl.Spec(("x", "y"), ("u", "v"), (-1, -1), (1, 1))


def make_plane_controller(objective):
    model = FunctionModel(integrate_action)
    model.adopt(PLANE)
    return mbrl.MPC(model, CEM(horizon=1, iterations=8), objective)


@pytest.mark.parametrize("features", [["y", "x"], [1, 0]])
@pytest.mark.parametrize(
    "goal",
    [
        [0.5, -0.25],
        [[0.5, -0.25]] * 2,
        mbrl.Waypoints([0, 0], [0.5, -0.25]),
        {"x": -0.25, "y": 0.5},
        ObservationGoal([-0.25, 0.5]),
    ],
)
def test_goal_values_follow_the_order_of_the_features(features, goal):
    actions = make_plane_controller(mbrl.Goal(features)).act(np.zeros((2, 2)), goal)
    assert actions == pytest.approx(np.array([[-0.25, 0.5]] * 2), abs=0.02)


def test_goals_with_different_orders_reject_a_vector():
    mpc = make_plane_controller(mbrl.Goal(["y", "x"]) + mbrl.Goal(["x", "y"]))
    with pytest.raises(mbrl.InputError, match="dict by name"):
        mpc.act([0, 0], [0.5, -0.25])


@pytest.mark.parametrize("sign", [1, -1])
def test_track_treats_opposite_quaternions_as_equal(sign):
    spec = mbrl.Spec(("x", "q[0]", "q[1]", "q[2]", "q[3]"), ("u",), quaternions=("q[0]",))
    term = mbrl.Track([[0.6 * sign, 0.8 * sign, 0, 0, -2]], ["q", "x"])
    states = torch.tensor([[1.0, 0.6, 0.8, 0, 0]] * 2 + [[-2.0, -1, 0, 0, 0]]).view(3, 1, 1, 1, 5)
    rewards = term.bound(spec, torch.device("cpu")).rewards(
        mbrl.Trajectory(states, None), mbrl.Context(torch.zeros(1, dtype=torch.long), None)
    )
    assert rewards.flatten().tolist() == pytest.approx([-9, -0.8])


def test_nested_goal_names_features_by_path():
    model = FunctionModel(integrate_action)
    model.adopt(mbrl.Spec(("base", "tool/position"), ("u", "v"), (-1, -1), (1, 1)))
    mpc = mbrl.MPC(model, CEM(horizon=1, iterations=8), mbrl.Goal())
    action = mpc.act([0, 0], {"tool": {"position": 0.5}, "base": -0.25})
    assert action == pytest.approx([-0.25, 0.5], abs=0.02)
