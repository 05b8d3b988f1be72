"""Objectives, which score predicted trajectories.

- `base`: `Objective`, `Context`, `Scores`, the combinators and the risk measures.
- `goal`: `Goal` and `Waypoints`.
- `terms`: `Reward`, `Terminal`, `Value`, `Track`, `Constraint` and the regularizers.
"""
