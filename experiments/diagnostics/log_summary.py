"""`inspect`: what the reader understood of a log, as text, as JSON and as a figure."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.experiments.diagnostics.log_figure import plot_log
from mbrl.readers.load import read_logs
from mbrl.readers.summary import LogSummary
from mbrl.storage.atomic_files import write_atomically
from mbrl.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_FILE_COUNT = 5
_MAX_NAME_COUNT = 12


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of `inspect`. `print` shows it as `mbrl inspect` does.

    Attributes:
        episodes: the episodes, as `Episodes.load` returns them.
        summary: how each file was read, and what was dropped or repaired.
    """

    episodes: Episodes
    summary: LogSummary
    _read_unvalidated: Callable[[], Episodes] = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `mbrl inspect --json` prints."""
        return describe_log(self.episodes, self.summary)

    def plot(self) -> Figure:
        """Plot the logged features and actions, with the transitions that validation dropped."""
        dropped = [x for finding in self.summary.findings for x in finding.transitions]
        if not dropped:
            return plot_log(self.episodes, [])
        # Validation skips run directories, so its indices do not count their episodes.
        files, episodes = self.summary.files, self._read_unvalidated()
        is_validated = [x.layout != "run directory" for x in files for _ in range(x.episode_count)]
        indices = list(compress(range(len(episodes)), is_validated))
        return plot_log(episodes, [(indices[index], step) for index, step in dropped])

    def __repr__(self) -> str:
        return format_log_description(self.to_dict())


def inspect(
    logs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    plot: str | os.PathLike[str] | None = None,
    **columns: Any,
) -> Inspection:
    """Read logs and report what was understood of them. Nothing is fitted.

    Args:
        logs: anything that `Episodes.load` reads.
        plot: a PNG, SVG or PDF file to which the figure is written.
        columns: the keyword arguments of `Episodes.load`.

    Returns:
        The episodes with their summary, which replaces the warning of `Episodes.load`.
    """
    plot_path = None if plot is None else Path(plot).expanduser()
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"plot must end in one of {', '.join(_PLOT_SUFFIXES)}, but it is {plot}.")
    inspection = Inspection(
        *read_logs(logs, **columns), lambda: read_logs(logs, **{**columns, "validate": False})[0]
    )
    if plot_path:
        plot_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(plot_path) as file:
            inspection.plot().savefig(file, format=plot_path.suffix[1:].lower())
    return inspection


def describe_log(episodes: Episodes, summary: LogSummary) -> dict[str, Any]:
    """Return the result of `read_logs` as JSON values."""
    spec, lengths = episodes.spec, [len(episode) for episode in episodes]
    observations = [
        {"name": name, "kind": "image", "shape": list(shape)}
        for name, shape in spec.image_shapes.items()
    ]
    if spec.has_vector:
        kinds = {index: feature.kind for feature in spec.features for index in feature.indices}
        vectors = np.concatenate([episode.vectors for episode in episodes])
        ranges = zip(vectors.min(axis=0).tolist(), vectors.max(axis=0).tolist(), strict=True)
        for index, (low, high) in enumerate(ranges):
            name = spec.observation_names[index]
            observations.append({"name": name, "kind": kinds[index], "low": low, "high": high})
    bounds = zip(spec.action_names, spec.action_low or (), spec.action_high or (), strict=True)
    return {
        "files": [
            vars(file)
            | {
                "path": str(file.path),
                "columns": {role: list(names) for role, names in file.columns.items()},
                "unused_columns": list(file.unused_columns),
                "notes": list(file.notes),
            }
            for file in summary.files
        ],
        "episodes": len(episodes),
        "transitions": sum(lengths),
        "min_episode_length": min(lengths),
        "max_episode_length": max(lengths),
        "terminations": sum(bool(episode.terminated) for episode in episodes),
        "has_rewards": episodes.has_rewards,
        "decision_seconds": spec.decision_seconds,
        "observations": observations,
        "actions": [{"name": name, "low": low, "high": high} for name, low, high in bounds],
        "action_categories": spec.action_categories and list(spec.action_categories.counts),
        "has_declared_bounds": summary.has_declared_bounds,
        "findings": [
            {"kind": x.kind, "outcome": x.outcome, "count": int(x.count), "message": x.message}
            for x in summary.findings
        ],
    }


def format_log_description(description: Mapping[str, Any], *, with_findings: bool = True) -> str:
    """Format the result of `describe_log` for a terminal, with control characters escaped."""
    files = description["files"]
    file_lines = [
        f"{x['path']} ({x['layout']}, {_format_count(x['row_count'], 'row')})" for x in files
    ]
    shortest, longest = description["min_episode_length"], description["max_episode_length"]
    lengths = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    sections = {
        "Files": _truncate_list(file_lines, _MAX_FILE_COUNT),
        "Episodes": [
            f"{description['episodes']:,} of length {lengths}, with "
            f"{_format_count(description['transitions'], 'transition')} and "
            f"{_format_count(description['terminations'], 'termination')}"
        ],
        "Time step": [_format_time_step(description)],
        "Columns": _format_columns(files),
        "Observations": _format_ranges(description["observations"]),
        "Actions": _format_actions(description),
        "Rewards": ["logged" if description["has_rewards"] else "none"],
        "Notes": _truncate_list(
            list(dict.fromkeys(note for file in files for note in file["notes"])), _MAX_NAME_COUNT
        ),
    }
    if with_findings:
        messages = [finding["message"] for finding in description["findings"]]
        sections["Findings"] = messages or ["none: nothing was dropped or repaired"]
    return "\n".join(
        escape_control_characters(f"{'' if index else title:<14}{line}").replace("\n", r"\n")
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _truncate_list(items: list[str], max_count: int) -> list[str]:
    if len(items) <= max_count + 1:
        return items
    return [*items[:max_count], f"and {len(items) - max_count:,} more"]


def _format_time_step(description: Mapping[str, Any]) -> str:
    if seconds := description["decision_seconds"]:
        return f"{seconds:g} s ({1 / seconds:.4g} Hz)"
    step = next((file["time_step"] for file in description["files"] if file["time_step"]), None)
    return f"{step:g}, in the unit of the time column" if step else "unknown"


def _format_columns(files: Sequence[Mapping[str, Any]]) -> list[str]:
    names_by_role: dict[str, dict[str, None]] = {}
    for file in files:
        for role, names in file["columns"].items():
            names_by_role.setdefault(role, {}).update(dict.fromkeys(names))
    names_by_role["unused"] = dict.fromkeys(x for file in files for x in file["unused_columns"])
    return [
        f"{role}: {', '.join(_truncate_list(list(names), _MAX_NAME_COUNT))}"
        for role, names in names_by_role.items()
        if names
    ]


def _format_ranges(features: Sequence[Mapping[str, Any]]) -> list[str]:
    width = max(len(feature["name"]) for feature in features[: _MAX_NAME_COUNT + 1])
    lines = []
    for feature in features:
        if "shape" in feature:
            values = " x ".join(map(str, feature["shape"]))
        elif (low := feature["low"]) == (high := feature["high"]):
            values = f"constant at {low:g}"
        else:
            # A large offset needs more digits, or both ends would look equal.
            digits = 3 + int(np.log10(max(abs(low), abs(high), high - low) / (high - low)))
            digits = max(digits, min(len(f"{max(-low, high):.0f}"), 9))
            values = f"{low:.{digits}g} to {high:.{digits}g}"
        kind = feature.get("kind", "scalar")
        lines.append(f"{feature['name']:<{width}}  {values}{f' ({kind})' * (kind != 'scalar')}")
    return _truncate_list(lines, _MAX_NAME_COUNT)


def _format_actions(description: Mapping[str, Any]) -> list[str]:
    if counts := description["action_categories"]:
        return [f"discrete, with {' x '.join(map(str, counts))} values"]
    is_declared = description["has_declared_bounds"]
    source = "declared" if is_declared else "the logged range, unless action_bounds is given"
    return [*_format_ranges(description["actions"]), f"bounds: {source}"]
