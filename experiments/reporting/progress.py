"""Progress bars on stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from mbrl.terminal import escape_control_characters


@contextlib.contextmanager
def show_progress(title: str, total: int, enabled: bool) -> Iterator[Callable[..., None]]:
    """Show a progress bar from 0 to `total` during the block, if `enabled`.

    Yields:
        `update_progress(completed, message=None)`. A message is printed above the bar, and also
        appears when stderr is a file.
    """
    console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    # Each refresh takes the GIL from the planner, so the rate is low.
    with progress.Progress(
        *columns, console=console, disable=not enabled, refresh_per_second=2, transient=True
    ) as bar:
        task_id = bar.add_task(escape_control_characters(title), total=total)

        def update_progress(completed: int, message: str | None = None) -> None:
            bar.update(task_id, completed=completed)
            if message:
                console.print(escape_control_characters(message), soft_wrap=True)

        yield update_progress
