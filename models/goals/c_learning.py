"""C-learning: the density of future states, learned by a classifier (Eysenbach et al. 2021)."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mbrl.models.common.normalizer import Standardizer
from mbrl.models.goals.distance import EMBEDDING_SIZE, Distance, HindsightBatch, HindsightSampler
from mbrl.spec import Spec
from mbrl.validation import require_choice

_CANDIDATE_ACTION_COUNT = 4

Method = Literal["monte-carlo", "td", "goal-conditioned"]


class CLearning(Distance):
    """A classifier C of (s, a, g), with C / (1 - C) = p(future = g | s, a) / p(g).

    The distance from s to g is log(p(future = g | s) / p(future = g | g)) / log(discount), with
    both densities under the mean action.

    Args:
        spec: the system.
        method: `"monte-carlo"` and `"td"` learn the future states of the recorded policy. With
            `"goal-conditioned"`, the next action is the best of four recorded ones for the goal.
        settings: the keyword arguments of `Distance`.
    """

    def __init__(self, spec: Spec, method: Method = "td", **settings: Any) -> None:
        super().__init__(spec, **settings)
        require_choice("method", method, get_args(Method))
        self.method, self.actions = method, Standardizer(spec.action_dim)
        self.step_encoder = self.build_encoder(spec.action_dim, EMBEDDING_SIZE, 2 * self.seed)
        self.goal_encoder = self.build_encoder(0, EMBEDDING_SIZE + 1, 2 * self.seed + 1)

    def log_ratio(self, states: Tensor, actions: Tensor, goals: Tensor) -> Tensor:
        """Return log(p(future = goal | state, action) / p(goal)), where p(goal) is the data's.

        Args:
            states, goals: [..., S].
            actions: [..., A]. The leading axes of all three broadcast.
        """
        return self._compute_logits(self._encode_steps(states, actions), self._encode_goals(goals))

    def embed_states(self, states: Tensor) -> Tensor:
        return self._encode_steps(states, self.actions.mean)

    def embed_goals(self, goals: Tensor) -> Tensor:
        # This peak logit makes the distance from a goal to itself 0.
        centers = self._encode_goals(goals)[..., 1:]
        peak_logits = (self.embed_states(goals) - centers).norm(dim=-1, keepdim=True)
        return torch.cat([peak_logits, centers], dim=-1)

    def compare_embeddings(self, state_embeddings: Tensor, goal_embeddings: Tensor) -> Tensor:
        logits = self._compute_logits(state_embeddings, goal_embeddings)
        return logits.div(math.log(self.discount)).relu()

    def compute_loss(self, batch: HindsightBatch) -> Tensor:
        is_monte_carlo = self.method == "monte-carlo"
        steps = self._encode_steps(batch.state, batch.action)
        positives = self._encode_goals(batch.future_state if is_monte_carlo else batch.next_state)
        # The goals of other rows are samples of p(goal).
        negatives = torch.stack([positives.roll(shift, dims=0) for shift in (1, 2, 3)])
        positive_logits = self._compute_logits(steps, positives)
        negative_logits = self._compute_logits(steps, negatives)
        if is_monte_carlo:
            return softplus(-positive_logits).mean() + softplus(negative_logits).mean()
        with torch.no_grad():
            actions = batch.next_action[None]
            if self.method == "goal-conditioned":
                shifts = range(_CANDIDATE_ACTION_COUNT)
                actions = torch.stack([batch.next_action.roll(shift, 0) for shift in shifts])
            next_steps = self._encode_steps(batch.next_state.expand(len(actions), -1, -1), actions)
            # The paper clips this ratio, which biases the density.
            ratios = self._compute_logits(next_steps[:, None], negatives).amax(0).exp()
        td_losses = softplus(negative_logits) + self.discount * ratios * softplus(-negative_logits)
        return (1 - self.discount) * softplus(-positive_logits).mean() + td_losses.mean()

    def _fit_statistics(self, sampler: HindsightSampler) -> None:
        super()._fit_statistics(sampler)
        self.actions.fit_statistics(sampler.actions)

    def _encode_steps(self, states: Tensor, actions: Tensor) -> Tensor:
        actions = self.actions(actions).expand(*states.shape[:-1], -1)
        return self.step_encoder(torch.cat([self.normalize_states(states), actions], dim=-1))

    def _encode_goals(self, goals: Tensor) -> Tensor:
        """Return each goal's peak logit and then its center, [..., 1 + D]."""
        return self.goal_encoder(self.normalize_states(goals))

    @staticmethod
    def _compute_logits(steps: Tensor, goals: Tensor) -> Tensor:
        """Return each goal's peak logit, less the distance of `steps` from its center."""
        return goals[..., 0] - (steps - goals[..., 1:]).norm(dim=-1)
