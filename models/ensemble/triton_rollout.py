"""An ensemble's whole rollout as one GPU kernel: when it applies, its weight layout and its launch.

A tile has a column for each state feature, the reward, the termination logit, each action
dimension, and each angle's sine and cosine. The last two kinds hold the angle itself between
steps. The first and last layers are rearranged to read and write those columns, so the kernel
never moves a column.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mbrl.models.common.losses import MAX_STD, MIN_STD
from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.ensemble.features import FeatureTransform

_MAX_WIDTH, _MAX_COLUMN_COUNT = 256, 128
"""Beyond these, a tile does not fit in the registers."""


class _LaunchConfig(NamedTuple):
    tile_row_count: int
    block_units: int
    warp_count: int
    stage_count: int


def _round_up_block_size(size: int) -> int:
    """Round up to a power of 2, as Triton's blocks require, and to the 16 that its products do."""
    return max(16, 1 << (size - 1).bit_length())


def _select_launch_config(
    row_count: int, width: int, column_count: int, use_bfloat16: bool, device: torch.device
) -> _LaunchConfig:
    """Select small tiles to occupy all multiprocessors, or large ones to load the weights less."""
    if not use_bfloat16:
        return _LaunchConfig(16, min(width, 32), 4, 2)
    multiprocessor_count = torch.cuda.get_device_properties(device).multi_processor_count
    if row_count <= 16 * multiprocessor_count or column_count > 64:
        return _LaunchConfig(16, min(width, 64), 4, 3)
    return _LaunchConfig(64, min(width, 32), 4, 3)


def supports_triton_rollout(
    network: EnsembleMLP, transform: FeatureTransform, device: torch.device
) -> bool:
    """Return whether the kernel can run `network` on `device`."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) == (9, 0)  # The tiles are sized for Hopper.
        and len(network.weights) > 1
        and not transform.memory_length
        and transform.input_offset.dtype == torch.float32
        and transform.input_dim + 2 <= _MAX_COLUMN_COUNT
        and all(weight.shape[2] <= _MAX_WIDTH for weight in network.weights)
        and _has_triton()
    )


@functools.cache
def _has_triton() -> bool:
    try:
        import triton

        return bool(triton.runtime.driver.active.get_current_target())
    except Exception:  # Triton is not available on Windows, and needs a C compiler.
        return False


def _gather_columns(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Gather `values` at `indices` along `axis`, with zeros where the index is -1."""
    return pad(values.movedim(axis, -1), (0, 1))[..., indices].movedim(-1, axis)


class TiledNetwork:
    """An ensemble's weights and normalization in the kernel's layout.

    Args:
        network, transform: the ensemble's, on a GPU.
        dtype: the precision of the matrix products.
    """

    def __init__(
        self, network: EnsembleMLP, transform: FeatureTransform, dtype: torch.dtype
    ) -> None:
        state_dim, angles = transform.observation_dim, transform.angles.tolist()
        column_count = _round_up_block_size(transform.input_dim + 2)
        self.angle_count = len(angles)
        self.width = max(weight.shape[1] for weight in [*network.weights][:-1])

        def pad_indices(indices: list[int]) -> Tensor:
            return torch.tensor(indices + [-1] * (column_count - len(indices))).to(transform.angles)

        # Each column's index among the states, inputs, outputs and targets; -1 where it has none.
        trailing = [-1] * transform.action_dim + 2 * angles
        state_indices = pad_indices([*range(state_dim), -1, -1, *trailing])
        input_indices = pad_indices(
            [*range(state_dim), -1, -1, *range(state_dim, transform.input_dim)]
        )
        mean_indices = pad_indices([*range(state_dim + 1), 2 * state_dim + 2, *trailing])
        std_indices = (state_indices + state_dim + 1).where(state_indices >= 0, -1)
        output_indices = torch.stack([mean_indices, std_indices], dim=1).flatten()
        target_indices = pad_indices([*range(state_dim + 1), -1, *trailing])
        self.state_indices = state_indices.int()
        self.scales = torch.stack(
            [
                _gather_columns(transform.input_scale.flatten(), input_indices),
                _gather_columns(transform.input_offset.flatten(), input_indices),
                _gather_columns(transform.target_scale.flatten(), target_indices),
                _gather_columns(transform.target_mean.flatten(), target_indices),
            ]
        )
        self.scales[2, state_dim + 1] = 1  # The termination logit is not normalized.

        weights = [weight.detach() for weight in network.weights]
        biases = [bias.detach()[:, :, 0] for bias in network.biases]
        weights[0] = _gather_columns(weights[0], input_indices, 2)
        weights[-1] = _gather_columns(weights[-1], output_indices, 1)
        biases[-1] = _gather_columns(biases[-1], output_indices, 1)
        padded_width, self.layer_count = _round_up_block_size(self.width), len(weights)
        for layer, weight in enumerate(weights[:-1]):
            input_padding = padded_width - weight.shape[2] if layer else 0
            output_padding = padded_width - weight.shape[1]
            weights[layer] = pad(weight, (0, input_padding, 0, output_padding))
            biases[layer] = pad(biases[layer], (0, output_padding))
        last = pad(weights[-1], (0, padded_width - weights[-1].shape[2]))
        # With only two layers, the kernel reads no hidden weights, and `last` is a placeholder.
        hidden = torch.cat(weights[1:-1] or [last], dim=1)
        self.weights = [x.flatten(0, 1).to(dtype).contiguous() for x in (weights[0], hidden, last)]
        self.biases = torch.cat(biases, dim=1).contiguous()

    def __call__(
        self,
        initial_states: Tensor,
        actions: Tensor,
        particle_count: int,
        noise: Tensor | None,
        member_indices: Tensor | None,
    ) -> Tensor:
        """Roll out all plans.

        Args:
            initial_states: [E, S].
            actions: [H, E, N, A].
            particle_count: P.
            noise: [H, M, S, P / M], standard normal, for M members.
            member_indices: [H, P], each particle's member at each step. By default it is fixed.

        Returns:
            [H + 1, P, E, N, S + 2]: each state, and the reward and termination logit of the step
            that led to it.
        """
        inputs = (initial_states, actions, noise, member_indices)
        trajectory = _run_kernel(
            *(None if tensor is None else tensor.contiguous() for tensor in inputs),
            *(self.state_indices, self.scales, self.weights, self.biases),
            *(self.angle_count, self.layer_count, self.width, particle_count),
        )
        return trajectory.movedim(0, -1)


def _allocate_trajectory(initial_states: Tensor, actions: Tensor, particle_count: int) -> Tensor:
    horizon, environment_count, candidate_count, _ = actions.shape
    return initial_states.new_empty(
        initial_states.shape[1] + 2, horizon + 1, particle_count, environment_count, candidate_count
    )


@torch.library.custom_op("mbrl::roll_out_tiles", mutates_args=())
def _run_kernel(
    initial_states: Tensor,
    actions: Tensor,
    noise: Tensor | None,
    member_indices: Tensor | None,
    state_indices: Tensor,
    scales: Tensor,
    weights: list[Tensor],
    biases: Tensor,
    angle_count: int,
    layer_count: int,
    width: int,
    particle_count: int,
) -> Tensor:
    """Launch the kernel. As a custom operator, it is opaque to `torch.compile`."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    from mbrl.models.ensemble.triton_kernel import roll_out_tiles

    trajectory = _allocate_trajectory(initial_states, actions, particle_count)
    horizon, environment_count, candidate_count, action_dim = actions.shape
    first, hidden, last = weights
    member_count, batch_size = len(biases), environment_count * candidate_count
    column_count, padded_width = first.shape[1], last.shape[1]
    row_count = particle_count * batch_size
    group_count = member_count if member_indices is None else particle_count
    group_size = row_count // group_count
    tile_row_count, block_units, warp_count, stage_count = _select_launch_config(
        row_count, padded_width, column_count, first.dtype == torch.bfloat16, actions.device
    )
    first_block_units = padded_width if layer_count % 2 else block_units
    descriptors = (
        TensorDescriptor.from_tensor(first, [first_block_units, column_count]),
        TensorDescriptor.from_tensor(hidden, [block_units, padded_width]),
        TensorDescriptor.from_tensor(hidden, [padded_width, block_units]),
        TensorDescriptor.from_tensor(last, [2 * column_count, block_units]),
    )
    with torch.cuda.device_of(initial_states):
        roll_out_tiles[group_count * -(-group_size // tile_row_count),](
            *(trajectory, initial_states, actions, noise, member_indices),
            *(state_indices, scales, *descriptors, biases),
            *(horizon, particle_count, candidate_count, batch_size, group_size),
            STATE_DIM=initial_states.shape[1],
            ACTION_DIM=action_dim,
            ANGLE_COUNT=angle_count,
            MEMBER_COUNT=member_count,
            STD_BOUNDS=(MIN_STD, MAX_STD),
            COLUMN_COUNT=column_count,
            LAYER_COUNT=layer_count,
            PADDED_WIDTH=padded_width,
            WIDTH=width,
            BLOCK_UNITS=block_units,
            ROW_COUNT=tile_row_count,
            num_warps=warp_count,
            num_stages=stage_count,
            enable_fp_fusion=True,
        )
    return trajectory


_run_kernel.register_fake(
    lambda initial_states, actions, *others: _allocate_trajectory(
        initial_states, actions, particle_count=others[-1]
    )
)
