"""Learn a task with your own network. From the command line:

mbrl train gym:Pendulum-v1 --model examples/own_network.py:Network --steps 600 --out runs/mine
"""

import torch
from torch import nn

from mbrl.experiments import evaluate, train


class Network(nn.Module):
    """With no `fit` method, it is fitted to its squared error. The reward is learned beside it."""

    def __init__(self, observation_dim, action_dim):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(observation_dim + action_dim, 64),
            nn.SiLU(),
            nn.Linear(64, 64),
            nn.SiLU(),
            nn.Linear(64, observation_dim),
        )

    def forward(self, state, action):
        return state + self.layers(torch.cat([state, action], dim=-1))


if __name__ == "__main__":
    training = train("gym:Pendulum-v1", Network, steps=400, value=False)
    result = evaluate("gym:Pendulum-v1", training.controller.model, episodes=2)
    print(f"Mean return, where random actions get -1200: {result.mean:.0f}")
