"""Objective terms, combinators and constraints."""

import math
import time

import numpy as np
import pytest
import torch
from fixtures.systems import SEARCHES, compute_distance_reward, integrate_action, make_controller
from hypothesis import given
from hypothesis import strategies as st

import mbrl
from mbrl.control.ranking import compute_rank_scores
from mbrl.models import Ensemble, FunctionModel
from mbrl.objectives.base import Scores
from mbrl.planners import CEM, ICEM, Gradient

CPU = torch.device("cpu")
POSITION = mbrl.Reward(lambda state, action, next_state: next_state[:, 0])


def score_plan(
    objective, particles, actions=(0, 0, 0), step=0, previous_action=math.nan, spec=None
):
    """Score one plan whose `particles` each pass through a list of scalar states."""
    states = torch.tensor(particles, dtype=torch.float32).T[:, :, None, None, None]
    trajectory = mbrl.Trajectory(states, torch.tensor(actions).float().view(-1, 1, 1, 1, 1))
    context = mbrl.Context(torch.tensor([step]), torch.tensor([[float(previous_action)]]))
    value, violation = objective.bound(spec, CPU)(trajectory, context)
    return value.item() if violation is None else (value.item(), violation.item())


def make_upper_limit(limit, **options):
    return mbrl.Constraint(lambda state, action, next_state: next_state[:, 0] - limit, **options)


def test_discounted_and_until_weight_steps_and_terminal_value():
    particles, terminal = [[0, 1, 2, 4]], mbrl.Terminal(lambda state: 10 * state[:, 0])
    assert score_plan(2 * POSITION - POSITION, particles) == 7
    assert score_plan((POSITION + terminal).discounted(0.5), particles) == 1 + 1 + 1 + 5
    terminating = (POSITION + terminal).until(lambda state: state[:, 0] >= 2)
    assert score_plan(terminating, particles) == 3
    assert score_plan(terminating.discounted(0.5), [[0, 1, 2, math.nan]]) == 2


def test_risk_measures_reduce_the_returns_of_particles():
    particles = [[0, 9, 0, 0], [0, 0, 1, 0], [0, 0, 0, 3], [0, 1, 1, 5]]
    assert score_plan(POSITION, particles) == 5
    assert score_plan(POSITION.cvar(0.5), particles) == 2
    assert score_plan(POSITION.worst_case(), particles) == 1
    assert score_plan(POSITION.optimistic(2), particles) == pytest.approx(5 + 2 * math.sqrt(10))
    assert math.isnan(score_plan(POSITION.cvar(0.5), [*particles, [0, math.nan, 0, 0]]))


def test_action_change_starts_from_the_applied_action():
    assert score_plan(mbrl.ActionChange(), [[0] * 4], (1, 3, 2)) == 5
    assert score_plan(mbrl.ActionChange(), [[0] * 4], (1, 3, 2), previous_action=-2) == 14
    mpc = make_controller(CEM(horizon=1, iterations=8), reward=-1 * mbrl.ActionChange())
    mpc.act([0.0])
    assert mpc.act([0.0], previous_action=[0.6]) == pytest.approx(0.6, abs=0.01)


def test_track_advances_with_time_and_wraps_angles():
    track = mbrl.Track([9, 1, 2, 3])
    assert score_plan(track, [[0, 1, 2, 3]]) == 0
    assert score_plan(track, [[0, 1, 2, 3]], step=1) == -2
    spec = mbrl.Spec(("heading",), ("turn",), angles=(0,))
    track = mbrl.Track([9, 1, 2, 3], ["heading"])
    assert score_plan(track, [[0, 1 + 2 * math.pi, 2, 3.5]], spec=spec) == pytest.approx(-0.25)
    with pytest.raises(mbrl.InputError, match="'headng'"):
        mbrl.Track([0], ["headng"]).bound(spec, CPU)
    with pytest.raises(mbrl.InputError, match="features must be indices"):
        track.bound(None, CPU)


def test_masked_reset_restarts_only_that_environments_reference():
    mpc = make_controller(CEM(horizon=1, iterations=8), reward=mbrl.Track([0, 0.2, 0.7]))
    mpc.act(np.zeros((2, 1)))
    mpc.reset([True, False])
    assert mpc.act(np.zeros((2, 1)))[:, 0] == pytest.approx([0.2, 0.7], abs=0.01)


def test_disagreement_requires_an_ensemble_and_can_be_minimized_or_maximized():
    with pytest.raises(mbrl.InputError, match="Ensemble"):
        make_controller(CEM(), reward=mbrl.Disagreement())
    model = Ensemble(1, 1)  # Its biases are 0, so the members agree at input 0 and only there.
    for sign, expected_magnitude in ((-1, 0), (1, 1)):
        planner = CEM(horizon=1, iterations=8)
        mpc = mbrl.MPC(model, planner, sign * mbrl.Disagreement(), action_bounds=(-1, 1))
        assert abs(mpc.act([0.0])) == pytest.approx(expected_magnitude, abs=0.05)


def test_constraint_risk_ignores_the_worst_particles():
    particles = [[0, 3, 3, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert score_plan(make_upper_limit(1), particles) == (0, 1)
    assert score_plan(make_upper_limit(1, risk=0.25), particles) == (0, 0)
    assert score_plan(0 * make_upper_limit(1, risk=0.2), particles) == (0, 1)


@given(st.floats(-1e30, 1e30), st.floats(-1e30, 1e30), st.floats(1e-30, 1e30))
def test_feasible_plans_rank_above_infeasible_and_nan_plans(value, other_value, violation):
    ranks = compute_rank_scores(
        Scores(torch.tensor([value, other_value, math.nan]), torch.tensor([0, violation, 0]))
    )
    assert ranks[0] > ranks[1] > ranks[2]


@pytest.mark.parametrize("planner_class", SEARCHES)
def test_constraint_outranks_reward_and_infeasibility_is_reported(planner_class):
    mpc = make_controller(planner_class(horizon=1), reward=1e6 * POSITION + make_upper_limit(0.3))
    assert 0.2 < [mpc.act([0.0]) for _ in range(5)][-1] <= 0.3
    assert (mpc.last_plan.feasible, mpc.infeasible_decisions) == (True, 0)
    with pytest.warns(UserWarning, match="No plan"):
        assert mpc.act([5.0]) < -0.6
    assert (mpc.last_plan.feasible, mpc.infeasible_decisions) == (False, 1)


def test_constraint_rejects_boolean_results():
    objective = POSITION + mbrl.Constraint(lambda state, action, next_state: next_state[:, 0] < 1)
    with pytest.raises(mbrl.InputError, match="amount of the violation"):
        make_controller(CEM(), reward=objective).act([0.0])


@pytest.mark.parametrize(
    "model",
    [FunctionModel(integrate_action, numpy=True), FunctionModel(lambda s, a: (s + a).detach())],
)
def test_gradient_planner_rejects_a_model_without_gradients(model):
    objective = mbrl.Reward(compute_distance_reward) - mbrl.ActionChange()
    with pytest.raises(mbrl.InputError, match="no gradients through the dynamics"):
        mbrl.MPC(model, Gradient(), objective, action_bounds=(-1, 1)).act([0.0])


def test_gradient_planner_differentiates_a_large_ensemble_rollout():
    model, planner = Ensemble(1, 1, particles=5), Gradient(horizon=1, population=800, iterations=2)
    mpc = mbrl.MPC(model, planner, POSITION, action_bounds=(-1, 1))
    assert np.isfinite(mpc.act([0.0]))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("deadline", "iteration_count", "miss_count"), [(0.5, 1, 2), (3.5, 3, 0), (99, 6, 0)]
)
def test_deadline_stops_the_search_and_counts_misses(
    monkeypatch, deadline, iteration_count, miss_count
):
    calls = []  # Each call of the model takes one second of this clock.
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls))

    def step_slowly(state, action):
        calls.append(None)
        return state + action

    planner = ICEM(horizon=1, iterations=6)
    mpc = make_controller(planner, step_slowly, deadline=deadline, compile=False)
    mpc.warmup([0.5])
    calls.clear()
    for _ in range(2):
        assert mpc.act([0.5]) == pytest.approx(0.5, abs=0.1)
    assert (len(calls), mpc.missed_deadlines) == (2 * iteration_count, miss_count)


class TargetDistance(mbrl.Objective):
    def totals(self, trajectory, context, weights):
        return -(trajectory.observations[-1, ..., 0] - context.values["target"][:, None]).square()


@pytest.mark.parametrize("objective", [TargetDistance(), 2 * TargetDistance() + TargetDistance()])
def test_totals_may_be_a_tensor_and_a_missing_context_key_is_named(objective):
    mpc = make_controller(CEM(horizon=1, iterations=6), reward=objective)
    with pytest.raises(mbrl.InputError, match=r"totals reads the missing key 'target'.*\['gain'\]"):
        mpc.act([[0.0], [0.0]], context={"gain": 1})
    actions = mpc.act([[0.0], [0.0]], context={"target": [0.3, -0.2]})
    assert actions[:, 0] == pytest.approx([0.3, -0.2], abs=0.02)
