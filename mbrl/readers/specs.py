"""The spec that several recordings share, and the user's declarations about it."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.episodes import Episode
from mbrl.errors import InputError
from mbrl.readers.formats import format_names, is_run_directory
from mbrl.readers.segmentation import Recording
from mbrl.spaces import Categories
from mbrl.spec import Spec

STEP_TOLERANCE = 0.05
"""How far the time steps of two recordings may differ, as a fraction of the shorter."""


def apply_categories(path: Path, spec: Spec, categories: Categories) -> Spec:
    """Declare the action columns of a table as discrete. A single count applies to each."""
    names = spec.action_names
    if not categories.shape and len(names) > 1:
        categories = Categories.from_counts(categories.counts * len(names))
    if len(categories.counts) != len(names):
        raise InputError(
            f"action_categories has {len(categories.counts)} counts, but {path} has "
            f"{len(names)} action columns: {format_names(names)}."
        )
    return replace(spec, action_categories=categories)


def require_same_categories(path: Path, stored: Categories | None, declared: Categories) -> None:
    """Raise `InputError` unless a data set's own discrete actions are those `declared`."""
    repeat_count = len(stored.counts) if stored and not declared.shape else 1
    if stored is None or stored.counts != declared.counts * repeat_count:
        actions = f"actions with {list(stored.counts)} values" if stored else "continuous actions"
        raise InputError(f"action_categories is {list(declared.counts)}, but {path} has {actions}.")


def merge_specs(recordings: Sequence[tuple[Path, Recording]], action_repeat: int) -> Spec:
    """Return the spec of all `recordings`, which must be of one system at one time step."""
    specs = [(path, recording.spec) for path, recording in recordings]
    first_path, first = specs[0]
    for path, spec in specs:
        for kind in ("observation", "action"):
            expected, actual = (getattr(x, f"{kind}_names") for x in (first, spec))
            if expected != actual:
                raise InputError(
                    f"{first_path} has the {kind}s {format_names(expected)}, but {path} has "
                    f"{format_names(actual)}. Name those that they share, or load them separately."
                )
        if spec.image_shapes != first.image_shapes:
            raise InputError(
                f"{first_path} has the images {first.image_shapes}, but {path} has "
                f"{spec.image_shapes}. Resize them, or load them separately."
            )
    if steps := sorted((x.time_step, path) for path, x in recordings if x.time_step):
        (short, fast_path), (long, slow_path) = steps[0], steps[-1]
        if long > short * (1 + STEP_TOLERANCE):
            raise InputError(
                f"{fast_path} has a time step of {short:g}, but {slow_path} has {long:g}. A model "
                "is fitted for one step: resample the logs, or load them separately."
            )
    repeats = {spec.action_repeat: path for path, spec in specs if is_run_directory(path)}
    for repeat, path in repeats.items():
        if action_repeat not in (1, repeat) or len(repeats) > 1:
            other = next(x for x in (*repeats, action_repeat) if x != repeat)
            raise InputError(f"The run in {path} has an action repeat of {repeat}, not {other}.")
    seconds = [spec.decision_seconds for _, spec in specs if spec.decision_seconds]
    return replace(
        first,
        angles=tuple(sorted({angle for _, spec in specs for angle in spec.angles})),
        action_repeat=next(iter(repeats), action_repeat),
        # Differences of time stamps carry rounding errors, which would turn 0.05 into 0.04999...
        decision_seconds=float(f"{statistics.median(seconds):.6g}") if seconds else None,
    )


def compute_action_bounds(specs: Sequence[Spec], episodes: Sequence[Episode]) -> Any:
    """Return the `(low, high)` that cover the bounds of `specs` and the actions of `episodes`."""
    parts = [np.array(spec.action_bounds) for spec in specs if spec.action_bounds]
    actions = np.concatenate(parts + [episode.actions for episode in episodes])
    return tuple(actions.min(axis=0).tolist()), tuple(actions.max(axis=0).tolist())


def parse_action_bounds(bounds: Any, spec: Spec) -> Any:
    """Return the user's `action_bounds` as `(low, high)` with one number for each action."""
    if spec.action_categories:
        raise InputError(f"Discrete actions take no action_bounds, but they are {bounds!r}.")
    try:
        low, high = (np.broadcast_to(np.asarray(side, float), spec.action_dim) for side in bounds)
    except TypeError, ValueError:
        raise InputError(
            "action_bounds must be (low, high), each a number or one for each of "
            f"{format_names(spec.action_names)}, not {bounds!r}."
        ) from None
    for name, start, end in zip(spec.action_names, low, high, strict=True):
        if not -np.inf < start <= end < np.inf:
            raise InputError(
                f"action_bounds must be finite, with low first, but {name!r} has {start} and {end}."
            )
    return tuple(low.tolist()), tuple(high.tolist())
