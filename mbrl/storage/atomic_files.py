"""Atomic file writes and directory locks."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from mbrl.errors import InputError

_LOCK_FILE_NAME = ".lock"
_SYSTEM_FILE_PATTERN = re.compile(
    r"\.DS_Store|\._.*|\.localized|Icon\r|\.Trash.*|\.Spotlight-V100|\.fseventsd"  # macOS
    r"|(eh)?thumbs\.db|desktop\.ini|\$RECYCLE\.BIN|System Volume Information"  # Windows
    r"|\.directory|lost\+found",  # Linux
    re.IGNORECASE,
)


@contextlib.contextmanager
def write_atomically(path: Path, *, is_derived: bool = False) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` once it is complete and flushed to disk.

    Args:
        is_derived: whether the file only presents results, as a table or a figure does. If another
            program has it locked, it is then left as it is, with a warning.
    """
    temporary_file = path.with_name(f".partial.{path.name}")
    try:
        yield temporary_file
        with temporary_file.open("rb+") as file:
            os.fsync(file.fileno())
        with skip_locked_file(path) if is_derived else contextlib.nullcontext():
            temporary_file.replace(path)
    except OSError as error:
        if error.errno is None or isinstance(error.__cause__, OSError):  # It names its file.
            raise
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}") from error
    finally:
        temporary_file.unlink(missing_ok=True)


@contextlib.contextmanager
def skip_locked_file(path: Path) -> Iterator[None]:
    """Turn a `PermissionError`, as Windows raises for a file that is open, into a warning."""
    try:
        yield
    except PermissionError as error:
        warnings.warn(
            f"{path} was not updated ({error.strerror}). If another program has it open, close it "
            "and repeat the command.",
            stacklevel=1,
        )


def require_output_directory(first_file: Path, validate_contents: Callable[[], object]) -> None:
    """Raise `InputError` unless the directory of `first_file` is new, empty or a command's own.

    Args:
        first_file: the file that the command writes first.
        validate_contents: raises `InputError` if the command did not write the existing files.
    """
    path = first_file.parent
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, but the output must be a directory.")
    ignored_names = (_LOCK_FILE_NAME, f".partial.{first_file.name}")
    names = [file.name for file in path.iterdir()] if path.exists() else []
    if any(x not in ignored_names and not _SYSTEM_FILE_PATTERN.fullmatch(x) for x in names):
        try:
            validate_contents()
        except InputError as error:
            raise InputError(f"{error} Nothing was changed; choose a new directory.") from None


@contextlib.contextmanager
def lock_directory(first_file: Path, validate_contents: Callable[[], object]) -> Iterator[None]:
    """Create and lock a directory. The arguments are those of `require_output_directory`."""
    require_output_directory(first_file, validate_contents)
    path = first_file.parent
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK_FILE_NAME)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing to {path}.") from None
    try:
        yield
    finally:
        lock.release()
