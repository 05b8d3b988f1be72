"""The `mbrl check` command."""

from dataclasses import dataclass
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import (
    CodeReference,
    Command,
    CommonArguments,
    Count,
    Directory,
    LogArguments,
    ObservationArguments,
    get_declared_values,
)


@dataclass(frozen=True, kw_only=True)
class Check(Command, CommonArguments, LogArguments, ObservationArguments):
    """Check a model for faults, and measure the error and calibration of its predictions."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """FILE.py:NAME, a run directory, or simulator."""
    task: Annotated[str | None, tyro.conf.arg(metavar="TASK")] = None
    """The task on which predictions are measured."""
    data: Annotated[tuple[str, ...], tyro.conf.arg(metavar="LOG [LOG ...]")] = ()
    """The logs on which predictions are measured, in place of a task."""
    out: Directory = None
    """The output directory for report.html and its figures."""
    horizon: Count = None
    """The number of decisions to predict; by default 30, or the planner's horizon if longer."""
    tolerance: float = 0.5
    """The largest trusted error, in standard deviations of each feature."""
    episodes: int = 3
    """The number of episodes to collect on the task."""
    episode_steps: Count = None
    """The time limit of an episode, in environment steps."""
    weights: Directory = None
    """The run directory in which your own model was trained."""
    reward: CodeReference = None
    """A reward function, which is checked too and which the controller maximizes on the task."""
    planner: Annotated[str | None, tyro.conf.arg(metavar="P")] = None
    """The planner that controls the task, in place of the run's."""
    budget: Count = None
    """The maximum number of rollouts that it scores in one decision."""

    def run(self) -> dict[str, Any]:
        arguments = get_declared_values(self, Check) | get_declared_values(self, CommonArguments)
        arguments |= self.observation_options | {"data": self.data or None}
        result = experiments.check(**arguments, columns=self.columns, progress=True)
        return {
            "ok": result.ok,
            "model": result.model,
            "problems": result.problems,
            "verdict": result.verdict,
            "unseen": result.unseen,
            **(result.trust.numbers() if result.trust else {}),
            "report": result.report and str(result.report),
        }

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        summary = experiments.Check(result["model"], result["problems"], verdict=result["verdict"])
        console.print(str(summary))
        if result["report"]:
            console.print(f"Report: {result['report']}")
