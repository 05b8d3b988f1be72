"""Inspection of the wrappers around a Gymnasium or dm_control environment."""

import copy
import dis
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

_MEASURED_STEP_COUNT = 3
# The attributes that dm_control's `Physics` derives from its `MjData`.
_PHYSICS_ATTRIBUTES = frozenset(
    {"_contexts", "_contexts_lock", "_data", "_named", "_new_warnings", "_warnings"}
    | {"_warnings_before", "_warnings_cause_exception"}
)


def is_environment(value: Any) -> bool:
    """Return whether `value` has the interface of Gymnasium, Gym or dm_env."""
    if isinstance(value, type) or not hasattr(type(value), "step"):
        return False
    return hasattr(value, "action_spec") or hasattr(value, "action_space")


def is_mujoco_environment(env: Any) -> bool:
    """Return whether `env` has MuJoCo's own `model` and `data`, as those of Gymnasium do."""
    parts = (getattr(env, name, None) for name in ("model", "data"))
    return [type(part).__name__ for part in parts] == ["MjModel", "MjData"]


def get_attributes(instance: Any) -> dict[str, Any]:
    """Return the attributes of `instance`, including its slots."""
    state: Any = object.__getstate__(instance)
    dictionary, slots = state if isinstance(state, tuple) else (state, None)
    return (dictionary or {}) | (slots or {})


def get_own_attributes(layer: Any) -> dict[str, Any]:
    """Return the attributes of a wrapper or a `Physics`, except its environment or data."""
    return {
        name: value
        for name, value in get_attributes(layer).items()
        if name not in _PHYSICS_ATTRIBUTES and not is_environment(value)
    }


def list_layers(env: Any) -> list[Any]:
    """List `env` and the environments inside it, from the outermost wrapper to the innermost."""
    layers = [env]
    while True:
        children = (
            value
            for value in get_attributes(layers[-1]).values()
            if is_environment(value) and all(value is not layer for layer in layers)
        )
        if (child := next(children, None)) is None:
            return layers
        layers.append(child)


class _StepCounter:
    """Replaces the environment inside a copied wrapper, and returns constant results."""

    def __init__(self, attributes: dict[str, Any], step_result: Any) -> None:
        vars(self).update(attributes)
        self.step_count, self.step_result = 0, step_result

    def step(self, action: Any) -> Any:
        self.step_count += 1
        return self.step_result


def count_inner_steps(
    wrapper: Any,
    inner_env: Any,
    describe_stub: Callable[[Any, Any], tuple[dict[str, Any], Any, Any]],
) -> int | None:
    """Count the steps of `inner_env` in one step of `wrapper`. Neither of them is stepped.

    Args:
        wrapper: a copy of it runs on a stub, if its `step` may repeat.
        inner_env: the environment that `wrapper` holds.
        describe_stub: the function from both to the stub's attributes, the result of the stub's
            `step`, and an action for `wrapper`.

    Returns:
        The count, or None if it varies or the wrapper does not run on a stub.
    """
    if not _can_repeat(inspect.unwrap(type(wrapper).step)):
        return 1
    try:
        attributes, step_result, action = describe_stub(wrapper, inner_env)
        stub, counts = _StepCounter(attributes, step_result), set()
        clone = copy.deepcopy(wrapper, {id(layer): stub for layer in list_layers(inner_env)})
        clone.reset()
        for _ in range(_MEASURED_STEP_COUNT):
            stub.step_count = 0
            clone.step(action)
            counts.add(stub.step_count)
    except Exception:  # The wrapper is the user's code, and may read anything of its environment.
        return None
    return (counts.pop() or None) if len(counts) == 1 else None


def convert_step_limit(step_limit: float, step_count: int | None) -> float:
    """Convert an inner `step_limit` to complete steps of a wrapper that takes `step_count`."""
    if step_count is None or step_count == 1 or math.isinf(step_limit):
        return step_limit
    return max(1, round(step_limit) // step_count)


def _can_repeat(function: Any) -> bool:
    """Return whether `function` has a loop, or calls `step` more than once."""
    if not isinstance(function, types.FunctionType):
        return False
    instructions = list(dis.get_instructions(function))
    has_loop = any(instruction.opname == "JUMP_BACKWARD" for instruction in instructions)
    has_generator = any(isinstance(x, types.CodeType) for x in function.__code__.co_consts)
    call_count = sum((x.opname, x.argval) == ("LOAD_ATTR", "step") for x in instructions)
    return has_loop or has_generator or call_count > 1
