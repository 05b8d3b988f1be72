"""Model-predictive path integral control."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.planner import INFEASIBLE, Search
from mbrl.planners.sampling import SamplingPlanner


@dataclass(frozen=True, kw_only=True)
class MPPI(SamplingPlanner):
    """Averages all candidates, weighted by exp(score / temperature) (Williams et al. 2017).

    Args:
        temperature: lower values concentrate the weight on the best candidates.
        relative: whether `temperature` is a multiple of the typical difference from the best score,
            which suits rewards of any scale. If not, it is the paper's lambda, in reward units.
    """

    population: int = 300
    iterations: int = 1
    temperature: float = 0.2
    relative: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.temperature < math.inf:
            raise InputError(f"temperature must be above 0, not {self.temperature!r}.")

    def refit(self, search: Search, candidates: Tensor, scores: Tensor) -> Search:
        best_score = scores.amax(1, keepdim=True)
        if scores.dtype == torch.float64:  # Scores under constraints always are.
            # Beside a feasible plan, an infeasible one has no weight and no effect on the scale.
            scores = scores.masked_fill(
                (scores < INFEASIBLE) & (best_score > INFEASIBLE), -math.inf
            )
        costs = best_score - scores  # All NaN if no score is finite.
        scale: Tensor | float = -self.temperature
        if self.relative:
            # The mean of the costs below their mean is robust to outliers. Unlike a median, it
            # needs no sorting.
            typical_cost = _compute_mean_below(costs, _compute_mean_below(costs, math.inf))
            scale = typical_cost.clamp(min=1e-30) * scale
        weights = (costs / scale).softmax(1)
        if weights.dtype != candidates.dtype:
            weights = weights.to(candidates.dtype)
        mean = (weights.view(*weights.shape, 1, 1) * candidates).sum(1)
        return search._replace(mean=torch.where(mean.isnan(), search.mean, mean))

    def plan(self, search: Search) -> Tensor:
        return search.mean


def _compute_mean_below(costs: Tensor, limit: Tensor | float) -> Tensor:
    """Return the mean [E, 1] of those `costs` [E, N] that are below `limit`."""
    is_below = costs < limit
    total = (costs * is_below).nansum(1, keepdim=True)
    return total / is_below.sum(1, keepdim=True).clamp(min=1)
