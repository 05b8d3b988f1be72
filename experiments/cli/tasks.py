"""The `mbrl tasks` command."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from mbrl import experiments
from mbrl.experiments.cli.arguments import Command


@dataclass(frozen=True, kw_only=True)
class Tasks(Command):
    """List the dm_control tasks."""

    def run(self) -> dict[str, Any]:
        return {"tasks": experiments.tasks()}

    def print_result(self, result: dict[str, Any], console: Console) -> None:
        table = Table(*(key.replace("_", " ") for key in result["tasks"][0]), box=None)
        for row in result["tasks"]:
            table.add_row(*map(str, row.values()))
        console.print(table)
