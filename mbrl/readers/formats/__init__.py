"""The first stage of reading a log: decoding a file to named columns, one module a format."""

from collections.abc import Collection
from pathlib import Path

from polars.exceptions import PanicException

from mbrl.errors import InputError, translate_read_errors
from mbrl.readers.formats.delimited import DECOMPRESSORS, decode_delimited
from mbrl.readers.formats.hdf5 import decode_hdf5
from mbrl.readers.formats.limits import MAX_BYTES, require_size
from mbrl.readers.formats.matlab import decode_matlab
from mbrl.readers.formats.minari import decode_minari, find_minari_directory, is_minari_directory
from mbrl.readers.formats.names import format_names, make_natural_key, normalize_name
from mbrl.readers.formats.npz import decode_npz
from mbrl.readers.formats.parquet import decode_parquet
from mbrl.readers.formats.run import decode_run, is_run_directory
from mbrl.readers.formats.table import Column, LogTable
from mbrl.readers.formats.workbook import decode_workbook

__all__ = [
    "AMBIGUOUS_SUFFIXES",
    "MAX_BYTES",
    "SUFFIXES",
    "Column",
    "LogTable",
    "decode_dataset",
    "decode_file",
    "find_minari_directory",
    "format_names",
    "get_suffix",
    "is_dataset",
    "is_run_directory",
    "make_natural_key",
    "normalize_name",
]

AMBIGUOUS_SUFFIXES = (".txt", ".dat", ".log")
"""The suffixes of text tables that files of other kinds have too."""
_TEXT_SUFFIXES = (".csv", ".tsv", *AMBIGUOUS_SUFFIXES)
_DECODERS = {
    **dict.fromkeys(_TEXT_SUFFIXES, decode_delimited),
    **dict.fromkeys((".parquet", ".pq"), decode_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), decode_workbook),
    **dict.fromkeys((".h5", ".hdf5"), decode_hdf5),
    ".npz": decode_npz,
    ".mat": decode_matlab,
}
SUFFIXES = tuple(_DECODERS)


def get_suffix(path: Path) -> str:
    """Return the suffix of the format of `path` in lower case, such as `.csv` for `a.CSV.gz`."""
    suffix, inner_suffix = path.suffix.lower(), Path(path.stem).suffix.lower()
    is_compressed_text = suffix in DECOMPRESSORS and inner_suffix in _TEXT_SUFFIXES
    return inner_suffix if is_compressed_text else suffix


def decode_file(path: Path, column_names: Collection[str] = ()) -> list[LogTable]:
    """Decode a log file to tables of named columns.

    Args:
        path: a file with one of the `SUFFIXES`. Text tables may be compressed.
        column_names: names that identify the header of a text table or a sheet. The file need
            not have them.

    Returns:
        One table, or one for each sheet. NPZ, HDF5 and MATLAB files give the root, with all
        arrays by their full paths, and then one table for each group.

    Raises:
        InputError: if the file is of an unknown format, damaged or too large.
    """
    if (decode := _DECODERS.get(get_suffix(path))) is None:
        raise InputError(f"{path} is of no known format. Logs end in {', '.join(SUFFIXES)}.")
    with translate_read_errors(path, PanicException):
        require_size(path, path.stat().st_size)
        return decode(path, column_names)


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a run directory or the `data` directory of a Minari data set."""
    return is_run_directory(path) or is_minari_directory(path)


def decode_dataset(
    path: Path, observation_names: Collection[str] = (), action_names: Collection[str] = ()
) -> list[LogTable]:
    """Decode a directory that declares its spaces to one table for each episode.

    Args:
        path: a directory for which `is_dataset` is true.
        observation_names: the keys or features to keep. By default all are kept.
        action_names: the same for the actions.

    Returns:
        Tables with a `spec` and these columns: each key of `spec.observation_shapes` [T + 1, ...],
        or [T, ...] without a final observation, "actions" [T, A] as `Episode` stores them,
        "terminations" [T], and "rewards" [T] if they were recorded.
    """
    decode = decode_run if is_run_directory(path) else decode_minari
    with translate_read_errors(path):
        return decode(path, tuple(observation_names), tuple(action_names))
