"""Parquet tables."""

import functools
from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from mbrl.readers.formats.table import Column, LogTable


def decode_parquet(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode a Parquet file. A struct's fields become columns `struct.field`. See `decode_file`."""
    scan = pl.scan_parquet(path.absolute(), glob=False)
    row_count = scan.select(pl.len()).collect().item()

    def load_cells(expression: pl.Expr) -> pl.Series:
        return scan.select(expression).collect().to_series()

    columns = {
        name: Column((row_count, *getattr(dtype, "shape", ())), functools.partial(load_cells, leaf))
        for index, field in enumerate(scan.collect_schema().items())
        for name, dtype, leaf in _iterate_leaves(*field, pl.nth(index))
    }
    return [LogTable(path, columns)]


def _iterate_leaves(
    name: str, dtype: object, expression: pl.Expr
) -> Iterator[tuple[str, object, pl.Expr]]:
    if not isinstance(dtype, pl.Struct):
        yield name, dtype, expression
        return
    for index, field in enumerate(dtype.fields):
        yield from _iterate_leaves(f"{name}.{field.name}", field.dtype, expression.struct[index])
