"""The private torch APIs that the toolkit uses, each with the reason why it is needed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def get_write_count(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor`, or 0 for an inference tensor.

    The public alternative is to compare the values with a copy. That reads every weight at each
    decision, and synchronizes with a GPU.
    """
    return 0 if tensor.is_inference() else tensor._version


def copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the matching tensor of `destinations`.

    Tensors with one dtype and equal strides take one GPU kernel, where `Tensor.copy_` takes one
    for each. Torch 2.11 has no public `torch.foreach`.
    """
    torch._foreach_copy_(destinations, sources)


def interpolate_tensors(destinations: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Add `weight * (source - destination)` to each tensor of `destinations`.

    This takes one GPU kernel, where `Tensor.lerp_` takes one for each tensor. Torch 2.11 has no
    public `torch.foreach`.
    """
    torch._foreach_lerp_(destinations, sources, weight)


def make_dynamic_int(value: int) -> Any:
    """Mark `value` as a variable for `torch.compile`, so that all values share one compilation.

    The public `dynamic=True` also makes every tensor size symbolic, which gives slower kernels.
    """
    from torch.fx.experimental.sym_node import DynamicInt

    return DynamicInt(value)


def disable_recompilation(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` to run an existing compilation whose guards hold, and otherwise to run eagerly.

    The public `set_stance("eager_on_recompile")` does the same, but for all threads at once.
    """
    return torch._dynamo.run(fn)


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions (AVX512-BF16).

    The public `torch.cpu.get_capabilities` is not in every supported release of torch.
    """
    return torch.cpu._is_avx512_bf16_supported()


def release_capture_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating from the memory `pool` of a CUDA graph whose capture failed.

    `CUDAGraph.capture_end` raises before it does this, and no public function does it. The
    allocator would otherwise treat the capture as still in progress.
    """
    torch._C._cuda_endAllocateToPool(device.index, pool)
