"""Delimited text: CSV, TSV and columns separated by spaces, optionally compressed."""

import functools
import gzip
import importlib
import io
import itertools
import math
import re
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np
import polars as pl

from mbrl.errors import InputError
from mbrl.readers.formats.cells import find_decimal_mark
from mbrl.readers.formats.dialect import (
    COMMENT_MARKER,
    Dialect,
    find_dialect,
    get_sample,
    parse_quoted_row,
    split_lines,
)
from mbrl.readers.formats.header import Header, build_columns
from mbrl.readers.formats.limits import require_size
from mbrl.readers.formats.table import SHORT_ROW, LogTable
from mbrl.spaces import Array


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files, not 1. Extract them.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    # Python may be built without these modules.
    ".bz2": lambda path: importlib.import_module("bz2").open(path),
    ".xz": lambda path: importlib.import_module("lzma").open(path),
    ".zst": lambda path: importlib.import_module("compression.zstd").open(path),
    ".zip": _open_zip_member,
}
# In order of preference: valid UTF-8 is usually valid Windows-1252 too.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_COLUMN_BLOCK_SIZE = 16


def decode_delimited(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode a text table. See `decode_file`."""
    lines = _read_lines(path)
    dialect, header, first_index = find_dialect(lines, column_names)
    has_final_newline = not lines[-1]
    separator = "\t" if dialect.cell_pattern else dialect.separator
    records = _build_records(path, lines.slice(first_index), first_index, dialect, separator)
    if dialect.cell_pattern and 0 < _count_expected_cells(records, header) < len(header.names):
        raise InputError(
            f"{path} has {len(header.names)} names in its header, but most rows have fewer cells. "
            "Separate the cells by commas or tabs, or put names that have spaces in quotes."
        )
    invalid_rows = _find_invalid_rows(path, records, header, separator)
    if not has_final_newline and _is_last_record_truncated(records, header, separator):
        last_row = np.array([len(records) - 1])
        invalid_rows = {cause: np.setdiff1d(x, last_row) for cause, x in invalid_rows.items()}
        invalid_rows["a truncated last line"] = last_row

    buffer = io.BytesIO()
    records.select("text").write_csv(buffer, include_header=False, quote_style="never")
    schema = {str(index): pl.String for index in range(len(header.names))}
    scan = pl.scan_csv(
        buffer.getvalue(),
        has_header=False,
        separator=separator,
        schema=schema,
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
    )

    @functools.cache
    def load_block(block_index: int) -> pl.DataFrame:
        names = list(schema)[block_index * _COLUMN_BLOCK_SIZE :][:_COLUMN_BLOCK_SIZE]
        return scan.select(pl.col(names).str.strip_chars()).collect()

    def load_cells(index: int) -> pl.Series:
        return load_block(index // _COLUMN_BLOCK_SIZE)[str(index)]

    sample_rows = split_lines(get_sample(records["text"]), Dialect(separator))
    sample_cells = pl.Series(list(itertools.chain(*sample_rows.values())), dtype=pl.String)
    # rostopic writes nanoseconds under this name.
    units = {"%time": "ns"} if header.names[:1] == ["%time"] else {}
    table = LogTable(
        path,
        build_columns(path, header.names, len(records), load_cells),
        units=units | header.units,
        has_header=header.is_present,
        row_unit="line",
        row_numbers=records["line_number"].to_numpy(),
        invalid_rows={cause: rows for cause, rows in invalid_rows.items() if rows.size},
        decimal_mark=find_decimal_mark(sample_cells),
    )
    return [table]


def _read_bytes(path: Path) -> bytes:
    """Read and decompress the file. Data beyond the size limit is never held in memory."""
    if not (open_file := DECOMPRESSORS.get(path.suffix.lower())):
        return path.read_bytes()
    with open_file(path) as file:
        while file.read(2**24):
            require_size(path, file.tell())
        file.seek(0)
        return file.read()


def _read_lines(path: Path) -> pl.Series:
    """Read the file's lines. The last one is empty if the file ends with a line break."""
    matches = charset_normalizer.from_bytes(
        _read_bytes(path), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
    del matches
    # A logger that loses power leaves zeros in the rest of its last block.
    text = text.removeprefix("\ufeff").rstrip("\0\x1a")
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = pl.read_lines(text.encode()).to_series()
    return lines.append(pl.Series([""])) if text.endswith("\n") else lines


def _build_records(
    path: Path, lines: pl.Series, first_index: int, dialect: Dialect, separator: str
) -> pl.DataFrame:
    """Return the `text`, `line_number` and `cell_count` of each row that is no comment or empty.

    Args:
        path: the file.
        lines: the lines below the header.
        first_index: the index in the file of the first of them.
        dialect: their dialect.
        separator: the separator of the returned text.
    """
    text = pl.col("text")
    records = lines.to_frame("text").with_row_index("line_number", first_index + 1)
    # A first cell such as #N/A or #run1 is followed by numbers, and not by a space.
    boundary = f"[{dialect.separator}]"
    has_number = text.str.contains(rf'{boundary}[ "]*[-+]?[\d.,]+[ "]*({boundary}|$)')
    marked = records.filter(text.str.contains(COMMENT_MARKER))
    comments = marked.filter(text.str.contains(rf"{COMMENT_MARKER}\s") | ~has_number)
    if len(comments):
        records = records.filter(~pl.col("line_number").is_in(comments["line_number"].implode()))
    if dialect.cell_pattern:
        records = records.with_columns(text.str.extract_all(dialect.cell_pattern).list.join("\t"))
    unquoted = text
    if records["text"].str.contains('"', literal=True).any():
        records = _normalize_quotes(path, records, separator)
        unquoted = text.str.replace_all(r'"[^"]*"', "")
    return records.filter(text.str.contains(rf'[^\s"{separator}]')).with_columns(
        cell_count=unquoted.str.count_matches(separator, literal=True) + 1
    )


def _normalize_quotes(path: Path, records: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Rewrite rows that span lines, or have quotes inside cells, as one line with quoted cells."""
    texts = records["text"]
    cell_pattern = rf'("([^"]|"")*"|[^"{separator}]*)'
    is_regular = texts.str.contains(rf"^{cell_pattern}([{separator}]{cell_pattern})*$")
    is_first_line, rewritten = np.ones(len(texts), bool), {}
    for index in (index for index in (~is_regular).arg_true() if is_first_line[index]):
        row = parse_quoted_row((texts[x] for x in range(index, len(texts))), separator)
        if row is None and index < len(texts) - 1:
            line_number = records["line_number"][index]
            raise InputError(f"{path}, line {line_number}, has a stray quote. Remove it.")
        # A last line that ends inside quotes becomes a row with missing cells.
        cells, line_count = row or (["?"], 1)
        escaped = (cell.replace('"', '""').replace("\n", " ") for cell in cells)
        rewritten[index] = separator.join(f'"{cell}"' for cell in escaped)
        is_first_line[index + 1 : index + line_count] = False
    if rewritten:
        texts = texts.clone().scatter(list(rewritten), list(rewritten.values()))
    return records.with_columns(text=texts).filter(is_first_line)


def _find_typical_count(counts: pl.Series) -> int:
    """Return the most frequent of `counts`, and the largest in a tie."""
    return max(counts.mode().to_list(), default=0)


def _count_expected_cells(records: pl.DataFrame, header: Header) -> int:
    """Return the header's width, or less if most rows omit an optional last column."""
    return min(_find_typical_count(records["cell_count"]), len(header.names))


def _find_invalid_rows(
    path: Path, records: pl.DataFrame, header: Header, separator: str
) -> dict[str, Array]:
    """Return, by cause, the indices of the rows whose cells do not line up with the header."""
    width, text, cell_count = len(header.names), pl.col("text"), pl.col("cell_count")
    records = records.with_row_index()
    trailing_separators = text.str.extract(rf"([ {separator}]*)$")
    filled_count = cell_count - trailing_separators.str.count_matches(separator, literal=True)
    typical_count = _find_typical_count(records["cell_count"])
    typical_filled_count = _find_typical_count(records.head(1_000).select(filled_count).to_series())
    # Where rows end with an empty cell, a shift only moves that cell across the last column.
    is_shifted_right = (cell_count > typical_count) & (filled_count > typical_filled_count)
    is_shifted_left = (cell_count < typical_count) & text.str.ends_with(separator)
    long_rows = records.filter(cell_count > width).filter((filled_count > width) | is_shifted_right)
    is_short = (cell_count < min(typical_count, width)) | (is_shifted_left & (cell_count == width))
    if len(long_rows) > len(records) / 2:
        raise InputError(
            f"{path}, line {long_rows['line_number'][0]}, has {long_rows['cell_count'][0]} cells, "
            f"which is beyond the header's {width} columns. Put cells that hold the separator in "
            "quotes, or write numbers with a decimal point."
        )
    # Concatenated logs repeat their header.
    names = (rf'\s*"?{pl.escape_regex(name)}"?\s*' for name in header.names[:20])
    is_header = text.str.contains(rf"^\W*{f'[{separator}]'.join(names)}($|[{separator}])")
    rows = {
        SHORT_ROW: records.filter(is_short),
        "a row with extra cells": long_rows,
        "a repeated header": records.filter(is_header & header.is_present),
    }
    return {cause: frame["index"].to_numpy().astype(int) for cause, frame in rows.items()}


def _is_last_record_truncated(records: pl.DataFrame, header: Header, separator: str) -> bool:
    """Return whether the last row lacks cells, or decimals that all rows before it have."""
    if len(records) < 2:
        return False
    if records["cell_count"][-1] < _count_expected_cells(records[:-1], header):
        return True
    last_cells = records["text"].tail(20).str.extract(rf"([^{separator}]*)$").str.strip_chars()
    *earlier, last = last_cells.to_list()
    *lengths, last_length = last_cells.str.extract(r"([.,]\d.*)").str.len_chars().fill_null(0)
    has_fixed_format = len(earlier) >= 5 and len(set(lengths)) == 1
    is_incomplete = re.fullmatch(r"[-+]|[-+]?[\d.,]+[eE][-+]?", last) is not None
    return is_incomplete or (bool(last) and has_fixed_format and last_length < lengths[0])
