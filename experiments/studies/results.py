"""The result of `study`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mbrl.errors import InputError
from mbrl.experiments.studies.comparison import Comparison
from mbrl.experiments.studies.figures import plot_horizons
from mbrl.experiments.studies.report import format_conclusions
from mbrl.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Study(Comparison):
    """The trials of a study and their analysis. Printing it shows the conclusions.

    Attributes:
        settings: the resolved settings, as in `study.json`.
        cells: a row for each finished trial, including random actions and those of `explain`.
        failures: the error message of each failed trial.
        played: the number of trials that this call ran.
        reused: the number of trials that it read from the study directory.
        out: the study directory, if there is one.
    """

    played: int
    reused: int
    out: Path | None

    @property
    def conclusions(self) -> list[str]:
        """One paragraph for each model, planner and budget."""
        return [*map(escape_control_characters, format_conclusions(self))]

    def best_horizon(self, model: str | None = None, planner: str | None = None) -> int:
        """Return the horizon with the highest mean.

        Args:
            model: the name of the only model to consider.
            planner: the name of the only planner to consider.
        """
        curves = [
            curve
            for curve in self.curves
            if model in (None, curve.model) and planner in (None, curve.planner)
        ]
        if not curves:
            raise InputError(f"No trial with model={model!r} and planner={planner!r} finished.")
        return max(curves, key=lambda curve: curve.mean(curve.best_horizon)).best_horizon

    def plot(self) -> Figure:
        """Plot the return, or the success rate, against the horizon."""
        return plot_horizons(self)

    def __repr__(self) -> str:
        failures = (f"Failed: {trial}: {message}" for trial, message in self.failures.items())
        return escape_control_characters("\n".join((*self.conclusions, *failures)))
