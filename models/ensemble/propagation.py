"""Trajectory sampling: the assignment of particles to an ensemble's members, and their rollouts.

Internal tensors are [M, features, K, B], for M members, K = P / M particles per member and B rows.
"""

import copy
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mbrl.angles import encode_angles
from mbrl.model import InferenceOptions, Model, State, Step, Trajectory
from mbrl.models.common.losses import compute_std
from mbrl.models.common.mlp import EnsembleMLP
from mbrl.models.common.reward_head import RewardTerminationHead
from mbrl.models.ensemble.cpu_rollout import PackedNetwork
from mbrl.models.ensemble.features import FeatureTransform
from mbrl.models.ensemble.triton_rollout import TiledNetwork, supports_triton_rollout
from mbrl.runtime.user_function import UserFunction
from mbrl.spec import Spec

Propagation = Literal["ts-inf", "ts-1", "mean"]


class RolloutNoise(NamedTuple):
    """The random values of one decision's rollouts."""

    noise: Tensor | None  # [H, M, S, K, 1], standard normal
    permutations: Tensor | None  # [H, 2, M, 1, K, 1], a permutation of the members and its inverse


def _compute_member_permutation(keys: Tensor) -> Tensor:
    """Return the permutation that sorts `keys` [..., M, 1, K, 1] on M, stacked with its inverse."""
    order = keys.argsort(dim=-4, stable=True)
    return torch.stack([order, order.argsort(dim=-4)], dim=-5)


class EnsembleRolloutModel(Model):
    """A copy of an ensemble's weights, prepared for one controller.

    Its state is a pair: the last `history + 1` observations [B, S], and the last `memory_length`
    actions [B, A], both as tuples with the oldest first.

    Args:
        spec, transform, network: those of the ensemble.
        head: the network that predicts the rewards in place of the members, if there is one.
        options: how the controller runs it, with a precision other than `"auto"`.
        particles, propagation, noise, prior: the ensemble's settings.
        predicts_terminations: whether the members were trained on terminations.
    """

    spec: Spec
    overwritable = True

    def __init__(
        self,
        spec: Spec,
        transform: FeatureTransform,
        network: EnsembleMLP,
        head: RewardTerminationHead | None,
        options: InferenceOptions,
        *,
        particles: int,
        propagation: Propagation,
        noise: bool,
        prior: UserFunction | None,
        predicts_terminations: bool,
    ) -> None:
        self.spec, self.particles, self.members = spec, particles, len(network.weights[0])
        self.propagation, self.noise, self.prior = propagation, noise, prior
        self.predicts_terminations = predicts_terminations
        # In many discrete tasks, rare terminations are the only signal, and the members miss most.
        self.uses_head_terminations = predicts_terminations and bool(spec.action_categories)
        self.predicts_disagreement = "disagreement" in options.needs
        self.precision, self.noise_dim = options.precision, spec.observation_dim
        self.state_dtype = transform.input_offset.dtype
        self._observation_std = transform.observation_std.to(options.device)
        self.feature_transform = transform = copy.deepcopy(transform).to(options.device)
        self._change_mean, self._reward_mean = transform.target_mean.split(spec.observation_dim)
        self._change_scale, self._reward_scale = transform.target_scale.split(spec.observation_dim)
        self._is_varying = self._change_scale > 0
        self.head = copy.deepcopy(head)
        if self.head is not None:
            self.head.to(options.device).requires_grad_(False)
        network = copy.deepcopy(network).to(options.device)
        dtype = getattr(torch, options.precision)
        self.network = PackedNetwork(network, dtype, gradients=options.gradients)
        needs_torch_rollout = (
            options.gradients or self.predicts_disagreement or prior or propagation == "mean"
        )
        self.triton_network = None
        if not needs_torch_rollout and supports_triton_rollout(network, transform, options.device):
            self.triton_network = TiledNetwork(network, transform, dtype)

    @property
    def spread(self) -> Tensor:
        return self._observation_std

    @property
    def memory_length(self) -> int:
        return self.feature_transform.memory_length

    def start(self, observation: Tensor) -> State:
        """Return the state of a system that has been at rest at `observation` [E, S]."""
        transform = self.feature_transform
        action = transform.idle_action.repeat(len(observation), 1)
        return (observation,) * (transform.history + 1), (action,) * transform.memory_length

    def observe(self, state: State, action: Tensor, observation: Tensor) -> State:
        observations, actions = state
        return (*observations, observation)[1:], (*actions, action.float())[1:] if actions else ()

    def observation(self, state: State) -> Tensor:
        return state[0][-1]

    def features(self, state: State) -> Tensor:
        observations, actions = state
        parts = [encode_angles(vector, self.spec.angles) for vector in observations] + [*actions]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def step(self, state: State, action: Tensor, noise: Tensor | None) -> Step:
        """Advance B rows, which are padded and assigned to the members in equal blocks.

        Under TS-1, the order of the first column of `noise` [B, S] permutes that assignment.
        """
        assert noise is not None
        transform, member_count, row_count = self.feature_transform, self.members, len(action)
        padding = -row_count % member_count

        def to_member_blocks(rows: Tensor) -> Tensor:
            padded = pad(rows, (0, 0, 0, padding)) if padding else rows
            return padded.reshape(member_count, 1, -1, rows.shape[1]).movedim(-1, 1)

        def to_rows(blocks: Tensor) -> Tensor:
            rows = blocks.movedim(1, -1).flatten(0, 2)
            return rows[:row_count] if padding else rows

        states = [to_member_blocks(observation) for observation in state[0]]
        actions = to_member_blocks(torch.cat([*state[1], action], dim=1) if state[1] else action)
        inputs = transform.normalize_features(transform.build_features(states, actions))
        noise = to_member_blocks(noise)
        permutation = disagreement = None
        if self.propagation == "ts-1":
            permutation = _compute_member_permutation(noise[:, :1, :, :1])
        outputs = self._apply_members(inputs, permutation)
        next_state, reward, logit = self._decode_outputs(outputs, states[-1], actions, noise)
        if self.predicts_disagreement:
            # Half the squared difference of two members estimates the variance of all members.
            if permutation is None:
                member_indices = torch.arange(member_count, device=inputs.device).view(-1, 1, 1, 1)
            else:
                member_indices = permutation[1]
            next_members = _compute_member_permutation(member_indices.add(1) % member_count)
            differences = self._apply_members(inputs, next_members) - outputs
            squares = differences[:, : transform.observation_dim].square() * self._is_varying
            disagreement = to_rows(squares).mean(1) / 2
        observation = transform.wrap_to_data_range(to_rows(next_state))
        return Step(
            self.observe(state, action, observation),
            observation,
            None if reward is None else reward.flatten()[:row_count],
            logit.flatten()[:row_count] > 0 if self.predicts_terminations else None,
            disagreement,
        )

    def outcomes(self, path: Tensor, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self.head is None:
            return None, None
        rewards, terminations = self.head(path[:-1], actions, path[1:])
        return rewards, terminations if self.uses_head_terminations else None

    def draw(self, horizon: int, generator: torch.Generator) -> RolloutNoise:
        options: dict[str, Any] = {
            "generator": generator,
            "device": generator.device,
            "dtype": torch.float32,
        }
        member_count, particles_per_member = self.members, self.particles // self.members
        noise = permutations = None
        if self.noise and self.propagation != "mean":
            shape = (horizon, member_count, self.noise_dim, particles_per_member, 1)
            noise = torch.randn(shape, **options)
        if self.propagation == "ts-1":
            keys = torch.rand(horizon, member_count, 1, particles_per_member, 1, **options)
            permutations = _compute_member_permutation(keys)
        return RolloutNoise(noise, permutations)

    def rollout(self, state: State, actions: Tensor, noise: RolloutNoise) -> Trajectory:
        if self.triton_network is None:
            return self.add_outcomes(self._roll_out_stepwise(state, actions, noise))
        member_indices = None
        if noise.permutations is not None:
            member_indices = noise.permutations[:, 1].flatten(1).int()
        outputs = self.triton_network(
            self.observation(state), actions, self.particles, noise.noise, member_indices
        )
        trajectory = Trajectory(
            observations=self.feature_transform.wrap_to_data_range(outputs[..., :-2]),
            actions=actions[:, None],
            rewards=outputs[1:, ..., -2],
            terminations=outputs[1:, ..., -1] > 0 if self.predicts_terminations else None,
        )
        return self.add_outcomes(trajectory)

    def gains_from_compiling(self, plans: int) -> bool:
        return not self.network.should_fuse(plans * max(1, self.particles // self.members))

    def _roll_out_stepwise(self, state: State, actions: Tensor, noise: RolloutNoise) -> Trajectory:
        horizon, environment_count, candidate_count, _ = actions.shape
        transform, permutations = self.feature_transform, noise.permutations
        # Particles are identical until noise separates them, so they start as one, and broadcast.
        states, past_actions = (
            [rows.T.repeat_interleave(candidate_count, dim=1)[None, :, None] for rows in history]
            for history in state
        )
        all_actions = torch.cat([*past_actions, actions.flatten(1, 2).mT[:, :, None]])
        rewards, terminations, disagreements = [], [], []

        for t in range(horizon):
            recent_actions = all_actions[t : t + transform.memory_length + 1].flatten(0, 1)[None]
            features = transform.build_features(states[-transform.history - 1 :], recent_actions)
            inputs = transform.normalize_features(features)
            outputs = self._apply_members(inputs, None if permutations is None else permutations[t])
            if self.predicts_disagreement:
                disagreements.append(self._compute_disagreement(inputs))
            if self.propagation == "mean":
                outputs = outputs.mean(0, keepdim=True)
            next_state, reward, logit = self._decode_outputs(
                outputs, states[-1], recent_actions, None if noise.noise is None else noise.noise[t]
            )
            states.append(next_state)
            rewards.append(reward)
            if self.predicts_terminations:
                terminations.append(logit > 0)

        member_count = 1 if self.propagation == "mean" else self.members
        batch_shape = (self.particles, environment_count, candidate_count)
        row_count = environment_count * candidate_count
        step_shape = (member_count, -1, self.particles // member_count, row_count)

        def stack_steps(steps: list[Tensor]) -> Tensor:
            """Stack T steps to [T, P, E, N, features], with the features outermost in memory."""
            stacked = torch.stack([step.expand(step_shape).transpose(0, 1) for step in steps], 1)
            return stacked.view(-1, len(steps), *batch_shape).movedim(0, -1)

        observations, final_features = transform.wrap_to_data_range(stack_steps(states)), None
        if transform.memory_length:
            last_actions = all_actions[horizon:, :, 0].mT.unflatten(1, batch_shape[1:])
            action_history = [action.expand(*batch_shape, -1) for action in last_actions]
            final_features = self.features((observations[horizon:].unbind(), action_history))
        return Trajectory(
            observations=observations[transform.history :],
            actions=actions[:, None],
            rewards=stack_steps(rewards)[..., 0] if self.head is None else None,
            terminations=stack_steps(terminations)[..., 0] if terminations else None,
            disagreement=stack_steps(disagreements)[..., 0] if disagreements else None,
            features=final_features,
        )

    def _decode_outputs(
        self, outputs: Tensor, state: Tensor, actions: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Any, Tensor]:
        """Return the next state, the reward (None with a reward head) and the termination logit."""
        size = self.feature_transform.observation_dim
        change, reward, raw_std, _, logit = outputs.split_with_sizes([size, 1, size, 1, 1], dim=1)
        if noise is not None:
            # With a gradient through the std, a policy would learn to avoid unexplored states.
            change = torch.addcmul(change, compute_std(raw_std.detach()), noise)
        baseline = self.feature_transform.predict_baseline(self.prior, state, actions)
        next_state = torch.addcmul(baseline + self._change_mean, change, self._change_scale)
        if self.head is not None:
            return next_state, None, logit
        return next_state, torch.addcmul(self._reward_mean, reward, self._reward_scale), logit

    def _apply_members(self, inputs: Tensor, permutation: Tensor | None = None) -> Tensor:
        """Run each particle through its member, or the one that `permutation` assigns to it."""
        particles_per_member = -1 if permutation is None else permutation.shape[3]
        inputs = inputs.expand(self.members, -1, particles_per_member, -1)
        if permutation is not None:
            inputs = inputs.gather(0, permutation[0].expand_as(inputs))
        outputs = self.network(inputs.flatten(2)).unflatten(2, inputs.shape[2:])
        if permutation is None:
            return outputs
        return outputs.gather(0, permutation[1].expand_as(outputs))

    def _compute_disagreement(self, inputs: Tensor) -> Tensor:
        """Compute the variance of all members' normalized means at each particle's input."""
        member_count, _, particles_per_member, _ = inputs.shape
        outputs = self._apply_members(inputs.transpose(0, 1).flatten(1, 2)[None])
        means = outputs[:, : self.feature_transform.observation_dim]
        variance = (means.var(0, correction=0) * self._is_varying).mean(0)
        return variance.view(member_count, 1, particles_per_member, -1)
