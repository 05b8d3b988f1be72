"""HDF5 files. No data is read from any other file."""

import functools
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mbrl.errors import InputError
from mbrl.readers.formats.table import Column, LogTable, build_group_tables
from mbrl.spaces import Array

_MAX_LINK_DEPTH = 16
_MAX_OBJECT_COUNT = 1_000_000


def decode_hdf5(path: Path, column_names: Collection[str]) -> list[LogTable]:
    """Decode an HDF5 file. A compound dataset is a group of its fields. See `decode_file`."""
    return build_group_tables(path, *list_hdf5_columns(path))


def list_hdf5_columns(path: Path) -> tuple[dict[str, Column], dict[str, dict[str, Any]]]:
    """Return the datasets of the file at `path` and the attributes of its groups, by full path."""
    try:
        import h5py
    except ImportError:
        raise InputError(f"Reading {path} needs h5py: pip install h5py") from None
    columns, attributes = {}, {}
    with h5py.File(path, "r") as file:
        for count, (name, node) in enumerate(_iterate_objects(file, "", ())):
            if count > _MAX_OBJECT_COUNT:
                raise InputError(f"{path} has more than {_MAX_OBJECT_COUNT:,} groups and datasets.")
            if isinstance(node, h5py.Group):
                attributes[name] = dict(node.attrs)
            elif not _is_internal(node):
                columns[name] = Column(
                    (), functools.partial(_raise_external_data_error, path, name)
                )
            else:
                # A logger may write only the flags that are set.
                is_flag = node.dtype.kind in "biu" and node.size == math.prod(node.shape[:1])
                is_partial = node.size and node.ndim and not is_flag and not _is_allocated(node)
                for field in node.dtype.names or [None]:
                    dtype = node.dtype[field] if field else node.dtype
                    columns[f"{name}/{field}" if field else name] = Column(
                        node.shape + dtype.shape,
                        functools.partial(_load_dataset, path, name, field),
                        dtype.base.itemsize,
                        functools.partial(_find_unwritten_rows, path, name) if is_partial else dict,
                    )
    return columns, attributes


def _iterate_objects(node: Any, name: str, ancestors: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each object under every name that it has, and None for links that leave the file."""
    import h5py

    yield name, node
    if isinstance(node, h5py.Group) and node not in ancestors:
        for key in node:
            child = _resolve_link(node, key, _MAX_LINK_DEPTH)
            yield from _iterate_objects(child, f"{name}/{key}".lstrip("/"), (*ancestors, node))


def _resolve_link(group: Any, link_path: str, max_depth: int) -> Any:
    """Follow `link_path` one component at a time, so that HDF5 opens no external link on it."""
    import h5py

    node = group.file if link_path.startswith("/") else group
    for key in (key for key in link_path.split("/") if key not in ("", ".")):
        link = node.get(key, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.SoftLink) and max_depth:
            node = _resolve_link(node, link.path, max_depth - 1)
        else:
            node = node[key] if isinstance(link, h5py.HardLink) else None
    return node


def _is_internal(node: Any) -> bool:
    """Return whether `node` is a dataset whose values are in its own file."""
    import h5py

    is_array = isinstance(node, h5py.Dataset) and node.shape is not None
    return is_array and not node.external and not node.is_virtual


def _raise_external_data_error(path: Path, name: str) -> Array:
    raise InputError(
        f"{path}: {name!r} is virtual or external, or a broken link. Copy its data into the file."
    )


def _load_dataset(path: Path, name: str, field: str | None) -> Array:
    import h5py

    with h5py.File(path, "r") as file:
        return np.asarray(file[name][field or ()])


def _is_allocated(dataset: Any) -> bool:
    if dataset.chunks is None:
        return dataset.id.get_storage_size() > 0
    chunk_counts = (
        -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return dataset.id.get_num_chunks() >= math.prod(chunk_counts)


def _find_fill_rows(rows: Array, fill_value: Any) -> Array:
    is_fill = (rows == fill_value) | (rows != rows)
    return is_fill.reshape(len(rows), -1).all(axis=1)


def _find_unwritten_rows(path: Path, name: str) -> dict[str, Array]:
    """Return the rows of a partly allocated dataset that HDF5 would fill with a default value."""
    import h5py

    with h5py.File(path, "r") as file:
        dataset = file[name]
        is_written = np.zeros(len(dataset), bool)
        chunks: list[Any] = []
        if dataset.chunks:
            dataset.id.chunk_iter(chunks.append)
        for start in {chunk.chunk_offset[0] for chunk in chunks}:
            is_written[start : start + dataset.chunks[0]] = True
        # Writing usually stopped inside the last chunk, where no dataset of the group has values.
        members = (_resolve_link(dataset.parent, key, 0) for key in dataset.parent)
        siblings = [x for x in members if _is_internal(x) and x.shape[:1] == dataset.shape[:1]]
        for end in np.flatnonzero(is_written[:-1] & ~is_written[1:]) + 1:
            rows = slice(end - dataset.chunks[0], end)
            is_fill = np.all([_find_fill_rows(x[rows], x.fillvalue) for x in siblings], axis=0)
            is_written[end - int(np.cumprod(is_fill[::-1]).sum()) : end] = False
    return {"unwritten rows": np.flatnonzero(~is_written)} if not is_written.all() else {}
