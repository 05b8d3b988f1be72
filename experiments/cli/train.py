"""The `mbrl train` subcommand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import ConfigFile, ControlCommand, Count, ModelName


@dataclass(frozen=True, kw_only=True)
class Train(ControlCommand):
    """Learn to control a task. The same command again resumes the run."""

    out: Path
    """The run directory."""
    model: ModelName = None
    """ensemble (the default), rssm, value-latent, rssm-large, value-latent-large or FILE.py:NAME,
    with settings as in ensemble:members=7,hidden=64x64,learning_rate=1e-3."""
    config: ConfigFile = None
    """Options, and the tables model, planner, value, schedule and bonus. Flags override it."""
    steps: Count = None
    """The total environment steps; by default 10,000. A dm_control episode has 1,000."""
    no_value: bool = False
    """Learn no value and no policy, and plan with a longer horizon, as PETS does."""
    bonus: Annotated[str | None, tyro.conf.arg(metavar="{disagreement,novelty}")] = None
    """An exploration bonus for sparse rewards, with settings as in novelty:strength=2."""

    def run(self) -> dict[str, Any]:
        training = experiments.train(
            self.task,
            self.model,
            steps=self.steps,
            value=False if self.no_value else None,
            bonus=self.bonus,
            out=self.out,
            config=self.config,
            **self.options,
        )
        return {
            "task": training.task,
            "out": str(self.out),
            "learning_curve": str(self.out / training.figure_file_name),
            "returns": [row["return"] for row in training.metrics],
            "env_steps": training.metrics[-1]["env_steps"],
            "seconds": training.metrics[-1]["seconds"],
        }

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        console.print(
            "Learned {task} from {env_steps} steps in {seconds:.0f} s.\n"
            "Run directory:  {out}\nLearning curve: {learning_curve}".format(**result)
        )
