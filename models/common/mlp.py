"""Multilayer perceptrons: a single one, and M ensemble members that run as one batch.

An ensemble's inputs and outputs are [M, features, rows]. With the rows innermost, elementwise
operations on states with few features are vectorized. Hidden activations have the units innermost,
which makes the matrix products faster.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from mbrl.runtime.seeding import fork_global_rng
from mbrl.validation import MAX_ELEMENT_COUNT, require_size


def apply_layers(weights: Sequence[Tensor], biases: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Run M SiLU networks with one batched product per layer, in the dtype of that layer's weights.

    Args:
        weights: [M, fan_out, fan_in] for each layer.
        biases: [M, fan_out, 1] for each layer.
        inputs: [M, input_dim, R].

    Returns:
        The outputs [M, output_dim, R], in the dtype of `inputs`.
    """
    hidden = inputs.mT
    for weight, bias in zip(weights[:-1], biases, strict=False):
        hidden = _apply_affine(bias.mT, hidden.to(weight.dtype), weight.mT)
        hidden = silu(hidden, inplace=not torch.is_grad_enabled())
    return _apply_affine(biases[-1], weights[-1], hidden.to(weights[-1].dtype).mT).to(inputs.dtype)


def _apply_affine(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    # `baddbmm` first copies the bias to its output. The compiler fuses a separate sum with SiLU.
    if torch.compiler.is_compiling():
        return torch.bmm(left, right) + bias
    return torch.baddbmm(bias, left, right)


class EnsembleMLP(nn.Module):
    """M independent SiLU networks with the same architecture.

    Args:
        member_count: the number of networks M.
        sizes: the width of each layer, from the input to the output.
        generator: the generator of the initial weights.
    """

    def __init__(self, member_count: int, sizes: Sequence[int], generator: torch.Generator) -> None:
        super().__init__()
        weight_count = sum(fan_in * fan_out for fan_in, fan_out in itertools.pairwise(sizes))
        require_size(
            "The network", MAX_ELEMENT_COUNT, members=member_count, weights_each=weight_count
        )
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise(sizes):
            shape = (member_count, fan_out, fan_in)
            weight = torch.randn(shape, generator=generator, dtype=torch.float32) / fan_in**0.5
            self.weights.append(nn.Parameter(weight))
            self.biases.append(nn.Parameter(weight.new_zeros(member_count, fan_out, 1)))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [M, input_dim, R] to outputs [M, output_dim, R]."""
        return apply_layers(list(self.weights), list(self.biases), inputs)


def build_mlp(sizes: Sequence[int], seed: int, *, normalized: bool = False) -> nn.Sequential:
    """Build one SiLU network over the last axis, whose initial outputs are close to 0.

    Args:
        sizes: the width of each layer, from the input to the output.
        seed: the seed of the initial weights.
        normalized: whether a `LayerNorm` precedes each activation.

    Returns:
        The network, which maps [..., sizes[0]] to [..., sizes[-1]].
    """
    layers: list[nn.Module] = []
    with fork_global_rng(seed):  # `nn.Linear` samples its weights from the global generator.
        for fan_in, fan_out in itertools.pairwise(sizes[:-1]):
            normalization = [nn.LayerNorm(fan_out, dtype=torch.float32)] if normalized else []
            layers += [nn.Linear(fan_in, fan_out, dtype=torch.float32), *normalization, nn.SiLU()]
        output_layer = nn.Linear(sizes[-2], sizes[-1], dtype=torch.float32)
    with torch.no_grad():
        output_layer.weight.mul_(0.1)
        output_layer.bias.zero_()
    return nn.Sequential(*layers, output_layer)
