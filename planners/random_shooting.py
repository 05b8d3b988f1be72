"""Random shooting."""

from dataclasses import dataclass, field

import numpy as np

from mbrl.planner import Search
from mbrl.planners.sampling import SamplingPlanner
from mbrl.spaces import Array


@dataclass(frozen=True, kw_only=True)
class RandomShooting(SamplingPlanner):
    """Executes the best of one population of uniformly sampled plans, with no warm start.

    Args:
        spread: half the width of the uniform distribution. Above 1, more actions lie on the bounds.
    """

    population: int = 300
    iterations: int = field(default=1, init=False, repr=False)
    spread: float = 1.0

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-1, 1, (count, self.horizon))

    def carry(self, search: Search, fresh: Search) -> Search:
        return fresh
