"""A network that predicts rewards and terminations, trained separately from the dynamics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from mbrl.angles import encode_angles
from mbrl.models.common.losses import compute_group_sparsity_penalty
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import create_adamw, minimize_loss
from mbrl.models.common.replay_buffer import Transitions
from mbrl.spaces import Array

_WIDTH, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 64, 256, 1e-2, 0.1
_SPARSITY_WEIGHT = 0.01
_MIN_EVENT_FRACTION = 0.1
"""Events, such as rewards above the minimum, are oversampled to about this fraction of a batch."""


class RewardTerminationHead(nn.Module):
    """Predicts the reward and the termination from a state, an action and the next state.

    A reward usually depends on few features. A group sparsity penalty removes the other inputs, so
    that a sparse reward is still recognized where those inputs leave the training data.

    Args:
        feature_count: the length S of a state: an observation vector or a latent.
        action_dim: the length A of an action.
        angles: the indices of the features that are angles.
        seed: the seed of the initial weights.

    Attributes:
        predicts_terminations: a bool scalar, whether the last fit saw a termination.
    """

    predicts_terminations: Tensor

    def __init__(
        self, feature_count: int, action_dim: int, *, angles: Sequence[int] = (), seed: int = 0
    ) -> None:
        super().__init__()
        self.angles = tuple(angles)
        input_dim = 2 * (feature_count + len(angles)) + action_dim
        self.network = build_mlp((input_dim, _WIDTH, _WIDTH, 2), seed)
        self.inputs, self.reward = Standardizer(input_dim), Standardizer(1)
        self.register_buffer("predicts_terminations", torch.tensor(False))

    def forward(self, state: Tensor, action: Tensor, next_state: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the outcomes of transitions.

        Args:
            state, next_state: [..., S].
            action: [..., A], broadcastable with the states.

        Returns:
            The rewards [...] and the terminations [...], bool.
        """
        outputs = self.network(self.inputs(self._build_inputs(state, action, next_state)))
        return self.reward.denormalize(outputs[..., 0]), outputs[..., 1] > 0

    def fit(
        self,
        transitions: Transitions,
        steps: int,
        rng: np.random.Generator,
        *,
        oversample_terminations: bool = False,
    ) -> None:
        """Continue training.

        Args:
            transitions: N transitions on the head's device, without gradients. Their `vectors` and
                `next_vectors` [N, S] may be latents.
            steps: the number of updates.
            rng: the generator of the batches.
            oversample_terminations: whether rare terminations are oversampled like rare rewards.
                That finds more of them, and predicts them slightly early.
        """
        states, actions, next_states, rewards, terminations = transitions
        inputs = self._build_inputs(states, actions, next_states)
        self.inputs.fit_statistics(inputs)
        self.reward.fit_statistics(rewards[:, None])
        self.predicts_terminations.copy_(terminations.any())
        inputs, rewards = self.inputs(inputs), self.reward(rewards)
        has_terminations = bool(self.predicts_terminations)
        is_event = (rewards > rewards.min()) | (terminations & oversample_terminations)
        event_indices = np.flatnonzero(is_event.cpu())
        # With constant targets, the sparsity penalty would remove all inputs permanently.
        if not len(event_indices) and not has_terminations:
            return
        oversample_count = 0
        if len(event_indices):
            missing_fraction = _MIN_EVENT_FRACTION - len(event_indices) / len(inputs)
            oversample_count = max(0, round(_BATCH_SIZE * missing_fraction))

        def sample_indices() -> list[Array]:
            indices = rng.integers(len(inputs), size=_BATCH_SIZE)
            indices[:oversample_count] = rng.choice(event_indices, oversample_count)
            return [indices]

        def compute_loss(indices: Tensor) -> Tensor:
            reward, logit = self.network(inputs[indices]).unbind(1)
            # The square root keeps the sparsity penalty in proportion as the error shrinks.
            loss = (mse_loss(reward, rewards[indices]) + 1e-8).sqrt()
            if has_terminations:
                loss = loss + binary_cross_entropy_with_logits(logit, terminations[indices].float())
            return loss + _SPARSITY_WEIGHT * compute_group_sparsity_penalty(self.network[0])

        optimizer = create_adamw(self.parameters(), _LEARNING_RATE, _WEIGHT_DECAY)
        minimize_loss(compute_loss, sample_indices, optimizer, steps)

    def _build_inputs(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        action = action.expand(*next_state.shape[:-1], -1)
        parts = [encode_angles(state, self.angles), action, encode_angles(next_state, self.angles)]
        return torch.cat(parts, dim=-1)
