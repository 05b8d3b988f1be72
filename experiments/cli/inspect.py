"""The `mbrl inspect` subcommand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console

from mbrl import experiments
from mbrl.experiments.cli.arguments import Command, LogArguments


@dataclass(frozen=True, kw_only=True)
class Inspect(Command, LogArguments):
    """Show what is understood of logs, and what is dropped or repaired. Nothing is fitted."""

    logs: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="LOG [LOG ...]")]
    plot: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A PNG, SVG or PDF file for a plot of the features, the actions and the dropped steps."""
    action_repeat: Annotated[int, tyro.conf.arg(metavar="N")] = 1
    """The number of environment steps that one row spans."""

    def run(self) -> dict[str, Any]:
        inspection = experiments.inspect(
            self.logs, plot=self.plot, action_repeat=self.action_repeat, **self.columns
        )
        return inspection.to_dict() | {"plot": self.plot and str(self.plot)}

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        # Imported here, so that `mbrl --help` does not import the reader.
        from mbrl.experiments.diagnostics.log_summary import format_log_description

        console.print(format_log_description(result))
        if result["plot"]:
            console.print(f"{'Plot':<14}{result['plot']}")
