"""Success rates of episodes with a goal, and their confidence intervals."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from scipy import stats

from mbrl.experiments.collection.goal_result import GoalResult

_DISTANCE_BIN_COUNT = 3


@dataclass(frozen=True)
class Proportion:
    """A success rate with its 95% Wilson confidence interval.

    Attributes:
        share: the fraction of the episodes that succeeded.
        low, high: the ends of the interval.
        count: the number of episodes.
    """

    share: float
    low: float
    high: float
    count: int

    @classmethod
    def from_flags(cls, flags: list[bool]) -> Self:
        """Estimate the proportion of true values from one or more `flags`."""
        interval = stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
        return cls(statistics.fmean(flags), float(interval.low), float(interval.high), len(flags))

    def __str__(self) -> str:
        return f"{self.share:.0%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class DistanceBin:
    """The success rate of the episodes whose initial goal distances are `nearest` to `farthest`."""

    nearest: float
    farthest: float
    success: Proportion


class GoalResults(tuple[GoalResult, ...]):
    """The results of episodes with a goal.

    The rates exclude the episodes that started at their goal, and are None if all did.
    """

    @property
    def counted(self) -> list[GoalResult]:
        """The episodes that did not start at their goal."""
        return [result for result in self if result.steps != 0]

    @property
    def success(self) -> Proportion | None:
        """The rate of reaching the goal at any step."""
        flags = [result.reached for result in self.counted]
        return Proportion.from_flags(flags) if flags else None

    @property
    def success_at_end(self) -> Proportion | None:
        """The rate of being at the goal in the last step."""
        flags = [result.at_end for result in self.counted]
        return Proportion.from_flags(flags) if flags else None

    @property
    def steps_to_success(self) -> float | None:
        """The median number of environment steps to the goal, over the successful episodes."""
        steps = [result.steps for result in self if result.steps]
        return statistics.median(steps) if steps else None

    def group_by_distance(self) -> list[DistanceBin]:
        """Return the success rate in each third of the episodes, by initial goal distance."""
        ordered = sorted(self.counted, key=lambda result: result.distance)
        bins = []
        for indices in np.array_split(range(len(ordered)), _DISTANCE_BIN_COUNT):
            if results := [ordered[index] for index in indices]:
                success = Proportion.from_flags([result.reached for result in results])
                bins.append(DistanceBin(results[0].distance, results[-1].distance, success))
        return bins

    def to_dict(self) -> dict[str, Any]:
        """Return the rates and counts as JSON values."""
        return {
            "success": self.success and asdict(self.success),
            "success_at_end": self.success_at_end and asdict(self.success_at_end),
            "steps_to_success": self.steps_to_success,
            "by_distance": [asdict(distance_bin) for distance_bin in self.group_by_distance()],
            "began_at_goal": len(self) - len(self.counted),
            "outside_data": sum(result.outside_data for result in self),
        }
