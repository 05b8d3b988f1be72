"""The outcome of one episode with a goal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GoalResult:
    """One episode. With waypoints, the goal is the last, and counts only after all the others.

    Attributes:
        goal: the goal as an observation vector [S], with None in the unconstrained features.
        distance: the distance from the initial state, in the units of the goal's features.
        steps: the environment steps until the goal was first reached: 0 if the episode began
            there, and None if it was never reached.
        at_end: whether the episode ended at the goal.
        outside_data: whether the controller reported that the goal is outside its training data.
    """

    goal: list[float | None]
    distance: float
    steps: int | None
    at_end: bool
    outside_data: bool = False

    @property
    def reached(self) -> bool:
        """Whether the goal was reached at any step."""
        return self.steps is not None

    def __str__(self) -> str:
        return f"goal {'reached' if self.reached else 'missed'}"
