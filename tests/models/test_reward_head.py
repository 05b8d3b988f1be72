"""`RewardTerminationHead` on sparse rewards and terminations."""

import numpy as np
import pytest
import torch

from mbrl.models.common.replay_buffer import Transitions
from mbrl.models.common.reward_head import RewardTerminationHead


def make_transitions(states, rewards, terminations=None):
    """Return the transitions along `states` [N + 1, S] under zero actions."""
    states, rewards = torch.tensor(states).float(), torch.tensor(rewards).float()
    terminations = torch.zeros(len(rewards), dtype=bool) if terminations is None else terminations
    return Transitions(states[:-1], torch.zeros(len(rewards), 1), states[1:], rewards, terminations)


def test_head_generalizes_over_irrelevant_features():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (601, 4))
    head = RewardTerminationHead(4, 1)
    head.fit(make_transitions(states, np.abs(states[1:, 0]) < 0.3), 500, rng)
    probes = torch.tensor([[0.0, 6, -6, 6], [0.7, -6, 6, 6]])
    assert head(probes, torch.zeros(2, 1), probes)[0].tolist() == pytest.approx([1, 0], abs=0.15)


def test_head_learns_rare_reward_after_fit_without_rewards():
    rng = np.random.default_rng(0)
    states, head = rng.uniform(-1, 1, (1001, 2)), RewardTerminationHead(2, 1)
    for rewards in (np.zeros(1000), (np.abs(states[1:]) < 0.1).all(1)):
        transitions = make_transitions(states, rewards)
        head.fit(transitions, 300, rng)
    predicted = head(*transitions[:3])[0].detach().numpy()
    assert rewards.sum() == 7
    assert predicted[rewards].min() > 0.7
    assert predicted[~rewards].mean() < 0.02


def test_head_learns_terminations_periodic_in_an_angle():
    rng = np.random.default_rng(0)
    angles = rng.uniform(-np.pi, np.pi, (201, 1))
    terminations = torch.tensor(np.cos(angles[1:, 0]) < 0)
    head = RewardTerminationHead(1, 1, angles=[0])
    head.fit(make_transitions(angles, np.ones(200), terminations), 80, rng)
    probes = torch.pi * torch.tensor([[4.0], [5.0]])
    rewards, terminated = head(probes, torch.zeros(2, 1), probes)
    assert head.predicts_terminations
    assert (rewards.tolist(), terminated.tolist()) == ([1, 1], [False, True])
