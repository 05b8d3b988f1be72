"""A policy's proposals and a terminal value in the MPC loop."""

import numpy as np
import pytest
import torch
from fixtures.systems import compute_distance_reward, make_controller

import mbrl
from mbrl.planners import CEM, ICEM, MPPI, PolicyOnly, RandomShooting


@pytest.mark.parametrize("planner_class", [RandomShooting, CEM, ICEM, MPPI])
def test_sampling_planner_scores_proposals_within_budget(planner_class):
    row_counts = []

    def compute_sparse_reward(state, action, next_state):
        row_counts.append(len(state))
        return ((action - 2.7).abs() < 1e-4).all(1).float()

    planner = planner_class(horizon=2, population=12)
    mpc = make_controller(
        planner,
        reward=compute_sparse_reward,
        bounds=([1] * 3, [3] * 3),
        policy=lambda x, noise: 2.7 + noise,
    )
    action = mpc.act(np.zeros((2, 3)))
    assert mpc._last_decision.state.planner_state.best_score.tolist() == [2, 2]
    assert sum(row_counts) == 2 * 2 * planner.budget
    assert ((action >= 1) & (action <= 3)).all()


def test_policy_only_skips_model_and_clamps_actions():
    mpc = make_controller(PolicyOnly(), lambda *_: 1 / 0, policy=lambda x, noise: x + noise)
    assert mpc.act([[0.25], [7.0]]).tolist() == [[0.25], [1.0]]
    with pytest.raises(mbrl.InputError, match="needs a policy"):
        make_controller(PolicyOnly())
    with pytest.raises(mbrl.PlanningError):
        make_controller(PolicyOnly(), policy=lambda x, noise: x * torch.nan).act([0.0])
    with pytest.raises(mbrl.InputError, match="from the policy"):
        make_controller(ICEM(), policy=lambda x, noise: x[:, 0]).act([0.0])


def test_terminal_value_outweighs_myopic_reward():
    value = mbrl.Value(lambda features: -10 * (features[:, 0] + 5) ** 2)
    objective = mbrl.Reward(compute_distance_reward) + value
    assert make_controller(ICEM(horizon=1)).act([0.0]) > 0.9
    assert make_controller(ICEM(horizon=1), reward=objective).act([0.0]) < -0.9


def test_optimism_adds_std_of_particle_returns():
    rewards = torch.tensor([1.0, 5.0]).view(1, 2, 1, 1)
    trajectory = mbrl.Trajectory(torch.zeros(2, 2, 1, 1, 1), torch.zeros(1, 1, 1, 1, 1), rewards)
    assert mbrl.Reward().optimistic(0.5)(trajectory, None).value.item() == pytest.approx(4)
