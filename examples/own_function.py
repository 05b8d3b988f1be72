"""Swing a pendulum up, with its equations as the model."""

import gymnasium
import torch

import mbrl
from mbrl.models import FunctionModel
from mbrl.planners import ICEM


def dynamics(state, action, mass=1.0):
    """Gymnasium's pendulum, whose state is the angle's cosine and sine, and its speed."""
    cos, sin, speed = state.unbind(-1)
    speed = (speed + 0.05 * (15 * sin + 3 * action[:, 0] / mass)).clamp(-8, 8)
    angle = torch.atan2(sin, cos) + 0.05 * speed
    return torch.stack([angle.cos(), angle.sin(), speed], dim=-1)


def reward(state, action, next_state):
    cos, sin, speed = next_state.unbind(-1)
    return -(torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * action[:, 0] ** 2)


if __name__ == "__main__":
    model, planner = FunctionModel(dynamics), ICEM(horizon=25)
    mpc = mbrl.MPC(model, planner, mbrl.Reward(reward), action_bounds=(-2, 2))
    env = gymnasium.make("Pendulum-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(100):
        observation, *_ = env.step(mpc.act(observation))
    print(f"Height of the tip, where 1 is upright: {observation[0]:.3f}")
