"""Models that wrap a user's function or module."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, State, Step
from mbrl.runtime.pytree import list_leaves, map_tensors
from mbrl.runtime.user_function import UserFunction
from mbrl.validation import require_count


class UserCodeModel(Model, nn.Module):
    """A model that calls a user's function.

    Attributes:
        fn: the function.
        owner: the function itself, or the object of a bound method. If it is a module, its
            weights are this model's.
    """

    def __init__(self, fn: UserFunction) -> None:
        nn.Module.__init__(self)
        self.fn = fn
        if fn.numpy:
            self.state_dtype = torch.float64
        self.owner = getattr(fn.fn, "__self__", fn.fn)

    @property
    def name(self) -> str:
        return self.fn.name

    @property
    def reads_context(self) -> bool:
        return self.fn.reads_context

    def gains_from_compiling(self, plans: int) -> bool:
        return not self.fn.numpy


class FunctionModel(UserCodeModel):
    """Predicts with a user's dynamics function, in the task's units.

    Args:
        fn: `fn(state [B, S], action [B, A]) -> next_state [B, S]`. With a parameter named
            `context`, it also receives the values of `MPC.act(..., context=)` as a dict of
            tensors [B, ...].
        numpy: whether `fn` takes and returns NumPy arrays. States are then float64.
        noise_dim: if above 0, `fn` takes a third argument: standard normal noise [B, noise_dim].
        particles: the number of trajectories for each plan; by default 20 with noise, else 1.
    """

    # The state is the observation or, after `apply_context`, the pair (observation, context).

    def __init__(
        self,
        fn: Callable[..., Any],
        numpy: bool = False,
        *,
        noise_dim: int = 0,
        particles: int | None = None,
    ) -> None:
        super().__init__(UserFunction("dynamics function", fn, numpy))
        self.noise_dim = noise_dim
        self.particles = (20 if noise_dim else 1) if particles is None else particles
        require_count(particles=self.particles)
        require_count(0, noise_dim=noise_dim)

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        observation = self.observation(state)
        return (observation, dict(context)) if self.fn.reads_context and context else observation

    def features(self, state: State) -> Tensor:
        return super().features(self.observation(state))

    def _has_own_features(self, state: State) -> bool:
        is_overridden = type(self).features is not FunctionModel.features
        return is_overridden or self.is_latent or not isinstance(state, Tensor)

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        observation, context = (state, None) if isinstance(state, Tensor) else state
        inputs = (observation, action) if noise is None else (observation, action, noise)
        prediction = self.fn(observation.shape, *inputs, context=context)
        return Step(prediction if context is None else (prediction, context), prediction)


class RecurrentModel(UserCodeModel):
    """Predicts with a user's function that has a hidden state.

    The controller updates the hidden state with each real step, copies it for the candidate
    plans, and resets it with the episode.

    Args:
        step: `step(observation [B, S], action [B, A], hidden) -> (next_observation, hidden)`.
            With a further parameter named `context`, it also receives the values of
            `MPC.act(..., context=)` as a dict of tensors [B, ...].
        initial_state: `hidden` at the start of an episode. It is a tensor or a tuple of tensors,
            with no batch axis or one of length 1, or a function from a batch size to such a batch.
        particles: the number of trajectories for each plan.
    """

    # The state is (observation, hidden) or, after `apply_context`, (observation, hidden, context).

    def __init__(self, step: Callable[..., Any], initial_state: Any, *, particles: int = 1) -> None:
        super().__init__(UserFunction("step function", step, input_count=3))
        require_count(particles=particles)
        self.particles, self.initial_state = particles, initial_state
        self._initial_state_fn = None
        if callable(initial_state):
            self._initial_state_fn = UserFunction("initial_state function", initial_state)
        elif not all(map(torch.is_tensor, list_leaves(initial_state))):
            raise InputError(f"initial_state must be made of tensors, not {initial_state!r}.")

    def start(self, observation: Tensor) -> State:
        def tile_rows(tensor: Tensor) -> Tensor:
            row = tensor[0] if tensor.ndim > 1 and len(tensor) == 1 else tensor
            return row.expand(len(observation), *row.shape).contiguous()

        if self._initial_state_fn is None:
            hidden = map_tensors(tile_rows, self.initial_state)
        else:
            hidden = self._initial_state_fn.call_unchecked(len(observation))
        return observation, map_tensors(lambda tensor: tensor.to(observation.device), hidden)

    def tuned(self, tuning: InferenceOptions) -> Model:
        """Move `initial_state` to the device, since a CUDA graph cannot copy it from the host."""
        if callable(self.initial_state) or tuning.device.type == "cpu":
            return self
        clone = copy.copy(self)
        vars(clone)["initial_state"] = map_tensors(
            lambda tensor: tensor.to(tuning.device), self.initial_state
        )
        return clone

    def observe(self, state: State, action: Tensor, observation: Tensor) -> State:
        return observation, self.step(state, action, None).state[1]

    def apply_context(self, state: State, context: Mapping[str, Tensor]) -> State:
        return (*state[:2], dict(context)) if self.fn.reads_context and context else state[:2]

    def features(self, state: State) -> Tensor:
        return super().features(state[:2])

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        observation, hidden = state[:2]
        context = state[2] if len(state) > 2 else None
        result = self.fn.call_unchecked(observation, action, hidden, context=context)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"Expected (next_observation, hidden) from {self.name}.")
        expected_shapes, actual_shapes = _list_shapes(hidden), _list_shapes(result[1])
        if expected_shapes != actual_shapes:
            raise InputError(
                f"The hidden state went into {self.name} with shapes {expected_shapes} and came "
                f"out with {actual_shapes}. It must keep its shapes, with the batch axis first."
            )
        prediction = self.fn.validate_result(result[0], observation.shape, observation)
        return Step((prediction, result[1], *state[2:]), prediction)


def _list_shapes(hidden: Any) -> list[list[int]]:
    return [list(tensor.shape) for tensor in list_leaves(hidden)]
