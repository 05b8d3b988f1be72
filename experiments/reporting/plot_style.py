"""Matplotlib helpers that give all figures one style."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mbrl.spaces import Array
from mbrl.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The palette of Okabe and Ito, which readers with color blindness can distinguish."""

_MAX_TITLE_LENGTH = 28


def create_figure(width: float = 6.0, height: float = 3.8) -> Figure:
    """Create a figure, sized in inches, that needs no window and that a notebook can display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=130, layout="constrained")

    def render_png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    figure._repr_png_ = render_png  # type: ignore[attr-defined]
    return figure


def set_axis_labels(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """Set the labels and the grid. Labels come from users, so `$` does not start a formula."""
    title, x_label, y_label = map(escape_control_characters, (title, x_label, y_label))
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def create_panels(titles: Sequence[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """Create a grid with one panel for each of `titles`, which share their axis labels."""
    count = len(titles)
    column_count = 2 if count == 4 else min(count, 3 if count <= 9 else 4)
    row_count = math.ceil(count / column_count)
    figure = create_figure(max(min(3 * column_count, 10), 7), 1.8 * row_count + 1.6)
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for title, axes in zip(titles, panels, strict=True):
        format_panel(axes, title)
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    return figure, panels


def format_panel(axes: Axes, title: str) -> None:
    """Format small axes with integer x ticks. A long `title` is shortened in its middle."""
    if len(title) > _MAX_TITLE_LENGTH:
        title = f"{title[:13]}…{title[-14:]}"
    set_axis_labels(axes, title, "", "")
    axes.title.set_fontsize("medium")
    axes.tick_params(labelsize="small")
    axes.locator_params("x", integer=True, nbins=6)
    axes.locator_params("y", nbins=4)


def set_y_limits(
    axes: Axes,
    actual: Array,
    predicted: Array,
    lower_limit: float | None = None,
    max_excess: float = 0,
) -> None:
    """Show all of `actual`, and as much of `predicted` as leaves `actual` legible.

    Args:
        lower_limit: a fixed lower end of the axis.
        max_excess: how far the axis may extend beyond `actual`; by default the range of `actual`.
    """
    low, high = np.nanmin(actual), np.nanmax(actual)
    max_excess = max_excess or high - low or max(abs(high), 1)
    values = np.append(predicted[np.isfinite(predicted)], (low, high))
    low, high = max(values.min(), low - max_excess), min(values.max(), high + max_excess)
    margin = 0.05 * max(high - low, 1e-4 * abs(high)) or 1
    axes.set_ylim(low - margin if lower_limit is None else lower_limit, high + margin)


def get_legend_entries(axes: Axes) -> tuple[list[Any], list[str]]:
    """Return the handles and labels of `axes`, without duplicate labels."""
    handles, labels = axes.get_legend_handles_labels()
    handles_by_label = dict(zip(map(escape_control_characters, labels), handles, strict=True))
    return list(handles_by_label.values()), list(handles_by_label)


def add_legend(figure: Figure, axes: Axes) -> None:
    """Add the legend of `axes` above all panels of `figure`."""
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1.2}
    figure.legend(*get_legend_entries(axes), loc="outside upper center", ncols=4, **style)


def format_decision_duration(decision_seconds: float | None) -> str:
    """Return the suffix for the label of an axis that counts decisions, such as ` (0.1 s each)`."""
    return f" ({decision_seconds:.3g} s each)" if decision_seconds else ""
