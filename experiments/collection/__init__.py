"""Interaction with environments.

- `collector`: the episode loop over one or many environments, with callbacks.
- `goal_samplers`: the goal of each episode.
- `episode_constants`: the features that depend on an episode's own target.
- `goal_result`: the outcome of an episode with a goal.
"""
