"""The sample, score and update loop that all sampling planners share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbrl.planner import Planner, Scorer, Search


@dataclass(frozen=True, kw_only=True)
class SamplingPlanner(Planner):
    """Samples, clips and scores candidates. A subclass overrides `propose`, `refit` or both."""

    def propose(self, search: Search, noise: Tensor, iteration: int) -> Tensor:
        """Sample candidates [E, N, H, A], by default from the Gaussian of `search`.

        Args:
            search: the planner's state.
            noise: [E, N, H, A], from `draw`.
            iteration: the index of this iteration in the decision.
        """
        return torch.addcmul(search.mean.unsqueeze(1), search.spread.unsqueeze(1), noise)

    def refit(self, search: Search, candidates: Tensor, scores: Tensor) -> Search:
        """Return the state with its sampling distribution updated; by default it is unchanged.

        Args:
            search: the planner's state, whose `best` already includes these candidates.
            candidates: [E, N, H, A], clipped to [-1, 1].
            scores: [E, N], -inf for a plan whose prediction failed.
        """
        return search

    def improve(self, search: Search, score: Scorer, noise: Tensor, iteration: int) -> Search:
        # Clipping, unlike truncation, puts mass on the bounds, where good actions often lie.
        candidates = self.propose(search, noise, iteration).clamp(-1, 1)
        # `iteration` is tested last, so that without proposals one compiled graph serves them all.
        if search.proposals is not None and iteration == 0:
            candidates[:, -self.proposals :] = search.proposals
        scores = score(candidates)
        return self.refit(search.remember(candidates, scores), candidates, scores)
