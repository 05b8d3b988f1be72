"""The rewards of the exploration bonuses."""

import pytest
import torch
from fixtures.systems import Hairpin

import mbrl
from mbrl.models import Curiosity, Novelty


def test_novelty_increases_with_distance_from_the_data():
    log = Hairpin.make_log()
    episodes = mbrl.Episodes((x for x in log if x.observations.max() < 0.6), log.spec)
    bonus = Novelty(episodes.spec, 1.0)
    bonus.fit(episodes, torch.zeros(episodes.transitions), seed=0)
    observations = torch.tensor([[0.2, 0.2], [0.2, 0.2], [0.2, 0.75], [0.9, 0.9]])
    inside, near, far = bonus.rewards(mbrl.Trajectory(observations, None))
    assert 1.5 * inside < near < far


def test_curiosity_decays_with_rewards_and_penalizes_large_state_changes():
    episodes = Hairpin.make_log()[:5]
    bonus, weights = Curiosity(episodes.spec, 2.0, 0.1, 3.0), []
    for rewards in ([0, 0, 0, 0], [0, 0, 5, 5], [0, 5, 5, 5]):
        bonus.fit(episodes, torch.tensor(rewards).float(), seed=0)
        weights.append(bonus.weight.item())
    assert weights == pytest.approx([2, 2 * 5 / 8, 2 * 5 * 0.1])
    observations = torch.tensor([[0.0, 0], [0, 0], [1, 1]])
    at_rest, moving = bonus.rewards(mbrl.Trajectory(observations, None, disagreement=torch.ones(2)))
    assert at_rest == pytest.approx(1) and moving < 0.1
