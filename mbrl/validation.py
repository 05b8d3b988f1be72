"""Argument checks, and the size limits beyond which a request is refused before any work."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral

from mbrl.errors import InputError

MAX_COUNTS = {
    **dict.fromkeys(("members", "history", "delay"), 1_000),
    **dict.fromkeys(("horizon", "iterations", "particles", "length"), 10_000),
    **dict.fromkeys(("width", "deterministic", "stochastic", "code", "channels"), 10_000),
    **dict.fromkeys(
        ("observation_dim", "action_dim", "noise_dim", "action_repeat", "batch_size"), 1_000_000
    ),
    **dict.fromkeys(("budget", "model_steps", "reference"), 10**10),
    "seed": 2**63 - 1,
}
"""The upper limit of each count, by parameter name. The limits lie far above real use."""


def require_count(minimum: int = 1, **values: object) -> None:
    """Raise `InputError` unless each of `values` is an integer from `minimum` to its limit."""
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
        if int(value) > (limit := MAX_COUNTS.get(name.partition("[")[0], math.inf)):
            raise InputError(f"{name} is {value:,}, and the limit is {limit:,}.")


def require_between(low: float, high: float, **values: float) -> None:
    """Raise `InputError` unless each of `values` lies in [low, high]."""
    for name, value in values.items():
        if not low <= value <= high:
            raise InputError(f"{name} must lie between {low:g} and {high:g}, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value` is among `choices`, and list them or the closest."""
    if value in choices:
        return
    names = [str(choice) for choice in choices]
    if len(names) > 16:
        closest = difflib.get_close_matches(str(value), names, cutoff=0)
        raise InputError(f"Unknown {name} {value!r}. The closest are: {', '.join(closest)}.")
    raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(names)}.")


MAX_ELEMENT_COUNT = 2**28
"""The largest array that cannot be processed in chunks: 1 GB of float32."""


def require_size(name: str, limit: int, **factors: int) -> None:
    """Raise `InputError` if the array called `name`, the product of `factors`, exceeds `limit`."""
    if (size := math.prod(map(int, factors.values()))) > limit:
        parts = " x ".join(f"{count} {axis.replace('_', ' ')}" for axis, count in factors.items())
        raise InputError(
            f"{name} would be {size:,} numbers ({parts}), and the limit is {limit:,}. "
            "Lower one of them."
        )
