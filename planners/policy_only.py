"""The policy's action, with no search."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from mbrl.planner import Planner, Scorer, Search


@dataclass(frozen=True, kw_only=True)
class PolicyOnly(Planner):
    """Executes the mode of the controller's policy, and scores no plan.

    Args:
        horizon: the number of the policy's decisions that `MPC.last_plan` reports.
    """

    horizon: int = 1
    population: int = field(default=1, init=False, repr=False)
    iterations: int = field(default=1, init=False, repr=False)
    spread: float = field(default=1.0, init=False, repr=False)

    searches: ClassVar[bool] = False

    @property
    def budget(self) -> int:
        return 0

    def with_budget(self, budget: int) -> PolicyOnly:
        return self

    def improve(self, search: Search, score: Scorer, noise: Tensor, iteration: int) -> Search:
        has_nan = search.mean.isnan().flatten(1).any(1)
        return search._replace(
            best=search.mean, best_score=has_nan.float().masked_fill(has_nan, -math.inf)
        )
