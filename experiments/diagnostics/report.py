"""The HTML report of `check`, and its output directory."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mbrl.errors import InputError
from mbrl.experiments.diagnostics.figures import FIGURES, MAX_PANEL_COUNT
from mbrl.experiments.diagnostics.open_loop import (
    MAX_HISTORY_LENGTH,
    MAX_IMAGE_HISTORY_LENGTH,
    PARTICLE_COUNT,
)
from mbrl.experiments.diagnostics.prediction_metrics import CALIBRATED_COVERAGE, PredictionMetrics
from mbrl.experiments.diagnostics.summary import describe_calibration, format_coverage
from mbrl.experiments.reporting.html import REPORT_FILE_NAME, Section, Table, write_page

_TITLE_PREFIX = "Model check: "
_REPORT_TITLE = re.compile(f"<title>({_TITLE_PREFIX}|Trust report: )")
"""The titles by which a report is recognized. Version 0.1 wrote the second."""


def find_previous_figures(output_directory: Path) -> list[Path]:
    """Return the figure files of an earlier report in `output_directory`.

    Raises:
        InputError: if a new report could overwrite any other file.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"out must be a directory, but {output_directory} is a file.")
    page = output_directory / REPORT_FILE_NAME
    text = page.read_text("utf-8", "replace") if page.is_file() else ""
    report_files = []
    if '<meta name="generator" content="mbrl">' in text and _REPORT_TITLE.search(text):
        captions = " ".join(re.findall("<figcaption>.*", text))
        report_files = [REPORT_FILE_NAME, *re.findall(r"\w+\.(?:png|pdf)", captions)]
    figure_files = [f"{name}.{suffix}" for name in FIGURES for suffix in ("png", "pdf")]
    for name in (REPORT_FILE_NAME, *figure_files):
        if (output_directory / name).exists() and name not in report_files:
            raise InputError(
                f"{output_directory / name} is not part of an earlier report of `mbrl check`. "
                "Nothing was changed; pass another directory as out."
            )
    return [output_directory / name for name in figure_files if name in report_files]


def write_check_report(
    output_directory: Path, subject: str, summary: Sequence[str], metrics: PredictionMetrics | None
) -> Path:
    """Write the report in place of an earlier one, and return the path of its page.

    Args:
        subject: the name of the model, for the title.
        summary: the paragraphs of the first section.
        metrics: None for a model with faults, whose report has only the summary.
    """
    sections = [Section("Summary" if metrics else "Faults", summary)]
    if metrics:
        sections += _build_prediction_sections(metrics)
    if metrics and not metrics.is_latent:
        sections += _build_uncertainty_sections(metrics)
    old_files = find_previous_figures(output_directory)
    return write_page(output_directory, _TITLE_PREFIX + subject, sections, old_files)


def _build_section(
    metrics: PredictionMetrics,
    figure_name: str,
    heading: str,
    paragraphs: list[str],
    table: Table | None = None,
) -> Section:
    return Section(heading, paragraphs, table, FIGURES[figure_name](metrics), figure_name)


def _build_prediction_sections(metrics: PredictionMetrics) -> list[Section]:
    method = [
        "From each start, the model receives the recorded actions and no further observation. The "
        "baseline predicts no change. Differences of angles are wrapped, and no prediction extends "
        "past the end of its episode. A model with memory first observes the steps before the "
        f"start: if its memory is unlimited, up to {MAX_HISTORY_LENGTH:,} of them, or "
        f"{MAX_IMAGE_HISTORY_LENGTH} with images."
    ]
    if len(metrics.scale) > MAX_PANEL_COUNT:
        method.append(
            f"The figures show the {MAX_PANEL_COUNT} least trusted features, "
            f"and the tables show all {len(metrics.scale)}."
        )
    examples = "These are consecutive predictions in the longest episode, each from a real state."
    if metrics.is_latent:
        method.append(
            "The actual embedding or value is the one that the model computes from the recorded "
            "observation. The error of a quantity with several components is the root mean square "
            "over them. Images are compared in levels of 0 to 255, at the model's resolution."
        )
        examples = "These predictions start at randomly sampled states."
    examples += " They are not selected by their error."
    error_table = _build_error_table(metrics)
    return [
        _build_section(metrics, "error", "Open-loop prediction error", method, error_table),
        _build_section(metrics, metrics.figures[1], "Example predictions", [examples]),
    ]


def _build_uncertainty_sections(metrics: PredictionMetrics) -> list[Section]:
    paragraphs = [describe_calibration(metrics)]
    if metrics.coverage is None:
        paragraphs.append(
            "An ensemble, such as the one that `mbrl fit` builds, predicts its uncertainty. It can "
            "take this model as its prior."
        )
        return [Section("Calibration and uncertainty", paragraphs)]
    low, high = CALIBRATED_COVERAGE
    paragraphs.append(
        f"Coverage is computed from the rank of each actual value among {PARTICLE_COUNT} or more "
        f"particles. A 90% prediction interval counts as calibrated if it covers {low:.0%} to "
        f"{high:.0%} of the values. Values that all particles predict exactly are excluded."
    )
    return [
        _build_section(metrics, "calibration", "Calibration", paragraphs),
        _build_section(
            metrics,
            "uncertainty",
            "Epistemic and aleatoric uncertainty",
            _describe_uncertainty(metrics),
            _build_uncertainty_table(metrics),
        ),
    ]


def _describe_uncertainty(metrics: PredictionMetrics) -> list[str]:
    stds = metrics.spreads
    if not stds.keys() >= {"epistemic", "aleatoric"}:
        return [
            "Separating the model's uncertainty (epistemic) from the system's noise (aleatoric) "
            "requires an ensemble of several members. This model predicts only the total standard "
            "deviation, which equals the root mean square error if it is calibrated."
        ]
    paragraphs = [
        "Epistemic uncertainty is the standard deviation between the members, each following its "
        "own mean; more data lowers it. Aleatoric uncertainty is the standard deviation due to a "
        "member's predicted noise, which covers the system's noise and whatever the member cannot "
        "observe or fit. For a calibrated model, the total standard deviation equals the root mean "
        "square error. The two variances sum to the total one decision ahead, and approximately "
        "after that."
    ]
    epistemic, aleatoric = (stds[kind][0] ** 2 for kind in ("epistemic", "aleatoric"))
    total = epistemic + aleatoric
    if (is_uncertain := np.isfinite(total) & (total > 0)).any():
        fraction = np.median(epistemic[is_uncertain] / total[is_uncertain])
        paragraphs.insert(
            0, f"One decision ahead, {fraction:.0%} of the median feature's variance is epistemic."
        )
    return paragraphs


def _build_error_table(metrics: PredictionMetrics) -> Table:
    steps = sorted({1, min(5, metrics.horizon), metrics.horizon})
    curves = {"Error": metrics.error, "Baseline": metrics.baseline}
    header = ["Feature", "Trusted decisions", "Standard deviation"]
    header += [f"{label} after {step}" for step in steps for label in curves]
    rows = []
    for index, name in enumerate(metrics.spec.observation_names):
        trusted_steps = metrics.steps_by_state.get(index, "constant")
        if trusted_steps == metrics.horizon:
            trusted_steps = f"≥ {trusted_steps}"
        errors = [curve[step - 1, index] for step in steps for curve in curves.values()]
        rows.append([name, trusted_steps, *map(_format_number, (metrics.scale[index], *errors))])
    return Table(header, rows)


def _build_uncertainty_table(metrics: PredictionMetrics) -> Table:
    assert metrics.coverage is not None
    kinds = [kind for kind in metrics.spreads if kind != "total"] or ["total"]
    curves = {"Error": metrics.error}
    curves |= {f"{kind.capitalize()} std": metrics.spreads[kind] for kind in kinds}
    header, rows = ["Feature"], [[name] for name in metrics.spec.observation_names]
    for step in sorted({1, metrics.horizon}):
        header += [f"{label} after {step}" for label in (*curves, "90% coverage")]
        for index, row in enumerate(rows):
            row += [_format_number(curve[step - 1, index]) for curve in curves.values()]
            row.append(format_coverage(metrics.coverage[-1, step - 1, index]))
    return Table(header, rows)


def _format_number(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "diverged"
