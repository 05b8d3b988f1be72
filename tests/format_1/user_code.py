"""The user-defined tasks, models, planner and functions of the stored directories.

Do not edit or reformat these definitions: `config.json` holds a digest of their source text, and
a run does not resume if that digest differs.
"""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from torch import nn

import mbrl
from mbrl.planners import SamplingPlanner


class PointEnv(gymnasium.Env):
    """A point in the plane with velocity control. It renders with NumPy, without OpenGL."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Box(-10, 10, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.3, 0.3, 2)
        return self.position.copy(), {}

    def step(self, action):
        self.position = self.position + 0.2 * np.asarray(action, np.float64)
        return self.position.copy(), self.compute_reward(), False, False, {}

    def compute_reward(self):
        return -float(np.square(self.position - 0.2).sum())

    def render(self):
        axis = np.linspace(-1, 1, 64)
        rows, columns = (np.abs(axis - coordinate) < 0.3 for coordinate in self.position)
        return (np.outer(rows, columns)[..., None] * [255, 160, 60]).astype(np.uint8)


class SparsePointEnv(PointEnv):
    """The reward is 0 wherever `position[0]` is below 0.2."""

    def compute_reward(self):
        return max(0.0, float(self.position[0]) - 0.2)


def compute_reward(state, action, next_state):
    return -(next_state + 0.4).square().sum(1) - 0.01 * action.square().sum(1)


def predict_next_state(state, action):
    return state + 0.15 * action


class ResidualNetwork(nn.Module):
    """Its attribute names equal names inside mbrl, which a key migration must not rename here."""

    def __init__(self, observation_dim, action_dim):
        super().__init__()
        self.entry = nn.Linear(observation_dim + action_dim, 8)
        self.recall = nn.Linear(8, observation_dim)
        self.worth = nn.Parameter(torch.full((observation_dim,), 0.5))
        self.spread = nn.Parameter(torch.ones(observation_dim))

    def forward(self, state, action):
        hidden = self.entry(torch.cat([state / self.spread, action], dim=1)).tanh()
        return state + self.worth * self.recall(hidden)


class LeastSquaresModel(mbrl.Model, nn.Module):
    """Linear dynamics with its own `fit(episodes)`."""

    def __init__(self, observation_dim, action_dim):
        nn.Module.__init__(self)
        self.register_buffer("gains", torch.zeros(observation_dim + action_dim, observation_dim))

    def fit(self, episodes):
        inputs = np.concatenate([np.hstack([x.observations[:-1], x.actions]) for x in episodes])
        targets = np.concatenate([np.diff(x.observations, axis=0) for x in episodes])
        self.gains.copy_(torch.from_numpy(np.linalg.lstsq(inputs, targets)[0]))

    def step(self, state, action, noise):
        next_state = state + torch.cat([state, action], dim=1) @ self.gains
        return mbrl.Step(next_state, next_state)


class RecurrentNetwork(nn.Module):
    """The `step` of a `RecurrentModel` with a hidden state of size 4."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 4), nn.Linear(4, 2)

    def forward(self, observation, action, hidden):
        hidden = self.cell(torch.cat([observation, action], dim=1), hidden)
        return observation + self.head(hidden), hidden


@dataclass(frozen=True, kw_only=True)
class HillClimbing(SamplingPlanner):
    """Samples around the best plan, with a standard deviation that decays in each iteration."""

    decay: float = 0.6

    def refit(self, search, candidates, scores):
        return search._replace(mean=search.best, spread=self.decay * search.spread)
