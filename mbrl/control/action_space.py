"""The mappings from a planner's parameters in [-1, 1] to the actions that a model receives."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.inputs import read_rows
from mbrl.model import Model
from mbrl.planner import PlannerState, Search
from mbrl.spaces import Array, Categories
from mbrl.spec import make_feature_names

_TIE_BREAK_SCALE = 1e-3
"""Parameters that are closer than this may be ordered at random."""
_MAX_WARM_START_STD_COUNT = 0.5
"""The largest magnitude of a carried categorical parameter, in initial standard deviations."""


class ActionMapping(ABC):
    """Converts between planner parameters, the model's actions and the environment's actions.

    Attributes:
        action_dim: the length A of an action as a model receives it.
        categories: the categories of discrete actions, or None for continuous ones.
    """

    action_dim: int
    categories: Categories | None = None

    def sample_noise(
        self,
        shape: tuple[int, int],
        generator: torch.Generator,
        previous_noise: Tensor | None,
        reset_mask: Tensor | None,
    ) -> Tensor | None:
        """Sample the `noise` [H, E, 1, A] of `to_actions` for one decision, if it takes any.

        Args:
            shape: (H, E).
            generator: the controller's random generator.
            previous_noise: that of the previous decision.
            reset_mask: [E], the environments for which `previous_noise` must be ignored.
        """
        return None

    def scale_warm_start(self, state: PlannerState) -> PlannerState:
        """Return the result of `Planner.carry`, changed so that every action stays reachable."""
        return state

    @abstractmethod
    def to_actions(self, parameters: Tensor, noise: Tensor | None = None) -> Tensor:
        """Map `parameters` [..., A] in [-1, 1] to actions. Plans have time as their first axis."""

    def to_first_action(self, plan: Tensor, noise: Tensor | None) -> Tensor:
        """Return the first action [E, A] of `plan` [E, H, A], under `noise` [H, E, 1, A]."""
        return self.to_actions(plan.select(1, 0), None if noise is None else noise[0, :, 0])

    @abstractmethod
    def to_parameters(self, actions: Tensor) -> Tensor:
        """Return parameters [..., A] that `to_actions` maps to the valid `actions`."""

    @abstractmethod
    def project_actions(self, actions: Tensor) -> Tensor:
        """Return the valid actions [..., A] that are nearest to `actions`. NaN stays NaN."""

    @abstractmethod
    def read_actions(self, name: str, value: Any, environment_count: int) -> Tensor:
        """Convert the environment's actions, the argument called `name`, to a tensor [E, A]."""

    @abstractmethod
    def to_array(self, actions: Array) -> Array:
        """Copy float32 `actions` [..., A] to the environment's actions, in NumPy."""

    @abstractmethod
    def to_tensor(self, actions: Array, like: Tensor) -> Tensor:
        """Copy float32 `actions` [..., A] to the environment's, on the device of `like`."""


class BoxMapping(ActionMapping):
    """Scales each parameter linearly to the bounds of a continuous action.

    Args:
        bounds: `(low, high)`: two vectors [A], a vector and a number, or two numbers.
        action_dim: A, if it is known. Otherwise it is the length of the bounds.
        device: where the parameters are.
    """

    def __init__(self, bounds: Any, action_dim: int | None, device: torch.device) -> None:
        low, high = _read_bounds(bounds, action_dim)
        self.action_dim = action_dim or low.size
        self._is_symmetric = bool((low == -high).all())
        # Rounding to float32 must not move an action past a bound such as 0.1.
        low32, high32 = low.astype(np.float32), high.astype(np.float32)
        low32 = np.where(low32 < low, np.nextafter(low32, high32), low32)
        high32 = np.where(high32 > high, np.nextafter(high32, low32), high32)
        self.low, self.high = (torch.tensor(bound, device=device) for bound in (low32, high32))
        # A dimension that is fixed at such a number can be represented only in float64.
        needs_float64 = ((low32 < low) | (high32 > high)).any()
        self._float64_bounds = (low, high) if needs_float64 else None

    def to_actions(self, parameters: Tensor, noise: Tensor | None = None) -> Tensor:
        if self._is_symmetric:
            return parameters * self.high
        # lerp returns its end points exactly, and never exceeds them.
        return torch.lerp(self.low, self.high, (parameters + 1) / 2)

    def to_parameters(self, actions: Tensor) -> Tensor:
        center, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        return ((actions - center) / radius.where(radius > 0, 1.0)).clamp(-1, 1)

    def project_actions(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)

    def read_actions(self, name: str, value: Any, environment_count: int) -> Tensor:
        action_names = make_feature_names("action", self.action_dim)
        return read_rows(name, value, environment_count, action_names)

    def to_array(self, actions: Array) -> Array:
        bounds = self._float64_bounds
        return actions.copy() if bounds is None else actions.clip(*bounds)

    def to_tensor(self, actions: Array, like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.from_numpy(actions).to(like.device, dtype, copy=True)

    def to_device(self, device: torch.device) -> Self:
        """Move the bounds to `device`, and return this mapping."""
        self.low, self.high = self.low.to(device), self.high.to(device)
        return self


class CategoricalMapping(ActionMapping):
    """Selects for each discrete variable the category with the largest parameter, as one-hot.

    Planners clip parameters to [-1, 1], so ties are common, and argmax alone would resolve all of
    them toward the first category. A small noise breaks them at random. All plans of a decision
    share it, so the executed plan has the actions that were scored.
    """

    categories: Categories

    def __init__(self, categories: Categories) -> None:
        self.categories, self.action_dim = categories, categories.size

    def sample_noise(
        self,
        shape: tuple[int, int],
        generator: torch.Generator,
        previous_noise: Tensor | None,
        reset_mask: Tensor | None,
    ) -> Tensor:
        noise = _TIE_BREAK_SCALE * torch.rand(
            *shape,
            1,
            self.action_dim,
            generator=generator,
            dtype=torch.float32,
            device=generator.device,
        )
        if previous_noise is None:
            return noise
        # The noise shifts with the warm start, so that a shifted plan keeps its actions.
        shifted = torch.cat([previous_noise[1:], noise[-1:]])
        return shifted if reset_mask is None else noise.where(reset_mask[:, None, None], shifted)

    def scale_warm_start(self, state: PlannerState) -> PlannerState:
        if not isinstance(state, Search):
            return state
        # A converged mean lies at -1 and 1, where samples would almost never change a category.
        factor = (_MAX_WARM_START_STD_COUNT * state.spread.amin(-1, keepdim=True)).clamp(max=1)
        return state._replace(mean=state.mean * factor)

    def to_actions(self, parameters: Tensor, noise: Tensor | None = None) -> Tensor:
        logits = parameters if noise is None else parameters + noise
        variables = logits.split(list(self.categories.counts), dim=-1)
        one_hot = torch.cat(
            [torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), 1.0) for x in variables],
            dim=-1,
        )
        if not logits.requires_grad:
            return one_hot
        # The straight-through estimator: the value is one-hot, and the gradient is the softmax's.
        probabilities = torch.cat([x.softmax(-1) for x in variables], dim=-1)
        return one_hot + (probabilities - probabilities.detach())

    def to_parameters(self, actions: Tensor) -> Tensor:
        # At -1 and 1, a Gaussian with the default spread would almost never change a category.
        return actions - 0.5

    def project_actions(self, actions: Tensor) -> Tensor:
        return self.to_actions(actions).where(~actions.isnan(), actions)

    def read_actions(self, name: str, value: Any, environment_count: int) -> Tensor:
        integers = value.numpy(force=True) if isinstance(value, Tensor) else value
        one_hot = self.categories.encode(integers, name)
        if one_hot.ndim > 2:
            shape = list(self.categories.shape)
            raise InputError(
                f"The {name} must have shape {shape} or {[environment_count, *shape]}, "
                f"not {list(np.shape(integers))}."
            )
        return read_rows(name, one_hot, environment_count)

    def to_array(self, actions: Array) -> Array:
        # A single action becomes a NumPy scalar, which is hashable, as tabular environments need.
        return self.categories.decode(actions)[()]

    def to_tensor(self, actions: Array, like: Tensor) -> Tensor:
        return torch.as_tensor(self.to_array(actions), device=like.device)


def build_action_mapping(
    model: Model, action_bounds: Any, action_categories: Any, device: torch.device
) -> ActionMapping:
    """Build the mapping that the arguments of `MPC` describe or, without them, the model's spec."""
    spec = model.spec
    categories = spec.action_categories if spec else None
    if action_categories is not None:
        requested = Categories.from_counts(action_categories)
        if categories and categories.counts != requested.counts:
            raise InputError(
                f"action_categories is {list(requested.counts)}, "
                f"but {model.name} has {list(categories.counts)}."
            )
        if spec and spec.action_dim != requested.size:
            raise InputError(
                f"action_categories={list(requested.counts)} gives one-hot actions of length "
                f"{requested.size}, but {model.name} takes actions of length {spec.action_dim}."
            )
        categories = categories or requested
    if categories:
        if action_bounds is not None:
            low, high = _read_bounds(action_bounds, categories.size)
            if (low != 0).any() or (high != 1).any():
                raise InputError(
                    f"Discrete actions take no action_bounds, but they are {action_bounds!r}."
                )
        return CategoricalMapping(categories)
    if action_bounds is None and spec:
        action_bounds = spec.action_bounds
    if action_bounds is None:
        raise InputError(
            "Pass action_bounds=(low, high), or action_categories= for discrete actions: "
            f"{model.name} does not know its action space."
        )
    return BoxMapping(action_bounds, spec.action_dim if spec else None, device)


def _read_bounds(bounds: Any, action_dim: int | None) -> tuple[Array, Array]:
    try:
        pair = [bound.cpu() if isinstance(bound, Tensor) else bound for bound in bounds]
        low, high = np.broadcast_arrays(*(np.array(bound, float, ndmin=1) for bound in pair))
    except TypeError, ValueError:
        raise InputError(
            f"action_bounds must be (low, high), two vectors of one length, not {bounds!r}."
        ) from None
    if low.ndim != 1 or not low.size or (action_dim and low.size not in (1, action_dim)):
        raise InputError(
            f"action_bounds must have shape [{action_dim or 'A'}], not {list(low.shape)}."
        )
    if not np.isfinite([low, high]).all():
        raise InputError(f"action_bounds must be finite, but low is {low} and high is {high}.")
    if (low > high).any():
        index = int(np.argmax(low > high))
        raise InputError(
            f"action_bounds: low is above high in dimension {index} ({low[index]} > {high[index]})."
        )
    return low, high
