"""The optimization problem of one decision: rollouts and scores of whole plans."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mbrl.control.action_space import ActionMapping
from mbrl.control.ranking import compute_rank_scores
from mbrl.errors import InputError
from mbrl.model import Model, State, Trajectory
from mbrl.objectives.base import Context, Objective
from mbrl.runtime.pytree import cast_floats, map_tensors
from mbrl.runtime.user_function import UserFunction, find_gradient_leaves

_MAX_CHUNK_ELEMENT_COUNT = 2**24
"""The values that are predicted at once on a CPU. A GPU takes 16 times as many."""
_MIN_WORKSPACE_SIZE = 128
"""The values that are reserved for a model's intermediate results in each row and step."""


class Float32Casts(NamedTuple):
    """What is converted to float32 for users' classes that reject the float64 of the states.

    Attributes:
        scores: the scores that the planner receives, unless there are constraints.
        objective_inputs: the trajectory and the context that the objective receives.
    """

    scores: bool = False
    objective_inputs: bool = False


class Problem(NamedTuple):
    """Everything that determines the scores of one decision's plans.

    Attributes:
        model: the tuned model.
        objective: the bound objective.
        action_mapping: the mapping from planner parameters to actions.
        policy: the controller's policy, if it has one.
        state: the model's present state [E, ...].
        state_size: the number of values of `state` that each row of a rollout copies.
        model_noise: the result of `Model.draw`.
        action_noise: the result of `ActionMapping.sample_noise`.
        context: the time, the goal and the user's values.
        casts: what the planner and the objective receive in float32.
    """

    model: Model
    objective: Objective
    action_mapping: ActionMapping
    policy: UserFunction | None
    state: State
    state_size: int
    model_noise: Any
    action_noise: Tensor | None
    context: Context
    casts: Float32Casts = Float32Casts()

    def predict(self, candidates: Tensor) -> Trajectory:
        """Roll out `candidates` [E, N, H, A] in [-1, 1]."""
        actions = self.action_mapping.to_actions(candidates.permute(2, 0, 1, 3), self.action_noise)
        return self.decode(self.model.rollout(self.state, actions.contiguous(), self.model_noise))

    def decode(self, trajectory: Trajectory) -> Trajectory:
        """Decode the latents in `trajectory`, if there are any and the objective reads them."""
        if self.model.is_latent and self.objective.reads:
            return trajectory._replace(observations=self.model.decode(trajectory.observations))
        return trajectory

    def cast_inputs(self, trajectory: Trajectory, context: Context) -> tuple[Trajectory, Context]:
        """Return the arguments of the objective in a dtype that it accepts."""
        inputs = trajectory, context
        return cast_floats(inputs, torch.float32) if self.casts.objective_inputs else inputs

    def cast_scores(self, scores: Tensor) -> Tensor:
        """Return rank `scores` in a dtype that the planner accepts."""
        return scores.float() if self.casts.scores and not self.objective.constrained else scores

    def score(self, candidates: Tensor) -> Tensor:
        """Return the scores [E, N] of `candidates` [E, N, H, A].

        They are computed in chunks, which bounds the memory. All plans share the same noise, so
        the scores do not depend on the chunks.
        """

        def score_chunk(chunk: Tensor) -> Tensor:
            trajectory = self.predict(chunk)
            if chunk.requires_grad and not any(
                leaf is candidates for leaf in find_gradient_leaves(trajectory.observations)
            ):
                raise InputError(
                    f"There are no gradients through {self.model.name}. Use a sampling planner."
                )
            scores = self.objective(*self.cast_inputs(trajectory, self.context))
            return self.cast_scores(compute_rank_scores(scores))

        chunk_count = self._count_chunks(candidates)
        if chunk_count == 1:
            return score_chunk(candidates)
        chunks = candidates.chunk(chunk_count, dim=1)
        if candidates.requires_grad:  # The backward pass repeats each rollout, to save memory.
            return torch.cat([checkpoint(score_chunk, x, use_reentrant=False) for x in chunks], 1)
        return torch.cat([score_chunk(chunk) for chunk in chunks], dim=1)

    def _count_chunks(self, candidates: Tensor) -> int:
        environment_count, candidate_count, horizon, action_dim = candidates.shape
        step_size = self.model.observation(self.state).shape[1] + action_dim
        workspace_size = max(_MIN_WORKSPACE_SIZE, self.state_size)
        if candidates.requires_grad:  # Autograd retains the workspace of every step.
            workspace_size *= horizon
        row_count = environment_count * candidate_count * self.model.particles
        chunk_size = _MAX_CHUNK_ELEMENT_COUNT * (1 if candidates.is_cpu else 16)
        return -(-row_count * (horizon * step_size + workspace_size) // chunk_size)

    def repeat_policy_context(self, count: int) -> dict[str, Tensor] | None:
        """Return the policy's `context` [E x `count`, ...], or None if it reads none."""
        if self.policy is None or not self.policy.reads_context:
            return None
        return repeat_rows(self.context.values_with_goal, count)


def match_state_dtype(model: Model, state: State, *tensors: Tensor | None) -> tuple[Any, ...]:
    """Return `tensors`, such as an action and its noise, in float64 if `state` is."""
    observation = model.observation(state)
    return cast_floats(tensors, torch.float64) if observation.dtype == torch.float64 else tensors


def repeat_rows(tree: Any, count: int) -> Any:
    """Repeat each row of a nest of tensors [E, ...] `count` times, to [E x `count`, ...]."""
    return map_tensors(lambda tensor: tensor.repeat_interleave(count, dim=0), tree)
