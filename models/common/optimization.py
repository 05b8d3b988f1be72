"""The update loop, its learning-rate schedule, and an AdamW whose state is checkpointed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from mbrl.runtime.cuda_graph import CudaGraphRunner

BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 128, 4e-3, 0.02
_WARMUP_STEPS = 20


class CheckpointedAdamW(nn.Module):
    """AdamW's state as buffers. Consecutive short fits learn much faster when they share it.

    Args:
        parameters: the tensors that will be optimized.

    Attributes:
        moments: the first and second moments [2, N] of all N parameter values.
        counts: the number of updates of each tensor.
    """

    moments: Tensor
    counts: Tensor

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.register_buffer(
            "moments", torch.zeros(2, sum(map(Tensor.numel, parameters)), dtype=torch.float32)
        )
        self.register_buffer("counts", torch.zeros(len(parameters), dtype=torch.float32))

    def build_optimizer(
        self, parameters: Sequence[Tensor], learning_rate: float
    ) -> torch.optim.AdamW:
        """Build an optimizer of the constructor's `parameters` whose state is in these buffers."""
        optimizer = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.99), fused=True)
        moments = self.moments.split([parameter.numel() for parameter in parameters], dim=1)
        for parameter, (first, second), count in zip(parameters, moments, self.counts, strict=True):
            optimizer.state[parameter] = {
                "step": count,
                "exp_avg": first.view_as(parameter),
                "exp_avg_sq": second.view_as(parameter),
            }
        return optimizer


def create_adamw(
    parameters: Iterable[Tensor], learning_rate: float, weight_decay: float = WEIGHT_DECAY
) -> torch.optim.AdamW:
    """Create an optimizer for a single fit, so that a model's weights are its entire state."""
    return torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)


def minimize_loss(
    compute_loss: Callable[..., Tensor],
    sample_batch: Callable[[], Iterable[np.ndarray]],
    optimizer: torch.optim.Optimizer,
    steps: int,
    *,
    clip: float | None = None,
    generator: torch.Generator | None = None,
    reads: Any = None,
) -> bool:
    """Minimize `compute_loss(*sample_batch())`, with the rates of `iterate_learning_rates`.

    Args:
        compute_loss: returns a scalar. On a GPU it is captured in a CUDA graph.
        sample_batch: the part of an update that runs on the host, such as sampling row indices.
            `compute_loss` receives its arrays as tensors on the parameters' device.
        optimizer: a fused optimizer with one parameter group, set to the peak learning rate.
        steps: the number of updates.
        clip: the maximum gradient norm. With it, a non-finite gradient stops the fit.
        generator, reads: as for `CudaGraphRunner`.

    Returns:
        Whether the last loss or, with `clip`, the last gradient norm was finite.
    """
    group, loss_or_norm = optimizer.param_groups[0], torch.zeros(())
    runner = CudaGraphRunner(group["params"][0].device, generator, reads)

    def update_parameters(learning_rate: Any, *batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        (result := compute_loss(*batch)).backward()
        if clip is not None:
            result = clip_grad_norm_(group["params"], clip, foreach=True)
        group["lr"] = learning_rate
        take_step(optimizer)
        return result.detach()

    with torch.enable_grad():
        for learning_rate in iterate_learning_rates(group["lr"], steps):
            batch = map(torch.from_numpy, sample_batch())
            loss_or_norm = runner(update_parameters, learning_rate, *batch)
            if clip is not None and not math.isfinite(loss_or_norm):
                break
    optimizer.zero_grad()
    return math.isfinite(loss_or_norm)


def take_step(optimizer: torch.optim.Optimizer) -> None:
    """Step a fused `optimizer`, whose `capturable` flag must match whether a capture is running."""
    group = optimizer.param_groups[0]
    group["capturable"] = group["params"][0].is_cuda and torch.cuda.is_current_stream_capturing()
    optimizer.step()


def iterate_learning_rates(learning_rate: float, steps: int) -> Iterator[float]:
    """Yield `steps` rates: a linear warm-up to `learning_rate`, and a cosine decay to 0.

    The warm-up keeps the first updates of a new optimizer from degrading a fitted network.
    """
    for step in range(steps):
        fraction = min(1, (step + 1) / _WARMUP_STEPS) * (1 + math.cos(math.pi * step / steps)) / 2
        yield float(learning_rate) * fraction
