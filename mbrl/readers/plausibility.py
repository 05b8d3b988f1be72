"""Checks of single features: angles that are not in radians, and steps lost to rounding."""

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.findings import OPT_OUT_HINT, Finding
from mbrl.readers.trajectory import Trajectory, compute_residuals
from mbrl.spec import Spec

_MIN_STEP_COUNT = 20
_MIN_FLOAT32_OFFSET = 1000.0
"""Below this magnitude, a feature with steps near float32's spacing is in effect a constant."""


def check_angle_units(trajectory: Trajectory, spec: Spec) -> list[Finding]:
    """Refuse declared angles that cannot be in radians, and report those that are unlikely to be.

    Degrees are not converted, because the controller would later receive degrees too.
    """
    findings, rows = [], np.flatnonzero(trajectory.is_transition)
    for index in spec.angles:
        values, name = trajectory.observations[:, index], spec.observation_names[index]
        low, high = values.min(), values.max()
        if high - low < 4 * np.pi or max(-low, high) > 360.5:
            continue
        steps = np.abs(np.diff(values)[rows])
        message = (
            f"angles must be in radians, but {name!r} ranges from {low:.4g} to {high:.4g} in steps "
            f"of up to {steps.max():.3g}, which suggests degrees. Convert it with numpy.radians, "
            "or remove it from angles."
        )
        # More than half a turn in one step cannot be told from less than half a turn backwards.
        if (steps > np.pi).mean() > 0.1 or (steps.max() > 340 and high - low < 360.5):
            raise InputError(f"{message} {OPT_OUT_HINT}")
        # An unwrapped angle may cover many turns, but it rarely swings back over all of them.
        starts = trajectory.starts[:-1]
        spans = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
        if spans.max() > 12 * np.pi and steps.sum() > 2.5 * spans.sum():
            findings.append(Finding("angle_units", "kept", len(rows), message))
    return findings


def check_resolution(trajectory: Trajectory, spec: Spec) -> list[Finding]:
    """Refuse features whose steps are lost in float32, and report those with too few digits."""
    rows = trajectory.sample_rows()
    if len(rows) < _MIN_STEP_COUNT:
        return []
    findings, steps = [], trajectory.compute_steps(rows)
    rest_fractions = (steps == 0).mean(axis=0)
    for index in np.flatnonzero((rest_fractions > 0.1) & (rest_fractions < 1)):
        values, name = trajectory.observations[rows, index], spec.observation_names[index]
        magnitudes = np.abs(steps[:, index])
        magnitudes = magnitudes[magnitudes > 0]
        resolution, offset = magnitudes.min(), np.abs(values).max()
        # A switch has two levels, and a setpoint moves by arbitrary amounts.
        levels = magnitudes / resolution
        is_staircase = ((levels < 2.5) & (np.abs(levels - levels.round()) < 0.02)).mean() > 0.9
        if not is_staircase or np.ptp(values) < 1.5 * resolution or len(magnitudes) < 3:
            continue
        message = (
            f"{name!r} has values of up to {offset:.7g} at a resolution of {resolution:.3g}, so "
            f"{rest_fractions[index]:.0%} of its steps are rounded to 0."
        )
        spacing = np.spacing(np.float32(offset))
        if offset > _MIN_FLOAT32_OFFSET and spacing / 2 <= resolution <= spacing:
            raise InputError(
                f"{message} That is the limit of float32. Log it as float64 or relative to an "
                f"origin, or leave it out of observations. {OPT_OUT_HINT}"
            )
        # Counters and grid positions are exact, as are steps that the action determines.
        is_count = resolution >= 1 and offset < 1e4 * resolution
        if is_count or rest_fractions[index] < 0.6 or np.ptp(values) < 4.5 * resolution:
            continue
        residuals = compute_residuals(trajectory.actions[rows].astype(float), steps[:, [index]])
        if residuals.var() > 0.1 * steps[:, index].var():
            message += " Log more digits, or use a longer time step."
            findings.append(
                Finding("rounding", "kept", int(trajectory.is_transition.sum()), message)
            )
    return findings
