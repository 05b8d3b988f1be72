"""Short rollouts of a policy in any model, which start from the states of real episodes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import InferenceOptions, Model, State, Step, Trajectory
from mbrl.models.common.filtering import make_dummy_observation
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.runtime.pytree import list_leaves, map_tensors, select_rows, stack_optional
from mbrl.runtime.user_function import UserFunction
from mbrl.runtime.user_modules import find_stateful_modules, freeze_buffers


def compute_step_rewards(
    episodes: Episodes, reward: UserFunction | None, device: torch.device
) -> Tensor:
    """Return the reward [N] of each transition: that of `reward`, or else the recorded one."""
    buffer = ReplayBuffer.from_episodes(episodes, device)
    if reward is None:
        return buffer.rewards
    _require_no_context(reward)
    return reward.apply_to_rows(*buffer.get_transitions()[:3]).detach().float()


def has_gradients(model: Model, reward: UserFunction | None, device: torch.device) -> bool:
    """Return whether `ActorCritic` can compute a policy gradient in `model`, by probing one step.

    With continuous actions, gradients must pass from the next state back to the action, and
    `reward` must accept them. With discrete actions, both need only run on one-hot actions.

    Args:
        model: a model that has a spec. It is moved to `device`.
        reward: the reward function, or None for the model's rewards.

    Raises:
        InputError: if `reward` reads `context`.
    """
    assert model.spec is not None
    _require_no_context(reward)
    categories = model.spec.action_categories
    if isinstance(model, torch.nn.Module):
        model.to(device)
    tuned = model.tuned(InferenceOptions(device, gradients=not categories))
    observation = make_dummy_observation(model.spec, 2, device, tuned.state_dtype)
    action = torch.zeros(
        2, model.spec.action_dim, device=device, dtype=torch.float32, requires_grad=not categories
    )
    if categories:
        action += torch.from_numpy(categories.encode(categories.decode(action.cpu()))).to(device)
    noise = action.new_zeros(2, tuned.noise_dim) if tuned.noise_dim else None
    try:
        with (
            torch.set_grad_enabled(not categories),
            torch.random.fork_rng(devices=[]),
            freeze_buffers(find_stateful_modules(model, reward)),
        ):
            state = tuned.start(observation)
            step = tuned.step(state, action, noise)
            if reward is not None and model.decodes:
                vectors = tuned.decode(tuned.observation(state))
                reward.apply_to_rows(vectors, action, tuned.decode(step.observation))
            features = tuned.features(step.state)
            if not categories:
                torch.autograd.grad(features.sum(), action)
    except Exception:  # A real error in the user's code is raised again, with its cause, by `act`.
        return False
    return True


def _require_no_context(reward: UserFunction | None) -> None:
    if reward is not None and reward.reads_context:
        raise InputError(
            f"Training has no context, but {reward.name} has a `context` parameter. Train with a "
            "function of (state, action, next_state) alone, and pass this one to mbrl.load."
        )


class Rollouts(NamedTuple):
    """B imagined rollouts of H steps."""

    trajectory: Trajectory  # With the batch axis B in place of P, E and N.
    features: Tensor  # [H + 1, B, F]
    states: list[State]  # The state [B, ...] before each of the H steps.


class Imagination:
    """A batch of rollouts. After each call some continue, and the others restart at real states.

    Args:
        model: the result of `Model.tuned`.
        reward: the reward function, or None for the model's rewards.
        real_states: the model's states [N, ...] along real episodes.
        generator: the source of all random values, on the model's device.
        batch_size: the number of rollouts B.
        continuation_probability: the probability that a rollout continues. Long rollouts find the
            states in which the policy gets stuck.
        noise_scale: the factor on the model's noise.
        decode: whether trajectories hold the result of `Model.decode` in place of latents.
    """

    def __init__(
        self,
        model: Model,
        reward: UserFunction | None,
        real_states: State,
        generator: torch.Generator,
        *,
        batch_size: int,
        continuation_probability: float,
        noise_scale: float,
        decode: bool,
    ) -> None:
        self.model, self.reward, self.real_states = model, reward, real_states
        self.generator, self.batch_size = generator, batch_size
        self.continuation_probability = continuation_probability
        self.noise_scale, self.decode = noise_scale, decode
        self.state = self._sample_real_states()

    def sample_normal(self, *shape: int) -> Tensor:
        """Sample standard normal values of `shape`."""
        return torch.randn(
            shape, generator=self.generator, device=self.generator.device, dtype=torch.float32
        )

    def sample_uniform(self) -> Tensor:
        """Sample one value [B] in [0, 1) for each rollout."""
        return torch.rand(
            self.batch_size,
            generator=self.generator,
            device=self.generator.device,
            dtype=torch.float32,
        )

    def roll_out(
        self,
        policy: Callable[[Tensor], Tensor],
        horizon: int,
        is_in_range: Callable[[Tensor], Tensor],
    ) -> Rollouts:
        """Follow `policy` for `horizon` steps, and select the start states of the next call.

        Args:
            policy: maps features [B, F] to actions [B, A].
            is_in_range: maps the last features [B, F] to a mask [B] of rollouts that may continue.

        Returns:
            The rollouts, with gradients if those are enabled.
        """
        # `self.state` is overwritten below, while the backward pass still needs these values.
        model, states = self.model, [map_tensors(Tensor.clone, self.state)]
        features, actions, steps = [model.features(states[0])], [], []
        noises = self.noise_scale * self.sample_normal(horizon, self.batch_size, model.noise_dim)
        for noise in noises:
            actions.append(policy(features[-1]))
            steps.append(model.step(states[-1], actions[-1], noise if model.noise_dim else None))
            states.append(steps[-1].state)
            features.append(model.features(states[-1]))
        trajectory = self._build_trajectory(states[0], actions, steps)

        continues = self.sample_uniform() < self.continuation_probability
        continues &= is_in_range(features[-1].detach())
        if trajectory.terminations is not None:
            continues &= ~trajectory.terminations.any(0)
        # The rows are shuffled, because a model such as an ensemble may treat them differently.
        order = self.sample_uniform().argsort()
        last_state = map_tensors(lambda part: part.detach()[order], states.pop())
        next_state = select_rows(continues[order], last_state, self._sample_real_states())
        map_tensors(Tensor.copy_, self.state, next_state)
        return Rollouts(trajectory, torch.stack(features), states)

    def expand_actions(self, state: State, actions: Tensor) -> tuple[Trajectory, Tensor]:
        """Predict one step of each of N `actions` [B, N, A] from `state` [B, ...].

        The actions of one state share the model's noise, which then cancels in their differences.

        Returns:
            A trajectory of one step with B x N rows, and the next features [B x N, F].
        """
        model, (state_count, action_count, _) = self.model, actions.shape
        state, actions, noise = (
            model.branch_state(state, 1, action_count),
            actions.flatten(0, 1),
            None,
        )
        if model.noise_dim:
            noise = self.noise_scale * self.sample_normal(state_count, 1, model.noise_dim)
            noise = noise.expand(-1, action_count, -1).flatten(0, 1)
        step = model.step(state, actions, noise)
        return self._build_trajectory(state, [actions], [step]), model.features(step.state)

    def _build_trajectory(
        self, first_state: State, actions: list[Tensor], steps: list[Step]
    ) -> Trajectory:
        model = self.model
        observations = [model.observation(first_state), *(step.observation for step in steps)]
        trajectory = Trajectory(
            observations=torch.stack(observations),
            rewards=stack_optional([step.reward for step in steps]),
            terminations=stack_optional([step.terminated for step in steps]),
            actions=torch.stack(actions),
            disagreement=stack_optional([step.disagreement for step in steps]),
        )
        trajectory = model.add_outcomes(trajectory)
        if self.decode:
            trajectory = trajectory._replace(observations=model.decode(trajectory.observations))
        if self.reward is None:
            return trajectory
        vectors = trajectory.observations
        rewards = self.reward.apply_to_rows(vectors[:-1], trajectory.actions, vectors[1:])
        return trajectory._replace(rewards=rewards)

    def _sample_real_states(self) -> State:
        count, device = len(list_leaves(self.real_states)[0]), self.generator.device
        indices = torch.randint(count, (self.batch_size,), generator=self.generator, device=device)
        return map_tensors(lambda part: part[indices], self.real_states)
