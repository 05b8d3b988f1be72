"""The figures of a study. Lines differ in marker as well as in color."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mbrl.experiments.reporting.plot_style import COLORS, create_figure, set_axis_labels
from mbrl.experiments.studies.comparison import Comparison
from mbrl.experiments.studies.regret_decomposition import CAUSE_LABELS
from mbrl.experiments.studies.statistics import Curve, Estimate, estimate_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMN_COUNT = 3
_MAX_PANEL_COUNT = 36
_MARKERS = "osD^vP"
_HATCHES = ("", "////", "....", "xxxx")
_GRAY = "#666666"


def plot_horizons(study: Comparison) -> Figure:
    """Plot the metric against the horizon, in decisions and in seconds."""
    figure, panels = _create_panels(study)
    seconds = study.settings["decision_seconds"]
    for axes, title, curves in panels:
        for curve in curves:
            means, low, high = np.transpose(list(curve.estimates.values()))
            style = _get_line_style(study, curve)
            axes.plot(curve.horizons, means, **style)
            axes.fill_between(curve.horizons, low, high, color=style["color"], alpha=0.18, lw=0)
        _draw_random_baseline(axes, study)
        _set_log_axis(axes, study.settings["horizons"])
        set_axis_labels(axes, title, "Horizon (decisions)", _get_metric_label(study))
        if seconds:
            top_axis, ticks = axes.secondary_xaxis("top"), axes.get_xticks()
            top_axis.set_xticks(ticks, [f"{horizon * seconds:.3g}" for horizon in ticks])
            top_axis.minorticks_off()
            top_axis.set_xlabel("Horizon (s)")
    return _finish_figure(figure)


def plot_planning_time(study: Comparison) -> Figure:
    """Plot the metric against the time per decision, with a point for each horizon."""
    figure, panels = _create_panels(study, sharex=True)
    for axes, title, curves in panels:
        for curve in curves:
            horizons, style = curve.horizons, _get_line_style(study, curve)
            times = [1000 * curve.mean(horizon, "seconds_per_decision") for horizon in horizons]
            _draw_estimates(axes, times, list(curve.estimates.values()), style)
            _draw_point_labels(axes, horizons, times, map(curve.mean, horizons), style)
        _draw_random_baseline(axes, study)
        _set_log_axis(axes)
        set_axis_labels(axes, title, "Planning time (ms per decision)", _get_metric_label(study))
    return _finish_figure(figure)


def plot_budgets(study: Comparison) -> Figure:
    """Plot the metric against the budget, at the best horizon for each budget."""
    figure, panels = _create_panels(study, lambda curve: curve.model)
    planners = list(study.settings["planners"])
    for axes, title, panel_curves in panels:
        for index, planner in enumerate(planners):
            if curves := [curve for curve in panel_curves if curve.planner == planner]:
                # A small horizontal shift keeps the planners' error bars apart.
                shift = 1.04 ** (index - (len(planners) - 1) / 2)
                budgets = [shift * curve.budget for curve in curves]
                estimates = [curve.estimates[curve.best_horizon] for curve in curves]
                style = _get_line_style(study, curves[0], "planner")
                _draw_estimates(axes, budgets, estimates, style)
                horizons = [curve.best_horizon for curve in curves]
                _draw_point_labels(axes, horizons, budgets, (x.mean for x in estimates), style)
        _draw_random_baseline(axes, study)
        _set_log_axis(axes, study.settings["efforts"])
        x_label = f"Budget ({study.budget_unit} per decision)"
        set_axis_labels(axes, title, x_label, _get_metric_label(study))
    return _finish_figure(figure)


def plot_predictions(study: Comparison) -> Figure:
    """Plot the predicted against the realized per-step reward, with a point for each horizon."""
    figure, panels = _create_panels(study, sharex=True)
    for axes, title, curves in panels:
        for curve in curves:
            style = _get_line_style(study, curve)
            horizons = [x for x in curve.horizons if curve.get_values(x, "predicted")]
            realized = [curve.mean(horizon, "realized") for horizon in horizons]
            predicted = [curve.mean(horizon, "predicted") for horizon in horizons]
            axes.plot(realized, predicted, **style, linestyle="none")
            _draw_point_labels(axes, horizons, realized, predicted, style)
        center = sum(axes.get_xlim()) / 2
        label = "predicted = realized"
        axes.axline((center, center), slope=1, color=_GRAY, linestyle=":", label=label)
        set_axis_labels(axes, title, "Realized per-step reward", "Predicted per-step reward")
    return _finish_figure(figure)


def plot_regret(study: Comparison) -> Figure:
    """Plot the regret of each cause at each horizon."""
    figure, panels = _create_panels(study, study.format_title)
    for axes, title, (curve,) in panels:
        breakdowns = study.select_breakdowns(curve)
        causes = [cause for cause in CAUSE_LABELS if breakdowns and cause in breakdowns[0].by_seed]
        for bar_index, cause in enumerate(causes):
            width, style_index = 0.8 / len(causes), list(CAUSE_LABELS).index(cause)
            positions = np.arange(len(breakdowns)) + width * (bar_index - (len(causes) - 1) / 2)
            means, low, high = np.transpose([estimate_mean(x.by_seed[cause]) for x in breakdowns])
            style: dict[str, Any] = {
                "color": COLORS[style_index + 2],
                "hatch": _HATCHES[style_index],
                "label": CAUSE_LABELS[cause],
            }
            axes.bar(positions, means, width, edgecolor="white", linewidth=0, **style)
            axes.vlines(positions, low, high, color="black", linewidth=0.8)
        axes.set_xticks(range(len(breakdowns)), [str(x.horizon) for x in breakdowns])
        axes.axhline(0, color="black", linewidth=0.6)
        y_label = f"Regret ({_get_metric_label(study).lower()})"
        set_axis_labels(axes, title, "Horizon (decisions)", y_label)
    return _finish_figure(figure)


def _create_panels(
    study: Comparison, get_title: Callable[[Curve], str] | None = None, *, sharex: bool = False
) -> tuple[Figure, Iterator[tuple[Axes, str, list[Curve]]]]:
    """Create one panel for each title. By default a panel's lines are the compared field."""
    groups = defaultdict(list)
    for curve in study.curves:
        default_title = study.format_title(curve, omit=_get_compared_field(study))
        groups[get_title(curve) if get_title else default_title].append(curve)
    count = min(max(1, len(groups)), _MAX_PANEL_COUNT)
    column_count = 2 if count == 4 else min(count, max(_COLUMN_COUNT, math.isqrt(count)))
    row_count = math.ceil(count / column_count)
    figure = create_figure(max(5.6, 3.1 * column_count + 0.4), 3.1 * row_count + 0.8)
    suffix = f" (the first {count} of {len(groups)} panels)" if len(groups) > count else ""
    figure.suptitle(study.settings["task"] + suffix, parse_math=False)
    grid = figure.subplots(row_count, column_count, sharex=sharex, sharey=True, squeeze=False)
    all_axes = grid.ravel()
    for axes in all_axes[count:]:
        axes.remove()
    for axes in all_axes[:count]:
        axes.margins(0.08)  # Space for the labels of points.
    titles = (textwrap.fill(title, 32 if column_count > 1 else 56) for title in groups)
    return figure, zip(all_axes, titles, groups.values(), strict=False)


def _finish_figure(figure: Figure) -> Figure:
    """Add one legend for all panels, and keep the shared y label only in the first column."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        axes.title.set(fontsize="medium", fontweight="bold")
        axes.tick_params(labelbottom=True)
        if (subplot_spec := axes.get_subplotspec()) and not subplot_spec.is_first_col():
            axes.set_ylabel("")
        # Matplotlib's automatic legend would omit names that begin with an underscore.
        artists: list[Any] = [*axes.lines, *axes.containers]
        for artist in artists:
            if not (label := str(artist.get_label())).startswith(("_child", "_nolegend")):
                handles.setdefault(label, artist)
    if handles:
        labels = [textwrap.fill(label, 50) for label in handles]
        column_inches = 0.7 + 0.085 * min(50, max(map(len, labels)))
        column_count = max(1, int(figure.get_figwidth() / column_inches))
        legend = figure.legend(
            handles.values(), labels, loc="outside lower center", ncols=column_count, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _get_compared_field(study: Comparison) -> Literal["model", "planner"]:
    """Return the field in which the lines of one panel differ."""
    return "model" if len(study.settings["models"]) > 1 else "planner"


def _get_line_style(study: Comparison, curve: Curve, field: str | None = None) -> dict[str, Any]:
    field = field or _get_compared_field(study)
    name = getattr(curve, field)
    index = list(study.settings[f"{field}s"]).index(name)
    # The two cycles differ in length, so their combinations stay distinct beyond either length.
    color, marker = COLORS[index % len(COLORS)], _MARKERS[index % len(_MARKERS)]
    return {"color": color, "marker": marker, "markersize": 5, "label": name}


def _get_metric_label(study: Comparison) -> str:
    return "Return" if study.metric == "return" else "Success rate"


def _draw_random_baseline(axes: Axes, study: Comparison) -> None:
    if study.random:
        mean, low, high = estimate_mean(study.random.values())
        axes.axhline(mean, color=_GRAY, linestyle="--", linewidth=1, label="random actions")
        if not math.isnan(low):
            axes.axhspan(low, high, color=_GRAY, alpha=0.15, linewidth=0)


def _set_log_axis(axes: Axes, ticks: Sequence[int] = ()) -> None:
    """Use a logarithmic x axis, with those of `ticks` that fit, or else with round values."""
    from matplotlib import ticker

    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.minorticks_off()
    if not ticks:
        low, high = axes.get_xlim()
        axes.set_xlim(low, max(high, 6 * low), auto=None)  # This range holds two round values.
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        )
        return
    visible_ticks = [ticks[0]]
    for tick in ticks[1:]:
        if tick / visible_ticks[-1] > (ticks[-1] / ticks[0]) ** (1 / 8):
            visible_ticks.append(tick)
    axes.set_xticks(visible_ticks)
    axes.set_xlim(ticks[0] / 1.25, ticks[-1] * 1.25)


def _draw_estimates(axes: Axes, x: list[float], y: list[Estimate], style: dict[str, Any]) -> None:
    means, low, high = np.transpose(y)
    axes.plot(x, means, **style)
    axes.vlines(x, low, high, color=style["color"], linewidth=1, alpha=0.6)


def _draw_point_labels(
    axes: Axes, labels: list[int], x: list[float], y: Iterable[float], style: dict[str, Any]
) -> None:
    position: dict[str, Any] = {"xytext": (-3, 4), "textcoords": "offset points", "ha": "right"}
    for label, point in zip(labels, zip(x, y, strict=True), strict=True):
        axes.annotate(str(label), point, fontsize=8, color=style["color"], **position)
