"""An ensemble's training data, bootstrap and explicit gradient."""

import numpy as np
import pytest
import torch
from fixtures.systems import make_random_episodes
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils import parameters_to_vector

from mbrl.models import Ensemble
from mbrl.models.common.losses import compute_beta_nll, compute_std
from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.models.ensemble.manual_backward import LossGradient
from mbrl.models.ensemble.regression_data import build_regression_data
from mbrl.models.ensemble.training import UpdateSettings, train_members


def test_members_train_on_bootstrap_samples():
    # The targets are 1 and -1 for the same input, so members trained on all rows would predict 0.
    inputs, targets = torch.zeros(4, 1), torch.tensor([[1.0, 0], [-1, 0], [1, 0], [-1, 0]])
    network = EnsembleMLP(12, (1, 3), torch.Generator().manual_seed(0))
    rng = np.random.default_rng(0)
    train_members(network, inputs, targets, UpdateSettings(200, 64, 0.1, 0.02), rng)
    assert network(torch.zeros(12, 1, 1))[:, 0].std() > 0.25


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("hidden", [(), (9,), (11, 6, 7)])
@pytest.mark.parametrize("has_terminations", [False, True])
def test_manual_gradient_matches_autograd(dtype, tolerance, hidden, has_terminations):
    generator = torch.Generator().manual_seed(len(hidden))
    network = EnsembleMLP(3, (4, *hidden, 5), generator)
    inputs, targets = torch.randn(3, 7, 13, generator=generator).split([4, 3], dim=1)
    targets[:, 2] = targets[:, 2] > 0
    for bias in network.biases:
        bias.data.normal_(generator=generator)
    mean, raw_std, logit = network(inputs).split(2, dim=1)
    loss = compute_beta_nll(compute_std(raw_std), mean - targets[:, :2])
    loss += has_terminations * binary_cross_entropy_with_logits(logit, targets[:, 2:])
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*network.parameters()])])

    compute_gradient = LossGradient(network, dtype, has_terminations=has_terminations)
    parameters = parameters_to_vector(network.parameters()).detach()
    actual = compute_gradient(parameters, inputs.to(dtype), targets)
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_histories_and_validation_split_respect_episode_boundaries():
    episodes = make_random_episodes(lambda x, a, rng: x + 1, 100 * np.arange(10)[:, None], 5)
    buffer, transform = ReplayBuffer(episodes), Ensemble(1, 1, history=2).feature_transform
    data = build_regression_data(buffer, buffer, transform, None)
    assert data.targets[0, 0].tolist() == [[1] * 30]
    assert (data.features[0, -2:] == 1).all()
    training, validation = buffer.split(0.2, np.random.default_rng(0))
    assert len(validation) == 2
    assert {*training, *validation} == {*episodes}
    next_states = build_regression_data(buffer, validation, transform, None).next_states
    expected = [x for episode in validation for x in episode.observations[3:, 0]]
    assert next_states.flatten().tolist() == expected
