"""Presampled planner noise. Sampling in each iteration would cost more than a cheap rollout."""

import numpy as np
import torch
from torch import Tensor

from mbrl.planner import Planner

_SPARE_SEQUENCE_COUNT = 2**15
_MAX_BLOCK_ELEMENT_COUNT = 2**23
"""The values that are sampled at once. Coloured noise temporarily needs many times their memory."""


class NoiseBank:
    """Noise sequences on the device. A population's noise is a slice at a random offset.

    Attributes:
        sequences: [H, sequence count]. Time is the first axis, as in rollouts.
    """

    def __init__(
        self,
        planner: Planner,
        environment_count: int,
        action_dim: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.environment_count, self.action_dim = environment_count, action_dim
        rng = np.random.default_rng(seed)
        block_size = _MAX_BLOCK_ELEMENT_COUNT // planner.horizon
        slice_sizes = [environment_count * size * action_dim for size in planner.populations]
        sequence_count = 2 * max(slice_sizes) + min(_SPARE_SEQUENCE_COUNT, block_size)
        sequences = np.empty((planner.horizon, sequence_count), np.float32)
        for block in np.array_split(sequences, -(-sequence_count // block_size), axis=1):
            block[:] = planner.draw(block.shape[1], rng).T
        self.sequences = torch.from_numpy(sequences).to(device)
        self._offset_limits = [sequence_count - size for size in slice_sizes]

    def sample_offsets(self, rng: np.random.Generator) -> list[int]:
        """Sample the offset [iterations] of each iteration's slice."""
        fractions = rng.random(len(self._offset_limits)).tolist()
        return [int(x * limit) for x, limit in zip(fractions, self._offset_limits, strict=True)]

    def get_noise(self, population: int, offset: int | Tensor) -> Tensor:
        """Return the noise [E, N, H, A] at `offset`. It must not be changed in place."""
        horizon, sequence_count = self.sequences.shape
        environment_count, stride = self.environment_count, population * self.action_dim
        if isinstance(offset, int):
            shape = (environment_count, population, horizon, self.action_dim)
            strides = (stride, self.action_dim, sequence_count, 1)
            return self.sequences.as_strided(shape, strides, offset)
        # A view would freeze the offset into a CUDA graph, which must read it in each replay.
        noise = self.sequences.unfold(1, environment_count * stride, 1)[:, offset[None]]
        return noise.reshape(horizon, environment_count, population, -1).permute(1, 2, 0, 3)
