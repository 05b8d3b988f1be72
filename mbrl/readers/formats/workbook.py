"""Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mbrl.errors import InputError
from mbrl.readers.formats.cells import find_decimal_mark
from mbrl.readers.formats.header import SAMPLE_ROW_COUNT, build_columns, find_header
from mbrl.readers.formats.limits import require_size
from mbrl.readers.formats.table import LogTable


def decode_workbook(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode each sheet that is not empty. Formulas give their saved values. See `decode_file`."""
    import fastexcel

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
    workbook = fastexcel.read_excel(path)
    sheets = {name: _read_cells(workbook, name) for name in workbook.sheet_names}
    tables = [_build_table(path, name, x, column_names) for name, x in sheets.items() if len(x)]
    if not tables:
        raise InputError(f"{path} is empty.")
    return tables


def _read_cells(workbook: Any, sheet_name: str) -> pl.DataFrame:
    """Read a sheet as text, so that its cells convert by the same rules as those of a CSV file."""
    texts, numbers = (
        workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
        for dtype in ("string", "float")
    )
    columns = []
    for text, number in zip(texts, numbers, strict=True):
        # fastexcel rounds a number to 9 decimals when it converts it to text.
        is_rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
        text = number.cast(pl.String).zip_with(is_rounded, text).str.strip_chars()
        # A time of day is a date on day 0. Durations of over a day continue into 1900.
        if not text.str.starts_with("1900-").any():
            text = text.str.replace(r"^1899-12-3[01] ", "")
        columns.append(text.replace("", None))
    return pl.DataFrame(columns)


def _build_table(
    path: Path, sheet_name: str, cells: pl.DataFrame, column_names: Collection[str]
) -> LogTable:
    sample = cells.head(SAMPLE_ROW_COUNT).fill_null("")
    header = find_header(sample.rows(), column_names)
    is_filled = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
    indices = np.flatnonzero(is_filled & (np.arange(len(cells)) >= header.data_index))
    return LogTable(
        path,
        build_columns(path, header.names, len(indices), lambda x: cells.to_series(x)[indices]),
        sheet_name,
        units=header.units,
        has_header=header.is_present,
        row_numbers=indices + 1,
        decimal_mark=find_decimal_mark(pl.concat(sample.get_columns())),
    )
