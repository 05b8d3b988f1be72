"""Shortest paths over visited states, which give the subgoals of a distant goal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mbrl.models.goals.distance import Distance

_FIRST_EDGE_WEIGHT = 0.8
"""Below 1, so that the subgoal is the farthest reachable landmark on the shortest path."""
_OUTLIER_FACTOR = 2.0
"""A goal is outside the data if it is this many times farther from the landmarks than any state."""


class _Route(NamedTuple):
    """The quantities that depend only on the goals."""

    goals: Tensor  # [E, S]
    costs_to_go: Tensor  # [E, L], the number of steps from each landmark to the goal
    goal_embeddings: Tensor  # [E, D]
    is_embedding_valid: Tensor  # [E]: the goal is in the data, and sets every controllable feature
    is_outside_data: Tensor  # [E]


class LandmarkGraph:
    """Selects a subgoal from the current observation at each decision, with no stored plan.

    Args:
        distance: a fitted distance.
        landmarks: visited states [L, S].
        calibration_states: other visited states [K, S], which show how far the data lies from the
            nearest landmark.
        max_edge_length: the number of steps up to which `distance` is considered reliable.
    """

    @torch.no_grad()
    def __init__(
        self,
        distance: Distance,
        landmarks: Tensor,
        calibration_states: Tensor,
        max_edge_length: float,
    ) -> None:
        from scipy.sparse.csgraph import shortest_path

        self.distance, self.max_edge_length = distance, max_edge_length
        self.landmarks, self.calibration_states = landmarks.clone(), calibration_states.clone()
        self.state_embeddings = distance.embed_states(landmarks)
        self.goal_embeddings = distance.embed_goals(landmarks)
        edge_lengths = torch.cat(
            [
                distance.compare_embeddings(chunk[:, None], self.goal_embeddings)
                for chunk in self.state_embeddings.split(32)
            ]
        )
        # SciPy reads 0 as no edge. The small offset also favours paths with fewer edges.
        adjacency = (edge_lengths + 1e-3).where(edge_lengths <= max_edge_length, 0.0)
        path_lengths = shortest_path(adjacency.cpu().numpy(), method="D")
        self.path_lengths = torch.from_numpy(path_lengths).to(edge_lengths)
        self._calibration_distances: dict[tuple[bool, ...], Tensor] = {}
        self._route: _Route | None = None

    @torch.no_grad()
    def __call__(self, observations: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """Select subgoals.

        Args:
            observations: [E, S].
            goals: [E, S], with NaN in the unconstrained features.

        Returns:
            The subgoals [E, S], and whether each goal [E] is outside the data or unreachable.
        """
        distance, route = self.distance, self._update_route(goals)
        embeddings = distance.embed_states(observations)
        first_edges = distance.compare_embeddings(embeddings[:, None], self.goal_embeddings)
        # Every neighbour of the nearest landmark is a candidate, so each subgoal has a successor.
        max_lengths = first_edges.amin(1, keepdim=True) + self.max_edge_length
        first_edges = first_edges.where(first_edges <= max_lengths, math.inf)
        path_lengths = (first_edges + route.costs_to_go).amin(1)
        direct_lengths = distance.compare_embeddings(embeddings, route.goal_embeddings)
        is_near = (
            direct_lengths.where(route.is_embedding_valid, path_lengths) <= self.max_edge_length
        )
        has_no_path = path_lengths.isinf()
        subgoals = self.landmarks[(_FIRST_EDGE_WEIGHT * first_edges + route.costs_to_go).argmin(1)]
        subgoals = subgoals.where(distance.is_controllable, observations)
        return (
            goals.where((is_near | has_no_path)[:, None], subgoals),
            route.is_outside_data | (has_no_path & ~is_near),
        )

    def _update_route(self, goals: Tensor) -> _Route:
        """Return the route to `goals` [E, S], recomputing only the rows that have changed."""
        route = self._route
        if route is None or route.goals.shape != goals.shape:
            route = _Route(*map(torch.stack, zip(*map(self._compute_route, goals), strict=True)))
        else:
            has_changed = ~goals.isclose(route.goals, 0, 0, equal_nan=True).all(1)
            if has_changed.any():
                route = _Route(*(field.clone() for field in route))
            for row in has_changed.nonzero()[:, 0].tolist():
                for field, value in zip(route, self._compute_route(goals[row]), strict=True):
                    field[row] = value
        self._route = route
        return route

    def _compute_route(self, goal: Tensor) -> _Route:
        """Return the route to one `goal` [S], without the E axis."""
        distance = self.distance
        feature_mask = ~goal.isnan() & distance.is_controllable
        if (key := tuple(feature_mask.tolist())) not in self._calibration_distances:
            all_distances = self._measure_feature_distances(self.calibration_states, feature_mask)
            self._calibration_distances[key] = all_distances.amin(1)
        calibration_distances = self._calibration_distances[key]
        goal_distances = self._measure_feature_distances(goal[None], feature_mask)[0]
        is_outside = goal_distances.min() > _OUTLIER_FACTOR * calibration_distances.max() + 1e-3
        is_valid = feature_mask.eq(distance.is_controllable).all() & ~is_outside
        embedding = distance.embed_goals(goal.nan_to_num())
        if is_valid:
            last_edges = distance.compare_embeddings(self.state_embeddings, embedding)
            is_final = last_edges <= last_edges.min().clamp(min=self.max_edge_length)
        else:  # A path may end at any landmark that is about as similar to the goal as the nearest.
            last_edges = torch.zeros_like(goal_distances)
            is_final = goal_distances <= goal_distances.min() + calibration_distances.quantile(0.9)
        costs_to_go = (self.path_lengths[:, is_final] + last_edges[is_final]).amin(1)
        return _Route(goal, costs_to_go, embedding, is_valid, is_outside)

    def _measure_feature_distances(self, states: Tensor, feature_mask: Tensor) -> Tensor:
        """Return the Euclidean distances [B, L] from `states` [B, S] to the landmarks.

        Only the features in `feature_mask` [S] count, each in units of its standard deviation.
        """
        state_inputs, landmark_inputs = (
            self.distance.inputs(self.distance.encode_features(rows.where(feature_mask, 0.0)))
            for rows in (states, self.landmarks)
        )
        return torch.cdist(
            state_inputs, landmark_inputs, compute_mode="donot_use_mm_for_euclid_dist"
        )
