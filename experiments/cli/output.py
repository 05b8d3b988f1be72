"""The standard output of the `mbrl` program, which holds only the result of the command."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, override

from rich.console import Console
from rich.text import Text

from mbrl.terminal import escape_control_characters

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


class EscapingConsole(Console):
    """A console that prints strings as text, without markup or control characters."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @override
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_control_characters(text), **options)


@contextlib.contextmanager
def redirect_all_output(*, until_exit: bool) -> Iterator[TextIO]:
    """Send the output of Python, native code and subprocesses to stderr, and yield the real stdout.

    Args:
        until_exit: whether that lasts after the block, for threads and exit handlers that print.
    """
    stdout: Any = sys.stdout
    _flush_stdout()
    with contextlib.ExitStack() as stack:
        descriptor = os.dup(_STDOUT_DESCRIPTOR)
        stack.callback(os.close, descriptor)
        if sys.stdout is sys.__stdout__:  # Any other stream is the caller's replacement.
            options: dict[str, Any] = {"encoding": stdout.encoding, "errors": "backslashreplace"}
            stdout = stack.enter_context(open(descriptor, "w", closefd=False, **options))
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        if not until_exit:
            stack.callback(os.dup2, descriptor, _STDOUT_DESCRIPTOR)
            stack.callback(_flush_stdout)
        with contextlib.redirect_stdout(sys.stderr):
            yield stdout


def format_json(result: dict[str, Any]) -> str:
    """Format `result` as strict JSON, with null in place of NaN and infinity."""
    return json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None))


def print_error(message: object) -> None:
    """Print an error or a warning to stderr."""
    print(escape_control_characters(f"mbrl: {message}"), file=sys.stderr)


def _flush_stdout() -> None:
    """Flush the buffers of Python and of the C library."""
    if sys.__stdout__:
        sys.__stdout__.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
