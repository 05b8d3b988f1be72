"""The choice between float32 and float64 for the observations that a model receives."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mbrl.inputs import count_rows
from mbrl.model import Model
from mbrl.resolution import (
    LARGE_OFFSET,
    MIN_OFFSET,
    find_lost_changes,
    needs_float64,
    require_float32_resolution,
)
from mbrl.runtime.pytree import cast_floats, list_leaves, map_tensors
from mbrl.runtime.seeding import fork_global_rng
from mbrl.spaces import Observation

_PROBE_STEP_COUNT = 8
_PERTURBATION = 2.0**-40
"""A relative change that float64 keeps and float32 drops."""


def select_state_dtype(
    model: Model,
    observation: Observation,
    actions: Tensor,
    *,
    context: Mapping[str, Any] | None = None,
    is_needed: bool | None = None,
) -> torch.dtype:
    """Return `model.state_dtype` or, if that is None, the dtype that suits `observation`.

    The result is float32, with no call of `model`, unless `observation` has an offset or `model`
    has float64 tensors. One short rollout then shows whether float64 is needed and supported.

    Args:
        model: a tuned model.
        observation: [E, ...], with its vector in float64.
        actions: N valid actions [N, A] on the model's device, such as the two bounds.
        context: the float64 values [E, ...] that the model reads, if any.
        is_needed: whether the steps need float64, if recorded ones show that.

    Raises:
        InputError: if `model` computes only in float32, which loses the steps of a feature.
    """
    if model.state_dtype is not None:
        return model.state_dtype
    if model.follows_environment:
        return torch.float32
    has_float64_tensors = _has_float64_tensors(model)
    if is_needed is False and not has_float64_tensors:
        return torch.float32
    vectors = [part for part in list_leaves(observation) if part.is_floating_point()]
    magnitude = max((part.abs().max().item() for part in vectors), default=0.0)
    has_large_offset = magnitude >= LARGE_OFFSET
    prefer_float64 = is_needed or has_large_offset or has_float64_tensors
    if not prefer_float64 and magnitude < MIN_OFFSET:
        return torch.float32

    observation, context = map_tensors(lambda x: x.to(actions.device), (observation, context))
    float32_inputs: tuple[Observation, Any] = cast_floats((observation, context), torch.float32)
    perturbed = map_tensors(_perturb_floats, observation)
    if (states := _roll_out_actions(model, perturbed, context, actions)) is None:
        states = _roll_out_actions(model, *float32_inputs, actions)
        if states is None:  # It may need a goal or a context. Any other error recurs in the caller.
            return torch.float64 if has_large_offset else torch.float32
    elif model.is_latent:
        return torch.float64 if prefer_float64 else torch.float32
    elif not magnitude or not np.array_equal(states[1:], states[1:].astype(np.float32)):
        step_sizes = np.abs(np.diff(states, axis=0)).mean((0, 1))
        is_unresolved = needs_float64(np.abs(states).max((0, 1)), step_sizes)
        return torch.float64 if prefer_float64 or is_unresolved else torch.float32
    if not model.is_latent:
        _check_float32_steps(model, *float32_inputs, actions, states)
    return torch.float32


def _check_float32_steps(
    model: Model, observation: Observation, context: Any, actions: Tensor, states: Any
) -> None:
    """Refuse or warn about a float32 `model` that rounds away steps of its `states` [H + 1, B, S].

    A feature that does not change may be a constant. A rollout without its offset shows that.
    """
    magnitudes = np.abs(states).max((0, 1))
    is_lost = find_lost_changes(magnitudes, np.ptp(states, axis=0).max(0))
    if is_lost.any() and isinstance(observation, Tensor) and observation.shape[1:] == is_lost.shape:
        centred = observation.masked_fill(torch.from_numpy(is_lost).to(observation.device), 0)
        if (centred_states := _roll_out_actions(model, centred, context, actions)) is not None:
            ranges = np.ptp(centred_states, axis=0).max(0)
            states = np.where(ranges == 0, 0, states)
            is_lost &= (ranges > 0) & find_lost_changes(magnitudes, ranges)
            if (indices := np.flatnonzero(is_lost & (magnitudes < LARGE_OFFSET))).size:
                warnings.warn(
                    f"Feature {indices[0]} is about {magnitudes[indices[0]]:.3g}, where float32 "
                    f"loses its steps of {ranges[indices[0]] / _PROBE_STEP_COUNT:.2g}, but "
                    f"{model.name} computes in float32. Convert its weights with .double(), or "
                    "subtract the offset.",
                    stacklevel=2,
                )
    require_float32_resolution(model.name, states, ignore_constants=False)


def make_probe_parameters(action_dim: int, device: torch.device) -> Tensor:
    """Return planner parameters [4, A] at corners of [-1, 1], as actions for the probe rollout."""
    signs = torch.ones(2, action_dim, dtype=torch.float32, device=device)
    signs[1, ::2] = -1
    return torch.cat([signs, -signs])


def _perturb_floats(tensor: Tensor) -> Tensor:
    return tensor.double() * (1 + _PERTURBATION) if tensor.is_floating_point() else tensor


def _has_float64_tensors(model: Model) -> bool:
    """Return whether the weights or attributes of `model` are float64, or new tensors would be."""
    values = [*vars(model).values()]
    if isinstance(model, nn.Module):
        values += [*model.parameters(), *model.buffers()]
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    return torch.float64 in {*dtypes, torch.get_default_dtype()}


def _roll_out_actions(model: Model, observation: Observation, context: Any, actions: Tensor) -> Any:
    """Return the states [H + 1, B, S] while each of `actions` is held, or None after an error."""
    plans = actions.expand(_PROBE_STEP_COUNT, count_rows(observation), -1, -1).contiguous()
    try:
        with torch.no_grad(), fork_global_rng(0, actions.device):
            noise = model.draw(len(plans), torch.Generator(actions.device).manual_seed(0))
            state = model.start(observation)
            state = model.apply_context(state, context) if context else state
            states = model.rollout(state, plans, noise).observations
    except Exception:  # Users' code reports a dtype that it does not support in many ways.
        return None
    return states[:, 0].flatten(1, 2).flatten(2).double().numpy(force=True)


class AdaptiveDtypeModule(nn.Module):
    """A module with buffers in the units of the state, which are float64 only if the data needs it.

    Attributes:
        adaptive_buffers: the names of those buffers. Loading gives them the stored dtype.
    """

    adaptive_buffers: tuple[str, ...] = ()

    def assign_buffer(self, name: str, values: Tensor) -> None:
        """Copy `values` into the buffer `name`, which takes their dtype."""
        self._cast_buffer(name, values.dtype)
        self.get_buffer(name).copy_(values)

    def apply_stored_dtypes(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        """Give each of `adaptive_buffers` the dtype that it has in `weights`, under `prefix`."""
        for name in self.adaptive_buffers:
            stored = weights.get(prefix + name)
            if stored is not None and stored.dtype in (torch.float32, torch.float64):
                self._cast_buffer(name, stored.dtype)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self.apply_stored_dtypes(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _cast_buffer(self, name: str, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            setattr(self, name, self.get_buffer(name).to(dtype))


def apply_stored_dtypes(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give the adaptive buffers within `module` the dtypes that they have in `weights`."""
    for path, submodule in module.named_modules():
        if isinstance(submodule, AdaptiveDtypeModule):
            submodule.apply_stored_dtypes(weights, f"{path}." if path else "")
