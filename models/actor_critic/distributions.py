"""The action distributions of a policy. A sample is a pure function of standard normal noise."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mbrl.control.action_space import BoxMapping
from mbrl.spaces import Categories

_MIN_STD, _MAX_STD = 0.03, 1.2


class SquashedGaussian(nn.Module):
    """A diagonal Gaussian whose samples pass through tanh into the action bounds.

    Args:
        bounds: the lower and upper action bounds [A].
        action_dim: the number of action dimensions A.

    Attributes:
        parameter_count: the number of network outputs: A means and A unbounded stds.
    """

    def __init__(self, bounds: Any, action_dim: int) -> None:
        super().__init__()
        self.parameter_count = 2 * action_dim
        self._mapping = BoxMapping(bounds, action_dim, torch.device("cpu"))

    def sample_actions(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Sample actions [B, A] for `parameters` [B, 2 A] and `noise` [B, A]; 0 gives the mode."""
        return self.squash_samples(self.sample_gaussian(parameters, noise)[0])

    def sample_gaussian(self, parameters: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return reparameterized samples [B, A] before tanh, and the Gaussian's std [B, A]."""
        mean, raw_std = parameters.chunk(2, dim=-1)
        std = raw_std.sigmoid() * _MAX_STD + _MIN_STD
        return torch.addcmul(mean, std, noise), std

    def squash_samples(self, samples: Tensor) -> Tensor:
        """Map Gaussian `samples` [B, A] to actions [B, A] in the task's units."""
        return self._mapping.to_device(samples.device).to_actions(samples.tanh())

    def estimate_entropy(self, samples: Tensor, std: Tensor) -> Tensor:
        """Estimate the mean entropy [...] per dimension, up to a constant, from single samples.

        Args:
            samples, std: [..., A], from `sample_gaussian`.
        """
        return (std.log() - 2 * (samples + softplus(-2 * samples))).mean(-1)


class MultiCategorical(nn.Module):
    """Independent softmax distributions over V discrete variables, with one-hot samples [A].

    Args:
        categories: the values of the variables.

    Attributes:
        parameter_count: the number of network outputs, which are the A logits.
    """

    variable_indices: Tensor
    category_indices: Tensor
    padding_indices: Tensor
    unpadding_indices: Tensor
    is_padding: Tensor

    def __init__(self, categories: Categories) -> None:
        super().__init__()
        self.parameter_count = categories.size
        # The variables are padded to [V, C], for the largest count C, to process them in one batch.
        counts = torch.tensor(categories.counts)
        is_padding = torch.arange(max(categories.counts)) >= counts[:, None]
        variable_indices, category_indices = (~is_padding).nonzero().T.contiguous()
        is_category = ~is_padding.flatten()
        self.register_buffer("variable_indices", variable_indices, persistent=False)
        self.register_buffer("category_indices", category_indices, persistent=False)
        self.register_buffer("padding_indices", is_category.cumsum(0) - 1, persistent=False)
        self.register_buffer("unpadding_indices", is_category.nonzero()[:, 0], persistent=False)
        self.register_buffer("is_padding", is_padding, persistent=False)

    def sample_actions(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Sample one-hot actions [B, A] for the logits `parameters` [B, A] and `noise` [B, A].

        The normal CDF makes the noise uniform, from which the Gumbel-max trick takes exact samples.
        Noise of 0 shifts all logits equally, and so gives the mode.
        """
        gumbel_noise = -torch.special.log_ndtr(noise).neg().log()
        indices = self._pad_variables(parameters + gumbel_noise).argmax(-1)
        return (indices[..., self.variable_indices] == self.category_indices).to(parameters.dtype)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        """Normalize `logits` [..., A] within each variable."""
        log_probabilities = self._pad_variables(logits).log_softmax(-1)
        return log_probabilities.flatten(-2).index_select(-1, self.unpadding_indices)

    def compute_entropy(self, log_probabilities: Tensor) -> Tensor:
        """Compute the exact mean entropy [...] per variable from `log_probabilities` [..., A]."""
        return -(log_probabilities.exp() * log_probabilities).sum(-1) / len(self.is_padding)

    def enumerate_alternatives(self, actions: Tensor) -> Tensor:
        """Return [B, A, A]: row j is `actions` [B, A] with j's variable set to category j."""
        is_same_variable = self.variable_indices[:, None] == self.variable_indices
        identity = torch.eye(self.parameter_count, dtype=actions.dtype, device=actions.device)
        return identity.where(is_same_variable, actions[:, None])

    def _pad_variables(self, values: Tensor) -> Tensor:
        """Reshape `values` [..., A] to [..., V, C], padded with -inf."""
        padded = values.index_select(-1, self.padding_indices).unflatten(-1, self.is_padding.shape)
        return padded.masked_fill(self.is_padding, -torch.inf)
