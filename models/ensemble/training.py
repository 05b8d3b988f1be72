"""The batched updates of all members of an ensemble, and their errors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.nn.utils import parameters_to_vector
from torch.optim.adamw import adamw

from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.common.optimization import iterate_learning_rates
from mbrl.models.common.precision import BFLOAT16_TOLERANCE
from mbrl.models.ensemble.manual_backward import LossGradient, split_parameters
from mbrl.models.ensemble.regression_data import InputWindows
from mbrl.runtime.cuda_graph import CudaGraphRunner

_MIN_BFLOAT16_OPERATIONS = 4_000_000
"""The multiply-adds in the widest layer of all members from which bfloat16 amortizes its casts."""
_PREFETCH_ELEMENT_COUNT = 2**18
_MAX_EVALUATION_ROWS = 1024
_ADAM_OPTIONS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class UpdateSettings(NamedTuple):
    """The optimizer's settings in one call of `train_members`."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    dtype: torch.dtype = torch.float32
    """The dtype of the matrix products. The weights and their updates are always float32."""


def is_faster_in_bfloat16(network: EnsembleMLP, batch_size: int) -> bool:
    """Return whether native bfloat16 would speed up the updates of `network`."""
    max_layer_size = max(weight.numel() for weight in network.weights)
    return network.weights[0].is_cpu and max_layer_size * batch_size >= _MIN_BFLOAT16_OPERATIONS


def train_members(
    network: EnsembleMLP,
    inputs: Tensor | InputWindows,
    targets: Tensor,
    settings: UpdateSettings,
    rng: np.random.Generator,
) -> None:
    """Update each member of `network` with a new AdamW, on its own bootstrap sample of the rows.

    Args:
        inputs, targets: [N, I] and [N, S + 2], from `RegressionData.normalize_rows`. A target
            that is NaN has no gradient.
        rng: the generator of the bootstrap samples and the batches.
    """
    steps, batch_size, peak_learning_rate, weight_decay, dtype = settings
    options: dict[str, Any] = {"weight_decay": weight_decay, "fused": True, **_ADAM_OPTIONS}
    member_count = len(network.weights[0])
    with torch.inference_mode(), torch.autocast(targets.device.type, enabled=False):
        parameters = parameters_to_vector(network.parameters())
        compute_gradient = LossGradient(
            network,
            dtype,
            has_terminations=bool(targets[:, -1].any()),
            has_missing_targets=bool(targets.isnan().any()),
        )
        batches = _iterate_batches(inputs, targets, dtype, member_count, batch_size, rng)
        first_moment, second_moment = torch.zeros_like(parameters), torch.zeros_like(parameters)
        adam_state: Any = ([first_moment], [second_moment], [], [parameters.new_zeros(())])
        runner = CudaGraphRunner(parameters.device)

        def update_parameters(learning_rate: Any, *batch: Tensor) -> None:
            gradient = compute_gradient(parameters, *batch)
            adamw([parameters], [gradient], *adam_state, lr=learning_rate, **options)

        learning_rates = iterate_learning_rates(peak_learning_rate, steps)
        for learning_rate, batch in zip(learning_rates, batches, strict=False):
            runner(update_parameters, learning_rate, *batch)
        fitted_values = split_parameters(parameters, network)
        for parameter, value in zip(network.parameters(), fitted_values, strict=True):
            parameter.copy_(value)


def _iterate_batches(
    inputs: Tensor | InputWindows,
    targets: Tensor,
    dtype: torch.dtype,
    member_count: int,
    batch_size: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, ...]]:
    """Yield inputs and targets [M, features, B] endlessly, gathered for many updates at once."""
    inputs = inputs.to(dtype) if isinstance(inputs, Tensor) else inputs
    row_count, column_count = len(inputs), inputs.shape[1] + targets.shape[1]
    bootstrap_indices = rng.integers(row_count, size=(member_count, row_count))
    member_indices = np.arange(member_count)[:, None]
    prefetch_count = max(1, _PREFETCH_ELEMENT_COUNT // (member_count * batch_size * column_count))
    shape = (prefetch_count, member_count, batch_size)
    while True:
        sampled_indices = bootstrap_indices[member_indices, rng.integers(row_count, size=shape)]
        indices = torch.from_numpy(sampled_indices.ravel()).to(targets.device)
        rows = inputs.index_select(0, indices) if isinstance(inputs, Tensor) else inputs[indices]
        tables = (rows.to(dtype), targets.index_select(0, indices))
        yield from zip(
            *(table.reshape(*shape, -1).mT.contiguous() for table in tables), strict=True
        )


@torch.no_grad()
def measure_errors(
    network: EnsembleMLP,
    inputs: Tensor | InputWindows,
    targets: Tensor,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Measure the members' mean squared error [S + 1] for each target, on evenly spaced rows.

    Args:
        inputs, targets: [N, I] and [N, S + 2], from `RegressionData.normalize_rows`.
        dtype: all values are rounded to it and sums stay float32, as in a processor that has it.
    """

    def round_to_dtype(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).float()

    stride = -(-len(inputs) // _MAX_EVALUATION_ROWS)
    outputs, targets = inputs[::stride].T, targets[::stride, :-1]
    for index, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        outputs = round_to_dtype(silu(outputs) if index else outputs)
        outputs = round_to_dtype(round_to_dtype(weight) @ outputs + round_to_dtype(bias))
    is_known = ~targets.T.isnan()
    squared_errors = (outputs[:, : targets.shape[1]] - targets.T).square().where(is_known, 0.0)
    return squared_errors.mean((0, 2)) / is_known.float().mean(1).clamp(min=1e-9)


def validate_network(
    network: EnsembleMLP, inputs: Tensor | InputWindows, targets: Tensor, is_varying: Tensor
) -> tuple[Tensor, bool]:
    """Measure the errors of `network`, and whether bfloat16 keeps them within the tolerance.

    Args:
        inputs, targets: as for `measure_errors`.
        is_varying: a mask [S + 1] of the targets that are not constant. Only those are compared.

    Returns:
        The float32 errors [S + 1], and whether bfloat16 is accurate enough.
    """
    errors = measure_errors(network, inputs, targets)
    bfloat16_errors = measure_errors(network, inputs, targets, torch.bfloat16)
    return errors, bool((bfloat16_errors <= BFLOAT16_TOLERANCE * errors)[is_varying].all())
