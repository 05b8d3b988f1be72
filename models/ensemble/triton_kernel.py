"""The Triton kernel that rolls out a tile of an ensemble's particles over the whole horizon.

A tile's states stay in registers, and its member's weights are streamed from the L2 cache.
`triton_rollout.py` lays out the arguments, and imports this module only where there is a GPU.
"""

import triton
import triton.language as tl


@triton.jit
def _apply_silu(x: tl.tensor, USE_BFLOAT16: tl.constexpr) -> tl.tensor:
    if USE_BFLOAT16:  # One instruction, whose error is about that of rounding to bfloat16.
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [x * 0.5], tl.float32, True, 1
        )
        x = (x * 0.5 * tanh + x * 0.5).to(tl.bfloat16)
    else:
        x *= tl.sigmoid(x)
    return x


@triton.jit
def _accumulate_product(x: tl.tensor, block: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    # Three TF32 products give the accuracy of float32.
    return tl.dot(x, tl.trans(block), accumulator, input_precision="tf32x3")


@triton.jit
def _load_bias(biases: tl.tensor, ROW_COUNT: tl.constexpr, UNIT_COUNT: tl.constexpr) -> tl.tensor:
    bias = tl.load(biases + tl.arange(0, UNIT_COUNT))
    return tl.broadcast_to(bias[None, :], (ROW_COUNT, UNIT_COUNT))


@triton.jit
def _evaluate_network(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tensor,
    member: tl.tensor,
    LAYER_COUNT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
) -> tl.tensor:
    """Evaluate the layers in pairs, `BLOCK_UNITS` of the hidden units between them at a time.

    That loop loads the next weights during the products, and skips the padding beyond `WIDTH`.
    """
    first, hidden_by_output, hidden_by_input, last = weights
    ROW_COUNT: tl.constexpr = x.shape[0]
    OUTPUT_COUNT: tl.constexpr = 2 * x.shape[1]
    USE_BFLOAT16: tl.constexpr = first.dtype == tl.bfloat16
    x, hidden_offset = x.to(first.dtype), member * (LAYER_COUNT - 2) * PADDED_WIDTH
    biases += member * ((LAYER_COUNT - 1) * PADDED_WIDTH + OUTPUT_COUNT)
    if LAYER_COUNT % 2:
        x = _accumulate_product(
            x, first.load([member * PADDED_WIDTH, 0]), _load_bias(biases, ROW_COUNT, PADDED_WIDTH)
        )
    for layer in tl.static_range(LAYER_COUNT % 2, LAYER_COUNT, 2):
        if layer > 0:
            x = _apply_silu(x, USE_BFLOAT16)
        accumulator = _load_bias(
            biases + (layer + 1) * PADDED_WIDTH,
            ROW_COUNT,
            PADDED_WIDTH if layer < LAYER_COUNT - 2 else OUTPUT_COUNT,
        )
        for unit in tl.range(0, WIDTH, BLOCK_UNITS):
            if layer > 0:
                incoming = hidden_by_output.load(
                    [hidden_offset + (layer - 1) * PADDED_WIDTH + unit, 0]
                )
            else:
                incoming = first.load([member * PADDED_WIDTH + unit, 0])
            if layer < LAYER_COUNT - 2:
                outgoing = hidden_by_input.load([hidden_offset + layer * PADDED_WIDTH, unit])
            else:
                outgoing = last.load([member * OUTPUT_COUNT, unit])
            bias = _load_bias(biases + layer * PADDED_WIDTH + unit, ROW_COUNT, BLOCK_UNITS)
            activations = _apply_silu(_accumulate_product(x, incoming, bias), USE_BFLOAT16)
            accumulator = _accumulate_product(activations, outgoing, accumulator)
        x = accumulator
    return x


@triton.jit(
    do_not_specialize=["horizon", "particle_count", "candidate_count", "batch_size", "group_size"]
)
def roll_out_tiles(
    trajectory: tl.tensor,
    initial_states: tl.tensor,
    actions: tl.tensor,
    noise: tl.tensor,
    member_indices: tl.tensor,
    state_indices: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor_descriptor,
    hidden_by_output: tl.tensor_descriptor,
    hidden_by_input: tl.tensor_descriptor,
    last: tl.tensor_descriptor,
    biases: tl.tensor,
    horizon: tl.int32,
    particle_count: tl.int32,
    candidate_count: tl.int32,
    batch_size: tl.int32,
    group_size: tl.int32,
    STATE_DIM: tl.constexpr,
    ACTION_DIM: tl.constexpr,
    ANGLE_COUNT: tl.constexpr,
    MEMBER_COUNT: tl.constexpr,
    STD_BOUNDS: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    LAYER_COUNT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    ROW_COUNT: tl.constexpr,
) -> None:
    """Fill `trajectory` [S + 2, H + 1, P x `batch_size`].

    Each `group_size` consecutive rows use the same member at a step.
    """
    FIRST_ANGLE_COLUMN: tl.constexpr = STATE_DIM + ACTION_DIM + 2
    tiles_per_group = tl.cdiv(group_size, ROW_COUNT)
    group = tl.program_id(0) // tiles_per_group
    group_row = (tl.program_id(0) % tiles_per_group * ROW_COUNT + tl.arange(0, ROW_COUNT))[:, None]
    row = group * group_size + tl.minimum(group_row, group_size - 1)
    particle, plan = row // batch_size, row % batch_size
    per_member = particle_count // MEMBER_COUNT

    column = tl.arange(0, COLUMN_COUNT)[None, :]
    state_index = tl.load(state_indices + column)
    is_state = state_index >= 0
    is_action = (column >= STATE_DIM + 2) & (column < FIRST_ANGLE_COLUMN)
    input_scale = tl.load(scales + column)
    input_offset = tl.load(scales + COLUMN_COUNT + column)
    target_scale = tl.load(scales + 2 * COLUMN_COUNT + column)
    target_mean = tl.load(scales + 3 * COLUMN_COUNT + column)

    step_stride = particle_count.to(tl.int64) * batch_size
    output_offset = column * (horizon + 1) * step_stride + row
    is_output = (column < STATE_DIM + 2) & (group_row < group_size)
    action_offset = plan * ACTION_DIM + column - STATE_DIM - 2
    noise_offset = (particle // per_member * STATE_DIM + state_index) * per_member
    noise_offset += particle % per_member
    environment = plan // candidate_count
    state = tl.load(initial_states + environment * STATE_DIM + state_index, is_state, 0.0)
    tl.store(trajectory + output_offset, state, is_output)

    for t in tl.range(horizon, num_stages=1, disable_licm=True):
        action = tl.load(actions + t * batch_size * ACTION_DIM + action_offset, is_action, 0.0)
        features = state + action
        member = (
            group
            if member_indices is None
            else tl.load(member_indices + t * particle_count + group)
        )
        if ANGLE_COUNT:
            is_sine = column < FIRST_ANGLE_COLUMN + ANGLE_COUNT
            encoded = tl.where(is_sine, tl.sin(features), tl.cos(features))
            features = tl.where(column < FIRST_ANGLE_COLUMN, features, encoded)
        inputs = features * input_scale + input_offset
        weights = (first, hidden_by_output, hidden_by_input, last)
        outputs = _evaluate_network(
            inputs, weights, biases, member, LAYER_COUNT, PADDED_WIDTH, WIDTH, BLOCK_UNITS
        )
        delta, std_logit = tl.split(tl.reshape(outputs, (ROW_COUNT, COLUMN_COUNT, 2)))
        if noise is not None:
            sample = tl.load(noise + t * particle_count * STATE_DIM + noise_offset, is_state, 0.0)
            delta += (tl.sigmoid(std_logit) * STD_BOUNDS[1] + STD_BOUNDS[0]) * sample
        next_state = state + target_mean + delta * target_scale
        tl.store(trajectory + output_offset + (t + 1) * step_stride, next_state, is_output)
        state = tl.where(is_state, next_state, 0.0)
