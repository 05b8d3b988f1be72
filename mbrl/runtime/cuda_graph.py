"""Capture and replay of a function as one CUDA graph, with no Python between its kernels."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from mbrl.runtime.capture_guard import CaptureGuard
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.runtime.torch_internals import copy_tensors, release_capture_pool
from mbrl.runtime.user_function import record_calls

_ALIGNMENT_BYTES = 16
_AMORTIZING_REPLAY_COUNT = 100
"""A graph that becomes stale after fewer replays has cost more time than it saved."""


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether calls on `device` can be captured."""
    return device.type == "cuda"


class CudaGraphRunner:
    """Calls one function repeatedly: on a GPU as a CUDA graph, and elsewhere directly.

    On a GPU the function receives its inputs as tensors there, numbers too, and must update any
    other state in place. The second of two matching calls is captured, and later ones are
    replayed, so the next call may overwrite the result. A function that cannot be captured, or
    whose graph could become stale unnoticed (see `CaptureGuard`), runs uncaptured.

    Args:
        device: where the function runs.
        generator: the generator that the function samples from, besides the default one.
        reads: the parts that the function reads, built-in or a user's: one, a tuple, or None.
        force: whether to capture all users' code, with no guards on it.
    """

    def __init__(
        self,
        device: torch.device,
        generator: torch.Generator | None = None,
        reads: Any = None,
        *,
        force: bool = False,
    ) -> None:
        self.device, self._generator, self._reads, self._force = device, generator, reads, force
        self._is_capturable = True
        self._inputs: _StaticInputs | None = None
        self._guard: CaptureGuard | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None
        self._replay_count = self._backoff = self._remaining_backoff = 0

    @property
    def captured(self) -> bool:
        """Whether there is a graph."""
        return self._graph is not None

    def is_prepared_for(self, *inputs: Any) -> bool:
        """Return whether a call with `inputs` needs neither new buffers nor a new guard."""
        if self._inputs is None or self._inputs.layout != _describe_layout(inputs):
            return False
        return not self._is_capturable or bool(self._guard and self._guard.is_current())

    def replay_graph(self, *inputs: Any) -> Any:
        """Replay the graph, which must be `captured` and `is_prepared_for` these `inputs`."""
        assert self._inputs is not None and self._graph is not None
        self._inputs.fill_buffers(inputs)
        self._graph.replay()
        self._replay_count += 1
        return self._result

    def __call__(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        """Return `fn(*inputs)`, for nests of tensors, numbers and None, moved to the device."""
        if not supports_cuda_graphs(self.device):
            if self.device.type != "cpu":
                inputs = map_tensors(lambda tensor: tensor.to(self.device), inputs)
            return fn(*inputs)
        if not self.is_prepared_for(*inputs):
            return self._prepare_capture(fn, inputs)
        assert self._inputs is not None
        arguments = self._inputs.fill_buffers(inputs)
        if self._is_capturable and self._graph is None:
            cpu_rng_state = torch.get_rng_state()
            with contextlib.suppress(Exception):  # A real error recurs in the uncaptured call.
                graph, result = self._capture_graph(lambda: fn(*arguments))
                # A graph would replay the same samples of the CPU's generator forever.
                if cpu_rng_state.equal(torch.get_rng_state()):
                    self._graph, self._result = graph, result
            self._is_capturable = self._graph is not None
        if self._graph is None:
            return fn(*arguments)
        self._graph.replay()
        self._replay_count += 1
        return self._result

    def _prepare_capture(self, fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """Discard any graph, call `fn` uncaptured, and build the guard for the next capture."""
        if self._inputs is None or self._inputs.layout != _describe_layout(inputs):
            self._inputs, self._remaining_backoff = _StaticInputs(inputs, self.device), 0
        elif self._guard is not None:
            # Back off exponentially, or a value that changes at each call is traced at each call.
            if self._replay_count >= _AMORTIZING_REPLAY_COUNT:
                self._backoff = 0
            self._remaining_backoff, self._backoff = self._backoff, 2 * self._backoff + 1
        self._guard = self._graph = self._result = None
        self._replay_count = 0
        arguments = self._inputs.fill_buffers(inputs)
        if self._remaining_backoff or not self._is_capturable:
            self._remaining_backoff = max(0, self._remaining_backoff - 1)
            return fn(*arguments)
        with record_calls() as calls:
            result = fn(*arguments)
        self._guard = CaptureGuard(self._reads, calls, self.device, force=self._force)
        self._is_capturable = self._guard.allows_capture
        return result

    def _capture_graph(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph, sync_debug_mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        pool: Any = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # Only this frees the memory of earlier graphs.
        with torch.cuda.stream(_get_capture_stream(self.device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            with torch.inference_mode(False):  # Generators keep the tensors that are created here.
                if self._generator is not None:
                    graph.register_generator_state(self._generator)
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                # A synchronization now raises in Python, before it invalidates the capture.
                torch.cuda.set_sync_debug_mode("error")
                return graph, call()
            finally:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
                self._finish_capture(graph, pool)

    def _finish_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, the allocator and the generators stay in capture mode.
            with contextlib.suppress(RuntimeError):
                release_capture_pool(self.device, pool)
            self._capture_graph(lambda: None)  # An empty capture resets the generators.
            raise


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _describe_layout(inputs: tuple[Any, ...]) -> tuple[optree.PyTreeSpec, list[Any]]:
    """Return the structure of `inputs`, and the shape, dtype and location of each leaf."""
    tree: Any = inputs
    leaves, structure = optree.tree_flatten(tree)
    return structure, [
        (leaf.shape, leaf.dtype, leaf.is_cpu) if isinstance(leaf, Tensor) else type(leaf)
        for leaf in leaves
    ]


class _StaticInputs:
    """A buffer at a fixed GPU address for each input. All host inputs arrive in one copy."""

    def __init__(self, inputs: tuple[Any, ...], device: torch.device) -> None:
        self.layout = _describe_layout(inputs)
        tensors = [torch.as_tensor(leaf) for leaf in list_leaves(inputs)]
        host_sizes = {
            index: -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            for index, tensor in enumerate(tensors)
            if tensor.is_cpu
        }
        self._host_block = torch.empty(sum(host_sizes.values()), dtype=torch.uint8)
        self._device_block = torch.empty_like(self._host_block, device=device)
        self._buffers: list[Any] = [None] * len(tensors)
        self._staging_buffers: dict[int, Tensor] = {}
        self._device_indices = [index for index in range(len(tensors)) if index not in host_sizes]
        for index in self._device_indices:
            self._buffers[index] = torch.empty_like(tensors[index])
        offset = 0
        for index, size in host_sizes.items():
            tensor = tensors[index]
            self._staging_buffers[index], self._buffers[index] = (
                block[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for block in (self._host_block, self._device_block)
            )
            offset += size
        self._arguments: Any = self.layout[0].unflatten(self._buffers)

    def fill_buffers(self, inputs: tuple[Any, ...]) -> Any:
        """Copy `inputs` into the buffers, and return those in the structure of `inputs`."""
        leaves = list_leaves(inputs)
        for index, staging_buffer in self._staging_buffers.items():
            staging_buffer.copy_(torch.as_tensor(leaves[index]))
        # The driver takes its own copy of unpinned memory before this returns.
        self._device_block.copy_(self._host_block, non_blocking=True)
        for index in self._device_indices:
            self._buffers[index].copy_(leaves[index])
        return self._arguments


def copy_matching_tensors(destination: Any, source: Any) -> bool:
    """Copy the tensors within `source` into those of `destination`, keeping their addresses.

    Returns:
        Whether they were copied. Nothing is, if the two differ in more than their tensors' values.
    """
    pairs: list[tuple[Tensor, Tensor]] = []
    if not _match_tensors(destination, source, pairs):
        return False
    groups = defaultdict(list)  # Each group takes one kernel.
    for old, new in pairs:
        groups[old.dtype, old.stride() == new.stride()].append((old, new))
    with torch.inference_mode():  # Both inference and normal tensors can be written in this mode.
        for group in groups.values():
            copy_tensors([old for old, _ in group], [new for _, new in group])
    return True


def _match_tensors(old: Any, new: Any, pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Return whether `old` and `new` differ only in tensor values, which are added to `pairs`."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, Tensor):
        if old.numel():
            pairs.append((old, new))
        return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    if isinstance(old, np.ndarray):
        return np.array_equal(old, new)
    if isinstance(old, dict):
        return _match_tensors([*old.items()], [*new.items()], pairs)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(
            _match_tensors(first, second, pairs) for first, second in zip(old, new, strict=True)
        )
    # Functions and classes have a `__name__`, and differ in more than their attributes.
    if hasattr(old, "__dict__") and not hasattr(old, "__name__"):
        names = (
            [field.name for field in fields(old)] if is_dataclass(old) else {*vars(old), *vars(new)}
        )
        return all(_match_tensors(vars(old).get(key), vars(new).get(key), pairs) for key in names)
    return (old == new) is True
