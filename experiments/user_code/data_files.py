"""The data files that users' code reads, which are part of its identity."""

import contextlib
import contextvars
import functools
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from mbrl.experiments.user_code.serialization import is_library_path

FileHashes = dict[str, str]
"""The hashes of files' contents, by absolute path."""

_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")

# For each open recording, whether each file was opened only for reading.
_recordings = contextvars.ContextVar[tuple[dict[Path, bool], ...]]("recordings", default=())


@contextlib.contextmanager
def record_data_files() -> Iterator[FileHashes]:
    """Yield a dict that receives, after the block, the user's files that it read and did not write.

    Python reports every `open`, also those of NumPy, torch and pandas, but not those of C code.
    """
    _install_audit_hook()
    is_read_only: dict[Path, bool] = {}
    hashes: FileHashes = {}
    token = _recordings.set((*_recordings.get(), is_read_only))
    try:
        yield hashes
    finally:
        _recordings.reset(token)
    for path in filter(is_read_only.get, is_read_only):
        if _is_data_file(path) and (content_hash := _hash_file(path)):
            hashes[str(path)] = content_hash


def find_changed_file(stored: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    """Return a file of `stored` whose content has changed, or None.

    A file may have moved, so it is looked up in `current` by its name. Code may also have cached
    it, so one that `current` lacks is read from its stored path, if that still exists.
    """
    for file, expected in stored.items():
        candidates = [x for path, x in current.items() if Path(path).name == Path(file).name]
        if file in current:
            candidates = [current[file]]
        if expected not in (candidates or [_hash_file(Path(file)) or expected]):
            return file
    return None


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)


def _record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        for is_read_only in _recordings.get():
            path = Path(os.fsdecode(arguments[0])).absolute()
            is_reading = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_read_only[path] = is_reading and is_read_only.get(path, True)


def _is_data_file(path: Path) -> bool:
    is_system_file = any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
    # Libraries keep their caches and settings in hidden directories, such as `~/.cache`.
    is_hidden = any(part in (".cache", ".config") for part in path.parts)
    is_metadata = path.parent.suffix in (".egg-info", ".dist-info")
    is_code = path.suffix in all_suffixes()
    return not (is_system_file or is_hidden or is_metadata or is_code or is_library_path(path))


def _hash_file(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return None
