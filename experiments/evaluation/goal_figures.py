"""Figures of state coverage, learned distances, and trajectories to goals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from mbrl.episodes import Episodes
from mbrl.experiments.evaluation.goal_metrics import GoalResults
from mbrl.experiments.reporting.plot_style import COLORS, add_legend, create_figure, set_axis_labels
from mbrl.models import GoalGuide
from mbrl.spaces import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINT_COUNT, _MAX_TRAJECTORY_COUNT = 20_000, 20
_MAX_SCANNED_EPISODE_COUNT = 100


def plot_coverage(title: str, episodes: Episodes) -> Figure:
    """Plot the visited states, colored by the time of the visit, with the earliest on top."""
    figure = create_figure(6.0, 4.4)
    axes = figure.subplots()
    if episodes:
        states = np.concatenate([episode.vectors[1:] for episode in episodes])
        rows = np.arange(len(states))[:: -(1 + len(states) // _MAX_POINT_COUNT)]
        x, y = _select_axis_features(axes, title, episodes)
        steps = (rows + 1) * episodes.spec.action_repeat
        points = axes.scatter(states[rows, x], states[rows, y], c=steps, s=3, lw=0)
        figure.colorbar(points, label="Environment steps")
    return figure


@torch.no_grad()
def plot_distances(guide: GoalGuide, episodes: Episodes) -> Figure:
    """Plot the learned distance from visited states to each of two distant landmarks."""
    figure, distance, landmarks = create_figure(9.6, 3.8), guide.distance, guide.landmarks
    goal, states = landmarks[0], torch.cat([guide.calibration_states, landmarks])
    for axes in figure.subplots(1, 2):
        goal = landmarks[distance(landmarks, goal).argmax()]
        x, y = _select_axis_features(axes, "Learned distance to the goal (star)", episodes)
        distances = distance(states, goal).cpu()
        points = axes.scatter(*states[:, [x, y]].T.cpu(), c=distances, s=7, lw=0, vmin=0)
        axes.plot(*goal[[x, y]].cpu(), "*", ms=14, color=COLORS[1], mec="white")
        figure.colorbar(points, label="Decisions")
    return figure


def plot_goal_results(
    title: str, episodes: Episodes, results: GoalResults, random_results: GoalResults
) -> Figure:
    """Plot the trajectories of `episodes`, and the success rates by initial goal distance."""
    figure = create_figure(9.6, 4.0)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _plot_trajectories(left, title, episodes, results)
    add_legend(figure, left)
    _plot_success_rates(right, results, random_results)
    return figure


def _plot_trajectories(axes: Axes, title: str, episodes: Episodes, results: GoalResults) -> None:
    size = episodes.spec.observation_dim
    goals = np.array([x.goal if len(x.goal) == size else [None] * size for x in results], float)
    goal_features = np.flatnonzero(np.isfinite(goals).any(0)).tolist()
    features = list(_select_axis_features(axes, title, episodes, goal_features))
    for episode, result, goal in zip(
        episodes[:_MAX_TRAJECTORY_COUNT], results, goals, strict=False
    ):
        color, label = (COLORS[0], "reached") if result.reached else (COLORS[1], "missed")
        trajectory = episode.vectors[:, features]
        axes.plot(*trajectory.T, color=color, lw=0.9, alpha=0.7, label=label)
        axes.plot(*trajectory[0], "o", ms=4, color="black", label="start")
        axes.plot(*goal[features], "*", ms=11, color=COLORS[4], mec="black", label="goal", zorder=3)


def _plot_success_rates(axes: Axes, results: GoalResults, random_results: GoalResults) -> None:
    series = ((-0.2, COLORS[0], "planner", results), (0.2, "0.6", "random", random_results))
    for offset, color, label, series_results in series:
        rates = [distance_bin.success for distance_bin in series_results.group_by_distance()]
        positions = np.arange(len(rates)) + offset
        axes.bar(positions, [rate.share for rate in rates], 0.4, color=color, label=label)
        lows, highs = [rate.low for rate in rates], [rate.high for rate in rates]
        axes.vlines(positions, lows, highs, color="black", lw=0.8)
    labels = [f"{x.nearest:.3g} to {x.farthest:.3g}" for x in results.group_by_distance()]
    axes.set_xticks(range(len(labels)), labels, fontsize="small")
    axes.set_ylim(0, 1.18)
    axes.set_yticks(np.linspace(0, 1, 6))
    axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper center")
    set_axis_labels(axes, "Success at any step", "Distance from start to goal", "Success rate")


def _select_axis_features(
    axes: Axes, title: str, episodes: Episodes, preferred_indices: Sequence[int] = ()
) -> tuple[int, int]:
    """Select two features and label `axes`: the preferred ones, then the first that change."""
    scanned = episodes[:_MAX_SCANNED_EPISODE_COUNT]
    ranges: Array = np.max([np.ptp(episode.vectors, axis=0) for episode in scanned], axis=0)
    candidates = [*preferred_indices, *np.flatnonzero(ranges).tolist(), *range(len(ranges))]
    indices = list(dict.fromkeys(candidates))
    x, y = indices[0], indices[min(1, len(indices) - 1)]
    names = episodes.spec.observation_names
    set_axis_labels(axes, title, names[x], names[y])
    return x, y
