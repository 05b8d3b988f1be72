"""One number for each plan that orders plans by constraint violation, and then by value.

A rank score depends only on its own plan, so it compares across iterations. Under constraints it
is a float64 within the range of float32, so a planner may square it or store it in float32.
"""

import math

import torch
from torch import Tensor

from mbrl.objectives.base import Scores
from mbrl.planner import INFEASIBLE

_MAX_LINEAR_VALUE = -INFEASIBLE / 4
"""About 5e33. A feasible plan scores its value up to this magnitude, and logarithmically beyond."""
_MIN_VIOLATION, _LOG_OFFSET = 1e-50, 128.0
"""The logarithm of a violation of at least the first exceeds 1 after adding the second."""
_MIN_TIE_BREAK_VALUE, _TIE_BREAK_WEIGHT = 1e-15, 2e-10
"""The tie-break term is below half of the gap between the logarithms of two float32 violations."""
_TIE_BREAK_GRADIENT_WEIGHT = 1e-8


def compute_rank_scores(scores: Scores) -> Tensor:
    """Convert `scores` [E, N] to rank scores [E, N].

    A feasible plan scores its value. An infeasible one scores below `INFEASIBLE`, by the logarithm
    of its violation; the value orders equal violations. A non-finite result scores -inf.
    """
    value, violation = scores
    if violation is not None:
        ranks = _encode_violations(value.detach().double(), violation.detach().double())
        if value.requires_grad or violation.requires_grad:
            surrogate = _compute_surrogate(value, violation)
            ranks = ranks + (surrogate - surrogate.detach())
        value = ranks
    return torch.nan_to_num(value, nan=-math.inf, posinf=-math.inf, neginf=-math.inf)


def _encode_violations(value: Tensor, violation: Tensor) -> Tensor:
    """Return the rank scores of float64 tensors, which are NaN or infinite if either input is."""
    clamped = value.clamp(-_MAX_LINEAR_VALUE, _MAX_LINEAR_VALUE)
    # The factor is exactly 1 for a value that was not clamped.
    factor = (value / _MAX_LINEAR_VALUE).abs().clamp(min=1).log() / 1024 + 1
    tie_break = _TIE_BREAK_WEIGHT * (clamped / _MIN_TIE_BREAK_VALUE).asinh()
    severity = violation.clamp(min=_MIN_VIOLATION).log() + _LOG_OFFSET - tie_break
    ranks = (clamped * factor).where(violation == 0, INFEASIBLE * severity)
    return ranks.where(factor < math.inf, math.nan)


def _compute_surrogate(value: Tensor, violation: Tensor) -> Tensor:
    """Return the function whose gradient replaces that of the rank scores, which would overflow.

    An infeasible plan descends its relative violation, and ascends its value where that is flat.
    """
    value, violation = value.double(), violation.double()
    value_scale = value.detach().abs().nan_to_num(0, 0).amax(-1, keepdim=True).clamp(min=1e-30)
    violation_scale = violation.detach().clamp(min=1e-30)
    infeasible = _TIE_BREAK_GRADIENT_WEIGHT * value / value_scale - violation / violation_scale
    return value.where(violation == 0, infeasible)
