"""The MPC loop.

- `mpc`: `MPC`, with the episode's state and the public methods.
- `compatibility`: checks that a model, a planner and an objective fit together, and size limits.
- `decision_inputs`: the inputs of a decision, from the arguments of `act` and the last decision.
- `model_tracker`: retuning of a refitted model, and the dtype of its states.
- `executor`: eager, compiled and CUDA-graph execution of a decision.
- `planning_step`: the stages of a decision as pure functions: filter, propose, iterate, report.
- `problem`: rollouts and scores of whole plans.
- `ranking`: one score for each plan, from its value and its constraint violation.
- `scorer`: the `Scorer` that planners receive, with the one-step expansion for tree search.
- `action_space`: the mappings from planner parameters to continuous and discrete actions.
- `context_values`: conversion of the `context` argument of `MPC.act` to tensors.
- `goal_tracker`: the active waypoint and subgoal of each environment.
- `noise_bank`: presampled planner noise.
- `deadline`: the time limit of a decision.
"""
