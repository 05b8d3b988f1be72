"""`evaluate`: the returns and goal success of a controller.

Modules:
    evaluate: `evaluate` and its result, `Evaluation`.
    goal_metrics: success rates and their confidence intervals.
    goal_figures: figures of state coverage, learned distances and trajectories.
    plan_animation: an animation of planned beside realized trajectories.
"""
