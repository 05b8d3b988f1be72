"""The exceptions for a user's mistake. The command line prints them without a traceback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mbrl.terminal import escape_control_characters


class InputError(ValueError):
    """An argument, file or function is invalid. The message names it and the expected value."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class PlanningError(RuntimeError):
    """No candidate plan had a finite score."""


@contextlib.contextmanager
def translate_read_errors(path: Path, *extra_error_types: type[BaseException]) -> Iterator[Path]:
    """Convert any error while reading `path` to an `InputError` that names the file."""
    error_types: tuple[type[BaseException], ...] = (Exception, *extra_error_types)
    try:
        yield path
    except MemoryError as error:
        raise InputError(f"{path} is damaged, or too large for this machine's memory.") from error
    except InputError as error:
        if path.name in str(error) or f"{path.parent} " in str(error):
            raise
        raise InputError(f"{path}: {error}") from None
    except ImportError as error:
        raise InputError(f"Reading {path} needs a package that is missing: {error}") from error
    except error_types as error:
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{path} is damaged or cannot be read: {reason}") from error
