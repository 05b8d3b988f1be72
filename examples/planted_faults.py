"""Inject faults into a controller that parks a cart, and let a study attribute the regret."""

from pathlib import Path

import torch

from mbrl.experiments import study

CART = Path(__file__).with_name("cart.xml")


def predict_exactly(state, action):
    velocity = state[:, 1:] + 0.3 * action
    return torch.cat([state[:, :1] + 0.1 * velocity, velocity], dim=1)


def predict_with_drift(state, action):
    return predict_exactly(state, action) + torch.tensor([0.15, 0.0])


def compute_parking_reward(state, action, next_state):
    return -(next_state[:, 0] - 1).abs()


def decompose_regret(model, planner, budget, horizons):
    settings = {
        "budget": budget,
        "reward": compute_parking_reward,
        "episode_steps": 25,
        "workers": 0,
    }
    return study(CART, model, planner, horizons, seeds=5, explain=True, **settings).losses


if __name__ == "__main__":
    myopic, biased = decompose_regret(
        predict_with_drift, "cem:iterations=2", budget=100, horizons=[1, 6]
    )
    (under_budgeted,) = decompose_regret(
        predict_exactly, "cem:iterations=2", budget=2, horizons=[6]
    )
    faults = {"Horizon 1": myopic, "A biased model": biased, "A budget of 2": under_budgeted}
    assert [regret.cause for regret in faults.values()] == ["short sight", "model error", "search"]
    for fault, regret in faults.items():
        print(f"{fault} loses most to {regret.cause}: {regret.means[regret.cause]:.1f}")
