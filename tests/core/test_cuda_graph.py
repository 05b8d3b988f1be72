"""Overwriting the tensors that a CUDA graph reads. tests/gpu covers capture and replay."""

import pytest
import torch

from mbrl.model import InferenceOptions
from mbrl.models import RSSM, Ensemble
from mbrl.runtime.cuda_graph import copy_matching_tensors


@pytest.mark.parametrize("model_class", [Ensemble, RSSM])
def test_copy_matching_tensors_copies_all_weights_or_none(model_class):
    def build_model(action_dim, seed):
        return model_class(2, action_dim, seed=seed).tuned(InferenceOptions(torch.device("cpu")))

    def predict_rewards(model):
        noise = model.draw(3, torch.Generator().manual_seed(0))
        return model.rollout(model.start(torch.ones(1, 2)), torch.ones(3, 1, 4, 1), noise).rewards

    old, new = build_model(1, seed=0), build_model(1, seed=1)
    if model_class is RSSM:
        assert not copy_matching_tensors(old, new)  # The seed is one of its settings.
        new.config = old.config
    old_rewards, new_rewards = predict_rewards(old), predict_rewards(new)
    assert not old_rewards.equal(new_rewards)
    assert not copy_matching_tensors(old, build_model(2, seed=0))
    assert predict_rewards(old).equal(old_rewards)
    assert copy_matching_tensors(old, new)
    assert predict_rewards(old).equal(new_rewards)
