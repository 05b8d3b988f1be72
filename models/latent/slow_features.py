"""An embedding of latents in which distance grows with the time between them."""

import torch
from torch import Tensor, nn

from mbrl.spaces import Array

_EMBEDDING_SIZE = 8
_RIDGE = 1e-3


class SlowFeatures(nn.Module):
    """Projects latents on the directions that change least in a step, relative to their range.

    This is slow feature analysis (Wiskott and Sejnowski 2002), which has a closed form. The
    directions are scaled so that distances approximate the commute times of the data. Velocities
    and noise then have little weight, and features that are constant in an episode have none.
    """

    mean: Tensor
    directions: Tensor

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(latent_dim))
        self.register_buffer("directions", torch.eye(latent_dim, _EMBEDDING_SIZE))

    def forward(self, latents: Tensor) -> Tensor:
        """Convert `latents` [..., L] to embeddings [..., 8] whose mean variance is 1."""
        return (latents - self.mean) @ self.directions

    def fit(self, latents: Tensor, lengths: Array) -> None:
        """Fit the directions to the concatenated `latents` [N, L] of episodes of `lengths`."""
        rows = latents.double().cpu()
        trajectories = rows.split(lengths.tolist())
        differences = torch.cat([trajectory.diff(dim=0) for trajectory in trajectories])
        centered = torch.cat([trajectory - trajectory.mean(0) for trajectory in trajectories])
        step_covariance, episode_covariance = (
            part.T @ part / max(1, len(part)) for part in (differences, centered)
        )
        ridge = _RIDGE * (step_covariance.diagonal().mean() + 1e-9) * torch.eye(rows.shape[1])
        whitening = torch.linalg.cholesky(step_covariance + ridge).inverse().T
        variances, axes = torch.linalg.eigh(whitening.T @ episode_covariance @ whitening)
        variances, directions = variances[-_EMBEDDING_SIZE:], whitening @ axes[:, -_EMBEDDING_SIZE:]
        directions *= variances / ((rows @ directions).var(0, correction=0) + 1e-12)
        directions /= ((rows @ directions).var(0, correction=0).mean() + 1e-12).sqrt()
        self.directions.zero_()[:, : directions.shape[1]] = directions
        self.mean.copy_(latents.mean(0))
