"""Wrapping, differences and means of angles. `angles` lists the indices of such features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mbrl.indexing import get_index_tensor


def wrap_angles(radians: Tensor) -> Tensor:
    """Wrap `radians` to [-pi, pi]."""
    return radians - 2 * math.pi * (radians / (2 * math.pi)).round()


def subtract_wrapped(first: Tensor, second: Tensor, angles: Sequence[int]) -> Tensor:
    """Return `first - second` [..., S], with the features at `angles` wrapped to [-pi, pi]."""
    differences = first - second
    if angles:
        indices = get_index_tensor(angles, differences)
        differences[..., indices] = wrap_angles(differences[..., indices])
    return differences


def encode_angles(values: Tensor, angles: Sequence[int]) -> Tensor:
    """Replace the features of `values` [..., S] at `angles` by their cosines, and append sines."""
    if not angles:
        return values
    indices = get_index_tensor(angles, values)
    radians = values.index_select(-1, indices)
    return torch.cat([values.index_copy(-1, indices, radians.cos()), radians.sin()], dim=-1)


def compute_feature_scales(encoded_std: Tensor, angles: Sequence[int]) -> Tensor:
    """Compute each feature's scale [S] from the standard deviations of `encode_angles`' result.

    A constant feature has the scale 1. An angle has the root mean square distance of its points on
    the unit circle from their mean.
    """
    scales, sine_std = encoded_std.split([len(encoded_std) - len(angles), len(angles)])
    scales = scales.clone()
    scales[list(angles)] = scales[list(angles)].hypot(sine_std)
    return scales.where(scales > 0, 1.0)


def compute_circular_mean(values: Tensor, axis: int, angles: Sequence[int]) -> Tensor:
    """Average `values` [..., S] along `axis`. Angles are first unwrapped around the first one."""
    mean, radians = values.mean(axis), values[..., list(angles)]
    reference = radians.narrow(axis, 0, 1)
    mean[..., list(angles)] = (reference + wrap_angles(radians - reference)).mean(axis)
    return mean
