"""The named columns that every format decodes to."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from mbrl.errors import InputError, translate_read_errors
from mbrl.readers.formats.cells import CellError, convert_numbers
from mbrl.readers.formats.limits import require_size
from mbrl.readers.formats.names import make_natural_key
from mbrl.readers.formats.timestamps import convert_times
from mbrl.spaces import Array, Shape
from mbrl.spec import Spec

SHORT_ROW = "a row with missing cells"
"""The key of `LogTable.invalid_rows` for complete lines that have too few cells."""


@dataclass(frozen=True)
class Column:
    """A column that has not been loaded yet.

    Args:
        shape: [rows, ...]. A column of lists of undeclared length has [rows].
        load: returns an array, or the cells of a table.
        item_size: the bytes of one loaded entry.
        find_invalid_rows: returns, by cause, the indices of the rows that hold no data.
    """

    shape: Shape
    load: Callable[[], Array | pl.Series]
    item_size: int = 8
    find_invalid_rows: Callable[[], dict[str, Array]] = dict

    @classmethod
    def from_array(cls, array: Array) -> Self:
        """Wrap an `array` [rows, ...] that is already in memory."""
        return cls(array.shape, lambda: array, array.itemsize)


@dataclass(eq=False)
class LogTable:
    """The named columns of a file, a sheet, a group or a stored episode.

    A column is loaded and converted only when it is read. Arrays may differ in length.

    Args:
        path: the file or directory.
        columns: the columns by name.
        name: the sheet, group or episode, or "" for a whole file.
        units: the units that the file states, by column. Names such as `level [m]` add theirs.
        has_header: False if the columns are named by their indices, "0", "1" and so on.
        row_unit: what `row_numbers` count, "line" or "row".
        row_numbers: the position [R] of each row in the file. By default it is the row's index.
        invalid_rows: the indices of the rows that hold no valid data, by cause. They read as NaN
            or NaT where the dtype has one. Reading a column may add to them.
        decimal_mark: the decimal mark that most text cells show, if any.
        metadata: the attributes that the format stores beside the columns.
        spec: the system, if the format declares it.
    """

    path: Path
    columns: Mapping[str, Column]
    name: str = ""
    units: dict[str, str] = field(default_factory=dict)
    has_header: bool = True
    row_unit: str = "row"
    row_numbers: Array | None = None
    invalid_rows: dict[str, Array] = field(default_factory=dict)
    decimal_mark: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    spec: Spec | None = None
    _loaded_bytes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in self.columns:
            if match := re.search(r"\S\s*[\[(]([^\[\]()]*[^\d\s,\[\]()][^\[\]()]*)[\])]$", name):
                self.units.setdefault(name, match[1].strip())

    @property
    def column_names(self) -> tuple[str, ...]:
        """The distinct names, in the file's order."""
        return tuple(self.columns)

    def get_shape(self, name: str) -> Shape:
        """Return the shape [rows, ...] of the column `name` without loading it."""
        return self.columns[name].shape

    def describe_row(self, index: int | np.integer) -> str:
        """Return the position of the row `index` for a message, such as `line 7`."""
        return f"{self.row_unit} {index if self.row_numbers is None else self.row_numbers[index]}"

    def add_matrix_column(self, name: str) -> None:
        """Add the column `name` if it is an index into a matrix [rows, C], such as `data[1]`."""
        match = re.fullmatch(r"(.+)\[(\d+)\]", name)
        if not match or name in self.columns or (matrix := self.columns.get(match[1])) is None:
            return
        index = int(match[2])
        if len(matrix.shape) == 2 and index < matrix.shape[1]:
            column = replace(
                matrix,
                shape=matrix.shape[:1],
                load=lambda: self.read_numbers(match[1])[:, index].copy(),
            )
            self.columns = {**self.columns, name: column}

    def accept_short_rows(self, is_accepted: Array) -> None:
        """Read the rows `is_accepted` [R] although their lines omit the trailing cells."""
        rows = self.invalid_rows.pop(SHORT_ROW, np.zeros(0, int))
        if (rows := rows[~is_accepted[rows]]).size:
            self.invalid_rows[SHORT_ROW] = rows

    def read_numbers(self, name: str) -> Array:
        """Read the column `name` as numbers.

        Returns:
            Numbers [rows, ...], NaN where they are missing. Arrays keep their dtype, and cells
            become float64.

        Raises:
            InputError: if a cell is neither a number nor missing.
        """
        with self._translate_errors():
            values = self._load_valid_rows(name)
            if isinstance(values, pl.Series):
                return convert_numbers(values, self.decimal_mark)
            if values.dtype.kind not in "biuf":
                raise InputError(f"{self.path}: {name!r} holds {values.dtype}, not numbers.")
            return values

    def read_labels(self, name: str) -> Array:
        """Read the column `name` as episode ids.

        Returns:
            Ids [rows, ...], equal where the cells are equal. An invalid row whose cell matches no
            valid row has the id of the row before it.

        Raises:
            InputError: if a valid row has no id.
        """
        with self._translate_errors():
            values = self._load(name)
            if not isinstance(values, pl.Series):
                return values
            cells = values.cast(pl.String)
            if (rows := self._list_invalid_rows(len(cells))).size:
                valid_labels = cells.clone().scatter(rows, None).drop_nulls().unique()
                is_unknown = ~cells.is_in(valid_labels.implode()).fill_null(False)
                unknown_rows = rows[is_unknown.to_numpy()[rows]]
                filled = cells.clone().scatter(unknown_rows, None).forward_fill().backward_fill()
                cells = cells.clone().scatter(unknown_rows, filled.gather(unknown_rows))
            if (is_missing := cells.is_in(["", "NaN", "nan"]).fill_null(True)).any():
                problem = "names no episode. Fill it in or delete the row."
                raise CellError(cells, is_missing, problem)
            return cells.cast(pl.Enum(cells.unique(maintain_order=True))).to_physical().to_numpy()

    def read_times(self, name: str, date_name: str | None = None) -> Array | None:
        """Read the column `name` as dates, times of day or durations.

        Args:
            name: the time column.
            date_name: the column with each row's date, which is used if `name` has times of day.

        Returns:
            datetime64[ns] or timedelta64[ns] values [rows], NaT where they are missing, or None
            if the column holds numbers. Integer cells beyond float64's precision give int64.

        Raises:
            InputError: if a cell is no time, or the order of day and month is ambiguous.
        """
        with self._translate_errors():
            values = self._load_valid_rows(name)
            if isinstance(values, pl.Series):
                dates = (
                    pl.Series(date_name, self._load_valid_rows(date_name)) if date_name else None
                )
                return convert_times(values, dates)
            kind = values.dtype.kind
            return values.astype(f"{kind}8[ns]") if kind in "mM" else None

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with translate_read_errors(self.path, pl.exceptions.PanicException):
            try:
                yield
            except CellError as error:
                parts = (self.path, self.name, self.describe_row(error.row_index), error)
                raise InputError(", ".join(str(part) for part in parts if part)) from None

    def _load(self, name: str) -> Array | pl.Series:
        column = self.columns[name]
        self._loaded_bytes[name] = column.item_size * math.prod(column.shape)
        require_size(self.path, sum(self._loaded_bytes.values()))
        values = column.load()
        for cause, rows in column.find_invalid_rows().items():
            self.invalid_rows[cause] = np.union1d(self.invalid_rows.get(cause, rows), rows)
        if isinstance(values, np.ndarray) and values.dtype.kind in "SUO" and values.ndim == 1:
            values = pl.Series(values.astype(np.dtypes.StringDType()).tolist(), dtype=pl.String)
        return values.alias(name) if isinstance(values, pl.Series) else values

    def _list_invalid_rows(self, row_count: int) -> Array:
        rows = np.unique(np.concatenate([np.zeros(0, int), *self.invalid_rows.values()]))
        return rows[rows < row_count]

    def _load_valid_rows(self, name: str) -> Array | pl.Series:
        values = self._load(name)
        if not values.shape or not (rows := self._list_invalid_rows(len(values))).size:
            return values
        if isinstance(values, pl.Series):
            return values.clone().scatter(rows, None)
        if values.dtype.kind in "fmM":
            values = values.copy()
            values[rows] = np.nan if values.dtype.kind == "f" else "NaT"
        return values


def build_group_tables(
    path: Path,
    columns: Mapping[str, Column],
    metadata: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[LogTable]:
    """Build a table for the root of a hierarchical file and one for each group.

    Args:
        path: the file.
        columns: the arrays by their full paths, such as `data/demo_0/actions`.
        metadata: the attributes of each group, with those of the root under "".

    Returns:
        The root, then the groups in natural order. Each has all arrays below it, by relative path.
    """
    groups: dict[str, dict[str, Column]] = defaultdict(dict, {"": {}})
    for name, column in columns.items():
        parts = name.split("/")
        for depth in range(len(parts)):
            groups["/".join(parts[:depth])]["/".join(parts[depth:])] = column
    return [
        LogTable(path, groups[name], name, metadata=(metadata or {}).get(name, {}))
        for name in sorted(groups, key=make_natural_key)
    ]
