"""An ensemble's network with its weights packed for the fastest inference on this machine."""

from typing import Any

import torch
from torch import Tensor

from mbrl.models.common.mlp import EnsembleMLP, apply_layers
from mbrl.models.common.precision import has_native_bfloat16

_MIN_FUSED_OPERATIONS = 5_000_000
"""The multiply-adds in one member's widest layer from which oneDNN amortizes its call overhead."""
_PACKING_COST_IN_ROWS = 100
"""Unfused products repack their weights in every call, which costs as much as this many rows."""
_MIN_BFLOAT16_OPERATIONS = 1_000_000
"""The multiply-adds in one layer of all members from which bfloat16 amortizes its call overhead."""
_CHUNK_BYTES = 3 << 20
"""The size of one layer's activations for a chunk of rows, which stays in the cache."""


class PackedNetwork:
    """An `EnsembleMLP` for inference, with float32 inputs and outputs.

    Args:
        network: the network, on the device where it will run.
        dtype: the dtype of the matrix products that are large enough to be faster in it.
        gradients: whether the caller differentiates with respect to the inputs.
    """

    def __init__(
        self, network: EnsembleMLP, dtype: torch.dtype, *, gradients: bool = False
    ) -> None:
        self.dtype = dtype
        # The memory layout matches `apply_layers`, which transposes all weights but the last.
        self.weights = [weight.detach().mT.contiguous().mT for weight in network.weights]
        self.weights[-1] = self.weights[-1].contiguous()
        self.biases = [bias.detach() for bias in network.biases]
        self._cast_layers = [
            (weight.to(dtype), bias.to(dtype))
            for weight, bias in zip(self.weights, self.biases, strict=True)
        ]
        self.max_layer_size = max(weight[0].numel() for weight in self.weights)
        device = self.weights[0].device
        self.can_fuse = (
            device.type == "cpu"
            and torch.backends.mkldnn.is_available()
            and not gradients  # oneDNN's fused layers silently return no gradients.
            and (dtype == torch.float32 or has_native_bfloat16(device))
        )
        padding, stride, dilation, group_count = [0, 0], [1, 1], [1, 1], len(self.weights[0])
        self._geometry = (padding, stride, dilation, group_count)
        self._fused_layers: list[tuple[Tensor, Tensor]] = []
        self._packed_row_count = 0

    def __getstate__(self) -> dict[str, Any]:
        """Leave out oneDNN's opaque weights. A copy packs its own, for the same number of rows."""
        return vars(self) | {"_fused_layers": []}

    def should_fuse(self, row_count: int) -> bool:
        """Return whether `row_count` rows for each member run through oneDNN's fused layers."""
        operation_count = (row_count + _PACKING_COST_IN_ROWS) * self.max_layer_size
        return self.can_fuse and operation_count >= _MIN_FUSED_OPERATIONS

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [M, input_dim, R] to outputs [M, output_dim, R]."""
        if self.should_fuse(inputs.shape[2]) and not torch.compiler.is_compiling():
            return self._apply_fused_layers(inputs)
        weights, biases = [*self.weights], [*self.biases]
        for index, (weight, bias) in enumerate(self._cast_layers):
            if weight.numel() * inputs.shape[2] >= _MIN_BFLOAT16_OPERATIONS:
                weights[index], biases[index] = weight, bias
        return apply_layers(weights, biases, inputs)

    def _apply_fused_layers(self, inputs: Tensor) -> Tensor:
        """Run each layer of all members as one grouped 1x1 convolution with its bias and SiLU.

        oneDNN runs that a third faster than the equivalent linear layers.
        """
        member_count, input_dim, row_count = inputs.shape
        row_bytes = max(bias.nbytes for _, bias in self._cast_layers)
        chunk_count = -(-row_count * row_bytes // _CHUNK_BYTES)
        if not self._fused_layers:
            self._packed_row_count = self._packed_row_count or -(-row_count // chunk_count)
            self._fused_layers = self._pack_layers(self._packed_row_count)
        rows = inputs.new_empty(row_count, member_count, input_dim, dtype=self.dtype)
        rows = rows.copy_(inputs.permute(2, 0, 1)).flatten(1)
        outputs = inputs.new_empty(self.biases[-1].numel(), row_count)
        chunks = zip(rows.chunk(chunk_count), outputs.chunk(chunk_count, 1), strict=True)
        for input_chunk, output_chunk in chunks:
            hidden = input_chunk[None, :, None].permute(0, 3, 1, 2)
            for layer in self._fused_layers:
                activation = "none" if layer is self._fused_layers[-1] else "swish"
                hidden = torch.ops.mkldnn._convolution_pointwise.default(
                    hidden, *layer, *self._geometry, activation, [], ""
                )
            output_chunk.copy_(hidden[0, :, :, 0])
        return outputs.view(member_count, -1, row_count)

    def _pack_layers(self, row_count: int) -> list[tuple[Tensor, Tensor]]:
        def pack_weight(weight: Tensor) -> Tensor:
            member_count, _, fan_in = weight.shape
            input_shape = [1, member_count * fan_in, row_count, 1]
            return torch.ops.mkldnn._reorder_convolution_weight(
                weight.reshape(-1, fan_in, 1, 1), *self._geometry, input_shape
            )

        return [(pack_weight(weight), bias.flatten()) for weight, bias in self._cast_layers]
