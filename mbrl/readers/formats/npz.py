"""NumPy's NPZ archives. Nothing is unpickled."""

import functools
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from mbrl.readers.formats.table import Column, LogTable, build_group_tables
from mbrl.spaces import Array


def decode_npz(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode an NPZ archive, reading only the header of each array. See `decode_file`."""
    columns = {}
    with zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            load = functools.partial(_load_array, path, member)
            columns[member.removesuffix(".npy")] = Column(shape, load, dtype.itemsize)
    return build_group_tables(path, columns)


def _load_array(path: Path, member: str) -> Array:
    with np.load(path, allow_pickle=False) as archive:
        return archive[member]
