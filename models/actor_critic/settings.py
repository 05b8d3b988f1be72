"""The hyperparameters of value and policy learning."""

from dataclasses import dataclass

from mbrl.validation import MAX_ELEMENT_COUNT, require_between, require_count, require_size


@dataclass(frozen=True, kw_only=True)
class ValueSettings:
    """The settings of an `ActorCritic`. Bonuses are in units of the range of the observed rewards.

    Attributes:
        discount: the discount factor of one decision.
        width: the width of the two hidden layers of each network.
        horizon: the number of imagined decisions in one update.
        batch_size: the number of rollouts in one update.
        learning_rate: AdamW's learning rate.
        trace: the lambda of the TD(lambda) returns.
        entropy: the weight of the policy's entropy, averaged over the action dimensions or the
            discrete variables.
        curiosity: the `strength` of the `Curiosity` that `fit` uses if it is given no bonus.
        noise: the scale of the model's noise. With 0, the policy exploits the model's errors.
            Discrete actions in rollouts are also uniformly random with probability `0.4 * noise`.
        persistence: the probability that a rollout continues in the next update.
    """

    discount: float = 0.97
    width: int = 128
    horizon: int = 5
    batch_size: int = 120
    learning_rate: float = 2e-3
    trace: float = 0.9
    entropy: float = 0.05
    curiosity: float = 4.0
    noise: float = 0.7
    persistence: float = 0.6

    def __post_init__(self) -> None:
        require_count(width=self.width, horizon=self.horizon, batch_size=self.batch_size)
        require_size(
            "A batch", MAX_ELEMENT_COUNT, rows=self.batch_size, steps=self.horizon, width=self.width
        )
        require_between(0, 0.999, discount=self.discount, persistence=self.persistence)
        require_between(0, 1, trace=self.trace, learning_rate=self.learning_rate)
        require_between(0, 10, entropy=self.entropy, curiosity=self.curiosity, noise=self.noise)
