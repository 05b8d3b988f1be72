"""Lambda returns of imagined rollouts, and discounted returns of recorded episodes."""

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from mbrl.episodes import Episodes

_EPISODE_DISCOUNT = 0.97


def compute_lambda_returns(
    rewards: Tensor, next_values: Tensor, discounts: Tensor, td_lambda: float
) -> Tensor:
    """Compute G[t] = r[t] + discount[t] ((1 - lambda) V[t + 1] + lambda G[t + 1]), G[H] = V[H].

    See Sutton and Barto 2018, chapter 12.

    Args:
        rewards: [H, B].
        next_values: the value [H, B] of the state after each step.
        discounts: [H, B], 0 for a step that terminates.
        td_lambda: 0 gives one-step targets, and 1 bootstraps only after the last step.

    Returns:
        The returns [H, B].
    """
    one_step_terms = torch.addcmul(rewards, discounts, next_values, value=1 - td_lambda)
    returns = [next_values[-1]]
    for term, discount in zip(one_step_terms.unbind()[::-1], discounts.unbind()[::-1], strict=True):
        returns.append(torch.addcmul(term, discount, returns[-1], value=td_lambda))
    return torch.stack(returns[:0:-1])


def compute_discounted_returns(episodes: Episodes) -> np.ndarray:
    """Compute the discounted return [N] from each transition on, or zeros without rewards.

    A truncated episode is assumed to continue at its mean reward.
    """
    if not episodes.has_rewards:
        return np.zeros(episodes.transitions)
    returns = []
    for episode in episodes:
        assert episode.rewards is not None
        final_value = episode.rewards.mean() / (1 - _EPISODE_DISCOUNT) * (not episode.terminated)
        reversed_rewards = np.append(final_value, episode.rewards[::-1])
        returns.append(lfilter([1], [1, -_EPISODE_DISCOUNT], reversed_rewards)[:0:-1])
    return np.concatenate(returns)
