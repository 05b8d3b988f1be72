"""Finding the separator and the header of delimited text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import polars as pl

from mbrl.readers.formats.header import SAMPLE_ROW_COUNT, Header, find_header

COMMENT_MARKER = r"^\s*(?:#+|%|//)"
_MAX_SAMPLE_BYTES = 2**21


class Dialect(NamedTuple):
    """How lines divide into cells.

    Args:
        separator: the character between cells.
        cell_pattern: the regular expression of a cell, if runs of spaces separate the cells.
    """

    separator: str
    cell_pattern: str = ""


_BRACKETED_UNIT = r" [\[(][^\])]*[\])]"
_CLOCK = r" \d\d?:\d\d\S*(?: [AP]M)?"
# In order of preference: commas and spaces also occur inside the cells of other tables.
_DIALECTS = (
    *map(Dialect, "\t;|,"),
    # A single space may also precede a name's unit, a date's time of day, or any word.
    Dialect(" ", rf'"[^"]*"|[^\s\[(]\S*{_BRACKETED_UNIT}|\S+'),
    Dialect(" ", rf'"[^"]*"|[^\s\[(]\S*(?:{_BRACKETED_UNIT}|{_CLOCK})|\S+'),
    Dialect(" ", rf'"[^"]*"|\S+(?:{_CLOCK}| [^\s\d.+-]\S*)*'),
)


def find_dialect(lines: pl.Series, column_names: Collection[str]) -> tuple[Dialect, Header, int]:
    """Find the dialect in which the header has most of `column_names` and the data rows divide.

    Returns:
        The dialect, the header, and the index in `lines` of the first line of data.
    """
    # numpy.savetxt writes the header as a comment. A name may start with the marker too.
    marker = re.compile(rf"{COMMENT_MARKER}\s+|^#(?=[A-Za-z][a-z]|[a-z])")
    marked_names = tuple(name for name in column_names if marker.match(name))
    sample = [x if x.startswith(marked_names) else marker.sub("", x) for x in get_sample(lines)]
    candidates = []
    for dialect in _DIALECTS:
        if dialect.separator != "," and not any(dialect.separator in line for line in sample):
            continue
        rows = split_lines(sample, dialect)
        header = find_header(list(rows.values()), column_names)
        rank = (
            header.data_width > 1,
            header.match_count,
            not dialect.cell_pattern,
            bool(dialect.cell_pattern)
            and header.is_present
            and len(header.names) == header.data_width,
        )
        candidates.append((rank, (dialect, header, [*rows, len(sample)][header.data_index])))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def get_sample(lines: pl.Series) -> list[str]:
    """Return the first `lines`, fewer if they are long."""
    sample = lines.head(SAMPLE_ROW_COUNT)
    line_count = int((sample.str.len_bytes().cum_sum() < _MAX_SAMPLE_BYTES).sum())
    return sample.head(max(line_count, 10)).to_list()


def split_lines(lines: list[str], dialect: Dialect) -> dict[int, list[str]]:
    """Return the stripped cells of each row, by the index of its first line."""
    rows, index = {}, 0
    while index < len(lines):
        line = lines[index]
        cells, line_count = line.split(dialect.separator), 1
        if dialect.cell_pattern:
            cells = [cell.strip('"') for cell in re.findall(dialect.cell_pattern, line)]
        elif '"' in line:
            row = parse_quoted_row(itertools.islice(lines, index, None), dialect.separator)
            cells, line_count = row or (cells, 1)  # A title may have any quotes.
        rows[index] = [cell.strip() for cell in cells]
        index += line_count
    return rows


def parse_quoted_row(lines: Iterable[str], separator: str) -> tuple[list[str], int] | None:
    """Return the cells and the line count of the first row of `lines`, or None if it is invalid."""
    padding = re.compile(rf'" +(?=[{separator}]|$)')
    unpadded = (padding.sub('"', line) + "\n" for line in lines)
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None
