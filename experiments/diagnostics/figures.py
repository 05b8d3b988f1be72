"""Figures of open-loop predictions: error curves, prediction intervals and frame grids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mbrl.episodes import Episodes
from mbrl.experiments.diagnostics.open_loop import OpenLoopPredictor
from mbrl.experiments.diagnostics.prediction_examples import (
    FRAME_COLUMN_COUNT,
    PredictionIntervals,
    select_spaced_indices,
)
from mbrl.experiments.diagnostics.prediction_metrics import (
    CALIBRATED_COVERAGE,
    INTERVAL_LEVELS,
    PredictionMetrics,
    can_predict_vectors,
    measure_predictions,
)
from mbrl.experiments.reporting.plot_style import (
    COLORS,
    add_legend,
    create_figure,
    create_panels,
    format_decision_duration,
    get_legend_entries,
    set_axis_labels,
    set_y_limits,
)
from mbrl.inputs import read_device
from mbrl.model import Model
from mbrl.spaces import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANEL_COUNT = 20
_MAX_PREVIEW_PANEL_COUNT = 12
_CONTACT_SHEET_EPISODE_COUNT = 6
_FRAME_WIDTH_INCHES = 0.85
_BLUE, _RED, _GREEN = COLORS[:3]
_STD_STYLES: dict[str, dict[str, Any]] = {
    "total": {"label": "total standard deviation", "color": "k", "linestyle": "-."},
    "aleatoric": {"label": "aleatoric", "color": _GREEN, "linestyle": "--"},
    "epistemic": {"label": "epistemic", "color": _RED, "linestyle": ":"},
}


def plot_predictions(
    model: Model, episodes: Episodes, horizon: int, device: str | torch.device = "cpu"
) -> Figure:
    """Plot open-loop predictions of any model beside the values recorded in `episodes`.

    Args:
        horizon: the number of decisions to predict.
        device: the device of `model`.

    Returns:
        The first features of the observation vector if the model predicts it, else its images if
        it reconstructs them, and else the quantities that `check` compares.
    """
    predictor = OpenLoopPredictor(model, device=read_device(device))
    if not can_predict_vectors(model, episodes.spec):
        metrics = measure_predictions(predictor, episodes, horizon, tolerance=1)
        return _plot_film(metrics) if metrics.film else _plot_fans(metrics)
    intervals = PredictionIntervals.from_longest_episode(predictor, episodes, horizon, count=1)
    return _plot_intervals(intervals, range(len(intervals.names))[:_MAX_PREVIEW_PANEL_COUNT])


def plot_contact_sheet(title: str, episodes: Episodes) -> Figure:
    """Plot evenly spaced frames of a few evenly spaced `episodes`, with one row for each image."""
    fractions = np.linspace(0, 1, FRAME_COLUMN_COUNT)
    image_names, rows = episodes.spec.image_shapes, []
    for index in select_spaced_indices(len(episodes), _CONTACT_SHEET_EPISODE_COUNT).tolist():
        episode = episodes[index]
        times = (fractions * len(episode)).astype(int)
        for name in image_names:
            label = f"episode {index + 1}" + (f"\n{name}" if len(image_names) > 1 else "")
            rows.append((label, episode.observation_parts[name][times]))
    column_labels = [f"{fraction:.0%}" for fraction in fractions]
    figure = _plot_frame_rows(rows, column_labels, "Fraction of the episode")
    figure.suptitle(title, parse_math=False)
    return figure


def _plot_error(metrics: PredictionMetrics) -> Figure:
    figure, panels = _create_feature_panels(metrics, "RMS error (feature units)")
    steps = np.arange(metrics.horizon + 1)
    for index, axes in panels.items():
        error, baseline = (np.insert(x[:, index], 0, 0) for x in (metrics.error, metrics.baseline))
        threshold = metrics.tolerance * metrics.scale[index]
        axes.plot(steps, error, color=_BLUE, label="model", zorder=3)
        axes.plot(steps, baseline, "--", color=_RED, label="no-change baseline")
        axes.axhline(threshold, color="k", linestyle=":", linewidth=1, label="tolerance")
        trusted_steps = metrics.steps_by_state.get(index, 0)
        axes.axvspan(0, trusted_steps, color=_BLUE, alpha=0.1, linewidth=0, label="trusted")
        axes.set_xlim(0, metrics.horizon)
        set_y_limits(axes, np.append(baseline, threshold), error, lower_limit=0)
    add_legend(figure, figure.axes[0])
    return figure


def _plot_fans(metrics: PredictionMetrics) -> Figure:
    assert metrics.fans is not None
    if metrics.is_latent:
        return _plot_intervals(metrics.fans, range(len(metrics.fans.names))[:MAX_PANEL_COUNT])
    return _plot_intervals(metrics.fans, _select_features(metrics))


def _plot_film(metrics: PredictionMetrics) -> Figure:
    film = metrics.film
    assert film is not None
    rows = []
    for name, predicted in film.predicted.items():
        suffix = f"\n{name}" if len(film.predicted) > 1 else ""
        for row in range(predicted.shape[1]):
            rows.append((f"actual{suffix}", film.actual[name][:, row]))
            rows.append((f"predicted{suffix}", predicted[:, row]))
    column_labels = [str(step) for step in film.steps]
    return _plot_frame_rows(rows, column_labels, "Decisions since the last observed frame")


def _plot_calibration(metrics: PredictionMetrics) -> Figure:
    assert metrics.coverage is not None
    figure = create_figure(9, 3.8)
    left, right = figure.subplots(1, 2)
    left.plot([0, 100], [0, 100], "k:", linewidth=1, label="calibrated")
    levels = 100 * np.array(INTERVAL_LEVELS)
    selected_steps = sorted({1, min(5, metrics.horizon), metrics.horizon})
    for step, color, marker in zip(selected_steps, COLORS, "os^", strict=False):
        coverage = 100 * metrics.average_coverage(step)
        left.plot(levels, coverage, color=color, marker=marker, ms=4, label=f"{step} ahead")
    left.text(98, 2, "overconfident", ha="right", va="bottom", color="0.35")
    left.set(xlim=(0, 100), ylim=(0, 102))
    set_axis_labels(left, "All features", "Prediction interval (%)", "Coverage (%)")
    left.legend(frameon=False, loc="upper left")

    steps = np.arange(1, metrics.horizon + 1)
    low, high = (100 * bound for bound in CALIBRATED_COVERAGE)
    right.axhspan(low, high, color=_GREEN, alpha=0.15, linewidth=0, label="calibrated range")
    right.plot(steps, 100 * metrics.coverage[-1], color="0.65", linewidth=0.6, label="each feature")
    mean_coverage = [100 * metrics.average_coverage(step)[-1] for step in steps.tolist()]
    right.plot(steps, mean_coverage, "k.-", label="all features")
    right.set_ylim(0, 102)
    right.locator_params("x", integer=True)
    set_axis_labels(right, "90% prediction interval", _format_step_label(metrics), "Coverage (%)")
    right.legend(*get_legend_entries(right), frameon=False)
    return figure


def _plot_uncertainty(metrics: PredictionMetrics) -> Figure:
    figure, panels = _create_feature_panels(metrics, "Error and uncertainty (feature units)")
    steps = np.arange(1, metrics.horizon + 1)
    marker = "." if metrics.horizon == 1 else ""
    for index, axes in panels.items():
        curves = [metrics.error[:, index]]
        axes.plot(steps, curves[0], color=_BLUE, marker=marker, label="RMS error")
        for kind, std in metrics.spreads.items():
            curves.append(std[:, index])
            axes.plot(steps, curves[-1], marker=marker, **_STD_STYLES[kind])
        axes.set_xlim(left=0)
        max_excess = 3 * metrics.scale[index]
        set_y_limits(axes, np.zeros(1), np.array(curves), lower_limit=0, max_excess=max_excess)
    add_legend(figure, figure.axes[0])
    return figure


FIGURES: dict[str, Callable[[PredictionMetrics], Figure]] = {
    "error": _plot_error,
    "fans": _plot_fans,
    "film": _plot_film,
    "calibration": _plot_calibration,
    "uncertainty": _plot_uncertainty,
}
"""The figures of a report, by the names of their files and of `Check.plot`."""


def _plot_intervals(intervals: PredictionIntervals, feature_indices: Sequence[int]) -> Figure:
    names, times = [intervals.names[index] for index in feature_indices], intervals.times
    x_label = f"Decision of the episode{format_decision_duration(intervals.decision_seconds)}"
    figure, panels = create_panels(names, x_label, "Value (feature units)")
    has_interval = (intervals.bounds[1] > intervals.bounds[0]).any()
    interval_style: dict[str, Any] = {"color": _BLUE, "alpha": 0.25, "linewidth": 0}
    for index, axes in zip(feature_indices, panels, strict=True):
        actual, bounds = intervals.actual[..., index], intervals.bounds[..., index]
        axes.plot(times, actual, "k.-", linewidth=0.7, markersize=2.5, zorder=3, label="actual")
        axes.plot(times, intervals.mean[..., index], color=_BLUE, label="open-loop prediction")
        if has_interval:
            for x, low, high in zip(times.T, *bounds.swapaxes(1, 2), strict=True):
                axes.fill_between(x, low, high, label="90% prediction interval", **interval_style)
        axes.plot(times[0], actual[0], "o", color=_BLUE, fillstyle="none", label="start")
        set_y_limits(axes, actual, bounds)
    add_legend(figure, panels[0])
    return figure


def _plot_frame_rows(
    rows: Sequence[tuple[str, Array]], column_labels: Sequence[str], x_label: str
) -> Figure:
    """Plot labelled rows of frames [K, height, width, channels], whose sizes may differ."""
    column_count = len(column_labels)
    # Very tall or wide frames are stretched, so that the figure keeps a usable size.
    aspects = np.clip([frames.shape[1] / frames.shape[2] for _, frames in rows], 0.25, 3)
    row_edges = np.insert(aspects.cumsum(), 0, 0)
    width = max(_FRAME_WIDTH_INCHES * column_count + 1.2, 5)
    figure = create_figure(width, _FRAME_WIDTH_INCHES * row_edges[-1] + 1)
    axes = figure.subplots()
    for (_, frames), top, bottom in zip(rows, row_edges, row_edges[1:], strict=False):
        extent = (-0.5, column_count - 0.5, bottom, top)
        axes.imshow(np.hstack([*_convert_to_rgb(frames)]), extent=extent)
    axes.hlines(row_edges, -0.5, column_count - 0.5, color="white", linewidth=1.5)
    axes.vlines(np.arange(column_count + 1) - 0.5, 0, row_edges[-1], color="white", linewidth=1.5)
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(row_edges[-1], 0))
    axes.set_xticks(range(column_count), column_labels)
    axes.set_yticks(row_edges[1:] - aspects / 2, [label for label, _ in rows], parse_math=False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.supxlabel(x_label, fontsize="medium")
    return figure


def _convert_to_rgb(frames: Array) -> Array:
    """Select the first three channels as uint8 RGB or, if there are fewer, the first as gray."""
    channels = [0, 1, 2] if frames.shape[-1] >= 3 else [0, 0, 0]
    return np.nan_to_num(frames[..., channels]).clip(0, 255).astype(np.uint8)


def _select_features(metrics: PredictionMetrics) -> list[int]:
    """Return the indices of the least trusted features that fit one figure, in ascending order."""
    return sorted(metrics.rank_features()[:MAX_PANEL_COUNT])


def _format_step_label(metrics: PredictionMetrics) -> str:
    return f"Decisions ahead{format_decision_duration(metrics.spec.decision_seconds)}"


def _create_feature_panels(
    metrics: PredictionMetrics, y_label: str
) -> tuple[Figure, dict[int, Axes]]:
    indices = _select_features(metrics)
    names = [metrics.spec.observation_names[index] for index in indices]
    figure, panels = create_panels(names, _format_step_label(metrics), y_label)
    return figure, dict(zip(indices, panels, strict=True))
