"""The size limits of log files."""

from pathlib import Path

from mbrl.errors import InputError

MAX_BYTES = 8 * 2**30
MAX_COLUMNS = 10_000
MAX_TITLE_LINES = 1_000


def require_size(path: Path, byte_count: int) -> None:
    """Raise `InputError` if `byte_count`, on disk or decompressed, exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise InputError(
            f"{path} holds at least {byte_count / 2**30:,.1f} GiB, and the limit for one file is "
            f"{MAX_BYTES // 2**30} GiB. Split it, or keep only the columns that you need."
        )
