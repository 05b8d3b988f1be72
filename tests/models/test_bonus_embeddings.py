"""Exploration bonuses bound to a model that predicts only embeddings."""

import numpy as np
import pytest
import torch

import mbrl
from mbrl.models import Curiosity, Novelty


class PixelModel(mbrl.Model, torch.nn.Module):
    """Embeds an image of two pixels as their values."""

    spec = mbrl.Spec.from_dimensions((1, 2, 1), 1)

    def __init__(self):
        torch.nn.Module.__init__(self)
        self.scale = torch.nn.Parameter(torch.tensor(0.1))

    def embed(self, observation):
        return self.scale * observation.flatten(1)


def test_novelty_rises_with_distance_from_visited_embeddings():
    rng = np.random.default_rng(0)
    images = rng.integers(10, size=(301, 1, 2, 1), dtype=np.uint8)
    episodes = mbrl.Episodes([mbrl.Episode(images, rng.normal(size=(300, 1)))])
    model, bonus = PixelModel(), Novelty(PixelModel.spec, 1.0)
    expected_keys = bonus.state_dict().keys()
    bonus.bind_model(model)
    bonus.fit(episodes, torch.zeros(300), seed=0)
    embeddings = torch.tensor([0.0, 0.5, 2, 8])[:, None].expand(-1, 2)
    visited, near, far = bonus.rewards(mbrl.Trajectory(embeddings, None))
    assert visited < near < far
    assert bonus.inputs.mean == pytest.approx([0.45, 0.45], abs=0.05)
    assert (bonus.reads, bonus.state_dict().keys()) == ({"embedding"}, expected_keys)


def test_curiosity_rejects_model_without_disagreement():
    with pytest.raises(mbrl.InputError, match="needs disagreement, which PixelModel"):
        Curiosity(PixelModel.spec, 1.0).bind_model(PixelModel())
