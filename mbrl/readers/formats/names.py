"""Comparing, sorting and printing column names."""

import re
import unicodedata
from collections.abc import Sequence


def normalize_name(name: str) -> str:
    """Return `name` in lower case and NFKC, with single spaces between its words."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def format_names(names: Sequence[str], max_count: int = 30) -> str:
    """Quote the first `max_count` of `names` for a message."""
    text = ", ".join(repr(name[:60]) for name in names[:max_count])
    return text + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def make_natural_key(name: str) -> list[str | int]:
    """Return a sort key that orders `run2` before `run10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
