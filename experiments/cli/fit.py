"""The `mbrl fit` subcommand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import (
    CodeReference,
    Command,
    CommonArguments,
    ConfigFile,
    Count,
    LogArguments,
    ModelName,
    PlannerArguments,
    get_declared_values,
)


@dataclass(frozen=True, kw_only=True)
class Fit(Command, CommonArguments, PlannerArguments, LogArguments):
    """Fit a model to logs: CSV, Parquet, NPZ, HDF5, Minari data sets or run directories."""

    logs: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG [LOG ...]")]
    out: Path
    """The run directory."""
    model: ModelName = None
    """As for train, or a run directory whose model is trained further."""
    config: ConfigFile = None
    """Options, and the tables model, planner and value (for --goals). Flags override it."""
    delay: Count = None
    """The actuator delay in decisions; by default it is estimated from the logs."""
    history: Count = None
    """Past observations among the model's inputs; by default estimated with the delay."""
    prior: CodeReference = None
    """Known physics, a function of (state, action). The model learns its residual."""
    updates: Count = None
    """Gradient steps; by default 2,000 to 8,000, by the size of the logs. Also those of --goals."""
    hold_out: Annotated[float | None, tyro.conf.arg(metavar="FRACTION")] = None
    """The fraction of the episodes that is used only for validation; by default 0.1."""
    goals: bool = False
    """Also learn the distance between states, with which the run reaches distant goals."""
    distance: Literal["quasimetric", "c-monte-carlo", "c-td", "c-goal-conditioned"] | None = None
    """The distance that --goals learns; by default a quasimetric."""

    def run(self) -> dict[str, Any]:
        arguments = self.columns
        for group in (Fit, PlannerArguments, CommonArguments):
            arguments |= get_declared_values(self, group)
        arguments["goals"] = self.goals or None
        return {**experiments.fit(**arguments, progress=True).metrics, "out": str(self.out)}

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        errors = f"{result['error']:.2g}"
        if result["held_out_error"] is not None:
            errors += f"; held out: {result['held_out_error']:.2g}"
        console.print(
            "Fitted {transitions} transitions of {episodes} episodes in {seconds:.0f} s, "
            "with a delay of {delay}.".format(**result),
            f"One-step mean squared error (predicting the mean gives 1): {errors}",
            f"Run directory: {result['out']}",
            sep="\n",
        )
