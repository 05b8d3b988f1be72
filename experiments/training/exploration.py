"""`explore`: learn a model without a reward, for any later goal or reward."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mbrl.experiments.config.request import Config
from mbrl.experiments.config.schedule import Schedule
from mbrl.experiments.diagnostics.figures import plot_contact_sheet
from mbrl.experiments.evaluation.goal_figures import plot_coverage
from mbrl.experiments.training.callbacks import Callback
from mbrl.experiments.training.online import Training, run_online_training
from mbrl.models import ValueSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Exploration(Training):
    """The result of `explore`, with the attributes of `Training`.

    Its `controller` takes goals. The returns in `metrics` are recorded but never learned from.
    """

    figure_file_name: ClassVar[str] = "coverage.png"

    def plot(self) -> Figure:
        """Plot the visited states over time or, for images, a sample of the frames."""
        if self.episodes and self.episodes.spec.image_shapes:
            return plot_contact_sheet(self.task, self.episodes)
        return plot_coverage(self.task, self.episodes)


def explore(
    task: Any,
    model: Any = None,
    *,
    steps: int | None = None,
    bonus: str | None = None,
    out: str | os.PathLike[str] | None = None,
    value: bool | ValueSettings | None = None,
    schedule: Schedule | None = None,
    config: Config | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Exploration:
    """Collect the episodes of `task` that are most informative for a model, and fit it.

    Args:
        bonus: what the planner maximizes, optionally with `:key=value,...`. `"disagreement"` (the
            default) is the variance between the model's members, and `"novelty"` is the distance
            from visited states. `"random"` is the baseline, which does not plan.
        task, model, steps, out, value, schedule, config, callbacks, options: as for `train`, with
            the bonus in place of the reward.

    Returns:
        A controller for goals, the episodes and the metrics.
    """
    options |= {
        "model": model,
        "steps": steps,
        "value": value,
        "bonus": bonus,
        "schedule": schedule,
    }
    return run_online_training("explore", Exploration, task, options, config, out, callbacks)
