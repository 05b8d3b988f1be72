"""The `mbrl study` command."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import (
    ControlCommand,
    Count,
    Counts,
    Directory,
    GoalArguments,
    get_declared_values,
)


@dataclass(frozen=True, kw_only=True)
class Study(ControlCommand, GoalArguments):
    """Find the best planning horizon, and explain the others' regret. Repeat it to resume."""

    out: Path
    """The study directory, in which report.html and results.csv are written."""
    models: Annotated[tuple[str, ...], tyro.conf.arg(metavar="MODEL [MODEL ...]")] = ("simulator",)
    """simulator, run directories, or user-defined models as FILE.py:NAME. DIR+value adds a run's
    value function and policy to its dynamics."""
    weights: Directory = None
    """The run directory in which a user-defined model was fitted."""
    planners: Annotated[tuple[str, ...], tyro.conf.arg(metavar="P [P ...]")] = ("icem",)
    """random-shooting, cem, icem, mppi or gradient, with settings as in icem:beta=2.5, or swept as
    in icem:beta=0/1/2; or FILE.py:NAME."""
    horizons: Counts = (2, 5, 10, 20, 40)
    """The lengths of a plan, in decisions."""
    seeds: int = 5
    """The number of trials for each model, planner, budget and horizon, with seeds from --seed."""
    budget: Counts = ()  # type: ignore[assignment]
    """The maximum number of rollouts per decision; by default 100. Several values are a sweep."""
    model_steps: Counts = ()
    """In place of --budget, the maximum of rollouts times horizon per decision."""
    explain: bool = False
    """Run more trials, to split the regret into myopia, search and model error."""
    reference: Count = None
    """The simulator's larger budget for --explain; by default 4 times the largest, at least 200."""
    success: Annotated[float | None, tyro.conf.arg(metavar="RETURN")] = None
    """Compare the fraction of episodes that reach this return, in place of the mean return."""
    workers: Count = None
    """The number of local processes; by default one per core. 0 runs in this process."""
    cluster: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """A Dask scheduler whose workers run the trials."""
    planner: tyro.conf.Suppress[None] = None
    horizon: tyro.conf.Suppress[None] = None

    def run(self) -> dict[str, Any]:
        from mbrl.experiments.reporting.html import REPORT_FILE_NAME

        study = experiments.study(
            self.task, **self.options | self.goal_options | get_declared_values(self, Study)
        )
        return {
            "ok": not study.failures,
            "task": study.settings["task"],
            "out": str(self.out),
            "report": str(self.out / REPORT_FILE_NAME),
            "played": study.played,
            "reused": study.reused,
            "failures": study.failures,
            "conclusions": study.conclusions,
            "best": [
                {
                    "model": curve.model,
                    "planner": curve.planner,
                    study.settings["unit"]: curve.budget,
                    "horizon": curve.best_horizon,
                    study.metric: curve.mean(curve.best_horizon),
                    "clearly_worse": curve.worse_horizons,
                    "causes": {
                        breakdown.horizon: breakdown.cause
                        for breakdown in study.select_breakdowns(curve)
                    },
                }
                for curve in study.curves
            ],
        }

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        for conclusion in result["conclusions"]:
            console.print(conclusion, end="\n\n")
        trials_by_error = defaultdict(list)
        for trial, message in result["failures"].items():
            trials_by_error[message].append(trial)
        for message, (first_trial, *other_trials) in trials_by_error.items():
            suffix = f", and {len(other_trials)} more" if other_trials else ""
            console.print(f"Failed: {first_trial}{suffix}: {message}")
        console.print(
            f"Trials: {result['played']} run, {result['reused']} reused, "
            f"{len(result['failures'])} failed.\nReport: {result['report']}"
        )
