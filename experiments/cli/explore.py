"""The `mbrl explore` subcommand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import ConfigFile, ControlCommand, Count, ModelName


@dataclass(frozen=True, kw_only=True)
class Explore(ControlCommand):
    """Learn a model without a reward, for any later goal or reward. The same command resumes."""

    out: Path
    """The run directory."""
    model: ModelName = None
    """ensemble (the default), rssm, rssm-large or FILE.py:NAME, with settings as in
    ensemble:members=7,hidden=64x64."""
    config: ConfigFile = None
    """Options, and the tables model, planner, value, schedule and bonus. Flags override it."""
    steps: Count = None
    """The total environment steps; by default 10,000. A dm_control episode has 1,000."""
    bonus: Annotated[str | None, tyro.conf.arg(metavar="{disagreement,novelty,random}")] = None
    """Maximize the disagreement of the model's members (the default) or the distance from visited
    states, with settings as in novelty:strength=2; or act at random."""
    no_value: bool = False
    """Learn no value of the bonus, and plan with a longer horizon."""
    reward: tyro.conf.Suppress[None] = None

    def run(self) -> dict[str, Any]:
        exploration = experiments.explore(
            self.task,
            self.model,
            steps=self.steps,
            bonus=self.bonus,
            value=False if self.no_value else None,
            out=self.out,
            config=self.config,
            **self.options,
        )
        last_row = exploration.metrics[-1]
        return {
            "task": exploration.task,
            "out": str(self.out),
            "coverage": str(self.out / exploration.figure_file_name),
            **{name: last_row[name] for name in ("env_steps", "seconds", "model_error")},
        }

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        console.print(
            "Explored {task} for {env_steps} steps in {seconds:.0f} s.\n"
            "Run directory: {out}\nCoverage:      {coverage}".format(**result)
        )
