"""Distances and subgoals that are learned from episodes without rewards, to reach distant goals.

- `distance`: the `Distance` interface and hindsight relabelling.
- `quasimetric`: quasimetric learning.
- `c_learning`: C-learning.
- `landmark_graph`: shortest paths over landmarks.
- `guide`: `GoalGuide`, which gives a controller a distance and subgoals.
"""
