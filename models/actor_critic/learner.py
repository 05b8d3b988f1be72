"""A value function and a policy, learned from rollouts in any model.

The value regresses on the lambda returns of short imagined rollouts, as in Hafner et al. 2020. A
continuous policy follows the gradient of those returns through the model. A discrete policy needs
no such gradient: it maximizes the exact expectation of the one-step action values.
"""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, Trajectory
from mbrl.models.actor_critic.distributions import MultiCategorical, SquashedGaussian
from mbrl.models.actor_critic.imagination import Imagination, Rollouts, compute_step_rewards
from mbrl.models.actor_critic.returns import compute_lambda_returns
from mbrl.models.actor_critic.settings import ValueSettings
from mbrl.models.common.filtering import build_model_buffer, filter_episodes, make_dummy_observation
from mbrl.models.common.mlp import build_mlp
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.optimization import CheckpointedAdamW, take_step
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.models.exploration_bonuses import Bonus, Curiosity
from mbrl.objectives.base import Objective, compute_continuation_mask
from mbrl.objectives.terms import Reward, Value
from mbrl.runtime.cuda_graph import CudaGraphRunner
from mbrl.runtime.pytree import map_tensors
from mbrl.runtime.torch_internals import interpolate_tensors
from mbrl.runtime.user_modules import find_stateful_modules, freeze_buffers
from mbrl.state_dtype import AdaptiveDtypeModule
from mbrl.validation import MAX_ELEMENT_COUNT, require_count, require_size

_TARGET_UPDATE_RATE = 0.1
"""The fraction by which the target network moves toward the critic in each update."""
_PROBE_COUNT = 128
_RANGE_MARGIN = 0.2
"""Features and rewards are clamped this fraction of their range beyond the data."""
_MIN_CURIOSITY_WEIGHT = 0.05
"""The default bonus is dropped below this fraction of the rewards' range."""
_EPSILON_PER_NOISE = 0.4
"""The probability of a uniform discrete action in a rollout, as a multiple of `noise`.

Without them, all states from which the policy can just recover have the same value, and the policy
keeps no margin for the errors of the model and the critic.
"""
_MAX_EXPANSION_FACTOR = 8
"""A discrete update evaluates about this many actions for each imagined step, at most."""


class ActorCritic(AdaptiveDtypeModule):
    """A value function of a model's states, and a policy that maximizes it.

    Pass its `arguments()` to `MPC`.

    Args:
        model: any model whose spec has action bounds or discrete actions.
        seed: the seed of the initial weights, and the default seed of `fit`.
        settings: the fields of `ValueSettings`.

    Attributes:
        low, high: the bounds [F] to which features are clamped.
        reward_range: the lowest and highest reward [2] in the data.
        probe_transitions: real transitions with the results of the reward function in the last
            column. They are NaN if the model's rewards were used.
    """

    adaptive_buffers = ("low", "high", "probe_transitions")
    low: Tensor
    high: Tensor
    reward_range: Tensor
    probe_transitions: Tensor
    distribution: SquashedGaussian | MultiCategorical

    @torch.inference_mode(False)
    def __init__(self, model: Model, *, seed: int = 0, **settings: Any) -> None:
        super().__init__()
        spec = model.spec
        if spec is None or spec.action_bounds is None:
            raise InputError(
                f"A policy needs action bounds, but {model.name} has none in its spec."
            )
        self.config, self.seed, self.spec = ValueSettings(**settings), seed, spec
        if categories := spec.action_categories:
            sizes = {"states": self._expanded_state_count, "actions": spec.action_dim}
            require_size("A policy update", MAX_ELEMENT_COUNT, **sizes, action_dim=spec.action_dim)
            self.distribution = MultiCategorical(categories)
        else:
            self.distribution = SquashedGaussian(spec.action_bounds, spec.action_dim)
        tensors = model.state_dict().values() if isinstance(model, nn.Module) else ()
        device = next(iter(tensors), torch.empty(0)).device
        tuned = model.tuned(InferenceOptions(device))
        observation = make_dummy_observation(spec, 1, device, tuned.state_dtype)
        with freeze_buffers(find_stateful_modules(model)):
            feature_count = tuned.features(tuned.start(observation)).shape[1]
        widths = (feature_count, self.config.width, self.config.width)
        self.actor = build_mlp(
            (*widths, self.distribution.parameter_count), 2 * seed, normalized=True
        )
        self.critic = build_mlp((*widths, 1), 2 * seed + 1, normalized=True)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.adam = CheckpointedAdamW([*self.actor.parameters(), *self.critic.parameters()])
        self.inputs = Standardizer(feature_count)
        self.register_buffer("low", torch.full((feature_count,), -1e9))
        self.register_buffer("high", torch.full((feature_count,), 1e9))
        self.register_buffer("reward_range", torch.tensor([0.0, 1.0]))
        probe_shape = (_PROBE_COUNT, 2 * spec.observation_dim + spec.action_dim + 1)
        self.register_buffer("probe_transitions", torch.full(probe_shape, torch.nan))
        self.float()  # Torch's default dtype may be float64.

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments of the constructor, as JSON values."""
        return {**asdict(self.config), "seed": self.seed}

    def objective(self, reward: Objective | None = None) -> Objective:
        """Return the discounted `reward`, by default the model's, plus the terminal value."""
        reward = Reward() if reward is None else reward
        return (reward + Value(self.value)).discounted(self.config.discount)

    def arguments(self, reward: Objective | None = None) -> dict[str, Any]:
        """Return the `objective` for `reward` and the `policy`, as keyword arguments of `MPC`."""
        return {"objective": self.objective(reward), "policy": self.policy}

    @torch.no_grad()
    def is_trained_for(self, objective: Objective) -> bool:
        """Return whether `objective` is the reward of the last fit, by its probe results."""
        if type(objective) is not Reward or (objective.fn and objective.fn.reads_context):
            return False
        sizes = [self.spec.observation_dim, self.spec.action_dim, self.spec.observation_dim, 1]
        *inputs, rewards = self.probe_transitions.split(sizes, dim=1)
        used_model_rewards = bool(rewards.isnan().any())
        if objective.fn is None or used_model_rewards:
            return objective.fn is None and used_model_rewards
        with freeze_buffers(find_stateful_modules(objective)):
            actual_rewards = objective.fn.apply_to_rows(*inputs)
        return torch.allclose(actual_rewards, rewards[:, 0], rtol=1e-3, atol=1e-5)

    def value(self, features: Tensor) -> Tensor:
        """Return the policy's expected discounted return [...] from `features` [..., F]."""
        outputs = self.target(self._normalize_features(features))[..., 0]
        min_reward, max_reward = self.reward_range
        min_return = min_reward / (1 - self.config.discount)
        return torch.addcmul(min_return, outputs, self._value_scale * (max_reward - min_reward))

    def policy(self, features: Tensor, noise: Tensor) -> Tensor:
        """Sample the policy.

        Args:
            features: the result [B, F] of `Model.features`.
            noise: standard normal values [B, A]. Zeros give the mode.

        Returns:
            Actions [B, A] in the task's units. Discrete actions are one-hot.
        """
        parameters = self.actor(self._normalize_features(features))
        return self.distribution.sample_actions(parameters, noise)

    @torch.inference_mode(False)
    def fit(
        self,
        model: Model,
        episodes: Episodes,
        *,
        steps: int = 2000,
        reward: Reward | None = None,
        bonus: Bonus | None = None,
        seed: int | None = None,
    ) -> None:
        """Continue training on rollouts in `model` that start from the states of `episodes`.

        Args:
            steps: the number of updates.
            reward: by default the model's. Its function cannot read `context`.
            bonus: a fitted bonus that is added to the reward. By default it is `Curiosity`, if the
                model estimates its disagreement and the rewards are sparse.
            seed: the seed of the rollouts; by default the constructor's.
        """
        require_count(steps=steps)
        reward = reward or Reward()
        if reward.fn is None and not (episodes.has_rewards and "rewards" in model.provides):
            raise InputError(f"{model.name} predicts no rewards. Pass reward=mbrl.Reward(fn).")
        if reward.reads and not model.decodes:
            raise InputError(
                f"reward reads observations, but {model.name} does not predict them. "
                "Omit reward to use the model's own rewards."
            )
        with freeze_buffers(find_stateful_modules(model, reward)):
            self._fit_networks(model, episodes, steps, reward, bonus, seed)

    def _fit_networks(
        self,
        model: Model,
        episodes: Episodes,
        steps: int,
        reward: Reward,
        bonus: Bonus | None,
        seed: int | None,
    ) -> None:
        config, device = self.config, self.low.device
        buffer = build_model_buffer(model, episodes, device)
        rewards = compute_step_rewards(buffer, reward.fn, device)
        self._store_probes(buffer, None if reward.fn is None else rewards)
        has_terminations = "terminations" in model.provides
        if bonus is None and "disagreement" in model.provides:
            bonus = self._fit_default_bonus(buffer, rewards, has_terminations)
        needs = bonus.needs if bonus else frozenset()
        is_continuous = not self.spec.action_categories
        tuned = model.tuned(InferenceOptions(device, needs=needs, gradients=is_continuous))
        with torch.no_grad():
            real_states = filter_episodes(tuned, buffer, device)
            self._fit_statistics(tuned.features(real_states), rewards, has_terminations)
        imagination = Imagination(
            tuned,
            reward.fn,
            real_states,
            torch.Generator(device).manual_seed(self.seed if seed is None else seed),
            batch_size=config.batch_size,
            continuation_probability=config.persistence,
            noise_scale=config.noise,
            decode=any(term.reads for term in (reward, bonus) if term),
        )
        if 2 * self._run_updates(imagination, bonus, steps) > steps:
            raise InputError(
                f"No value can be learned: the gradients through {model.name} or the reward are "
                "NaN or infinite. Guard their square roots and divisions, or train with --no-value."
            )

    def _fit_default_bonus(
        self, buffer: ReplayBuffer, rewards: Tensor, has_terminations: bool
    ) -> Bonus | None:
        """Return a fitted `Curiosity` if `rewards` [N] are sparse, and otherwise None."""
        if self.spec.action_categories and has_terminations and rewards.min() > 0:
            return None  # A reward for survival is constant, as in CartPole, but it is not sparse.
        curiosity = Curiosity(self.spec, self.config.curiosity).to(rewards.device)
        curiosity.fit(buffer, rewards, 0)
        is_sparse = curiosity.weight > _MIN_CURIOSITY_WEIGHT * (rewards.max() - rewards.min())
        return curiosity if is_sparse else None

    def _run_updates(self, imagination: Imagination, bonus: Bonus | None, steps: int) -> int:
        """Run `steps` updates, and return the number that were skipped as non-finite."""
        actor_parameters: list[Tensor] = [*self.actor.parameters()]
        critic_parameters: list[Tensor] = [*self.critic.parameters()]
        target_parameters: list[Tensor] = [*self.target.parameters()]
        parameters, device = actor_parameters + critic_parameters, self.low.device
        optimizer: Any = self.adam.build_optimizer(parameters, self.config.learning_rate)
        skipped_count = torch.zeros((), device=device, dtype=torch.float32)
        is_discrete = bool(self.spec.action_categories)
        compute_losses = (
            self._compute_discrete_losses if is_discrete else self._compute_continuous_losses
        )

        def update_networks() -> None:
            with torch.enable_grad():
                actor_objective, critic_loss = compute_losses(imagination, bonus)
                optimizer.zero_grad()
                (critic_loss - actor_objective).backward(inputs=parameters)
            # Contacts cause rare, huge gradients. With `found_inf`, the optimizer skips its step.
            gradient_norm = nn.utils.clip_grad_norm_(actor_parameters, 1.0, foreach=True)
            optimizer.found_inf = (~(gradient_norm + critic_loss).isfinite()).float()
            take_step(optimizer)
            skipped_count.add_(optimizer.found_inf)
            interpolate_tensors(target_parameters, critic_parameters, _TARGET_UPDATE_RATE)

        user_code = (imagination.model, imagination.reward, bonus)
        runner = CudaGraphRunner(device, imagination.generator, user_code)
        with torch.no_grad():
            for _ in range(steps):
                runner(update_networks)
        optimizer.zero_grad()
        return int(skipped_count)

    def _compute_continuous_losses(
        self, imagination: Imagination, bonus: Bonus | None
    ) -> tuple[Tensor, Tensor]:
        """Return the actor's objective, differentiable through the model, and the critic's loss."""
        config, distribution = self.config, self.distribution
        assert isinstance(distribution, SquashedGaussian)
        samples: list[tuple[Tensor, Tensor]] = []

        def sample_actions(features: Tensor) -> Tensor:
            noise = imagination.sample_normal(len(features), self.spec.action_dim)
            parameters = self.actor(self._normalize_features(features))
            samples.append(distribution.sample_gaussian(parameters, noise))
            return distribution.squash_samples(samples[-1][0])

        rollouts = imagination.roll_out(sample_actions, config.horizon, self._is_in_range)
        entropies = distribution.estimate_entropy(*map(torch.stack, zip(*samples, strict=True)))
        returns, weights, critic_loss = self._evaluate_rollouts(rollouts, bonus)
        return returns[0].mean() + config.entropy * (weights * entropies).sum(0).mean(), critic_loss

    def _compute_discrete_losses(
        self, imagination: Imagination, bonus: Bonus | None
    ) -> tuple[Tensor, Tensor]:
        """Return the actor's objective and the critic's loss for discrete actions.

        The expectation over each variable is exact, with the other variables at their sampled
        values (local expectation gradients, Titsias and Lazaro-Gredilla 2015).
        """
        config, distribution, count = self.config, self.distribution, self._expanded_state_count
        assert isinstance(distribution, MultiCategorical)

        def sample_actions(features: Tensor) -> Tensor:
            noise = imagination.sample_normal(len(features), self.spec.action_dim)
            logits = self.actor(self._normalize_features(features))
            is_random = imagination.sample_uniform() < _EPSILON_PER_NOISE * config.noise
            return distribution.sample_actions(logits.masked_fill(is_random[:, None], 0), noise)

        with torch.no_grad():
            rollouts = imagination.roll_out(sample_actions, config.horizon, self._is_in_range)
            state = map_tensors(lambda *steps: torch.cat(steps)[:count], *rollouts.states)
            actions = rollouts.trajectory.actions.flatten(0, 1)[:count]
            alternatives = distribution.enumerate_alternatives(actions)
            trajectory, next_features = imagination.expand_actions(state, alternatives)
            rewards, discounts = self._normalize_rewards(trajectory, bonus)
            next_values = self._predict_target_values(self._normalize_features(next_features))
            action_values = torch.addcmul(rewards, discounts, next_values).view(count, -1)
            # A constant for each state does not change the gradient, but it adds rounding error.
            advantages = action_values - action_values.mean(1, keepdim=True)
        _, weights, critic_loss = self._evaluate_rollouts(rollouts, bonus)
        logits = self.actor(self._normalize_features(rollouts.features.flatten(0, 1)[:count]))
        log_probabilities = distribution.compute_log_probabilities(logits)
        objectives = (log_probabilities.exp() * advantages).sum(1)
        objectives = objectives + config.entropy * distribution.compute_entropy(log_probabilities)
        return (weights.flatten()[:count] * objectives).mean(), critic_loss

    def _evaluate_rollouts(
        self, rollouts: Rollouts, bonus: Bonus | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the normalized returns and the continuation mask [H, B], and the critic loss."""
        rewards, discounts = self._normalize_rewards(rollouts.trajectory, bonus)
        if (terminations := rollouts.trajectory.terminations) is None:
            weights = torch.ones_like(rewards)
        else:
            weights = compute_continuation_mask(terminations)[:-1]
        inputs = self._normalize_features(rollouts.features)
        next_values = self._predict_target_values(inputs[1:])
        outputs = self.critic(inputs[:-1].detach())[..., 0]
        returns = compute_lambda_returns(rewards, next_values, discounts, self.config.trace)
        squared_errors = (outputs - returns.detach() / self._value_scale).square()
        return returns, weights, (weights * squared_errors).mean()

    def _normalize_rewards(
        self, trajectory: Trajectory, bonus: Bonus | None
    ) -> tuple[Tensor, Tensor]:
        """Return the rewards [H, B] with `reward_range` mapped to [0, 1], and the discounts."""
        discount, (min_reward, max_reward) = self.config.discount, self.reward_range
        assert trajectory.rewards is not None
        rewards = (trajectory.rewards.float() - min_reward) / (max_reward - min_reward)
        rewards = rewards.clamp(-_RANGE_MARGIN, 1 + _RANGE_MARGIN)
        if bonus is not None:
            rewards = rewards + bonus.rewards(trajectory) / (max_reward - min_reward)
        if (terminations := trajectory.terminations) is None:
            return rewards, torch.full_like(rewards, discount)
        # After a termination every reward is 0, which is not 0 in normalized units.
        terminal_value = min_reward / (min_reward - max_reward) * discount / (1 - discount)
        return rewards + terminal_value * terminations, discount * (~terminations).float()

    @property
    def _value_scale(self) -> float:
        """The normalized return for a critic output of 1: a fifth of the maximum return."""
        return 0.2 / (1 - self.config.discount)

    @property
    def _expanded_state_count(self) -> int:
        """The number of imagined states in which a discrete update evaluates all alternatives."""
        state_count = self.config.horizon * self.config.batch_size
        return min(state_count, max(1, _MAX_EXPANSION_FACTOR * state_count // self.spec.action_dim))

    def _predict_target_values(self, inputs: Tensor) -> Tensor:
        return self._value_scale * self.target(inputs)[..., 0]

    def _normalize_features(self, features: Tensor) -> Tensor:
        return self.inputs(features.clamp(self.low, self.high))

    def _is_in_range(self, features: Tensor) -> Tensor:
        return ((features >= self.low) & (features <= self.high)).all(1)

    def _store_probes(self, buffer: ReplayBuffer, rewards: Tensor | None) -> None:
        """Store the transitions at evenly spaced ranks of `rewards` [N], with both extremes."""
        if rewards is None:
            self.probe_transitions.fill_(torch.nan)
            return
        indices = rewards.argsort()[torch.linspace(0, len(rewards) - 1, _PROBE_COUNT).long()]
        fields = (*buffer.get_transitions()[:3], rewards[:, None])
        self.assign_buffer(
            "probe_transitions", torch.cat([field[indices] for field in fields], dim=1)
        )

    def _fit_statistics(self, features: Tensor, rewards: Tensor, has_terminations: bool) -> None:
        self.inputs.fit_statistics(features)
        low, high = features.aminmax(dim=0)
        self.assign_buffer("low", low - _RANGE_MARGIN * (high - low))
        self.assign_buffer("high", high + _RANGE_MARGIN * (high - low))
        if has_terminations:  # The reward of 0 after a termination belongs to the range.
            rewards = torch.cat([rewards, rewards.new_zeros(1)])
        min_reward, max_reward = rewards.aminmax()
        max_reward = max_reward.where(max_reward > min_reward, min_reward + self.spec.action_repeat)
        self.reward_range.copy_(torch.stack([min_reward, max_reward]))
