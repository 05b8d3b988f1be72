"""The entry point of the `mbrl` program, with its output and exit statuses."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

import tyro

from mbrl.errors import InputError, PlanningError
from mbrl.experiments.cli.arguments import Command
from mbrl.experiments.cli.check import Check
from mbrl.experiments.cli.explore import Explore
from mbrl.experiments.cli.fit import Fit
from mbrl.experiments.cli.inspect import Inspect
from mbrl.experiments.cli.output import (
    EscapingConsole,
    format_json,
    print_error,
    redirect_all_output,
)
from mbrl.experiments.cli.run import Run
from mbrl.experiments.cli.study import Study
from mbrl.experiments.cli.tasks import Tasks
from mbrl.experiments.cli.train import Train
from mbrl.experiments.user_code.importing import locate_user_error


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. Return 0, 2 after a mistake or a failed check, or 130 if interrupted."""
    command: Command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="mbrl",
        description="Model-based planning: any model, any planner, any objective, one loop.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    with redirect_all_output(
        until_exit=arguments is None and sys.stdout is sys.__stdout__
    ) as stdout:
        return _run_command(command, stdout)


def _run_command(command: Command, stdout: TextIO) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(message)
            result = command.run()
    except KeyboardInterrupt:
        print_error("interrupted.")
        return 130
    except Exception as error:
        cause = locate_user_error(error)
        if cause is None and not isinstance(error, InputError | PlanningError | OSError):
            raise
        print_error(cause or error)
        return 2
    if command.json:
        print(format_json(result), file=stdout)
    else:
        command.print_result(result, EscapingConsole(stdout))
    return 0 if result.get("ok", True) else 2


COMMANDS: dict[str, Any] = {
    "tasks": Tasks,
    "train": Train,
    "run": Run,
    "inspect": Inspect,
    "fit": Fit,
    "explore": Explore,
    "check": Check,
    "study": Study,
}
