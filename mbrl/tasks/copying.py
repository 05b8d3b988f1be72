"""Copying and pickling of environments whose classes do not support it themselves.

The reducers are registered with `copyreg`, which `copy`, `pickle` and `cloudpickle` all consult.
"""

import copy
import copyreg
import sys
from typing import Any

from gymnasium.utils import EzPickle

from mbrl.errors import InputError
from mbrl.tasks.base import Task
from mbrl.tasks.layers import get_attributes, get_own_attributes, is_mujoco_environment, list_layers
from mbrl.tasks.physics_state import get_physics_state, set_physics_state

# The modules of objects that cannot be copied, and that environments create again on demand: MJCF
# elements at the next reset, and renderers at the next `render`.
_TRANSIENT_MODULES = ("dm_control.mjcf.element", "mujoco.rendering", "mujoco.renderer", "pygame")


def copy_task[T: Task](task: T) -> T:
    """Copy `task` with its environment.

    Raises:
        InputError: if the environment cannot be copied.
    """
    try:
        clone = copy.deepcopy(task)
        if list_layers(clone)[-1] is list_layers(task)[-1]:
            raise TypeError("its __deepcopy__ returns the same object")
    except Exception as error:  # The exception type depends on the object.
        raise InputError(
            f"The environment of {task.name} cannot be copied: {error}. Define __getstate__ and "
            "__setstate__ for it, or call evaluate, which runs on the environment itself."
        ) from error
    return clone


def register_reducers(env: Any) -> None:
    """Make `env` and the environments inside it copyable, where their own copying fails."""
    if mujoco := sys.modules.get("mujoco"):
        for struct_class in (mujoco.MjvCamera, mujoco.MjvOption):
            copyreg.pickle(struct_class, _reduce_struct)
    for layer in list_layers(env):
        layer_class, attributes = type(layer), get_attributes(layer)
        if isinstance(layer, EzPickle) and "data" in attributes and is_mujoco_environment(layer):
            copyreg.pickle(layer_class, _reduce_mujoco_environment)
        if _has_copy_methods(layer_class):
            continue
        if layer_class.__module__ == "dm_control.suite.wrappers.action_scale":
            copyreg.pickle(layer_class, _reduce_action_scale)
        elif hasattr(layer_class, "__getattr__"):
            copyreg.pickle(layer_class, _reduce_delegating_wrapper)
        elif any(map(_is_transient, attributes.values())):
            copyreg.pickle(layer_class, _reduce_without_transients)
        if _is_engine_physics(physics := attributes.get("_physics")):
            copyreg.pickle(type(physics), _reduce_physics)


def _is_engine_physics(value: Any) -> bool:
    """Return whether `value` is a `Physics` that dm_control's engine pickles, and no subclass."""
    engine = sys.modules.get("dm_control.mujoco.engine")
    if engine is None or type(value).__getstate__ is not engine.Physics.__getstate__:
        return False
    return not hasattr(value, "bind")  # That of `dm_control.mjcf` caches bindings to its elements.


def _has_copy_methods(layer_class: type) -> bool:
    names = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")
    return any(getattr(layer_class, x, None) is not getattr(object, x, None) for x in names)


def _is_transient(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_transient, value.values() if isinstance(value, dict) else value))
    return type(value).__module__.startswith(_TRANSIENT_MODULES)


def _reduce_action_scale(wrapper: Any) -> tuple[Any, ...]:
    """Construct the wrapper again, because it holds a closure that `pickle` refuses."""
    spec = wrapper.action_spec()
    return type(wrapper), (wrapper._env, spec.minimum, spec.maximum)


def _reduce_delegating_wrapper(wrapper: Any) -> tuple[Any, ...]:
    """Avoid the lookup of `__setstate__` on an empty instance, on which `__getattr__` recurses."""
    return _build_instance, (type(wrapper), get_attributes(wrapper))


def _build_instance(instance_class: type, attributes: dict[str, Any]) -> Any:
    instance = object.__new__(instance_class)  # type: ignore[var-annotated]
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _remove_transients(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` with None in place of each renderer and MJCF element."""
    return {name: None if _is_transient(value) else value for name, value in attributes.items()}


def _reduce_without_transients(env: Any) -> tuple[Any, ...]:
    return _build_instance, (type(env), {}), _remove_transients(vars(env))


def _reduce_mujoco_environment(env: Any) -> tuple[Any, ...]:
    """Keep the edits and the state that `EzPickle` loses by constructing the environment again."""
    # MjData holds timers, which differ between equal tasks, so only its state is kept.
    attributes = _remove_transients(vars(env)) | {"data": None}
    if renderer := copy.copy(attributes.get("mujoco_renderer")):
        vars(renderer).update(data=None, viewer=None, _viewers={})
        attributes["mujoco_renderer"] = renderer
    state = get_physics_state(env.model, env.data)
    return _build_mujoco_environment, (type(env), attributes, state)


def _build_mujoco_environment(env_class: type, attributes: dict[str, Any], state: Any) -> Any:
    import mujoco

    env = _build_instance(env_class, attributes)
    env.data = mujoco.MjData(env.model)
    set_physics_state(env.model, env.data, state)
    mujoco.mj_forward(env.model, env.data)
    if renderer := attributes.get("mujoco_renderer"):
        renderer.data = env.data
    return env


def _reduce_struct(struct: Any) -> tuple[Any, ...]:
    fields = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return _build_struct, (type(struct), fields)


def _build_struct(struct_class: type, fields: dict[str, Any]) -> Any:
    struct = struct_class()
    for name, value in fields.items():
        setattr(struct, name, value)
    return struct


def _reduce_physics(physics: Any) -> tuple[Any, ...]:
    """Keep `legacy_step` and the attributes of a subclass, which dm_control drops."""
    return _build_physics, (type(physics), physics.data, get_own_attributes(physics))


def _build_physics(physics_class: Any, data: Any, attributes: dict[str, Any]) -> Any:
    import mujoco

    physics, original = physics_class.__new__(physics_class), copy.copy(data.ptr)
    vars(physics).update(attributes)
    physics.__setstate__(data)
    # That call recomputes the forces and their sensors with actuation disabled.
    mujoco.mj_copyData(data.ptr, data.model.ptr, original)
    return physics
