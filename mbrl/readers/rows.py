"""The fields of a table as arrays with one row for each observation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.findings import Finding
from mbrl.readers.layouts import Assignment
from mbrl.readers.units import Clock, is_in_degrees
from mbrl.readers.validation import find_time_axis
from mbrl.spaces import Array, require_images
from mbrl.spec import Spec, make_feature_names

_FLAGS = ("terminated", "truncated", "done", "first", "continues", "valid")
_MIN_TRANSPOSED_STEP_COUNT = 20


@dataclass(frozen=True)
class Locations:
    """The file and the line or row of each of R rows."""

    paths: tuple[str, ...]
    unit: str
    numbers: Array  # [R]
    path_indices: Array | None = None  # [R]

    def get_path(self, row: int | np.integer) -> str:
        """Return the file that holds `row`."""
        return self.paths[0 if self.path_indices is None else self.path_indices[row]]

    def format_row(self, row: int | np.integer) -> str:
        """Return the location of `row` as in `log.csv, line 7`."""
        return f"{self.get_path(row)}, {self.unit} {self.numbers[row]}"

    def select_rows(self, indices: Array) -> Self:
        """Return the locations of the rows at `indices`."""
        path_indices = None if self.path_indices is None else self.path_indices[indices]
        return replace(self, numbers=self.numbers[indices], path_indices=path_indices)


@dataclass(frozen=True)
class Rows:
    """Row t holds observation t, the action applied then, and the outcome of that action.

    A missing value is NaN. `spec` has one name for each column, so a discrete action is still an
    integer, and an image is its index in `images`. `findings` and `notes` accumulate over the
    stages.
    """

    path: Path
    spec: Spec
    locations: Locations
    observations: Array  # [R, S]
    actions: Array  # [R, A]
    terminated: Array  # [R]
    ended: Array  # [R], whether the episode ends for any reason
    first: Array | None = None  # [R], whether an episode starts
    next_observations: Array | None = None  # [R, S]
    rewards: Array | None = None  # [R]
    episode: Array | None = None  # [R], ids of any one type
    time: Array | None = None  # [R], relative to `clock.origin`
    clock: Clock = field(default_factory=lambda: Clock(""))
    defects: Array | None = None  # [R], 0 or 1 + the index in `defect_causes`
    defect_causes: tuple[str, ...] = ()
    images: Mapping[str, Array] = field(default_factory=dict)  # [F, height, width, channels]
    degree_names: tuple[str, ...] = ()
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.observations)

    def select_rows(self, indices: Array) -> Self:
        """Return the rows at `indices`."""
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        arrays = {name: x[indices] for name, x in values.items() if isinstance(x, np.ndarray)}
        return replace(self, locations=self.locations.select_rows(indices), **arrays)  # type: ignore[arg-type]

    def report_defects(self) -> None:
        """Add findings for the rows that alignment by time cannot use."""
        is_intact = np.ones(len(self), bool) if self.defects is None else self.defects == 0
        for index, cause in enumerate(self.defect_causes, 1):
            self.report_dropped(np.asarray(self.defects == index), "row", f"at {cause}")
        if self.time is not None:
            cause = f"at a missing value in {self.clock.name!r}"
            self.report_dropped(is_intact & np.isnan(self.time), "row", cause)

    def report_dropped(self, is_dropped: Array, noun: str, cause: str) -> None:
        """Add a finding for the rows where `is_dropped` [R] is set, if there are any."""
        if count := int(is_dropped.sum()):
            row = np.argmax(is_dropped)
            location = f"{self.locations.unit} {self.locations.numbers[row]}"
            amount, first = (
                (f"1 {noun}", "") if count == 1 else (f"{count:,} {noun}s", "the first ")
            )
            message = f"dropped {amount} {cause} ({first}from {location})."
            path = self.locations.get_path(row)
            self.findings.append(Finding(cause, "dropped", count, f"{path}: {message}"))


def is_missing(values: Array) -> Array:
    """Return the rows [R] of `values` [R, ...] that are entirely NaN."""
    is_nan = np.isnan(values)
    return is_nan if is_nan.ndim == 1 else np.asarray(is_nan.all(axis=1))


def read_rows(assignment: Assignment) -> Rows:
    """Read the assigned columns of a table, and give each of them one row per observation."""
    table, scalars = assignment.table, assignment.scalars
    labels = [table.read_labels(column) for column in assignment.episode]
    if table.invalid_rows and table.row_numbers is not None:
        # The last line of an episode may omit its unused action and reward.
        ids = labels[0] if labels else np.zeros(len(table.row_numbers))
        is_final = np.zeros(len(ids), bool)
        is_final[-1 - np.unique(ids[::-1], return_index=True)[1]] = True
        table.accept_short_rows(is_final)

    vectors = (assignment.observations, assignment.actions, assignment.next_observations)
    arrays = {column: table.read_numbers(column) for part in vectors for column in part.values()}
    if _is_transposed(assignment, arrays):
        arrays = {column: array.T for column, array in arrays.items()}
    shaper = _RowShaper.from_arrays(assignment, arrays)
    images = {
        name: _extract_images(arrays, column, assignment.next_observations.get(name))
        for name, column in assignment.observations.items()
        if arrays[column].ndim >= 4
    }

    def stack_columns(part: Mapping[str, str]) -> tuple[dict[str, str], Array]:
        blocks = [shaper.flatten(column, arrays.pop(column)) for column in part.values()]
        columns = {
            feature: column
            for (name, column), block in zip(part.items(), blocks, strict=True)
            for feature in make_feature_names(name, block.shape[1])
        }
        dtype = np.result_type(np.float32, *blocks)
        return columns, np.hstack(blocks or [np.empty((shaper.row_count, 0))], dtype=dtype)

    def read_scalar(kind: str) -> Array:
        return shaper.flatten(scalars[kind], table.read_numbers(scalars[kind]), kind)[:, 0]

    (features, observations), (action_names, actions), (_, next_observations) = map(
        stack_columns, vectors
    )
    flags = dict.fromkeys(_FLAGS, np.zeros(shaper.row_count, bool))
    for kind in scalars.keys() & flags:
        values = read_scalar(kind)
        is_inverted = kind in ("continues", "valid")
        flags[kind] = values == 0 if is_inverted else np.nan_to_num(values) != 0
    terminated = flags["terminated"] | flags["continues"]
    if {"done", "truncated"} <= scalars.keys() and "terminated" not in scalars:
        terminated = flags["done"] & ~flags["truncated"]
    actions[flags["valid"]] = np.nan
    rewards = read_scalar("reward") if "reward" in scalars else None
    time, clock = _read_time(assignment, shaper)

    defects = np.zeros(shaper.row_count, np.int8)
    for index, indices in enumerate(table.invalid_rows.values(), 1):
        defects[shaper.find_rows(indices)] = index
    observations[defects > 0] = np.nan
    name = f"{table.path}, {table.name}" if table.name else str(table.path)
    return Rows(
        table.path,
        Spec(tuple(features), tuple(action_names)),
        Locations((name,), table.row_unit, shaper.get_row_numbers(table.row_numbers)),
        observations,
        actions,
        terminated=terminated & ~flags["valid"],
        ended=terminated | flags["truncated"] | flags["done"] | flags["valid"],
        first=flags["first"] if "first" in scalars else None,
        next_observations=next_observations if assignment.next_observations else None,
        rewards=rewards,
        episode=_combine_ids(assignment, shaper, labels),
        time=time,
        clock=clock,
        defects=defects,
        defect_causes=tuple(table.invalid_rows),
        images=images,
        degree_names=tuple(
            name for name, x in features.items() if is_in_degrees(x, table.units.get(x, ""))
        ),
        notes=["The arrays are [steps, environments, ...]."] if shaper.is_time_major else [],
    )


def _is_transposed(assignment: Assignment, arrays: dict[str, Array]) -> bool:
    """Return whether the observations and actions in `arrays` are [features, steps].

    Raises:
        InputError: if they may as well be [episodes, steps].
    """
    shapes = [array.shape for array in arrays.values()]
    if len(shapes) < 2 or max(map(len, shapes)) != 2 or not all(shapes):
        return False
    row_counts, step_counts = ([shape[axis] for shape in shapes] for axis in (0, -1))
    reward = assignment.scalars.get("reward")
    if np.ptp(step_counts) > 1 or (reward and len(assignment.table.get_shape(reward)) > 1):
        return False
    if np.ptp(row_counts) > 1:
        return min(step_counts) > min(row_counts)
    if min(step_counts) < max(_MIN_TRANSPOSED_STEP_COUNT, 2 * max(row_counts)):
        return False
    if len(set(row_counts)) == 1 and row_counts[0] > 1:
        raise InputError(
            f"{assignment.table.path}: {next(iter(arrays))!r} has shape {shapes[0]}, which may be "
            "[features, steps] or [episodes, steps]. Store the arrays as [steps, features] or "
            "[episodes, steps, features]."
        )
    return True


@dataclass(frozen=True)
class _RowShaper:
    """Converts arrays [T, ...], [N, T, ...] or [T, N, ...] to [N * T, entries].

    `shape` is (T,) or (N, T), and `reference` is the column that it comes from.
    """

    assignment: Assignment
    reference: str
    shape: tuple[int, ...]
    is_time_major: bool = False
    padded_columns: list[str] = field(default_factory=list)

    @classmethod
    def from_arrays(cls, assignment: Assignment, arrays: dict[str, Array]) -> Self:
        reference = next(iter(arrays))
        if not (observed := arrays[reference]).ndim:
            raise InputError(f"{reference!r} must have one row for each step, but it is a scalar.")
        acted = [arrays[column] for column in assignment.actions.values()][:1]
        reward = assignment.scalars.get("reward")
        has_two_axes = observed.ndim > 1 and (
            any(x.ndim == 3 or (x.ndim == 2 and observed.ndim in (3, 5)) for x in acted)
            or (reward and math.prod(assignment.table.get_shape(reward)[1:]) > 1)
        )
        if not has_two_axes:
            return cls(assignment, reference, observed.shape[:1])
        shape = observed.shape[:2]
        # The time axis is the one along which actions are shorter, or observations continuous.
        axes = [i for x in acted for i in (1, 0) if x.shape[i : i + 1] == (shape[i] - 1,)]
        axes += [1 - axis for axis in (1, 0) if shape[axis] == 1]
        if not axes and not assignment.layout.is_time_major:
            axes = [1 if (axis := find_time_axis(observed)) is None else axis]
        is_time_major = axes[0] == 0 if axes else find_time_axis(observed) != 1
        return cls(assignment, reference, shape[::-1] if is_time_major else shape, is_time_major)

    @property
    def row_count(self) -> int:
        return math.prod(self.shape)

    def flatten(self, column: str, array: Array, kind: str = "") -> Array:
        """Return `array` as [rows, entries]. `kind` names its field if that is a scalar one."""
        *batch, length = self.shape
        axis_count, logged_shape = len(self.shape), array.shape
        if self.is_time_major and array.ndim > 1:
            array = array.swapaxes(0, 1)
        may_be_short = column not in self.assignment.observations.values()
        may_be_short &= kind not in ("episode", "time")
        if array.shape == tuple(batch) and kind in ("terminated", "truncated", "done"):
            array = array[..., None] * (np.arange(length) == length - 1)
        elif array.shape == tuple(batch) and kind == "episode":
            array = np.repeat(array[..., None], length, axis=-1)
        elif array.shape == (length,) and kind == "time":
            array = np.broadcast_to(array, self.shape)
        elif may_be_short and array.shape[:axis_count] == (*batch, length - 1):
            padding = np.full((*batch, 1, *array.shape[axis_count:]), np.nan, np.float32)
            array = np.concatenate([array, padding], axis_count - 1)
            self.padded_columns.append(column)
        prefix = f"{self.assignment.table.path}: {column!r} has shape {logged_shape}"
        if array.shape[:axis_count] != self.shape:
            raise InputError(
                f"{prefix}, but {self.reference!r} has {length} rows. "
                f"It needs as many{', or one fewer' if may_be_short else ''}."
            )
        if array.ndim > axis_count + 1 or (kind and array.size != self.row_count):
            raise InputError(f"{prefix}, not {'a number' if kind else 'a vector'} in each row.")
        return array.reshape(self.row_count, math.prod(array.shape[axis_count:]))

    def get_row_numbers(self, row_numbers: Array | None = None) -> Array:
        """Return each row's entry of `row_numbers`, or its index along the file's first axis."""
        if len(self.shape) == 1:
            return np.arange(self.row_count) if row_numbers is None else row_numbers
        return np.indices(self.shape)[int(self.is_time_major)].ravel()

    def find_rows(self, indices: Array) -> Array:
        """Return which rows come from `indices` along the file's first axis."""
        return np.isin(self.get_row_numbers(), indices)


def _combine_ids(assignment: Assignment, shaper: _RowShaper, labels: list[Array]) -> Array | None:
    """Return an episode id for each row, from id columns, episode lengths and array shapes."""
    path = assignment.table.path
    parts = [
        shaper.flatten(column, values, "episode")[:, 0]
        for column, values in zip(assignment.episode, labels, strict=True)
    ]
    if column := assignment.scalars.get("lengths"):
        lengths = assignment.table.read_numbers(column).astype(int).ravel()
        if lengths.sum() != shaper.row_count or (lengths < 0).any():
            raise InputError(
                f"{path}: {column!r} must sum to the {shaper.row_count} rows of "
                f"{shaper.reference!r}, not to {lengths.sum()}."
            )
        parts.append(np.repeat(np.arange(len(lengths)), lengths))
    if len(shaper.shape) == 2 or (shaper.padded_columns and not parts):
        parts.append(np.arange(shaper.row_count) // max(shaper.shape[-1], 1))
    if len(parts) < 2:
        return parts[0] if parts else None
    ids = np.zeros(shaper.row_count, int)
    for part in parts:
        ids = np.unique(ids, return_inverse=True)[1] * len(ids)
        ids += np.unique(part, return_inverse=True)[1]
    return ids


def _read_time(assignment: Assignment, shaper: _RowShaper) -> tuple[Array | None, Clock]:
    """Return the times [R] as float64 after subtracting an origin, which keeps integers exact."""
    table = assignment.table
    if (column := assignment.scalars.get("time")) is None:
        return None, Clock("")
    values = table.read_times(column, assignment.scalars.get("date"))
    values = table.read_numbers(column) if values is None else values
    values = shaper.flatten(column, values, "time")[:, 0]
    is_known = np.isfinite(values)
    unit = (
        "ns" if values.dtype.kind in "mM" else table.units.get(column, assignment.layout.time_unit)
    )
    known = values[is_known].astype(np.float64 if values.dtype.kind == "f" else np.int64)
    origin = int(known.min()) if len(known) else 0
    time = np.full(len(values), np.nan)
    time[is_known] = known - origin
    is_integer = bool((known == known.round()).all())
    return time, Clock(column, unit, origin, is_integer, is_dated=values.dtype.kind in "mM")


def _extract_images(arrays: dict[str, Array], column: str, next_column: str | None) -> Array:
    """Return the frames of both columns, and replace them in `arrays` by their indices."""
    shape, name = arrays[column].shape, f"An image of {column!r}"
    frames = require_images(arrays[column].reshape(-1, *shape[-3:]), name=name)
    indices = np.arange(len(frames), dtype=np.float32 if len(frames) < 2**23 else np.float64)
    arrays[column] = indices.reshape(*shape[:-3], 1)
    if next_column is None:
        return frames
    next_frames = require_images(arrays[next_column].reshape(-1, *shape[-3:]), name=name)
    if len(next_frames) != len(frames):
        raise InputError(
            f"{next_column!r} has {len(next_frames)} images, but {column!r} has {len(frames)}."
        )
    # A next frame is stored only if the following step along neither leading axis repeats it.
    next_indices: Array = np.full_like(indices, -1)
    for stride in {1, math.prod(shape[1:-3])}:
        is_repeated = (next_frames[:-stride] == frames[stride:]).all((1, 2, 3))
        next_indices[:-stride][is_repeated] = indices[stride:][is_repeated]
    is_new = next_indices < 0
    next_indices[is_new] = len(frames) + np.arange(is_new.sum())
    arrays[next_column] = next_indices.reshape(*shape[:-3], 1)
    return np.concatenate([frames, next_frames[is_new]])
