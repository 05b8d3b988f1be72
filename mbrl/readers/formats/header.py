"""Finding the header and the units among the first rows of a text table or a sheet."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from mbrl.errors import InputError
from mbrl.readers.formats.cells import BOOLEAN_VALUES, MISSING_VALUES
from mbrl.readers.formats.limits import MAX_COLUMNS, MAX_TITLE_LINES
from mbrl.readers.formats.names import normalize_name
from mbrl.readers.formats.table import Column
from mbrl.readers.formats.timestamps import TIME_PATTERN

SAMPLE_ROW_COUNT = 2 * MAX_TITLE_LINES + 100
"""The number of rows to pass to `find_header`, so that data rows outnumber those of any title."""
_VALUE = re.compile(
    rf"[-+\N{{MINUS SIGN}}]?([.,]?\d[\d.,'\s]*([eE][-+]?\d+)?|(?i:inf))$|{TIME_PATTERN}"
    rf"|(?i:{'|'.join(filter(None, (*MISSING_VALUES, *BOOLEAN_VALUES)))})$"
)
_UNIT_SYMBOL = r"([nuµμmckM]?(s|m|g|N|Nm|V|A|W|Pa|Hz|bar|[lL]|rad)|sec|min|h|deg|rpm|°?[CFK°%1-])"
_UNIT = re.compile(rf"[\[(].*[\])]|{_UNIT_SYMBOL}([/*·. ]{_UNIT_SYMBOL}|\^?-?[\d²³])*")


@dataclass(frozen=True)
class Header:
    """The header of a table.

    Args:
        names: the name of each column. They may be empty or repeated.
        data_index: the index of the first row below the header and its units.
        data_width: the number of cells in most data rows.
        units: the entries of the units row, by column name.
        is_present: False if the table has no header, and `names` are the indices.
        match_count: how many of the requested names it has.
    """

    names: list[str]
    data_index: int
    data_width: int
    units: dict[str, str]
    is_present: bool = True
    match_count: int = 0


def find_header(rows: Sequence[Sequence[str]], column_names: Collection[str]) -> Header:
    """Find the row with most of `column_names` or, if none has any, the names above the data.

    Args:
        rows: the stripped cells of the first rows.
        column_names: the names that the caller looks for.
    """
    # The last rows are data, and show which columns hold values and which hold text.
    patterns = [tuple(map(_is_value, row)) for row in [row for row in rows if any(row)][-20:]]
    counts = Counter(pattern for pattern in patterns if any(pattern)) or Counter(patterns or [()])
    pattern = max(counts, key=lambda pattern: (counts[pattern], sum(pattern), len(pattern)))

    def list_value_cells(row: Sequence[str]) -> list[str]:
        return [cell for cell, is_value in zip(row, pattern, strict=False) if is_value and cell]

    def is_data(row: Sequence[str]) -> bool:
        cells = list_value_cells(row)
        return len(cells) > sum(pattern) / 2 and all(map(_is_value, cells))

    def is_annotation(row: Sequence[str]) -> bool:
        # The unit of a ratio is 1.
        cells = list_value_cells(row)
        text_count = sum(not _is_value(cell) for cell in cells)
        return text_count > len(cells) / 2 and text_count + cells.count("1") == len(cells)

    requested = {normalize_name(name) for name in column_names if not _is_value(name)}
    first_data_index = next((i for i, row in enumerate(rows) if is_data(row)), len(rows))

    def rank_row(index: int) -> tuple[int, bool, int, bool, int]:
        row = rows[index]
        cells = [cell for cell in row if cell]
        return (
            len(requested.intersection(map(normalize_name, cells))) if requested else 0,
            index < first_data_index
            and len(pattern) / 2 < len(cells)
            and not any(pattern[len(row) :]),
            -abs(len(cells) - len(pattern)),
            not all(map(_UNIT.fullmatch, cells)),
            index if index < first_data_index else -index,
        )

    candidates = [
        index
        for index, row in enumerate(rows[: MAX_TITLE_LINES + 1])
        if index <= first_data_index or not is_data(row)
    ]
    index = max(candidates, key=rank_row)
    match_count, is_above_data, *_ = rank_row(index)
    if not match_count and not is_above_data and first_data_index < len(rows):
        index = first_data_index
        if not _is_numeric_header(rows[index : index + 2], column_names):
            names = [str(column) for column in range(len(pattern))]
            return Header(names, index, len(pattern), {}, is_present=False)

    names, data_index = list(rows[index]), index + 1
    units: dict[str, str] = {}
    for row_index in range(index + 1, min(index + 5, len(rows))):
        if is_annotation(row := rows[row_index]):
            data_index = row_index + 1
            if not units and len(row) in (len(names), len(pattern)):
                units = {x: y.strip("[]()") for x, y in zip(names, row, strict=False) if y}
        elif any(row):
            break
    return Header(names, data_index, len(pattern), units, match_count=match_count)


def build_columns(
    path: Path, names: Sequence[str], row_count: int, load_cells: Callable[[int], pl.Series]
) -> dict[str, Column]:
    """Build a column for each distinct name. Columns that share a name must be identical.

    Args:
        path: the file.
        names: the header's cells.
        row_count: the number of data rows.
        load_cells: returns the cells [row_count] of the column with a given index.
    """
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[name].append(index)

    def load_column(name: str) -> pl.Series:
        first, *others = map(load_cells, indices[name])
        if not all(map(first.equals, others)):
            raise InputError(
                f"{path} has {len(indices[name])} columns called {name!r} with different values. "
                "Rename all but one."
            )
        return first

    return {name: Column((row_count,), functools.partial(load_column, name)) for name in indices}


def _is_numeric_header(rows: Sequence[Sequence[str]], column_names: Collection[str]) -> bool:
    """Return whether the first of `rows` is a header although its cells look like values."""
    cells = [cell for cell in rows[0] if cell]
    indices = [str(index) for index in range(len(cells))]
    requested = set(cells).intersection(column_names)
    if cells != indices:
        return not requested <= set(indices)
    # pandas names unnamed columns by their indices.
    return bool(requested) or (len(cells) > 2 and not any(map(str.isdigit, rows[-1][1:])))


def _is_value(cell: str) -> bool:
    return _VALUE.match(cell) is not None
