"""A custom GRU to study beside the simulator: --models simulator examples/own_gru.py:trained"""

import torch

from mbrl.experiments import train
from mbrl.models import RecurrentModel


class GRU(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(5 + 1, 64), torch.nn.Linear(64, 5)

    def forward(self, observation, action, hidden):
        hidden = self.cell(torch.cat([observation, action], dim=1), hidden)
        return observation + self.head(hidden), hidden


def trained(steps=5000):
    model = RecurrentModel(GRU(), initial_state=torch.zeros(64))
    return train("cartpole-swingup", model, steps=steps, value=False).controller.model
