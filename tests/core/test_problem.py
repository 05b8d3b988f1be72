"""Scoring a population in chunks."""

import pytest
from fixtures.systems import compute_distance_reward

import mbrl
from mbrl.models import RSSM, Ensemble, FunctionModel
from mbrl.planners import ICEM, Gradient

MODEL_FACTORIES = {
    "function": lambda: FunctionModel(lambda x, u, w: x + u + 0.1 * w, noise_dim=1, particles=4),
    "ensemble": lambda: Ensemble(1, 1, members=2, hidden=(8,), particles=4, propagation="ts-1"),
    "rssm": lambda: RSSM(1, 1, deterministic=4, stochastic=2, particles=4),
}


@pytest.mark.parametrize("planner", [ICEM(horizon=3, population=31), Gradient(horizon=3)])
@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_chunking_preserves_actions(model_name, planner, monkeypatch):
    model, row_counts = MODEL_FACTORIES[model_name](), []

    def compute_reward(state, action, next_state):
        row_counts.append(len(state))
        return compute_distance_reward(state, action, next_state)

    def run_decision():
        row_counts.clear()
        mpc = mbrl.MPC(model, planner, mbrl.Reward(compute_reward), action_bounds=(-1, 1))
        return mpc.act([[0.0], [2.0]]), max(row_counts)

    expected_actions, unchunked_row_count = run_decision()
    monkeypatch.setattr("mbrl.control.problem._MAX_CHUNK_ELEMENT_COUNT", 5000)
    actions, chunk_row_count = run_decision()
    assert actions == pytest.approx(expected_actions, abs=1e-3)
    assert chunk_row_count < unchunked_row_count / 2
