"""The `mbrl run` command."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import ControlCommand, Directory, GoalArguments, Names

_File = Annotated[Path | None, tyro.conf.arg(metavar="FILE")]
_OUTPUT_FILES = ("video", "foresight", "plot")


@dataclass(frozen=True, kw_only=True)
class Run(ControlCommand, GoalArguments):
    """Control a task by planning with a model, and report the returns."""

    model: str
    """simulator, a run directory, or your own model as FILE.py:NAME."""
    weights: Directory = None
    """The run directory in which your own model was trained."""
    no_value: bool = False
    """Plan without the run's value and policy, with a longer horizon."""
    episodes: int = 10
    """The number of episodes."""
    video: _File = None
    """An MP4 or GIF file for a recording of the first episode."""
    foresight: _File = None
    """An MP4 or GIF file that shows each plan's prediction beside the realized trajectory."""
    foresight_states: Names = ()
    """The observation features in that animation; by default the first six that change."""
    plot: _File = None
    """A PNG, PDF or SVG file for the returns or, with a goal, trajectories and success rates."""

    def run(self) -> dict[str, Any]:
        files = {name: getattr(self, name) for name in _OUTPUT_FILES}
        evaluation = experiments.evaluate(
            self.task,
            self.model,
            episodes=self.episodes,
            value=not self.no_value,
            foresight_states=self.foresight_states,
            weights=self.weights,
            **files | self.options | self.goal_options,
        )
        names = ("task", "returns", "mean", "seconds_per_decision", "settings")
        result = {name: getattr(evaluation, name) for name in names}
        if evaluation.attempts:
            result["goals"] = evaluation.attempts.to_dict()
            result["goals"]["random"] = evaluation.random_attempts.to_dict()
        return result | {name: file and str(file) for name, file in files.items()}

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        returns, period = result["returns"], result["settings"]["decision_seconds"]
        console.print(
            f"{result['task']}: mean return {result['mean']:.1f} "
            f"({min(returns):.1f} to {max(returns):.1f}, n = {len(returns)}), "
            f"{1000 * result['seconds_per_decision']:.1f} ms per decision"
            + (f" (control period {1000 * period:g} ms)." if period else ".")
        )
        if "goals" in result:
            console.print(f"A goal counts as reached {result['settings']['goal']['reached']}.")
            console.print(*_describe_goal_results(result["goals"]), sep="\n")
        for name in _OUTPUT_FILES:
            if result[name]:
                console.print(f"{name.capitalize()}: {result[name]}")


def _describe_goal_results(goals: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that describe `GoalResults.to_dict`, with its 95% confidence intervals."""
    from mbrl.experiments.evaluation.goal_metrics import Proportion

    for label, results in (("Success rate", goals), ("With random actions", goals["random"])):
        if not results["success"]:
            continue
        line = (
            f"{label}: {Proportion(**results['success'])} at any step, "
            f"{Proportion(**results['success_at_end'])} at the last step"
        )
        steps = results["steps_to_success"]
        yield f"{line}, after a median of {steps:g} steps." if steps else f"{line}."
    for distance_bin in goals["by_distance"]:
        yield (
            f"Initial distance {distance_bin['nearest']:.3g} to {distance_bin['farthest']:.3g}: "
            f"{Proportion(**distance_bin['success'])}"
        )
    if count := goals["began_at_goal"]:
        yield f"Episodes that started at their goal, which are excluded: {count}."
    if count := goals["outside_data"]:
        yield f"Episodes whose goal was outside the training data: {count}."
