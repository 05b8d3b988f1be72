"""Quasimetric learning: the largest distance that the recorded transitions allow."""

from typing import Any

import torch
from torch import Tensor

from mbrl.models.goals.distance import EMBEDDING_SIZE, Distance, HindsightBatch
from mbrl.spec import Spec

_STEPS_PER_OUTPUT_UNIT = 10.0
_CONSTRAINT_WEIGHT = 30.0
_MAX_DISTANCE = 400.0
"""Larger distances are not maximized, or an absorbing state would use the network's full range."""


class Quasimetric(Distance):
    """Estimates the smallest number of steps to a goal, from hindsight goals.

    A state that was recorded k steps after another is at most k steps from it. All distances are
    maximized under these constraints (Wang et al. 2023). The parameterization satisfies the
    triangle inequality (Liu et al. 2023), which joins segments of different episodes.

    Args:
        spec: the system.
        settings: the keyword arguments of `Distance`.
    """

    def __init__(self, spec: Spec, **settings: Any) -> None:
        super().__init__(spec, **settings)
        self.encoder = self.build_encoder(0, EMBEDDING_SIZE, self.seed)

    def embed_states(self, states: Tensor) -> Tensor:
        return _STEPS_PER_OUTPUT_UNIT * self.encoder(self.normalize_states(states))

    def compare_embeddings(self, state_embeddings: Tensor, goal_embeddings: Tensor) -> Tensor:
        symmetric, asymmetric = (goal_embeddings - state_embeddings).chunk(2, dim=-1)
        return symmetric.norm(dim=-1) + asymmetric.amax(-1).relu()

    def compute_loss(self, batch: HindsightBatch) -> Tensor:
        states = torch.stack([batch.state, batch.next_state, batch.future_state])
        embeddings = self.embed_states(states)
        goals = torch.cat([embeddings[1:], embeddings[2:].roll(1, dims=1)])
        to_next, to_future, to_random = self.compare_embeddings(embeddings[0], goals)
        violations = (torch.stack([to_next, to_future / batch.lag]) - 1).relu()
        # The logarithms limit the influence of distant goals and of rare, unusually long steps.
        return (
            _CONSTRAINT_WEIGHT * violations.square().log1p().mean()
            - (to_future.log1p() + to_random.clamp(max=_MAX_DISTANCE).log1p()).mean()
        )
