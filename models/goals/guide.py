"""A learned distance and landmarks, as the terminal value and the subgoals of a controller."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl.episodes import Episodes
from mbrl.errors import InputError
from mbrl.model import Model, Trajectory
from mbrl.models.goals.c_learning import CLearning
from mbrl.models.goals.distance import DISTANCE_UPDATE_COUNT, Distance, HindsightSampler
from mbrl.models.goals.landmark_graph import LandmarkGraph
from mbrl.models.goals.quasimetric import Quasimetric
from mbrl.objectives.base import Context, Objective, Scores, apply_weights
from mbrl.objectives.goal import Goal
from mbrl.spec import Spec
from mbrl.state_dtype import AdaptiveDtypeModule
from mbrl.validation import require_choice, require_count

DISTANCES: dict[str, Callable[..., Distance]] = {
    "quasimetric": Quasimetric,
    "c-monte-carlo": functools.partial(CLearning, method="monte-carlo"),
    "c-td": functools.partial(CLearning, method="td"),
    "c-goal-conditioned": functools.partial(CLearning, method="goal-conditioned"),
}
MAX_LANDMARK_COUNT = 4096
_CANDIDATE_COUNT, _CALIBRATION_STATE_COUNT = 16384, 2048


class StepsToGoal(Objective):
    """The negative learned distance from the last state of a plan to the goal.

    It is 0 for a goal with unconstrained features, and within half a horizon of the goal. There a
    `Goal` is more accurate, and a terminal value would only delay the arrival.
    """

    needs = frozenset({"goal"})

    def __init__(self, distance: Distance) -> None:
        self.distance = distance

    def totals(self, trajectory: Trajectory, context: Context, weights: Tensor | None) -> Scores:
        distance, goal, observations = self.distance, context.goal, trajectory.observations
        assert goal is not None
        if goal.shape[1] != observations.shape[-1]:
            return Scores(torch.zeros_like(observations[-1, ..., 0]))
        goal_embedding = distance.embed_goals(goal.nan_to_num())[:, None]
        initial_steps, final_steps = (
            distance.compare_embeddings(distance.embed_states(states), goal_embedding)
            for states in (observations[0, 0, :, :1], observations[-1])
        )
        progress = initial_steps - final_steps
        if weights is not None:  # A plan that terminates the episode makes no progress.
            progress = apply_weights(progress, weights[-1])
        is_complete = ~(goal.isnan() & distance.is_controllable).any(1, keepdim=True)
        is_distant = 2 * initial_steps > len(trajectory.actions)
        return Scores((progress - initial_steps) * (is_complete & is_distant))


class GoalGuide(AdaptiveDtypeModule):
    """Learns a distance and subgoals for distant goals: `MPC(model, planner, **guide.arguments())`.

    Args:
        system: the spec of the episodes, or a model that has it.
        distance: `"quasimetric"`, `"c-monte-carlo"`, `"c-td"` or `"c-goal-conditioned"`.
        landmarks: the number of visited states from which subgoals are selected, at most 4,096.
        leg: the subgoal horizon. Subgoals lie at most as far apart as the data moves in this many
            decisions, but that limit is at least `leg / 2` steps.
        seed: the seed of the initial weights, the batches and the landmarks.

    Attributes:
        distance: the `Distance`.
        landmarks: the selected states [landmarks, S].
        max_edge_length: the largest distance between consecutive subgoals; 0 before `fit`.
    """

    adaptive_buffers = ("landmarks", "calibration_states")
    landmarks: Tensor
    calibration_states: Tensor
    max_edge_length: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        system: Model | Spec,
        *,
        distance: str = "quasimetric",
        landmarks: int = 1024,
        leg: int = 16,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_choice("distance", distance, DISTANCES)
        require_count(landmarks=landmarks, leg=leg)
        if landmarks > MAX_LANDMARK_COUNT:
            raise InputError(f"landmarks must be at most {MAX_LANDMARK_COUNT}, not {landmarks}.")
        spec = system.spec if isinstance(system, Model) else system
        if spec is None:
            raise InputError("system is a model without a spec. Pass the spec of the episodes.")
        self.settings = {"distance": distance, "landmarks": landmarks, "leg": leg, "seed": seed}
        self.distance, self.leg = DISTANCES[distance](spec, seed=seed), leg
        self.register_buffer("landmarks", torch.zeros(landmarks, spec.observation_dim))
        self.register_buffer(
            "calibration_states", torch.zeros(_CALIBRATION_STATE_COUNT, spec.observation_dim)
        )
        self.register_buffer("max_edge_length", torch.tensor(0.0))
        self.float()  # Torch's default dtype may be float64.

    @torch.inference_mode(False)
    def fit(self, episodes: Episodes, *, steps: int = DISTANCE_UPDATE_COUNT) -> None:
        """Train the distance, and then select the landmarks.

        Args:
            episodes: the data, which needs no rewards.
            steps: the number of updates.
        """
        self.distance.spec.require_match(episodes.spec, "the data")
        self.distance.fit(episodes, steps=steps)
        rng = np.random.default_rng(self.distance.seed)
        sampler = HindsightSampler(episodes, self.max_edge_length.device)
        batch = sampler.sample_batch(np.full(_CANDIDATE_COUNT, self.leg), rng)
        with torch.no_grad():
            nearest_distances = self._select_landmarks(batch.next_state, rng)
            horizon_distances = self.distance(batch.state, batch.future_state)
            # Edges must connect sparse landmarks, even if the data is a slow random walk.
            length = horizon_distances.quantile(0.9).maximum(3 * nearest_distances.quantile(0.95))
            self.max_edge_length.copy_(length.clamp(min=self.leg / 2))
            self.assign_buffer("calibration_states", batch.future_state[:_CALIBRATION_STATE_COUNT])

    def is_trained_for(self, objective: Objective) -> bool:
        """Return whether `objective` has a `Goal`."""
        return any(isinstance(term, Goal) for term in objective.iterate_terms())

    def arguments(self, objective: Objective | None = None) -> dict[str, Any]:
        """Return the keyword arguments of `MPC` that use this guide.

        Args:
            objective: by default `Goal()`.

        Returns:
            `objective`, with the learned distance as its terminal value, and `subgoals`.
        """
        if not self.max_edge_length:
            raise InputError(
                "This GoalGuide is not fitted yet. Call fit(episodes), or resume `mbrl fit`."
            )
        return {
            "objective": (Goal() if objective is None else objective) + StepsToGoal(self.distance),
            "subgoals": LandmarkGraph(
                self.distance, self.landmarks, self.calibration_states, self.max_edge_length.item()
            ),
        }

    def _select_landmarks(self, candidates: Tensor, rng: np.random.Generator) -> Tensor:
        """Sample the landmarks as in k-means++. Return each candidate's distance to the nearest."""
        state_embeddings = self.distance.embed_states(candidates)
        goal_embeddings = self.distance.embed_goals(candidates)
        nearest_distances = torch.full_like(state_embeddings[:, 0], 1e6)
        self.assign_buffer("landmarks", self.landmarks.to(candidates.dtype))
        for landmark in self.landmarks:
            weights = nearest_distances.double().square().cpu().numpy() + 1e-12
            index = rng.choice(len(weights), p=weights / weights.sum())
            landmark.copy_(candidates[index])
            distances = self.distance.compare_embeddings(state_embeddings, goal_embeddings[index])
            nearest_distances = nearest_distances.minimum(distances)
        return nearest_distances
