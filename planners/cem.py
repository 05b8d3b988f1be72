"""The cross-entropy method."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mbrl.planner import Search, gather_candidates
from mbrl.planners.sampling import SamplingPlanner
from mbrl.validation import require_between, require_choice, require_count


@dataclass(frozen=True, kw_only=True)
class CEM(SamplingPlanner):
    """Refits a diagonal Gaussian to the best candidates, as in PETS (Chua et al. 2018).

    Args:
        elites: the number of candidates that it is fitted to; at most half of the population.
        momentum: the fraction of the previous mean and standard deviation that a refit retains.
        warm_start: whether a decision starts from the previous one's mean. PlaNet's CEM does not.
        execute: `"mean"` or `"best"`. The best candidate exploits a learned model's errors more.
    """

    elites: int = 10
    momentum: float = 0.1
    warm_start: bool = True
    execute: Literal["mean", "best"] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(elites=self.elites)
        require_between(0, 1, momentum=self.momentum)
        require_choice("execute setting", self.execute, ("mean", "best"))

    @property
    def elite_count(self) -> int:
        """The number of elites K: `elites`, limited to half of the population."""
        return max(1, min(self.elites, self.population // 2))

    def refit(self, search: Search, candidates: Tensor, scores: Tensor) -> Search:
        return self.fit(search, *self.select_elites(candidates, scores))

    def select_elites(self, candidates: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best `candidates` [E, K, H, A] and their `scores` [E, K], best first."""
        elite_scores, indices = scores.topk(self.elite_count, dim=1)
        return gather_candidates(candidates, indices), elite_scores

    def fit(self, search: Search, elites: Tensor, scores: Tensor) -> Search:
        """Move the Gaussian toward those `elites` [E, K, H, A] whose `scores` [E, K] are finite."""
        is_finite = (scores > -math.inf).float().view(*scores.shape, 1, 1)
        finite_count = is_finite.sum(1, keepdim=True)
        weights = is_finite / finite_count.clamp(min=1)
        mean = (weights * elites).sum(1)
        deviations = elites - mean.unsqueeze(1)
        std = (weights * (deviations * deviations)).sum(1).sqrt()
        # This is 1 - momentum if any score is finite, and otherwise 0.
        step_size = finite_count.squeeze(1).clamp(max=1 - self.momentum)
        return search._replace(
            mean=search.mean.lerp(mean, step_size), spread=search.spread.lerp(std, step_size)
        )

    def plan(self, search: Search) -> Tensor:
        return search.mean if self.execute == "mean" else search.best

    def carry(self, search: Search, fresh: Search) -> Search:
        return super().carry(search, fresh) if self.warm_start else fresh
