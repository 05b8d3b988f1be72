"""Finding log files, and the tables in them that hold the requested columns."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from mbrl.errors import InputError, translate_read_errors
from mbrl.readers import formats
from mbrl.readers.findings import Finding
from mbrl.readers.layouts import Assignment, ColumnSelection, assign_columns

_SYSTEM_PREFIXES = ("._", ".~", "~$", ".DS_Store", ".git", ".ipynb_checkpoints")
"""Operating systems, editors and spreadsheets leave such files beside the user's."""


def find_sources(
    names: Sequence[str | os.PathLike[str]], selection: ColumnSelection, findings: list[Finding]
) -> Iterator[Path | list[Assignment]]:
    """Yield each recording as the directory of a data set, or as its tables.

    Args:
        names: files, directories and local Minari ids.
        selection: the requested columns. Tables that have only some are grouped to be joined.
        findings: receives the files and tables that are skipped.
    """
    topics: list[Assignment] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    for name in names:
        root = Path(name).expanduser()
        errors = []
        paths = _list_paths(root, skipped)
        for path in paths:
            if path.is_dir():
                yield path
                continue
            try:
                assignments = _find_tables(path, selection, skipped)
            except InputError as error:
                if path == root or formats.get_suffix(path) not in formats.AMBIGUOUS_SUFFIXES:
                    raise
                errors.append(error)
                skipped["files that hold no readable table"].append(str(path))
                continue
            for assignment in assignments:
                if not assignment.missing:
                    yield [assignment]
                elif assignment.observations or assignment.actions:
                    topics.append(assignment)
                else:
                    errors.append(assignment.make_missing_error())
                    skipped["files without any requested column"].append(str(path))
        if len(errors) == len(paths):
            raise errors[0]
    yield from _group_topics(topics)
    for cause, labels in skipped.items():
        message = f"Skipped {cause}: {', '.join(labels[:20])}"
        remainder = f" and {len(labels) - 20:,} more" if labels[20:] else ""
        findings.append(Finding("skipped_file", "dropped", 0, f"{message}{remainder}."))


def _list_paths(root: Path, skipped: dict[str, list[str]]) -> list[Path]:
    """Return the log files and data set directories that `root` stands for, in natural order."""
    if root.is_file() or formats.is_run_directory(root):
        return [root]
    if directory := formats.find_minari_directory(root):
        return [directory]
    if not root.exists():
        raise InputError(f"{root} is no file, directory or local Minari data set.")
    if not (paths := _list_directory(root, skipped)):
        raise InputError(f"{root} holds no log files ({', '.join(formats.SUFFIXES)}).")
    return paths


def _list_directory(directory: Path, skipped: dict[str, list[str]]) -> list[Path]:
    """Return the logs in `directory` or, if it has none of its own, those in its subdirectories."""
    if formats.is_dataset(directory):
        return [directory]
    if (directory / "meta" / "info.json").is_file() and (directory / "data").is_dir():
        directory /= "data"  # The rest of a LeRobot data set is metadata and video.
    entries = [x for x in directory.iterdir() if not x.name.startswith(_SYSTEM_PREFIXES)]
    entries.sort(key=lambda entry: (formats.make_natural_key(entry.name), entry.name))
    suffixes = {entry: formats.get_suffix(entry) for entry in entries if entry.is_file()}
    has_logs = bool({*suffixes.values()} & {*formats.SUFFIXES} - {*formats.AMBIGUOUS_SUFFIXES})
    paths = []
    for entry in entries:
        if entry.name.startswith("."):
            skipped["hidden files"].append(str(entry))
        elif suffixes.get(entry) in formats.SUFFIXES:
            paths.append(entry)
        elif not entry.is_dir():
            skipped["files of unknown formats"].append(str(entry))
        elif has_logs or (
            entry.is_symlink() and directory.resolve().is_relative_to(entry.resolve())
        ):
            skipped["subdirectories beside log files"].append(str(entry))
        else:
            paths += _list_directory(entry, skipped)
    return paths


def _find_tables(
    path: Path, selection: ColumnSelection, skipped: dict[str, list[str]]
) -> list[Assignment]:
    """Return the tables of a file that have all columns, or else those with some, or the first."""
    tables = formats.decode_file(path, selection.list_header_hints())
    if not tables:
        raise InputError(f"{path} is empty.")
    is_hierarchical = not tables[0].name
    complete: dict[str, Assignment] = {}
    incomplete = []
    with translate_read_errors(path):
        for table in tables:
            parents = {"", *(table.name[: x.start()] for x in re.finditer("/", table.name))}
            if parents.isdisjoint(complete):
                if (assignment := assign_columns(table, selection)).missing:
                    incomplete.append(assignment)
                else:
                    complete[table.name] = assignment
    if not complete:
        partial = [x for x in incomplete if x.observations or x.actions]
        return partial[: 1 if is_hierarchical else None] or incomplete[:1]
    # Other groups of a hierarchical file hold metadata, unless they are named like the episodes.
    patterns = {re.sub(r"\d+", "0", name) for name in complete}
    for name in (assignment.table.name for assignment in incomplete):
        if not is_hierarchical or re.sub(r"\d+", "0", name) in patterns:
            skipped["sheets or groups that lack a column"].append(f"{path} ({name})")
    return list(complete.values())


def _group_topics(assignments: list[Assignment]) -> list[list[Assignment]]:
    """Group tables that have different columns. The nth tables of all topics are one recording."""
    by_topic: dict[tuple[str, ...], list[Assignment]] = defaultdict(list)
    for assignment in assignments:
        by_topic[*assignment.observations, *assignment.actions].append(assignment)
    if not by_topic:
        return []
    owners: dict[str, Assignment] = {}
    for names, (first, *_) in by_topic.items():
        if set.intersection(*({*x.missing} for x in assignments)) or "time" not in first.scalars:
            raise first.make_missing_error()
        for name in names:
            if (owner := owners.setdefault(name, first)) is not first:
                raise InputError(
                    f"{owner.table.path} and {first.table.path} are joined by time, but both have "
                    f"the column {name!r}. Select one as '{first.table.path.stem}/{name}'."
                )
    if len({len(tables) for tables in by_topic.values()}) > 1:
        counts = [f"{len(tables)} with {names[0]!r}" for names, tables in by_topic.items()]
        raise InputError(
            "Files with different columns are joined by time, which needs as many of each, but "
            f"there are {' and '.join(counts)}. List the files of one recording, or prefix a "
            "column with a part of its file's name, as in 'topic/column'."
        )
    return [list(group) for group in zip(*by_topic.values(), strict=True)]
