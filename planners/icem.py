"""iCEM, a sample-efficient variant of the cross-entropy method."""

import math
from dataclasses import dataclass
from typing import Literal

import colorednoise
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mbrl.planner import Search
from mbrl.planners.cem import CEM
from mbrl.spaces import Array
from mbrl.validation import require_between


@dataclass(frozen=True, kw_only=True)
class ICEM(CEM):
    """Extends CEM with coloured noise and the reuse of elites (Pinneri et al. 2020).

    Each extension can be disabled: `beta=0`, `decay=1`, `keep_elites=False`, `shift_elites=False`,
    `add_mean=False`, `momentum=0`, `warm_start=False`, `execute="mean"`.

    Args:
        beta: the noise's power spectrum is 1 / f^beta along time. 0 is white, and more is smoother.
        decay: each iteration divides the population by this, down to twice the elites.
        reuse: the fraction of the elites that `keep_elites` and `shift_elites` reuse.
        keep_elites: whether they compete in the next iteration, with their stored scores.
        shift_elites: whether the next decision scores them again, shifted by one step.
        add_mean: whether the mean is a candidate of the last iteration.
    """

    beta: float = 2.0
    decay: float = 1.25
    reuse: float = 0.3
    keep_elites: bool = True
    shift_elites: bool = True
    add_mean: bool = True
    execute: Literal["mean", "best"] = "best"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(-10, 10, beta=self.beta)
        require_between(1, math.inf, decay=self.decay)
        require_between(0, 1, reuse=self.reuse)

    @property
    def populations(self) -> tuple[int, ...]:
        min_size = min(self.population, 2 * self.elite_count)
        sizes = (int(self.population * self.decay**-i) for i in range(self.iterations))
        return tuple(max(min_size, size) for size in sizes)

    @property
    def reused(self) -> int:
        """The number of elites that are reused."""
        return min(math.ceil(self.reuse * self.elite_count - 1e-9), self.population - 1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if self.horizon == 1:  # One step has no spectrum, and colorednoise fails on it.
            return super().draw(count, rng)
        shape = (count, self.horizon)
        noise = colorednoise.powerlaw_psd_gaussian(self.beta, shape, random_state=rng)
        # The unit variance of colorednoise excludes the variance of each sequence's mean.
        return noise / noise.std()

    def start(self, envs: int, action_dim: int, device: torch.device) -> Search:
        search = super().start(envs, action_dim, device)
        return search._replace(
            elites=search.mean.new_full((envs, self.reused, self.horizon, action_dim), math.nan),
            elite_scores=search.mean.new_full((envs, self.reused), -math.inf),
        )

    def propose(self, search: Search, noise: Tensor, iteration: int) -> Tensor:
        candidates = super().propose(search, noise, iteration)
        if self.shift_elites and iteration == 0:
            # The sample fills in where a shifted elite is NaN, as in its last step.
            samples = candidates.narrow(1, 0, self.reused)
            samples.copy_(samples.where(search.elites.isnan(), search.elites))
        if self.add_mean and iteration == self.iterations - 1 and noise.shape[1] > 1:
            candidates.select(1, -1).copy_(search.mean)
        return candidates

    def refit(self, search: Search, candidates: Tensor, scores: Tensor) -> Search:
        if self.keep_elites:
            candidates = torch.cat([candidates, search.elites.nan_to_num()], dim=1)
            scores = torch.cat([scores, search.elite_scores], dim=1)
        elites, scores = self.select_elites(candidates, scores)
        reused_count = self.reused
        return self.fit(search, elites, scores)._replace(
            elites=elites.narrow(1, 0, reused_count).contiguous(),
            elite_scores=scores.narrow(1, 0, reused_count).contiguous(),
        )

    def carry(self, search: Search, fresh: Search) -> Search:
        fresh = super().carry(search, fresh)
        if not self.shift_elites:
            return fresh
        return fresh._replace(elites=pad(search.elites, (0, 0, -1, 1), value=math.nan))
