"""The figure of `inspect`: a log's features and actions over its steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mbrl.episodes import Episodes
from mbrl.experiments.reporting import plot_style
from mbrl.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANEL_COUNT = 12
_MAX_ACTION_COUNT = 3
_MAX_ROW_COUNT = 3000
_MAX_BOUNDARY_COUNT = 60


def plot_log(episodes: Episodes, dropped: Sequence[tuple[int, int]]) -> Figure:
    """Plot the first features, the first actions and the reward of consecutive episodes.

    Args:
        episodes: the episodes. Of a long log, the part around the first of `dropped` is shown.
        dropped: the episode index and the step of each transition to mark.
    """
    spec = episodes.spec
    starts = np.cumsum([0, *(len(episode) + 1 for episode in episodes)])
    dropped_rows = np.array(sorted(starts[index] + step for index, step in dropped), int)
    center = dropped_rows[0] if len(dropped_rows) else 0
    first = max(0, min(center - _MAX_ROW_COUNT // 2, starts[-1] - _MAX_ROW_COUNT))
    stop = min(first + _MAX_ROW_COUNT, starts[-1])

    action_count = min(spec.action_dim, _MAX_ACTION_COUNT)
    reward_count = int(episodes.has_rewards)
    feature_count = min(spec.observation_dim, _MAX_PANEL_COUNT - action_count - reward_count)
    feature_count *= spec.has_vector
    titles = [*spec.observation_names[:feature_count], *spec.action_names[:action_count]]
    titles += ["reward"] * reward_count
    roles = ["observation"] * feature_count + ["action"] * action_count + ["reward"] * reward_count
    colors = dict(zip(("observation", "action", "reward"), plot_style.COLORS[::2], strict=False))

    # Each episode ends with a row of NaN, so that no line joins it to the next.
    tables = []
    for index in np.flatnonzero((starts[:-1] < stop) & (starts[1:] > first)).tolist():
        episode, start = episodes[index], starts[index]
        rows = np.arange(max(first - start, 0), min(stop - start, len(episode) + 1))
        steps = rows[rows < len(episode)]
        table = np.full((len(rows) + 1, 1 + len(titles)), np.nan)
        table[:-1, : 1 + feature_count] = np.c_[start + rows, episode.vectors[rows, :feature_count]]
        table[: len(steps), 1 + feature_count :][:, :action_count] = episode.actions[
            steps, :action_count
        ]
        if reward_count and episode.rewards is not None:
            table[: len(steps), -1] = episode.rewards[steps]
        tables.append(table)
    indices, *columns = np.vstack(tables).T

    x_label = f"Step{plot_style.format_decision_duration(spec.decision_seconds)}"
    if stop - first < starts[-1]:
        x_label += f"; {stop - first:,} of {starts[-1]:,} are shown"
    figure, panels = plot_style.create_panels(
        [escape_control_characters(title) for title in titles], x_label, "Logged value"
    )
    boundaries = starts[(starts > first) & (starts < stop)]
    dropped_rows = dropped_rows[(dropped_rows >= first) & (dropped_rows < stop)]
    legend: dict[str, Any] = {}
    for axes, role, values in zip(panels, roles, columns, strict=True):
        (legend[role],) = axes.plot(indices, values, color=colors[role], linewidth=0.8)
        axes.grid(visible=False, axis="x")
        style: dict[str, Any] = {"ymin": 0, "ymax": 1, "transform": axes.get_xaxis_transform()}
        if 0 < len(boundaries) <= _MAX_BOUNDARY_COUNT:
            legend["episode boundary"] = axes.vlines(
                boundaries - 0.5, color="0.6", linewidth=0.6, linestyle=":", **style
            )
        if len(dropped_rows):
            legend["dropped transition"] = axes.vlines(
                dropped_rows + 0.5, color=plot_style.COLORS[1], linewidth=1.5, alpha=0.6, **style
            )
    labels = sorted(legend, key=lambda label: label not in colors)
    handles = [legend[label] for label in labels]
    figure.legend(
        handles, labels, loc="outside upper center", ncols=5, frameon=False, fontsize="small"
    )
    return figure
