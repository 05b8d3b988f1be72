"""The entry point of the reader, which runs its three stages over all files."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.episodes import Episode, Episodes
from mbrl.errors import InputError, translate_read_errors
from mbrl.readers import formats, specs
from mbrl.readers.alignment import merge_topics
from mbrl.readers.datasets import read_stored_episodes
from mbrl.readers.findings import Finding
from mbrl.readers.layouts import Assignment, ColumnSelection
from mbrl.readers.rows import Rows, read_rows
from mbrl.readers.segmentation import Recording, split_episodes
from mbrl.readers.sources import find_sources
from mbrl.readers.summary import FileSummary, LogSummary, format_findings
from mbrl.readers.validation import validate_episodes
from mbrl.spaces import Categories
from mbrl.spec import Spec
from mbrl.validation import require_count


def read_logs(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    observations: Sequence[str | int] | None = None,
    actions: Sequence[str | int] | None = None,
    episode: str | int | None = None,
    time: str | int | None = None,
    reward: str | int | None = None,
    terminated: str | int | None = None,
    angles: Sequence[str | int] = (),
    action_bounds: Any = None,
    action_repeat: int = 1,
    action_categories: int | Sequence[int] | None = None,
    validate: bool = True,
) -> tuple[Episodes, LogSummary]:
    """Read logs with the arguments of `Episodes.load`, and issue no warning.

    Returns:
        The episodes, and a summary of how they were read and what was dropped or repaired.
    """
    require_count(action_repeat=action_repeat)
    scalars = {"episode": episode, "time": time, "reward": reward, "terminated": terminated}
    selection = ColumnSelection(
        _make_tuple(observations),
        _make_tuple(actions),
        {kind: name for kind, name in scalars.items() if name is not None},
    )
    categories = None if action_categories is None else Categories.from_counts(action_categories)
    if not (paths := _make_tuple(path)):
        raise InputError("path must name at least one log, but it is empty.")

    findings: list[Finding] = []
    files: list[FileSummary] = []
    recordings: list[tuple[Path, Recording]] = []
    for source in find_sources(paths, selection, findings):
        read_source: Any = _read_dataset if isinstance(source, Path) else _read_tables
        recording, file = read_source(source, selection, _make_tuple(angles), categories)
        findings += recording.findings
        if recording.episodes:
            recordings.append((file.path, recording))
        if files and (files[-1].path, files[-1].columns) == (file.path, file.columns):
            file = files.pop().add_counts(file)
        files.append(file)
    if not recordings:
        raise InputError(f"The log holds no whole transition.\n{format_findings(findings)}")

    spec = specs.merge_specs(recordings, action_repeat)
    bounds = None if action_bounds is None else specs.parse_action_bounds(action_bounds, spec)
    unrewarded = [path for path, x in recordings if x.episodes[0].rewards is None]
    if 0 < len(unrewarded) < len(recordings):
        message = f"{unrewarded[0]}: no rewards, unlike other logs."
        findings.append(Finding("missing_rewards", "kept", 0, message))
    episodes = _collect_episodes(recordings, spec, findings, validate=validate)
    own_specs = [recording.spec for _, recording in recordings]
    has_own_bounds = all(own_spec.action_bounds for own_spec in own_specs)
    low, high = bounds or specs.compute_action_bounds(own_specs, [] if has_own_bounds else episodes)
    return (
        Episodes.from_checked(episodes, replace(spec, action_low=low, action_high=high)),
        LogSummary(files, findings, has_declared_bounds=has_own_bounds or bool(bounds)),
    )


def _make_tuple(value: Any) -> tuple[Any, ...]:
    """Convert a single name or path, several, or None to a tuple."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


def _read_dataset(
    path: Path, selection: ColumnSelection, angles: tuple[Any, ...], categories: Categories | None
) -> tuple[Recording, FileSummary]:
    names = ([*map(str, part)] for part in (selection.observations, selection.actions))
    if not (tables := formats.decode_dataset(path, *names)):
        raise InputError(f"{path} holds no episodes.")
    with translate_read_errors(path):
        recording = read_stored_episodes(tables, use_rewards=selection.scalars.get("reward") != "")
    spec = recording.spec
    if categories:
        specs.require_same_categories(path, spec.action_categories, categories)
    spec = replace(spec, angles=tuple(sorted({*spec.angles, *spec.indices(angles)})))
    transition_count = sum(map(len, recording.episodes))
    return replace(recording, spec=spec), FileSummary(
        path,
        "run directory" if formats.is_run_directory(path) else "Minari",
        transition_count + len(recording.episodes),
        len(recording.episodes),
        transition_count,
        recording.time_step,
        {"observations": (*spec.image_shapes, *spec.groups), "actions": spec.action_names},
    )


def _read_tables(
    assignments: list[Assignment],
    selection: ColumnSelection,
    angles: tuple[Any, ...],
    categories: Categories | None,
) -> tuple[Recording, FileSummary]:
    """Read one table, or several that hold different topics of one recording."""
    parts = []
    for assignment in assignments:
        with translate_read_errors(assignment.table.path):
            parts.append(read_rows(assignment))
    columns: dict[str, tuple[str, ...]] = {}
    for assignment in assignments:
        for kind, names in assignment.columns.items():
            columns[kind] = tuple(dict.fromkeys(columns.get(kind, ()) + names))
    used = {name for names in columns.values() for name in names}
    unused = tuple(name for x in assignments for name in x.table.column_names if name not in used)
    for assignment in assignments:
        assignment.table.columns = {}  # Releases the decoded text, which is larger than the rows.

    rows = parts[0] if len(parts) == 1 else merge_topics(parts, _order_features(parts, selection))
    rows = _apply_angles(rows, angles)
    if categories:
        rows = replace(rows, spec=specs.apply_categories(rows.path, rows.spec, categories))
    recording = split_episodes(rows, assignments[0].layout)
    return recording, FileSummary(
        rows.path,
        assignments[0].layout.name,
        len(rows),
        len(recording.episodes),
        sum(map(len, recording.episodes)),
        recording.time_step,
        columns,
        unused,
        tuple(recording.notes),
    )


def _order_features(parts: list[Rows], selection: ColumnSelection) -> Spec:
    """Return the spec of the features of all `parts`, in the order that the user named them."""

    def sort_names(kind: str) -> tuple[str, ...]:
        requested = getattr(selection, f"{kind}s")
        names = [name for part in parts for name in getattr(part.spec, f"{kind}_names")]
        ordered = [
            name
            for key in requested
            for name in names
            if name == key or name.startswith((f"{key}[", f"{key}/"))
        ]
        return tuple(dict.fromkeys(ordered + names))

    return Spec(sort_names("observation"), sort_names("action"))


def _apply_angles(rows: Rows, angles: tuple[Any, ...]) -> Rows:
    """Mark `angles` in the spec, and convert those whose columns declare degrees to radians."""
    names = rows.spec.observation_names
    vector_spec = Spec(tuple(name for name in names if name not in rows.images), ())
    if angles and not vector_spec.observation_names:
        raise InputError(f"angles is {list(angles)}, but {rows.path} has only images.")
    selected = {vector_spec.observation_names[index] for index in vector_spec.indices(angles)}
    for name in sorted(selected.intersection(rows.degree_names)):
        for values in (rows.observations, rows.next_observations):
            if values is not None:
                values[:, names.index(name)] *= np.pi / 180
        message = (
            f"{rows.path}: converted the angle {name!r} from degrees to radians. "
            "Give the controller its observations and goals in radians."
        )
        rows.findings.append(Finding("degrees", "repaired", len(rows), message))
    return replace(rows, spec=replace(rows.spec, angles=tuple(sorted(map(names.index, selected)))))


def _collect_episodes(
    recordings: list[tuple[Path, Recording]], spec: Spec, findings: list[Finding], *, validate: bool
) -> list[Episode]:
    """Return the episodes of all recordings in order. Those of run directories need no checks."""
    offsets = [0, *accumulate(len(recording.episodes) for _, recording in recordings)]
    episodes = [episode for _, recording in recordings for episode in recording.episodes]
    is_trusted = np.repeat([formats.is_run_directory(x) for x, _ in recordings], np.diff(offsets))
    if not validate or is_trusted.all():
        return episodes
    indices = np.flatnonzero(~is_trusted).tolist()

    def format_location(index: int, step: int) -> str:
        source = bisect_right(offsets, indices[index]) - 1
        return recordings[source][1].locate(indices[index] - offsets[source], step)

    result = validate_episodes([episodes[index] for index in indices], spec, format_location)
    findings += result.findings
    if not is_trusted.any():
        if not result.episodes:
            raise InputError(f"The log holds no valid transition.\n{format_findings(findings)}")
        return result.episodes
    ranked = [(index, episodes[index]) for index in np.flatnonzero(is_trusted).tolist()]
    ranked += zip((indices[index] for index, _ in result.origins), result.episodes, strict=True)
    return [episode for _, episode in sorted(ranked, key=lambda pair: pair[0])]
