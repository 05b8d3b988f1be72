"""Approach a cliff as closely as a 2% chance constraint allows under noisy dynamics."""

import torch

import mbrl
from mbrl.models import FunctionModel
from mbrl.planners import ICEM

CLIFF, NOISE_STD = 1.0, 0.05


def predict_position(position, action, noise):
    return position + 0.3 * action + NOISE_STD * noise


progress = mbrl.Reward(lambda position, action, next_position: next_position[:, 0])
cliff_constraint = mbrl.Constraint(
    lambda position, action, next_position: next_position[:, 0] - CLIFF, risk=0.02
)

if __name__ == "__main__":
    model = FunctionModel(predict_position, noise_dim=1, particles=200)
    objective = progress - 0.1 * mbrl.ActionChange() + cliff_constraint
    mpc = mbrl.MPC(model, ICEM(horizon=1, population=50), objective, action_bounds=(-1, 1))
    generator, position, path = torch.Generator().manual_seed(0), torch.zeros(1), []
    for _ in range(500):
        position = predict_position(
            position, mpc.act(position), torch.randn(1, generator=generator)
        )
        path.append(position.item())
    path = torch.tensor(path[10:])
    print(f"Mean distance from the cliff: {CLIFF - path.mean():.3f}")
    print(f"Fraction of steps beyond it: {(path > CLIFF).float().mean():.3f}")
