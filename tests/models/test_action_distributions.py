"""The policy's action distributions."""

import math

import pytest
import torch

from mbrl.models.actor_critic.distributions import MultiCategorical, SquashedGaussian
from mbrl.spaces import Categories

PROBABILITIES = torch.tensor([0.3, 0.7, 0.1, 0.6, 0.3])
CATEGORICAL = MultiCategorical(Categories.from_counts([2, 3]))


def test_categorical_sample_frequencies_match_softmax():
    noise = torch.randn(20_000, 5, generator=torch.Generator().manual_seed(0))
    actions = CATEGORICAL.sample_actions(PROBABILITIES.log() + 3, noise)
    assert actions.mean(0) == pytest.approx(PROBABILITIES, abs=0.01)


def test_categorical_zero_noise_gives_mode():
    actions = CATEGORICAL.sample_actions(PROBABILITIES.log()[None], torch.zeros(1, 5))
    assert actions.tolist() == [[0, 1, 0, 1, 0]]


@pytest.mark.parametrize("counts", [[4], [2, 3], [3, 1, 5]])
@pytest.mark.parametrize("scale", [0, 1, 1e3, 1e38])
def test_categorical_samples_are_one_hot(counts, scale):
    categories = Categories.from_counts(counts)
    values = torch.randn(2, 200, categories.size, generator=torch.Generator().manual_seed(0))
    actions = MultiCategorical(categories).sample_actions(*(scale * values))
    assert categories.is_one_hot(actions.numpy())


def test_categorical_entropy_is_exact_mean_over_variables():
    log_probabilities = CATEGORICAL.compute_log_probabilities(PROBABILITIES.log() - 2)
    assert log_probabilities.exp() == pytest.approx(PROBABILITIES, abs=1e-6)
    uniform = CATEGORICAL.compute_log_probabilities(torch.zeros(5))
    assert CATEGORICAL.compute_entropy(uniform) == pytest.approx(math.log(6) / 2)


def test_categorical_alternatives_change_one_variable():
    categories = Categories.from_counts([2, 3])
    alternatives = CATEGORICAL.enumerate_alternatives(torch.tensor(categories.encode([[1, 2]])))
    assert categories.is_one_hot(alternatives.numpy())
    assert categories.decode(alternatives[0]).tolist() == [[0, 2], [1, 2], [1, 0], [1, 1], [1, 2]]


def test_gaussian_samples_span_asymmetric_bounds():
    noise = torch.tensor([[-1e3], [0], [1e3]])
    actions = SquashedGaussian(([1], [4]), 1).sample_actions(torch.zeros(3, 2), noise)
    assert actions.flatten().tolist() == [1, 2.5, 4]
