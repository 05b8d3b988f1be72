"""The findings of `check`, as sentences."""

import math
import statistics

import numpy as np

from mbrl.experiments.diagnostics.prediction_metrics import (
    CALIBRATED_COVERAGE,
    MAX_BASELINE_RATIO,
    MIN_START_COUNT,
    PredictionMetrics,
)

_MAX_IGNORED_DRIFT = 1e-4


def format_summary(
    metrics: PredictionMetrics, data_description: str, planner_horizon: int | None
) -> list[str]:
    """Summarize `metrics` in four paragraphs.

    Args:
        data_description: the end of the sentence "Measured from 400 starts in 3 episodes ...".
        planner_horizon: the horizon of the model's planner, if it is known.
    """
    if metrics.is_latent:
        names = ", ".join(metrics.spec.observation_names)
        detail = (
            f"The model predicts latents, so the features are these derived quantities: {names}."
        )
    else:
        detail = describe_calibration(metrics)
    return [
        _describe_trusted_steps(metrics, planner_horizon),
        _describe_criterion(metrics),
        detail,
        _describe_sample(metrics, data_description),
    ]


def describe_calibration(metrics: PredictionMetrics) -> str:
    """Describe the coverage of the 90% prediction intervals, or say that there are none."""
    if metrics.coverage is None:
        return (
            "The model is deterministic: it predicts no uncertainty, so calibration cannot be "
            "tested, and its error cannot be separated from the system's noise."
        )
    findings = []
    for step in sorted({1, metrics.horizon}):
        coverage = format_coverage(metrics.average_coverage(step)[-1])
        calibration = metrics.classify_calibration(step) or "too few samples to classify"
        distance = _format_count(step, "decision")
        findings.append(f"{coverage} of the actual values {distance} ahead ({calibration})")
    text = f"Its 90% prediction intervals cover {', and '.join(findings)}."
    coverages = np.nan_to_num(metrics.coverage[-1, 0], nan=1)
    has_outlier = len(coverages) > 1 and coverages.min() < CALIBRATED_COVERAGE[0]
    if has_outlier and metrics.classify_calibration():
        name = metrics.spec.observation_names[coverages.argmin()]
        text += f" One decision ahead, coverage is lowest for {name} ({coverages.min():.0%})."
    if metrics.planned_coverage is not None:
        text += (
            " These intervals include the model's noise, which its planner omits: the range of the "
            f"planner's particles covers {metrics.planned_coverage:.0%} of the actual next values."
        )
    return text


def format_coverage(coverage: float) -> str:
    """Format a fraction as a percentage. NaN means that every particle was exact."""
    return "all" if math.isnan(coverage) else f"{coverage:.0%}"


def _describe_trusted_steps(metrics: PredictionMetrics, planner_horizon: int | None) -> str:
    steps = metrics.steps
    if steps is None:
        return "No feature changes in these episodes, so they cannot measure the model's accuracy."
    duration = _format_decisions(metrics, steps)
    if steps == metrics.horizon:
        text = (
            f"Its open-loop predictions can be trusted for at least {duration}, "
            "the longest horizon tested."
        )
    else:
        index = metrics.rank_features()[0]
        name = metrics.spec.observation_names[index]
        if metrics.error[steps, index] > metrics.tolerance * metrics.scale[index]:
            reason = f"the error of {name} exceeds the tolerance"
        else:
            reason = f"the prediction of {name} does not beat the no-change baseline"
        if steps:
            text = f"Its open-loop predictions can be trusted for {duration}: after that, {reason}."
        else:
            text = f"Its predictions cannot be trusted on every feature for one decision: {reason}."
        if (median := statistics.median_high(metrics.steps_by_state.values())) > steps:
            text += (
                f" Half of the features are trusted for {_format_decisions(metrics, median)} "
                "or more."
            )
    if diverged_rows := np.flatnonzero(np.isinf(metrics.error).any(1)).tolist():
        first_step = _format_count(diverged_rows[0] + 1, "decision")
        text += f" Some predictions are NaN or infinite after {first_step}."
    if planner_horizon:
        text += f" Its planner has a horizon of {planner_horizon}."
    return text


def _describe_criterion(metrics: PredictionMetrics) -> str:
    text = (
        "A feature is trusted as long as its root mean square error stays within the tolerance of "
        f"{metrics.tolerance:g} standard deviations, and ends at least "
        f"{1 - MAX_BASELINE_RATIO:.0%} below the error of the no-change baseline."
    )
    if constant_indices := np.flatnonzero(metrics.scale == 0).tolist():
        text += f" This excludes {_format_count(len(constant_indices), 'constant feature')}"
        index = max(constant_indices, key=lambda index: metrics.error[-1, index])
        name, drift = metrics.spec.observation_names[index], metrics.error[-1, index]
        if drift > _MAX_IGNORED_DRIFT:
            text += f", although the model predicts {name} to change by {drift:.3g}"
        text += "."
    return text


def _describe_sample(metrics: PredictionMetrics, data_description: str) -> str:
    start_count = int(metrics.starts[0])
    text = (
        f"Measured from {_format_count(start_count, 'start')} in "
        f"{_format_count(metrics.episodes, 'episode')} {data_description}"
    )
    if start_count < MIN_START_COUNT:
        text += f" With fewer than {MIN_START_COUNT} starts, the estimates are imprecise."
    return text


def _format_decisions(metrics: PredictionMetrics, count: int) -> str:
    seconds = metrics.spec.decision_seconds
    return _format_count(count, "decision") + (f" ({count * seconds:.3g} s)" if seconds else "")


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
