"""Argument parsing and printing. No module here imports torch until a command runs.

Modules:
    main: the entry point and the exit statuses.
    arguments: the shared argument groups.
    tasks, train, run, fit, explore, check, study: one subcommand each.
"""

from mbrl.experiments.cli.main import main

__all__ = ["main"]
