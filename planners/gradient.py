"""Planning by backpropagation through the model."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.planner import Planner, Scorer, Search

_BETA_1, _BETA_2 = 0.5, 0.9
"""Adam's decay rates, which are low because a decision has few iterations."""


@dataclass(frozen=True, kw_only=True)
class Gradient(Planner):
    """Runs projected Adam from the previous plan and from noisy copies of it.

    The model and the objective must be differentiable. Discrete actions get straight-through
    gradients, which requires a model that is differentiable in the one-hot vector.

    Args:
        learning_rate: the first step size, where the bounds are -1 and 1. It decays to 0 on a
            cosine schedule.
    """

    population: int = 16
    iterations: int = 15
    learning_rate: float = 0.2

    gradients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate!r}.")

    def improve(self, search: Search, score: Scorer, noise: Tensor, iteration: int) -> Search:
        if iteration == 0:
            plans = torch.addcmul(search.mean[:, None], search.spread[:, None], noise).clamp(-1, 1)
            plans[:, 0] = search.mean
            first_moment = second_moment = torch.zeros_like(plans)
        else:
            plans, first_moment, second_moment = search.extra
        with torch.enable_grad():
            scores = score(leaf := plans.detach().requires_grad_())
            if not scores.requires_grad:
                raise InputError("The objective has no gradients. Use a sampling planner.")
            gradient = torch.autograd.grad(scores.sum(), leaf)[0].nan_to_num(0, 0, 0)
        # Long rollouts and constraints give gradients of any magnitude, so they are normalized.
        gradient = gradient / (gradient.abs().amax((2, 3), keepdim=True) + 1e-30)
        first_moment = first_moment.lerp(gradient, 1 - _BETA_1)
        second_moment = second_moment.lerp(gradient.square(), 1 - _BETA_2)
        direction = first_moment / (1 - _BETA_1 ** (iteration + 1))
        magnitude = (second_moment / (1 - _BETA_2 ** (iteration + 1))).sqrt() + 1e-8
        step_size = self.learning_rate * (1 + math.cos(math.pi * iteration / self.iterations)) / 2
        next_plans = (plans + step_size * direction / magnitude).clamp(-1, 1)
        search = search.remember(plans, scores.detach())
        return search._replace(mean=search.best, extra=(next_plans, first_moment, second_moment))
