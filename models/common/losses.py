"""The Gaussian likelihood, its standard deviation, and a group sparsity penalty."""

from torch import Tensor, nn

MIN_STD, MAX_STD = 1e-3, 3.0
"""Soft bounds on a predicted standard deviation, in standard deviations of its target."""


def compute_std(raw_std: Tensor) -> Tensor:
    """Map the network output `raw_std` [...] to a bounded standard deviation [...]."""
    return raw_std.sigmoid() * MAX_STD + MIN_STD


def compute_beta_nll(std: Tensor, residuals: Tensor) -> Tensor:
    """Compute the Gaussian negative log-likelihood weighted by `std` (Seitzer et al. 2022).

    Without the weight, a network explains difficult targets as noise and stops learning them.

    Args:
        std: the predicted standard deviations [...].
        residuals: the predicted means minus the targets [...].

    Returns:
        The mean loss, a scalar.
    """
    return (((residuals / std).square() / 2 + std.log()) * std.detach()).mean()


def compute_group_sparsity_penalty(layer: nn.Module) -> Tensor:
    """Compute a scalar penalty that drives entire input columns of a linear `layer` to zero.

    It is concave in the norm of each column, so it barely shrinks the columns that remain.
    """
    return (next(layer.parameters()).norm(dim=0) + 1e-3).sqrt().sum()
