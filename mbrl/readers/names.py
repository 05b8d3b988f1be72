"""Comparing column names, and finding the columns that a name refers to."""

import re
from collections.abc import Sequence
from functools import lru_cache

from mbrl.errors import InputError
from mbrl.readers.formats import LogTable, normalize_name

_SYNONYMS = {"observation": "obs", "observations": "obs", "states": "state"}


@lru_cache(maxsize=2**14)
def split_words(name: str) -> tuple[str, ...]:
    """Return `("time", "ms")` for `Time (ms)`, `time_ms` and `timeMs`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"[^\W_]+", normalize_name(spaced)))


def join_words(name: str) -> str:
    """Return the words of `name` in snake case."""
    return "_".join(split_words(name))


def find_columns(table: LogTable, name: str | int) -> dict[str, str]:
    """Return the columns of `table` that `name` selects, by their names in the spec.

    Args:
        table: the decoded file.
        name: a column's name in any letter case, with or without its unit or its group, or
            prefixed by a part of the file's name as in `rates/x`. Else the name of a group of
            arrays, the `xyz` of the columns `xyz[0]` and `xyz[1]`, or a column index.
    """
    columns = table.column_names
    if isinstance(name, str):
        key = normalize_name(name)
        prefix, _, suffix = key.partition("/")
        keys = {column: normalize_name(column) for column in columns}
        is_file_prefix = prefix and prefix in normalize_name(table.path.name)
        matches = (
            [x for x in columns if x == name]
            or [x for x in columns if keys[x] == key]
            or [x for x in columns if keys[x] == key.replace(".", "/")]
            or [x for x in columns if re.sub(r"\s*[(\[]\D*[)\]]$", "", keys[x]) == key]
            or [x for x in columns if is_file_prefix and keys[x] == suffix]
            or [x for x in columns if keys[x].partition("/")[2] == key and _is_observed(x)]
        )
        if len(matches) > 1:
            raise InputError(
                f"{table.path} has {len(matches)} columns called {name!r}. Rename all but one."
            )
        if matches:
            return {name: matches[0]}
        if not name.isdecimal():  # The command line passes indices as strings.
            return {x: x for x in columns if keys[x].startswith((f"{key}/", f"{key}["))}
    if not -len(columns) <= int(name) < len(columns):
        return {}
    column = columns[int(name)]
    return {column if table.has_header else f"column_{column}": column}


def find_next_columns(names: Sequence[str], observed: Sequence[str]) -> list[str]:
    """Return the column such as `next_obs` or `x_next` of each of `observed`, or else none."""
    candidates = {
        _make_next_key(name): name
        for name in names
        if "next" in split_words(name) and name not in observed
    }
    matches = [candidates.get(_make_next_key(name), "") for name in observed]
    return matches if all(matches) else []


def _make_next_key(name: str) -> tuple[str, ...]:
    return tuple(_SYNONYMS.get(word, word) for word in split_words(name) if word != "next")


def _is_observed(column: str) -> bool:
    return _make_next_key(group := column.partition("/")[0]) == ("obs",) and "next" not in group
