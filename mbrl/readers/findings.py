"""The record of what the reader dropped, repaired or noticed in a log."""

from dataclasses import dataclass
from typing import Literal

OPT_OUT_HINT = "validate=False (--no-validate) loads the rows as they are."


@dataclass(frozen=True)
class Finding:
    """One kind of fault in a log, and what was done about it.

    Args:
        kind: a stable identifier, such as `"discontinuity"` or `"action_offset"`.
        outcome: whether the affected transitions were dropped, repaired, or kept as logged.
        count: the number of affected transitions.
        message: whole sentences with the count, the cause and the first location.
        transitions: `(episode index, step)` of each dropped transition, in the episodes that
            were passed to `validate_episodes`. Empty for other findings.
    """

    kind: str
    outcome: Literal["dropped", "repaired", "kept"]
    count: int
    message: str
    transitions: tuple[tuple[int, int], ...] = ()
