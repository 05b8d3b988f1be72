"""The update-to-data ratio and the exploration noise of online training."""

import math
from dataclasses import dataclass

from mbrl.validation import require_between, require_count


@dataclass(frozen=True)
class Schedule:
    """When and how much `train` and `explore` update, and how they explore.

    The defaults are those for PETS without a value.

    Attributes:
        random_decisions: the number of random decisions before the first fit.
        fit_every: the decisions between two fits. Fits within an episode let the planner use what
            the model has just learned.
        updates: the model updates for each `fit_every` decisions. The end of an episode adds as
            many again.
        value_updates: the updates of the value and the policy for each `fit_every` decisions.
        growth: within an episode, a fit also waits until the data has grown by this fraction.
        optimism: the standard deviations of the particles' returns that are added to the score of
            a plan during collection.
        action_noise: the standard deviation of the noise on collected actions, where the bounds
            are -1 and 1. For discrete actions, the probability of a uniformly random action.
        final_updates: the maximum number of additional model updates after the last episode. By
            default it is 4,000 for `explore` and 0 for `train`.
    """

    random_decisions: int = 60
    fit_every: int = 32
    updates: int = 150
    value_updates: int = 70
    growth: float = 0.0
    optimism: float = 0.0
    action_noise: float = 0.0
    final_updates: int | None = None

    def __post_init__(self) -> None:
        require_count(
            random_decisions=self.random_decisions,
            fit_every=self.fit_every,
            updates=self.updates,
            value_updates=self.value_updates,
        )
        require_count(0, final_updates=self.final_updates or 0)
        require_between(
            0, 10, growth=self.growth, optimism=self.optimism, action_noise=self.action_noise
        )

    @classmethod
    def with_value(cls, decisions: float) -> Schedule:
        """Build the schedule for a model with a value.

        Args:
            decisions: the length of an episode. Every length gets the same number of updates.
        """
        return cls(
            random_decisions=math.ceil(decisions / 2),
            fit_every=math.ceil(decisions / 4),
            updates=100,
            growth=0.03,
            optimism=1.0,
            action_noise=0.2,
        )
