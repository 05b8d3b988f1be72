"""The order of plans under constraints, at any scale of rewards and violations."""

import math

import numpy as np
import pytest
import torch
from fixtures.systems import SEARCHES, make_controller
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.control.ranking import compute_rank_scores
from mbrl.objectives.base import Scores
from mbrl.planner import INFEASIBLE
from mbrl.planners import MPPI

VALUES = st.floats(width=32, allow_nan=False, allow_infinity=False)
SCALES = [(1e-12, 1e-12), (1e-12, 1e30), (1e30, 1e-12), (1e30, 1e30)]


def rank_plans(values, violations):
    return compute_rank_scores(Scores(torch.tensor(values), torch.tensor(violations))).tolist()


@given(VALUES, VALUES)
def test_feasible_plans_keep_the_order_of_their_values(first, second):
    ranks = rank_plans([first, second], [0.0, 0.0])
    assert np.sign(ranks[0] - ranks[1]) == np.sign(first - second)
    assert min(ranks) > INFEASIBLE
    assert ranks[0] == first or abs(first) > 1e33


@given(st.floats(2.0**-140, 2.0**126, width=32))
def test_adjacent_violations_outweigh_any_value(violation):
    larger = float(np.nextafter(np.float32(violation), np.float32(math.inf)))
    first, second = rank_plans([-3e38, 3e38], [violation, larger])
    assert INFEASIBLE > first > second > np.finfo(np.float32).min


@pytest.mark.parametrize(("value", "violation"), SCALES)
def test_value_orders_equal_violations_and_non_finite_values_rank_last(value, violation):
    ranks = rank_plans([1.001 * value, value, -value, math.inf, math.nan], [violation] * 5)
    assert ranks[0] > ranks[1] > ranks[2] > ranks[3] == ranks[4] == -math.inf


@pytest.mark.parametrize(("reward_scale", "violation_scale"), SCALES)
@pytest.mark.parametrize("planner_class", SEARCHES)
def test_planners_satisfy_constraints_at_any_scale(planner_class, reward_scale, violation_scale):
    objective = mbrl.Reward(lambda x, u, y: -reward_scale * (y[:, 0] + 0.4).square())
    objective += mbrl.Constraint(lambda x, u, y: violation_scale * y[:, 0])
    mpc = make_controller(planner_class(horizon=1), reward=objective)
    assert mpc.act([0.0]) == pytest.approx(-0.4, abs=0.03)
    assert mpc.infeasible_decisions == 0
    with pytest.warns(UserWarning, match="No plan"):
        assert mpc.act([2.0]) < -0.95
    assert mpc.infeasible_decisions == 1


def test_mppi_weights_ignore_any_number_of_infeasible_plans():
    planner, candidates = MPPI(horizon=1), torch.linspace(-1, 1, 100).view(1, -1, 1, 1)
    violation = torch.arange(-4.0, 96).clamp(min=0)[None]
    scores = compute_rank_scores(Scores(candidates[..., 0, 0], violation))
    search = planner.start(1, 1, torch.device("cpu"))
    expected = planner.refit(search, candidates[:, :5], scores[:, :5]).mean
    torch.testing.assert_close(planner.refit(search, candidates, scores).mean, expected)


@pytest.mark.parametrize("planner_class", SEARCHES)
def test_reward_is_optimized_under_an_unavoidable_violation(planner_class):
    objective = mbrl.Reward(lambda x, u, y: -(y[:, 0] - 1.5).square())
    objective += mbrl.Constraint(lambda x, u, y: x[:, 0])
    with pytest.warns(UserWarning, match="No plan"):
        action = make_controller(planner_class(horizon=1), reward=objective).act([1.0])
    assert action == pytest.approx(0.5, abs=0.03)
