"""A study directory: the cached results in `cells/`, and the tables that are derived from them."""

import contextlib
import csv
import dataclasses
import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mbrl.errors import InputError, translate_read_errors
from mbrl.experiments.collection.goal_result import GoalResult
from mbrl.experiments.studies.statistics import Row
from mbrl.experiments.studies.trial import TrialResult
from mbrl.storage.atomic_files import lock_directory, write_atomically
from mbrl.storage.run_directory import get_package_versions

FORMAT_VERSION = 1
COLUMNS = (
    *("task", "model", "planner", "horizon", "seed", "return", "success", "budget", "rollouts"),
    *("model_steps", "horizon_seconds", "seconds_per_decision", "predicted", "realized"),
    *("env_steps", "role", "cell", "success_at_end", "steps_to_success", "goal_distance"),
)

# The keys in a stored result that differ from the fields of `TrialResult`.
_STORED_KEYS = {"episode_return": "total", "goal_result": "attempt"}
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class StudyDirectory:
    """The files of a study. They are JSON and CSV, so reading them runs no code."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings_file = self.path / "study.json"
        self.results_file = self.path / "results.csv"
        self.baselines_file = self.path / "baselines.csv"

    @contextlib.contextmanager
    def lock_for_writing(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Lock the directory and write `settings`. It must be empty or a study of the same task."""
        with lock_directory(self.settings_file, lambda: self._require_study_of(settings["task"])):
            header = {"format_version": FORMAT_VERSION, "versions": get_package_versions()}
            _write_json(self.settings_file, {**header, **settings})
            yield

    def read_result(self, key: str) -> TrialResult | None:
        """Return the cached result of `key`, or None if its file is missing or damaged."""
        try:
            content = json.loads(self._get_result_path(key).read_bytes())
            stored = content["outcome"]
            # The first release wrote no checksum.
            if content.keys() != {"cell", "outcome"} and content["checksum"] != _compute_checksum(
                key, stored
            ):
                return None
            names = (field.name for field in dataclasses.fields(TrialResult))
            values = {name: stored[_STORED_KEYS.get(name, name)] for name in names}
            if values["goal_result"]:
                values["goal_result"] = GoalResult(**values["goal_result"])
        except FileNotFoundError, ValueError, KeyError, TypeError:
            return None
        return TrialResult(**values) if isinstance(values["episode_return"], float) else None

    def write_result(self, key: str, title: str, result: TrialResult) -> None:
        """Cache `result` under `key`, with the trial's `title` for human readers."""
        values = dataclasses.asdict(result)
        stored = {_STORED_KEYS.get(name, name): value for name, value in values.items()}
        path = self._get_result_path(key)
        path.parent.mkdir(exist_ok=True)
        _write_json(
            path, {"cell": title, "outcome": stored, "checksum": _compute_checksum(key, stored)}
        )

    def write_rows(self, rows: Sequence[Row]) -> None:
        """Replace both tables with `rows`."""
        for path in (self.results_file, self.baselines_file):
            with write_atomically(path, is_derived=True) as file:
                lines = [_format_row(row) for row in rows if self._get_table_path(row) == path]
                file.write_bytes(_format_lines([COLUMNS, *lines]))

    def append_row(self, row: Row) -> None:
        """Append `row` to the table of its role, unless that is locked. No partial row remains."""
        path = self._get_table_path(row)
        size = path.stat().st_size if path.exists() else 0
        try:
            with contextlib.suppress(PermissionError), path.open("ab") as file:
                file.write(_format_lines([_format_row(row)]))
        except OSError:
            os.truncate(path, size)
            raise

    def _get_table_path(self, row: Row) -> Path:
        return self.results_file if row["role"] == "asked" else self.baselines_file

    def _get_result_path(self, key: str) -> Path:
        return self.path / "cells" / f"{key}.json"

    def _require_study_of(self, task_name: str) -> None:
        if not self.settings_file.is_file():
            raise InputError(f"{self.path} is not a study directory: it has no study.json.")
        with translate_read_errors(self.settings_file) as file:
            settings = json.loads(file.read_bytes())
            version, stored_task_name = settings["format_version"], settings.get("task")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.settings_file} has format version {version}, and this release reads "
                f"version {FORMAT_VERSION}."
            )
        if stored_task_name != task_name:
            raise InputError(
                f"{self.path} holds a study of {stored_task_name}, not of {task_name}."
            )


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as file:
        file.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _compute_checksum(key: str, outcome: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps([key, outcome], sort_keys=True).encode()):08x}"


def _format_lines(lines: Sequence[Sequence[Any]]) -> bytes:
    csv.writer(text := io.StringIO(newline="")).writerows(lines)
    return text.getvalue().encode()


def _format_row(row: Row) -> list[Any]:
    """List the `COLUMNS`. An apostrophe keeps a spreadsheet from evaluating text as a formula."""
    return [
        f"'{value}"
        if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES)
        else value
        for value in map(row.get, COLUMNS)
    ]
