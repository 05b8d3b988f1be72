"""Standardization of features."""

import torch
from torch import Tensor

from mbrl.state_dtype import AdaptiveDtypeModule


def compute_moments(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mean and the standard deviation of each feature of `columns` [1, F, 1, N].

    Returns:
        As for `round_moments`.
    """
    std, mean = torch.std_mean(columns.double(), dim=3, correction=0, keepdim=True)
    return round_moments(mean[0], std[0], columns.dtype)


def round_moments(mean: Tensor, std: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Round the float64 `mean` and `std` [F, 1, 1] of values of `dtype`.

    Returns:
        The mean, in float64 only if `dtype` is, and the standard deviation in float32. That of a
        feature that varies only by its rounding error is exactly 0.
    """
    is_float64 = dtype == torch.float64
    std = std.where(std > (1e-15 if is_float64 else 1e-7) * mean.abs() + 1e-12, 0.0)
    return mean if is_float64 else mean.float(), std.float()


class Standardizer(AdaptiveDtypeModule):
    """Scales the last axis to mean 0 and standard deviation 1. A constant feature becomes 0.

    Its results are float32. It centres float64 values before it rounds them.

    Args:
        size: the number of features F.

    Attributes:
        mean, std: the statistics [F] of the data. The mean of float64 data is float64.
        scale: `1 / std` [F], or 0 for a constant feature.
    """

    adaptive_buffers = ("mean",)
    mean: Tensor
    std: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float32))
        self.register_buffer("std", torch.ones(size, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float32))

    def fit_statistics(self, rows: Tensor) -> None:
        """Set the statistics to those of `rows` [N, F]."""
        mean, std = (moment.flatten() for moment in compute_moments(rows.T[None, :, None]))
        self.assign_buffer("mean", mean)
        self.std.copy_(std)
        self.scale.copy_(std.reciprocal().where(std > 0, 0.0))

    def forward(self, values: Tensor) -> Tensor:
        """Standardize `values` [..., F]."""
        return (values - self.mean).float() * self.scale

    def denormalize(self, values: Tensor) -> Tensor:
        """Convert standardized `values` [..., F] back to the units and the dtype of the data."""
        return torch.addcmul(self.mean, values, self.std)
