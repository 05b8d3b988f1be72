"""Checks that a model, a planner and an objective fit together, and limits on their sizes."""

import torch
from torch import Tensor

from mbrl.errors import InputError
from mbrl.model import Model, State
from mbrl.objectives.base import Objective
from mbrl.planner import Planner, PlannerState, Search
from mbrl.runtime.pytree import list_leaves
from mbrl.validation import MAX_ELEMENT_COUNT, require_size

MAX_PREDICTED_ELEMENT_COUNT = 2**38
"""The limit on the values that one iteration predicts, over all chunks."""

_MISSING_FIELD_HINTS = {
    "rewards": "predicts no rewards. Pass a reward function, as mbrl.Reward(fn) or "
    "--reward FILE.py:NAME, or let `mbrl train` learn one",
    "disagreement": "has no ensemble members to disagree. Use an Ensemble or an RSSM",
}


def require_compatible_parts(
    model: Model, planner: Planner, objective: Objective, *, has_policy: bool
) -> None:
    """Raise `InputError` unless these parts can form a controller."""
    for part, expected_type, example in (
        (model, Model, "mbrl.models.FunctionModel(fn)"),
        (planner, Planner, "mbrl.planners.ICEM()"),
        (objective, Objective, "mbrl.Reward(fn)"),
    ):
        if not isinstance(part, expected_type):
            raise InputError(
                f"Expected a {expected_type.__name__} such as {example}, not {part!r}."
            )
    for field in objective.needs - model.provides - {"goal"}:
        hint = _MISSING_FIELD_HINTS.get(field, "does not predict them")
        raise InputError(f"The objective needs {field}, but {model.name} {hint}.")
    if "observations" in objective.reads and not model.decodes:
        raise InputError(
            f"The objective reads observation features, which {model.name} does not predict. "
            "Use its learned reward, or a Goal with no features. "
            "If its `embed` is not an encoder, set decodes = True."
        )
    if not planner.searches and (not has_policy or objective.constrained):
        raise InputError(
            "Acting with no search needs a policy, such as `mbrl train` learns, and cannot "
            "enforce constraints. Choose another planner."
        )


def require_decision_size(
    planner: Planner,
    environment_count: int,
    particle_count: int,
    feature_count: int,
    action_dim: int,
) -> None:
    """Raise `InputError` if a decision is too large.

    All plans are in memory at once, and the trajectories of at least one for each environment.
    """
    plan_count = max(planner.populations)
    axes = {"environments": environment_count, "steps": planner.horizon}
    trajectory_axes = {**axes, "particles": particle_count, "features": feature_count + action_dim}
    require_size("The plans", MAX_ELEMENT_COUNT, plans=plan_count, **axes, actions=action_dim)
    require_size("One plan's trajectories", 8 * MAX_ELEMENT_COUNT, **trajectory_axes)
    require_size(
        "An iteration's trajectories",
        MAX_PREDICTED_ELEMENT_COUNT,
        plans=plan_count,
        **trajectory_axes,
    )


def validate_model_state(model: Model, planner: Planner, state: State, action_dim: int) -> int:
    """Raise `InputError` unless `state` [E, ...] can be rolled out within the size limits.

    Returns:
        The number of its values that each row of a rollout copies. It is 0 if the model overrides
        `branch_state`, since rows may then share them.
    """
    is_unreadable = isinstance(state, dict) and type(model).observation is Model.observation
    if is_unreadable or (observation := model.observation(state)).dtype == torch.uint8:
        raise InputError(
            f"The state of {model.name} must be a vector [E, S] or a tuple that begins with one, "
            f"not {'a dict' if is_unreadable else 'an image'}. To plan from images, subclass "
            "mbrl.Model and implement `embed` and `step`. A dict state needs `observation`."
        )
    environment_count, feature_count = len(observation), observation[0].numel()
    require_decision_size(planner, environment_count, model.particles, feature_count, action_dim)
    if type(model).branch_state is not Model.branch_state:
        return 0
    element_count = sum(leaf.numel() for leaf in list_leaves(state) if isinstance(leaf, Tensor))
    state_size = element_count // environment_count
    require_size(
        "One plan's states",
        8 * MAX_ELEMENT_COUNT,
        environments=environment_count,
        particles=model.particles,
        state_values=state_size,
    )
    return state_size


def require_planner_state(planner: Planner, state: PlannerState, environment_count: int) -> None:
    """Raise `InputError` unless a masked reset can select the rows of a planner's own `state`."""
    if isinstance(state, Search):
        return
    for leaf in list_leaves(state):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (environment_count,):
            actual = list(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
            raise InputError(
                f"{type(planner).__name__}.start must return tuples, named tuples or dicts of "
                f"tensors of shape [{environment_count}, ...], one row for each environment, "
                f"but one of its values is {actual}."
            )
