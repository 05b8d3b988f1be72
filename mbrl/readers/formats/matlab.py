"""MATLAB's MAT files. Structs become groups, and vectors become columns [rows]."""

import struct
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.readers.formats.hdf5 import list_hdf5_columns
from mbrl.readers.formats.limits import require_size
from mbrl.readers.formats.table import Column, LogTable, build_group_tables
from mbrl.spaces import Shape

_HEADER_BYTES = 128
_COMPRESSED_ELEMENT_TYPE = 15


def decode_matlab(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode a MAT file of any version. See `decode_file`."""
    import scipy.io

    major_version, _ = scipy.io.matlab.matfile_version(path)
    if major_version == 2:  # Version 7.3 is HDF5, with the axes reversed.
        datasets = list_hdf5_columns(path)[0].items()
        columns = {name: _reverse_axes(x) for name, x in datasets if not name.startswith("#")}
    else:
        if major_version == 1:
            _require_decompressed_size(path)
        variables = scipy.io.loadmat(path, spmatrix=False)
        columns = {
            name: Column.from_array(array.reshape(_get_vector_shape(array.shape)))
            for key, value in variables.items()
            if not key.startswith("__")
            for name, array in _iterate_arrays(key, value)
        }
    return build_group_tables(path, columns)


def _require_decompressed_size(path: Path) -> None:
    """Check the size that each variable declares, because scipy decompresses them all."""
    with path.open("rb") as file:
        tag_format = "<II" if file.read(_HEADER_BYTES).endswith(b"IM") else ">II"
        total_bytes = 0
        while len(tag := file.read(8)) == 8:
            element_type, byte_count = struct.unpack(tag_format, tag)
            end = file.tell() + byte_count
            if element_type == _COMPRESSED_ELEMENT_TYPE:
                inner_tag = zlib.decompressobj().decompress(file.read(4096), 8)
                _, byte_count = struct.unpack(tag_format, inner_tag)
            total_bytes += byte_count
            file.seek(end)
    require_size(path, total_bytes)


def _iterate_arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays in `value`. Elements of struct and cell arrays are numbered from 1."""
    if type(value) is not np.ndarray:  # Objects and sparse matrices
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _iterate_arrays(f"{name}/{field}", value[field].item())
    elif value.dtype.names or value.dtype == object:
        for index, element in enumerate(value.ravel(order="F"), 1):
            yield from _iterate_arrays(f"{name}/{index}", np.asanyarray(element))
    else:
        yield name, value


def _get_vector_shape(shape: Shape) -> Shape:
    """Drop the axes of size 1 that MATLAB adds to scalars and vectors."""
    return tuple(size for size in shape if size != 1) if len(shape) == 2 else shape


def _reverse_axes(column: Column) -> Column:
    shape = _get_vector_shape(column.shape[::-1])
    return replace(
        column,
        shape=shape,
        load=lambda: np.asarray(column.load()).T.reshape(shape),
        find_invalid_rows=dict,
    )
