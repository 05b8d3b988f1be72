"""Converting cells to numbers. A cell converts exactly, is missing, or raises `CellError`."""

import numpy as np
import polars as pl

from mbrl.spaces import Array

MISSING_VALUES = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat", "<na>")
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_GROUP_SPACES = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER_MARK = {".": ",", ",": "."}


class CellError(Exception):
    """Cells that cannot be converted. `LogTable` adds the file and the line to the message.

    Args:
        cells: a named column [R].
        is_invalid: which cells [R] have the problem.
        problem: the rest of a sentence that starts with the first such cell's value.
    """

    def __init__(self, cells: pl.Series, is_invalid: pl.Series, problem: str) -> None:
        self.row_index = int(is_invalid.arg_max() or 0)
        (value,) = cells.slice(self.row_index, 1).to_list()
        super().__init__(f"column {cells.name!r}: {str(value or '')[:60]!r} {problem}")


def mask_missing(cells: pl.Series) -> pl.Series:
    """Replace the spellings of a missing value in the text `cells` [R] by null."""
    return cells.set(cells.str.to_lowercase().is_in(MISSING_VALUES).fill_null(False), None)


def find_decimal_mark(cells: pl.Series) -> str | None:
    """Return the decimal mark that most text `cells` show, or None. `1,234` shows none."""
    counts = {}
    for mark, other in _OTHER_MARK.items():
        grouped = rf"\d{{1,3}}([{other}{_GROUP_SPACES}]\d{{3}})+[{mark}]\d+"
        ungrouped = rf"(0?|\d{{4,}})[{mark}]\d+|\d+[{mark}](\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)"
        counts[mark] = int(cells.str.contains(rf"^[-+\x{{2212}}]?({grouped}|{ungrouped})$").sum())
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def convert_numbers(cells: pl.Series, table_decimal_mark: str | None) -> Array:
    """Convert `cells` to float64, with NaN for missing values.

    Args:
        cells: text, numbers, booleans or lists of k numbers [R].
        table_decimal_mark: the mark to assume if the column itself shows none.

    Returns:
        Numbers [R], or [R, k] for lists.
    """
    if isinstance(cells.dtype, pl.List | pl.Array):
        return _convert_lists(cells)
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64).to_numpy()
    if cells.dtype.is_temporal() or cells.dtype.is_nested():
        raise CellError(cells, cells.is_not_null(), f"has type {cells.dtype}, not a number.")
    cells = cells.cast(pl.String)
    # Beside decimal commas a point may separate thousands, so it must not convert here.
    text = cells.str.replace_many([",", "."], [".", "?"]) if table_decimal_mark == "," else cells
    values = text.cast(pl.Float64, strict=False)
    if values.has_nulls() and not mask_missing(cells.filter(values.is_null())).is_null().all():
        values = _convert_text(mask_missing(cells), table_decimal_mark)
    return values.to_numpy()


def _convert_text(cells: pl.Series, table_decimal_mark: str | None) -> pl.Series:
    """Convert text with decimal commas, thousands separators, Unicode minus signs or booleans."""
    mark = find_decimal_mark(cells) or table_decimal_mark or "."
    other = _OTHER_MARK[mark]
    text = cells.str.replace_all("\N{MINUS SIGN}", "-", literal=True)
    is_grouped = text.str.contains(
        rf"^[-+]?[1-9]\d{{0,2}}([{other}{_GROUP_SPACES}]\d{{3}})+([{mark}]\d*)?$"
    ).fill_null(False)
    if is_grouped.any():
        # 1,234 is a thousand only in a column that also has a number such as 1,234.5.
        is_ambiguous = is_grouped & text.str.contains(rf"^[-+]?\d+[{other}]\d+$")
        if (is_grouped & ~is_ambiguous & text.str.contains(other, literal=True)).any():
            is_ambiguous &= False
        ungrouped = text.str.replace_all(f"[{other}{_GROUP_SPACES}]", "")
        text = ungrouped.zip_with(is_grouped & ~is_ambiguous, text)
    values = text.str.replace_many([mark, other], [".", "?"]).cast(pl.Float64, strict=False)
    if values.null_count() > cells.null_count():
        booleans = cells.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None)
        values = values.fill_null(booleans)
    if (is_invalid := values.is_null() & cells.is_not_null()).any():
        if cells.filter(is_invalid).str.contains(r"^\W?\d[\d\s']*[.,][\d.,]+$")[0]:
            raise CellError(
                cells,
                is_invalid,
                "can be read in more than one way. Write all numbers with a decimal point and no "
                "thousands separators.",
            )
        raise CellError(
            cells, is_invalid, "is not a number. Correct it, empty it or delete the row."
        )
    return values


def _convert_lists(cells: pl.Series) -> Array:
    lists = cells.cast(pl.List(pl.Float64))
    lengths = lists.list.len()
    is_filled = (lengths > 0).fill_null(False)
    size = lengths.filter(is_filled)[0] if is_filled.any() else 1
    if (is_invalid := is_filled & (lengths != size)).any():
        raise CellError(cells, is_invalid, f"does not have {size} entries, as the first list does.")
    values = np.full((len(cells), size), np.nan)
    values[is_filled.to_numpy()] = lists.filter(is_filled).explode().to_numpy().reshape(-1, size)
    return values
