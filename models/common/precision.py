"""Detection and selection of bfloat16 matrix products."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mbrl.model import Precision
from mbrl.runtime.torch_internals import has_cpu_bfloat16

BFLOAT16_TOLERANCE = 1.1
"""The factor by which bfloat16 may raise the squared error of any one target."""


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_cpu_bfloat16()


def resolve_precision(
    precision: Precision, device: torch.device, allow_bfloat16: bool
) -> Precision:
    """Replace `"auto"` with bfloat16 if it is allowed and native to `device`, else with float32."""
    if precision != "auto":
        return precision
    return "bfloat16" if allow_bfloat16 and has_native_bfloat16(device) else "float32"


def enable_bfloat16(use_bfloat16: bool) -> AbstractContextManager[Any]:
    """Return a context in which matrix products on the CPU run in bfloat16, if `use_bfloat16`."""
    return torch.autocast("cpu", torch.bfloat16) if use_bfloat16 else nullcontext()
